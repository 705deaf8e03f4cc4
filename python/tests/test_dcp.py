"""Distributed checkpoints, with PyTorch's own reader and writer as the oracles."""

import json
import os
import time
from pathlib import Path

import pytest
from conftest import Backend, run_program, start_program

import nvm_gpu

torch = pytest.importorskip("torch")
dcp = pytest.importorskip("torch.distributed.checkpoint")
pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)


def job(folder, ranks, what):
    program = Path(__file__).with_name("dcp_job.py").read_text()
    ended = run_program(program, folder, ranks, what)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout)


@pytest.mark.slow
def test_four_ranks_save_and_two_or_three_train_on_to_the_same_loss(tmp_path):
    [wanted] = job(tmp_path, 4, "save")
    for ranks in (2, 3):
        assert job(tmp_path, ranks, "load") == [pytest.approx(wanted, rel=1e-4)] * 3


@pytest.mark.parametrize("backend", ["torch-cpu", "torch-gpu"])
@pytest.mark.parametrize("ours", ["Reader", "Writer"])
def test_tensors_of_any_kind_and_other_objects(tmp_path, backend, ours):
    device = "cuda" if Backend(backend).on_gpu else "cpu"
    large = torch.randn(1500, 2000, device=device)
    tensors = {"large": large, "turned": large.T, "part": large[5:9, ::3], "empty": large[:0]}
    tensors |= {"scalar": torch.tensor(7), "eight": large[0].to(torch.float8_e4m3fn)}
    writer = nvm_gpu.dcp.Writer if ours == "Writer" else dcp.FileSystemWriter
    dcp.save({**tensors, "note": {"step": "five"}}, storage_writer=writer(tmp_path))
    state = {name: torch.zeros_like(it) for name, it in tensors.items()} | {"note": {"step": ""}}
    state["part"] = state["part"].double()
    reader = nvm_gpu.dcp.Reader if ours == "Reader" else dcp.FileSystemReader
    dcp.load(state, storage_reader=reader(tmp_path))
    assert state.pop("note") == {"step": "five"}
    assert all(torch.equal(state[name].double(), it.double()) for name, it in tensors.items())


def test_a_truncated_file_is_named(tmp_path):
    state = {"w": torch.ones(1000)}
    dcp.save(state, storage_writer=nvm_gpu.dcp.Writer(tmp_path))
    [file] = tmp_path.glob("*.distcp")
    os.truncate(file, 2000)
    with pytest.raises(dcp.CheckpointException, match=f"{file.name} is truncated"):
        dcp.load(state, storage_reader=nvm_gpu.dcp.Reader(tmp_path))


SAVER = """
import itertools, sys, warnings
import torch
import torch.distributed.checkpoint as dcp
from nvm_gpu.dcp import Writer

warnings.simplefilter("ignore")
for number in itertools.count():
    state = {name: torch.full((1 << 19,), number) for name in "ab"}
    dcp.save(state, storage_writer=Writer(sys.argv[1]))
    print(flush=True)
"""


@pytest.mark.slow
def test_a_killed_save_leaves_the_last_checkpoint_whole(tmp_path, random):
    state = {name: torch.full((1 << 19,), -1) for name in "ab"}
    for _ in range(3):
        with start_program(SAVER, tmp_path) as saver:
            assert saver.stdout.readline()
            time.sleep(random.uniform(0, 0.05))
            saver.kill()
        dcp.load(state, storage_reader=dcp.FileSystemReader(tmp_path))
        assert len(torch.cat([*state.values()]).unique()) == 1
    dcp.save(state, storage_writer=nvm_gpu.dcp.Writer(tmp_path))
    assert len([*tmp_path.glob("*.distcp")]) == 1
