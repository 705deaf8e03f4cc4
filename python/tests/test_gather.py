"""What a gather returns, and what it leaves alone."""

import pickle
import threading
import tracemalloc

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Table

ROW_SIZES = [1, 4, 7, 16, 400, 512, 513, 3072, 4096, 8191, 20000, 65536, 200001]
DTYPES = ["bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32", "float64"]


def test_rows_of_any_size_from_any_byte(backend, random, tmp_path):
    content = random.integers(256, size=1 << 20, dtype=np.uint8)
    content.tofile(tmp_path / "raw")
    with nvm_gpu.open(tmp_path / "raw") as drive:
        for size in ROW_SIZES:
            # The last puts the end of the table at that of the file.
            for offset in (0, 3, 128, len(content) % size):
                rows = (len(content) - offset) // size
                table = Table.open(drive, dtype="uint8", shape=(rows, size), offset=offset)
                some = random.integers(rows, size=min(70, 100_000 // size))
                indices = np.concatenate([[0, rows - 1, rows - 1], some])
                wanted = content[offset:][: rows * size].reshape(rows, size)[indices]
                found = backend.get(table.gather(backend.put(indices)))
                assert np.array_equal(found, wanted), (size, offset)


def test_every_dtype(backend, random, npy):
    for dtype in [*DTYPES, "complex64", "complex128"]:
        data = random.integers(-2, 3, size=(50, 3, 5)).astype(dtype)
        with Table.open(npy(data)) as table:
            assert (table.dtype, table.shape, len(table)) == (dtype, (50, 3, 5), 50)
            found = backend.get(table.gather(backend.put(np.array([49, 0, 7, 7]))))
        assert found.dtype == data.dtype
        assert np.array_equal(found, data[[49, 0, 7, 7]]), dtype


def test_indices_of_any_type_shape_and_stride(backend, random, npy, data):
    table, indices = Table.open(npy(data)), random.integers(128, size=24)
    for dtype in ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"):
        found = table.gather(backend.put(indices.astype(dtype)))
        assert np.array_equal(backend.get(found), data[indices]), dtype
    views = [lambda a: a[::3], lambda a: a.reshape(2, 3, 4), lambda a: a.reshape(6, 4)[:, 1]]
    for view in [*views, lambda a: a[5:6].reshape(())]:
        found = table.gather(view(backend.put(indices)))
        assert np.array_equal(backend.get(found), data[view(indices)])


def test_lists_reversed_and_read_only_arrays_are_indices_too(npy, data):
    table = Table.open(npy(data))
    for indices in ([3, 1], (2,), range(5), [], np.arange(9)[::-2], np.broadcast_to(4, 6)):
        assert np.array_equal(table.gather(indices), data[np.array(indices, dtype=int)])


def test_arrays_of_any_library_with_dlpack(backend, npy, data):
    class Foreign:
        def __init__(self, array):
            self.__dlpack__ = array.__dlpack__
            self.__dlpack_device__ = array.__dlpack_device__

    table, out = Table.open(npy(data)), backend.put(np.zeros_like(data[:3]))
    indices = Foreign(backend.put(np.array([9, 8, 9])))
    table.gather(indices, Foreign(out))
    assert np.array_equal(backend.get(out), data[[9, 8, 9]])
    with pytest.raises(TypeError, match="like a Foreign; pass out="):
        table.gather(indices)


def test_nothing_to_gather(backend, npy, data):
    none = backend.put(np.zeros(0, np.int64))
    assert tuple(Table.open(npy(data)).gather(none).shape) == (0, 100)
    assert tuple(Table.open(npy(data[:0], "no-rows.npy")).gather(none).shape) == (0, 100)
    hollow = Table.open(npy(data[:, :0], "hollow.npy"))
    assert tuple(hollow.gather(backend.put(np.array([299, 0]))).shape) == (2, 0)
    with pytest.raises(IndexError, match="index 300"):
        hollow.gather(backend.put(np.array([300])))


@pytest.mark.parametrize("key", [np.s_[5:], np.s_[::-2], np.s_[3:, 1]], ids=str)
def test_a_slice_takes_only_the_memory_of_its_result(npy, random, key):
    data = random.integers(256, size=(8_000_000, 2), dtype=np.uint8)
    table = Table.open(npy(data))
    tracemalloc.start()
    found = table[key]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, data[key])
    assert peak < found.nbytes + (4 << 20)


def test_a_table_of_scalars(backend, npy, data):
    found = Table.open(npy(data[:, 0].copy())).gather(backend.put(np.array([299, 1])))
    assert np.array_equal(backend.get(found), data[[299, 1], 0])


@pytest.mark.parametrize("size", [4, 31, 400, 3072, 9001])
def test_the_bytes_around_a_sliced_output_stay(backend, random, npy, size):
    data = random.integers(256, size=(40, size), dtype=np.uint8)
    table, indices = Table.open(npy(data)), random.integers(40, size=35)
    # An odd width gives the rows every alignment.
    for width, place in [(size, np.s_[2:37]), (size + 21 | 1, np.s_[1:71:2, 5 : 5 + size])]:
        wanted = np.full((72, width), 0xEE, np.uint8)
        whole = backend.put(wanted)
        out = whole[place]
        assert table.gather(backend.put(indices), out=out) is out
        wanted[place] = data[indices]
        assert np.array_equal(backend.get(whole), wanted)


@pytest.mark.parametrize("gpu_is", ["", "display"])
def test_a_batch_with_more_rows_than_threads(backend, random, npy, data, monkeypatch, gpu_is):
    # With a display, the batch takes many launches.
    monkeypatch.setenv("NVM_TEST_GPU_IS", gpu_is)
    indices = random.integers(300, size=300_000 if backend.on_gpu else 5000)
    found = Table.open(npy(data)).gather(backend.put(indices))
    assert np.array_equal(backend.get(found), data[indices])


@pytest.mark.parametrize("keys", ["block=4K", "block=64K,mdts=64K", "mdts=8K,mqes=4,reorder=1"])
def test_a_table_far_into_a_raw_drive(backend, random, keys):
    # Each word of emu holds its own offset, plus one.
    offset, rows, words = (1 << 39) + 8, 10_000_000, 1500
    drive = nvm_gpu.open(f"emu:{keys}")
    table = Table.open(drive, dtype="int64", shape=(rows, words), offset=offset)
    indices = random.integers(rows, size=40)
    wanted = offset + 8 * (indices[:, None] * words + np.arange(words)) + 1
    assert np.array_equal(backend.get(table.gather(backend.put(indices))), wanted)
    found = drive.read_into(backend.put(np.zeros(1 << 20, np.int64)), offset)
    assert np.array_equal(backend.get(found), offset + 8 * np.arange(1 << 20) + 1)


def test_read_into_at_any_offset_and_length(backend, random, tmp_path):
    content = random.integers(256, size=70_000_003 if backend.on_gpu else 3_000_003, dtype=np.uint8)
    content.tofile(tmp_path / "raw")
    drive, size = nvm_gpu.open(tmp_path / "raw"), len(content)
    assert (drive.size, drive.block_size, drive.name) == (size, 512, str(tmp_path / "raw"))
    ranges = [(0, size), (1, size - 1), (size - 1, 1), (size, 0), (511, 2), (512, 8192), (9, 70001)]
    for skew, (offset, length) in enumerate(ranges):
        wanted = np.full(length + 40, 0xEE, np.uint8)
        whole, place = backend.put(wanted), np.s_[16 + skew : 16 + skew + length]
        drive.read_into(whole[place], offset)
        wanted[place] = content[offset : offset + length]
        assert np.array_equal(backend.get(whole), wanted), (offset, length)
    floats = drive.read_into(backend.put(np.zeros((5, 7), np.float32)), offset=3)
    assert backend.get(floats).tobytes() == content[3:143].tobytes()


def test_threads_share_a_table_and_each_hears_of_its_own_error(backend, npy, data):
    table, outcomes = Table.open(npy(data)), []

    def work(number):
        indices = np.arange(number, 300, 4)
        for _ in range(10):
            found = table.gather(backend.put(indices))
            outcomes.append(np.array_equal(backend.get(found), data[indices]))
            try:
                table.gather(backend.put(np.array([1000 + number])))
            except IndexError as error:
                outcomes.append(f"index {1000 + number}," in str(error))

    threads = [threading.Thread(target=work, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert outcomes == [True] * 80


def test_the_cpu_writes_and_flushes_any_range(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes(1001))
    with nvm_gpu.open(path, writable=True) as drive:
        drive.write_from(b"hello", 510)
        drive.write_from(np.array([[1, 2]], "<u2"), 997)
        drive.write_from(b"", 1001)
        drive.flush()
        assert path.read_bytes() == bytes(510) + b"hello" + bytes(482) + b"\1\0\2\0"
        with pytest.raises(ValueError, match="past the end"):
            drive.write_from(b"xx", 1000)
        drive.write_from(np.arange(4, dtype="u1")[::-2])
        assert path.read_bytes()[:3] == b"\3\1\0"
    with pytest.raises(ValueError, match="reading only"):
        nvm_gpu.open(path).write_from(b"x")


def test_info_names_the_path_once_a_gpu_has_gathered(backend, npy, data):
    table = Table.open(npy(data), pin="1G")
    assert table.info().path is None
    table.gather(backend.put(np.array([0])))
    assert table.info().path == ("staged" if backend.has_kernels else None)
    assert ("in place" in table.info().reason) == backend.has_kernels


@pytest.mark.parametrize("cache", [None, "64KiB"])
def test_indices_of_any_strides_and_a_padding_index(backend, npy, data, random, cache):
    table, indices = Table.open(npy(data), cache=cache), random.integers(4, size=(6, 8))
    for padding in (2, -1, 1 << 40):
        wanted = np.where((indices == 2)[..., None], 0, data[indices])
        given = backend.put(np.where(indices == 2, padding, indices))
        found = table.gather(given.T[::2, 1:], padding_index=padding)
        assert np.array_equal(backend.get(found), wanted.transpose(1, 0, 2)[::2, 1:])


def test_options_are_checked_and_survive_a_pickle(npy, data, monkeypatch):
    path = npy(data)
    for options, words in [
        ({"threads": 0}, "threads must not be zero"),
        ({"pin": "much"}, "pin: 'much' is not"),
        ({"page_cache": "yes"}, "page_cache must be"),
        ({"data_path": "fast"}, "data_path must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            Table.open(path, **options)
    with pytest.raises(ValueError, match="the open Drive's own"):
        Table.open(nvm_gpu.open(path), pin=0)
    monkeypatch.setenv("NVM_PIN", "half")
    with pytest.raises(ValueError, match="NVM_PIN: 'half' is not"):
        Table.open(path)
    again = pickle.loads(pickle.dumps(Table.open(path, pin=0)))
    assert np.array_equal(again.gather([1]), data[[1]])
