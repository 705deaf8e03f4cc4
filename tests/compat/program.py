"""Every name of the last release's Python interface. Its argument is the stored stripe."""

import os
import pickle
import sys

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Array, Buffer, Counts, Drive, Queues, Table

pattern = np.arange(1, 24576, 8)
assert nvm_gpu.__version__
assert os.path.isdir(nvm_gpu.include_dir())

with nvm_gpu.open(path=sys.argv[1], writable=False, namespace=1, timeout=30.0) as drive:
    assert (drive.name, drive.size, drive.block_size) == (sys.argv[1], 24576, 512)
    assert np.array_equal(drive.read_into(tensor=np.empty_like(pattern), offset=0), pattern)
    layout = {"name": None, "dtype": "int64", "shape": (-1, 2), "offset": 16}
    with Table.open(path=drive, **layout, cache="1MiB") as table:
        assert (table.shape, table.dtype, len(table)) == ((1535, 2), "int64", 1535)
        out = table.gather(indices=[3], out=np.empty((1, 2), np.int64), check=False)
        table.check()
        assert out.tolist() == pickle.loads(pickle.dumps(table)).gather([3]).tolist() == [[65, 73]]
        assert table.cache_counts() == Counts(hits=0, misses=1, evictions=0, write_backs=0)

drive = Drive(["emu:size=1M", "emu:size=1M"], writable=True)
queues = drive.queues(device=0, path="staged", requests=32, request_size=512)
buffer = queues.buffer(size=4096)
with queues.array(cache="64KiB", offset=512, size=1024, line_size=512, writable=True) as array:
    assert [type(one) for one in (queues, buffer, array)] == [Queues, Buffer, Array]
    with queues.launch(buffer, array, stream=None) as arguments:
        assert [one.dtype.names for one in arguments] == [("words",)] * 3
    array.flush()
    assert (queues.path, len(buffer), array.size, array.counts().hits) == ("staged", 4096, 1024, 0)
assert not np.from_dlpack(buffer).any()
array.close()
drive.close()

faulty = nvm_gpu.open("emu:size=1M,error-lba=1", timeout=0.5)
lossy = nvm_gpu.open("emu:drop=2", timeout=0.5)
for error, call in [
    (FileNotFoundError, lambda: nvm_gpu.open("/no/such/file")),
    (ValueError, lambda: nvm_gpu.open("emu:no-key=1")),
    (ValueError, lambda: faulty.read_into(np.empty(1), 1 << 20)),
    (OSError, lambda: faulty.read_into(np.empty(1), 512)),
    (TimeoutError, lambda: lossy.read_into(np.empty(1))),
    (IndexError, lambda: Table.open(faulty, **layout).gather([-1])),
    (TypeError, lambda: Table.open(faulty, **layout).gather([0.5])),
    (MemoryError, lambda: queues.buffer(1 << 60)),
]:
    with pytest.raises(error):
        call()
