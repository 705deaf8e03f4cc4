"""Chats with a mixture of experts whose experts stay on the drive, and prints how fast it is.

python chat.py ibm-granite/granite-3.1-1b-a400m-instruct 600MiB
"""

import sys
import time

import torch
import transformers

import nvm_gpu

if len(sys.argv) != 3:
    sys.exit("usage: chat.py MODEL_OR_FOLDER CACHE")
name, cache = sys.argv[1:]
device = "cuda" if torch.cuda.is_available() else "cpu"

model = nvm_gpu.transformers.from_pretrained(name, device, cache=cache)
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
messages = []
print("Type a message on each line.", file=sys.stderr)
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    prompt = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).to(device)
    before, start = model.expert_cache.cache_counts(), time.perf_counter()
    tokens = model.generate(**prompt, max_new_tokens=100, streamer=streamer)
    answer = tokens[0, prompt["input_ids"].shape[1] :]
    rate, after = len(answer) / (time.perf_counter() - start), model.expert_cache.cache_counts()
    hits, misses = after.hits - before.hits, after.misses - before.misses
    print(f"[{rate:.1f} tokens a second, {hits / (hits + misses):.0%} hits]")
    text = tokenizer.decode(answer, skip_special_tokens=True)
    messages.append({"role": "assistant", "content": text})
