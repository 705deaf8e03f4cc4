"""A mixture of experts with random weights and a real model's routes, for bench-offload.py."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers

import nvm_gpu.torch

# Qwen3-MoE's own sizes: a layer has 128 experts of 9.4 MB, and a token takes 8.
EXPERTS, CHOSEN, WIDTH, EXPERT_WIDTH = 128, 8, 2048, 768
EXPERT_BYTES = 3 * WIDTH * EXPERT_WIDTH * 2
# The recorded model has fewer.
RECORDED_EXPERTS = 32


def write(folder: Path, layers: int, device: str) -> None:
    """Saves it as the hub has such a model: each expert on its own, and a file for each layer."""
    config = transformers.Qwen3MoeConfig(
        num_hidden_layers=layers, head_dim=128, architectures=["Qwen3MoeForCausalLM"]
    )
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = transformers.Qwen3MoeForCausalLM(config).state_dict()
    files = {"dense": {name: it.shape for name, it in state.items() if ".experts." not in name}}
    parts = {
        "gate": (EXPERT_WIDTH, WIDTH),
        "up": (EXPERT_WIDTH, WIDTH),
        "down": (WIDTH, EXPERT_WIDTH),
    }
    for layer in range(layers):
        files[f"layer-{layer}"] = {
            f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight": shape
            for expert in range(EXPERTS)
            for part, shape in parts.items()
        }
    index = {}
    for stem, shapes in files.items():
        tensors = {}
        for name, shape in shapes.items():
            tensor = torch.empty(shape, dtype=torch.bfloat16, device=device)
            tensors[name] = tensor.fill_(1) if "norm" in name else tensor.normal_(std=0.02)
            index[name] = f"{stem}.safetensors"
        nvm_gpu.torch.save_file(tensors, folder / f"{stem}.safetensors", {"format": "pt"})
    text = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(text)


def widen(recorded: torch.Tensor, layers: int) -> torch.Tensor:
    """For each token and layer, 8 of 128 experts.

    Each quarter of the experts follows the first two choices of another stretch of the recording.
    """
    quarters = EXPERTS // RECORDED_EXPERTS
    first = recorded[:, :layers, : CHOSEN // quarters].long() % RECORDED_EXPERTS
    stretch = len(first) // quarters
    return torch.cat(
        [first.roll(n * stretch, 0) + n * RECORDED_EXPERTS for n in range(quarters)], -1
    )


class Replay:
    """Runs a model with given routes in the place of its routers' own."""

    def __init__(self, model: Any, routes: torch.Tensor) -> None:
        self.model, self.routes, self.current = model, routes, routes[:1]
        for number, layer in enumerate(model.model.layers):
            layer.mlp.experts.register_forward_pre_hook(
                lambda _, inputs, number=number: (inputs[0], self.current[:, number], inputs[2])
            )

    def prefill(self, tokens: int) -> torch.Tensor:
        """The logits after so many tokens."""
        self.current, ids = self.routes[:tokens], torch.arange(tokens, device=self.routes.device)
        logits: torch.Tensor = self.model(ids[None], use_cache=False, logits_to_keep=1).logits
        return logits


class Decoder:
    """One token at a time, with a static cache of keys, and if asked as a CUDA graph."""

    def __init__(self, replay: Replay, length: int, is_captured: bool) -> None:
        self.replay, device = replay, replay.routes.device
        self.length = length + 1
        self.keys = transformers.StaticCache(replay.model.config, max_cache_len=self.length)
        self.routes, self.count = replay.routes[:1].clone(), 0
        self.position = torch.zeros(1, 1, dtype=torch.int64, device=device)
        self.graph = None
        self.logits = self.forward()
        if is_captured:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = self.forward()

    def forward(self) -> torch.Tensor:
        self.replay.current, position = self.routes, self.position
        seen = torch.arange(self.length, device=position.device) <= position
        # The position serves as the token too.
        logits: torch.Tensor = self.replay.model(
            position, seen[None, None], position, self.keys
        ).logits
        position += 1
        return logits

    def step(self) -> torch.Tensor:
        """The next token's logits, once they are there."""
        self.count += 1
        self.routes.copy_(self.replay.routes[self.count])
        if self.graph is None:
            self.logits = self.forward()
        else:
            self.graph.replay()
            torch.cuda.synchronize()
        if cache := getattr(self.replay.model, "expert_cache", None):
            cache.check()
        return self.logits
