"""Formats that have no plain rows, or that we do not read, and what to do about each."""

import re
from typing import NamedTuple

from ._errors import InvalidError

_UNPACK = "decompress it first"
_CONVERT = "load it with {} once, and save it with numpy.save or nvm_gpu.numpy.save_file"
_UNPICKLE = "load it once with torch.load or pickle, and save it with nvm_gpu.torch.save_file"


class Format(NamedTuple):
    what: str
    help: str
    start: bytes = rb"(?!)"
    """A pattern of its first bytes, long enough that raw rows hardly ever match."""
    suffixes: tuple[str, ...] = ()


_ALL = [
    Format(
        "a Git LFS pointer, not the file that it stands for",
        "run `git lfs pull`, or download the file itself",
        rb"(\xef\xbb\xbf)?version https://git-lfs",
    ),
    Format(
        "a web page, as a failed download leaves",
        "download the file again",
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html)",
    ),
    Format("a GGUF model", "use the model's safetensors files", rb"GGUF|lmgg|fmgg|tjgg"),
    Format(
        "a pickle, as an old torch.save writes",
        _UNPICKLE,
        rb"\x80[\2\3](\x8a\nl\xfc|[]}]q[\0\1]|c[\w.]{3,}\n)|\x80[\4\5](\x95.{4}\0{4}|[]}]\x94)",
        (".pkl", ".pickle"),
    ),
    Format("compressed with gzip", _UNPACK, rb"\x1f\x8b\x08[\0-\x1f]"),
    Format("compressed with zstd", _UNPACK, rb"\x28\xb5\x2f\xfd"),
    Format("compressed with xz", _UNPACK, rb"\xfd7zXZ\0"),
    Format("compressed with bzip2", _UNPACK, rb"BZh[1-9]1AY&SY"),
    Format("compressed with LZ4", _UNPACK, rb"\x04\x22\x4d\x18"),
    Format("a compressed 7z or RAR archive", "unpack it", rb"7z\xbc\xaf\x27\x1c|Rar!\x1a\x07"),
    Format("a tar archive", "unpack it", rb".{257}ustar[\0 ]"),
    Format("a Parquet file", _CONVERT.format("pyarrow"), rb"PAR[1E]"),
    Format("an Arrow file", _CONVERT.format("pyarrow"), rb"ARROW1|FEA1", (".arrow", ".arrows")),
    Format("an HDF5 file", _CONVERT.format("h5py"), rb"\x89HDF\r\n|MATLAB 7", (".h5", ".hdf5")),
    Format(
        "an fvecs, ivecs or bvecs file, with a length before each vector",
        "cut those off, and save the vectors with numpy.save",
        suffixes=(".fvecs", ".ivecs", ".bvecs"),
    ),
    Format("a Faiss index", _CONVERT.format("faiss"), rb"IxF[2Il]|IwFl|IwPQ|IHNf", (".faiss",)),
    Format("an ONNX model", "use the model's safetensors files", suffixes=(".onnx",)),
]


def _refusal(name: str, found: Format | None) -> InvalidError | None:
    return found and InvalidError(f"{name} is {found.what}\nhelp: {found.help}")


def by_start(name: str, start: bytes) -> InvalidError | None:
    """The error for a file that starts so, if that shows one of these formats."""
    return _refusal(name, next((it for it in _ALL if re.match(it.start, start, re.S)), None))


def by_suffix(name: str) -> InvalidError | None:
    """The error for a file of that name, if that shows one."""
    return _refusal(name, next((it for it in _ALL if name.lower().endswith(it.suffixes)), None))
