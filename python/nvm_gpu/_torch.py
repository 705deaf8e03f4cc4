"""Gathers with PyTorch's tensors: the short way for the usual ones."""

from typing import Any

import torch
from torch.autograd.graph import increment_version

from . import _native

INDEX_BYTES = {torch.int64: 8, torch.int32: 4}


class DenseGather:
    """Gathers where both tensors are contiguous and on one GPU.

    DLPack would take longer than a few rows do.
    """

    def __init__(self, native: _native.Table, dtype: str, row_shape: tuple[int, ...]) -> None:
        self._gather, self._row_shape = native.gather_dense, row_shape
        self._ensure_open, self._dtype = native.ensure_open, getattr(torch, dtype, None)

    def __call__(
        self, indices: torch.Tensor, out: Any, check: bool, padding: int | None, keeps: bool
    ) -> torch.Tensor | None:
        """The rows, or None for other tensors. With `keeps` it holds both until it has ended."""
        index_bytes, dtype = INDEX_BYTES.get(indices.dtype), self._dtype
        if not (index_bytes and dtype and indices.is_cuda and indices.is_contiguous()):
            return None
        device, shape = indices.get_device(), (*indices.shape, *self._row_shape)
        if out is None:
            # A forked child must not get as far as CUDA.
            self._ensure_open()
            out = indices.new_empty(shape, dtype=dtype)
        elif (
            type(out) is torch.Tensor
            and out.dtype is dtype
            and out.shape == shape
            and out.is_cuda
            and out.get_device() == device
            and out.is_contiguous()
            and not (out.requires_grad or out.is_conj())
        ):
            # Autograd must know that a value which it has saved is gone.
            increment_version(out)
        else:
            return None
        self._gather(
            (indices.data_ptr(), indices.numel(), index_bytes, padding),
            # torch.cuda.current_stream makes an object, which is slow too.
            (device, torch._C._cuda_getCurrentRawStream(device), out.data_ptr()),
            check,
            (indices, out) if keeps else None,
        )
        return out
