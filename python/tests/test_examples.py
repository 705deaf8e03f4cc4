"""The examples, as their readers run them."""

import subprocess
import sys
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"


def last_line(example, *arguments):
    command = [sys.executable, EXAMPLES / example, *arguments]
    return subprocess.check_output(command, text=True, timeout=90).splitlines()[-1]


def test_gather(npy, data):
    indices = np.random.default_rng(0).integers(len(data), size=1000)
    assert last_line("gather.py", npy(data)) == f"sum: {float(data[indices].sum())}"


def test_raw_kernel(cupy, npy, data):
    path = npy(data)
    assert last_line("raw_kernel.py", path) == f"sum: {sum(path.read_bytes())}"
