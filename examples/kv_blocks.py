"""Moves blocks of a paged KV cache out to a new file and back, without waiting in between.

python kv_blocks.py blocks.bin
"""

import sys

import torch

from nvm_gpu import Drive

if len(sys.argv) != 2:
    sys.exit("usage: kv_blocks.py NEW_FILE")
device = "cuda" if torch.cuda.is_available() else "cpu"

# 32 blocks, each with the keys and values of 64 tokens for 8 heads.
cache = torch.randn(32, 2, 64, 8, 128, dtype=torch.bfloat16, device=device)
size = cache[0].nbytes
evicted, slots, free = torch.tensor([[3, 17, 4], [60, 0, 9], [30, 31, 8]], device=device)
wanted = cache[evicted]

with Drive.create(sys.argv[1], 64 * size) as drive:
    drive.write_ranges(slots * size, size, cache, places=evicted * size, check=False)
    cache[evicted] = 0
    drive.read_ranges(slots * size, size, cache, places=free * size, check=False)
    drive.check()
print(f"restored {len(free)} blocks:", torch.equal(cache[free], wanted))
