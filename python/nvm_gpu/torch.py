"""Loading and saving with PyTorch, in place of `safetensors.torch`, and a table as a module."""

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, TypeAlias

import torch

from . import _checkpoint, _dtypes, _tensors, _torch_operator  # noqa: F401
from ._checkpoint import Checkpoint, Memory, Part, Progress, Slices
from ._drive import Drive
from ._paths import OneName
from ._table import Table

__all__ = ["Embedding", "load_file", "load_model", "save_file"]

Device: TypeAlias = str | int | torch.device


def _memory(tensor: torch.Tensor) -> Memory:
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"a tensor must be on the CPU or on a CUDA GPU, not on {tensor.device}")
    return Memory(tensor, tensor.data_ptr(), _tensors.place_of(tensor, "a tensor"))


def _empty(shape: tuple[int, ...], dtype: _dtypes.DType, device: Device) -> Memory:
    return _memory(torch.empty(shape, dtype=_dtypes.to_torch(torch, dtype), device=device))


def _reserve(sizes: list[int], device: Device) -> None:
    """Leaves one block in PyTorch's cache for all large tensors, which is quicker than one each."""
    if torch.device(device).type == "cuda":
        # Its allocator rounds to 512 bytes, and keeps tensors of up to 1 MiB elsewhere.
        wanted = sum(size + 512 for size in sizes if size > 1 << 20)
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if unused < wanted:
            with contextlib.suppress(torch.cuda.OutOfMemoryError):
                torch.empty(wanted - unused, dtype=torch.uint8, device=device)


def load_file(
    filename: OneName | Drive,
    device: Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Slices | None = None,
    progress: Progress | None = None,
    backend: str = "mmap",
) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file, a model's folder or its index, by name, on `device`.

    `names` chooses some. `slices` maps a name to the slice of that tensor to load, or is a function
    that takes a name and a shape and returns one, or None for all. `progress` gets the bytes that
    have arrived and those that there are. `backend` is safetensors' own, and has no effect.

        weights = nvm_gpu.torch.load_file("model/", "cuda")
        half = nvm_gpu.torch.load_file("model/", "cuda", slices={"up.weight": np.s_[:, :2048]})
    """
    _checkpoint.check_backend(backend)
    allocate, reserve = partial(_empty, device=device), partial(_reserve, device=device)
    return _checkpoint.load(filename, allocate, names, slices, progress, reserve)


def _describe(name: str, tensor: object) -> tuple[_dtypes.DType, Memory]:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name!r} must be a tensor, not {type(tensor).__name__}")
    if not _is_plain(tensor):
        raise ValueError(f"{name!r} is sparse, distributed or of another special kind")
    dtype = _dtypes.parse(tensor.dtype, repr(name))
    return dtype, _memory(tensor.detach().resolve_conj().resolve_neg().contiguous())


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its own memory has its items."""
    is_own = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return (
        is_own
        and tensor.layout == torch.strided
        and not tensor.is_quantized
        and not tensor.is_nested
    )


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: OneName,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Saves tensors from the CPU and any GPUs as a safetensors file, on stable storage.

    After any failure or crash, a file that had the name is whole.

        nvm_gpu.torch.save_file(model.state_dict(), "model.safetensors")
    """
    _checkpoint.save(tensors, filename, metadata, _describe)


def _identity(tensor: torch.Tensor) -> object:
    """It is the same for tied weights."""
    if tensor.is_meta or not tensor.numel() or not _is_plain(tensor):
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _takes_bytes(tensor: torch.Tensor, part: Part) -> bool:
    is_dense = (
        _is_plain(tensor) and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())
    )
    return is_dense and str(tensor.dtype) == f"torch.{part.dtype.name}"


def _materialise(tensor: torch.Tensor, device: Device) -> None:
    """Gives a tensor of the meta device memory, so that every module which has it sees that."""
    new = torch.empty_like(tensor, device=device)
    if isinstance(tensor, torch.nn.Parameter):
        new = torch.nn.Parameter(new, tensor.requires_grad)
    new.__class__ = tensor.__class__
    new.__dict__.update(tensor.__dict__)
    torch.utils.swap_tensors(tensor, new)


def load_model(
    model: torch.nn.Module,
    filename: OneName | Drive,
    strict: bool = True,
    device: Device = "cpu",
    *,
    slices: Slices | None = None,
    progress: Progress | None = None,
    backend: str = "mmap",
) -> tuple[list[str], list[str]]:
    """Fills a module's parameters and buffers where they are, with no second copy of the model.

    It returns the names that the file lacks, and those that the module lacks. With `strict` either
    is an error, and so is always a tensor of another shape; nothing is then changed. A tensor of
    another dtype is converted. Those on the meta device get memory on `device`. The other options
    are those of `load_file`.

        nvm_gpu.torch.load_model(model, "model/")
    """
    _checkpoint.check_backend(backend)
    own = {name: it for name, it in model.state_dict(keep_vars=True).items() if torch.is_tensor(it)}
    with Checkpoint(filename) as checkpoint, torch.no_grad():
        parts = checkpoint.parts(slices)
        loaded = {_identity(own[name]): name for name in own if name in parts}
        missing = [name for name in own if _identity(own[name]) not in loaded]
        unexpected = [name for name in parts if name not in own]
        problems = [
            f"{name} has the shape {parts[name].shape}, and the model's {tuple(own[name].shape)}"
            for name in own
            if name in parts and parts[name].shape != own[name].shape
        ]
        for what, names in [("the file lacks", missing), ("the model lacks", unexpected)]:
            problems += [f"{what} {', '.join(names)}"] if strict and names else []
        if problems:
            raise RuntimeError(f"cannot load {type(model).__name__}: {'; '.join(problems)}")
        pairs = [(parts[name], own[name]) for name in loaded.values()]
        for _, tensor in pairs:
            if tensor.is_meta:
                _materialise(tensor, device)
        report = _checkpoint.totals(progress, [part for part, _ in pairs])
        checkpoint.read(
            [(part, _memory(it)) for part, it in pairs if _takes_bytes(it, part)], report
        )
        for part, tensor in pairs:
            if _takes_bytes(tensor, part):
                # Autograd must know that a value which it has saved is gone.
                torch.autograd.graph.increment_version(tensor)
            else:
                staged = _empty(part.shape, part.dtype, tensor.device)
                checkpoint.read([(part, staged)], report)
                tensor.copy_(staged.array)
                del staged
    return missing, unexpected


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """A frozen `torch.nn.Embedding` whose weight stays on a drive. It has no parameters.

    `table` is a `Table`, or what `Table.open` takes, with its `options`. `padding_index` gives
    zeros. With `check=False`, and inside a CUDA graph, a lookup does not wait, and a failure is
    raised by `table.check()`.

        model.embed = nvm_gpu.torch.Embedding("model/", name="embed.weight", cache="1GiB")
    """

    def __init__(
        self,
        table: Table | OneName | Drive,
        *,
        padding_index: int | None = None,
        check: bool = True,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(table, Table) and options:
            raise ValueError(f"{', '.join(options)}: these are the open Table's own")
        self.table = table if isinstance(table, Table) else Table.open(table, **options)
        if len(self.table.shape) != 2:
            raise ValueError(f"an embedding has two dimensions, not the shape {self.table.shape}")
        self.num_embeddings, self.embedding_dim = self.table.shape
        self.padding_index, self.check = padding_index, check

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows that `input` names, on its device."""
        check = self.check
        # The compiled operator asks this for itself.
        if input.is_cuda and not torch.compiler.is_compiling():
            check = check and not torch.cuda.is_current_stream_capturing()
        return self.table.gather(input, check=check, padding_index=self.padding_index)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, dtype={self.table.dtype}"
