"""Gathers in CUDA graphs and under torch.compile."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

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


@pytest.mark.parametrize(
    "options", [{}, {"pin": "6MiB"}, {"pin": "1G"}, {"cache": "1MiB"}], ids=str
)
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
    assert ("pinned pages" in table.info().reason) == ("pin" in options)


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
    table = Table.open(path, pin="1G")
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


def test_deleted_graphs_give_their_memory_back_with_no_check(torch, npy, data):
    table, free = Table.open(npy(data[:, :4].copy())), []
    ids = torch.randint(300, (1_000_000,), device="cuda")
    out = table.gather(ids)
    for _ in range(30):
        graph, _ = captured(torch, lambda: table.gather(ids, out, check=False))
        graph.replay()
        torch.cuda.synchronize()
        free.append(torch.cuda.mem_get_info()[0])
    assert free[5] - free[-1] < 128 << 20


def test_a_check_leaves_another_capture_alone(torch, npy, data):
    table, ids = Table.open(npy(data)), torch.arange(3, device="cuda")
    first, _ = captured(torch, lambda: table.gather(ids, check=False))
    first.replay()
    second = torch.cuda.CUDAGraph()
    with ThreadPoolExecutor(1) as other, torch.cuda.graph(second):
        ids.add_(1)
        other.submit(table.check).result()
    second.replay()
    assert ids.tolist() == [1, 2, 3]


def test_a_stream_of_a_green_context(torch, npy, data):
    ids = torch.arange(3, device="cuda")
    context = torch.cuda.green_contexts.GreenContext.create(num_sms=16, device_id=0)
    torch.cuda.synchronize()
    with torch.cuda.stream(context.Stream()):
        rows = Table.open(npy(data)).gather(ids)
    assert np.array_equal(rows.cpu().numpy(), data[:3])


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


KERNELS = r"""
#include <nvm/array.cuh>
extern "C" __global__ void fetch(nvm::Drive drive, nvm::Array<int> counts, long long* ids) {
    long long word = 0;
    if (nvm::pread(drive, &word, 8, ids[threadIdx.x] * 512).ok()) ids[32 + threadIdx.x] = word;
    nvm::pread(drive, ids + 64 + threadIdx.x, 8, ids[threadIdx.x] * 512);
    counts.set(threadIdx.x, counts[threadIdx.x] + 1);
}"""


def test_a_caller_s_kernel_is_replayed_and_outlives_its_failure(torch, cupy):
    fetch = cupy.RawKernel(KERNELS, "fetch", options=("-std=c++17", f"-I{nvm_gpu.include_dir()}"))
    fetch.compile()
    drive = nvm_gpu.open("emu:size=1M,error-lba=900", writable=True)
    queues, ids = drive.queues(), torch.arange(100, 196, device="cuda")
    counts, before = queues.array("64K", size=128, writable=True), np.empty(32, np.int32)
    drive.read_into(before)

    def step():
        stream = cupy.cuda.Stream.from_external(torch.cuda.current_stream())
        with stream, queues.launch(counts, check=False) as arguments:
            fetch((1,), (32,), (*arguments, np.int64(ids.data_ptr())))

    graph, _ = captured(torch, step)
    ids[0] = 900
    graph.replay()
    with pytest.raises(OSError, match="read at block 900 of emu failed"):
        queues.check()
    ids[0] = 0x100
    for replays in (50, 100):
        for _ in range(50):
            ids[:32] += 1
            graph.replay()
        assert np.array_equal(drive.read_into(np.empty_like(before)), before + replays + 1)
        queues.check()
        assert torch.equal(ids[32:], ids[:32].repeat(2) * 512 + 1)
    queues.close()
    graph.replay()
    torch.cuda.synchronize()


@pytest.mark.parametrize("options", [{}, {"pin": "1G"}, {"cache": "1MiB"}], ids=str)
def test_scatters_and_gathers_of_shards_in_one_graph(torch, npy, options):
    paths = [npy(np.zeros((100, 25), np.int32), f"{number}.npy") for number in range(10)]
    table, model = Table.concat(paths, writable=True, **options), torch.zeros(1000, 25).int().cuda()
    ids, wrong = torch.arange(0, 900, 9, device="cuda"), torch.zeros((), device="cuda")
    table.gather(ids)

    def step():
        rows = table.gather(ids, check=False)
        wrong.add_((rows != model[ids]).sum())
        model[ids] += 1
        table.scatter(ids, rows + 1, check=False)
        wrong.add_((table.gather(ids, check=False) != model[ids]).sum())
        ids.add_(7).remainder_(1000)

    graph, _ = captured(torch, step)
    for _ in range(500):
        graph.replay()
    table.flush()
    table.check()
    assert wrong.item() == 0
    assert np.array_equal(np.concatenate([np.load(path) for path in paths]), model.cpu())


def test_ranges_that_change_from_one_replay_to_the_next(torch, tmp_path):
    drive = nvm_gpu.Drive.create(tmp_path / "file", "4M")
    data = torch.randint(256, (1 << 20,), dtype=torch.uint8, device="cuda")
    out, offsets = torch.empty_like(data), torch.arange(300, device="cuda") * 10_001
    lengths = torch.zeros_like(offsets)

    def step():
        drive.write_ranges(offsets, lengths, data, check=False)
        drive.read_ranges(offsets, lengths, out.zero_(), check=False)

    graph, _ = captured(torch, step)
    for longest in (1, 50, 3400, 10_000, 3400):
        total = lengths.random_(longest).sum().item()
        data.random_(256)
        graph.replay()
        if total > len(data):
            with pytest.raises(IndexError, match="does not fit"):
                drive.check()
        else:
            drive.check()
            assert torch.equal(out[:total], data[:total])
            assert not out[total:].any()
    with pytest.raises(ValueError, match="a CUDA graph"):
        drive.resize(0)
    with pytest.raises(ValueError, match="that a CUDA graph writes"):
        Table.open(drive, dtype="uint8", shape=(-1, 512), cache="1M").gather(offsets[:1])
