"""Pickling, spawned and forked workers, a process without privileges, leaks and logs."""

import gc
import mmap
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
    "backend", ["numpy", "simulator", "torch-gpu"], indirect=True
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
def test_a_forked_child_reads_on_the_cpu_and_harms_nothing(backend, npy, data):
    tables, indices = [Table.open(npy(data))], backend.put(np.array([5]))
    tables[0].gather(indices, check=False)
    joined, writable = (
        Table.concat([npy(data, "a.npy")] * 2),
        Table.open(npy(data, "b.npy"), writable=True),
    )

    def child():
        # The parent's GPU is of no use here, and the simulator is no exception.
        os.environ.pop("NVM_TEST_SIMULATOR", None)
        refused = [tables[0].check, lambda: writable[5]]
        for use in refused + [lambda: tables[0].gather(indices)] * backend.on_gpu:
            with pytest.raises(RuntimeError, match="after fork(.|\n)*spawn"):
                use()
        again = pickle.loads(pickle.dumps(tables[0]))
        writable.close()
        for table, row in [(again, 5), (tables.pop(), 5), (joined, 305)]:
            assert np.array_equal(table[row], data[5])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert np.array_equal(backend.get(tables[0].gather(indices)), data[[5]])


@pytest.mark.parametrize("count", [1, 3, 40])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_never_reads_another_file_than_its_parent(npy, data, count):
    paths = [npy(data, f"{number}.npy") for number in range(count)]
    table = Table.open(paths[0]) if count == 1 else Table.concat(paths)
    os.replace(npy(-data, "other.npy"), paths[0])

    def child():
        if count > 32:
            with pytest.raises(ValueError, match="0.npy has been replaced"):
                table[5]
        else:
            assert np.array_equal(table[5], data[5])

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert np.array_equal(table[5], data[5])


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


@pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)
@pytest.mark.parametrize("cache", [None, "1MiB"])
def test_cycles_of_open_gather_and_close_leave_memory_flat(backend, npy, data, cache):
    path, indices = npy(data), backend.put(np.arange(32))
    cycles, shared = (2000 if backend.on_gpu else 100), nvm_gpu.open(path)

    def used_after(cycles):
        for _ in range(cycles):
            with Table.open(shared if cache else path, cache=cache) as table:
                table.gather(indices)
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
        return np.array([resident, -backend.module.cuda.mem_get_info()[0] if backend.on_gpu else 0])

    # A leak shows in every round, and an allocator's own growth does not.
    rounds = np.diff([used_after(cycles // 4) for _ in range(5)], axis=0)
    print("growth of host and GPU memory in each round:", rounds.tolist())
    assert (rounds.min(axis=0) < cycles // 4 * 2048).all(), rounds


def test_nvm_log_shows_the_route(simulator, monkeypatch):
    def log(level):
        monkeypatch.setenv("NVM_LOG", level)
        command = [sys.executable, "-c", "import nvm_gpu; nvm_gpu.open('emu').queues(requests=32)"]
        return subprocess.run(command, capture_output=True, text=True, timeout=60).stderr

    assert log("") == log("warn") == ""
    assert "the direct path" in log("info")
    assert "opening emu" in log("debug")
    assert "is not off, warn, info or debug" in log("loud")


IDLE = """
import os, resource, sys, time
from conftest import Backend, Table, np
resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
backend, count = Backend(sys.argv[2]), int(sys.argv[3])
indices = backend.put(np.arange(16))
free = lambda: backend.module.cuda.mem_get_info()[0] if backend.on_gpu else 0
threads, before = len(os.listdir("/proc/self/task")), free()
tables = [Table.open(sys.argv[1], pin=0 if number % 2 else "1G") for number in range(count)]
for table in tables + tables[-9:] * 2:
    assert (backend.get(table.gather(indices)) == np.load(sys.argv[1])[:16]).all()
time.sleep(1)
cpu = time.process_time()
time.sleep(1)
print(len(os.listdir("/proc/self/task")) - threads, time.process_time() - cpu, before - free())
"""


@pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)
def test_idle_tables_cost_next_to_nothing(backend, npy, data):
    count = 1000 if backend.on_gpu else 100
    command = [sys.executable, "-c", IDLE, npy(data), backend.name, str(count)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    output = subprocess.check_output(command, env=environment, text=True, timeout=200)
    threads, cores, gpu_bytes = map(float, output.split())
    print(f"{count} tables: {threads} threads, {cores} cores, {gpu_bytes / 2**20} MiB")
    assert threads <= 40
    assert cores <= 0.05
    assert gpu_bytes <= 256 << 20
