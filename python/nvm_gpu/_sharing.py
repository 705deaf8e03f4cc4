"""Tensors that share memory, as tied weights do."""

from collections.abc import Mapping
from typing import NamedTuple

import torch

from ._torch_io import is_plain


class _Span(NamedTuple):
    """The addresses from a tensor's first item to the end of its last."""

    start: int
    end: int
    name: str
    is_full: bool
    """Whether the tensor has every byte in between."""


def identity(tensor: torch.Tensor) -> object:
    """It is the same for tied weights."""
    if not has_memory(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tuple(tensor.shape), tensor.stride()


def has_memory(tensor: torch.Tensor) -> bool:
    is_lazy = torch.nn.parameter.is_lazy(tensor)
    return not is_lazy and not tensor.is_meta and is_plain(tensor) and tensor.numel() > 0


def overlapping(tensors: Mapping[str, torch.Tensor]) -> list[list[_Span]]:
    """The groups of two or more tensors whose addresses overlap, with the widest first."""
    by_device: dict[torch.device, list[_Span]] = {}
    for name, tensor in tensors.items():
        if not has_memory(tensor):
            continue
        start, length = tensor.data_ptr(), tensor.nbytes
        if not tensor.is_contiguous():
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            length = (1 + sum((extent - 1) * stride for extent, stride in steps)) * tensor.itemsize
        span = _Span(start, start + length, name, length == tensor.nbytes)
        by_device.setdefault(tensor.device, []).append(span)
    groups: list[list[_Span]] = []
    for spans in by_device.values():
        end = 0
        for span in sorted(spans):
            if span.start >= end:
                groups.append([])
            groups[-1].append(span)
            end = max(end, span.end)
    return [
        sorted(group, key=lambda span: (span.start - span.end, span.name))
        for group in groups
        if len(group) > 1
    ]


def covered(tensors: Mapping[str, torch.Tensor], given: set[str] | None = None) -> dict[str, str]:
    """For each tensor whose items are all in another, the name of that other.

    With `given`, the other is one of those. Otherwise it is one that is not covered itself.
    """
    found: dict[str, str] = {}
    for group in overlapping(tensors):
        kept = [span for span in group if given and span.name in given]
        for span in group:
            for other in kept:
                is_inside = other.is_full and other.start <= span.start and span.end <= other.end
                if is_inside or identity(tensors[other.name]) == identity(tensors[span.name]):
                    found[span.name] = other.name
                    break
            if given is None and span.name not in found:
                kept.append(span)
    return found
