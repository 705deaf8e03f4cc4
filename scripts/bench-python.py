#!/usr/bin/env python3
"""Measures small gathers, cache= and read_into on a file, beside the strongest other ways.

It needs nvm_gpu, PyTorch, CuPy and a GPU; KvikIO is used if it is there. Each call is timed until
its data is in GPU memory, and each result is compared with the file. It prints a line for each row
on stderr, and then one JSON object.
"""

import argparse
import functools
import importlib.util
import os
import subprocess
import sys
import tempfile
from contextlib import nullcontext

import bench_rivals as rivals
import cupy
import torch
from bench_data import OFFSET, settle, temporary
from bench_timing import ALL, OURS, Cost, Report, cost, timed

import nvm_gpu

# The bytes of a row, and the rows in a batch.
BATCHES = [(64, 1 << 20), (160, 1 << 20), (512, 1 << 20), (4096, 1 << 17)]
# Prints the call's seconds, and its cores.
FIRST_CACHED_GATHER = """
import sys, time, torch, nvm_gpu
path, pin = sys.argv[1:]
table = nvm_gpu.Table.open(path, dtype="uint8", shape=(2048, 512), cache="64MiB", pin=pin)
indices = torch.arange(1024, device="cuda")
torch.cuda.synchronize()
cpu, start = time.process_time(), time.perf_counter()
table.gather(indices)
seconds = time.perf_counter() - start
print(seconds, (time.process_time() - cpu) / seconds)
"""


class Batch:
    """Random indices, the place for their rows, and the rows that they should give."""

    def __init__(self, content: torch.Tensor, size: int, count: int) -> None:
        self.shape = ((len(content) - OFFSET) // size, size // 4)
        self.indices = torch.zeros(count, dtype=torch.int64, device="cuda")
        self.cpu_indices = self.indices.cpu()
        self.out = torch.empty(count, size // 4, dtype=torch.int32, device="cuda")
        self.rows = self.rows_of(content)

    def rows_of(self, content: torch.Tensor) -> torch.Tensor:
        return (
            content[OFFSET:][: 4 * self.shape[0] * self.shape[1]].view(torch.int32).view(self.shape)
        )

    def table(self, drive: nvm_gpu.Drive, cache: int | None = None) -> nvm_gpu.Table:
        return nvm_gpu.Table.open(
            drive, dtype="int32", shape=self.shape, offset=OFFSET, cache=cache
        )

    def draw(self) -> torch.Tensor:
        self.cpu_indices.copy_(self.indices.random_(self.shape[0]))
        return torch.index_select(self.rows, 0, self.indices)

    def cost(self, call: rivals.Gather, rounds: int, idle: float = 0) -> Cost:
        return cost(call, self.out, self.draw, rounds, idle)


class Bench:
    def __init__(self, path: str, rounds: int) -> None:
        self.path, self.rounds = path, rounds
        # This also brings all of the file into the page cache.
        self.content = rivals.mapping(path).cuda()
        self.report = Report()

    def small(self) -> None:
        batch, stream = Batch(self.content, 4096, 16), torch.cuda.Stream()
        with nvm_gpu.open(self.path, pin=ALL) as drive, rivals.registered(self.path) as mapped:
            table = batch.table(drive)
            table.warm(torch.cuda.current_device())
            zero_copy = rivals.zero_copy(batch.rows_of(mapped), batch.indices, batch.out)
            calls = {
                OURS: lambda: table.gather(batch.indices, batch.out),
                "zero-copy kernel": zero_copy,
            }
            for what, idle in [("checked", 0), ("after 20 ms idle", 0.02)]:
                costs = {
                    name: batch.cost(call, 5 * self.rounds, idle) for name, call in calls.items()
                }
                self.report.add(f"16 rows of 4096 B, {what}", None, costs)
            calls[OURS] = lambda: table.gather(batch.indices, batch.out, check=False)
            for name, call in calls.items():
                graph = torch.cuda.CUDAGraph()
                with (
                    torch.cuda.graph(graph, stream=stream),
                    cupy.cuda.Stream.from_external(stream),
                ):
                    call()
                costs[name] = batch.cost(graph.replay, 5 * self.rounds)
            self.report.add("16 rows of 4096 B, a graph's replay", None, costs)

    def whole(self) -> None:
        out = torch.empty_like(self.content)

        def of(call: rivals.Gather, rounds: int = self.rounds) -> Cost:
            return cost(call, out, lambda: self.content, rounds)

        with nvm_gpu.open(self.path, pin=ALL) as drive:
            first = cost(lambda: drive.read_into(out), out, lambda: self.content, 1, warm_ups=0)
            self.report.add("The first read_into of the whole file", len(out), {OURS: first})
            nvm_gpu.Table.open(drive, dtype="uint8", shape=(-1,)).warm(out.device.index)
            costs = {OURS: of(lambda: drive.read_into(out))}
        pinned = torch.empty_like(out, device="cpu", pin_memory=True).copy_(self.content)
        costs["pinned copy"] = of(lambda: out.copy_(pinned, non_blocking=True))
        if importlib.util.find_spec("kvikio"):
            reads = ((of(call, 3), name) for name, call in rivals.kvikio_reads(self.path, out))
            best, name = min(reads)
            costs[name] = best
        self.report.add("read_into of the whole file", len(out), costs)

    def cache(self) -> None:
        """Rows that are all in `cache=`, and the first such gather of a process."""
        with nvm_gpu.open(self.path, pin=ALL) as drive:
            for row, count in [*BATCHES, (4096, 16)]:
                batch = Batch(self.content, row, count)
                with batch.table(drive, 2 * len(self.content)) as table:
                    table.warm(torch.cuda.current_device())
                    for part in torch.arange(len(table), device="cuda").split(1 << 20):
                        table.gather(part)
                    calls = {
                        OURS: functools.partial(table.gather, batch.indices, batch.out),
                        "index_select on GPU memory": functools.partial(
                            torch.index_select, batch.rows, 0, batch.indices, out=batch.out
                        ),
                    }
                    costs = {name: batch.cost(call, self.rounds) for name, call in calls.items()}
                size = batch.out.nbytes if count > 16 else None
                self.report.add(f"{count} rows of {row} B, all in cache=", size, costs)
        for what, pin in [("pinned", "1GiB"), ("not pinned", "0")]:
            with tempfile.TemporaryDirectory() as empty:
                said = subprocess.check_output(
                    [sys.executable, "-c", FIRST_CACHED_GATHER, self.path, pin],
                    # NVRTC has a cache of its own.
                    env={**os.environ, "XDG_CACHE_HOME": empty, "CUDA_CACHE_DISABLE": "1"},
                )
            first = {OURS: Cost(*map(float, said.split()))}
            self.report.add(f"The first cached gather, none compiled yet, {what}", None, first)

    def skewed(self) -> None:
        """Ids weighted by rank^-0.9, through a cache of a quarter of the table."""
        rows = min(500_000, (len(self.content) - OFFSET) // 256)
        batch = Batch(self.content[: OFFSET + 256 * rows], 256, 100_000)
        weights = torch.arange(1, rows + 1, device="cuda") ** -0.9
        ids = torch.randperm(rows, device="cuda")

        def draw() -> torch.Tensor:
            batch.indices.copy_(ids[torch.multinomial(weights, len(batch.out), replacement=True)])
            return torch.index_select(batch.rows, 0, batch.indices)

        with nvm_gpu.open(self.path, pin=ALL) as drive:
            plain, cached = batch.table(drive), batch.table(drive, 64 * rows)
            plain.warm(torch.cuda.current_device())
            calls = [
                functools.partial(it.gather, batch.indices, batch.out) for it in (cached, plain)
            ]
            cost(calls[0], batch.out, draw, 1, warm_ups=20)
            before = cached.cache_counts()
            ours, uncached = (cost(call, batch.out, draw, self.rounds) for call in calls)
            hits, misses, *_ = (a - b for a, b in zip(cached.cache_counts(), before, strict=True))
        what = "100000 skewed rows of 256 B, a quarter in cache="
        self.report.add(what, batch.out.nbytes, {OURS: ours, "with no cache": uncached})
        best = float(weights[: rows // 4].sum() / weights.sum())
        self.report.add_shares(
            "Their hits", {OURS: hits / (hits + misses), "the best fixed quarter": best}
        )

    def cold(self) -> None:
        batch, costs = Batch(self.content[: 1 << 30], 512, 50_000), {}
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(self.path)) as file:
            file.write(self.content[: 1 << 30].cpu().numpy().data)
            file.flush()

            def ours() -> rivals.Gather:
                table = batch.table(nvm_gpu.open(file.name))
                return lambda: table.gather(batch.indices, batch.out)

            def memmap() -> rivals.Gather:
                rows = batch.rows_of(rivals.mapping(file.name))
                return rivals.index_select(rows, batch.cpu_indices, batch.out)

            for name, start in [(OURS, ours), ("memmap", memmap)] * 2:
                settle(file.name, evict=True)
                call, times = start(), []
                for _ in range(10):
                    wanted = batch.draw()
                    times.append(timed(call))
                    if not torch.equal(batch.out, wanted):
                        sys.exit("error: a call gave wrong data")
                del call
                wall, cpu = map(sum, zip(*times, strict=True))
                # The second round counts, for which the disk is in the same state for both.
                costs[name] = Cost(wall, cpu / wall)
        self.report.add("A cold 1 GiB file, ten batches of 50,000 rows of 512 B", None, costs)


PARTS = ["small", "whole", "cache", "skewed", "cold"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="read this, and not new random bytes")
    parser.add_argument("--gib", type=int, default=4, help="how many of those (default: 4)")
    parser.add_argument("--rounds", type=int, default=7, help="timed calls of each (default: 7)")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure only this part")
    arguments = parser.parse_args()
    if arguments.rounds < 1 or arguments.gib < 1:
        parser.error("--rounds and --gib must be at least 1")
    if arguments.file and not (
        os.path.isfile(arguments.file) and os.path.getsize(arguments.file) >> 20
    ):
        parser.error(f"{arguments.file} is not a file of 1 MiB or more")
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    new_file = temporary("/var/tmp", arguments.gib << 30)
    with nullcontext(arguments.file) if arguments.file else new_file as path:
        bench = Bench(os.path.abspath(path), arguments.rounds)
        for name in arguments.only or PARTS:
            getattr(bench, name)()
    bench.report.finish(file_bytes=len(bench.content), rounds=bench.rounds)


if __name__ == "__main__":
    main()
