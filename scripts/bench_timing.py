"""Timing calls on a GPU, and reporting their cost, for the benchmarks in Python."""

import json
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

import nvm_gpu

# As `pin=`, it allows all of any file here.
ALL = "1TiB"
# The first batches of a pinned table try each way of dividing it.
WARM_UPS = 6
OURS = "nvm_gpu"


class Cost(NamedTuple):
    """The median time of a call, and the CPU cores that this process kept busy meanwhile."""

    seconds: float
    cores: float


def timed(call: Callable[[], object]) -> tuple[float, float]:
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    cpu, start = time.process_time(), time.perf_counter()
    call()
    wait()
    return time.perf_counter() - start, time.process_time() - cpu


def cost(
    call: Callable[[], object],
    out: torch.Tensor,
    prepare: Callable[[], torch.Tensor],
    rounds: int,
    idle: float = 0,
    warm_ups: int = WARM_UPS,
) -> Cost:
    """`prepare` sets a call up, and returns what it should leave in `out`."""
    # The threads of the last contender may still be spinning.
    time.sleep(0.2)
    times = []
    for _ in range(warm_ups + rounds):
        wanted = prepare()
        out.zero_()
        if idle:
            time.sleep(idle)
        times.append(timed(call))
        if not torch.equal(out, wanted):
            sys.exit("error: a call gave wrong data")
    return median_cost(times[warm_ups:])


def median_cost(times: Iterable[tuple[float, float]]) -> Cost:
    """The cost of calls that `timed` has measured."""
    walls, cpus = zip(*times, strict=True)
    return Cost(statistics.median(walls), sum(cpus) / sum(walls))


def paced(call: Callable[[], object], interval: float, count: int) -> None:
    for _ in range(count):
        time.sleep(interval)
        call()


class Report:
    def __init__(self) -> None:
        self.rows: list[dict[str, Any]] = []

    def add(self, what: str, size: int | None, costs: dict[str, Cost]) -> None:
        """A row shows a rate if it moves `size` bytes, and otherwise a time."""
        named = {name: one._asdict() for name, one in costs.items()}
        self.rows.append({"what": what, "bytes": size, "costs": named})
        cells = [
            f"{name} {f'{size / seconds / 1e9:.2f} GB/s' if size else f'{seconds * 1e6:.1f} µs'}"
            f" on {cores:.1f} cores"
            for name, (seconds, cores) in costs.items()
        ]
        print(f"{what}: {'; '.join(cells)}", file=sys.stderr)

    def add_shares(self, what: str, shares: dict[str, float]) -> None:
        self.rows.append({"what": what, "shares": shares})
        cells = [f"{name} {share:.1%}" for name, share in shares.items()]
        print(f"{what}: {'; '.join(cells)}", file=sys.stderr)

    def finish(self, **settings: int) -> None:
        """Prints all rows as JSON."""
        machine = {
            "gpu": torch.cuda.get_device_name() if torch.cuda.is_initialized() else None,
            "cpus": len(os.sched_getaffinity(0)),
            "kernel": platform.release(),
        }
        versions = {"nvm_gpu": nvm_gpu.__version__, "pytorch": torch.__version__}
        report = {
            "schema": 2,
            "drive": "file",
            **settings,
            "machine": machine,
            "versions": versions,
        }
        print(json.dumps({**report, "rows": self.rows}, indent=2))
