"""Queues and buffers for a caller's kernels."""

import gc
import os

import numpy as np
import pytest

import nvm_gpu

SOURCE = r"""
#include <nvm/device.cuh>
extern "C" __global__ void move(nvm::Drive drive, nvm::Buffer buffer, long long first, bool write) {
    const long long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (write) nvm::write(drive, first + i, 1, buffer, i * 512);
    else nvm::read(drive, first + i, 1, buffer, i * 512);
}"""


def test_the_headers_are_in_the_package():
    for name in ("device.cuh", "layout.h", "detail/wait.cuh"):
        assert os.path.isfile(os.path.join(nvm_gpu.include_dir(), "nvm", name))


def test_launches_and_buffers(simulator):
    drive = nvm_gpu.open("emu:size=1M")
    with pytest.raises(ValueError, match="path must be"):
        drive.queues(path="fast")
    with pytest.raises(ValueError, match="must not be zero"):
        drive.queues(requests=0)
    queues = drive.queues(path="staged", requests=64)
    buffer = queues.buffer(5000)
    view = np.from_dlpack(buffer)
    assert (queues.path, len(buffer)) == ("staged", 5000)
    with queues.launch(buffer) as (described, named):
        assert described["words"][0, 0] == 2048
        assert list(named["words"][0, :2]) == [view.ctypes.data, 5000]
        with pytest.raises(ValueError, match="in a launch already"), queues.launch():
            pass
    with pytest.raises(TypeError, match="or an Array, not ndarray"), queues.launch(view):
        pass
    del drive, queues, buffer
    gc.collect()
    assert view.tobytes() == bytes(5000)


def test_closed_queues_and_buffers_give_up_their_file(simulator, tmp_path):
    path = tmp_path / "file"
    path.write_bytes(bytes(4096))
    drive = nvm_gpu.open(path, writable=True)
    with drive.queues(path="staged", requests=32) as queues, queues.buffer("1KiB") as buffer:
        assert drive.info() == queues.info()
        assert (queues.info().path, buffer.size) == ("staged", 1024)
        drive.close()
        with pytest.raises(ValueError, match="another writer"):
            nvm_gpu.open(path, writable=True)
        with queues.launch(), pytest.raises(ValueError, match="in a launch"):
            queues.close()
    nvm_gpu.open(path, writable=True).close()
    with pytest.raises(ValueError, match="queues are closed"):
        queues.buffer(1)
    with pytest.raises(ValueError, match="buffer is closed"):
        np.from_dlpack(buffer)


def test_a_launch_waits_for_pytorch_s_stream_though_cupy_is_imported(cupy, torch):
    move = cupy.RawKernel(SOURCE, "move", options=("-std=c++17", f"-I{nvm_gpu.include_dir()}"))
    queues, stream = nvm_gpu.open("emu:error-lba=9").queues(), torch.cuda.Stream()
    buffer = queues.buffer(32 * 512)
    failure = pytest.raises(OSError, match="read at block 9 of emu failed")
    with torch.cuda.stream(stream), failure, queues.launch(buffer) as arguments:  # noqa: SIM117
        with cupy.cuda.Stream.from_external(stream):
            move.compile()
            torch.cuda._sleep(200_000_000)
            move((1,), (32,), (*arguments, np.int64(0), np.bool_(False)))
    assert stream.query()
    with queues.launch():
        pass


def test_a_gpu_that_is_not_there():
    with pytest.raises(RuntimeError, match="GPU 999"):
        nvm_gpu.open("emu").queues(999)


def test_a_raw_kernel_reads_writes_and_cannot_hide_a_failure(cupy):
    options = ("-std=c++17", f"-I{nvm_gpu.include_dir()}")
    move = cupy.RawKernel(SOURCE, "move", options=options)
    drive = nvm_gpu.open("emu:error-lba=9000,latency=20ms", writable=True)
    queues = drive.queues()
    buffer = queues.buffer(1024 * 512)
    with cupy.cuda.Stream(non_blocking=True):
        failure = pytest.raises(OSError, match="read at block 9000 of emu failed")
        with failure, queues.launch(buffer) as arguments:
            move((8,), (128,), (*arguments, np.int64(8500), np.bool_(False)))
        with queues.launch(buffer) as arguments:
            move((8,), (128,), (*arguments, np.int64(0), np.bool_(False)))
            move((8,), (128,), (*arguments, np.int64(2048), np.bool_(True)))
    wanted = np.arange(1, 1024 * 512, 8)
    assert np.array_equal(cupy.from_dlpack(buffer).view(np.int64).get(), wanted)
    assert np.array_equal(drive.read_into(np.empty_like(wanted), 2048 * 512), wanted)


@pytest.mark.filterwarnings("ignore:.*Grid size")
def test_a_numba_kernel_reads_writes_and_cannot_hide_a_failure(cupy):
    pytest.importorskip("numba_cuda")
    from numba import cuda

    from nvm_gpu.numba import flush, read, write

    @cuda.jit
    def move(drive, buffer, first, blocks, codes):
        i = cuda.grid(1)
        codes[i] = read(drive, first + i, blocks, buffer, i * 512)
        if codes[i] == 0:
            codes[i] = write(drive, 2048 + i, 1, buffer, i * 512) or flush(drive)

    drive = nvm_gpu.open("emu:error-lba=9000", writable=True)
    queues, codes = drive.queues(), cupy.ones(256, np.int32)
    buffer = queues.buffer(256 * 512)

    def run(first, blocks):
        with queues.launch(buffer) as arguments:
            move[2, 128](*map(cuda.to_device, arguments), first, blocks, codes)

    with pytest.raises(OSError, match="read at block 9000 of emu failed"):
        run(8900, 1)
    assert codes.nonzero()[0].tolist() == [100]
    with pytest.raises(ValueError, match="has no blocks"):
        run(0, 2**32 + 1)
    run(0, 1)
    wanted = np.arange(1, 256 * 512, 8)
    assert np.array_equal(drive.read_into(np.empty_like(wanted), 2048 * 512), wanted)
