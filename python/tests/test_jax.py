"""Gathers by JAX's arrays. JAX starts threads, which the tests that fork could not bear."""

import importlib.util
import os
import subprocess
import sys

import pytest

CHECKS = """
import sys
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import nvm_gpu

def table_of(rows):
    np.save(path := f"{rows.dtype}-{rows.ndim}.npy", rows)
    return nvm_gpu.Table.open(path)

def check(got, wanted):
    assert isinstance(got, jax.Array) and got.device.platform == sys.argv[1]
    assert got.dtype == wanted.dtype and np.array_equal(got, wanted)

rows = np.random.default_rng(0).random((300, 7))
table, narrow = table_of(rows.astype("float32")), rows.astype("float32")
cases = [np.array(it, "int32") for it in ([5, 0, 299, 5], [1, 2, 3, 4], [[1], [2]], 7, 8, [])]
# Every result is made before any is checked, since none may share memory with another.
for ids, got in [(ids, table.gather(jnp.asarray(ids), check=False)) for ids in cases]:
    check(got, narrow[ids])
check(jnp.zeros((4, 7)), np.zeros((4, 7), "float32"))
column = table_of(narrow[:, 0].copy())
for index, got in [(index, column.gather(jnp.asarray(index))) for index in (3, 4)]:
    check(got, narrow[index, 0])
check(table[jnp.array([-1, 3]), :2], narrow[[-1, 3], :2])
check(table[jnp.arange(300) % 2 == 0], narrow[::2])

with pytest.raises(IndexError):
    table.gather(jnp.array([300]), check=False)
with pytest.raises(TypeError, match="outside jit"):
    jax.jit(table.gather)(jnp.array([1]))
with pytest.raises(TypeError, match="jax_enable_x64"):
    table_of(rows).gather(jnp.array([1]))
jax.config.update("jax_enable_x64", True)
check(table_of(rows).gather(jnp.array([1])), rows[[1]])
"""


@pytest.mark.slow
@pytest.mark.parametrize("platform", ["cpu", "gpu"])
def test_gather_takes_and_returns_jax_arrays(platform, request, tmp_path):
    if importlib.util.find_spec("jax") is None:
        pytest.skip("JAX is not installed")
    if platform == "gpu":
        request.getfixturevalue("torch")
    settings = {"JAX_PLATFORMS": "cpu"} if platform == "cpu" else {}
    environment = os.environ | settings | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    command = [sys.executable, "-c", CHECKS, platform]
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=180)
