"""Gathers in CUDA graphs and under torch.compile."""

import gc
import time

import numpy as np
import pytest
from conftest import blocks_of

import nvm_gpu
from nvm_gpu import Table


def captured(torch, step):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()
    return graph, result


@pytest.mark.parametrize("options", [{}, {"pin": "6MiB"}, {"cache": "1MiB"}], ids=str)
def test_ten_thousand_decode_steps(torch, npy, random, options):
    data = random.integers(1 << 31, size=(8000, 256), dtype=np.int32)
    table, whole = Table.open(npy(data), **options), torch.from_numpy(data).cuda()
    ids, wrong = torch.arange(16, device="cuda"), torch.zeros((), dtype=torch.int64, device="cuda")
    steps = torch.zeros_like(wrong)

    def step():
        rows = table.gather(ids, check=False)
        wrong.add_((rows != whole[ids]).sum())
        ids.copy_((rows[:, 0] + steps.add_(1)) % len(data))

    # Nothing has gathered before the capture.
    graph, _ = captured(torch, step)
    for _ in range(10_000):
        graph.replay()
    table.check()
    assert (steps.item(), wrong.item()) == (10_000, 0)
    assert sum(table.stats()[:3]) == 10_000 * 16 * 1024
    assert (table.stats().drive > 0) == ("pin" in options)


@pytest.mark.parametrize("count", [32, 10_000])
@pytest.mark.parametrize(
    ("fault", "index", "error"),
    [("error-lba=9", 9, OSError), ("drop=10", 0, TimeoutError), ("seed=1", -1, IndexError)],
)
def test_a_graph_replays_rightly_after_its_failure(torch, count, fault, index, error):
    table = blocks_of(f"size=1G,{fault}", timeout=1)
    good = torch.arange(100, 100 + 20 * count, 20, device="cuda")
    ids = good.clone()
    graph, rows = captured(torch, lambda: table.gather(ids, check=False))
    ids[3] = index
    graph.replay()
    with pytest.raises(error):
        table.check()
    for _ in range(3):
        ids.copy_(good.add_(1))
        graph.replay()
        table.check()
        assert torch.equal(rows[:, 0], good * 512 + 1)


def test_replays_follow_a_changed_file_and_check_reports_it(torch, npy, data):
    path, ids = npy(data), torch.arange(3, device="cuda")
    table = Table.open(path)
    graph, rows = captured(torch, lambda: table.gather(ids, check=False))
    graph.replay()
    table.check()
    assert table.stats().drive == 0
    np.save(path, data + 1)
    time.sleep(0.5)
    graph.replay()
    assert np.array_equal(rows.cpu().numpy(), data[:3] + 1)
    with pytest.raises(ValueError, match="has changed, so replays"):
        table.check()
    deadline = time.monotonic() + 20
    while not table.stats().pinned:
        assert time.monotonic() < deadline
        table.check()
    graph.replay()
    assert np.array_equal(rows.cpu().numpy(), data[:3] + 1)


def test_a_graph_keeps_its_drive_open_until_it_is_destroyed(torch, npy, data):
    path, ids = npy(data), torch.arange(3, device="cuda")
    with nvm_gpu.open(path, writable=True, pin=0) as drive, Table.open(drive) as table:
        graph, rows = captured(torch, lambda: table.gather(ids, check=False))
    graph.replay()
    assert np.array_equal(rows.cpu().numpy(), data[:3])
    with pytest.raises(ValueError, match="another writer"):
        nvm_gpu.open(path, writable=True)
    del graph
    gc.collect()
    torch.cuda.synchronize()
    nvm_gpu.open(path, writable=True).close()


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_torch_compile_takes_a_gather_whole(torch, npy, data, mode):
    table, whole = Table.open(npy(data)), torch.from_numpy(data).cuda()
    whole[7] = 0

    @torch.compile(fullgraph=True, mode=mode)
    def step(ids):
        return table.gather(ids + 1, padding_index=7) // 2

    for _ in range(5):
        ids = torch.randint(20, (4, 8), device="cuda")
        assert torch.equal(step(ids), whole[ids + 1] // 2)
    # A replay does not wait, so its failure is left for the check.
    with pytest.raises(IndexError):
        [step(ids + 300), table.check()]
