"""Making files, and writing rows and bytes."""

import os
import resource
import subprocess
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conftest import start_program

import nvm_gpu
from nvm_gpu import Drive, Table


def rows(backend, table, indices):
    return backend.get(table.gather(backend.put(np.asarray(indices))))


def scatter(backend, table, indices, values, **options):
    table.scatter(backend.put(np.asarray(indices)), backend.put(values), **options)


@pytest.mark.parametrize("row_size", [1, 100, 512, 70_001])
def test_a_created_table_is_an_npy_file(backend, tmp_path, random, row_size):
    count = 2000 if row_size < 1000 else 12
    wanted = np.zeros((count, row_size), np.uint8)
    with Table.create(tmp_path / "new.npy", dtype="uint8", shape=wanted.shape) as table:
        for indices in (
            random.integers(count, size=(2, count // 4)),
            np.arange(3, count // 2),
            [count - 1],
        ):
            values = random.integers(256, size=(*np.shape(indices), row_size), dtype=np.uint8)
            scatter(backend, table, indices, values)
            # NumPy too keeps the last of a repeated index.
            wanted[indices] = values
            assert np.array_equal(rows(backend, table, np.arange(count)), wanted)
        table.flush()
    assert np.array_equal(np.load(tmp_path / "new.npy"), wanted)


def test_a_bad_index_writes_nothing_and_the_padding_is_skipped(backend, npy, data):
    table = Table.open(npy(data), writable=True)
    with pytest.raises(IndexError, match="index -1, at position 2"):
        scatter(backend, table, [0, 1, -1], -data[:3])
    assert np.array_equal(table[:], data)
    scatter(backend, table, [-1, 7, -1], -data[:3], padding_index=-1)
    data[7] = -data[1]
    assert np.array_equal(table[:], data)
    with pytest.raises(TypeError, match="is int64, but the table is int32"):
        scatter(backend, table, [0], data[:1].astype(np.int64))
    with pytest.raises(ValueError, match="for reading only"):
        scatter(backend, Table.open(table._drive.name), [0], data[:1])


@pytest.mark.parametrize("cache", [None, "64K"])
def test_a_gather_sees_a_scatter_through_every_tier(kernels, npy, data, cache):
    table, everything = Table.open(npy(data), writable=True, cache=cache, pin="1G"), np.arange(300)
    for turn in range(1, 5):
        assert np.array_equal(rows(kernels, table, everything), data)
        data[turn::7] += 1
        # The last is the CPU's, if there is a GPU.
        if turn < 4:
            scatter(kernels, table, everything[turn::7], data[turn::7], check=turn == 1)
        else:
            table.scatter(everything[turn::7], data[turn::7])
    assert np.array_equal(rows(kernels, table, everything), data)
    stats = table.stats()
    assert (stats.gpu_cache if cache else stats.page_cache) > 0 == stats.drive


def test_our_writes_keep_the_pins_and_another_s_ends_them(kernels, npy, data):
    table = Table.open(npy(data), writable=True, pin="1G")
    rows(kernels, table, [0])
    for _ in range(3):
        scatter(kernels, table, [5], data[:1])
        table.check()
        assert table.stats().pinned
    npy(-data)
    assert np.array_equal(rows(kernels, table, [5]), -data[[5]])


@pytest.mark.parametrize("joined", [False, True])
def test_large_writes_to_cached_pages(backend, npy, random, joined):
    data = np.zeros((8, 1 << 17), np.uint8)
    path = npy(data)
    table = Table.concat([path], writable=True) if joined else Table.open(path, writable=True)
    # Blocks that no write call touches, and whose pages the first turn leaves dirty.
    for value in (1, 2):
        time.sleep(0.02)
        before = path.stat().st_mtime_ns
        table._drive.write_from(backend.put(np.full(1 << 17, value, np.uint8)), 1 << 18)
        assert path.stat().st_mtime_ns > before
    data.ravel()[(1 << 18) - 128 :][: 1 << 17] = 2
    data[[7, 0]] = values = random.integers(256, size=(2, 1 << 17), dtype=np.uint8)
    scatter(backend, table, [7, 0], values)
    assert np.array_equal(np.load(path), data)
    os.truncate(path, 1 << 19)
    with pytest.raises((OSError, ValueError), match="is now 524288 bytes"):
        table._drive.write_from(backend.put(values), 1 << 19)
    assert path.stat().st_size == 1 << 19


@pytest.fixture(params=["ext4", "tmpfs"])
def small_disk(request, tmp_path):
    """A file system of 4 MiB."""
    image, folder = tmp_path / "image", tmp_path / "folder"
    image.write_bytes(bytes(4 << 20))
    folder.mkdir()
    script = {
        "ext4": 'mkfs.ext4 -q "$0" && mount -o loop "$0" "$1"',
        "tmpfs": 'mount -t tmpfs -o size=4M none "$1"',
    }[request.param]
    if subprocess.run(["sh", "-c", script, image, folder], capture_output=True).returncode:
        pytest.skip(f"cannot make and mount {request.param} here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_full_disk_fails_a_write_to_cached_holes(backend, small_disk):
    (small_disk / "file").touch()
    os.truncate(small_disk / "file", 8 << 20)
    options = {"dtype": "uint8", "shape": (-1, 4096), "writable": True}
    with Table.open(small_disk / "file", **options) as table:
        (small_disk / "file").read_bytes()
        ids, rows = backend.put(np.arange(2048)), backend.put(np.ones((2048, 4096), np.uint8))
        table.scatter(ids[:2], rows[:2])
        with pytest.raises(OSError, match="No space left"):
            table.scatter(ids, rows)
        assert backend.get(table.gather(ids[:2])).all()


KILLED = """
import itertools, sys
import numpy as np
from conftest import Backend, Table

backend, table = Backend(sys.argv[1]), Table.open(sys.argv[2], writable=True)
ids = backend.put(np.random.default_rng(0).permutation(len(table)))
zeros = backend.put(np.zeros(table.shape, np.int64))
for version in itertools.count(1):
    table.scatter(ids, zeros + ids[:, None] + (version << 32), check=False)
    if version % 2:
        table.flush()
        print(version, flush=True)
"""


@pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)
def test_a_kill_during_scatters_loses_no_flushed_row_and_misplaces_none(backend, npy):
    path = npy(np.zeros((100_000 if backend.on_gpu else 1000, 20), np.int64))
    with start_program(KILLED, backend.name, path) as writer:
        flushed = [int(writer.stdout.readline()) for _ in range(3)][-1]
        time.sleep(0.002)
        writer.kill()
    found = np.load(path)
    assert (found >> 32 >= flushed).all()
    assert (found & 0xFFFFFFFF == np.arange(len(found))[:, None]).all()
    Table.open(path, writable=True).close()


def test_threads_whose_rows_share_blocks_lose_none(backend):
    table = Table.open(
        "emu:size=1M,block=4K", dtype="int32", shape=(4000, 3), offset=2, writable=True
    )
    values = np.arange(12_000, dtype=np.int32).reshape(-1, 3)

    def write(first):
        indices = np.arange(first, 4000, 4)
        if first == 0:
            table.scatter(indices, values[indices])
        else:
            scatter(backend, table, indices, values[indices])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert np.array_equal(table[:], values)


def test_a_failed_write_names_its_block(backend):
    table = Table.open("emu:error-lba=9", dtype="uint8", shape=(-1, 512), offset=0, writable=True)
    values = np.ones((1, 512), np.uint8)
    with pytest.raises(OSError, match="write at block 9 of emu failed: write fault"):
        scatter(backend, table, [9], values)
    scatter(backend, table, [10], values)
    assert np.array_equal(rows(backend, table, [10]), values)


def test_another_cache_of_the_rows_refuses_a_write(kernels, npy, data):
    drive = nvm_gpu.open(npy(data), writable=True)
    with Table.open(drive, cache="64K") as cached:
        rows(kernels, cached, [0])
        with pytest.raises(ValueError, match="caches them"):
            scatter(kernels, Table.open(drive), [0], data[:1])
    scatter(kernels, Table.open(drive), [0], data[1:2])
    assert np.array_equal(Table.open(drive)[0], data[1])


def test_a_file_changes_its_length_only_when_asked(backend, tmp_path, random):
    path, content = tmp_path / "new", random.integers(256, size=200_001, dtype=np.uint8)
    with Drive.create(path, 0) as drive:
        drive.resize("1e3")
        table = Table.open(drive, dtype="uint8", shape=(1000,))
        with pytest.raises(ValueError, match="past the end"):
            drive.write_from(backend.put(content), 7)
        assert path.stat().st_size == drive.size == 1000
        drive.resize(200_008)
        drive.write_from(backend.put(content), 7)
        assert path.read_bytes() == bytes(7) + content.tobytes()
        assert rows(backend, table, [7]) == content[0]
        drive.resize(10)
        with pytest.raises(ValueError, match="past the end"):
            rows(backend, table, [7])
        with pytest.raises(ValueError, match="another writer"):
            nvm_gpu.open(path, writable=True)
    assert path.read_bytes() == bytes(7) + content[:3].tobytes()


def test_what_cannot_be_made_or_resized(tmp_path, npy, data):
    for make in (
        lambda: Drive.create(npy(data), 5),
        lambda: Table.create(npy(data), dtype="f4", shape=(1,)),
    ):
        with pytest.raises(FileExistsError):
            make()
        assert np.array_equal(np.load(tmp_path / "table.npy"), data)
    with pytest.raises(ValueError, match="names a drive"):
        Drive.create("emu", 5)
    with pytest.raises(ValueError, match="too small"):
        Table.create(tmp_path / "new", dtype="f4", shape=(1,), cache=1)
    with pytest.raises(ValueError, match="for reading only"):
        nvm_gpu.open(npy(data)).resize(5)
    with pytest.raises(RuntimeError, match="not one file"):
        nvm_gpu.open("emu", writable=True).resize(5)
    drive, limits = (
        nvm_gpu.open(npy(data), writable=True),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        for grow in (lambda: drive.resize("2M"), lambda: Drive.create(tmp_path / "new", "2M")):
            with pytest.raises(OSError, match="2 MiB: File too large"):
                grow()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["table.npy"]
    assert np.array_equal(Table.open(drive)[:], data)


def test_queues_keep_a_drive_s_size(kernels, tmp_path):
    drive = Drive.create(tmp_path / "new", 4096)
    with drive.queues(requests=32), pytest.raises(ValueError, match="queues, an array or"):
        drive.resize(0)
    drive.resize(0)
    assert drive.size == 0


@pytest.mark.parametrize(("seed", "options"), [(0, {}), (1, {"pin": 0}), (2, {"cache": "32K"})])
def test_a_seeded_mix_on_joined_files_agrees_with_a_model(backend, npy, seed, options):
    random = np.random.default_rng(seed)
    row, lengths = int(random.integers(20, 700)), random.integers(200, size=40)
    model = random.integers(256, size=(lengths.sum(), row), dtype=np.uint8)
    ends = np.cumsum(lengths)
    paths = [npy(part, f"{n}.npy") for n, part in enumerate(np.split(model, ends[:-1]))]
    table = Table.concat(paths, writable=True, **options)
    drive, starts = (
        table._drive,
        np.concatenate([it.offset + row * np.arange(it.shape[0]) for it in table._shards]),
    )
    for _ in range(1000 if backend.on_gpu else 60):
        # On a GPU, the CPU takes some of the turns.
        put, get = (np.copy, np.copy) if random.random() < 0.2 else (backend.put, backend.get)
        indices, check = (
            random.integers(len(model), size=random.integers(1, 300)),
            random.random() < 0.5,
        )
        distinct = random.permutation(np.unique(indices))
        first = random.integers(row, size=len(distinct))
        count = random.integers(row - first + 1)
        pieces = [
            model[n, at : at + size] for n, at, size in zip(distinct, first, count, strict=True)
        ]
        ranges = put(starts[distinct] + first), put(count)
        match random.choice(["gather", "gather", "scatter", "read", "write", "flush"]):
            case "gather":
                assert np.array_equal(get(table.gather(put(indices))), model[indices])
            case "scatter":
                model[indices] = values = random.integers(
                    256, size=(len(indices), row), dtype=np.uint8
                )
                table.scatter(put(indices), put(values), check=check)
            case "read":
                assert np.array_equal(get(drive.read_ranges(*ranges)), np.concatenate(pieces))
            # A write of ranges would leave the table's cache stale, and is refused.
            case "write" if "cache" not in options:
                for piece in pieces:
                    piece += 1
                drive.write_ranges(*ranges, put(np.concatenate(pieces)), check=check)
            case "flush":
                table.flush()
                assert np.array_equal(np.concatenate([np.load(path) for path in paths]), model)
    table.close()
    assert np.array_equal(np.concatenate([np.load(path) for path in paths]), model)


def test_a_read_only_source_is_not_copied(tmp_path):
    source = np.ones(64 << 20, np.uint8)
    source.flags.writeable = False
    with nvm_gpu.Drive.create(tmp_path / "out", 4096) as drive:
        tracemalloc.start()
        drive.write_ranges([0], 4096, source, places=[0])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 1 << 20
    assert (tmp_path / "out").read_bytes() == b"\1" * 4096
