"""On a GPU, against PyTorch's own results and on its streams."""

import os
import time

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Table

DTYPES = """bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64
    float8_e4m3fn float8_e5m2"""
# About 50 ms.
CYCLES = 100_000_000


def test_gather_equals_index_select(torch, tmp_path):
    torch.manual_seed(0)
    content = torch.randint(256, (16 << 20,), dtype=torch.uint8, device="cuda")
    content.cpu().numpy().tofile(tmp_path / "raw")
    drive, compared = nvm_gpu.open(tmp_path / "raw"), 0
    for size in (4, 8, 12, 64, 400, 512, 1000, 3072, 4096, 10_000, 65536):
        for name in DTYPES.split():
            dtype, offset, rows = getattr(torch, name), 136, (len(content) - 136) // size
            if size % dtype.itemsize:
                continue
            # Compared as bytes, since the floats have NaNs.
            source = content[offset:][: rows * size].view(rows, size)
            shape, margin = (rows, size // dtype.itemsize), 8 // dtype.itemsize
            table = Table.open(drive, dtype=dtype, shape=shape, offset=offset)
            for count in (0, 1, 1000):
                indices = torch.randint(rows, (count,), device="cuda").repeat(2)
                whole = torch.full((2 * count + 2, size + 16), 1, dtype=torch.uint8, device="cuda")
                wanted = whole.clone()
                wanted[1:-1, 8:-8] = torch.index_select(source, 0, indices)
                table.gather(indices, out=whole.view(dtype)[1:-1, margin:-margin])
                assert torch.equal(whole, wanted), (size, name, count)
                new = table.gather(indices)
                assert (new.dtype, new.device, len(new)) == (dtype, indices.device, 2 * count)
                assert torch.equal(new.view(torch.uint8), wanted[1:-1, 8:-8]), (size, name, count)
                compared += 1
    assert compared > 400


def test_the_embeddings_of_a_published_model(torch):
    path = os.environ.get("NVM_TEST_MODEL")
    if not path:
        pytest.skip("set NVM_TEST_MODEL to all-MiniLM-L6-v2's model.safetensors")
    from safetensors.torch import load_file

    name = "embeddings.word_embeddings.weight"
    weights, table = load_file(path)[name].cuda(), Table.open(path, name=name)
    assert (table.shape, table.dtype, bool(weights.any())) == ((30522, 384), "float32", True)
    for indices in (torch.randperm(30522, device="cuda"), torch.randint(30522, (99_999,)).cuda()):
        assert torch.equal(table.gather(indices), torch.index_select(weights, 0, indices))


@pytest.mark.parametrize("own_stream", [False, True])
def test_work_is_in_the_order_of_the_current_stream(torch, npy, data, own_stream):
    path, wanted = npy(data), torch.from_numpy(data).cuda()
    table, drive = Table.open(path), nvm_gpu.open(path)
    indices, out = torch.zeros(300, dtype=torch.int64, device="cuda"), torch.empty_like(wanted)
    drive.read_into(table.gather(indices, out))
    stream = torch.cuda.Stream() if own_stream else torch.cuda.default_stream()
    with torch.cuda.stream(stream):
        for attempt in range(2):
            indices.fill_(-1)
            torch.cuda._sleep(CYCLES)
            torch.arange(300, out=indices)
            doubled = table.gather(indices, check=False) * 2
            # The first time, loading PyTorch's kernels may wait for the stream.
            assert not (attempt and stream.query()), "the gather waited for its indices"
            assert torch.equal(doubled, wanted * 2)
            torch.cuda._sleep(CYCLES)
            out.zero_()
            assert torch.equal(drive.read_into(out, 128), wanted)
    table.check()


def test_unchecked_gathers_on_two_streams(torch, npy, data):
    table, wanted = Table.open(npy(data)), torch.from_numpy(data).cuda()
    batches = torch.randint(300, (20, 30_000), device="cuda")
    streams, results = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for number, indices in enumerate(batches):
        with torch.cuda.stream(streams[number % 2]):
            results.append(table.gather(indices, check=False))
    table.check()
    assert torch.equal(torch.stack(results), wanted[batches])


def test_libraries_mix_and_indices_may_be_on_the_cpu(torch, cupy, npy, data):
    table, out = Table.open(npy(data)), torch.empty(3, 100, dtype=torch.int32, device="cuda")
    with cupy.cuda.Stream(non_blocking=True):
        table.gather(cupy.arange(3), out)
    assert np.array_equal(out.cpu().numpy(), data[:3])
    for indices in (torch.tensor([5, 4, 3]), np.arange(3, 6)[::-1], [5, 4, 3]):
        for place in (out.zero_(), cupy.zeros((3, 100), np.int32)):
            assert np.array_equal(cupy.asarray(table.gather(indices, place)).get(), data[[5, 4, 3]])
    with pytest.raises(ValueError, match="index array is on GPU 0, but the output is on the CPU"):
        table.gather(cupy.arange(3), np.empty((3, 100), np.int32))
    pinned = torch.empty(3, 100, dtype=torch.int32).pin_memory()
    assert np.array_equal(table.gather(torch.arange(3), pinned).numpy(), data[:3])


def test_a_buffer_is_viewed_and_outlives_its_queues(torch):
    queues = nvm_gpu.open("emu").queues()
    buffer = queues.buffer(1000)
    with queues.launch(buffer, stream=torch.cuda.Stream()) as (_, argument):
        view = torch.from_dlpack(buffer)
    assert (view.data_ptr(), view.shape) == (argument["words"][0, 0], (1000,))
    del queues, buffer
    assert view.add_(1).sum() == 1000


def test_a_gather_that_waits_is_refused_in_a_capture(torch, npy, data):
    table, indices = Table.open(npy(data)), torch.arange(3, device="cuda")
    out = table.gather(indices)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        out.zero_()
        with pytest.raises(RuntimeError, match="CUDA graph"):
            table.gather(indices, out)
    assert np.array_equal(table.gather(indices).cpu().numpy(), data[:3])


@pytest.mark.parametrize("cache", [None, "1MiB"])
def test_a_table_may_be_dropped_during_another_capture(torch, npy, data, cache):
    tables, graph = [Table.open(npy(data), cache=cache)], torch.cuda.CUDAGraph()
    out = tables[0].gather(torch.arange(3, device="cuda"), check=False)
    out.add_(0)
    with torch.cuda.graph(graph):
        tables.clear()
        out.add_(1)
    graph.replay()
    assert np.array_equal(out.cpu().numpy(), data[:3] + 1)


def test_releasing_stale_pins_holds_up_no_gather_beside_a_long_kernel(torch, npy, random):
    data = random.integers(1 << 31, size=(4096, 256), dtype=np.int32)
    path, indices = npy(data), torch.tensor([0, 4095], device="cuda")
    # Half of it is read by commands, so its queues are there from the start.
    table, busy, own = Table.open(path, pin="2MiB"), torch.cuda.Stream(), torch.cuda.Stream()
    out = table.gather(indices)
    assert table.stats().pinned
    with torch.cuda.stream(busy):
        torch.cuda._sleep(60 * CYCLES)
    np.save(path, data + 1)
    with torch.cuda.stream(own):
        for _ in range(5):
            table.gather(indices, out)
            time.sleep(0.05)
    assert not busy.query()
    assert np.array_equal(out.cpu().numpy(), data[[0, 4095]] + 1)
