"""The operator `nvm_gpu::gather`, which importing this module registers."""

from typing import Any

import torch

from ._registry import TABLES
from ._torch import INDEX_BYTES


def _gather(
    indices: torch.Tensor,
    number: int,
    row_shape: list[int],
    dtype: torch.dtype,
    check: bool,
    padding: int | None,
) -> torch.Tensor:
    if number not in TABLES:
        raise ValueError(
            "the table of this compiled function has been deleted, or was another process's\n"
            "help: open the table here, and compile or export the function again"
        )
    table = TABLES[number]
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


def gather_traced(
    table: Any, indices: torch.Tensor, out: Any, check: bool, padding: int | None
) -> torch.Tensor:
    """The gather as torch.compile sees it."""
    if indices.is_floating_point() or indices.is_complex() or indices.dtype == torch.bool:
        raise TypeError(f"indices must be integers, not {indices.dtype}")
    indices = indices if out is None else indices.to(out.device)
    layout = list(table._row_shape), getattr(torch, table.dtype)
    # A module's integers are otherwise constants, so that every table would be compiled anew.
    with torch._dynamo.patch_dynamo_config(allow_unspec_int_on_nn_module=True):
        rows = torch.ops.nvm_gpu.gather(indices, table._number, *layout, check, padding)
    return rows if out is None else out.copy_(rows)
