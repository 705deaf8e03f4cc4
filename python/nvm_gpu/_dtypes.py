"""The types of items, by the names that NumPy, CuPy and PyTorch share."""

import contextlib
import functools
import importlib
from typing import Any, NamedTuple

import numpy as np


class DType(NamedTuple):
    name: str
    size: int
    dlpack_code: int
    safetensors_name: str | None = None

    @property
    def is_named(self) -> bool:
        return self.dlpack_code >= 0

    def fits(self, array: "DType") -> bool:
        """Whether an array of that type can hold it. NumPy and CuPy hold packed items as bytes."""
        return array == self or (self == FLOAT4 and array.name == "uint8")


# Two items in a byte, as PyTorch has them.
FLOAT4 = DType("float4_e2m1fn_x2", 1, 17, "F4")
ALL = [
    FLOAT4,
    DType("bool", 1, 6, "BOOL"),
    *(DType(f"int{bits}", bits // 8, 0, f"I{bits}") for bits in (8, 16, 32, 64)),
    *(DType(f"uint{bits}", bits // 8, 1, f"U{bits}") for bits in (8, 16, 32, 64)),
    *(DType(f"float{bits}", bits // 8, 2, f"F{bits}") for bits in (16, 32, 64)),
    DType("bfloat16", 2, 4, "BF16"),
    DType("complex64", 8, 5, "C64"),
    DType("complex128", 16, 5),
    DType("float8_e4m3fn", 1, 10, "F8_E4M3"),
    DType("float8_e4m3fnuz", 1, 11, "F8_E4M3FNUZ"),
    DType("float8_e5m2", 1, 12, "F8_E5M2"),
    DType("float8_e5m2fnuz", 1, 13, "F8_E5M2FNUZ"),
    DType("float8_e8m0fnu", 1, 14, "F8_E8M0"),
]
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_DLPACK = {(dtype.dlpack_code, 8 * dtype.size, 1): dtype for dtype in ALL} | {(17, 4, 2): FLOAT4}


def from_header(name: str) -> DType:
    """The type that the library calls `name`. A file may have only a size: "2-byte items"."""
    return BY_NAME.get(name) or DType(name, int(name[0]), -1)


def parse(dtype: Any, what: str) -> DType:
    """From a name, or a type of one of those libraries. An error says that `what` has it."""
    if known := BY_NAME.get(str(dtype).removeprefix("torch.")):
        return known
    try:
        described = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise TypeError(f"{what} has the unknown dtype {dtype!r}") from None
    if not described.isnative:
        raise ValueError(
            f"{what} is big-endian ({described.str})\n"
            "help: convert it with array.astype(array.dtype.newbyteorder('<'))"
        )
    if described.name not in BY_NAME:
        raise ValueError(f"{what} has the dtype {described}; only plain numbers are supported")
    return BY_NAME[described.name]


@functools.lru_cache(maxsize=256)
def of_numpy(dtype: np.dtype[Any], what: str) -> DType:
    """As `parse`. NumPy takes longer to name a dtype than a small gather takes."""
    return parse(dtype, what)


@functools.cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    """NumPy lacks bfloat16 and the 8-bit floats until ml_dtypes has been imported."""
    if dtype.name not in np.sctypeDict:
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")
    try:
        return np.dtype("uint8" if dtype == FLOAT4 else dtype.name)
    except TypeError:
        raise TypeError(
            f"NumPy has no {dtype.name}\nhelp: install ml_dtypes, or use PyTorch's tensors"
        ) from None


def to_torch(torch: Any, dtype: DType) -> Any:
    if not hasattr(torch, dtype.name):
        raise TypeError(f"PyTorch {torch.__version__} has no {dtype.name}")
    return getattr(torch, dtype.name)
