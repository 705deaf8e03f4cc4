#!/usr/bin/env python3
"""Measures scatters and a writable array, each beside a memmap whose pages are in the same state.

It needs nvm_gpu, PyTorch, CuPy and a GPU. Each call is timed until its bytes are in the page cache,
and the file is then compared with them. It prints a line for each row on stderr, and then one JSON
object.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import bench_data as data
import cupy
import numpy as np
import torch
from bench_timing import OURS, Cost, Report, median_cost, timed

import nvm_gpu

MEMMAP = "memmap"
ARRAY_ROWS = 33_000
SOURCE = r"""
#include <nvm/array.cuh>
extern "C" __global__ void add_one(nvm::Array<int> words, const long long* rows) {
    const nvm_u64 at = rows[blockIdx.x] * blockDim.x + threadIdx.x;
    words.set(at, words[at] + 1);
}
extern "C" __global__ void store(uint4* to, const long long* rows, const uint4* from,
                                 long long chunks, long long total) {
    const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
    if (i < total) to[rows[i / chunks] * chunks + i % chunks] = from[i];
}"""

Write = Callable[[], object]
Writer = Callable[[], AbstractContextManager[Write]]


class Bench:
    """A file, in the state that a row asks for, and the rows that are written to it."""

    def __init__(self, path: str, rounds: int, report: Report) -> None:
        self.path, self.rounds, self.report = path, rounds, report
        self.kernels = cupy.RawModule(
            code=SOURCE, options=("-std=c++17", f"-I{nvm_gpu.include_dir()}")
        )
        self.choose(512, 1)

    def choose(self, size: int, count: int) -> None:
        self.size, self.shape = size, (os.path.getsize(self.path) // size, size // 4)
        self.ids = torch.zeros(count, dtype=torch.int64, device="cuda")
        self.rows = torch.zeros(count, size // 4, dtype=torch.int32, device="cuda")
        self.cpu_ids, self.pinned = self.ids.cpu(), self.rows.cpu().pin_memory()

    def draw(self) -> None:
        self.ids.copy_(torch.randperm(self.shape[0], device="cuda")[: len(self.ids)])
        self.cpu_ids.copy_(self.ids)
        self.rows.random_()

    def mapped(self) -> torch.Tensor:
        return torch.from_numpy(np.memmap(self.path, np.int32, "r+", shape=self.shape))

    def stored(self) -> torch.Tensor:
        return self.mapped()[self.cpu_ids].cuda()

    def incremented(self) -> torch.Tensor:
        return self.stored() + 1

    def read_back(self) -> None:
        """Has the page cache hold the file as it does after reading it from the disk."""
        data.settle(self.path, evict=True)
        with open(self.path, "rb", buffering=0) as file:
            part = bytearray(16 << 20)
            while file.readinto(part):
                pass

    def cost(self, writer: Writer, clean: bool, wanted: Callable[[], torch.Tensor]) -> Cost:
        """With `clean`, every call finds its pages written out. Otherwise most are dirty."""
        times, warm_ups = [], 1 if clean else 12
        with writer() as write:
            for number in range(warm_ups + self.rounds):
                self.draw()
                if clean:
                    data.settle(self.path)
                expected = wanted() if number == warm_ups else None
                times.append(timed(write))
                if expected is not None and not torch.equal(self.stored(), expected):
                    sys.exit("error: a call wrote wrong data")
        return median_cost(times[warm_ups:])

    @contextmanager
    def scatter(self) -> Iterator[Write]:
        options: dict[str, Any] = {"dtype": "int32", "shape": self.shape, "offset": 0}
        with nvm_gpu.Table.open(self.path, writable=True, **options) as table:
            yield lambda: table.scatter(self.ids, self.rows)

    @contextmanager
    def index_copy(self) -> Iterator[Write]:
        """PyTorch on all cores. Its indices are on the CPU already."""
        mapped = self.mapped()
        yield lambda: mapped.index_copy_(0, self.cpu_ids, self.pinned.copy_(self.rows))
        # Closing our table flushes too, and leaves the next contender the same state.
        data.settle(self.path)

    def ceiling(self) -> Cost:
        """A kernel's stores to pinned memory of the file's size."""
        table = torch.empty(self.shape, dtype=torch.int32, pin_memory=True)
        kernel, total = self.kernels.get_function("store"), self.rows.nbytes // 16
        addresses = (it.data_ptr() for it in (table, self.ids, self.rows))
        arguments = tuple(map(np.int64, (*addresses, self.size // 16, total)))
        times = []
        for _ in range(1 + self.rounds):
            self.draw()
            times.append(timed(lambda: kernel((total // 256,), (256,), arguments)))
        if not torch.equal(table[self.cpu_ids].cuda(), self.rows):
            sys.exit("error: the kernel wrote wrong data")
        return median_cost(times[1:])

    @contextmanager
    def array(self) -> Iterator[Write]:
        """An array whose cache holds a tenth of the rows."""
        kernel, ids = self.kernels.get_function("add_one"), np.int64(self.ids.data_ptr())
        with nvm_gpu.open(self.path, writable=True) as drive, drive.queues() as queues:
            array = queues.array(self.rows.nbytes // 10, line_size=self.size, writable=True)

            def add_one() -> None:
                with queues.launch(array) as (_, words):
                    kernel((len(self.ids),), (self.size // 4,), (words, ids))
                # A read of the array's bytes has its dirty lines written back, with no sync.
                drive.read_into(bytearray(1))

            yield add_one

    @contextmanager
    def add_through_memmap(self) -> Iterator[Write]:
        mapped = self.mapped()

        def add_one() -> None:
            self.rows.copy_(torch.index_select(mapped, 0, self.cpu_ids, out=self.pinned))
            mapped.index_copy_(0, self.cpu_ids, self.pinned.copy_(self.rows + 1))

        yield add_one
        data.settle(self.path)

    def run(self, state: str, clean: bool) -> None:
        for size, count in [(512, 1 << 16), (256 << 10, 1024)]:
            self.choose(size, count)
            writers = {OURS: self.scatter, MEMMAP: self.index_copy}
            costs = {name: self.cost(it, clean, self.rows.clone) for name, it in writers.items()}
            self.report.add(f"A scatter of {count} rows of {size} B, {state}", size * count, costs)
        if not clean:
            self.choose(512, ARRAY_ROWS)
            writers = {OURS: self.array, MEMMAP: self.add_through_memmap}
            costs = {name: self.cost(it, clean, self.incremented) for name, it in writers.items()}
            self.report.add(f"An array that evicts, {ARRAY_ROWS} rows, {state}", None, costs)

    def written(self) -> None:
        self.run("just written", clean=False)

    def read(self) -> None:
        self.read_back()
        self.run("read back from the disk", clean=False)

    def clean(self) -> None:
        self.run("clean pages", clean=True)

    def write_back(self) -> Cost:
        """An array that holds all rows as dirty lines writes them back."""
        kernel, ids = self.kernels.get_function("add_one"), np.int64(self.ids.data_ptr())
        times, warm_ups = [], 12
        with nvm_gpu.open(self.path, writable=True) as drive, drive.queues() as queues:
            array = queues.array(4 * self.rows.nbytes, line_size=self.size, writable=True)
            for _ in range(warm_ups + self.rounds):
                self.draw()
                expected = self.incremented()
                with queues.launch(array) as (_, words):
                    kernel((len(self.ids),), (self.size // 4,), (words, ids))
                times.append(timed(lambda: drive.read_into(bytearray(1))))
                if not torch.equal(self.stored(), expected):
                    sys.exit("error: the array wrote wrong data")
        return median_cost(times[warm_ups:])

    def lines(self) -> None:
        for size in [512, 2048]:
            self.choose(size, 1 << 16)
            costs = {
                "an array's write-back": self.write_back(),
                "a scatter": self.cost(self.scatter, False, self.rows.clone),
                MEMMAP: self.cost(self.index_copy, False, self.rows.clone),
            }
            self.report.add(f"{len(self.ids)} dirty lines of {size} B", self.rows.nbytes, costs)

    def limits(self) -> None:
        for size, count in [(512, 1 << 16), (256 << 10, 1024)]:
            self.choose(size, count)
            costs = {"a kernel's stores to pinned memory": self.ceiling()}
            self.report.add(f"{count} rows of {size} B", size * count, costs)
            self.choose(size, min(10 * count, self.shape[0]))
            costs = {OURS: self.cost(self.scatter, False, self.rows.clone)}
            what = f"A scatter of {len(self.ids)} rows of {size} B"
            self.report.add(what, self.rows.nbytes, costs)


PARTS = ["written", "clean", "read", "lines", "limits"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/var/tmp", help="where the file is made")
    parser.add_argument("--gib", type=int, default=4, help="its size (default: 4)")
    parser.add_argument("--rounds", type=int, default=7, help="timed calls of each (default: 7)")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure only this part")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.gib < 1:
        parser.error("--rounds and --gib must be at least 1")
    if not os.path.isdir(arguments.directory):
        parser.error(f"{arguments.directory} is not a directory")
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    report = Report()
    with data.temporary(arguments.directory, arguments.gib << 30) as path:
        bench = Bench(path, arguments.rounds, report)
        for name in arguments.only or PARTS:
            getattr(bench, name)()
    report.finish(file_bytes=arguments.gib << 30, rounds=arguments.rounds)


if __name__ == "__main__":
    main()
