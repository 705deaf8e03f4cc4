#!/usr/bin/env python3
"""Measures the CPU's own calls on one core, beside NumPy on a memmap of the same cached file.

It needs nvm_gpu and PyTorch, and no GPU. Each result is compared with the memmap's. It prints a
line for each row on stderr, and then one JSON object.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from bench_timing import OURS, Report, median_cost, timed

import nvm_gpu

WARM_UPS = 3
Array = np.ndarray[Any, Any]


class Bench:
    def __init__(self, path: str, rounds: int) -> None:
        self.path, self.rounds, self.report = path, rounds, Report()
        self.random = np.random.default_rng(0)
        self.drive = nvm_gpu.open(path, writable=True)
        self.mapped = np.asarray(np.memmap(path, np.uint8, "r+"))

    def both(self, dtype: str, *row_shape: int) -> tuple[nvm_gpu.Table, Array]:
        table = nvm_gpu.Table.open(self.drive, dtype=dtype, shape=(-1, *row_shape), offset=0)
        return table, self.mapped.view(dtype)[: np.prod(table.shape)].reshape(table.shape)

    def compare(
        self, what: str, draw: Callable[[], Any], calls: dict[str, Callable[[Any], Array]]
    ) -> None:
        """The contenders take turns, each with a key of its own. The last one is the oracle."""
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
        results: list[Array] = []
        for name, call in [*calls.items()] * (WARM_UPS + self.rounds):
            key = draw()
            results.clear()
            times[name].append(timed(lambda: results.append(call(key))))  # noqa: B023
            if not np.array_equal(results[0], [*calls.values()][-1](key)):
                sys.exit(f"error: {name} gave wrong data")
        costs = {name: median_cost(it[WARM_UPS:]) for name, it in times.items()}
        self.report.add(what, results[0].nbytes, costs)

    def gather(self, size: int, count: int) -> None:
        table, rows = self.both("uint8", size)
        self.compare(
            f"A gather of {count} rows of {size} B",
            lambda: self.random.integers(len(table), size=count),
            {
                OURS: table.__getitem__,
                "take": lambda ids: rows.take(ids, 0),
                "[]": rows.__getitem__,
            },
        )

    def windows(self) -> None:
        table, tokens = self.both("uint16")
        self.compare(
            "64 windows of 4096 tokens, by their indices",
            lambda: self.random.integers(len(table) - 4096, size=(64, 1)) + np.arange(4096),
            {OURS: table.__getitem__, "take": tokens.take, "[]": tokens.__getitem__},
        )
        self.compare(
            "The same, by their starts",
            lambda: self.random.integers(len(table) - 4096, size=64),
            {
                OURS: lambda starts: self.drive.read_ranges(2 * starts, 8192).view(np.uint16),
                "slices": lambda starts: np.concatenate([tokens[at:][:4096] for at in starts]),
            },
        )

    def slices(self, count: int) -> None:
        table, rows = self.both("uint8", 64)
        self.compare(
            f"A slice of {count} rows of 64 B",
            lambda: slice(first := int(self.random.integers(len(table) - count)), first + count),
            {OURS: table.__getitem__, "a copy": lambda key: rows[key].copy()},
        )

    def scatter(self, size: int, count: int) -> None:
        """The pages are dirty already, for both."""
        table, rows = self.both("uint8", size)
        new = self.random.integers(256, size=(count, size), dtype=np.uint8)
        calls: dict[str, Callable[[Array, Array], None]]
        calls = {OURS: table.scatter, "[]": rows.__setitem__}
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
        for name, call in [*calls.items()] * (WARM_UPS + self.rounds):
            ids = self.random.choice(len(table), count, replace=False)
            times[name].append(timed(lambda: call(ids, new)))  # noqa: B023
            if not np.array_equal(rows[ids], new):
                sys.exit(f"error: {name} wrote wrong data")
        costs = {name: median_cost(it[WARM_UPS:]) for name, it in times.items()}
        self.report.add(f"A scatter of {count} rows of {size} B", new.nbytes, costs)

    def run(self) -> None:
        for size in (64, 512):
            self.gather(size, 1 << 16)
        self.gather(512, 10 << 16)
        self.windows()
        for count in (1 << 14, 1 << 22):
            self.slices(count)
        for size, count in [(64, 1 << 16), (512, 1 << 16), (512, 10 << 16), (256 << 10, 1024)]:
            self.scatter(size, count)
        self.drive.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/var/tmp", help="where the file is made")
    parser.add_argument("--gib", type=int, default=4, help="its size (default: 4)")
    parser.add_argument("--rounds", type=int, default=15, help="timed calls of each (default: 15)")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.gib < 1:
        parser.error("--rounds and --gib must be at least 1")
    with tempfile.NamedTemporaryFile(dir=arguments.directory) as file:
        part = np.random.default_rng(0).integers(1 << 63, size=8 << 20)
        for number in range(16 * arguments.gib):
            file.write((part + number).data)
        file.flush()
        os.fsync(file.fileno())
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        bench = Bench(file.name, arguments.rounds)
        bench.run()
    bench.report.finish(file_bytes=arguments.gib << 30, rounds=arguments.rounds)


if __name__ == "__main__":
    main()
