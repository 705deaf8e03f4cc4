"""Loading and saving whole tensors with NumPy. On the simulator that takes a GPU's way."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy
from residency import cached_pages

import nvm_gpu
from nvm_gpu import Table
from nvm_gpu.numpy import load_file, save_file

cpu_and_simulator = pytest.mark.parametrize("backend", ["numpy", "simulator"], indirect=True)


def assert_same(found, wanted):
    def described(arrays):
        return {name: (it.dtype, it.shape, it.tobytes()) for name, it in arrays.items()}

    assert described(found) == described(wanted)


@pytest.fixture
def weights(random):
    kinds = ["bool", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8"]
    arrays = {kind: random.integers(100, size=(3, 5)).astype(kind) for kind in kinds}
    odd = {"scalar": np.array(7), "empty": np.zeros((4, 0, 2), "f4"), 'a "é"\n': np.ones(1, "u1")}
    return {**arrays, **odd, "large": random.standard_normal((301, 257), "f4")}


@pytest.fixture
def model(tmp_path, weights):
    names = sorted(weights)
    files = {name: f"model-{number % 3}.safetensors" for number, name in enumerate(names)}
    for file in set(files.values()):
        own = {name: weights[name] for name in names if files[name] == file}
        safetensors.numpy.save_file(own, tmp_path / file, {"format": "pt"})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return tmp_path


@cpu_and_simulator
def test_safetensors_and_we_read_each_other_s_files(backend, tmp_path, weights):
    path, metadata = tmp_path / "file", {"a": "é", "": ""}
    safetensors.numpy.save_file(weights, path, metadata)
    assert_same(load_file(path), weights)
    assert nvm_gpu.tensors(path).metadata == metadata
    weights["large"] = weights["large"].T
    save_file({**weights, "i4": weights["i4"].astype(">i4")}, path, metadata)
    assert_same(safetensors.numpy.load_file(path), weights)
    with safetensors.safe_open(path, "numpy") as file:
        assert file.metadata() == metadata
    save_file({}, path)
    assert load_file(path) == safetensors.numpy.load_file(path) == {}


def test_the_types_of_ml_dtypes_and_packed_ones(tmp_path):
    kinds = [
        "bfloat16",
        "float8_e4m3fn",
        "float8_e4m3fnuz",
        "float8_e5m2",
        "float8_e5m2fnuz",
        "float8_e8m0fnu",
    ]
    weights = {kind: np.arange(1, 7).astype(getattr(ml_dtypes, kind)) for kind in kinds}
    save_file(weights, tmp_path / "file")
    assert_same(load_file(tmp_path / "file"), weights)
    assert {
        name: it["data"] for name, it in safetensors.deserialize((tmp_path / "file").read_bytes())
    } == {name: it.tobytes() for name, it in weights.items()}
    for kind, shape, packed in [
        ("F4", (2, 6), (2, 3)),
        ("F4", (4, 3), (6,)),
        ("F6_E2M3", (2, 4), (2, 3)),
    ]:
        text = json.dumps({"w": {"dtype": kind, "shape": shape, "data_offsets": [0, 6]}}).encode()
        (tmp_path / "file").write_bytes(len(text).to_bytes(8, "little") + text + bytes(range(6)))
        wanted = np.arange(6, dtype=np.uint8).reshape(packed)
        assert_same(load_file(tmp_path / "file"), {"w": wanted})
        assert np.array_equal(Table.open(tmp_path / "file")[:], wanted)


@cpu_and_simulator
def test_a_folder_an_index_and_a_drive(backend, model, weights):
    index = model / "model.safetensors.index.json"
    assert nvm_gpu.tensors(model) == {
        name: (it.dtype.name, it.shape) for name, it in weights.items()
    }
    # As Windows' editors save it.
    for encoding in ("utf-8-sig", "utf-16", "utf-8"):
        index.write_text(
            json.dumps(json.loads(index.read_bytes()), indent=1), encoding, newline="\r\n"
        )
        assert_same(load_file(index), weights)
    assert np.array_equal(Table.open(index, name="large")[7], weights["large"][7])
    with nvm_gpu.open(model / "model-1.safetensors", page_cache="bypass") as drive:
        assert_same(load_file(drive), safetensors.numpy.load_file(drive.name))
    index.unlink()
    assert_same(load_file(model), weights)
    assert_same(
        load_file(model, names=["scalar", "u2"]), {it: weights[it] for it in ("scalar", "u2")}
    )
    with nvm_gpu.open("emu:size=4M,block=4K", writable=True) as drive:
        drive.write_from((model / "model-0.safetensors").read_bytes())
        assert_same(load_file(drive), load_file(model / "model-0.safetensors"))


@cpu_and_simulator
def test_slices_are_numpy_s(backend, tmp_path, random):
    array = random.integers(1 << 15, size=(6, 7, 8), dtype=np.int16)
    keys = np.s_[2:4, 5, -1, ..., ::2, 9:, ::-1]
    keys += tuple(
        np.s_[a, b, c]
        for a in np.s_[:, 1, 1:3]
        for b in np.s_[:, 2:3, 1:6:2]
        for c in np.s_[:, 4:, 0]
    )
    keys += (np.s_[..., :3], np.s_[:, 1:4], np.s_[1, ..., 2])
    save_file({str(number): array for number in range(len(keys))}, tmp_path / "file")
    slices = {str(number): key for number, key in enumerate(keys)}
    assert_same(
        load_file(tmp_path / "file", slices=slices), {it: array[slices[it]] for it in slices}
    )
    halves = load_file(
        tmp_path / "file",
        slices=lambda name, shape: np.s_[: shape[0] // 2] if name == "0" else None,
    )
    assert (halves["0"].shape, halves["1"].shape) == ((3, 7, 8), (6, 7, 8))
    for slices, error, words in [
        ({"0": 6}, IndexError, "cannot take 6 of '0'"),
        ({"0": (0, 0, 0, 0)}, IndexError, "too many indices"),
        ({"0": [1, 2]}, TypeError, "cannot take"),
        ({"w": 0}, ValueError, "'w', which is not among"),
    ]:
        with pytest.raises(error, match=words):
            load_file(tmp_path / "file", slices=slices)


def test_progress_ends_at_the_total_and_can_stop_a_load(model, weights):
    calls, total = [], sum(it.nbytes for it in weights.values())
    load_file(model, progress=lambda *counts: calls.append(counts))
    assert calls == [(total, total)]
    with pytest.raises(ZeroDivisionError):
        load_file(model, progress=lambda done, total: 1 / 0)


def test_a_model_that_is_not_whole(model, tmp_path):
    index = model / "model.safetensors.index.json"
    with pytest.raises(ValueError, match='has no tensor "w"; it has 17'):
        load_file(model, names=["w"])
    (model / "model-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model-1.safetensors"):
        load_file(model)
    for text, words in [
        ('{"weight_map": {"w": "model-0.safetensors"}}', 'model-0.safetensors has no tensor "w"'),
        ('{"weight_map": {"w": "../other"}}', "outside its folder"),
        ('{"model_type": "gpt2"}', "lacks a weight_map"),
        ('{"weight_map": {', "not valid JSON"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    ]:
        index.write_text(text)
        with pytest.raises(ValueError, match=words):
            load_file(model)
    index.unlink()
    (model / "copy.safetensors").write_bytes((model / "model-0.safetensors").read_bytes())
    with pytest.raises(ValueError, match="both .*copy.safetensors and"):
        load_file(model)
    (tmp_path / "old").mkdir()
    (tmp_path / "old" / "model.onnx").touch()
    with pytest.raises(ValueError, match="no safetensors file, but with model.onnx"):
        load_file(tmp_path / "old")


def test_a_cold_load_leaves_the_file_cached():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as directory:
        path = Path(directory, "model.safetensors")
        save_file({"w": np.arange(1 << 20)}, path)
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        if cached_pages(path):
            pytest.skip("this file system keeps its pages")
        assert np.array_equal(load_file(directory)["w"], np.arange(1 << 20))
        assert cached_pages(path) * 4096 >= path.stat().st_size


def test_a_save_that_fails_leaves_the_old_file(tmp_path, weights):
    path = tmp_path / "file"
    save_file(weights, path)
    path.chmod(0o440)
    for tensors, metadata, error, words in [
        ({"w": [1]}, None, TypeError, "must be a NumPy array"),
        ({1: np.ones(1)}, None, TypeError, "keys are strings"),
        ({"w": np.ones(1, "c16")}, None, ValueError, "safetensors lacks"),
        ({"__metadata__": np.ones(1)}, None, ValueError, "cannot be called"),
        ({}, {"step": 1}, TypeError, "strings to strings"),
    ]:
        with pytest.raises(error, match=words):
            save_file(tensors, path, metadata)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(OSError, match="cannot write .*file: File too large"):
            save_file({"w": np.ones(1 << 18)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(load_file(path), weights)
    save_file({}, path)
    assert (os.listdir(tmp_path), path.stat().st_mode & 0o777) == (["file"], 0o440)


def test_a_full_disk_leaves_the_old_file(tmp_path, weights):
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=1M", "none", tmp_path], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount")
    try:
        save_file(weights, tmp_path / "file")
        with pytest.raises(OSError, match="No space left"):
            save_file({"w": np.ones(100_000)}, tmp_path / "file")
        assert_same(load_file(tmp_path / "file"), weights)
        assert os.listdir(tmp_path) == ["file"]
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


SAVER = """
import itertools, sys
import numpy as np
from nvm_gpu.numpy import save_file

for number in itertools.count():
    save_file({name: np.full(1 << 19, number) for name in "ab"}, sys.argv[1])
    print(flush=True)
"""


def test_a_killed_save_leaves_a_whole_file(tmp_path, random):
    for _ in range(6):
        with subprocess.Popen(
            [sys.executable, "-c", SAVER, tmp_path / "file"], stdout=subprocess.PIPE
        ) as saver:
            assert saver.stdout.readline()
            time.sleep(random.uniform(0, 0.05))
            saver.send_signal(signal.SIGKILL)
        found = safetensors.numpy.load_file(tmp_path / "file")
        assert len(np.unique([found["a"], found["b"]])) == 1
