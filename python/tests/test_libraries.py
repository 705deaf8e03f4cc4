"""Files whose offsets come from their own libraries, which are also the oracles."""

import os
import pickle
import sys
import zipfile

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Table


def assert_is_table(backend, path, name, wanted):
    table, ids = Table.open(path, name=name), np.array([len(wanted) - 1, 0, len(wanted) // 2])
    for it in (table, pickle.loads(pickle.dumps(table)), Table.concat([path], name=name)):
        assert (it.shape, it.dtype) == (wanted.shape, wanted.dtype.name)
        assert np.array_equal(backend.get(it.gather(backend.put(ids))), wanted[ids])


def assert_refused(path, name, words):
    with pytest.raises(ValueError, match=words):
        Table.open(path, name=name)


@pytest.fixture
def pytorch():
    return pytest.importorskip("torch")


def test_a_pytorch_archive(backend, pytorch, tmp_path, data):
    path, rows = tmp_path / "a.pt", pytorch.from_numpy(data)
    tensors = {"w": rows, "view": rows[7:], "turned": rows.T, "wide": rows[0, :3].expand(2, 3)}
    pytorch.save({"model": tensors, "step": 5, "list": [rows.bfloat16(), rows[:0]]}, path)
    wanted = {f"model.{name}": it for name, it in tensors.items()}
    wanted |= {"list.0": rows.bfloat16(), "list.1": rows[:0]}
    pytorch.testing.assert_close(nvm_gpu.torch.load_file(path), wanted, rtol=0, atol=0)
    assert_is_table(backend, path, "model.view", data[7:])
    assert_refused(path, "model.turned", "not contiguous")
    pytorch.save(rows, path)
    assert_is_table(backend, path, None, data)


def test_a_folder_of_pytorch_shards(pytorch, tmp_path):
    (tmp_path / "pytorch_model.bin.index.json").write_text('{"weight_map": {"a": "1", "b": "2"}}')
    for name, file in ["a1", "b2"]:
        pytorch.save({name: pytorch.full((2, 3), int(file)).T}, tmp_path / file)
    assert {name: it.sum() for name, it in nvm_gpu.numpy.load_file(tmp_path).items()} == {
        "a": 6,
        "b": 12,
    }


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_an_archive_s_code_is_never_run(pytorch, tmp_path):
    pytorch.save({"w": pytorch.ones(2), "x": Planted(tmp_path / "ran")}, tmp_path / "a.pt")
    assert_refused(tmp_path / "a.pt", "w", "PyTorch archive that cannot be read")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED])
def test_an_archive_that_was_packed_again_is_right_or_refused(pytorch, tmp_path, method):
    pytorch.save({name: pytorch.full((9,), ord(name)) for name in "abc"}, tmp_path / "a.pt")
    with (
        zipfile.ZipFile(tmp_path / "a.pt") as old,
        zipfile.ZipFile(tmp_path / "b.pt", "w", method) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_refused(tmp_path / "b.pt", "c", "compressed" if method else "not where torch.save puts")


def write_gguf(gguf, path, tensors, **options):
    writer = gguf.GGUFWriter(path, "test", **options)
    for name, (array, kind) in tensors.items():
        kind = gguf.GGMLQuantizationType[kind]
        writer.add_tensor(name, gguf.quantize(array, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_a_gguf_model(backend, tmp_path, random):
    gguf, rows = pytest.importorskip("gguf"), random.integers(99, size=(9, 64)).astype("f4")
    tensors = {kind: (rows, kind) for kind in ("F32", "F16", "BF16", "Q8_0")}
    write_gguf(gguf, tmp_path / "a.gguf", tensors)
    found = nvm_gpu.numpy.load_file(tmp_path)
    assert [it.dtype.name for it in found.values()] == ["float32", "float16", "bfloat16", "uint8"]
    assert all(np.array_equal(found[kind], rows) for kind in ("F32", "F16", "BF16"))
    quantised = gguf.quantize(rows, gguf.GGMLQuantizationType.Q8_0)
    assert_is_table(backend, tmp_path / "a.gguf", "Q8_0", quantised)


def test_a_split_gguf_model_loads_whole_or_not_at_all(tmp_path):
    tensors = {name: (np.ones((2, 32), "f4"), "F32") for name in "abc"}
    write_gguf(pytest.importorskip("gguf"), tmp_path / "m.gguf", tensors, split_max_tensors=1)
    assert list(nvm_gpu.tensors(tmp_path / "m-00001-of-00003.gguf")) == list("abc")
    (tmp_path / "m-00002-of-00003.gguf").unlink()
    with pytest.raises(ValueError, match="lacks m-00002-of-00003.gguf"):
        nvm_gpu.tensors(tmp_path / "m-00001-of-00003.gguf")


@pytest.mark.parametrize("kind", ["new_file", "new_stream"])
def test_arrow_columns_in_many_batches(backend, tmp_path, data, kind):
    arrow, path = pytest.importorskip("pyarrow"), tmp_path / "data.arrow"
    columns = {
        "label": data[:, 0],
        "fixed": arrow.FixedSizeListArray.from_arrays(data.ravel(), 100),
        "lists": list(data * 0.5),
        "tokens": [row[: 1 + row[0] % 9] for row in data],
        "nulls": [None, *range(299)],
        "text": ["a"] * 300,
    }
    table = arrow.table(columns)

    def write(**options):
        options = arrow.ipc.IpcWriteOptions(**options)
        with getattr(arrow.ipc, kind)(path, table.schema, options=options) as writer:
            writer.write_table(table, max_chunksize=64)

    write()
    wanted = {"label": data[:, 0], "fixed": data, "lists": data * 0.5}
    for name, rows in (wanted | {"tokens.values": np.concatenate(columns["tokens"])}).items():
        assert_is_table(backend, path, name, rows)
    for name, words in [("tokens", "add .values"), ("nulls", "has nulls"), ("text", "type string")]:
        assert_refused(path, name, words)
    write(compression="zstd")
    assert_refused(path, "label", "compressed")


def test_hdf5_data_sets(backend, tmp_path, data):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "a.h5"
    with h5py.File(path, "w", userblock_size=512) as file:
        file["group/rows"], file["swapped"] = data, data.astype(">i4")
        file.create_dataset("packed", data=data, compression="gzip")
        file.create_dataset("chunked", data=data, chunks=(10, 10))
        file.create_dataset("unwritten", (5, 5), "f4")
    assert_is_table(backend, path, "group/rows", data)
    for name, words in [
        ("packed", "compressed with gzip"),
        ("chunked", "stored in chunks"),
        ("swapped", "big-endian"),
        ("unwritten", "no bytes of its own"),
    ]:
        assert_refused(path, name, words)


def test_a_library_that_is_missing_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    (tmp_path / "a").write_bytes(b"GGUF\3\0\0\0")
    for call in (Table.open, nvm_gpu.tensors):
        with pytest.raises(nvm_gpu.UnsupportedError, match="pip install gguf"):
            call(tmp_path / "a")
