"""The operators `nvm_gpu::gather` and `nvm_gpu::acquire`, which importing this module registers."""

import weakref
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from ._registry import find
from ._torch import INDEX_BYTES


def _gather(
    indices: torch.Tensor,
    number: int,
    row_shape: list[int],
    dtype: torch.dtype,
    check: bool,
    padding: int | None,
) -> torch.Tensor:
    table = find(number)
    if not indices.is_cuda:
        return table.gather(indices, padding_index=padding)
    # The compiler may capture this in a graph, and wants its tensors back when this returns. Its
    # allocator reuses them only in stream order.
    check = check and not torch.cuda.is_current_stream_capturing()
    dense = indices.contiguous() if indices.dtype in INDEX_BYTES else indices.long().contiguous()
    return table._dense(dense, None, check, padding, False)


def _describe(
    indices: torch.Tensor, number: int, row_shape: list[int], dtype: torch.dtype, *_: object
) -> torch.Tensor:
    return indices.new_empty((*indices.shape, *row_shape), dtype=dtype)


torch.library.custom_op("nvm_gpu::gather", _gather, mutates_args=()).register_fake(_describe)


def _check_integers(indices: torch.Tensor) -> None:
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must be integers, not {indices.dtype}")


def gather_traced(
    table: Any, indices: torch.Tensor, out: Any, check: bool, padding: int | None
) -> torch.Tensor:
    """The gather as torch.compile sees it."""
    _check_integers(indices)
    indices = indices if out is None else indices.to(out.device)
    layout = list(table._row_shape), getattr(torch, table.dtype)
    # A module's integers are otherwise constants, so that every table would be compiled anew.
    with torch._dynamo.patch_dynamo_config(allow_unspec_int_on_nn_module=True):
        rows = torch.ops.nvm_gpu.gather(indices, table._number, *layout, check, padding)
    return rows if out is None else out.copy_(rows)


def _acquire(ids: torch.Tensor, number: int, check: bool, padding: int | None) -> torch.Tensor:
    check = check and not (ids.is_cuda and torch.cuda.is_current_stream_capturing())
    return find(number).acquire(ids, check=check, padding_index=padding)


def _describe_slots(ids: torch.Tensor, *_: object) -> torch.Tensor:
    return ids.new_empty(ids.shape, dtype=torch.int64)


torch.library.custom_op("nvm_gpu::acquire", _acquire, mutates_args=()).register_fake(
    _describe_slots
)

# The numbers of the tables whose slots are in each graph that is being traced.
_traced = weakref.WeakKeyDictionary[object, set[int]]()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _joins_graph(number: int) -> bool:
    """Whether this is the graph's first use of a table's slots. It runs only during a trace."""
    known = _traced.setdefault(torch._guards.TracingContext.get(), set())
    is_first = number not in known
    known.add(number)
    return is_first


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _make_slots(number: int, device: int | None) -> None:
    """It runs only during a trace, which then finds the slots' tensors."""
    find(number)._show_slots(torch, device)


def note_slots_traced(table: Any) -> bool:
    """Records that the graph uses the table's slots, and returns whether that is new."""
    # Another table has other slots, and so is compiled anew.
    return bool(_joins_graph(guard_scalar(table._number)))


def acquire_traced(table: Any, ids: torch.Tensor, check: bool, padding: int | None) -> torch.Tensor:
    """The acquire as torch.compile sees it.

    Reads of its slots come after it, since they need its numbers. But the compiler may put off a
    read of earlier slots, even past an operator that declares that it writes them. So a graph that
    has used those ends here.
    """
    _check_integers(ids)
    if not note_slots_traced(table):
        torch._dynamo.graph_break(
            "a table's acquire must come before any use of its slots in a graph"
        )
    number, device = guard_scalar(table._number), ids.device.index if ids.is_cuda else None
    _make_slots(number, device)
    table._latest = table._views["torch", device]
    return torch.ops.nvm_gpu.acquire(ids, number, check, padding)
