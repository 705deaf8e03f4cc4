"""Files that others change in ways that are easy to miss, and loads beside their writers."""

import os
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import run_program

import nvm_gpu.numpy
from nvm_gpu import InvalidError, Table, _drive, _libraries

few_backends = pytest.mark.parametrize(
    "backend", ["numpy", "simulator", "torch-gpu"], indirect=True
)
with_kernels = pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)


def filled(path, value, dtype="i4"):
    np.save(path, np.full((64, 128), value, dtype))
    return path


def first_item(backend, table):
    return backend.get(table.gather(backend.put(np.arange(8))))[0, 0]


ON_OVERLAYFS = """
import sys
from conftest import Backend, Table
from test_changes import filled, first_item

backend = Backend(sys.argv[1])
for name, table in [
    ("a", Table.open("both/a.npy")),
    ("b", Table.open("both/b.npy", pin="1G")),
    ("c", Table.concat(["both/c.npy", "both/d.npy"])),
]:
    table.warm()
    assert first_item(backend, table) == 1
    filled(f"both/{name}.npy", 2)
    assert first_item(backend, table) == 2, name
"""


@few_backends
def test_a_file_of_a_container_s_image_is_followed_through_its_copy_up(backend, disk):
    for name in ("lower", "upper", "work", "both"):
        (disk / name).mkdir()
    for name in "abcd":
        filled(disk / "lower" / f"{name}.npy", 1)
    mount = 'mount -t overlay none -o lowerdir=lower,upperdir=upper,workdir=work both && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], cwd=disk, capture_output=True).returncode:
        pytest.skip("needs the right to mount overlayfs")
    ended = run_program(ON_OVERLAYFS, backend.name, prefix=prefix, cwd=disk)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("count", [1, 8, 40])
def test_another_header_through_a_mapping_is_noticed_after_many_calls(disk, count):
    table = Table.concat([filled(disk / f"{number}.npy", 1) for number in range(count)])
    for _ in range(5000):
        table.check()
    mapping = np.memmap(disk / "0.npy", "u1", "r+")
    mapping[:] = np.fromfile(filled(disk / "new.npy", 2, "f4"), "u1")
    with pytest.raises(InvalidError, match="0.npy has been saved again"):
        table[0]


@with_kernels
@pytest.mark.parametrize("parent", ["/dev/shm", "/var/tmp"])
def test_a_cache_stands_aside_while_a_writer_has_a_mapping(backend, parent):
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        path = filled(Path(folder, "a.npy"), 1)
        writer = np.load(path, mmap_mode="r+")
        writer[:] = 1
        table = Table.open(path, cache="1MiB")
        for value in (1, 1, 2, 3):
            writer[:] = value
            assert first_item(backend, table) == value
        assert "the cache is not in use" in table.info().warnings[-1]
        del writer
        assert [first_item(backend, table) for _ in range(3)] == [3] * 3
        assert table.cache_counts().hits > 0


@with_kernels
def test_a_rewrite_after_an_unchecked_scatter_is_noticed(backend, disk):
    table = Table.open(filled(disk / "a.npy", 1), writable=True, pin="1G")
    ids = backend.put(np.arange(1))
    table.scatter(ids, table.gather(ids), check=False)
    assert first_item(backend, table) == 1
    filled(disk / "a.npy", 2)
    assert first_item(backend, table) == 2
    table.scatter(ids, table.gather(ids) + 1)
    assert first_item(backend, table) == 3


@with_kernels
def test_one_long_direct_write_beside_gathers_leaves_no_old_row(backend, disk, monkeypatch):
    monkeypatch.setenv("NVM_TEST_GPU_IS", "stale")
    shape = (1 << (19 if backend.on_gpu else 16), 128)
    np.zeros(shape, "i4").tofile(disk / "a")
    table = Table.open(disk / "a", dtype="int32", shape=shape, pin="1G")
    ids = backend.put(np.arange(0, shape[0], shape[0] // 64))
    for value in (1, 2, 3):
        np.full(shape, value, "i4").tofile(disk / "new")
        table.warm(0)
        command = ["dd", "if=new", "of=a", "bs=256M", "conv=notrunc", "oflag=direct", "status=none"]
        with subprocess.Popen(command, cwd=disk) as writer:
            while writer.poll() is None:
                table.gather(ids)
        assert (backend.get(table.gather(ids)) == value).all()


@pytest.mark.parametrize("backend", ["torch-gpu"], indirect=True)
def test_a_scatter_from_the_cpu_beside_cached_gathers(backend, disk):
    table = Table.open(filled(disk / "a.npy", 0), writable=True, cache="1MiB")
    ids, stop = backend.put(np.arange(64)), threading.Event()

    def gather():
        while not stop.is_set():
            table.gather(ids)

    (thread := threading.Thread(target=gather)).start()
    try:
        for value in range(1, 100):
            table.scatter(np.arange(64), np.full((64, 128), value, "i4"))
            assert table.gather(ids).eq(value).all()
    finally:
        stop.set()
        thread.join()


def save_model(path, value, note=""):
    nvm_gpu.numpy.save_file({"w": np.full((9, 9), value)}, path, {"note": note})


def before(monkeypatch, name, change):
    """Has `change` happen just before the `Drive` method `name` runs."""
    method = getattr(_drive.Drive, name)

    def changing(*arguments, **options):
        change()
        return method(*arguments, **options)

    monkeypatch.setattr(_drive.Drive, name, changing)


def test_a_header_comes_from_the_file_that_was_opened(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    save_model(path, 1)
    before(monkeypatch, "_source", lambda: save_model(path, 2, "x" * 99))
    assert (Table.open(path)[:] == 1).all()
    monkeypatch.undo()
    with nvm_gpu.safe_open(path, "numpy") as file:
        save_model(path, 3)
        assert (file.get_tensor("w") == 2).all()


def test_a_shard_that_is_replaced_after_its_header_was_parsed_is_refused(tmp_path, monkeypatch):
    path = tmp_path / "model.safetensors"
    save_model(path, 1)
    before(monkeypatch, "_join", lambda: save_model(path, 2, "x" * 99))
    with pytest.raises(InvalidError, match="saved again, with another header"):
        Table.concat([(tmp_path, "w")])


def test_a_model_whose_file_is_replaced_while_it_is_opened_is_refused(tmp_path, monkeypatch):
    torch, describe = pytest.importorskip("torch"), _libraries.describe
    # The second file's header is read by Python, after the first one's.
    save_model(tmp_path / "first", 1)
    torch.save({"other": torch.ones(1)}, tmp_path / "second")
    (tmp_path / "index.json").write_text('{"weight_map": {"w": "first", "other": "second"}}')

    def replacing(*arguments):
        save_model(tmp_path / "first", 2, "x" * 99)
        return describe(*arguments)

    monkeypatch.setattr(_libraries, "describe", replacing)
    with pytest.raises(InvalidError, match="saved again, with another header"):
        nvm_gpu.numpy.load_file(tmp_path / "index.json")


@pytest.mark.parametrize("is_folder", [False, True])
def test_a_load_that_a_write_overtakes_is_refused(disk, is_folder):
    path = disk / "model.safetensors"
    save_model(path, 1)

    def overwrite(*_):
        with open(path, "r+b") as file:
            os.pwrite(file.fileno(), b"\2", path.stat().st_size - 8)

    # The first runs before the bytes are read, and the second before the load has ended.
    for hook in ("slices", "progress"):
        with pytest.raises(InvalidError, match="has changed while it was being loaded"):
            nvm_gpu.numpy.load_file(disk if is_folder else path, **{hook: overwrite})


@with_kernels
@pytest.mark.parametrize("writable", [False, True])
def test_a_cache_of_many_shards_notices_a_mapping_that_is_older_than_it(backend, disk, writable):
    paths = [filled(disk / f"{number}.npy", 1) for number in range(40)]
    writer = np.load(paths[0], mmap_mode="r+")
    table = Table.concat(paths, cache="1MiB", writable=writable)
    assert [first_item(backend, table) for _ in range(2)] == [1, 1]
    writer[:] = 2
    with pytest.raises(InvalidError, match="has changed since it was cached"):
        first_item(backend, table)


@pytest.mark.slow
def test_readers_of_25000_shards_do_not_keep_each_other_busy(disk):
    paths = [disk / f"{number}.npy" for number in range(25_000)]
    for path in paths:
        np.save(path, np.zeros((1, 4), "i4"))
    table = Table.concat(paths)
    reader = "import nvm_gpu; nvm_gpu.Table.concat([f'{n}.npy' for n in range(25_000)])[0]"
    assert run_program(reader, cwd=disk).returncode == 0
    table.check()
    start = time.thread_time()
    for _ in range(100):
        table.check()
    # One look at every file takes longer than this.
    assert (time.thread_time() - start) / 100 < 0.01
    writer = np.load(paths[20_000], mmap_mode="r+")
    writer[:] = 5
    assert table[20_000][0] == 5
    np.save(paths[777], np.zeros((1, 4), "f4"))
    with pytest.raises(InvalidError, match="777.npy has been saved again"):
        table[0]


@few_backends
@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.parametrize("options", [{}, {"pin": "1G"}, {"cache": "1MiB"}], ids=str)
def test_every_kind_of_table_reads_on_after_a_rename(backend, disk, count, options):
    paths = [filled(disk / f"{number}.npy", 1) for number in range(count)]
    table = Table.concat(paths, **options) if count > 1 else Table.open(paths[0], **options)
    with open(paths[0]) as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    os.replace(filled(disk / "other.npy", 2, "f4"), paths[0])
    assert [first_item(backend, table) for _ in range(3)] == [1] * 3
