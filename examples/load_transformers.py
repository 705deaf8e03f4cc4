"""Loads a published model into transformers, and prints the likeliest tokens after some others.

python load_transformers.py distilbert/distilgpt2 464 3139 286 4881 318
"""

import sys

import torch

import nvm_gpu

if len(sys.argv) < 3:
    sys.exit("usage: load_transformers.py MODEL_OR_FOLDER TOKEN_ID...")
name, ids = sys.argv[1], [int(word) for word in sys.argv[2:]]
device = "cuda" if torch.cuda.is_available() else "cpu"

model = nvm_gpu.transformers.from_pretrained(name, device)
with torch.no_grad():
    logits = model(torch.tensor([ids], device=device)).logits
print("next tokens:", logits[0, -1].topk(3).indices.tolist())
