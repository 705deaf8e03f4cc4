"""Modules of a transformers model whose weights stay on a drive."""

import threading
from collections.abc import Mapping
from typing import Any

import torch
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from . import _registry
from ._stack import Stack
from ._table import Table
from .torch import Embedding

# A step copies at most about this much of the experts' weights, and a round fetches as much.
_STEP_BYTES = 256 << 20
# A round takes at most this share of the slots, and so does the one that is being fetched.
_ROUNDS_PER_CACHE = 16
# PyTorch's grouped matrix product on a GPU takes fewer matrices than this.
_MOST_GROUPS = 1024


def _is_on_gpu(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda)


def _is_capturing(tensor: torch.Tensor) -> bool:
    return bool(tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _check(values: torch.Tensor, number: int) -> torch.Tensor:
    """`values`, once the table's reads have ended well.

    The operator's tag has torch.compile run this between two CUDA graphs, at every replay.
    """
    if not _is_capturing(values):
        _registry.find(number).check()
    return values.clone()


def _compute(
    hidden: torch.Tensor, index: torch.Tensor, weights: torch.Tensor, number: int
) -> torch.Tensor:
    """One operator, so that no compiler puts another acquire before the use of this one's slots."""
    return _registry.find(number).compute(hidden, index, weights).contiguous()


def _no_gradient(context: object, gradient: torch.Tensor) -> None:
    raise RuntimeError(
        "experts that stay on a drive have no gradients, and pass none on\n"
        "help: to train the model, load it without cache="
    )


_checked = torch.library.custom_op(
    "nvm_gpu::checked", _check, mutates_args=(), tags=[torch.Tag.cudagraph_unsafe]
)
_checked.register_fake(lambda values, _: torch.empty_like(values))
_checked.register_autograd(lambda _, gradient: (gradient, None))
_experts = torch.library.custom_op("nvm_gpu::experts", _compute, mutates_args=())
_experts.register_fake(lambda hidden, *_: hidden.new_empty(hidden.shape))
_experts.register_autograd(_no_gradient)


class _Weights:
    """transformers' own module of experts, with other tensors in the place of its parameters."""

    def __init__(self, module: torch.nn.Module, tensors: Mapping[str, torch.Tensor]) -> None:
        vars(self).update(tensors, _module=module, num_experts=len(tensors["down_proj"]))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


class ExpertCache:
    """The experts of all layers."""

    def __init__(self, stack: Stack, transposed: set[str]) -> None:
        self.stack, self.transposed = stack, transposed
        self.row_bytes = sum(tensor.size for tensor in stack._row.values())
        # Slots are valid only until the next acquire, which may be another thread's.
        self.lock = threading.Lock()

    def slots_on(self, device: torch.device) -> dict[str, torch.Tensor]:
        views = self.stack._show_slots(torch, device.index if device.type == "cuda" else None)
        return {name: it.mT if name in self.transposed else it for name, it in views.items()}


class CachedExperts(torch.nn.Module):  # type: ignore[misc]
    """Takes the place of one layer's experts, which are the cache's rows from `first_row` on.

    transformers' own functions compute them, with slots' numbers for the experts'.
    """

    def __init__(self, own: torch.nn.Module, cache: ExpertCache, first_row: int) -> None:
        super().__init__()
        # It is no submodule, so that nothing loads or moves its parameters.
        self.__dict__["_own"] = own
        self._cache, self._first_row, self._number = cache, first_row, _registry.register(self)
        self.is_last = False
        """Whether it raises the failures of all layers' reads."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_own"), name)

    def extra_repr(self) -> str:
        return f"{len(self._own.down_proj)} experts on a drive"

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        out = _experts(hidden_states, top_k_index, top_k_weights, self._number)
        return _checked(out, self._cache.stack._number) if self.is_last else out

    def compute(
        self, hidden: torch.Tensor, index: torch.Tensor, weights: torch.Tensor
    ) -> torch.Tensor:
        """Each token's experts, weighted. A pair is one token with one of its experts."""
        if not index.numel():
            return torch.zeros_like(hidden)
        cache, rows = self._cache, index + self._first_row
        slots = cache.slots_on(hidden.device)
        count, most = len(slots["down_proj"]), max(1, _STEP_BYTES // cache.row_bytes)
        with cache.lock:
            if _is_on_gpu(hidden) and rows.numel() <= min(count, most):
                return self._few(slots, hidden, rows, weights)
            if _is_capturing(hidden):
                pairs = self._in_steps(slots, hidden, rows, min(count, most))
            else:
                share = count if count == len(cache.stack) else max(1, count // _ROUNDS_PER_CACHE)
                pairs = self._in_rounds(slots, hidden, rows, min(share, most))
        return (pairs.view(*index.shape, -1) * weights.unsqueeze(-1)).sum(1).to(hidden.dtype)

    def _view(
        self, slots: dict[str, torch.Tensor], held: torch.Tensor, dtype: torch.dtype, groups: bool
    ) -> tuple[_Weights, torch.Tensor]:
        """Weights that have the `held` slots, and where. They are copies only if they must be."""
        down = slots["down_proj"]
        has_too_many = groups and _is_on_gpu(down) and len(down) >= _MOST_GROUPS
        if not has_too_many and all(it.dtype == dtype for it in slots.values()):
            return _Weights(self._own, slots), held
        copies = {name: it[held.reshape(-1)].to(dtype) for name, it in slots.items()}
        return _Weights(self._own, copies), torch.arange(held.numel(), device=held.device).view_as(
            held
        )

    def _few(
        self,
        slots: dict[str, torch.Tensor],
        hidden: torch.Tensor,
        rows: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        """Pairs that all fit the cache, with no wait on the host."""
        held = self._cache.stack.acquire(rows, check=False)
        view, numbers = self._view(slots, held, hidden.dtype, groups=False)
        may_group = "auto" in ALL_EXPERTS_FUNCTIONS and view.num_experts < _MOST_GROUPS
        function = ALL_EXPERTS_FUNCTIONS["auto" if may_group else "batched_mm"]
        return function(view, hidden, numbers, weights)

    def _in_steps(
        self, slots: dict[str, torch.Tensor], hidden: torch.Tensor, rows: torch.Tensor, size: int
    ) -> torch.Tensor:
        """Each pair's output, `size` pairs at a time, with no wait on the host."""
        inputs = hidden.repeat_interleave(rows.shape[-1], 0).split(size)
        steps = zip(inputs, rows.reshape(-1, 1).split(size), strict=True)
        return torch.cat([self._few(slots, own, it, own.new_ones(it.shape)) for own, it in steps])

    def _in_rounds(
        self, slots: dict[str, torch.Tensor], hidden: torch.Tensor, rows: torch.Tensor, size: int
    ) -> torch.Tensor:
        """Each pair's output, `size` experts at a time. The host learns which are wanted."""
        stack, (ordered, order) = self._cache.stack, rows.reshape(-1).sort(stable=True)
        wanted, expert_of, counts = ordered.unique_consecutive(
            return_inverse=True, return_counts=True
        )
        bounds, rounds = [0, *counts.cumsum(0).tolist()], wanted.split(size)
        out = hidden.new_empty(len(order), hidden.shape[-1])
        for number, own in enumerate(rounds):
            held, first = stack.acquire(own, check=False), number * size
            if _is_on_gpu(hidden) and number + 1 < len(rounds):
                stack._prefetch(rounds[number + 1], None, keeps=False)
            view, numbers = self._view(slots, held, hidden.dtype, groups=True)
            part = slice(bounds[first], bounds[first + len(own)])
            inputs, numbers = (
                hidden[order[part] // rows.shape[-1]],
                numbers[expert_of[part] - first, None],
            )
            ones = hidden.new_ones(numbers.shape)
            out[order[part]] = ALL_EXPERTS_FUNCTIONS["grouped_mm"](view, inputs, numbers, ones)
        return out


class DriveEmbedding(Embedding):
    """Takes the place of an embedding that is too large to load."""

    def __init__(self, own: torch.nn.Embedding, table: Table) -> None:
        super().__init__(table, check=False)
        self.to(own.weight.dtype)
        # Models ask for its dtype and device. It is on the meta device, and is no parameter.
        self.weight, self.padding_idx = own.weight.detach(), own.padding_idx

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return _checked(super().forward(input), self.table._number)
