"""Models of Hugging Face's transformers, loaded at our speed or left on their drive."""

import contextlib
import contextvars
import dataclasses
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from transformers.core_model_loading import dot_natural_key

from . import _offload
from ._errors import UsageError
from ._numbers import Size
from ._read_ahead import ReadAhead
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
# The options that spread a model over several devices.
_SPREADING_OPTIONS = ("device_map", "distributed_config", "tp_plan")
_lock = threading.Lock()
_loads = 0
_their_load = transformers.PreTrainedModel._load_pretrained_model


@dataclasses.dataclass
class _Request:
    """One call of `from_pretrained`."""

    device: torch.device
    is_one_device: bool
    """Whether all weights stay on that device."""
    cache: Size | None
    drive_options: dict[str, Any]


# The request that this thread is serving, if there is one.
_request = contextvars.ContextVar[_Request | None]("request", default=None)


def _refuse_save(*_: object, **options: object) -> None:
    raise UsageError("a model with cache= cannot be saved, since it has not loaded all its weights")


def _load(
    model: Any, state: Any, files: list[str] | None, config: Any, *more: Any, **options: Any
) -> Any:
    """Gives transformers' loader our slices of the files, in place of safetensors' own."""
    request, load = _request.get(), functools.partial(_their_load, model)
    if request is None:
        return load(state, files, config, *more, **options)
    if state is not None or not files or not files[0].endswith(".safetensors"):
        if request.cache is not None:
            raise _offload.refuse(type(model).__name__, "its weights are not in safetensors files")
        return load(state, files, config, *more, **options)
    with contextlib.ExitStack() as stack:
        slices, stored, experts = {}, {}, None
        for path in files:
            file = stack.enter_context(safe_open(path, "pt", request.device))
            for name in file.offset_keys():
                slices[name] = own = file.get_slice(name)
                stored[name] = _offload.Stored(path, own._layout.shape, own._layout.size)
        if request.cache is not None:
            transforms, drive_options = config.weight_mapping or [], request.drive_options
            taken, experts = _offload.offload(
                model, stored, transforms, request.cache, request.device, drive_options
            )
            slices = {name: own for name, own in slices.items() if name not in taken}
            # An adapter's weights may follow.
            model.save_pretrained, request.cache = _refuse_save, None
        if experts is not None:
            experts.slots_on(request.device)
            model.expert_cache = experts.stack
        if config.hf_quantizer is None and request.is_one_device:
            ordered = {name: slices[name] for name in sorted(slices, key=dot_natural_key)}
            slices = ReadAhead(ordered, sum(it.nbytes for it in model.parameters())).slices()
        return load(slices, files, config, *more, **options)


@contextlib.contextmanager
def _serving(request: _Request) -> Iterator[None]:
    """Has transformers load through us, in this thread alone."""
    global _loads, _their_load
    owner = transformers.PreTrainedModel
    with _lock:
        if _loads == 0:
            _their_load = owner._load_pretrained_model
            owner._load_pretrained_model = staticmethod(_load)
        _loads += 1
    token = _request.set(request)
    try:
        yield
    finally:
        _request.reset(token)
        with _lock:
            _loads -= 1
            if _loads == 0:
                owner._load_pretrained_model = staticmethod(_their_load)


def _config_of(name_or_path: str | os.PathLike[str], options: dict[str, Any]) -> Any:
    config = options.get("config") or name_or_path
    if isinstance(config, transformers.PreTrainedConfig):
        return config
    hub = {name: options[name] for name in _HUB_OPTIONS if name in options}
    return transformers.AutoConfig.from_pretrained(config, **hub)


def _check_for_cache(name: object, config: Any, options: dict[str, Any]) -> None:
    for option in (*_SPREADING_OPTIONS, "gguf_file", "quantization_config"):
        if options.get(option) is not None:
            raise _offload.refuse(name, f"it does not go with {option}=")
    for own in (config, config.get_text_config()):
        if quantisation := getattr(own, "quantization_config", None):
            values = quantisation if isinstance(quantisation, dict) else vars(quantisation)
            raise _offload.refuse(name, f"it is quantised with {values.get('quant_method')}")


def _class_of(config: Any, options: dict[str, Any]) -> Any:
    """The class that the model was saved from."""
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
    cache: Size | None = None,
    pin: Size | None = None,
    model_class: Any = None,
    **options: Any,
) -> Any:
    """What `model_class.from_pretrained(name_or_path, device_map=device, **options)` returns.

    transformers finds, renames, converts and fuses the weights, and shows its progress. We read
    them, straight to `device`. Without `model_class` it is the class that the model was saved from.
    A GPU needs the package accelerate, as any `device_map` does.

    With `cache`, as in "16GiB" or "auto", a mixture's experts stay on their drive, and that much of
    the device keeps those that are wanted most. `pin` is then that of `nvm_gpu.open`, and
    `model.expert_cache` is their `Stack`.

        model = nvm_gpu.transformers.from_pretrained("openai-community/gpt2", dtype="bfloat16")
        model = nvm_gpu.transformers.from_pretrained("Qwen3-MoE/", cache="16GiB")
    """
    if cache is not None:
        _check_for_cache(name_or_path, _config_of(name_or_path, options), options)
    elif pin is not None:
        raise ValueError("pin= is for the files of a model with cache=")
    is_one_device = all(options.get(name) is None for name in _SPREADING_OPTIONS)
    target = torch.device("cpu" if device is None or "device_map" in options else device)
    if target.type == "cuda":
        if not torch.cuda.is_available():
            raise ValueError('PyTorch finds no GPU\nhelp: pass device="cpu"')
        # transformers' worker threads do not share this thread's current GPU.
        target = torch.device(
            "cuda", torch.cuda.current_device() if target.index is None else target.index
        )
        options["device_map"] = {"": target}
    model_class = model_class or _class_of(_config_of(name_or_path, options), options)
    with _serving(_Request(target, is_one_device, cache, {} if pin is None else {"pin": pin})):
        return model_class.from_pretrained(name_or_path, **options)
