#!/usr/bin/env python3
"""Measures Table.gather on a table of real size, beside the strongest other ways.

It needs nvm_gpu, PyTorch, CuPy, a GPU, and memory for the whole file. Each call is timed until its
data is in GPU memory, and each result is compared with the file. It prints a line for each row on
stderr, and then one JSON object.
"""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import bench_data as data
import bench_rivals as rivals
import numpy as np
import torch
from bench_timing import ALL, OURS, Cost, Report, cost, median_cost, paced, timed

import nvm_gpu

# The bytes of a row, and the rows in a batch.
BATCHES = [(64, 1 << 20), (160, 1 << 20), (512, 1 << 20), (160, 1 << 16), (4096, 1 << 17)]
RIVAL = "index_select"


class Batch:
    """Random indices, the place for their rows, and the rows that they should give."""

    def __init__(self, file_bytes: int, size: int, count: int) -> None:
        self.name, self.size = f"{count} rows of {size} B", size
        self.shape = ((file_bytes - data.OFFSET) // size, size // 4)
        self.indices = torch.zeros(count, dtype=torch.int64, device="cuda")
        self.cpu_indices = self.indices.cpu()
        self.out = torch.empty(count, size // 4, dtype=torch.int32, device="cuda")
        self.wanted = torch.empty_like(self.out)

    def rows_of(self, mapped: torch.Tensor) -> torch.Tensor:
        rows = mapped[data.OFFSET :][: self.size * self.shape[0]]
        return rows.view(torch.int32).view(self.shape)

    def gather(self, drive: nvm_gpu.Drive, check: bool = True) -> rivals.Gather:
        table = nvm_gpu.Table.open(drive, dtype="int32", shape=self.shape, offset=data.OFFSET)
        return functools.partial(table.gather, self.indices, self.out, check=check)

    def index_select(self, mapped: torch.Tensor) -> rivals.Gather:
        return rivals.index_select(self.rows_of(mapped), self.cpu_indices, self.out)

    def draw(self) -> torch.Tensor:
        self.cpu_indices.copy_(self.indices.random_(self.shape[0]))
        return data.rows_at(self.indices, self.size, self.wanted)

    def cost(self, call: rivals.Gather, rounds: int, idle: float = 0) -> Cost:
        return cost(call, self.out, self.draw, rounds, idle)


@contextmanager
def on_two_cpus() -> Iterator[None]:
    def hold(cpus: set[int]) -> None:
        for thread in os.listdir("/proc/self/task"):
            os.sched_setaffinity(int(thread), cpus)

    cpus = os.sched_getaffinity(0)
    threads = torch.get_num_threads()
    hold(set(sorted(cpus)[:2]))
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)
    hold(cpus)


@contextmanager
def beside_busy_loops() -> Iterator[None]:
    loops = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


class Bench:
    def __init__(self, path: str, rounds: int) -> None:
        self.path, self.rounds, self.report = path, rounds, Report()
        self.batch = functools.partial(Batch, os.path.getsize(path))
        self.mapped = rivals.mapping(path)
        # The rival's page tables are made before any timing, as ours are by the first calls.
        self.mapped[::4096].sum()

    @contextmanager
    def pinned(self, size: int | str) -> Iterator[nvm_gpu.Drive]:
        with nvm_gpu.open(self.path, pin=size) as drive:
            nvm_gpu.Table.open(drive, dtype="uint8", shape=(-1,), offset=0).warm(0)
            yield drive

    def compare(self, where: str, calls: dict[str, Callable[[Batch], rivals.Gather]]) -> None:
        for size, count in BATCHES:
            batch = self.batch(size, count)
            costs = {name: batch.cost(call(batch), self.rounds) for name, call in calls.items()}
            self.report.add(batch.name + where, batch.out.nbytes, costs)

    def contenders(
        self, pinned: nvm_gpu.Drive, plain: nvm_gpu.Drive
    ) -> dict[str, Callable[[Batch], rivals.Gather]]:
        return {
            OURS: lambda batch: batch.gather(plain),
            "with pin=": lambda batch: batch.gather(pinned),
            RIVAL: lambda batch: batch.index_select(self.mapped),
        }

    def main(self) -> None:
        with self.pinned(ALL) as pinned:
            with nvm_gpu.open(self.path, pin=0) as plain:
                batch = self.batch(*BATCHES[0])
                first = cost(batch.gather(plain), batch.out, batch.draw, 1, warm_ups=0)
                self.report.add(f"The first call, {batch.name}", None, {OURS: first})
                self.compare("", self.contenders(pinned, plain))
                for size, count in BATCHES[:4]:
                    batch = self.batch(size, 10 * count)
                    ours = batch.cost(batch.gather(plain), 3)
                    self.report.add(batch.name, batch.out.nbytes, {OURS: ours})
            # A drive that is opened now starts fewer threads.
            with on_two_cpus(), nvm_gpu.open(self.path, pin=0) as plain:
                self.compare(", two CPUs", self.contenders(pinned, plain))

    def busy(self) -> None:
        with (
            self.pinned(ALL) as pinned,
            nvm_gpu.open(self.path, pin=0) as plain,
            beside_busy_loops(),
        ):
            self.compare(", every core busy", self.contenders(pinned, plain))

    def half(self) -> None:
        with self.pinned(len(self.mapped) // 2) as drive:
            self.compare(", half pinned", {OURS: lambda batch: batch.gather(drive)})

    def kernel(self) -> None:
        with rivals.registered(self.path) as mapped:

            def zero_copy(batch: Batch) -> rivals.Gather:
                return rivals.zero_copy(batch.rows_of(mapped), batch.indices, batch.out)

            self.compare("", {"zero-copy kernel": zero_copy})

    def replayed_copy(self, batch: Batch) -> Cost:
        """The least that any graph takes after such a pause."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            batch.out.copy_(batch.wanted)
        return batch.cost(graph.replay, 5 * self.rounds, 0.01)

    def small(self) -> None:
        """A few rows with nothing pinned, as a decode step needs them."""
        for size in (160, 4096):
            batch, graph = self.batch(size, 16), torch.cuda.CUDAGraph()
            with nvm_gpu.open(self.path, pin=0) as drive:
                # This makes the page tables.
                whole = self.batch(64, 1 << 20)
                whole.cost(whole.gather(drive), 1)
                calls = {OURS: batch.gather(drive), RIVAL: batch.index_select(self.mapped)}
                costs = {name: batch.cost(it, 5 * self.rounds, 0.01) for name, it in calls.items()}
                self.report.add(f"{batch.name}, checked, every 10 ms", None, costs)
                gather = batch.gather(drive, check=False)
                with torch.cuda.graph(graph):
                    gather()
                replay = batch.cost(graph.replay, 5 * self.rounds, 0.01)
                # The thread that polls between the replays counts too.
                wall, cpu = timed(lambda: paced(graph.replay, 0.01, 30))  # noqa: B023
                costs = {OURS: Cost(replay.seconds, cpu / wall)}
                costs["a copy in GPU memory"] = self.replayed_copy(batch)
                self.report.add(f"{batch.name}, a graph's replay, every 10 ms", None, costs)
                graph.reset()


def cold(bench: Bench, path: str) -> None:
    """Reads that wait for the disk. No process may have the file mapped."""
    tokens, starts = os.path.getsize(path) // 2, torch.zeros(64, dtype=torch.int64, device="cuda")
    out = torch.empty(64, 4096, dtype=torch.int16, device="cuda")
    indices = torch.zeros_like(out, dtype=torch.int64)

    def draw() -> torch.Tensor:
        data.settle(path, evict=True)
        indices.copy_(starts.random_(tokens - 4096)[:, None] + torch.arange(4096, device="cuda"))
        return (data.words_at(indices // 2) >> 16 * (indices % 2)).short()

    def memmap() -> None:
        mapped = np.memmap(path, np.int16, "r")
        out.copy_(torch.from_numpy(np.stack([mapped[at:][:4096] for at in starts.tolist()])))

    # The default would soon read the whole file into the page cache.
    with nvm_gpu.open(path, page_cache="bypass") as drive:
        table = nvm_gpu.Table.open(drive, dtype="int16", shape=(-1,), offset=0)
        calls: dict[str, rivals.Gather] = {
            "as rows of 2 B": lambda: table.gather(indices, out),
            "read_ranges": lambda: drive.read_ranges(2 * starts, 8192, out),
            "memmap": memmap,
        }
        costs = {name: cost(call, out, draw, bench.rounds) for name, call in calls.items()}
        bench.report.add("64 uncached windows of 8 KiB", None, costs)
        data.settle(path, evict=True)
        for size, count in [(512, 8192), (1 << 20, 128)]:
            beside_products(bench, drive, Batch(2 * tokens, size, count))


def beside_products(bench: Bench, drive: nvm_gpu.Drive, batch: Batch) -> None:
    """How much a read from the disk on another stream slows matrix products down."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    gather, reader = batch.gather(drive, check=False), torch.cuda.Stream()

    def products(reads: bool) -> tuple[float, float]:
        wanted, (start, end) = batch.draw(), (torch.cuda.Event(True) for _ in range(2))
        torch.cuda.synchronize()
        if reads:
            with torch.cuda.stream(reader):
                gather()
        start.record()
        for _ in range(20):
            matrix @ matrix
        end.record()
        drive.check()
        torch.cuda.synchronize()
        if reads and not torch.equal(batch.out, wanted):
            sys.exit("error: a call gave wrong data")
        return start.elapsed_time(end) / 1e3, 0

    times = [(products(True), products(False)) for _ in range(1 + bench.rounds)][1:]
    beside, alone = map(median_cost, zip(*times, strict=True))
    what = f"20 matrix products beside {batch.name} from the disk"
    bench.report.add(what, None, {OURS: beside, "with no read": alone})


PARTS = ["main", "busy", "half", "kernel", "small", "cold"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/var/tmp", help="where the file is made")
    parser.add_argument("--gib", type=int, default=32, help="its size (default: 32)")
    parser.add_argument("--rounds", type=int, default=7, help="timed calls of each (default: 7)")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure only this part")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.gib < 1:
        parser.error("--rounds and --gib must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    parts = arguments.only or PARTS
    with data.temporary(arguments.directory, arguments.gib << 30) as path:
        bench = Bench(path, arguments.rounds)
        for name in parts:
            if name != "cold":
                getattr(bench, name)()
        if "cold" in parts:
            del bench.mapped
            cold(bench, path)
    bench.report.finish(file_bytes=arguments.gib << 30, rounds=bench.rounds)


if __name__ == "__main__":
    main()
