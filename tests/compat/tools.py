"""Prints what scripts can rely on in the tools of a directory: flags, JSON keys and exit codes.

tools.txt is this program's output for the last release. Later ones may only add lines.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

STRIPE = f"stripe:{Path(__file__).parent / 'stripe/manifest.json'}"
RUNS = {
    "kernel": "nvm-cuda-bench --gpu=cpu --ctrl=emu --threads=32 --chunks=2 --verify --stats",
    "kernel-sweep": "nvm-cuda-bench --gpu=cpu --ctrl=emu --chunks=2 --sweep=threads=32,64",
    "kernel-stripe": f"nvm-cuda-bench --gpu=cpu --ctrl={STRIPE} --threads=2 --chunks=2 --verify",
    "kernel-fails": "nvm-cuda-bench --gpu=cpu --ctrl=emu:error-lba=0 --threads=32",
    "kernel-differs": "nvm-cuda-bench --gpu=cpu --ctrl=emu:corrupt-lba=0 --threads=32 --verify",
    "kernel-usage": "nvm-cuda-bench --gpu=cpu --ctrl=emu --threads=0",
    "latency": "nvm-latency-bench --ctrl=emu --blocks=8 --queue no=1",
    "bandwidth": "nvm-latency-bench --ctrl=emu --blocks=8 --queue no=1 --bw --write --verify",
    "latency-fails": "nvm-latency-bench --ctrl=emu:error-lba=0 --blocks=8 --queue no=1",
    "identify": "nvm-ctl identify --ctrl=emu",
    "smart": "nvm-ctl smart --ctrl=emu",
    "errors": "nvm-ctl errors --ctrl=emu",
    "fill": "nvm-ctl fill --ctrl=emu:size=1M",
    "verify": f"nvm-ctl verify --ctrl={STRIPE}",
    "verify-differs": "nvm-ctl verify --ctrl=emu:size=1M,corrupt-lba=0",
    "missing": "nvm-ctl verify --ctrl=/no/such/file",
}


def run(line):
    tool, *arguments = line.split()
    command = [Path(sys.argv[1], tool), *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


def flags(command):
    text = run(f"{command} --help").stdout
    for line in re.findall(r"^ {2,6}(-\w, )?(--[\w-]+)", text, re.MULTILINE):
        yield f"{command} {''.join(line)}"
    for aliases in re.findall(r"\[alias(?:es)?:\s+(.*?)\]", text, re.DOTALL):
        yield from (f"{command} {alias}" for alias in re.findall(r"-[\w-]+", aliases))
    for name in re.findall(r"^  ([a-z]+)  ", text.partition("Commands:")[2], re.MULTILINE):
        if name != "help":
            yield from flags(f"{command} {name}")


def keys(path, value):
    """A value may be null on one machine and not on another, so only paths are compared."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from keys(f"{path}.{key}", inner)
    elif isinstance(value, list):
        for inner in value:
            yield from keys(f"{path}[]", inner)


def facts():
    for tool in ("nvm-ctl", "nvm-cuda-bench", "nvm-latency-bench"):
        yield from flags(tool)
    for name, line in RUNS.items():
        ended = run(f"{line} --json")
        yield f"{name} exits with {ended.returncode}"
        for text in re.findall(r"^\{.*?^\}|^\{.*?\}$", ended.stdout, re.MULTILINE | re.DOTALL):
            yield from keys(line.split()[0], json.loads(text))


print(*sorted(set(facts())), sep="\n")
