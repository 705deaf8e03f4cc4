"""A job that trains with FSDP2 and tensor parallelism, over gloo on loopback.

python dcp_job.py FOLDER RANKS save|load

It saves with each writer, or loads each checkpoint with each reader. Either way it then trains on,
and prints those losses.
"""

import json
import multiprocessing.connection
import os
import sys

import torch
import torch.distributed.checkpoint as dcp
from torch import distributed, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import nvm_gpu.dcp


def build(ranks, seed):
    """Four ranks split the middle layers in two, and shard the halves. Others only shard."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(7, 10), nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 5))
    shape = (2, 2) if ranks == 4 else (ranks, 1)
    mesh = distributed.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor"))
    if ranks == 4:
        parallelize_module(model, mesh["tensor"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
    fully_shard(model, mesh=mesh["data"])
    return model, torch.optim.AdamW(model.parameters(), lr=0.05, foreach=False)


def train(model, optimiser):
    inputs, losses = torch.linspace(-1, 1, 56).view(8, 7), []
    for _ in range(3):
        loss = (model(inputs) - inputs[:, :5].sin()).square().mean()
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return losses


def state_of(model, optimiser):
    return dict(zip(["model", "optimiser"], get_state_dict(model, optimiser), strict=True))


def save(folder, ranks):
    job = build(ranks, 0)
    train(*job)
    dcp.save(state_of(*job), storage_writer=dcp.FileSystemWriter(f"{folder}/theirs"))
    dcp.save(state_of(*job), storage_writer=nvm_gpu.dcp.Writer(f"{folder}/ours"))
    group, writer = distributed.new_group(), nvm_gpu.dcp.Writer(f"{folder}/async")
    saving = dcp.async_save(state_of(*job), storage_writer=writer, process_group=group)
    losses = train(*job)
    saving.result()
    return [losses]


def load(folder, ranks):
    runs = []
    for name, reader in [
        ("theirs", nvm_gpu.dcp.Reader),
        ("ours", dcp.FileSystemReader),
        ("async", nvm_gpu.dcp.Reader),
    ]:
        job = build(ranks, 1)
        state = state_of(*job)
        dcp.load(state, storage_reader=reader(f"{folder}/{name}"))
        set_state_dict(*job, model_state_dict=state["model"], optim_state_dict=state["optimiser"])
        runs.append(train(*job))
    return runs


def main(folder, ranks, what, rank):
    store = distributed.FileStore(f"{folder}/store-{what}-{ranks}", ranks)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=ranks)
    runs = {"save": save, "load": load}[what](folder, ranks)
    if rank == 0:
        print(json.dumps(runs), flush=True)
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    job = sys.argv[1], int(sys.argv[2]), sys.argv[3]
    start = multiprocessing.get_context("fork").Process
    ranks = [start(target=main, args=(*job, rank)) for rank in range(job[1])]
    for rank in ranks:
        rank.start()
    multiprocessing.connection.wait([rank.sentinel for rank in ranks], 150)
    for rank in ranks:
        rank.join(10)
        rank.kill()
    sys.exit(any(rank.exitcode != 0 for rank in ranks))
