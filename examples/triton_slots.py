"""A Triton kernel adds up rows of an .npy file of floats, in the slots where they are cached.

python triton_slots.py FILE ROW...     # with no GPU, set TRITON_INTERPRET=1
"""

import sys

import torch
import triton
import triton.language as tl

import nvm_gpu


@triton.jit  # type: ignore[untyped-decorator]
def add_up(
    cache: tl.tensor,
    slots: tl.tensor,
    sums: tl.tensor,
    width: tl.tensor,
    padded_width: tl.constexpr,
) -> None:
    item = tl.program_id(0)
    row = cache + tl.load(slots + item) * width
    columns = tl.arange(0, padded_width)
    tl.store(sums + item, tl.sum(tl.load(row + columns, mask=columns < width, other=0)))


if len(sys.argv) < 3:
    sys.exit(__doc__)
device = "cuda" if torch.cuda.is_available() else "cpu"
with nvm_gpu.Table.open(sys.argv[1], cache="64MiB") as table:
    ids = torch.tensor([int(row) for row in sys.argv[2:]], device=device)
    sums, width = torch.empty(len(ids), device=device), table.shape[1]
    slots = table.acquire(ids)
    add_up[(len(ids),)](table.slots, slots, sums, width, triton.next_power_of_2(width))
    print(f"sums: {sums.tolist()}")
