"""Most tests run on each backend. Those that need PyTorch, CuPy or a GPU skip without it."""

import numpy as np
import pytest


class Backend:
    """Moves NumPy arrays to where a test's arrays live, and back."""

    def __init__(self, name):
        self.name = name
        self.on_gpu = name in ("torch-gpu", "cupy")
        self.has_kernels = self.on_gpu or name == "host-build"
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


@pytest.fixture(params=["numpy", "host-build", "torch-cpu", "torch-gpu", "cupy"])
def backend(request, monkeypatch):
    """On "host-build", NumPy arrays go through the GPU's kernel, compiled for the CPU."""
    if request.param == "host-build":
        monkeypatch.setenv("NVM_TEST_HOST_BUILD", "1")
    return Backend(request.param)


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
def npy(tmp_path):
    def save(array, name="table.npy"):
        np.save(tmp_path / name, array)
        return tmp_path / name

    return save


@pytest.fixture
def data(random):
    return random.integers(1 << 31, size=(300, 100), dtype=np.int32)
