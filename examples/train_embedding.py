"""Trains an embedding table that lives in a file. Run it again, and it resumes from its last flush.

python train_embedding.py embedding.npy 200

Its last row counts the steps that have been flushed. A run that is killed may have written later
steps too, and the next run then makes those again.
"""

import os
import sys

import torch

from nvm_gpu import Table

ROWS, WIDTH, BATCH, FLUSH_INTERVAL, RATE = 100_000, 32, 4096, 50, 0.25

if len(sys.argv) != 3:
    sys.exit("usage: train_embedding.py TABLE.npy STEPS")
path, steps = sys.argv[1], int(sys.argv[2])
device = "cuda" if torch.cuda.is_available() else "cpu"


def train(table: Table, step: int) -> torch.Tensor:
    """One step of SGD, on the rows of one batch alone. Returns its loss."""
    ids = torch.randint(ROWS, (BATCH,), generator=torch.Generator().manual_seed(step)).to(device)
    # A scatter keeps only the last of a repeated index, so each row is gathered once.
    distinct, places = ids.unique(return_inverse=True)
    rows = table.gather(distinct, check=False).requires_grad_()
    # A model would go here.
    targets = torch.sin(ids[:, None] * torch.arange(1, WIDTH + 1, device=device))
    loss = (rows[places] - targets).square().sum()
    loss.backward()
    table.scatter(distinct, rows.detach() - RATE * rows.grad, check=False)
    return loss.detach() / targets.numel()


if not os.path.exists(path):
    Table.create(path, dtype="float32", shape=(ROWS + 1, WIDTH)).close()
with Table.open(path, writable=True) as embedding:
    first = int(embedding[ROWS, 0])
    print(f"starting at step {first}", flush=True)
    for done in range(first + 1, steps + 1):
        mean_loss = train(embedding, done)
        if done % FLUSH_INTERVAL == 0 or done == steps:
            # The flush raises the failure of any step, and must end before the count says so.
            embedding.flush()
            embedding.scatter([ROWS], torch.full((1, WIDTH), float(done)))
            embedding.flush()
            print(f"step {done}, loss {mean_loss.item():.4f}", flush=True)
