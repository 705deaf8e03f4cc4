"""Many files as one table."""

import os
import pickle

import numpy as np
import pytest
from conftest import run_program
from safetensors.numpy import save_file

import nvm_gpu
from nvm_gpu import Table


def rows(backend, table, indices, **options):
    return backend.get(table.gather(backend.put(np.asarray(indices)), **options))


@pytest.fixture
def shards(npy, data):
    parts = np.split(data, [1, 1, 120, 121, 290])
    return [npy(part, f"{number}.npy") for number, part in enumerate(parts)]


@pytest.mark.parametrize(
    "options", [{}, {"pin": "1G"}, {"page_cache": "bypass"}, {"cache": "64K"}], ids=str
)
def test_npy_shards_of_any_length(backend, shards, data, random, options):
    with Table.concat(shards, **options) as table:
        assert (table.shape, table.dtype) == (data.shape, "int32")
        for indices in (np.arange(300), random.integers(300, size=(2, 4200))):
            assert np.array_equal(rows(backend, table, indices), data[indices])
        assert not rows(backend, table, [300], padding_index=300).any()
        with pytest.raises(IndexError, match="index 300, at position 1"):
            rows(backend, table, [0, 300])
        if backend.has_kernels and "pin" in options:
            assert table.stats().page_cache > 0 == table.stats().drive


def test_raw_shards_that_end_with_a_page(backend, tmp_path, random):
    data = random.integers(256, size=(9000, 512), dtype=np.uint8)
    paths = [tmp_path / str(number) for number in range(5)]
    for path, part in zip(paths, np.split(data, [8, 16, 16, 4096]), strict=True):
        part.tofile(path)
    # Neighbours share a command, which then spans files.
    table = Table.concat(paths, dtype="uint8", shape=(-1, 512), pin=0)
    assert np.array_equal(rows(backend, table, np.arange(9000)), data)


def test_tensors_of_safetensors_files(backend, tmp_path, data):
    save_file({"w": data[:100], "v": data[200:], "odd": np.zeros(3, "u1")}, tmp_path / "a")
    save_file({"w": data[100:200]}, tmp_path / "b")
    table = Table.concat([tmp_path / "a", tmp_path / "b", (tmp_path / "a", "v")], name="w")
    assert np.array_equal(rows(backend, table, np.arange(300)), data)


def test_tables_of_one_raw_drive(backend):
    drive = nvm_gpu.open("emu:size=1M")
    late, early = (Table.open(drive, dtype="int64", shape=(5, 3), offset=at) for at in (70_008, 8))
    table = Table.concat([Table.concat([late, early]), late])
    assert rows(backend, table, [4, 5, 10])[:, 0].tolist() == [70_008 + 97, 9, 70_009]
    with pytest.raises(ValueError, match="not those of a file"):
        Table.concat([late, Table.open("emu", dtype="int64", shape=(5, 3))])


def test_a_pattern_gives_its_files_in_numeric_order(tmp_path, data):
    folder = tmp_path / "run [1]"
    folder.mkdir()
    for number, part in enumerate(np.split(data, 12)):
        np.save(folder / f"part-{number}.npy", part)
    (folder / "part-x.npy").mkdir()
    for pattern in (folder / "part-*.npy", f"{folder}/part-*.npy"):
        assert np.array_equal(Table.concat(pattern)[:], data)


def test_open_tables_of_any_files_at_any_offsets(backend, tmp_path, npy, data):
    (tmp_path / "raw").write_bytes(b"odd" + data[:100].tobytes() + b"end")
    save_file({"v": data[:7], "w": data[200:]}, tmp_path / "model")
    parts = [
        Table.open(tmp_path / "raw", dtype="int32", shape=(100, 100), offset=3),
        Table.concat([npy(data[100:150], "a.npy"), npy(data[150:200], "b.npy")]),
        Table.open(tmp_path / "model", name="w"),
    ]
    with Table.concat(parts, writable=True) as table:
        parts[0].close()
        assert np.array_equal(rows(backend, table, np.arange(300)), data)
        table.scatter(backend.put(np.array([99, 200])), backend.put(-data[:2]))
        assert np.array_equal(parts[2][0], -data[1])
    assert (tmp_path / "raw").read_bytes()[-403:] == (-data[0]).tobytes() + b"end"


def test_large_shards_are_pinned_across_the_gaps_between_them(kernels, npy, random):
    parts = [random.integers(1 << 31, size=(33_001, 128), dtype=np.int32) for _ in range(2)]
    table = Table.concat([npy(part, f"{n}.npy") for n, part in enumerate(parts)], pin="1G")
    table.warm(0)
    indices = [0, 33_000, 33_001, 66_001]
    assert np.array_equal(rows(kernels, table, indices), np.concatenate(parts)[indices])
    assert table.stats().pinned > 32 << 20


@pytest.mark.parametrize("sizes", [[5, 0, 9000, 1, 4096, 70], [8192, 4096, 33]], ids=str)
def test_ranges_of_a_drive_span_its_files(backend, tmp_path, random, sizes):
    content = random.integers(256, size=sum(sizes), dtype=np.uint8)
    for number, part in enumerate(np.split(content, np.cumsum(sizes)[:-1]), 8):
        part.tofile(tmp_path / f"{number}.bin")
    with nvm_gpu.Drive.concat(tmp_path / "*.bin", writable=True, pin="1G") as drive:
        assert (drive.size, list(drive.starts)) == (len(content), [0, *np.cumsum(sizes)[:-1]])
        starts = np.array([0, 3, 8000, len(content) - 4200])
        found = drive.read_ranges(backend.put(starts), 4200)
        assert backend.get(found).tobytes() == b"".join(content[at:][:4200] for at in starts)
        content[2:10_002] = 7
        drive.write_ranges(backend.put(np.array([2])), 10_000, backend.put(content[2:10_002]))
        pickled = pickle.dumps(drive)
    files = [tmp_path / f"{number}.bin" for number in range(8, 8 + len(sizes))]
    assert b"".join(file.read_bytes() for file in files) == content.tobytes()
    assert pickle.loads(pickled).read_into(bytearray(len(content))) == content.tobytes()
    files[0].write_bytes(b"x")
    with pytest.raises(ValueError, match="has changed its size"):
        pickle.loads(pickled)


def test_shards_with_no_rows(backend, npy, data):
    nothing = npy(np.zeros(0), "nothing.npy")
    assert Table.concat([nothing, npy(data)]).shape == data.shape
    with pytest.raises(IndexError, match="for 0 rows"):
        rows(backend, Table.concat([nothing, nothing]), [0])


def test_what_cannot_be_joined(npy, data, tmp_path):
    first = npy(data)
    for shards, error, words in [
        ([], ValueError, "is empty"),
        (tmp_path / "gone-*.npy", ValueError, "no file matches"),
        ([first, Table.open(first)], TypeError, "all tables, or all files"),
        ({first}, TypeError, "in order"),
        ([first, npy(data[:, :9], "b.npy")], ValueError, r"b.npy has rows of int32 \(9,\), but"),
        ([first, npy(data * 1.0, "c.npy")], ValueError, "c.npy has rows of float64"),
        ([first, tmp_path / "gone"], FileNotFoundError, "gone"),
        ([first, "/dev/null"], ValueError, "not a regular file"),
    ]:
        with pytest.raises(error, match=words):
            Table.concat(shards)
    with pytest.raises(ValueError, match="the same bytes"):
        Table.concat([first, first], writable=True)


def test_a_pickled_table_reads_its_headers_again(shards, data, npy):
    pickled = pickle.dumps(Table.concat(shards))
    assert np.array_equal(pickle.loads(pickled)[:], data)
    npy(data[:2], "0.npy")
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(pickled)


@pytest.mark.parametrize("backend", ["numpy", "simulator", "torch-gpu"], indirect=True)
def test_a_shard_that_changes_gives_new_rows_or_an_error(backend, shards, data, monkeypatch):
    monkeypatch.setenv("NVM_TEST_GPU_IS", "stale")
    table = Table.concat(shards, pin="1G")
    assert np.array_equal(rows(backend, table, [5]), data[[5]])
    np.save(shards[2], -data[1:120])
    assert np.array_equal(rows(backend, table, [5]), -data[[5]])
    os.chmod(shards[2], 0o600)
    assert np.array_equal(rows(backend, table, [5]), -data[[5]])
    for change, words in [
        (lambda: np.save(shards[2], data[1:120].view("f4")), "2.npy has been saved again"),
        (lambda: os.truncate(shards[2], 200), "2.npy is now 200 bytes"),
    ]:
        change()
        with pytest.raises(ValueError, match=words):
            rows(backend, table, [5])


def test_a_writable_shard_has_one_writer(shards):
    with Table.concat(shards, writable=True), pytest.raises(ValueError, match="another writer"):
        nvm_gpu.open(shards[2], writable=True)
    nvm_gpu.open(shards[2], writable=True).close()


MANY = """
import resource, sys
import numpy as np
from conftest import Backend
from nvm_gpu import Table

backend, data = Backend(sys.argv[1]), np.arange(30_000 * 4).reshape(-1, 4)
resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
paths = [f"{number}.npy" for number in range(10_000)]
for path, part in zip(paths, np.split(data, 10_000)):
    np.save(path, part)
indices = np.random.default_rng(0).permutation(30_000)[:9000]
for pin in (0, "1G"):
    with Table.concat(paths, pin=pin, writable=pin != 0) as table:
        assert np.array_equal(backend.get(table.gather(backend.put(indices))), data[indices])
        if pin:
            table.scatter(backend.put(indices[:500]), backend.put(-data[:500]))
            found = backend.get(table.gather(backend.put(indices[:500])))
            assert np.array_equal(found, -data[:500])
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)
def test_ten_thousand_shards_with_1024_descriptors(backend, tmp_path):
    ended = run_program(MANY, backend.name, cwd=tmp_path)
    assert ended.returncode == 0, ended.stderr
