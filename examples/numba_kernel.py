"""A Numba kernel reads a file or a drive, 4 KiB a thread, and adds up its first bytes.

python numba_kernel.py [FILE]
"""

import sys
from typing import Any

import numpy as np
from numba import cuda

import nvm_gpu.numba


@cuda.jit  # type: ignore[untyped-decorator]
def add_up(drive: Any, data: Any, total: Any) -> None:
    start = cuda.grid(1) * 4096
    page = data[start : start + 4096]
    if page.size > 0 and nvm_gpu.numba.pread(drive, page, start) == 0:
        own = 0
        for byte in page:
            own += byte
        cuda.atomic.add(total, 0, own)


drive = nvm_gpu.open(sys.argv[1] if len(sys.argv) > 1 else "emu")
data = cuda.device_array(min(drive.size, 64 << 20), np.uint8)
total = cuda.to_device(np.zeros(1, np.int64))
with drive.queues() as queues, queues.launch(stream=0) as (drive_argument,):
    add_up.forall(data.size // 4096 + 1)(cuda.to_device(drive_argument), data, total)
print(f"sum: {total[0]}")
