#!/usr/bin/env python3
"""Measures loading, saving, shards and ranges, beside the strongest other ways.

It needs nvm_gpu, PyTorch, safetensors and a GPU; other loaders are used if they are there. Each
result is compared with what it should be. It prints a line for each row on stderr, and then one
JSON object.
"""

import argparse
import functools
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import bench_loaders as loaders
import numpy as np
import safetensors.torch
import torch
from bench_data import settle
from bench_timing import ALL, OURS, Cost, Report, cost, timed

import nvm_gpu

HIDDEN, SHARDS = 4096, 4
# One layer of a transformer.
LAYER = {
    **dict.fromkeys("qkvo", (HIDDEN, HIDDEN)),
    **dict.fromkeys(["gate", "up"], (11008, HIDDEN)),
    "down": (HIDDEN, 11008),
    "norm": (HIDDEN,),
}


def random_bytes(*shape: int) -> torch.Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device="cuda")


def layers(numbers: range) -> dict[str, torch.Tensor]:
    new = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    return {f"layers.{n}.{name}": new(shape) for n in numbers for name, shape in LAYER.items()}


def checksums(tensors: dict[str, torch.Tensor]) -> dict[str, int]:
    return {name: int(it.view(torch.int16).sum()) for name, it in tensors.items()}


def load_once(name: str, files: list[str]) -> tuple[Cost, dict[str, int]]:
    """It runs in a new process, whose CUDA context is made before the clock starts."""
    load, tensors = loaders.ALL[name](), {}
    torch.zeros(1, device="cuda")
    wall, cpu = timed(lambda: tensors.update(load(files)))
    return Cost(wall, cpu / wall), checksums(tensors)


class Bench:
    def __init__(self, folder: Path, rounds: int, names: list[str]) -> None:
        self.folder, self.rounds, self.loaders, self.report = folder, rounds, names, Report()

    @functools.cached_property
    def checkpoint(self) -> tuple[list[str], dict[str, int]]:
        """Its files, and its tensors' checksums."""
        (self.folder / "model").mkdir()
        files, sums = [], dict[str, int]()
        for shard in range(SHARDS):
            files.append(f"{self.folder}/model/{shard}.safetensors")
            tensors = layers(range(5 * shard, 5 * shard + 5))
            safetensors.torch.save_file(tensors, files[-1])
            settle(files[-1])
            sums |= checksums(tensors)
        return files, sums

    def loaded(self, name: str) -> Cost:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "safetensors.torch"])
        with ProcessPoolExecutor(1, context) as pool:
            found, sums = pool.submit(load_once, name, self.checkpoint[0]).result()
        if sums != self.checkpoint[1]:
            sys.exit(f"error: {name} gave wrong data")
        return found

    def load(self) -> None:
        size = sum(map(os.path.getsize, self.checkpoint[0]))
        self.report.add(
            "The first load, which may compile kernels", size, {OURS: self.loaded(OURS)}
        )
        costs = {name: sorted(self.loaded(name) for _ in range(3))[1] for name in self.loaders}
        self.report.add("A cached checkpoint, in a new process", size, costs)

    def cold(self) -> None:
        size, costs = sum(map(os.path.getsize, self.checkpoint[0])), {}
        # Ours comes last, so that the next load finds what it has left.
        for name in sorted(self.loaders, key=OURS.__eq__):
            for file in self.checkpoint[0]:
                settle(file, evict=True)
            costs[name] = self.loaded(name)
        self.report.add("A cold checkpoint", size, costs)
        self.report.add("The load after that", size, {OURS: self.loaded(OURS)})

    def save(self) -> None:
        tensors, path = layers(range(5)), self.folder / "saved"

        def theirs() -> None:
            safetensors.torch.save_file(tensors, path)
            settle(path)

        calls = {OURS: lambda: nvm_gpu.torch.save_file(tensors, path), "safetensors": theirs}
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in calls}
        for name, call in [*calls.items()] * 3:
            times[name].append(timed(call))
            if checksums(safetensors.torch.load_file(path, "cuda")) != checksums(tensors):
                sys.exit(f"error: {name} saved wrong data")
            path.unlink()
        middles = {name: statistics.median_low(it) for name, it in times.items()}
        costs = {name: Cost(wall, cpu / wall) for name, (wall, cpu) in middles.items()}
        self.report.add("save_file, synced", sum(it.nbytes for it in tensors.values()), costs)

    def shards(self) -> None:
        for size in (160, 512):
            rows = random_bytes((2 << 30) // size, size)
            paths = [self.folder / f"{number}.npy" for number in range(1001)]
            host = rows.cpu().numpy()
            for path, part in zip(paths, [host, *np.array_split(host, 1000)], strict=True):
                np.save(path, part)
            os.sync()
            tables = {
                "1,000 shards": nvm_gpu.Table.concat(paths[1:], pin=ALL),
                "one file": nvm_gpu.Table.open(paths[0], pin=ALL),
            }
            for count in (1 << 20, 16):
                costs = {name: self.gathered(it, rows, count) for name, it in tables.items()}
                self.report.add(
                    f"{count} rows of {size} B", count * size if count > 16 else None, costs
                )
            for table in tables.values():
                table.close()

    def gathered(self, table: nvm_gpu.Table, rows: torch.Tensor, count: int) -> Cost:
        table.warm(0)
        ids = torch.zeros(count, dtype=torch.int64, device="cuda")
        out = rows[ids]
        return cost(
            lambda: table.gather(ids, out), out, lambda: rows[ids.random_(len(rows))], self.rounds
        )

    def ranges(self) -> None:
        content, path = random_bytes(1 << 30), self.folder / "documents"
        content.cpu().numpy().tofile(path)
        settle(path)
        lengths = torch.randint(100, 301, (100_000,), device="cuda")
        offsets, places = torch.zeros_like(lengths), lengths.cumsum(0) - lengths
        out = random_bytes(int(lengths.sum()))
        mapped, pinned = np.memmap(path, mode="r").data, out.cpu().pin_memory()
        listed: list[list[int]] = []

        def draw() -> torch.Tensor:
            listed[:] = torch.stack(
                [offsets.random_(len(content) - 300), lengths, places], 1
            ).tolist()
            shifts = (offsets - places).repeat_interleave(lengths)
            return content[shifts + torch.arange(len(out), device="cuda")]

        def loop() -> None:
            to = pinned.numpy().data
            for offset, length, place in listed:
                to[place : place + length] = mapped[offset : offset + length]
            out.copy_(pinned, non_blocking=True)

        with nvm_gpu.open(path, pin=ALL) as drive:
            nvm_gpu.Table.open(drive, dtype="uint8", shape=(-1,)).warm(0)
            calls = {
                OURS: lambda: drive.read_ranges(offsets, lengths, out),
                "loop over a memmap": loop,
            }
            costs = {name: cost(call, out, draw, self.rounds) for name, call in calls.items()}
        self.report.add("100,000 ranges of about 200 B", None, costs)


PARTS = ["load", "cold", "save", "shards", "ranges"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--directory", default="/var/tmp", help="on the disk to measure; it needs 16 GB"
    )
    parser.add_argument("--rounds", type=int, default=7, help="timed calls of each (default: 7)")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure only this part")
    parser.add_argument(
        "--loader", choices=loaders.ALL, action="append", help="and only this loader"
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    names = arguments.loader or [
        it for it in loaders.ALL if it == "pread" or importlib.util.find_spec(it)
    ]
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        bench = Bench(Path(folder), arguments.rounds, names)
        for name in arguments.only or PARTS:
            getattr(bench, name)()
    bench.report.finish(rounds=arguments.rounds)


if __name__ == "__main__":
    main()
