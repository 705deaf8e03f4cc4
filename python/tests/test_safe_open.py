"""`safe_open`, `load` and `save`, with safetensors as the oracle."""

import multiprocessing
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.numpy

import nvm_gpu


@pytest.fixture
def arrays(random):
    cube = random.integers(99, size=(4, 5, 6), dtype="i2")
    return {"b": cube, "a": np.float64(3) * np.ones(()), "c": np.zeros((0, 2), "f4")}


@pytest.fixture
def path(tmp_path, arrays):
    safetensors.numpy.save_file({name: np.array(it) for name, it in arrays.items()}, tmp_path / "f")
    return tmp_path / "f"


def described(array):
    return type(array), array.dtype, tuple(array.shape), array.tolist()


@pytest.mark.parametrize("framework", ["np", "pt"])
def test_every_call_gives_what_safetensors_does(path, framework):
    if framework == "pt":
        pytest.importorskip("torch")
    with (
        nvm_gpu.safe_open(path, framework) as ours,
        safetensors.safe_open(path, framework) as theirs,
    ):
        for call in ("keys", "offset_keys", "metadata"):
            assert getattr(ours, call)() == getattr(theirs, call)()
        for name, tensor in ours.get_tensors().items():
            assert described(tensor) == described(theirs.get_tensor(name))
            assert described(tensor) == described(ours.get_tensor(name))
            for call in ("get_shape", "get_dtype"):
                assert (
                    getattr(ours.get_slice(name), call)() == getattr(theirs.get_slice(name), call)()
                )
        cube, whole = ours.get_slice("b"), ours.get_tensor("b")
        for key in np.s_[
            ..., 1, -1, (1, 2), (slice(1, 3), ..., slice(0, 9, 4)), 9:, (None, 1), [2, 0]
        ]:
            assert described(cube[key]) == described(whole[key])
        with pytest.raises(nvm_gpu.SafetensorError, match='has no tensor "x.b".*\n.*by a prefix'):
            ours.get_tensor("x.b")
    for call in (ours.keys, lambda: cube[0]):
        with pytest.raises(ValueError, match="is closed"):
            call()


def test_a_forked_worker_loads_from_its_parent_s_file(path, arrays):
    with nvm_gpu.safe_open(path, "np") as file:
        nvm_gpu.numpy.save_file({"b": -arrays["b"]}, path)
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: np.testing.assert_equal(file.get_tensor("b"), arrays["b"])
        )
        worker.start()
        worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_bytes_in_memory(path, framework):
    theirs, ours = pytest.importorskip(f"safetensors.{framework}"), getattr(nvm_gpu, framework)
    wanted = theirs.load_file(path)
    turned = {**wanted, "b": wanted["b"].swapaxes(0, 2)}
    for found, given in [
        (ours.load(path.read_bytes()), wanted),
        (theirs.load(ours.save(turned)), turned),
    ]:
        assert {it: described(found[it]) for it in found} == {
            it: described(given[it]) for it in given
        }
    with pytest.raises(ValueError, match="truncated"):
        ours.load(path.read_bytes()[:-1])


@pytest.mark.parametrize("backend", ["numpy", "simulator"], indirect=True)
def test_strided_tensors_take_bounded_memory(backend, tmp_path, random):
    array = random.integers(99, size=(6000, 4000), dtype="i4")
    tracemalloc.start()
    nvm_gpu.numpy.save_file({"w": array[::-1]}, tmp_path / "file")
    found = nvm_gpu.numpy.load_file(tmp_path / "file", slices={"w": np.s_[:1000, ::2]})["w"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(found, array[::-1][:1000, ::2])
    assert peak < 0.75 * array.nbytes


def test_a_saved_file_has_the_bytes_that_safetensors_writes():
    kinds = ["u1", "f8", "i8", "f2", "?", "i4", "f4", "c8"]
    arrays = {f"é {-number}": np.ones((number, 3), kind) for number, kind in enumerate(kinds * 2)}
    for metadata in (None, {"format": "np"}):
        assert nvm_gpu.numpy.save(arrays, metadata) == safetensors.numpy.save(arrays, metadata)
