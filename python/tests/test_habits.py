"""What users of arrays try without reading the manual."""

import array
import mmap

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Table

KEYS = np.s_[3, -1, np.int64(3), 2:5, -3:, ::-7, 5:2, ..., [4, -4], [], [[1], [2]]]
KEYS += (
    (),
    np.s_[3, 4],
    np.s_[:2, 5:9],
    np.s_[[1, 2], -1],
    np.s_[..., 7],
    np.s_[..., :1, 2],
    np.s_[1, None],
)


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_a_key_means_what_it_does_for_numpy(npy, data, key):
    found = Table.open(npy(data))[key]
    assert (type(found), np.shape(found)) == (type(data[key]), data[key].shape)
    assert np.array_equal(found, data[key])


def test_index_arrays_and_masks_keep_their_library(backend, npy, data):
    table = Table.open(npy(data))
    for key in (np.array([[5, -1], [-100, 0]], np.int8), data[:, 0] % 3 == 0):
        found = table[backend.put(key), 2:4]
        assert type(found) is type(backend.put(key))
        assert np.array_equal(backend.get(found), data[key, 2:4])
    with pytest.raises(IndexError, match="index -301, at position 1"):
        table[backend.put(np.array([0, -301]))]


def test_a_table_is_a_sequence(npy, data):
    table = Table.open(npy(data[:5]))
    assert np.array_equal(list(table), data[:5])
    assert np.array_equal(np.asarray(table), data[:5])
    for key, error in [
        (5, IndexError),
        (-6, IndexError),
        (1.0, TypeError),
        ("a", TypeError),
        (True, TypeError),
        ([True], IndexError),
        (np.s_[:, [1]], TypeError),
    ]:
        with pytest.raises(error):
            table[key]


def test_outputs_that_have_the_buffer_protocol(npy, data):
    drive = nvm_gpu.open(npy(data))
    for out in (
        bytearray(8),
        memoryview(bytearray(9))[1:],
        array.array("i", [0, 0]),
        mmap.mmap(-1, 8),
    ):
        assert drive.read_into(out, 128) is out
        assert bytes(out) == data.tobytes()[:8]
    out = array.array("i", [0] * 100)
    assert Table.open(drive).gather(7, out).tolist() == data[7].tolist()
    assert drive.read_ranges([1, 2], [1, 4], bytearray(5)) == b"NUMPY"
    with pytest.raises(ValueError, match="read-only"):
        drive.read_into(b"12345678")


@pytest.mark.parametrize(
    ("size", "value"),
    [
        ("1.5K", 1536),
        ("2e3", 2000),
        ("1_000", 1000),
        ("3 KiB", 3072),
        (2e3, 2000),
        (0.3 * 4096, 1228),
        (np.float32(8), 8),
    ],
)
def test_sizes_as_people_write_them(tmp_path, size, value):
    assert nvm_gpu.Drive.create(tmp_path / "new", size).size == value


@pytest.mark.parametrize("size", ["1.5", "1,5K", "", 0.5, -1.0, float("nan"), float("inf"), 1e30])
def test_what_is_no_size(tmp_path, size):
    with pytest.raises(ValueError, match="size"):
        nvm_gpu.Drive.create(tmp_path / "new", size)
