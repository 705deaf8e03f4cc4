"""NumPy's formats: an .npy file, and an .npz archive of them."""

import functools
import io
import math
import re
import struct
import tokenize
import zipfile
from collections.abc import Callable

from numpy.lib import format as npy

from . import _dtypes, _layout
from ._errors import InvalidError
from ._layout import Contents, Header, Layout
from ._source import Source, Window

MAGIC = npy.MAGIC_PREFIX
# The limit that NumPy sets itself.
_LONGEST_HEADER = 10_000
_PAGE = 4096
# The format has no names for the types of ml_dtypes, which it saves as raw bytes with a byte order.
_BFLOAT16 = b"<V2"
_UNNAMED = re.compile(rb"'descr': '([<|]V[12]|<f1)'")
_ZIP_MEMBER = struct.Struct("<4s22xHH")


def array(source: Source, offset: int) -> Layout:
    """The .npy file that starts at `offset`."""
    magic = source.header(offset, npy.MAGIC_LEN)
    version = magic[-2:]
    if version not in (b"\1\0", b"\2\0", b"\3\0"):
        raise InvalidError(f"{source.name} has the unknown .npy version {version[0]}.{version[1]}")
    # Version 3 differs from 2 only in how it encodes the names of fields, which no table has.
    width, parse = (
        (2, npy.read_array_header_1_0) if version[0] == 1 else (4, npy.read_array_header_2_0)
    )
    start = offset + npy.MAGIC_LEN
    length = int.from_bytes(source.header(start, width), "little")
    if length > _LONGEST_HEADER:
        raise InvalidError(f"{source.name} has a damaged .npy header: it claims {length} bytes")
    header = source.header(start, width + length)
    try:
        shape, is_fortran, dtype = parse(io.BytesIO(header.replace(b"'<f1'", b"'<V1'")))
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError) as error:
        raise InvalidError(f"{source.name} has a damaged .npy header: {error}") from None
    if is_fortran and sum(extent > 1 for extent in shape) > 1:
        raise InvalidError(
            f"the array in {source.name} is Fortran-ordered, so its rows are not contiguous\n"
            "help: save numpy.ascontiguousarray(array) instead"
        )
    if not (unnamed := _UNNAMED.search(header)):
        known = _dtypes.parse(dtype, f"the array in {source.name}")
    elif unnamed[1] == _BFLOAT16:
        known = _dtypes.BY_NAME["bfloat16"]
    else:
        known = _dtypes.unnamed(dtype.itemsize)
    parsed = Header.of(offset, magic + header)
    return _layout.checked(source, parsed.end, shape, known, parsed)


def _member(offset: int, member: zipfile.ZipInfo, source: Source) -> Layout:
    if member.compress_type != zipfile.ZIP_STORED or member.flag_bits & 1:
        raise InvalidError(
            f"{member.filename} in {source.name} is compressed or encrypted\n"
            "help: save it with numpy.savez, not savez_compressed"
        )
    start = offset + member.header_offset
    magic, name, extra = _ZIP_MEMBER.unpack(source.header(max(start, 0), _ZIP_MEMBER.size))
    data = start + _ZIP_MEMBER.size + name + extra
    if start >= offset and magic == b"PK\3\4" and source.some(data, len(MAGIC)) == MAGIC:
        layout = array(source, data)
        if layout.offset + layout.size <= data + member.file_size:
            return layout
    raise InvalidError(f"{member.filename} in {source.name} is damaged")


def archive(source: Source, offset: int) -> Contents:
    """The .npz file that starts at `offset`, and ends where the source does."""
    try:
        with zipfile.ZipFile(Window(source, offset)) as file:
            members = file.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OverflowError) as error:
        raise InvalidError(
            f"{source.name} is a damaged or truncated zip archive: {error}"
        ) from None
    arrays: dict[str, Callable[[Source], Layout]] = {
        member.filename.removesuffix(".npy"): functools.partial(_member, offset, member)
        for member in members
        if member.filename.endswith(".npy")
    }
    if any(member.filename.endswith(".pkl") for member in members):
        raise InvalidError(
            f"{source.name} is a PyTorch archive, whose pickle could run any code\n"
            "help: load it once with torch.load, and save it with nvm_gpu.torch.save_file"
        )
    if members and not arrays:
        raise InvalidError(f"{source.name} is a zip archive with no .npy file\nhelp: unpack it")
    return Contents(arrays, {})


def header_for(dtype: _dtypes.DType, shape: tuple[int, ...]) -> bytes:
    """The header of a new .npy file. It takes a page, so rows of whole blocks share none."""
    if dtype.name == "bfloat16":
        descr = _BFLOAT16.decode()
    elif dtype.name.startswith(("float8", "float4")):
        descr = "<V1"
    else:
        descr = _dtypes.to_numpy(dtype).str
    if math.prod(filter(None, shape)) * dtype.size >> 63 or len(shape) > 32:
        raise ValueError(f"NumPy has no array of the shape {shape}")
    text = repr({"descr": descr, "fortran_order": False, "shape": shape})
    length = _PAGE - npy.MAGIC_LEN - 2
    return npy.magic(1, 0) + length.to_bytes(2, "little") + f"{text:{length - 1}}\n".encode()
