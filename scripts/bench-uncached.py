#!/usr/bin/env python3
"""Measures Table.gather on a file that is larger than memory, beside fio and a memmap.

Run it under a memory limit of a third of the file, as in `systemd-run --scope -p MemoryMax=4G`. It
needs nvm_gpu, PyTorch, CuPy and a GPU; fio is used if it is there. It prints one JSON object.
"""

import argparse
import json
import mmap
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import bench_rivals as rivals
import torch

import nvm_gpu

ROW_WORDS, BATCH = 64, 50_000
# A row's weight is its rank to this power.
SKEW = -0.9


def rate(
    call: rivals.Gather,
    draw: Callable[[], None],
    out: torch.Tensor,
    indices: torch.Tensor,
    batches: int,
) -> dict[str, float]:
    """Rows a second and CPU cores, over the last half of the batches."""
    times = []
    for _ in range(batches):
        draw()
        torch.cuda.synchronize()
        cpu, start = time.process_time(), time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start, time.process_time() - cpu))
        if not torch.equal(out[:, -1], indices * ROW_WORDS + ROW_WORDS - 1):
            sys.exit("error: a call gave wrong data")
    wall, cpu = map(sum, zip(*times[batches // 2 :], strict=True))
    return {"per_second": BATCH * (batches - batches // 2) / wall, "cores": cpu / wall}


def fio(path: str) -> dict[str, float]:
    """Two jobs of direct random reads."""
    flags = (
        "--name=rows --readonly --rw=randread --bs=512 --direct=1 --ioengine=io_uring --iodepth=256"
    )
    flags += (
        " --numjobs=2 --norandommap --time_based --runtime=2 --group_reporting --output-format=json"
    )
    job = json.loads(
        subprocess.check_output(["fio", *flags.split(), "--filename=" + path.replace(":", "\\:")])
    )["jobs"][0]
    return {"per_second": job["read"]["iops"], "cores": 2 * (job["usr_cpu"] + job["sys_cpu"]) / 100}


def measure(path: str, descriptor: int) -> dict[str, dict[str, float]]:
    rows, results = os.path.getsize(path) // (8 * ROW_WORDS), {}
    indices = torch.zeros(BATCH, dtype=torch.int64, device="cuda")
    cpu_indices, out = indices.cpu(), indices.new_empty(BATCH, ROW_WORDS)

    def uniform() -> None:
        cpu_indices.copy_(indices.random_(rows))

    def skewed() -> None:
        share = torch.rand(BATCH, dtype=torch.float64, device="cuda")
        ranks = (1 + share * (rows ** (1 + SKEW) - 1)) ** (1 / (1 + SKEW))
        # A prime scatters the popular rows over the file.
        cpu_indices.copy_(indices.copy_(ranks.long() * 1_000_003 % rows))

    for kind, draw, batches in [("uniform", uniform, 4), ("skewed", skewed, 24)]:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        with nvm_gpu.Table.open(path, dtype="int64", shape=(-1, ROW_WORDS)) as table:
            results[f"nvm_gpu, {kind}"] = rate(
                lambda: table.gather(indices, out), draw, out, indices, batches
            )
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        mapped = rivals.mapping(path, mmap.MADV_RANDOM).view(torch.int64).view(-1, ROW_WORDS)
        results[f"memmap, {kind}"] = rate(
            rivals.index_select(mapped, cpu_indices, out), draw, out, indices, batches
        )
        del mapped
    if shutil.which("fio"):
        results["fio, uniform"] = fio(path)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=int, default=12, help="the file's size (default: 12)")
    parser.add_argument("--directory", default="/var/tmp", help="on the disk to measure")
    arguments = parser.parse_args()
    if arguments.gib < 1:
        parser.error("--gib must be at least 1")
    torch.manual_seed(0)
    with tempfile.NamedTemporaryFile(dir=arguments.directory) as file:
        for first in range(0, arguments.gib << 27, 1 << 23):
            file.write(torch.arange(first, first + (1 << 23)).numpy())
        file.flush()
        os.fsync(file.fileno())
        rows = measure(file.name, file.fileno())
    print(
        json.dumps(
            {
                "gpu": torch.cuda.get_device_name(),
                "drive": "file",
                "gib": arguments.gib,
                "rows": rows,
            },
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
