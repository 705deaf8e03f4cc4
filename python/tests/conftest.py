"""Most tests run on each backend. Those that need PyTorch, CuPy or a GPU skip without it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Table, _native


class Backend:
    """Moves NumPy arrays to where a test's arrays live, and back."""

    def __init__(self, name):
        self.name = name
        self.on_gpu = name in ("torch-gpu", "cupy")
        self.has_kernels = self.on_gpu or name == "simulator"
        self.module = np
        if name.startswith(("torch", "cupy")):
            self.module = pytest.importorskip(name.split("-")[0])
        if self.on_gpu and not self.module.cuda.is_available():
            pytest.skip("needs a GPU")

    def put(self, array):
        if self.name.startswith("torch"):
            return self.module.from_numpy(array.copy()).to("cuda" if self.on_gpu else "cpu")
        return self.module.array(array)

    def get(self, array):
        if self.name.startswith("torch"):
            return array.cpu().numpy()
        return array.get() if self.name == "cupy" else array


def blocks_of(keys, **options):
    """A table with a row for each block. A row's first word is its offset, plus one."""
    return Table.open(nvm_gpu.open(f"emu:{keys}", **options), dtype="int64", shape=(-1, 64))


def apart(count):
    """Indices of rows that are not neighbours, and so take a command each."""
    return 2 * np.arange(count)


def _launch(program, arguments, prefix=()):
    path = os.pathsep.join([os.path.dirname(__file__), *sys.path])
    command = [*prefix, sys.executable, "-c", program, *map(str, arguments)]
    return {"args": command, "env": {**os.environ, "PYTHONPATH": path}, "text": True}


def run_program(program, *arguments, prefix=(), **options):
    """Runs Python code in a new process, which can import these tests' helpers."""
    launch = _launch(program, arguments, prefix)
    return subprocess.run(**launch, capture_output=True, timeout=200, **options)


def start_program(program, *arguments):
    """Starts what `run_program` runs, with a pipe for its output."""
    return subprocess.Popen(**_launch(program, arguments), stdout=subprocess.PIPE)


def assert_works(backend, table):
    assert backend.get(table.gather(backend.put(np.array([2]))))[0, 0] == 1025


@pytest.fixture(params=["numpy", "simulator", "torch-cpu", "torch-gpu", "cupy"])
def backend(request, monkeypatch):
    """On "simulator", NumPy arrays go through the GPU's kernel, compiled for the CPU."""
    if request.param == "simulator":
        use_simulator(monkeypatch)
    return Backend(request.param)


# Its one parameter lets `-k simulator` pick the tests that use it.
@pytest.fixture(params=["simulator"])
def simulator(monkeypatch):
    use_simulator(monkeypatch)


def use_simulator(monkeypatch):
    if not _native.HAS_SIMULATOR:
        pytest.skip("needs a wheel that was built with --features=simulator")
    monkeypatch.setenv("NVM_TEST_SIMULATOR", "1")


@pytest.fixture
def kernels(backend):
    if not backend.has_kernels:
        pytest.skip("the CPU gathers with no cache, and always waits")
    return backend


@pytest.fixture
def torch():
    return Backend("torch-gpu").module


@pytest.fixture
def cupy():
    return Backend("cupy").module


@pytest.fixture
def random():
    return np.random.default_rng(1)


@pytest.fixture
def disk():
    """A folder on a disk: /tmp may be in memory, where nothing is ever uncached."""
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        yield Path(directory)


@pytest.fixture
def npy(tmp_path):
    def save(array, name="table.npy"):
        np.save(tmp_path / name, array)
        return tmp_path / name

    return save


@pytest.fixture
def data(random):
    return random.integers(1 << 31, size=(300, 100), dtype=np.int32)
