"""The ways to load a checkpoint onto GPU 0, for bench-models.py.

Each function imports what it needs, and returns the call that is timed.
"""

import json
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

Load = Callable[[list[str]], dict[str, torch.Tensor]]


def nvm_gpu() -> Load:
    from nvm_gpu.torch import load_file

    return lambda files: load_file(os.path.dirname(files[0]), "cuda")


def safetensors() -> Load:
    from safetensors.torch import load_file

    return lambda files: {
        name: it for file in files for name, it in load_file(file, "cuda").items()
    }


def instanttensor() -> Load:
    from instanttensor import BackendPolicy, safe_open

    def load(files: list[str]) -> dict[str, torch.Tensor]:
        with safe_open(files, "pt", 0, backend=BackendPolicy.BUFFERED) as opened:
            return dict(opened.tensors())

    return load


def fastsafetensors() -> Load:
    from fastsafetensors import fastsafe_open

    def load(files: list[str]) -> dict[str, torch.Tensor]:
        with fastsafe_open(files, device="cuda:0", nogds=True) as opened:
            return {name: opened.get_tensor(name) for name in list(opened.keys())}

    return load


def runai_model_streamer() -> Load:
    from runai_model_streamer import SafetensorsStreamer

    def load(files: list[str]) -> dict[str, torch.Tensor]:
        with SafetensorsStreamer() as streamer:
            streamer.stream_files(files)
            return {name: tensor.cuda() for name, tensor in streamer.get_tensors()}

    return load


def pread() -> Load:
    """Twelve threads, each with two pinned buffers and a stream. It knows only bfloat16."""
    chunk, own = 4 << 20, threading.local()

    def copy(descriptor: int, offset: int, to: torch.Tensor) -> None:
        if not hasattr(own, "stream"):
            own.stream = torch.cuda.Stream()
            own.buffers = [
                (torch.empty(chunk, dtype=torch.uint8, pin_memory=True), torch.cuda.Event())
                for _ in range(2)
            ]
        own.buffers.reverse()
        buffer, copied = own.buffers[0]
        copied.synchronize()
        os.preadv(descriptor, [buffer[: len(to)].numpy()], offset)
        with torch.cuda.stream(own.stream):
            to.copy_(buffer[: len(to)], non_blocking=True)
            copied.record()

    def load(files: list[str]) -> dict[str, torch.Tensor]:
        tensors, copies = {}, []
        with ThreadPoolExecutor(12) as pool:
            for file in files:
                descriptor = os.open(file, os.O_RDONLY)
                start = 8 + int.from_bytes(os.pread(descriptor, 8, 0), "little")
                for name, entry in json.loads(os.pread(descriptor, start - 8, 8)).items():
                    tensors[name] = torch.empty(entry["shape"], dtype=torch.bfloat16, device="cuda")
                    first = start + entry["data_offsets"][0]
                    for number, part in enumerate(
                        tensors[name].view(-1).view(torch.uint8).split(chunk)
                    ):
                        copies.append(pool.submit(copy, descriptor, first + number * chunk, part))
        for one in copies:
            one.result()
        return tensors

    return load


ALL = {
    it.__name__: it
    for it in (nvm_gpu, pread, safetensors, instanttensor, fastsafetensors, runai_model_streamer)
}
