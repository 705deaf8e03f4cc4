"""Finding a transformers model's experts in its checkpoint, before any weight is loaded."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from transformers import core_model_loading as loading

from . import _native
from ._errors import InvalidError, UnsupportedError, UsageError
from ._experts import CachedExperts, DriveEmbedding, ExpertCache
from ._numbers import Size, size_of
from ._stack import Part, Stack
from ._table import Table

_WEIGHTS = {f"{name}_proj{end}" for name in ("gate_up", "up", "down") for end in ("", "_bias")}
# One is computed while the next is fetched.
_LEAST_SLOTS = 2
_LEAST_CACHE = 4096
# cache="auto" leaves this much of a GPU for activations and keys: a share, or at least these bytes.
_SPARE_SHARE, _SPARE_BYTES = 0.1, 2 << 30


class Stored(NamedTuple):
    """A tensor of the checkpoint."""

    file: str
    shape: tuple[int, ...]
    nbytes: int


class _Sources(NamedTuple):
    """How transformers would make one parameter."""

    groups: list[list[str]]
    """The names in the checkpoint that match each of its patterns, in numeric order."""
    operations: list[Any]


def refuse(what: object, why: str) -> UnsupportedError:
    return UnsupportedError(f"cache= cannot serve {what}: {why}\nhelp: load it without cache=")


def _sources(model: Any, names: Sequence[str], transforms: Sequence[Any]) -> dict[str, _Sources]:
    renamings = [it for it in transforms if isinstance(it, loading.WeightRenaming)]
    converters = [it for it in transforms if isinstance(it, loading.WeightConverter)]
    converter_of = {pattern: it for it in converters for pattern in it.source_patterns}
    state, prefix = model.state_dict(), model.base_model_prefix
    matches = defaultdict[str, dict[str | None, list[str]]](dict)
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        matches[target].setdefault(pattern, []).append(name)
    found = {}
    for target, groups in matches.items():
        if None in groups:
            found[target] = _Sources([groups[None]], [])
            continue
        converter = converter_of[next(iter(groups))]
        ordered = [groups.get(pattern, []) for pattern in converter.source_patterns]
        found[target] = _Sources(ordered, list(converter.operations))
    return found


def _take(operations: list[Any], kind: type, **values: int) -> Any:
    """Removes and returns the first operation, if it is of that kind and has those values."""
    is_such = operations and type(operations[0]) is kind
    if is_such and all(getattr(operations[0], key) == it for key, it in values.items()):
        return operations.pop(0)
    return None


class _Planner:
    def __init__(self, model: Any, stored: Mapping[str, Stored], transforms: Sequence[Any]) -> None:
        self.model, self.stored = model, stored
        self.sources = _sources(model, list(stored), transforms)
        self.taken: set[str] = set()
        """The checkpoint's tensors that stay on the drive."""
        self.transposed: set[str] = set()
        """The parameters that are stored the other way round."""

    def parts_of(self, layer: str, name: str, shape: tuple[int, ...]) -> list[list[Part]]:
        """For each expert, the parts of the parameter `name`, which has that `shape`."""
        target, count = f"{layer}.{name}", shape[0]
        if target not in self.sources:
            raise InvalidError(f"the checkpoint lacks {target}")
        groups, operations = self.sources[target].groups, list(self.sources[target].operations)
        is_one_by_one = _take(operations, loading.MergeModulelist, dim=0)
        _take(operations, loading.Concatenate, dim=1)
        turn = _take(operations, loading.Transpose, dim0=1, dim1=2)
        if operations:
            raise refuse(target, f"it is stored so as to need {type(operations[0]).__name__}")
        if any(len(group) != (count if is_one_by_one else 1) for group in groups):
            raise InvalidError(f"the checkpoint lacks a part of {target}, or has one too many")
        shapes = [self.stored[group[0]].shape for group in groups]
        shapes = [(count, *it) for it in shapes] if is_one_by_one else shapes
        found = (shapes[0][0], sum(it[1] for it in shapes), *shapes[0][2:])
        if turn and not (turn.check_dims and found == shape):
            found = (found[0], *found[:0:-1])
            self.transposed.add(name)
        if found != shape:
            raise InvalidError(f"{target} has the shape {found}, and the model's {shape}")
        self.taken.update(key for group in groups for key in group)
        if is_one_by_one:
            return [
                [(self.stored[key].file, key) for key in own] for own in zip(*groups, strict=True)
            ]
        return [[(self.stored[key].file, key, n) for [key] in groups] for n in range(count)]

    def rows_of(self, layer: str, module: torch.nn.Module) -> list[dict[str, list[Part]]]:
        own = module.state_dict()
        if further := sorted(own.keys() - _WEIGHTS):
            raise refuse(type(module).__name__, f"its experts have {', '.join(further)}")
        parts = [self.parts_of(layer, name, tuple(it.shape)) for name, it in own.items()]
        return [dict(zip(own, row, strict=True)) for row in zip(*parts, strict=True)]

    def shards_of(self, name: str, module: torch.nn.Module) -> list[str]:
        """The checkpoint's tensors whose rows are the module's, if it is an untied embedding."""
        target, tied = f"{name}.weight", self.model.all_tied_weights_keys
        is_plain = type(module) is torch.nn.Embedding and module.max_norm is None
        if not is_plain or target not in self.sources or target in {*tied, *tied.values()}:
            return []
        groups, operations = self.sources[target].groups, list(self.sources[target].operations)
        _take(operations, loading.Concatenate, dim=0)
        keys = [key for group in groups for key in group]
        shapes = [self.stored[key].shape for key in keys]
        is_whole = (sum(it[0] for it in shapes), *shapes[0][1:]) == module.weight.shape
        return keys if is_whole and not operations else []


def _room(device: torch.device) -> int:
    """The bytes that weights and the cache may take."""
    if device.type != "cuda":
        # The page cache needs room too.
        return _native.available_memory() // 2
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    return int(free - max(_SPARE_SHARE * total, min(_SPARE_BYTES, total // 4)))


def _is_experts(module: torch.nn.Module) -> bool:
    """transformers' decorator for its experts interface sets these attributes."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


def _bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


def _offload_embeddings(planner: _Planner, dense: int, room: int, options: dict[str, Any]) -> int:
    """Leaves those on the drive that outweigh all else that is `dense`, or that have no `room`.

    Returns the bytes that are still to be loaded.
    """
    modules = dict(planner.model.named_modules())
    shards = {name: keys for name, it in modules.items() if (keys := planner.shards_of(name, it))}
    others = dense - sum(_bytes(modules[name]) for name in shards)
    for name in sorted(shards, key=lambda name: -_bytes(modules[name])):
        if _bytes(modules[name]) > others or dense > room:
            listed = [(planner.stored[key].file, key) for key in shards[name]]
            embedding = DriveEmbedding(modules[name], Table.concat(listed, **options))
            planner.model.set_submodule(name, embedding)
            planner.taken.update(shards[name])
            dense -= _bytes(modules[name])
    return dense


def _cache_bytes(cache: Size, left: int, row_bytes: int) -> int:
    least = max(_LEAST_SLOTS * row_bytes, _LEAST_CACHE)
    size = left if cache == "auto" else size_of("cache", cache)
    if size < least:
        what = f"the {max(left, 0)} bytes that are left" if cache == "auto" else f"cache={cache!r}"
        raise UsageError(
            f"{what} cannot hold {_LEAST_SLOTS} experts\n"
            f'help: the least is cache={least}, or "{-(-least >> 20)}MiB"'
        )
    return size


def offload(
    model: Any,
    stored: Mapping[str, Stored],
    transforms: Sequence[Any],
    cache: Size,
    device: torch.device,
    options: dict[str, Any],
) -> tuple[set[str], ExpertCache | None]:
    """Replaces the experts and the large embeddings of a model that is on the meta device.

    Returns the checkpoint's tensors that must not be loaded, and the experts' cache.
    """
    planner, room = _Planner(model, stored, transforms), _room(device)
    layers = {name: module for name, module in model.named_modules() if _is_experts(module)}
    rows = [planner.rows_of(name, module) for name, module in layers.items()]
    every = sum(map(len, rows))
    row_bytes = sum(stored[key].nbytes for key in planner.taken) // max(every, 1)
    dense = _bytes(model) - sum(map(_bytes, layers.values()))
    wanted = _LEAST_SLOTS * row_bytes if cache == "auto" else size_of("cache", cache)
    dense = _offload_embeddings(planner, dense, room - min(wanted, every * row_bytes), options)
    if not planner.taken:
        raise refuse(type(model).__name__, "it has no experts of transformers' experts interface")
    if not layers:
        return planner.taken, None
    size = _cache_bytes(cache, room - dense, row_bytes)
    shared = ExpertCache(
        Stack([row for own in rows for row in own], size, options), planner.transposed
    )
    # A model may have several stacks of layers, such as an encoder and a decoder.
    first_row, last = 0, {}
    for (name, module), own in zip(layers.items(), rows, strict=True):
        last[re.split(r"\.\d", name)[0]] = experts = CachedExperts(module, shared, first_row)
        model.set_submodule(name, experts)
        first_row += len(own)
    for experts in last.values():
        experts.is_last = True
    return planner.taken, shared
