"""Opening .npy files, safetensors files and raw rows, sound or not."""

import json
import os

import numpy as np
import pytest
from safetensors.numpy import save_file

import nvm_gpu
from nvm_gpu import Table


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_npy_version(tmp_path, data, version):
    with open(tmp_path / "table", "wb") as file:
        np.lib.format.write_array(file, data, version)
    assert np.array_equal(Table.open(tmp_path / "table").gather([299, 0]), data[[299, 0]])


def test_each_tensor_of_a_safetensors_file(tmp_path, data):
    tensors = {"a.weight": data, "odd": np.arange(7, dtype=np.uint8), "é": data.astype(np.float64)}
    path = tmp_path / "model.safetensors"
    save_file(tensors, path, metadata={"format": "pt"})
    for name, tensor in tensors.items():
        assert np.array_equal(Table.open(path, name=name).gather([6, 2]), tensor[[6, 2]])
    with pytest.raises(ValueError, match=r"needs name= .* it has 3: .*a\.weight"):
        Table.open(path)
    with pytest.raises(ValueError, match='has no tensor "__metadata__"'):
        Table.open(path, name="__metadata__")
    save_file({"only": data}, path)
    assert Table.open(path).shape == data.shape


def test_bfloat16_in_numpy(tmp_path, data):
    weights = data.astype(pytest.importorskip("ml_dtypes").bfloat16)
    save_file({"w": weights}, tmp_path / "model")
    found = Table.open(tmp_path / "model").gather([5, 4])
    assert (found.dtype, found.tobytes()) == (weights.dtype, weights[[5, 4]].tobytes())


def test_files_as_images_within_a_drive(tmp_path, npy, data):
    save_file({"w": data + 1}, tmp_path / "model")
    first = b"x" * 1001 + npy(data).read_bytes()
    (tmp_path / "drive").write_bytes(first + (tmp_path / "model").read_bytes() + b"y" * 5000)
    with nvm_gpu.open(tmp_path / "drive") as drive:
        with Table.open(drive, offset=1001) as table:
            assert np.array_equal(table.gather([299]), data[[299]])
        table = Table.open(drive, name="w", offset=len(first))
        assert np.array_equal(table.gather([299]), data[[299]] + 1)


def test_raw_rows_are_counted(tmp_path, data):
    data.tofile(tmp_path / "raw")
    for dtype in (np.int32, "i4", "int32", data.dtype):
        table = Table.open(tmp_path / "raw", dtype=dtype, shape=(-1, 10, 10), offset=400)
        assert (table.shape, table.dtype) == ((299, 10, 10), "int32")
    assert np.array_equal(table.gather([0]).ravel(), data[1])


@pytest.mark.parametrize(
    ("array", "words"),
    [
        (np.asfortranarray(np.ones((3, 4))), "Fortran-ordered"),
        (np.ones((3, 4), ">f4"), r"big-endian \(>f4\)"),
        (np.zeros(3, [("a", "i4")]), "only plain numbers"),
        (np.array(["text"]), "only plain numbers"),
        (np.array([None]), "only plain numbers"),
        (np.float32(1), "scalar"),
    ],
)
def test_an_array_without_plain_rows(npy, array, words):
    with pytest.raises(ValueError, match=words):
        Table.open(npy(array))


def test_a_file_cut_anywhere_is_called_truncated(tmp_path, npy, data):
    save_file({"w": data}, tmp_path / "model")
    for path, least in [(npy(data), 1), (tmp_path / "model", 9)]:
        for size in (path.stat().st_size - 1, 500, 60, 11, 9, least):
            os.truncate(path, size)
            with pytest.raises(ValueError, match=f"truncated: .* has only {size}$"):
                Table.open(path)


def safetensors(header):
    text = header if isinstance(header, bytes) else json.dumps({"w": header}).encode()
    return len(text).to_bytes(8, "little") + text + bytes(64)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "pass dtype= and shape="),
        (b"PK\3\4" + bytes(99), "zip archive"),
        (b"\x93NUMPY\x09\0" + bytes(99), "version 9.0"),
        (b"\x93NUMPY\1\0\4\0{'a'", "damaged .npy header"),
        (b"\x93NUMPY\2\0\xff\xff\xff\xff", "claims 4294967295 bytes"),
        (safetensors(b"{no"), "damaged safetensors header"),
        (safetensors(b'{"w":' + b"[" * 100_000), "damaged safetensors header"),
        (safetensors([]), "damaged safetensors header: invalid length 0"),
        (safetensors({"dtype": "F32", "shape": [2], "data_offsets": [-8, 0]}), "integer `-8`"),
        (safetensors({"dtype": "F32", "shape": [2], "data_offsets": [0, 12]}), "invalid shape"),
        (safetensors({"dtype": "U8", "shape": [-2, -2], "data_offsets": [0, 4]}), "integer `-2`"),
        (safetensors({"dtype": "F3", "shape": [8], "data_offsets": [0, 3]}), "variant `F3`"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_table(tmp_path, content, words):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=words):
        Table.open(tmp_path / "file")


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"dtype": "f4"}, ValueError, "both dtype= and shape="),
        ({"dtype": "f4", "shape": (1,), "name": "w"}, ValueError, "for raw rows.* no name="),
        ({"name": "w"}, ValueError, "has no .npy or safetensors header"),
        ({"dtype": ">i2", "shape": (1,)}, ValueError, "big-endian"),
        ({"dtype": "flaot", "shape": (1,)}, TypeError, "unknown dtype 'flaot'"),
        ({"dtype": "f4", "shape": 5.0}, TypeError, "sequence of integers"),
        ({"dtype": "f4", "shape": (1.5,)}, TypeError, "not float"),
        ({"dtype": "f4", "shape": (1 << 62, 1 << 40)}, ValueError, "truncated"),
        ({"dtype": "f4", "shape": (-1, 3)}, ValueError, "4 bytes are left"),
        ({"dtype": "f4", "shape": (-1, 0)}, ValueError, "no bytes"),
        ({"offset": -1}, ValueError, "offset must be from 0"),
        ({"offset": 1 << 30}, ValueError, "has only 1048576"),
    ],
)
def test_options_that_do_not_fit(options, error, words):
    with pytest.raises(error, match=words):
        Table.open("emu:size=1M", **options)
