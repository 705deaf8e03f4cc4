"""Models of Hugging Face's transformers, loaded at our speed."""

import contextvars
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from transformers import modeling_utils

from ._safe_open import safe_open
from ._torch_io import Device

__all__ = ["from_pretrained"]

# The options that say where a model's files are.
_HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
    "trust_remote_code",
)
# The device of the load that this thread is making, if that is one of ours.
_target = contextvars.ContextVar[torch.device | None]("target", default=None)
_lock = threading.Lock()
_loads = 0
_their_open = modeling_utils.safe_open


def _open(filename: str, *arguments: Any, **options: Any) -> Any:
    if (device := _target.get()) is None:
        return _their_open(filename, *arguments, **options)
    return safe_open(filename, "pt", device)


@contextmanager
def _reading_to(device: torch.device) -> Iterator[None]:
    """Has transformers open its files with our `safe_open`, in this thread alone."""
    global _loads, _their_open
    with _lock:
        if _loads == 0:
            _their_open, modeling_utils.safe_open = modeling_utils.safe_open, _open
        _loads += 1
    token = _target.set(device)
    try:
        yield
    finally:
        _target.reset(token)
        with _lock:
            _loads -= 1
            if _loads == 0:
                modeling_utils.safe_open = _their_open


def _class_of(name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    """The class that the model was saved from."""
    config = options.get("config") or name_or_path
    if not isinstance(config, transformers.PreTrainedConfig):
        hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
        config = transformers.AutoConfig.from_pretrained(config, **hub)
    for name in config.architectures or ():
        # A model that brings its own code says which automatic class gives it.
        for automatic, own in getattr(config, "auto_map", {}).items():
            if str(own).endswith(f".{name}") and options.get("trust_remote_code") is not False:
                return getattr(transformers, automatic)
        if hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.AutoModel


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    device: Device = "cuda",
    *,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """What `model_class.from_pretrained(name_or_path, device_map=device, **options)` returns.

    transformers finds, renames, converts and fuses the weights, and shows its progress. We read
    them, straight to `device`. Without `model_class` it is the class that the model was saved from.
    A GPU needs the package accelerate, as any `device_map` does.

        model = nvm_gpu.transformers.from_pretrained("openai-community/gpt2", dtype="bfloat16")
    """
    target = torch.device("cpu" if device is None or "device_map" in options else device)
    if target.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError('PyTorch finds no GPU\nhelp: pass device="cpu"')
        # transformers' worker threads do not share this thread's current GPU.
        target = torch.device(
            "cuda", torch.cuda.current_device() if target.index is None else target.index
        )
        options["device_map"] = {"": target}
    model_class = model_class or _class_of(name_or_path, options)
    with _reading_to(target):
        return model_class.from_pretrained(name_or_path, **options)
