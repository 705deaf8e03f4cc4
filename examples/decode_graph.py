"""A decode loop over a sharded table in a CUDA graph: each step's rows choose the next step's.

python decode_graph.py embeddings-*.npy
"""

import sys

import torch

from nvm_gpu import Table

if len(sys.argv) < 2:
    sys.exit("usage: decode_graph.py SHARD.npy...")

with Table.concat(sys.argv[1:]) as table:
    ids = torch.arange(16, device="cuda") % len(table)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        rows = table.gather(ids, check=False)
        # A model would go here.
        ids.copy_(rows.reshape(len(ids), -1).sum(1).long() % len(table))
    for _ in range(100):
        graph.replay()
    # This is the first wait, and raises the failure of any step.
    table.check()
    print("ids:", ids.tolist())
