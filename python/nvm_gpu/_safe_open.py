"""A checkpoint that stays open, whose tensors are loaded one at a time."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from . import _checkpoint, _dtypes
from ._checkpoint import Allocate, Checkpoint
from ._drive import Drive
from ._errors import InvalidError
from ._layout import Layout
from ._paths import OneName

_FRAMEWORKS = {"pt": "torch", "torch": "torch", "pytorch": "torch", "np": "numpy", "numpy": "numpy"}


def _is_basic(key: object) -> bool:
    return key is ... or isinstance(key, (slice, int, np.integer)) and not isinstance(key, bool)


class TensorSlice:
    """A tensor that has not been loaded. Indexing it reads just the items that are wanted."""

    def __init__(self, file: safe_open, name: str, layout: Layout) -> None:
        self._file, self._name, self._layout = file, name, layout

    def get_shape(self) -> list[int]:
        """As the file's header has it."""
        shape = list(self._layout.shape)
        if self._layout.dtype == _dtypes.FLOAT4:
            shape[-1] *= 2
        return shape

    def get_dtype(self) -> str:
        """As safetensors names it, such as "BF16"."""
        return self._layout.dtype.safetensors_name or self._layout.dtype.name

    def __getitem__(self, index: Any) -> Any:
        if all(map(_is_basic, index if isinstance(index, tuple) else [index])):
            return self._file._load(self._layout.take(index, self._name))
        return self._file._load(self._layout)[index]


class safe_open:
    """Opens what `load_file` takes, in place of `safetensors.safe_open`.

    `framework` is "pt" or "numpy". Tensors arrive on `device`. Threads may share it, and a forked
    child can load from it on the CPU.

        with nvm_gpu.safe_open("model.safetensors", "pt", "cuda") as file:
            half = file.get_slice("up.weight")[:, :2048]
    """

    def __init__(
        self,
        filename: OneName | Drive,
        framework: str,
        device: Any = "cpu",
        *,
        variant: str | None = None,
        backend: str = "mmap",
    ) -> None:
        _checkpoint.check_backend(backend)
        if framework not in _FRAMEWORKS:
            raise InvalidError(f"framework must be 'pt' or 'numpy', not {framework!r}")
        self._uses_torch, self._device = _FRAMEWORKS[framework] == "torch", device
        if not self._uses_torch and device not in ("cpu", None):
            raise InvalidError(f"NumPy's arrays cannot be on the device {device}")
        module = "_torch_io" if self._uses_torch else "numpy"
        self._module = importlib.import_module(f"{__package__}.{module}")
        self._allocator()
        self._checkpoint: Checkpoint | None = Checkpoint(filename, variant)

    def _allocator(self) -> Allocate:
        allocate: Allocate = (
            self._module.allocator(self._device) if self._uses_torch else self._module._empty
        )
        return allocate

    def _open(self) -> Checkpoint:
        if self._checkpoint is None:
            raise InvalidError("the file is closed")
        return self._checkpoint

    def _load(self, layout: Layout) -> Any:
        memory = self._allocator()(layout.shape, layout.dtype)
        self._open().read([(layout, memory)], None)
        return memory.array

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their bytes."""
        return self._open().native.names()

    def metadata(self) -> dict[str, str] | None:
        """The header's metadata, if it has any."""
        return self._open().native.metadata()

    def get_tensor(self, name: str) -> Any:
        """Loads one tensor."""
        return self._load(self._open().layout(name))

    def get_tensors(self) -> dict[str, Any]:
        """Loads all tensors, which is quicker than one at a time."""
        return self._open().load(self._open().layouts(None, None), self._allocator())

    def get_slice(self, name: str) -> TensorSlice:
        """The tensor `name`, to be loaded as it is indexed."""
        return TensorSlice(self, name, self._open().layout(name))

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *exception: object) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint is not None:
            checkpoint.native.close()
