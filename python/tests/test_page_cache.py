"""Rows that a GPU reads in place from the page cache, alone and mixed with lists."""

import mmap
import os
import time

import numpy as np
import pytest
from residency import cached_pages

import nvm_gpu
from nvm_gpu import Table

pytestmark = pytest.mark.parametrize("backend", ["simulator", "torch-gpu", "cupy"], indirect=True)
MIB = 1 << 20
# Batches from this size are sorted.
LARGE = 8192


@pytest.fixture(autouse=True)
def pins_are_asked_for(monkeypatch):
    monkeypatch.setenv("NVM_PIN", "2GiB")


@pytest.fixture
def path(disk):
    return disk / "table.npy"


def save(path, random, row_size=512, size=8 * MIB):
    data = random.integers(256, size=(size // row_size, row_size), dtype=np.uint8)
    np.save(path, data)
    return data


def evict(path, start=0):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)
    if cached_pages(path) * 4096 > start + 2 * MIB:
        pytest.skip("this file system keeps its pages")


def rows(backend, table, indices, **options):
    return backend.get(table.gather(backend.put(np.asarray(indices)), **options))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("row_size", [3, 100, 512, 20_001])
@pytest.mark.parametrize("pin", [0, 4 * MIB, None])
def test_every_mix_of_tiers_gives_the_same_rows(backend, path, random, row_size, pin):
    data = save(path, random, row_size)
    table = Table.open(path, pin=pin)
    padded = np.concatenate([data, np.zeros_like(data[:1])])
    for count in (1, 300, LARGE + 77) if row_size < 1000 or backend.on_gpu else (1, 40):
        # Repeats, neighbours, the padding, and the rows on either side of a zone's end.
        indices = random.integers(-1, len(data), size=count)
        indices[1::5], indices[2::5] = indices[0], (indices[0] + np.arange(2, count, 5)) % len(data)
        indices[3::50], indices[4::50] = -1, (4 * MIB - 128) // row_size
        whole = backend.put(np.full((count, row_size + 3), 7, np.uint8))
        table.gather(backend.put(indices), whole[:, 1:-2], padding_index=-1)
        assert np.array_equal(
            backend.get(whole), np.pad(padded[indices], ((0, 0), (1, 2)), constant_values=7)
        )
    stats = table.stats()
    assert stats.page_cache > 0 == stats.drive
    assert ("in place" in table.info().reason) == (pin != 0)
    assert stats.pinned == (-(-path.stat().st_size // 4096) * 4096 if pin is None else pin)
    assert any("pin" in text for text in table.info().warnings) == bool(pin)


@pytest.mark.parametrize("pin", [0, None])
def test_a_large_batch_fetches_each_row_once_and_names_a_bad_index(backend, path, random, pin):
    data, table = save(path, random, 64), Table.open(path, pin=pin)
    indices = random.integers(100, size=LARGE) * 999
    assert np.array_equal(rows(backend, table, indices), data[indices])
    assert sum(table.stats()[:3]) == 100 * 64
    indices[5000] = len(data)
    with pytest.raises(IndexError, match=f"index {len(data)}, at position 5000"):
        rows(backend, table, indices)


def test_neighbours_share_a_command(backend):
    # A lost command would end the gather. Each row's own would be 8192 of them.
    table = Table.open(nvm_gpu.open("emu:drop=2048", timeout=5), dtype="int64", shape=(LARGE, 8))
    indices = np.arange(LARGE)[::-1].copy()
    assert np.array_equal(rows(backend, table, indices)[:, 0], indices * 64 + 1)


def test_zones_arrive_while_rows_are_gathered(backend, path, random):
    data = save(path, random, 256, (1024 if backend.on_gpu else 130) * MIB)

    def gathers_meet_the_fill():
        """A fast disk may fill the page cache before the first gather has read anything."""
        evict(path)
        with Table.open(path, page_cache="fill") as table:
            results = []

            def gathers_until_pinned():
                indices = random.integers(len(data), size=LARGE if len(results) % 2 else 64)
                results.append((indices, table.gather(backend.put(indices), check=False)))
                return table.stats().pinned >= data.nbytes

            eventually(gathers_until_pinned)
            gathers_until_pinned()
            table.check()
            assert all(np.array_equal(backend.get(found), data[ids]) for ids, found in results)
            return table.stats().page_cache > 0 < table.stats().drive

    assert any(gathers_meet_the_fill() for _ in range(5))


def test_a_half_cached_file_stays_so_under_bypass(backend, path, random):
    data = save(path, random)
    evict(path, 4 * MIB)
    table, before = Table.open(path, page_cache="bypass"), cached_pages(path)
    indices = random.integers(len(data), size=LARGE)
    for _ in range(2):
        assert np.array_equal(rows(backend, table, indices), data[indices])
    assert table.stats().pinned // MIB == 4
    if not table.info().warnings:
        assert cached_pages(path) <= before + 1
    table.warm()
    assert table.stats().pinned > 8 * MIB


def test_a_miss_brings_in_no_page_but_its_own(backend, path, random):
    data = save(path, random, size=32 * MIB)
    table = Table.open(path, pin=0, threads=1)
    evict(path)
    before = cached_pages(path)
    # One page after another, which Linux takes for a reason to read ahead.
    for row in range(40_001, 40_161, 8):
        assert np.array_equal(rows(backend, table, [row]), data[[row]])
    assert cached_pages(path) - before == 20


def test_a_cold_file_is_filled_once_that_pays(backend, path, random):
    data = save(path, random, size=32 * MIB)
    evict(path)
    table = Table.open(path)
    assert np.array_equal(rows(backend, table, [40_000]), data[[40_000]])
    if not table.info().warnings:
        assert cached_pages(path) * 4096 < 8 * MIB
    indices = random.integers(len(data), size=1100)
    assert np.array_equal(rows(backend, table, indices), data[indices])
    assert table.stats().pinned > 32 * MIB


def overwrite(path, data, flags):
    file = os.open(path, os.O_WRONLY | flags)
    # An anonymous mapping is aligned as O_DIRECT needs.
    block = mmap.mmap(-1, 4096)
    block.write(b"\x55" * 4096)
    os.pwrite(file, block, 4096)
    os.close(file)
    data.reshape(-1)[4096 - 128 :][:4096] = 0x55


def save_again(path, data):
    data += 1
    np.save(path, data)


@pytest.mark.parametrize(
    "change",
    [
        lambda path, data: overwrite(path, data, 0),
        lambda path, data: overwrite(path, data, os.O_DIRECT),
        save_again,
    ],
    ids=["buffered", "direct", "saved again"],
)
def test_a_call_after_a_change_gives_the_new_bytes(backend, path, random, change, monkeypatch):
    monkeypatch.setenv("NVM_TEST_GPU_IS", "stale")
    data, table, indices = save(path, random), Table.open(path), np.arange(20)
    for _ in range(2):
        eventually(lambda: [table.warm(0), table.stats().pinned > 8 * MIB][1])
        before, times = table.stats(), path.stat()
        assert np.array_equal(rows(backend, table, indices), data[indices])
        assert table.stats().drive == before.drive
        change(path, data)
        os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
        assert np.array_equal(rows(backend, table, indices), data[indices])
        data[:20] = 0
        np.save(path, data)


def test_a_truncation_under_pins_is_an_error(backend, path, random, monkeypatch):
    monkeypatch.setenv("NVM_TEST_GPU_IS", "stale")
    data, table = save(path, random), Table.open(path)
    table.warm(0)
    os.truncate(path, 3 * MIB + 100)
    for _ in range(2):
        for row in (3 * MIB // 512, len(data) - 1):
            with pytest.raises(OSError, match="truncated|shorter"):
                rows(backend, table, [row])
        assert np.array_equal(rows(backend, table, [5]), data[[5]])
        table.warm(0)
    assert table.stats().pinned == 0


def test_a_file_that_is_saved_in_another_shape_is_refused(backend, path, random):
    data, table = save(path, random), Table.open(path)
    rows(backend, table, [0])
    np.save(path, data.view(np.float32))
    for indices in (backend.put(np.array([0])), [0]):
        with pytest.raises(ValueError, match="saved again, with another header"):
            table.gather(indices)


def test_a_range_that_is_read_again_is_read_in_place(backend, path, random):
    save(path, random)
    content, drive = np.fromfile(path, np.uint8), nvm_gpu.open(path)
    table = Table.open(drive)
    for offset, size in [(1, MIB + 5), (3, MIB), (16, 4096), (MIB - 7, 1)]:
        whole = backend.put(np.full(size + 5, 7, np.uint8))
        drive.read_into(whole[2:-3], offset)
        wanted = np.pad(content[offset:][:size], (2, 3), constant_values=7)
        assert np.array_equal(backend.get(whole), wanted)
        assert table.stats().pinned == (offset != 1) * 2 * MIB


def test_a_gpu_that_cannot_pin_works_and_says_why(backend, path, random, monkeypatch):
    if backend.on_gpu:
        pytest.skip("only the simulator can be made to refuse")
    monkeypatch.setenv("NVM_TEST_GPU_IS", "unpinnable")
    data, table = save(path, random), Table.open(path)
    assert np.array_equal(rows(backend, table, [3]), data[[3]])
    assert table.stats() == (0, 512, 0, 0)
    assert "cannot register read-only memory" in table.info().warnings[-1]


def test_nothing_is_pinned_unless_that_is_asked_for(backend, path, random, monkeypatch):
    monkeypatch.delenv("NVM_PIN")
    data, table = save(path, random), Table.open(path)
    table.warm(0)
    assert np.array_equal(rows(backend, table, [3]), data[[3]])
    assert table.stats() == (0, 512, 0, 0)
