#!/usr/bin/env python3
"""Measures a cache of experts on a real model's routes, beside the best fixed set of experts.

It needs nvm_gpu, PyTorch and transformers, and downloads 3 GB. The model reads this project's own
prose and code once, and its routes are then replayed one token at a time. It prints a line for each
row on stderr, and then one JSON object.
"""

import argparse
from pathlib import Path

import torch
import transformers
from bench_timing import OURS, Report

import nvm_gpu

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXTS = ["docs/architecture.md", "src/engine/coherence.rs", "python/nvm_gpu/_table.py"]
TOKENS_PER_TEXT = 1024
WARM_UP_TOKENS = 256
ROW_BYTES = 4096


def record_routes() -> torch.Tensor:
    """For each token and layer, the rows of its experts among those of all layers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    tokenizer, routes = transformers.AutoTokenizer.from_pretrained(MODEL), []
    layers = [module for name, module in model.named_modules() if name.endswith(".experts")]
    for module in layers:
        module.register_forward_pre_hook(lambda _, inputs: routes.append(inputs[1]))
    for name in TEXTS:
        text = (Path(__file__).parents[1] / name).read_text()
        with torch.no_grad():
            model.model(tokenizer(text, return_tensors="pt").input_ids[:, :TOKENS_PER_TEXT])
    by_text = torch.stack(routes).view(len(TEXTS), len(layers), TOKENS_PER_TEXT, -1)
    firsts = torch.arange(len(layers))[:, None] * model.config.num_local_experts
    return by_text.transpose(1, 2).flatten(0, 1) + firsts


def hit_shares(routes: torch.Tensor, experts: int, slots: int) -> dict[str, float]:
    warm = routes[WARM_UP_TOKENS:]
    shape, cache = (experts, ROW_BYTES), slots * ROW_BYTES
    with nvm_gpu.Table.open("emu", dtype="uint8", shape=shape, cache=cache) as table:
        for ids in routes[:WARM_UP_TOKENS].flatten(0, 1):
            table.acquire(ids)
        before = table.cache_counts().hits
        for ids in warm.flatten(0, 1):
            table.acquire(ids)
        hits = table.cache_counts().hits - before
    fixed = int(warm.flatten().bincount().topk(slots).values.sum())
    return {OURS: hits / warm.numel(), "the best fixed set": fixed / warm.numel()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="of the cache")
    parser.add_argument("--routes", type=Path, help="a file that keeps the routes for the next run")
    arguments = parser.parse_args()
    if arguments.routes and arguments.routes.exists():
        routes = torch.load(arguments.routes)
    else:
        routes = record_routes()
        if arguments.routes:
            torch.save(routes, arguments.routes)
    report, experts = Report(), int(routes.max()) + 1
    for eighths in (1, 2, 4):
        shares = hit_shares(routes.to(arguments.device), experts, experts * eighths // 8)
        report.add_shares(f"Hits with {eighths / 8:.1%} cached", shares)
    report.finish(tokens=len(routes))


if __name__ == "__main__":
    main()
