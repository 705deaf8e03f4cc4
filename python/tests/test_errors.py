"""Failures raise, name their cause, and leave the table usable."""

import errno
import os
import pickle
import time

import numpy as np
import pytest
from conftest import apart, assert_works, blocks_of

import nvm_gpu
from nvm_gpu import Table


def test_an_index_out_of_range(backend):
    table = blocks_of("size=1M")
    for index, dtype in [
        (2048, "i8"),
        (-1, "i4"),
        (-128, "i1"),
        (-(2**63), "i8"),
        (2**64 - 1, "u8"),
    ]:
        indices = np.ones(100, dtype)
        indices[77] = index
        with pytest.raises(IndexError, match=f"^index {index}, at position 77, .* for 2048 rows$"):
            table.gather(backend.put(indices))
        assert_works(backend, table)


def test_a_failed_read(backend):
    table = blocks_of("error-lba=9")
    with pytest.raises(OSError, match="block 9 of emu failed: unrecovered read error"):
        table.gather(backend.put(np.arange(9, 6000, 2)))
    with pytest.raises(OSError, match="unrecovered read error"):
        table._drive.read_into(backend.put(np.zeros(99, np.int64)), 4500)
    assert_works(backend, table)


def test_a_read_that_never_completes(backend):
    table = blocks_of("drop=20", timeout=0.5)
    with pytest.raises(TimeoutError, match="raise the timeout"):
        table.gather(backend.put(apart(100)))
    assert_works(backend, table)


def test_a_file_truncated_while_open(backend, npy, data):
    path = npy(data)
    table = Table.open(path)
    os.truncate(path, 50_000)
    with pytest.raises(OSError, match="truncated|shorter|shrunk"):
        table.gather(backend.put(np.array([1, 299])))
    assert np.array_equal(backend.get(table.gather(backend.put(np.array([1])))), data[[1]])


def test_an_unchecked_failure_is_raised_once_by_the_next_check(backend, kernels):
    table = blocks_of("size=1M,error-lba=9")
    good = backend.put(np.array([3]))
    for bad, error in [(5000, IndexError), (9, OSError)]:
        for later in (table.check, lambda: table.gather(good)):
            table.gather(backend.put(np.array([bad])), check=False)
            rows = table.gather(good, check=False)
            with pytest.raises(error, match=f" {bad}"):
                later()
            assert backend.get(rows)[0, 0] == 3 * 512 + 1
            table.check()
    table.gather(backend.put(np.array([5000])), check=False)
    with pytest.raises(IndexError, match="5000"):
        table._drive.close()


def test_an_unchecked_failure_stays_with_its_table(kernels):
    table = blocks_of("size=1M")
    other = Table.open(table._drive, dtype="int64", shape=(-1, 64))
    table.gather(kernels.put(np.array([5000])), check=False)
    assert_works(kernels, other)
    with pytest.raises(IndexError, match="5000"):
        table.close()
    other.close()


def test_errors_have_classes_and_codes_that_survive_a_pickle(tmp_path):
    table = blocks_of("size=1M,drop=1,error-lba=9", timeout=0.5)
    for call, classes, codes in [
        (lambda: table.gather([0]), (nvm_gpu.DriveTimeoutError, TimeoutError), (None, None)),
        (lambda: table.gather([9]), (nvm_gpu.CommandError, OSError), (errno.EIO, 0x281)),
        (lambda: table.gather([-1]), (nvm_gpu.RowIndexError, IndexError), (None, None)),
        (lambda: nvm_gpu.open("emu-gpu"), (nvm_gpu.UsageError, ValueError), (None, None)),
        (
            lambda: nvm_gpu.open(tmp_path / "missing"),
            (nvm_gpu.SystemCallError, FileNotFoundError),
            (errno.ENOENT, None),
        ),
    ]:
        with pytest.raises(nvm_gpu.Error) as caught:
            call()
        for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
            assert all(isinstance(error, kind) for kind in classes)
            assert (error.errno, error.nvme_status) == codes
            assert (str(error), error.help) == (str(caught.value), caught.value.help)


def test_an_unchecked_gather_returns_early_and_keeps_its_arrays(backend, kernels):
    table = blocks_of("late=3@1s")
    assert_works(backend, table)
    start = time.monotonic()
    rows = table.gather(backend.put(np.arange(1000)), check=False)
    assert time.monotonic() - start < 1
    table.check()
    assert time.monotonic() - start >= 1
    assert np.array_equal(backend.get(rows)[:, 0], np.arange(1000) * 512 + 1)


def test_arrays_that_do_not_fit(backend, npy, data):
    table, indices = Table.open(npy(data)), backend.put(np.arange(4))

    def zeros(*shape, dtype=np.int32):
        return backend.put(np.zeros(shape, dtype))

    for out, error, words in [
        (zeros(4, 100, dtype=np.float32), TypeError, "is float32, but the table is int32"),
        (zeros(5, 100), ValueError, r"shape \(5, 100\), not \(4, 100\)"),
        (zeros(100, 4).T, ValueError, "Fortran-ordered"),
        (zeros(4, 200)[:, ::2], ValueError, "not contiguous"),
        ([0], TypeError, "DLPack, not list"),
    ]:
        with pytest.raises(error, match=words):
            table.gather(indices, out)
    for bad, error, words in [
        (zeros(4, dtype=np.float32), TypeError, "integers, not float32"),
        (zeros(4, dtype=bool), TypeError, "integers, not bool"),
    ]:
        with pytest.raises(error, match=words):
            table.gather(bad)
    drive = nvm_gpu.open("emu:size=4K")
    for out, offset, words in [
        (zeros(3, 4).T, 0, "Fortran-ordered"),
        (zeros(1024), 1, "past the end"),
        (zeros(1), 2**64 - 1, "past the end"),
        (zeros(1), -1, "offset must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            drive.read_into(out, offset)


def test_what_only_numpy_can_get_wrong(npy, data):
    table, frozen = Table.open(npy(data)), np.zeros((2, 100), np.int32)
    frozen.flags.writeable = False
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(200, np.int32), (2, 100), (4, 4))
    for indices, out, words in [
        (np.array([1, 2], ">i4"), None, "index array is big-endian"),
        ([1, 2], np.zeros((2, 100), ">i4"), "output is big-endian"),
        ([1, 2], frozen, "read-only"),
        ([1, 2], overlapping, "not contiguous"),
    ]:
        with pytest.raises(ValueError, match=words):
            table.gather(indices, out)


def test_what_cannot_be_opened(tmp_path):
    for name, options, error, words in [
        (tmp_path / "missing", {}, FileNotFoundError, "cannot open .*missing"),
        (tmp_path, {}, ValueError, "is a directory"),
        ("emu-gpu", {}, ValueError, "use emu"),
        ("emu:sise=1G", {}, ValueError, "sise"),
        ("emu", {"namespace": 2}, ValueError, "no active namespace 2"),
        ("emu", {"timeout": float("nan")}, ValueError, "timeout must be above 0"),
    ]:
        with pytest.raises(error, match=words):
            nvm_gpu.open(name, **options)


def test_use_after_close(npy, data):
    with nvm_gpu.open(npy(data)) as drive:
        with Table.open(drive) as table:
            pass
        with pytest.raises(ValueError, match="table is closed"):
            table.gather([0])
        table = Table.open(drive)
    with pytest.raises(ValueError, match="drive is closed"):
        table.gather([0])
    drive.close()
