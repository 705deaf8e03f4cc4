"""Caches in GPU memory: a table's, and an array's for a caller's kernels."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import pytest

import nvm_gpu

SOURCE = r"""
#include <nvm/array.cuh>
extern "C" __global__ void add(nvm::Array<int> sums, nvm::Array<short> terms, long long shift) {
    const nvm_u64 i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < sums.size()) sums.set(i, sums[i] + terms[i + shift]);
}"""


@pytest.mark.parametrize("row_size", [1, 7, 400, 512, 3001, 20_000])
def test_rows_of_any_size_pass_through_a_tiny_cache(backend, npy, random, row_size):
    data = random.integers(256, size=(200_000 // row_size + 20, row_size), dtype=np.uint8)
    with nvm_gpu.Table.open(npy(data), cache="32KiB") as table:
        for _ in range(2):
            # Between them, the batches have more rows than fit.
            indices = random.integers(len(data), size=150 if row_size > 32 else 2000)
            assert np.array_equal(backend.get(table.gather(backend.put(indices))), data[indices])
        assert (table.cache_counts().evictions > 0) == backend.has_kernels


def test_a_table_that_fits_its_cache_is_read_once(kernels, npy, data, random):
    table = nvm_gpu.Table.open(npy(data), cache="8GiB")
    assert table.cache_counts() == (0, 0, 0, 0)
    for earlier in range(3):
        indices = random.permutation(len(data))
        assert np.array_equal(kernels.get(table.gather(kernels.put(indices))), data[indices])
        assert table.cache_counts() == (earlier * len(data), len(data), 0, 0)


def test_rows_that_are_larger_than_the_cache_pass_it_by(kernels, npy, random):
    data, indices = random.integers(256, size=(3, 5000), dtype=np.uint8), np.array([2, 0, 2])
    table = nvm_gpu.Table.open(npy(data), cache="4KiB")
    for _ in range(2):
        assert np.array_equal(kernels.get(table.gather(kernels.put(indices))), data[indices])
    assert table.cache_counts() == (0, 6, 0, 0)


def test_a_sorted_batch_mixes_hits_misses_repeats_and_padding(kernels, npy, random):
    data = random.integers(256, size=(3000, 37), dtype=np.uint8)
    table = nvm_gpu.Table.open(npy(data), cache="64KiB")
    for _ in range(3):
        indices = random.integers(-1, len(data), size=9000)
        rows = kernels.get(table.gather(kernels.put(indices), padding_index=-1))
        assert np.array_equal(rows, np.where(indices[:, None] < 0, 0, data[indices]))
    assert min(table.cache_counts()[:3]) > 0


def test_a_cached_table_outlives_its_errors(kernels):
    table = nvm_gpu.Table.open("emu:error-lba=9", dtype="int64", shape=(-1, 64), cache=1 << 20)
    for _ in range(2):
        with pytest.raises(OSError, match="read at block 9 of emu failed"):
            table.gather(kernels.put(np.array([1, 9, 2])))
    with pytest.raises(IndexError, match="index -1, at position 1"):
        table.gather(kernels.put(np.array([1, -1])))
    assert kernels.get(table.gather(kernels.put(np.array([8]))))[0, 0] == 8 * 512 + 1


def test_a_changed_file_is_not_served_from_the_cache(kernels, npy, data):
    path, first = npy(data), kernels.put(np.array([0]))
    table = nvm_gpu.Table.open(path, cache="1MiB")
    table.gather(first)
    np.save(path, data + 1)
    with pytest.raises(ValueError, match="has changed since it was cached"):
        table.gather(first)
    again = pickle.loads(pickle.dumps(table))
    assert np.array_equal(kernels.get(again.gather(first)), data[:1] + 1)
    assert again.cache_counts().misses == 1


@pytest.mark.parametrize("end", [nvm_gpu.Table.close, id])
def test_a_table_on_a_shared_drive_frees_its_cache(simulator, end):
    drive = nvm_gpu.open("emu:size=1M", writable=True)
    queues = drive.queues(requests=32)
    table = nvm_gpu.Table.open(drive, dtype="int64", shape=(-1, 8), cache="64K")
    table.gather([0])
    with pytest.raises(ValueError, match="would share blocks"):
        queues.array("64K", writable=True)
    end(table)
    if end is id:
        del table
        gc.collect()
    assert queues.array("64K", writable=True).size == 1 << 20


def test_a_bad_cache_is_refused_when_the_table_is_opened(npy, data):
    path = npy(data)
    for cache, words in [("lots", "cache: 'lots' is not"), (0, "too small"), (-1, "cache")]:
        with pytest.raises(ValueError, match=words):
            nvm_gpu.Table.open(path, cache=cache)
    with pytest.raises(TypeError, match="cache"):
        nvm_gpu.Table.open(path, cache=[1])
    with pytest.raises(ValueError, match="has no cache"):
        nvm_gpu.Table.open(path).cache_counts()


def test_the_life_of_an_array(simulator):
    drive = nvm_gpu.open("emu:size=1M,block=4K")
    queues = drive.queues(requests=32)
    refused = [
        ({"line_size": 5000}, "a power of two from 512 to 65536, not 5000"),
        ({"line_size": 512}, "less than a block"),
        ({"line_size": "64K"}, "too small"),
        ({"writable": True}, "open for reading"),
        ({"offset": 8, "size": 1 << 20}, "does not fit"),
        ({"offset": 2**64 - 1, "size": 2}, "does not fit"),
    ]
    for options, words in refused:
        with pytest.raises(ValueError, match=words):
            queues.array("64K", **options)
    array, dropped = queues.array("64K", offset=100, size=5000), queues.array("64K", size=0)
    with queues.launch(array) as (_, argument):
        assert argument["words"][0, 0] == array.size == 5000
        with pytest.raises(ValueError, match="in a launch"):
            array.close()
        del dropped
    with pytest.raises(ValueError, match="another's"), drive.queues(requests=32).launch(array):
        pass
    with array:
        assert array.counts() == nvm_gpu.Counts(0, 0, 0, 0)
    array.close()
    with pytest.raises(ValueError, match="is closed"), queues.launch(array):
        pass


def test_a_raw_kernel_updates_a_file_through_two_arrays(cupy, tmp_path, random):
    add = cupy.RawKernel(SOURCE, "add", options=("-std=c++17", f"-I{nvm_gpu.include_dir()}"))
    count, path = 1 << 20, tmp_path / "numbers"
    sums = random.integers(1000, size=count, dtype=np.int32)
    terms = random.integers(1000, size=count, dtype=np.int16)
    path.write_bytes(sums.tobytes() + terms.tobytes())
    queues = nvm_gpu.open(path, writable=True).queues()
    first = queues.array("256KiB", size=sums.nbytes, writable=True)
    second = queues.array("64KiB", offset=sums.nbytes, line_size=512)
    for _ in range(3):
        with queues.launch(first, second) as (_, *arrays):
            add((count // 128,), (128,), (*arrays, np.int64(0)))
    failure = pytest.raises(ValueError, match=f"the array has {count} items of 2 bytes")
    with failure, queues.launch(first, second) as (_, *arrays):
        add((1,), (128,), (*arrays, np.int64(count)))
    first.close()
    assert path.read_bytes() == (sums + 3 * terms).tobytes() + terms.tobytes()


LEFT_OPEN = r"""
import sys, cupy, numpy, nvm_gpu
add = cupy.RawKernel(sys.argv[2], "add", options=("-std=c++17", f"-I{nvm_gpu.include_dir()}"))
queues = nvm_gpu.open(sys.argv[1], writable=True).queues()
sums = queues.array("1GiB", size=40 << 20, writable=True)
terms = queues.array("1M", offset=40 << 20)
with queues.launch(sums, terms) as (_, *arrays):
    add(((10 << 20) // 128,), (128,), (*arrays, numpy.int64(0)))
assert sums.counts().write_backs == 0
"""


def test_an_array_that_is_open_at_exit_is_flushed(cupy, tmp_path, random):
    path, terms = tmp_path / "numbers", random.integers(1, 1000, size=10 << 20, dtype=np.int16)
    path.write_bytes(bytes(40 << 20) + terms.tobytes())
    command = [sys.executable, "-c", LEFT_OPEN, path, SOURCE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    assert np.array_equal(np.fromfile(path, np.int32, len(terms)), terms)


def test_stats_count_each_row_once_where_it_came_from(backend, npy, data):
    table, size = nvm_gpu.Table.open(npy(data), cache="1MiB"), data.nbytes
    for hits in (0, size if backend.has_kernels else 0):
        table.gather(backend.put(np.arange(len(data))))
        assert table.stats().gpu_cache == hits
    assert sum(table.stats()[:3]) == 2 * size
