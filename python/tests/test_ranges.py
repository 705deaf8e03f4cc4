"""Batches of byte ranges."""

import numpy as np
import pytest

import nvm_gpu

SIZE = 1_000_003


@pytest.fixture
def content(tmp_path, random):
    content = random.integers(256, size=SIZE, dtype=np.uint8)
    content.tofile(tmp_path / "file")
    return content


@pytest.fixture
def drive(tmp_path, content):
    with nvm_gpu.open(tmp_path / "file", writable=True) as drive:
        yield drive


def joined(content, offsets, lengths):
    return np.concatenate([content[at : at + n] for at, n in zip(offsets, lengths, strict=True)])


@pytest.mark.parametrize("pin", [0, None])
@pytest.mark.parametrize("count", [1, 33, 256, 257, 9000])
def test_ranges_follow_each_other(backend, tmp_path, content, random, count, pin):
    lengths = random.choice([0, 1, 7, 200, 513], size=count).astype(np.int32)
    lengths[random.integers(count)] = 70_001
    offsets = random.integers(SIZE - lengths + 1)
    offsets[-1] = SIZE - lengths[-1]
    drive = nvm_gpu.open(tmp_path / "file", pin=pin)
    found = drive.read_ranges(backend.put(offsets), backend.put(lengths))
    assert np.array_equal(backend.get(found), joined(content, offsets, lengths))


def test_places_and_one_length_touch_no_other_byte(backend, drive, content):
    out = backend.put(np.full(10, -1, np.int16))
    assert drive.read_ranges([5, 1021], 6, out, places=[13, 2]) is out
    wanted = np.full(20, 255, np.uint8)
    wanted[13:19], wanted[2:8] = content[5:11], content[1021:1027]
    assert backend.get(out).tobytes() == wanted.tobytes()


def test_more_bytes_than_the_drive_has_and_none(backend, drive, content):
    found = drive.read_ranges(backend.put(np.zeros(3, np.int64)), SIZE)
    assert np.array_equal(backend.get(found), np.tile(content, 3))
    assert len(drive.read_ranges(backend.put(np.array([-1])), 0)) == 0
    assert len(drive.read_ranges(backend.put(np.zeros(0, np.int64)), 5)) == 0


@pytest.mark.parametrize("count", [3, 700])
@pytest.mark.parametrize(
    ("offset", "length", "place", "words"),
    [
        (SIZE - 1, 2, None, f"from byte {SIZE - 1}, is not within the drive's {SIZE}"),
        (-1, 2, None, "from byte -1, is not within"),
        (0, -3, None, "has the negative length -3"),
        (0, 999, None, "of 999 bytes at place .* does not fit the array's 1000"),
        (0, 2, 999, "at place 999, does not fit"),
        (0, 2, -1, "at place -1, does not fit"),
    ],
)
def test_one_bad_range_stops_all(backend, drive, content, count, offset, length, place, words):
    offsets, lengths, places = np.arange(count), np.ones(count, np.int64), np.arange(count)
    offsets[-1], lengths[-1], places[-1] = offset, length, place or 0
    lists = backend.put(offsets), backend.put(lengths)
    array = backend.put(np.zeros(1000, np.uint8))
    for call in (drive.read_ranges, drive.write_ranges):
        with pytest.raises(IndexError, match=f"range {count - 1}.*{words}"):
            call(*lists, array, places=place and backend.put(places))
    assert not backend.get(array).any()
    assert np.array_equal(drive.read_into(np.empty_like(content)), content)


def test_an_unchecked_failure_waits_for_check(kernels, drive):
    out = kernels.put(np.zeros(8, np.uint8))
    drive.read_ranges([SIZE], 8, out, check=False)
    with pytest.raises(IndexError, match="range 0"):
        drive.check()
    drive.write_ranges([SIZE], 8, out, check=False)
    with pytest.raises(IndexError, match="range 0"):
        drive.flush()
    drive.check()


def test_written_ranges_that_share_blocks_all_arrive(backend, drive, content, random):
    edges = np.unique(np.concatenate([random.integers(30_000, size=1500), [200_001, SIZE]]))
    chosen = random.permutation(len(edges) - 1)[:1000]
    chosen = np.union1d(chosen, [len(edges) - 2])[::-1]
    offsets, lengths = edges[chosen], np.diff(edges)[chosen]
    new = ~content
    drive.write_ranges(
        backend.put(offsets), backend.put(lengths), backend.put(joined(new, offsets, lengths))
    )
    for at, length in zip(offsets, lengths, strict=True):
        content[at : at + length] = new[at : at + length]
    assert np.array_equal(np.fromfile(drive.name, np.uint8), content)


def test_lists_that_make_no_sense(drive):
    out = np.zeros(8, np.uint8)
    for arguments, error, words in [
        (([0, 1], [1], out), ValueError, "2 offsets, but 1 lengths"),
        (([0.5], [1], out), TypeError, "offsets must be integers"),
        (([0], None, out), TypeError, "lengths must be integers"),
        (([0], [1], out[::2]), ValueError, "not contiguous"),
        (([0], [1 << 60]), IndexError, "not within the drive"),
    ]:
        with pytest.raises(error, match=words):
            drive.read_ranges(*arguments)
