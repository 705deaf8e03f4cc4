"""Files whose arrays are plain bytes, at offsets that only their format's own library can tell.

Each library is optional, and is imported when such a file is met.
"""

import hashlib
import importlib
import io
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _dtypes, _native
from ._errors import Error, InvalidError, UnsupportedError
from ._layout import Header, Layout

Arrays = dict[str, list[Layout] | str]
"""For each name, the parts whose rows make up that array, or why it cannot be read."""

_FORMATS = {
    "torch": "a PyTorch archive",
    "gguf": "a GGUF model",
    "pyarrow": "an Arrow file",
    "h5py": "an HDF5 file",
}
# The most bytes before the first array that are watched for a change.
_LONGEST_HEADER = 32 << 20


def _known(dtype: Any) -> _dtypes.DType | str:
    try:
        return _dtypes.parse(dtype, "it")
    except (TypeError, ValueError) as error:
        return str(error)


def _tensors_in(value: Any, name: str, seen: set[int]) -> Iterator[tuple[str, Any]]:
    """Each tensor in nested containers, with the keys that lead to it joined by dots."""
    if not isinstance(value, (Mapping, list, tuple)):
        if hasattr(value, "untyped_storage"):
            yield name, value
    elif id(value) not in seen:
        seen.add(id(value))
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors_in(item, f"{name}.{key}" if name else str(key), seen)


def torch_archive(
    file: str | io.IOBase, members: Mapping[str, tuple[int, int] | None], start: int = 0
) -> Arrays:
    """The tensors of what `torch.save` wrote from byte `start` on. None of its code is run."""
    import torch

    if None in members.values():
        raise ValueError("it is compressed\nhelp: load it once with torch.load, and save it again")
    if any(name.endswith("/constants.pkl") for name in members):
        raise ValueError("it is a TorchScript program\nhelp: save its state_dict() instead")
    places = {it[0]: it[1] for it in members.values() if it}
    arrays: Arrays = {}
    loaded = torch.load(file, map_location="meta", weights_only=True)
    for name, tensor in _tensors_in(loaded, "", set()):
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if not is_plain or tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
            arrays[name] = "it is sparse, conjugated or of another special kind"
            continue
        storage, dtype = tensor.untyped_storage(), _known(tensor.dtype)
        first = getattr(storage, "_checkpoint_offset", None)
        if isinstance(dtype, str):
            arrays[name] = dtype
        # PyTorch computes offsets, which are wrong if another tool has packed the archive again.
        elif first is None or places.get(start + first) != start + first + storage.nbytes():
            arrays[name] = "its bytes are not where torch.save puts them"
        else:
            offset = start + first + tensor.storage_offset() * dtype.size
            strides = tuple(stride * dtype.size for stride in tensor.stride())
            order = None if tensor.is_contiguous() else strides
            arrays[name] = [Layout(offset, tuple(tensor.shape), dtype, None, order)]
    return arrays


def _torch(_: Any, path: str) -> Arrays:
    members = _native.zip_members(path, 0, os.path.getsize(path))
    with open(path, "rb") as file:
        for name, place in members.items():
            if (
                place
                and name.endswith("/byteorder")
                and os.pread(file.fileno(), 3, place[0]) == b"big"
            ):
                raise ValueError("it is big-endian")
    return torch_archive(path, members)


def _gguf(gguf: Any, path: str) -> Arrays:
    """A quantised tensor's rows are their blocks' bytes."""
    reader = gguf.GGUFReader(path)
    if reader.byte_order != "I":
        raise ValueError("it is big-endian")
    arrays: Arrays = {}
    for tensor in reader.tensors:
        dtype, shape = _dtypes.parse(tensor.data.dtype, tensor.name), tensor.data.shape
        if tensor.tensor_type.name == "BF16":
            dtype, shape = _dtypes.BY_NAME["bfloat16"], tuple(map(int, tensor.shape[::-1]))
        arrays[tensor.name] = [Layout(int(tensor.data_offset), shape, dtype)]
    return arrays


def _arrow_part(arrow: Any, column: Any, file: Any) -> Layout | str:
    """One batch of a column of numbers, or of lists that all have one length."""
    types, shape = arrow.types, [len(column)]
    while True:
        column = column.storage if isinstance(column, arrow.ExtensionArray) else column
        if column.null_count:
            return "it has nulls"
        if types.is_fixed_size_list(column.type):
            shape.append(column.type.list_size)
        elif types.is_list(column.type) or types.is_large_list(column.type):
            lengths = column.value_lengths().unique().to_pylist()
            if len(lengths) > 1:
                return "its lists differ in length; add .values to its name for all their items"
            shape.append(lengths[0] if lengths else 0)
        else:
            break
        column = column.flatten()
    if not (types.is_integer(column.type) or types.is_floating(column.type)):
        return f"it has the type {column.type}; only plain numbers are supported"
    dtype = _dtypes.parse(column.type.to_pandas_dtype(), "it")
    if not len(column):
        return Layout(0, tuple(shape), dtype)
    offset = column.buffers()[1].address - file.address + column.offset * dtype.size
    if not 0 <= offset < file.size:
        raise ValueError("it is compressed\nhelp: write it again with no compression")
    return Layout(offset, tuple(shape), dtype)


def _arrow(arrow: Any, path: str) -> Arrays:
    """Hugging Face's data sets are streams of many batches."""
    with arrow.memory_map(path) as mapped:
        file = mapped.read_buffer()
    if file[:6].to_pybytes() == b"ARROW1":
        reader = arrow.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        reader = batches = arrow.ipc.open_stream(file)
    arrays: Arrays = {}
    for batch in filter(len, batches):
        columns = dict(zip(batch.schema.names, batch.columns, strict=True))
        for name, column in list(columns.items()):
            if arrow.types.is_list(column.type) or arrow.types.is_large_list(column.type):
                columns[f"{name}.values"] = column.flatten()
        for name, column in columns.items():
            if isinstance(parts := arrays.setdefault(name, []), str):
                continue
            part = _arrow_part(arrow, column, file)
            if isinstance(part, str):
                arrays[name] = part
            elif parts and part.shape[1:] != parts[0].shape[1:]:
                arrays[name] = "its lists differ in length from one batch to another"
            else:
                parts.append(part)
    return arrays


def _hdf5(h5py: Any, path: str) -> Arrays:
    arrays: Arrays = {}

    def visit(name: str, item: Any) -> None:
        if not isinstance(item, h5py.Dataset):
            return
        offset, dtype = item.id.get_offset(), _known(item.dtype)
        # After a user block, even a data set that was never written has an offset.
        is_stored = offset is not None and item.id.get_storage_size() > 0
        if item.chunks:
            how = f"compressed with {item.compression}" if item.compression else "stored in chunks"
            arrays[name] = f"it is {how}\nhelp: h5repack -f NONE -l CONTI makes it contiguous"
        elif isinstance(dtype, str):
            arrays[name] = dtype
        elif item.shape is None or item.external or (item.size and not is_stored):
            arrays[name] = "it has no bytes of its own in the file"
        else:
            arrays[name] = [Layout(offset or 0, item.shape, dtype)]

    with h5py.File(path, "r") as file:
        file.visititems(visit)
    return arrays


_READERS: dict[str, Callable[[Any, str], Arrays]] = {
    "torch": _torch,
    "gguf": _gguf,
    "pyarrow": _arrow,
    "h5py": _hdf5,
}


def _stamp(path: str) -> tuple[int, ...]:
    found = os.stat(path)
    return found.st_ino, found.st_size, found.st_mtime_ns


def read(module: str, path: str) -> tuple[Header, Arrays]:
    """The arrays of a file whose header `module` reads, and the bytes that come before them."""
    what = _FORMATS[module]
    try:
        library = importlib.import_module(module)
    except ImportError:
        raise UnsupportedError(f"{path} is {what}\nhelp: pip install {module}") from None
    before = _stamp(path)
    try:
        arrays = _READERS[module](library, path)
    except (Error, MemoryError):
        raise
    # These libraries raise all kinds of exception for a damaged file.
    except Exception as error:
        raise InvalidError(f"{path} is {what} that cannot be read: {error}") from error
    starts = [it[0].offset for it in arrays.values() if not isinstance(it, str) and it[0].size]
    with open(path, "rb") as file:
        start = file.read(min([*starts, _LONGEST_HEADER]))
    if _stamp(path) != before:
        raise InvalidError(f"{path} has changed while it was being opened")
    for name, parts in arrays.items():
        if isinstance(parts, str):
            arrays[name] = f"cannot read {name!r} in {path}: {parts}"
    return Header(0, len(start), hashlib.sha256(start).digest()), arrays


def describe(module: str, path: str) -> tuple[Header, list[tuple[str, object]]]:
    """What `read` gives, as the library's checkpoints take it."""
    header, arrays = read(module, path)

    def tensor(name: str, parts: list[Layout] | str) -> object:
        if isinstance(parts, str):
            return parts
        if len(parts) > 1:
            return f"{name!r} in {path} is in {len(parts)} batches\nhelp: open it as a Table"
        return parts[0].offset, parts[0].shape, parts[0].dtype.name, parts[0].strides

    return header, [(name, tensor(name, parts)) for name, parts in arrays.items()]
