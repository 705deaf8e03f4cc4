"""Gathers random rows of an .npy or safetensors file: with PyTorch on a GPU, or else with NumPy.

python gather.py FILE [TENSOR]
"""

import sys

import numpy as np

import nvm_gpu

try:
    import torch

    on_gpu = torch.cuda.is_available()
except ImportError:
    on_gpu = False

if len(sys.argv) not in (2, 3):
    sys.exit(__doc__)
with nvm_gpu.Table.open(sys.argv[1], name=sys.argv[2] if len(sys.argv) > 2 else None) as table:
    indices = np.random.default_rng(0).integers(len(table), size=1000)
    rows = table.gather(torch.from_numpy(indices).cuda() if on_gpu else indices)
    print(f"{table.dtype} {tuple(rows.shape)} on the {'GPU' if on_gpu else 'CPU'}")
    print(f"sum: {float(rows.sum())}")
