#!/usr/bin/env python3
"""Measures the calls through which people load and save models, beside those that they replace.

It needs nvm_gpu, PyTorch, safetensors and transformers, and on a GPU accelerate. Each result is
compared with what it should be. It prints a line for each row on stderr, and then one JSON object.
"""

import argparse
import multiprocessing
import shutil
import statistics
import sys
import tempfile
import threading
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import transformers
from bench_data import settle
from bench_timing import OURS, Cost, Report, median_cost, timed

import nvm_gpu.dcp
import nvm_gpu.torch
import nvm_gpu.transformers

Tensors = Mapping[str, torch.Tensor]
Times = list[tuple[float, float]]


def checksums(tensors: Tensors) -> dict[str, float]:
    return {name: float(it.sum(dtype=torch.float64)) for name, it in tensors.items()}


def require(is_right: bool, name: str) -> None:
    if not is_right:
        sys.exit(f"error: {name} gave wrong data")


def load_pretrained(name: str, folder: Path, device: str) -> tuple[Cost, int, dict[str, float]]:
    """The cost, the peak of GPU memory and the checksums. It runs in a new process."""
    transformers.logging.disable_progress_bar()
    # The model's own module is imported, and the CUDA context made, before the clock starts.
    model_class = getattr(
        transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0]
    )
    torch.zeros(1, device=device)
    models = []

    def load() -> None:
        if name == OURS:
            models.append(nvm_gpu.transformers.from_pretrained(folder, device))
        else:
            models.append(model_class.from_pretrained(folder, device_map=device))

    found = median_cost([timed(load)])
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    return found, peak, checksums(models[0].state_dict())


class Bench:
    def __init__(self, folder: Path, device: str, layers: int, rounds: int) -> None:
        self.folder, self.device, self.layers, self.rounds = folder, device, layers, rounds
        self.report = Report()

    def compare(self, what: str, calls: Mapping[str, Callable[[], Tensors]]) -> None:
        costs, wanted = {}, checksums(calls["safetensors"]())
        for name, call in calls.items():
            costs[name] = median_cost([timed(call) for _ in range(5)])
            require(checksums(call()) == wanted, name)
        self.report.add(what, None, costs)

    def small(self) -> None:
        path, device = self.folder / "small.safetensors", self.device
        tensors = {f"weights.{number}": torch.randn(32, 32) for number in range(10_000)}
        safetensors.torch.save_file({name: it.bfloat16() for name, it in tensors.items()}, path)
        settle(path)
        module = torch.nn.Module()
        module.weights = torch.nn.ParameterList(map(torch.zeros_like, tensors.values())).to(device)
        parameters: Tensors = module.state_dict()

        def converted(library: Any) -> Tensors:
            library.torch.load_model(module, path, device=device)
            return parameters

        def one(library: Any) -> Tensors:
            with library.safe_open(path, "pt", device) as file:
                return {"one": file.get_tensor("weights.5000")}

        for what, call in [
            ("10,000 small tensors", lambda library: library.torch.load_file(path, device)),
            ("The same into a module of another dtype", converted),
            ("One of them by name", one),
        ]:
            libraries = {OURS: nvm_gpu, "safetensors": safetensors}
            self.compare(what, {name: partial(call, it) for name, it in libraries.items()})

    def pretrained(self) -> None:
        layers = {"num_hidden_layers": self.layers, "vocab_size": 32_000}
        for what, config in [
            ("dense", transformers.LlamaConfig(**layers)),
            ("with fused experts", transformers.Qwen3MoeConfig(**layers, num_experts=40)),
        ]:
            folder = self.folder / "model"
            with torch.device(self.device):
                model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
            model.save_pretrained(folder, max_shard_size="2GB")
            wanted, costs, peaks = checksums(model.state_dict()), {}, {}
            del model
            for file in folder.iterdir():
                settle(file)
            size = sum(file.stat().st_size for file in folder.iterdir())
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload(["torch", "transformers.modeling_utils"])
            for name in (OURS, "transformers"):
                with ProcessPoolExecutor(1, context) as pool:
                    job = pool.submit(load_pretrained, name, folder, self.device)
                    costs[name], peak, sums = job.result()
                require(sums == wanted, name)
                peaks[name] = peak / size
            self.report.add(f"from_pretrained, {what}", size, costs)
            if self.device == "cuda":
                self.report.add_shares("Its peak of GPU memory, of the checkpoint's size", peaks)
            shutil.rmtree(folder)

    def trained(self) -> dict[str, torch.Tensor]:
        """The state of a model and AdamW."""
        parts = [f"{n}.{part}" for n in range(self.layers) for part in ("weight", "mean", "square")]
        return {name: torch.randn(8192, 4096, device=self.device) for name in parts}

    def distributed(self) -> None:
        warnings.filterwarnings("ignore", "torch.distributed is")
        state, folder = self.trained(), self.folder / "step"
        wanted, size = checksums(state), sum(it.nbytes for it in state.values())
        pairs = {
            OURS: (nvm_gpu.dcp.Writer, nvm_gpu.dcp.Reader),
            "PyTorch": (dcp.FileSystemWriter, dcp.FileSystemReader),
        }
        saves, loads = defaultdict[str, Times](list), defaultdict[str, Times](list)
        for name, (writer, reader) in [*pairs.items()] * self.rounds:
            saves[name].append(timed(partial(dcp.save, state, storage_writer=writer(folder))))
            for tensor in state.values():
                tensor.zero_()
            loads[name].append(timed(partial(dcp.load, state, storage_reader=reader(folder))))
            require(checksums(state) == wanted, name)
            shutil.rmtree(folder)
        for what, times in [("saved and synced", saves), ("loaded", loads)]:
            costs = {name: median_cost(own) for name, own in times.items()}
            self.report.add(f"A distributed checkpoint, {what}", size, costs)

    def beside(self) -> None:
        state, path = self.trained(), self.folder / "saved.safetensors"
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(8))).to(
            self.device
        )
        optimiser = torch.optim.AdamW(model.parameters())
        batch = torch.randn(4096 if self.device == "cuda" else 16, 1024, device=self.device)

        def step() -> float:
            start = time.perf_counter()
            optimiser.zero_grad()
            loss = model(batch).square().mean()
            loss.backward()
            optimiser.step()
            loss.item()
            return time.perf_counter() - start

        alone, shares = statistics.median(step() for _ in range(50)), {}
        for name, library in [(OURS, nvm_gpu.torch), ("safetensors", safetensors.torch)]:
            saving = threading.Thread(target=library.save_file, args=(state, path))
            saving.start()
            times = [step()]
            while saving.is_alive():
                times.append(step())
            require(
                checksums(safetensors.torch.load_file(path, self.device)) == checksums(state), name
            )
            shares[name] = statistics.mean(times) / alone - 1
            path.unlink()
        self.report.add_shares("A training step's further time beside a save", shares)


PARTS = ["small", "pretrained", "distributed", "beside"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", default="/var/tmp", help="on the disk to measure")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=18, help="of 0.4 GB each (default: 18)")
    parser.add_argument("--rounds", type=int, default=3, help="distributed saves (default: 3)")
    parser.add_argument("--only", choices=PARTS, action="append", help="measure only this part")
    arguments = parser.parse_args()
    if arguments.layers < 1 or arguments.rounds < 1:
        parser.error("--layers and --rounds must be at least 1")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory(dir=arguments.directory) as folder:
        bench = Bench(Path(folder), arguments.device, arguments.layers, arguments.rounds)
        for name in arguments.only or PARTS:
            getattr(bench, name)()
    bench.report.finish(layers=arguments.layers)


if __name__ == "__main__":
    main()
