"""Loading and saving with PyTorch, in place of `safetensors.torch`, and a table as a module."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from . import _checkpoint, _modules, _saving, _sharing, _torch_io, _torch_operator  # noqa: F401
from ._checkpoint import Checkpoint, Progress, Slices
from ._drive import Drive
from ._paths import OneName
from ._table import Table
from ._torch_io import Device

__all__ = ["Embedding", "load", "load_file", "load_model", "save", "save_file", "save_model"]


def load_file(
    filename: OneName | Drive,
    device: Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    slices: Slices | None = None,
    progress: Progress | None = None,
    variant: str | None = None,
    backend: str = "mmap",
) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file, a model's folder or its index, by name, on `device`.

    It also takes what `torch.save` wrote, whose code it never runs, and GGUF models.

    `names` chooses some. `slices` maps a name to the slice of that tensor to load, or is a function
    that takes a name and a shape and returns one, or None for all. `progress` gets the bytes that
    have arrived and those that there are. `variant` chooses among a folder's files, as "fp16" in
    model.fp16.safetensors. `backend` is safetensors' own, and has no effect.

        weights = nvm_gpu.torch.load_file("model/", "cuda")
        half = nvm_gpu.torch.load_file("model/", "cuda", slices={"up.weight": np.s_[:, :2048]})
    """
    _checkpoint.check_backend(backend)
    with Checkpoint(filename, variant) as checkpoint:
        layouts, allocate = checkpoint.layouts(names, slices), _torch_io.allocator(device)
        _torch_io.reserve(layouts.values(), device)
        return checkpoint.load(layouts, allocate, progress)


def load(data: bytes) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors file's bytes, by name, on the CPU.

    weights = nvm_gpu.torch.load(response.content)
    """
    return _checkpoint.from_bytes(data, _torch_io.allocator("cpu"), _torch_io.as_bytes)


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: OneName,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Saves tensors from the CPU and any GPUs as a safetensors file, on stable storage.

    After any failure or crash, a file that had the name is whole.

        nvm_gpu.torch.save_file(model.state_dict(), "model.safetensors")
    """
    header, ordered = _saving.plan(tensors, metadata, _torch_io.dtype_to_save)
    with _saving.new_file(filename) as file:
        file.write(header)
        writer = _torch_io.TensorWriter(file)
        for tensor in ordered:
            writer.write(tensor)


def save(tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str] | None = None) -> bytes:
    """The bytes of a safetensors file of these tensors.

    data = nvm_gpu.torch.save({"weight": weight})
    """
    header, ordered = _saving.plan(tensors, metadata, _torch_io.dtype_to_save)
    parts = (part for it in ordered for part in _torch_io.dense_parts(it) if part.numel())
    return b"".join([header, *(_torch_io.as_bytes(part.cpu()) for part in parts)])


def save_model(
    model: torch.nn.Module,
    filename: OneName,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Saves a module's `state_dict` as `save_file` does, but tied weights and views only once.

    The metadata says which tensor stands for each that is left out, and `load_model` fills both.
    `force_contiguous` is safetensors' own, and has no effect.

        nvm_gpu.torch.save_model(model, "model.safetensors")
    """
    state = model.state_dict()
    left_out = _sharing.covered({name: it for name, it in state.items() if torch.is_tensor(it)})
    kept = {name: tensor for name, tensor in state.items() if name not in left_out}
    save_file(kept, filename, {**left_out, **(metadata or {})} if left_out else metadata)


def load_model(
    model: torch.nn.Module,
    filename: OneName | Drive,
    strict: bool = True,
    device: Device = "cpu",
    *,
    slices: Slices | None = None,
    progress: Progress | None = None,
    variant: str | None = None,
    backend: str = "mmap",
) -> tuple[list[str], list[str]]:
    """Does what `model.load_state_dict` would, with no second copy of the model.

    It returns the names that were not loaded, and those that the module lacks. With `strict` a name
    that either side lacks is an error. So always are a tensor of another shape, and tied weights
    that differ in the file. Tensors on the meta device get memory on `device`, and any that are
    left there are named. The tensors for a module's own loading code, such as a hook, pass through
    `device`. The other options are those of `load_file`.

        nvm_gpu.torch.load_model(model, "model/")
    """
    _checkpoint.check_backend(backend)
    with Checkpoint(filename, variant) as checkpoint:
        layouts = checkpoint.layouts(None, slices)
        return _modules.load(model, checkpoint, layouts, strict, device, progress)


class Embedding(torch.nn.Module):  # type: ignore[misc]
    """A frozen `torch.nn.Embedding` whose weight stays on a drive. It has no parameters.

    `table` is a `Table`, or what `Table.open` takes, with its `options`. `padding_index` gives
    zeros. With `check=False`, and inside a CUDA graph, a lookup does not wait, and a failure is
    raised by `table.check()`.

        model.embed = nvm_gpu.torch.Embedding("model/", name="embed.weight", cache="1GiB")
    """

    _dtype: torch.dtype | None = None
    """What rows are converted to, once `to` or the like has given the module another dtype."""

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

    def _apply(self, fn: Any, *arguments: Any, **options: Any) -> Any:
        """`to`, `half` and their kin come here, with a function that converts a tensor."""
        own = getattr(torch, self.table.dtype)
        converted = fn(torch.empty(0, dtype=self._dtype or own)).dtype
        self._dtype = None if converted == own else converted
        return super()._apply(fn, *arguments, **options)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The rows that `input` names, on its device."""
        check = self.check
        # The compiled operator asks this for itself.
        if input.is_cuda and not torch.compiler.is_compiling():
            check = check and not torch.cuda.is_current_stream_capturing()
        rows = self.table.gather(input, check=check, padding_index=self.padding_index)
        return rows if self._dtype is None else rows.to(self._dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, dtype={self.table.dtype}"
