"""Gathers with PyTorch's tensors: the short way for the usual ones."""

from typing import Any

import torch

INDEX_BYTES = {torch.int64: 8, torch.int32: 4}


def gather_dense(
    table: Any, indices: torch.Tensor, out: Any, check: bool, padding: int | None, *, keep: bool
) -> torch.Tensor | None:
    """Gathers if both are contiguous and on one GPU. DLPack takes longer than a few rows do."""
    index_bytes, dtype = INDEX_BYTES.get(indices.dtype), getattr(torch, table.dtype, None)
    if not (index_bytes and dtype and indices.is_cuda and indices.is_contiguous()):
        return None
    device, shape = indices.device, indices.shape + table.shape[1:]
    if out is None:
        out = torch.empty(shape, dtype=dtype, device=device)
    elif not (
        type(out) is torch.Tensor
        and (out.dtype, out.shape, out.device) == (dtype, shape, device)
        and out.is_contiguous()
        and not (out.requires_grad or out.is_conj())
    ):
        return None
    # torch.cuda.current_stream makes an object, and takes ten times as long.
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    table._native.gather_dense(
        (indices.data_ptr(), indices.numel(), index_bytes, padding),
        (device.index, stream, out.data_ptr()),
        check,
        (indices, out) if keep else None,
    )
    return out
