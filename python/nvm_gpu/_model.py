"""A model's files, from its folder or its index, and the tensors in them."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from pathlib import PurePath

from . import _foreign, _formats, _source
from ._errors import InvalidError

_INDEX = ".safetensors.index.json"
# That of safetensors' header, which says more of each tensor.
_LONGEST_INDEX = 100_000_000
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".onnx", ".npy", ".npz")


def is_model(path: str) -> bool:
    """Whether it names a folder or an index, and so not the bytes of tensors."""
    if path.partition(":")[0] in ("emu", "stripe"):
        return False
    if not (path.lower().endswith(".json") and os.path.isfile(path)):
        return os.path.isdir(path)
    with _source.of_file(path) as source:
        return not _formats.has_header(source)


def _index(path: str) -> Mapping[str, str]:
    with _source.of_file(path) as source:
        if source.size > _LONGEST_INDEX:
            raise InvalidError(f"{path} has {source.size} bytes, too many for a model's index")
        return _parse_index(path, source.some(0, source.size))


@functools.lru_cache(maxsize=2)
def _parse_index(path: str, text: bytes) -> Mapping[str, str]:
    if refusal := _foreign.by_start(path, text[:512]):
        raise refusal
    try:
        index = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidError(f"{path} is not valid JSON: {error}") from None
    files = index.get("weight_map") if isinstance(index, dict) else None
    if not (isinstance(files, dict) and all(isinstance(it, str) for it in files.values())):
        raise InvalidError(
            f"{path} is no model's index: it lacks a weight_map from tensors to files\n"
            f"help: pass the model's folder, or its *{_INDEX}"
        )
    paths = {file: os.path.join(os.path.dirname(path), file) for file in set(files.values())}
    for file in paths:
        if os.path.isabs(file) or os.pardir in PurePath(file).parts:
            raise InvalidError(f"{path} names {file!r}, which is outside its folder")
    return {name: paths[file] for name, file in files.items()}


def _weights(folder: str) -> list[str]:
    """The names in a folder that stand for its model: an index, or safetensors files."""
    names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    for usual in ("model.safetensors", f"model{_INDEX}"):
        if usual in names:
            return [usual]
    indexes = [name for name in names if name.endswith(_INDEX)]
    if len(indexes) > 1:
        raise InvalidError(f"{folder} has several indexes: {', '.join(indexes)}\nhelp: pass one")
    if found := indexes or [name for name in names if name.endswith(".safetensors")]:
        return found
    others = ", ".join([name for name in names if name.endswith(_OTHER_WEIGHTS)][:3])
    raise InvalidError(
        f"{folder} is a directory with no safetensors file"
        + (
            f", but with {others}\nhelp: pass one of those, or give Table.concat a list"
            if others
            else ""
        )
    )


def files(path: str) -> Mapping[str, str]:
    """The file that has each tensor of a folder or an index."""
    paths = [os.path.join(path, name) for name in _weights(path)] if os.path.isdir(path) else [path]
    if paths[0].lower().endswith(".json"):
        return _index(paths[0])
    found: dict[str, str] = {}
    for file in paths:
        with _source.of_file(file) as source:
            for name in _formats.contents(source).arrays:
                if found.setdefault(name, file) != file:
                    raise InvalidError(
                        f"both {found[name]} and {file} have a tensor {name!r}\n"
                        "help: pass one file, or an index; Table.concat joins such tensors"
                    )
    return found


def locate(
    path: str, name: str | None, files_of: Callable[[str], Mapping[str, str]] = files
) -> tuple[str, str | None]:
    """The file and the tensor that `path` and `name` mean, if `path` is a folder or an index."""
    if not is_model(path):
        return path, name
    found = files_of(path)
    if name is None and len(found) == 1:
        [name] = found
    if name is None or name not in found:
        raise _formats.no_such_tensor(path, name, list(found))
    return found[name], name
