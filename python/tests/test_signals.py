"""Ctrl-C ends every wait."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest
from conftest import apart, assert_works, blocks_of


def assert_interrupted(wait):
    """Left alone, `wait` takes at least 30 seconds."""
    # A background job starts with this signal ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # The timer is a Python thread, so it fires only if the wait has let go of the GIL.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        wait()
    assert time.monotonic() - start < 20


def test_other_threads_run_and_ctrl_c_ends_a_long_gather(backend):
    table = blocks_of("latency=10ms,iops=2000")
    assert_works(backend, table)
    indices = backend.put(apart(100_000))
    assert_interrupted(lambda: table.gather(indices))
    assert_works(backend, table)


def test_a_signal_handler_is_refused_the_drive_that_it_interrupted():
    table = blocks_of("iops=2000")
    previous = signal.signal(signal.SIGUSR1, lambda *_: table.gather([0]))
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(RuntimeError, match="signal handler"):
        table.gather(apart(100_000))
    signal.signal(signal.SIGUSR1, previous)
    assert table.gather([0])[0, 0] == 1


def test_ctrl_c_ends_a_wait_for_a_lost_command(backend):
    table = blocks_of("drop=20")
    assert_works(backend, table)
    indices = backend.put(apart(100))
    assert_interrupted(lambda: table.gather(indices))
    assert_works(backend, table)


def test_ctrl_c_ends_a_wait_for_another_thread():
    table = blocks_of("late=1@3s")
    other = threading.Thread(target=table.gather, args=([0],))
    other.start()
    time.sleep(0.3)
    assert_interrupted(lambda: table.gather([1]))
    assert other.is_alive()
    other.join()


def test_ctrl_c_ends_the_wait_of_a_table_that_is_deleted(kernels):
    tables = [blocks_of("drop=20")]
    assert_works(kernels, tables[0])
    tables[0].gather(kernels.put(apart(100)), check=False)
    # A destructor cannot raise, so the interrupt comes just after it.
    assert_interrupted(lambda: [tables.clear(), time.sleep(0), time.sleep(0)])


@pytest.mark.parametrize("backend", ["simulator", "torch-gpu"], indirect=True)
def test_ctrl_c_ends_the_wait_at_exit(backend):
    indices = "torch.arange(0, 198, 2).cuda()" if backend.on_gpu else "range(0, 198, 2)"
    program = f"""import signal, nvm_gpu{", torch" * backend.on_gpu}
signal.signal(signal.SIGINT, signal.default_int_handler)
table = nvm_gpu.Table.open(nvm_gpu.open("emu:drop=20", timeout=90), dtype="int64", shape=(-1, 64))
table.gather({indices}, check=False)
print(flush=True)"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as child:
        assert child.stdout.readline() == b"\n"
        time.sleep(1)
        assert child.poll() is None
        child.send_signal(signal.SIGINT)
        assert child.wait(20) in (0, -signal.SIGINT)
