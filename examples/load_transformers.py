"""Loads a published model into transformers, and prints the likeliest tokens after some others.

python load_transformers.py distilbert/distilgpt2 464 3139 286 4881 318
"""

import os
import sys

import torch
import transformers

import nvm_gpu

if len(sys.argv) < 3:
    sys.exit("usage: load_transformers.py MODEL_OR_FOLDER TOKEN_ID...")
name, ids = sys.argv[1], [int(word) for word in sys.argv[2:]]
device = "cuda" if torch.cuda.is_available() else "cpu"
if not os.path.isdir(name):
    from huggingface_hub import snapshot_download

    name = snapshot_download(name, allow_patterns=["*.json", "*.safetensors"])

with torch.device(device):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(name)
    )
# Older checkpoints hold attention masks, which the model no longer has.
missing, _ = nvm_gpu.torch.load_model(
    model, name, strict=False, progress=lambda done, total: print(f"loaded {done / total:.0%}")
)
if missing:
    sys.exit(f"error: the checkpoint lacks {', '.join(missing)}")

with torch.no_grad():
    logits = model.eval()(torch.tensor([ids], device=device)).logits
print("next tokens:", logits[0, -1].topk(3).indices.tolist())
