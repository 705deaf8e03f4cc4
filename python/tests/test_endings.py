"""How a job ends: its writes arrive or are reported, and our memory does not get it killed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import run_program

import nvm_gpu
from nvm_gpu import Table

pytestmark = pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)
MIB = 1 << 20

SCATTERS = """
import multiprocessing, sys, threading, time
import numpy as np
from conftest import Backend, Table

def scatter():
    global table
    backend, count = Backend(sys.argv[1]), int(sys.argv[2])
    table = Table.create("a.npy", dtype="int32", shape=(count, 128))
    rows = backend.put(np.ones((count // 10, 128), np.int32))
    for ids in np.split(np.random.default_rng(0).permutation(count), 10):
        table.scatter(backend.put(ids), rows, check=False)

"""
ENDINGS = {
    "daemon": "threading.Thread(target=lambda: time.sleep(99), daemon=True).start(); scatter()",
    "exit": "scatter(); sys.exit()",
    "worker": "multiprocessing.get_context('fork').Process(target=scatter).start()",
    "handler": "import atexit; Backend(sys.argv[1]); atexit.register(scatter)",
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_unchecked_scatters_arrive_at_any_normal_exit(backend, tmp_path, ending):
    count = 400_000 if backend.on_gpu else 4000
    ended = run_program(SCATTERS + ENDINGS[ending], backend.name, count, cwd=tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")
    assert np.load(tmp_path / "a.npy")[:, 0].sum() == count


FAILING = """
import sys
import numpy as np
from conftest import Backend, blocks_of

backend, table = Backend(sys.argv[1]), blocks_of("error-lba=9", writable=True)
table.scatter(backend.put(np.array([9])), backend.put(np.ones((1, 64), np.int64)), check=False)
"""


@pytest.mark.parametrize("ending", ["", "del table"])
def test_a_failure_that_nobody_collected_is_printed_once(backend, ending):
    ended = run_program(FAILING + ending, backend.name)
    assert ended.stderr.count("write at block 9 of emu failed") == 1, ended.stderr


@pytest.mark.parametrize("call", ["flush", "close"])
def test_a_failed_scatter_outlives_its_table(backend, call):
    drive = nvm_gpu.open("emu:error-lba=9", writable=True)
    table = Table.open(drive, dtype="int64", shape=(-1, 64))
    table.scatter(backend.put(np.array([9])), backend.put(np.ones((1, 64), np.int64)), check=False)
    del table
    with pytest.raises(OSError, match="write at block 9 of emu failed"):
        getattr(drive, call)()
    drive.close()


@pytest.fixture
def cgroup():
    """A new cgroup, and the name of its memory limit."""
    for root, limit in [("memory", "memory.limit_in_bytes"), ("", "memory.max")]:
        group = Path("/sys/fs/cgroup", root, f"nvm-gpu-test-{os.getpid()}")
        if (group.parent / "cgroup.procs").exists() and os.access(group.parent, os.W_OK):
            group.mkdir()
            if (group / limit).exists():
                break
            group.rmdir()
    else:
        pytest.skip("needs the right to make a cgroup with a memory limit")
    yield group, limit
    deadline = time.monotonic() + 30
    while (group / "cgroup.procs").read_text() and time.monotonic() < deadline:
        time.sleep(0.02)
    group.rmdir()


GROWING = """
import sys
import numpy as np
from conftest import Backend, Table

backend, name, size = Backend(sys.argv[1]), sys.argv[2], int(sys.argv[3])
with open(name, "wb") as file:
    file.truncate(size)
table = Table.open(name, dtype="uint8", shape=(-1, 4096))
for _ in range(5):
    table.gather(backend.put(np.random.randint(len(table), size=2000)))
own = np.ones(2 * size, np.uint8)
table.gather(backend.put(np.arange(9)))
print(table.stats().pinned)
"""


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 8])
def test_a_job_may_grow_into_the_memory_of_the_pages_that_it_read(backend, disk, cgroup, processes):
    group, limit_file = cgroup
    size = (2048 if backend.on_gpu else 512) * MIB // processes
    interpreter = (800 if backend.on_gpu else 90) * MIB
    # There is room for what each allocates, but not for that and all of its file.
    (group / limit_file).write_text(str(processes * (interpreter + size * 5 // 2)))
    prefix = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', group]

    def run(number):
        return run_program(GROWING, backend.name, disk / str(number), size, prefix=prefix)

    with ThreadPoolExecutor(processes) as pool:
        for ended in pool.map(run, range(processes)):
            assert (ended.returncode, ended.stdout) == (0, "0\n"), ended.stderr
