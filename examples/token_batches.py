"""Trains on windows of tokens from many files, and reads each batch beside the step before it.

python token_batches.py 'tokens-*.bin'

The files hold 16-bit tokens, and nothing else.
"""

import sys

import torch

from nvm_gpu import Drive

BATCH, WINDOW, VOCABULARY, STEPS = 8, 65, 1 << 16, 30

if len(sys.argv) != 2:
    sys.exit("usage: token_batches.py PATTERN")
device = "cuda" if torch.cuda.is_available() else "cpu"
# torch.cpu has the same calls for streams, which there do nothing.
streams = torch.get_device_module(device)
reader = streams.Stream()

torch.manual_seed(0)
layers = torch.nn.Embedding(VOCABULARY, 16), torch.nn.Linear(16, VOCABULARY)
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.1)


def start_reading(drive: Drive, tokens: torch.Tensor) -> None:
    """Fills `tokens` with random windows, after the steps so far and beside the next."""
    reader.wait_stream(streams.current_stream())
    with streams.stream(reader):
        firsts = torch.randint(drive.size // 2 - WINDOW + 1, (BATCH,), device=device)
        drive.read_ranges(2 * firsts, 2 * WINDOW, tokens, check=False)


with Drive.concat(sys.argv[1]) as shards:
    batch, following = torch.empty(2, BATCH, WINDOW, dtype=torch.uint16, device=device)
    start_reading(shards, following)
    for _ in range(STEPS):
        streams.current_stream().wait_stream(reader)
        batch, following = following, batch
        start_reading(shards, following)
        inputs, targets = batch[:, :-1].long(), batch[:, 1:].long()
        loss = torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    # This is the first wait for a read, and raises the failure of any.
    shards.check()
print(f"loss: {loss.item():.3f}")
