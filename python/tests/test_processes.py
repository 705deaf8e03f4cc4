"""Pickling, spawned and forked workers, and a process without privileges."""

import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import Backend

import nvm_gpu
from nvm_gpu import Table

# Starting PyTorch takes seconds, and how arrays are borrowed has no part in these tests.
one_of_each_way = pytest.mark.parametrize(
    "backend", ["numpy", "host-build", "torch-gpu"], indirect=True
)


def gather_in_worker(table, backend_name):
    backend = Backend(backend_name)
    return backend.get(table.gather(backend.put(np.array([7, 299]))))


@one_of_each_way
def test_a_table_reopens_in_a_spawned_worker(backend, npy, data, monkeypatch):
    monkeypatch.chdir(npy(data).parent)
    table = Table.open("table.npy")
    monkeypatch.chdir("/")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        found = pool.submit(gather_in_worker, table, backend.name).result(60)
    assert np.array_equal(found, data[[7, 299]])


def test_pickled_tables_share_their_drive_and_notice_a_changed_file(npy, data):
    drive = nvm_gpu.open(npy(data), writable=True)
    tables = Table.open(drive), Table.open(drive, dtype=np.int32, shape=(-1, 100), offset=528)
    pickled = pickle.dumps(tables)
    first, second = pickle.loads(pickled)
    assert first._drive is second._drive
    assert np.array_equal(first.gather([1]), second.gather([0]))
    npy(data[:10])
    with pytest.raises(ValueError, match=r"has changed: .* \(300, 100\) .* \(10, 100\)"):
        pickle.loads(pickled)


@one_of_each_way
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(backend, npy, data):
    tables, indices = [Table.open(npy(data))], backend.put(np.array([5]))
    tables[0].gather(indices, check=False)

    def child():
        for use in (lambda: tables[0].gather(indices), lambda: tables[0].check()):
            with pytest.raises(RuntimeError, match="after fork(.|\n)*spawn"):
                use()
        again = pickle.loads(pickle.dumps(tables[0]))
        tables.pop().close()
        assert np.array_equal(again.gather([5]), data[[5]])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert np.array_equal(backend.get(tables[0].gather(indices)), data[[5]])


@one_of_each_way
def test_a_program_may_end_with_a_gather_under_way(backend):
    indices = "torch.arange(99).cuda()" if backend.on_gpu else "range(99)"
    program = f"""import nvm_gpu{", torch" * backend.on_gpu}
table = nvm_gpu.Table.open("emu:latency=200ms", dtype="int64", shape=(-1, 64))
table.gather({indices}, check=False)"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stderr) == (0, b"")


@one_of_each_way
def test_an_ordinary_user_without_io_uring_reads_a_cold_read_only_file(backend):
    # pytest's own directories are closed to other users.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        os.chmod(directory, 0o755)
        path = Path(directory, "table.npy")
        with open(path, "wb") as file:
            np.save(file, np.arange(20_000 * 100, dtype=np.int32).reshape(-1, 100))
            file.flush()
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        path.chmod(0o444)
        command = [sys.executable, Path(__file__).with_name("unprivileged.py"), path, backend.name]
        ended = subprocess.run(command, capture_output=True, text=True, timeout=90)
    if ended.returncode == 77:
        pytest.skip(ended.stdout)
    assert (ended.returncode, ended.stdout) == (0, "right\n"), ended.stderr
