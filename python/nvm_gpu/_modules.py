"""Loading a module as `load_state_dict` would, with no second copy of it.

A module may have loading code of its own: a hook, or a method that it overrides. That code gets all
names under the module's prefix, so those tensors are loaded apart and given to `load_state_dict`.
For any other module that call only copies, so its tensors are filled where they are.
"""

import collections
import functools
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from . import _checkpoint, _sharing, _torch_io
from ._checkpoint import Checkpoint, Progress
from ._layout import Layout
from ._torch_io import Device

_EXTRA_STATE = "_extra_state"
_LISTED_NAMES = 8
# Tied weights are compared in parts of about this size.
_COMPARED_BYTES = 32 << 20


class _Slot(NamedTuple):
    """Where a module keeps one parameter or buffer."""

    module: Module
    attribute: str
    tensor: torch.Tensor
    is_saved: bool
    is_plain: bool
    """Whether no module's own code has a say in its loading."""


def _overrides(module: Module, method: str) -> bool:
    return method in vars(module) or getattr(type(module), method) is not getattr(Module, method)


class _Survey:
    """A model's tensors by name, and the names that its own code must be given."""

    def __init__(self, model: Module) -> None:
        self.slots: dict[str, _Slot] = {}
        self.own_prefixes: set[str] = set()
        self.extra_states: set[str] = set()
        swaps = torch.__future__.get_swap_module_params_on_conversion()
        self._visit(model, "", swaps or _overrides(model, "load_state_dict"))

    def _visit(self, module: Module, prefix: str, has_own_code: bool) -> None:
        hooks = module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks
        if has_own_code := bool(
            has_own_code or hooks or _overrides(module, "_load_from_state_dict")
        ):
            self.own_prefixes.add(prefix)
        elif _overrides(module, "set_extra_state"):
            self.extra_states.add(prefix + _EXTRA_STATE)
        for attribute, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is not None:
                is_saved = attribute not in module._non_persistent_buffers_set
                slot = _Slot(module, attribute, tensor, is_saved, not has_own_code)
                self.slots[prefix + attribute] = slot
        for name, child in module._modules.items():
            if child is not None:
                self._visit(child, f"{prefix}{name}.", has_own_code)

    def is_for_own_code(self, name: str) -> bool:
        if name in self.extra_states or not self.own_prefixes:
            return name in self.extra_states
        ends = [0, *(at + 1 for at, letter in enumerate(name) if letter == ".")]
        return any(name[:end] in self.own_prefixes for end in ends)

    def tensors(self) -> dict[str, torch.Tensor]:
        return {name: slot.tensor for name, slot in self.slots.items() if slot.is_saved}

    def not_covered(self, missing: Sequence[str], loaded: set[str]) -> list[str]:
        """Those of `missing` that do not share the memory of a tensor that is loaded."""
        if not missing:
            return []
        tensors = self.tensors()
        covered = _sharing.covered(tensors, loaded)
        same = {id(tensors[name]) for name in loaded if name in tensors}
        return [it for it in missing if it not in covered and id(tensors.get(it)) not in same]


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _LISTED_NAMES
    return ", ".join(names[:_LISTED_NAMES]) + (f", and {more} more" if more > 0 else "")


def _common_prefix(longer: Sequence[str], shorter: Sequence[str]) -> str | None:
    """A prefix that makes over half of `shorter` into names of `longer`."""
    wanted, counts = set(shorter), collections.Counter[str]()
    for name in longer:
        starts = (at + 1 for at, letter in enumerate(name) if letter == ".")
        counts.update(name[:start] for start in starts if name[start:] in wanted)
    return next((it for it, count in counts.most_common(1) if 2 * count > len(wanted)), None)


def _refuse(
    model: Module, problems: list[str], missing: Sequence[str], unexpected: Sequence[str]
) -> None:
    """Raises if there is any problem, or any name in either list."""
    more = len(problems) - _LISTED_NAMES
    problems = problems[:_LISTED_NAMES] + [f"so do {more} more"] * (more > 0)
    for what, names in [("the file lacks", missing), ("the model lacks", unexpected)]:
        problems += [f"{what} {_listed(names)}"] if names else []
    if not problems:
        return
    advice = ""
    if prefix := _common_prefix(unexpected, missing):
        advice = f"\nhelp: the file's names have the prefix {prefix!r}, and the model's do not"
    elif prefix := _common_prefix(missing, unexpected):
        advice = f"\nhelp: the model's names have the prefix {prefix!r}; load into that submodule"
    raise RuntimeError(f"cannot load {type(model).__name__}: {'; '.join(problems)}{advice}")


def _row_groups(layout: Layout) -> Iterator[Any]:
    if not layout.shape:
        yield ...
        return
    step = max(1, _COMPARED_BYTES // max(1, layout.row_size))
    yield from (slice(first, first + step) for first in range(0, layout.shape[0], step))


def _are_equal(checkpoint: Checkpoint, one: Layout, other: Layout) -> bool:
    if one == other or one.shape != other.shape:
        return one == other
    for rows in _row_groups(one):
        parts = {"one": one.take(rows, ""), "other": other.take(rows, "")}
        first, second = checkpoint.load(parts, _torch_io.allocator("cpu")).values()
        if first.dtype == second.dtype:
            # Bytes, so that a NaN equals itself.
            first, second = (it.reshape(-1).view(torch.uint8) for it in (first, second))
        if not bool((first == second).all()):
            return False
    return True


def _materialise(survey: _Survey, is_wanted: Mapping[str, bool], device: Device) -> None:
    """Gives tensors of the meta device memory, so that every module which has one sees that."""
    slots_of = collections.defaultdict[int, list[str]](list)
    for name, slot in survey.slots.items():
        if slot.tensor.is_meta and not torch.nn.parameter.is_lazy(slot.tensor):
            slots_of[id(slot.tensor)].append(name)
    for names in slots_of.values():
        if not any(is_wanted.get(name) for name in names):
            continue
        slot = survey.slots[names[0]]
        # A module's own code may leave a tensor as it is.
        make = torch.empty_like if slot.is_plain else torch.zeros_like
        old, new = slot.tensor, make(slot.tensor, device=device or "cpu")
        if isinstance(old, torch.nn.Parameter):
            new = torch.nn.Parameter(new, old.requires_grad)
        new.__class__ = old.__class__
        new.__dict__.update(old.__dict__)
        # A swap reaches an optimiser too. PyTorch refuses it for the weights of a recurrent layer.
        if not weakref.getweakrefs(old):
            torch.utils.swap_tensors(old, new)
            continue
        for name in names:
            slot = survey.slots[name] = survey.slots[name]._replace(tensor=new)
            setattr(slot.module, slot.attribute, new)


def _fill_in_order(
    checkpoint: Checkpoint, targets: dict[str, tuple[Layout, torch.Tensor]], report: Any
) -> None:
    """Where tensors overlap, the last one's values stay."""
    groups = _sharing.overlapping({name: tensor for name, (_, tensor) in targets.items()})
    shared = {span.name for group in groups for span in group}
    fill = functools.partial(_torch_io.fill, checkpoint.read, report=report)
    fill(target for name, target in targets.items() if name not in shared)
    for name, target in targets.items():
        if name in shared:
            fill([target])


def load(
    model: Module,
    checkpoint: Checkpoint,
    layouts: dict[str, Layout],
    strict: bool,
    device: Device,
    progress: Progress | None,
) -> tuple[list[str], list[str]]:
    """See `nvm_gpu.torch.load_model`."""
    survey = _Survey(model)
    given = {name: it for name, it in layouts.items() if survey.is_for_own_code(name)}
    plain = {name for name, slot in survey.slots.items() if slot.is_plain and slot.is_saved}
    missing = [name for name in survey.slots if name in plain and name not in layouts]
    missing = survey.not_covered(missing, set(layouts))
    unexpected = [name for name in layouts if name not in plain and name not in given]
    problems, filled, first_names = [], dict[str, Layout](), dict[object, str]()
    for name, tensor in survey.tensors().items():
        if (layout := layouts.get(name)) is None:
            continue
        first = first_names.setdefault(_sharing.identity(tensor), name)
        if first != name and not _are_equal(checkpoint, layouts[first], layout):
            problems.append(f"{first} and {name} are tied in the model, but differ in the file")
        if name not in plain or (first != name and first in plain):
            continue
        filled[name] = layout.take(0, name) if (layout.shape, tensor.ndim) == ((1,), 0) else layout
        if filled[name].shape != tensor.shape:
            problems.append(
                f"{name} has the shape {layout.shape}, and the model's {tuple(tensor.shape)}"
            )
    _refuse(model, problems, *((missing, unexpected) if strict else ((), ())))

    has_values = {
        name: name in filled or not it.is_plain and it.is_saved for name, it in survey.slots.items()
    }
    _materialise(survey, has_values, device)
    report = _checkpoint.totals(progress, [*filled.values(), *given.values()])
    targets = {name: (layout, survey.slots[name].tensor) for name, layout in filled.items()}
    _fill_in_order(checkpoint, targets, report)
    if survey.own_prefixes or survey.extra_states:
        allocate = _torch_io.allocator(device)
        state = {name: allocate(layout.shape, layout.dtype) for name, layout in given.items()}
        checkpoint.read(zip(given.values(), state.values(), strict=True), report)
        left = model.load_state_dict({name: it.array for name, it in state.items()}, strict=False)
        # A model's own load_state_dict need not return anything.
        lacking, further = left or ((), ())
        survey = _Survey(model)
        missing += survey.not_covered([it for it in lacking if it not in plain], set(layouts))
        unexpected += further
        _refuse(model, [], *((missing, unexpected) if strict else ((), ())))
    known = set(missing)
    empty = [name for name, it in survey.slots.items() if it.tensor.is_meta and name not in known]
    if empty:
        advice = "help: no checkpoint has them, so make them before the model is used"
        warnings.warn(
            f"these are still on the meta device: {_listed(empty)}\n{advice}", stacklevel=3
        )
    return missing + empty, unexpected
