"""Stacks, and rows that are used in their slots."""

import gc

import numpy as np
import pytest
from conftest import Backend, blocks_of

import nvm_gpu
from nvm_gpu import Table
from nvm_gpu.numpy import save_file


@pytest.fixture
def experts(tmp_path, random):
    """Their tensors, and their rows. Half of each is fused, in another file, at an odd offset."""
    gate, up = random.normal(size=(2, 12, 10, 64)).astype("f4")
    down = random.integers(99, size=(12, 33, 3), dtype="u1")
    one_by_one = {
        f"{n}.{name}": it[n] for name, it in [("gate", gate), ("up", up)] for n in range(12)
    }
    save_file(one_by_one, tmp_path / "a.safetensors")
    save_file({"a": np.zeros(1, "u1"), "down": down}, tmp_path / "b.safetensors")
    rows = [
        {"both": [(tmp_path, f"{n}.gate"), (tmp_path, f"{n}.up")], "down": (tmp_path, "down", n)}
        for n in range(12)
    ]
    return {"both": np.concatenate([gate, up], 1), "down": down}, rows


def test_a_stack_s_rows_are_in_their_slots(backend, experts, random):
    tensors, rows = experts
    with Table.stack(rows, cache="21KiB") as stack:
        assert len(stack) == 12
        for _ in range(20):
            ids, ahead = random.integers(12, size=(2, 2, 2), dtype="i4")
            slots = backend.get(stack.acquire(backend.put(ids), check=False))
            stack.prefetch(backend.put(ahead))
            stack.check()
            assert (slots.shape, slots.dtype) == (ids.shape, np.int64)
            for name, tensor in tensors.items():
                assert stack.slots[name].shape == (4, *tensor.shape[1:])
                assert np.array_equal(backend.get(stack.slots[name])[slots], tensor[ids])
        assert min(stack.cache_counts()[:3]) > 0
        with pytest.raises(ValueError, match="5 distinct rows: the cache has 4 slots"):
            stack.acquire(backend.put(np.arange(10) // 2))
        with pytest.raises(IndexError, match="index 12"):
            stack.acquire(backend.put(np.array([12])))
        slot, kept = int(backend.get(stack.acquire(backend.put(np.array([3]))))[0]), stack.slots
    gc.collect()
    assert np.array_equal(backend.get(kept["down"])[slot], tensors["down"][3])


def test_any_cached_table_has_slots(backend, npy, data):
    table, ids = Table.open(npy(data), cache="64KiB"), np.array([7, 299, 7, -1])
    with pytest.raises(ValueError, match="call acquire first"):
        table.slots  # noqa: B018
    for _ in range(2):
        assert np.array_equal(backend.get(table.gather(backend.put(ids[:3]))), data[ids[:3]])
        slots = backend.get(table.acquire(backend.put(ids), padding_index=-1))
        assert np.array_equal(backend.get(table.slots)[slots[:3]], data[ids[:3]])
    assert table.cache_counts()[:2] == (2, 2)
    assert table.acquire(backend.put(ids[:0])).shape == (0,)
    with pytest.raises(ValueError, match="has no cache"):
        blocks_of("size=1M").acquire(backend.put(ids))


def test_a_stack_on_an_open_drive(backend, experts, tmp_path):
    with nvm_gpu.open(tmp_path / "b.safetensors") as drive:
        with Table.stack([{"w": (drive, "down", n)} for n in (5, 2)], cache=4096) as stack:
            slot = int(backend.get(stack.acquire(backend.put(np.array([1]))))[0])
            assert np.array_equal(backend.get(stack.slots["w"])[slot], experts[0]["down"][2])
        assert drive.size


def test_rows_that_make_no_stack(experts, tmp_path):
    rows, gate, down = experts[1], (tmp_path, "0.gate"), (tmp_path, "down")
    drive = nvm_gpu.open(tmp_path / "a.safetensors")
    for given, error, words in [
        ([], ValueError, "at least one row"),
        ([gate], TypeError, "must be a dict"),
        ([{"w": "0.gate"}], TypeError, r"a part is \(path, name\)"),
        ([{"w": []}], ValueError, "cannot be joined"),
        ([{"w": [gate, down]}], ValueError, "cannot be joined"),
        ([{"w": gate}, {"w": down}], ValueError, r"row 1 has .*uint8.*but row 0 has .*float32"),
        ([{"w": (tmp_path, "x")}], ValueError, "has no tensor"),
        ([{"w": (*down, 12)}], IndexError, "cannot take 12"),
        ([{"w": (*down, slice(None, None, 2))}], TypeError, "integer"),
        ([{"w": gate, "x": (drive, "0.up")}], ValueError, "all parts must be on it"),
    ]:
        with pytest.raises(error, match=words):
            Table.stack(given, cache="1MiB")
    with pytest.raises(ValueError, match="a row takes 5219 bytes"):
        Table.stack(rows, cache=5000)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["torch-cpu", "torch-gpu"])
def test_a_compiled_function_reads_slots_before_it_replaces_them(experts, device):
    backend, (tensors, rows) = Backend(device), experts
    torch, stack = backend.module, Table.stack(rows, cache=5219)

    def one(ids):
        slots = stack.acquire(ids)
        return stack.slots["both"][slots] * 2

    def both(first, second):
        return one(first) + one(second)

    def later(slots, ids):
        return stack.slots["both"][slots] * 2 + one(ids)

    whole, broken = torch.compile(one, fullgraph=True), torch.compile(both)
    for first, second in [(1, 2), (2, 7), (7, 7)]:
        ids, wanted = (
            backend.put(np.array([[first], [second]])),
            2 * tensors["both"][[first, second]],
        )
        assert np.allclose(backend.get(whole(ids[0])), wanted[0])
        assert np.allclose(backend.get(broken(*ids)), wanted.sum(0))
        found = torch.compile(later)(stack.acquire(ids[0]), ids[1])
        assert np.allclose(backend.get(found), wanted.sum(0))
    stack = Table.stack(rows[::-1], cache=5219)
    assert np.allclose(backend.get(whole(ids[0])), 2 * tensors["both"][11 - 7])


def test_a_graph_acquires_and_uses_rows(torch, experts):
    tensors, stack = experts[0], Table.stack(experts[1], cache="21KiB")
    ids, graph = torch.zeros(3, dtype=torch.int64, device="cuda"), torch.cuda.CUDAGraph()
    stack.acquire(ids)
    with torch.cuda.graph(graph):
        out = stack.slots["both"][stack.acquire(ids, check=False)]
    for first in range(10):
        ids.copy_(torch.arange(first, first + 3))
        graph.replay()
        assert np.array_equal(out.cpu().numpy(), tensors["both"][first : first + 3])
    stack.check()
