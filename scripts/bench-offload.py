#!/usr/bin/env python3
"""Measures a model whose experts stay on their drive, beside all on the GPU and accelerate.

The weights are random, and the routes are those that `bench-experts.py --routes FILE` has recorded.
It needs nvm_gpu, PyTorch, transformers, accelerate and a GPU that holds the whole model, and
compares our logits with transformers'. It prints a line for each row on stderr, and then one JSON
object.
"""

import argparse
import gc
import multiprocessing
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

import bench_mixture as mixture
import torch
import transformers
from bench_data import settle
from bench_timing import ALL, OURS, Cost, Report, median_cost, timed

import nvm_gpu.transformers

WARM_UP_TOKENS, TIMED_TOKENS, PROMPT_TOKENS = 128, 64, 2048
RESIDENT = "all on the GPU"


def private_bytes() -> int:
    found = re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path("/proc/self/status").read_text())
    return sum(map(int, found)) << 10


def first_token(folder: Path, cache: int) -> tuple[Cost, int, int, int]:
    """The cost, the GPU's bytes taken and those of its weights, and the host's private bytes.

    It runs in a new process. Imports, the CUDA context and cuBLAS come before the clock starts.
    """
    transformers.logging.disable_progress_bar()
    assert transformers.Qwen3MoeForCausalLM
    square = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
    prompt = (square @ square)[:1, :16].long().cumsum(1)
    free, private, models = torch.cuda.mem_get_info()[0], private_bytes(), []

    def start() -> None:
        models.append(nvm_gpu.transformers.from_pretrained(folder, cache=cache))
        models[0].generate(prompt, max_new_tokens=1, do_sample=False)

    cost = median_cost([timed(start)])
    weights = sum(it.nbytes for it in models[0].parameters())
    return cost, free - torch.cuda.mem_get_info()[0], weights, private_bytes() - private


def require_close(found: torch.Tensor, wanted: torch.Tensor) -> None:
    """Sums in bfloat16 differ with their order."""
    if not (error := (found - wanted).float().norm() / wanted.float().norm()) < 0.05:
        sys.exit(f"error: the logits differ from transformers' by {error:.1%}")


def free_models() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Bench:
    def __init__(self, folder: Path, routes: torch.Tensor) -> None:
        self.folder, self.routes, self.report = folder, routes, Report()
        self.expert_bytes = routes.shape[1] * mixture.EXPERTS * mixture.EXPERT_BYTES

    def load(self, **options: Any) -> mixture.Replay:
        free_models()
        model = nvm_gpu.transformers.from_pretrained(self.folder, **options)
        return mixture.Replay(model, self.routes)

    def measure(self, model: Any, call: Callable[[], object], count: int) -> tuple[Cost, float]:
        """The cost of a call, and the bytes that it misses. Misses differ, so it is the mean."""
        cache = getattr(model, "expert_cache", None)
        before = cache.cache_counts().misses if cache else 0
        wall, cpu = timed(lambda: [call() for _ in range(count)])
        misses = cache.cache_counts().misses - before if cache else 0
        return Cost(wall / count, cpu / wall), misses * mixture.EXPERT_BYTES / count

    def decode(self, replay: mixture.Replay) -> tuple[Cost, float, torch.Tensor]:
        decoder = mixture.Decoder(replay, WARM_UP_TOKENS + TIMED_TOKENS, True)
        for _ in range(WARM_UP_TOKENS):
            decoder.step()
        return *self.measure(replay.model, decoder.step, TIMED_TOKENS), decoder.logits.clone()

    def prefill(self, replay: mixture.Replay) -> tuple[Cost, float, torch.Tensor]:
        logits = replay.prefill(PROMPT_TOKENS)
        return *self.measure(replay.model, lambda: replay.prefill(PROMPT_TOKENS), 2), logits

    @cached_property
    def link_rate(self) -> float:
        pinned = torch.ones(1 << 29, dtype=torch.uint8, pin_memory=True)
        to = pinned.cuda()
        cost = median_cost(timed(lambda: to.copy_(pinned)) for _ in range(5))
        self.report.add("A pinned copy", len(pinned), {"PyTorch": cost})
        return len(pinned) / cost.seconds

    def cached(self) -> None:
        replay, decodes = self.load(experts_implementation="grouped_mm"), []
        prefill, _, prompt_logits = self.prefill(replay)
        for name in ("grouped_mm", "batched_mm"):
            replay.model.set_experts_implementation(name)
            decode, _, logits = self.decode(replay)
            decodes.append(decode)
        decode, quarter = min(decodes), self.expert_bytes // 4
        del replay
        cases: dict[str, dict[str, Any]] = {
            "a quarter cached": {"cache": quarter},
            "a quarter cached, and pin=": {"cache": quarter, "pin": ALL},
            "all cached": {"cache": self.expert_bytes},
        }
        for what, options in cases.items():
            replay = self.load(**options)
            if "pin" in options:
                replay.model.expert_cache.warm(0)
            if what == "all cached":
                replay.prefill(PROMPT_TOKENS)
            cost, missed, found = self.decode(replay)
            require_close(found, logits)
            bound = Cost(decode.seconds + missed / self.link_rate, 0)
            costs = {OURS: cost, RESIDENT: decode, "the bound": bound}
            self.report.add(f"A token in a graph, {what}", None, costs)
            every = self.routes[0].numel() * mixture.EXPERT_BYTES
            self.report.add_shares("Its hits", {OURS: 1 - missed / every})
            cost, missed, found = self.prefill(replay)
            require_close(found, prompt_logits)
            transfers = Cost(missed / self.link_rate, 0)
            costs = {OURS: cost, RESIDENT: prefill, "its transfers": transfers}
            self.report.add(f"A prefill of {PROMPT_TOKENS} tokens, {what}", None, costs)
            del replay

    def accelerate(self) -> None:
        """A quarter of the layers' experts are on the GPU, and the others in host memory."""
        free_models()
        layers = self.routes.shape[1]
        places: dict[str, int | str] = dict.fromkeys(
            ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], 0
        )
        for layer in range(layers):
            for part in ("self_attn", "input_layernorm", "post_attention_layernorm", "mlp.gate"):
                places[f"model.layers.{layer}.{part}"] = 0
            places[f"model.layers.{layer}.mlp.experts"] = 0 if layer < layers // 4 else "cpu"
        model = transformers.AutoModelForCausalLM.from_pretrained(self.folder, device_map=places)
        decoder = mixture.Decoder(mixture.Replay(model, self.routes), 2, False)
        cost, _ = self.measure(model, decoder.step, 2)
        self.report.add("A token, a quarter on the GPU", None, {"accelerate": cost})

    def start(self) -> None:
        free_models()
        context, cache = multiprocessing.get_context("forkserver"), self.expert_bytes // 4
        context.set_forkserver_preload(
            ["torch", "transformers.models.qwen3_moe.modeling_qwen3_moe"]
        )
        with ProcessPoolExecutor(1, context) as pool:
            cost, taken, weights, private = pool.submit(first_token, self.folder, cache).result()
        self.report.add("From the call to the first token", None, {OURS: cost})
        shares = {
            "GPU, of the weights and the cache": taken / (weights + cache),
            "the host's private memory, of 1 GiB": private / (1 << 30),
        }
        self.report.add_shares("Memory", shares)

    def disk(self) -> None:
        """Run it under a memory limit of half the checkpoint."""
        files = sorted(self.folder.glob("layer-*"))
        for file in files:
            settle(file, evict=True)
        replay = self.load(cache=self.expert_bytes // 4)
        decoder, cache = mixture.Decoder(replay, 32, True), replay.model.expert_cache
        before = read_from_disk()
        cost, _ = self.measure(replay.model, decoder.step, 32)
        size, costs = (read_from_disk() - before) // 32, {OURS: cost}
        cache.close()
        if shutil.which("fio"):
            costs["fio"] = Cost(size / fio_rate(files), 0)
        self.report.add("The disk's reads for a token, from a cold start", size, costs)
        self.report.add("That token", None, {OURS: cost})


def read_from_disk() -> int:
    return int(re.findall(r"\nread_bytes: (\d+)", Path("/proc/self/io").read_text())[0])


def fio_rate(files: list[Path]) -> float:
    """Bytes a second of direct random reads, each of a third of an expert."""
    flags = "--name=experts --readonly --rw=randread --bs=3M --direct=1 --ioengine=io_uring"
    flags += " --iodepth=16 --time_based --runtime=3 --minimal"
    names = ":".join(str(file).replace(":", "\\:") for file in files)
    fields = subprocess.check_output(["fio", *flags.split(), f"--filename={names}"]).split(b";")
    return 1024 * float(fields[6])


PARTS = ["cached", "start", "accelerate", "disk"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("routes", type=Path, help="the recorded routes")
    parser.add_argument("folder", type=Path, help="for the model, which is written if it is new")
    parser.add_argument(
        "--layers",
        type=int,
        choices=range(1, 25),
        default=24,
        metavar="1..24",
        help="of 1.2 GB each (default: 24)",
    )
    parser.add_argument(
        "--only",
        choices=PARTS,
        action="append",
        help="measure only this part; disk runs only if it is named, under a memory limit",
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: PyTorch finds no GPU")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    routes = mixture.widen(torch.load(arguments.routes), arguments.layers).cuda()
    if not arguments.folder.exists():
        mixture.write(arguments.folder, arguments.layers, "cuda")
    bench = Bench(arguments.folder, routes)
    for name in arguments.only or PARTS[:-1]:
        getattr(bench, name)()
    bench.report.finish(layers=arguments.layers)


if __name__ == "__main__":
    main()
