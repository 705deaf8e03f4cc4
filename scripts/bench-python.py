#!/usr/bin/env python3
"""Measures Table.gather against PyTorch and read_into against KvikIO, on one cached file.

It needs nvm_gpu, PyTorch and a GPU. Without KvikIO that comparison is left out, with a warning.
Each call is timed until its data is in GPU memory, and each result is
compared with the file. It prints one JSON object.
"""

import argparse
import json
import os
import platform
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import nvm_gpu

Results = dict[str, Any]
Contenders = dict[str, Callable[[], object]]

# The bytes of a row, the rows in a batch, and where the first row starts: 128 is as in .npy.
GATHERS = [
    (512, 1 << 20, 0),
    (4096, 1 << 17, 0),
    (512, 1 << 14, 0),
    (4096, 1 << 14, 0),
    (512, 1 << 20, 128),
    (400, 1 << 20, 128),
    (3072, 1 << 17, 128),
]
# These run again with a cache in GPU memory that holds the whole table.
CACHED_GATHERS = GATHERS[:2]
WARM_UPS = 2


def race(
    contenders: Contenders, out: torch.Tensor, prepare: Callable[[], torch.Tensor], rounds: int
) -> Results:
    """The rate at which each fills `out`. `prepare` sets a call up, and returns the right data."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for name, call in contenders.items():
        # Each has its rounds in a row, since the threads of another may still be spinning.
        for _ in range(WARM_UPS + rounds):
            wanted = prepare()
            out.zero_()
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            seconds[name].append(time.perf_counter() - start)
            if not torch.equal(out, wanted):
                sys.exit(f"error: {name} gave wrong data")
    rates = {name: [out.nbytes / t for t in times[WARM_UPS:]] for name, times in seconds.items()}
    return {
        name: {"median": statistics.median(rate), "least": min(rate), "most": max(rate)}
        for name, rate in rates.items()
    }


def judged(rates: Results) -> Results:
    """Adds our median over the best of the others'."""
    others = [rate["median"] for name, rate in rates.items() if name != "nvm_gpu"]
    ratio = rates["nvm_gpu"]["median"] / max(others) if others else None
    return {"bytes_per_second": rates, "ratio": ratio}


def gather(
    drive: nvm_gpu.Drive,
    mapped: torch.Tensor,
    copy: torch.Tensor,
    case: tuple[int, ...],
    rounds: int,
    cache: int | None = None,
) -> Results:
    size, batch, offset = case
    shape = ((drive.size - offset) // size, size // 4)
    table = nvm_gpu.Table.open(drive, dtype="int32", shape=shape, offset=offset, cache=cache)
    on_cpu, on_gpu = (
        whole[offset:][: shape[0] * size].view(torch.int32).view(shape) for whole in (mapped, copy)
    )
    indices = torch.empty(batch, dtype=torch.int64, device="cuda")
    out = torch.empty(batch, shape[1], dtype=torch.int32, device="cuda")
    # PyTorch is given its indices on the CPU, outside the time.
    cpu_indices = torch.empty_like(indices, device="cpu")
    pinned = torch.empty_like(out, device="cpu", pin_memory=True)

    def prepare() -> torch.Tensor:
        cpu_indices.copy_(indices.random_(shape[0]))
        return torch.index_select(on_gpu, 0, indices)

    def pytorch() -> None:
        out.copy_(torch.index_select(on_cpu, 0, cpu_indices, out=pinned), non_blocking=True)

    contenders: Contenders = {"nvm_gpu": lambda: table.gather(indices, out), "pytorch": pytorch}
    with table:
        if cache:
            for part in torch.arange(shape[0], device="cuda").split(batch):
                table.gather(part)
        rates = race(contenders, out, prepare, rounds)
    return {"row_bytes": size, "batch": batch, "offset": offset, **judged(rates)}


def read_into(drive: nvm_gpu.Drive, copy: torch.Tensor, rounds: int, report: Results) -> Results:
    out = torch.empty_like(copy)
    rates = race({"nvm_gpu": lambda: drive.read_into(out)}, out, lambda: copy, rounds)
    try:
        import kvikio
        import kvikio.defaults
    except ImportError as error:
        report["warnings"].append(f"KvikIO was left out: {error}")
        return judged(rates)
    report["versions"]["kvikio"] = kvikio.__version__
    cpus = len(os.sched_getaffinity(0))
    # Its default is one thread. It is judged by the best of these settings. cuFile does not use the
    # page cache, so compatibility mode is its fast way to a cached file.
    for threads in sorted({max(1, cpus // 2), max(1, cpus - 2), cpus}):
        for task in (1 << 20, 4 << 20):
            settings = {
                "compat_mode": kvikio.CompatMode.ON,
                "num_threads": threads,
                "task_size": task,
            }
            with kvikio.defaults.set(settings), kvikio.CuFile(drive.name) as file:
                name = f"kvikio, {threads} threads, tasks of {task >> 20} MiB"
                rates |= race({name: lambda: file.read(out)}, out, lambda: copy, rounds)
    return judged(rates)


def measure(path: str, rounds: int) -> Results:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        mapped = torch.from_numpy(np.memmap(path, mode="r"))
    # This also brings all of the file into the page cache, and into PyTorch's mapping.
    copy = mapped.cuda()
    report: Results = {
        "schema": 1,
        "drive": "file",
        "file_bytes": len(copy),
        "rounds": rounds,
        "machine": {
            "gpu": torch.cuda.get_device_name(),
            "cpus": len(os.sched_getaffinity(0)),
            "pytorch_threads": torch.get_num_threads(),
            "kernel": platform.release(),
        },
        "versions": {"nvm_gpu": nvm_gpu.__version__, "pytorch": torch.__version__},
        "warnings": [],
    }
    with nvm_gpu.open(path) as drive:
        report["gather"] = [gather(drive, mapped, copy, case, rounds) for case in GATHERS]
        report["cached_gather"] = [
            gather(drive, mapped, copy, case, rounds, 2 * drive.size) for case in CACHED_GATHERS
        ]
        report["read_into"] = read_into(drive, copy, rounds, report)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="read this, and not 4 GiB of new random bytes")
    parser.add_argument("--rounds", type=int, default=7, help="timed calls of each (default: 7)")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.file and not (
        os.path.isfile(arguments.file) and os.path.getsize(arguments.file) >> 20
    ):
        parser.error(f"{arguments.file} is not a file of 1 MiB or more")
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    with tempfile.NamedTemporaryFile(dir="/var/tmp") as file:
        if not arguments.file:
            for _ in range(16):
                part = torch.randint(256, (256 << 20,), dtype=torch.uint8, device="cuda")
                file.write(part.cpu().numpy())
            file.flush()
            os.fsync(file.fileno())
        print(json.dumps(measure(arguments.file or file.name, arguments.rounds), indent=2))


if __name__ == "__main__":
    main()
