"""PyTorch's distributed checkpoints, in PyTorch's own format.

dcp.save(state, storage_writer=nvm_gpu.dcp.Writer("step-100"))
dcp.load(state, storage_reader=nvm_gpu.dcp.Reader("step-100"))
"""

import dataclasses
import functools
import io
import os
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import (
    DefaultSavePlanner,
    FileSystemReader,
    FileSystemWriter,
    filesystem,
)
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
    WriteItemType,
)
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from . import _checkpoint, _libraries, _native, _saving, _torch_io
from ._drive import Drive
from ._errors import InvalidError
from ._layout import Layout

__all__ = ["Reader", "Writer"]

# A planner may make a new tensor for each item, so only about this much is resolved at a time.
_GROUP_BYTES = 1 << 30


def _done(result: Any) -> Future[Any]:
    future = Future()
    future.set_result(result)
    return future


class _Window(io.RawIOBase):
    """Some bytes of a drive, for a library that wants a file."""

    def __init__(self, drive: Drive, start: int, length: int) -> None:
        self._drive, self._start, self._length, self._position = drive, start, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = (0, self._position, self._length)[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._length - self._position))
        buffer[:size] = self._drive._native.read(self._start + self._position, size)
        self._position += size
        return size


class Reader(FileSystemReader):  # type: ignore[misc]
    """Loads a checkpoint in place of `FileSystemReader`.

    Each rank reads only the slices that it needs, straight into its tensors.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(path)

    def _layouts(
        self, drive: Drive, files: list[str], items: list[ReadItem]
    ) -> Iterator[Layout | None]:
        """Where each item's slice is on the `drive` of `files`, if it is plain bytes."""
        bounds = [*drive.starts.tolist(), drive.size]
        numbers = {file: number for number, file in enumerate(files)}

        @functools.cache
        def stored(file: str, offset: int, length: int) -> list[Layout] | str | None:
            start = bounds[numbers[file]] + offset
            if start + length > bounds[numbers[file] + 1]:
                raise InvalidError(
                    f"{Path(self.path, file)} is truncated: it lacks byte {offset + length - 1}"
                )
            members = _native.zip_members(drive._native, start, start + length)
            return _libraries.torch_archive(_Window(drive, start, length), members, start).get("")

        for item in items:
            place = self.storage_data[item.storage_index]
            parts = stored(place.relative_path, place.offset, place.length)
            index = tuple(
                slice(at, at + n) for at, n in zip(item.storage_offsets, item.lengths, strict=True)
            )
            yield parts[0].take(index, item.storage_index.fqn) if isinstance(parts, list) else None

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Fills the tensors of this rank's plan."""
        ours, others = list[ReadItem](), list[ReadItem]()
        for item in plan.items:
            is_encoded = self.storage_data[item.storage_index].transform_descriptors
            (ours if item.type == LoadItemType.TENSOR and not is_encoded else others).append(item)
        if files := sorted({self.storage_data[item.storage_index].relative_path for item in ours}):
            with Drive.concat([Path(self.path, file) for file in files], pin=0) as drive:
                layouts = list(zip(ours, self._layouts(drive, files, ours), strict=True))
                others += [item for item, layout in layouts if layout is None]
                _fill(drive, planner, [(item, it) for item, it in layouts if it is not None])
        return super().read_data(dataclasses.replace(plan, items=others), planner)


def _groups(items: Iterable[tuple[ReadItem, Layout]]) -> Iterator[list[tuple[ReadItem, Layout]]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + item[1].size) >= _GROUP_BYTES:
            yield group
            group, size = [], 0
    yield group


def _fill(drive: Drive, planner: LoadPlanner, items: list[tuple[ReadItem, Layout]]) -> None:
    for group in _groups(items):
        targets = [(layout, planner.resolve_tensor(item).detach()) for item, layout in group]
        for (item, _), (layout, tensor) in zip(group, targets, strict=True):
            if layout.shape != tensor.shape:
                shapes = f"the shape {layout.shape}, and its tensor {tuple(tensor.shape)}"
                raise InvalidError(f"a part of {item.storage_index.fqn} has {shapes}")
        _torch_io.fill(functools.partial(_checkpoint.read, drive._native), targets, None)
        for (item, _), (_, tensor) in zip(group, targets, strict=True):
            planner.commit_tensor(item, tensor)


class _Frame:
    """Takes what `torch.save` writes around a tensor's bytes, which it seeks past."""

    def __init__(self) -> None:
        self.parts = [bytearray()]

    def write(self, data: bytes) -> int:
        self.parts[-1] += data
        return len(data)

    def seek(self, offset: int, whence: int) -> None:
        self.parts.append(bytearray())

    def flush(self) -> None:
        pass


@functools.lru_cache(maxsize=1024)
def _frame(shape: torch.Size, dtype: torch.dtype) -> tuple[bytes, bytes]:
    """The bytes before and after those of such a tensor, in an archive of PyTorch's."""
    frame = _Frame()
    with torch.serialization.skip_data():
        # Its memory is never touched.
        torch.save(torch.empty(shape, dtype=dtype, device="cpu"), frame)
    before, after = frame.parts
    return bytes(before), bytes(after)


class _KeepsMetadata(filesystem.FileSystem):  # type: ignore[misc]
    def rm_file(self, path: str | os.PathLike[str]) -> None:
        """The rename that follows replaces the old metadata at once, and so leaves no gap."""


class Writer(FileSystemWriter):  # type: ignore[misc]
    """Saves a checkpoint in place of `FileSystemWriter`, on stable storage.

    A checkpoint that is in `path` already stays whole until the new one is, and is then removed. So
    the folder needs room for both. With `overwrite=False` it is an error.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        overwrite: bool = True,
        cache_staged_state_dict: bool = False,
    ) -> None:
        super().__init__(path, overwrite=overwrite, cache_staged_state_dict=cache_staged_state_dict)
        self.fs = _KeepsMetadata()

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """Writes this rank's items to a file that no earlier checkpoint has."""
        name = f"{plan.storage_data.prefix}{uuid.uuid4().hex}{filesystem.DEFAULT_SUFFIX}"
        results, offset = [], 0
        with _saving.new_file(Path(self.path, name)) as file:
            tensors = _torch_io.TensorWriter(file)
            for item in plan.items:
                data = planner.resolve_data(item)
                if item.type != WriteItemType.BYTE_IO and _torch_io.is_plain(data) and data.numel():
                    before, after = _frame(data.shape, data.dtype)
                    file.write(before)
                    if type(planner) is not DefaultSavePlanner:
                        # It may have just computed this tensor.
                        tensors.catch_up()
                    tensors.write(data)
                    file.write(after)
                    length = len(before) + data.nbytes + len(after)
                else:
                    if item.type != WriteItemType.BYTE_IO:
                        tensor, data = data.detach().cpu().clone(), io.BytesIO()
                        torch.save(tensor, data)
                    file.write(data.getvalue())
                    length = data.getbuffer().nbytes
                place = filesystem._StorageInfo(name, offset, length)
                results.append(WriteResult(item.index, length, place))
                offset += length
        return _done(results)

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Makes the new checkpoint the folder's own, and removes the files of earlier saves."""
        super().finish(metadata, results)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)
        used = {result.storage_data.relative_path for own in results for result in own}
        # Without collectives, each rank finishes by itself.
        prefix = "__" if self.use_collectives or self.rank is None else f"__{self.rank}_"
        for file in Path(self.path).glob(f"{prefix}*{filesystem.DEFAULT_SUFFIX}"):
            if file.name not in used:
                file.unlink(missing_ok=True)
