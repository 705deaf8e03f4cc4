"""Files as people bring them: a header is never data, and what we cannot read is named."""

import bz2
import gzip
import io
import json
import lzma
import pickle
import struct
import time
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save, save_file

import nvm_gpu
from nvm_gpu import Table

pytestmark = pytest.mark.filterwarnings("error")


def npz(save=np.savez, **arrays):
    save(file := io.BytesIO(), **arrays)
    return file.getvalue()


def zipped(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr(name, "x")
    return file.getvalue()


def vectors(array):
    return struct.pack("<II", *array.shape) + array.tobytes()


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_bytes(content)
        return tmp_path / name

    return write


@pytest.fixture(params=["npy", "safetensors", "npz", "ibin"])
def headed(request, npy, write, data):
    makers = {"safetensors": save({"w": data}), "npz": npz(w=data), "ibin": vectors(data)}
    return (
        npy(data) if request.param == "npy" else write(f"a.{request.param}", makers[request.param])
    )


def test_a_header_that_agrees_is_skipped(headed, data):
    for options in ({}, {"dtype": "i4", "shape": (300, 100)}, {"dtype": "i4", "shape": (-1, 100)}):
        table = Table.open(headed, **options)
        assert np.array_equal(table[:], data)
        assert np.array_equal(pickle.loads(pickle.dumps(table))[:], data)
        assert np.array_equal(Table.concat([headed, headed], **options)[300:], data)


def test_a_header_that_disagrees_is_data_with_a_warning_or_an_offset(headed):
    wanted = np.fromfile(headed, "f4", 200).reshape(2, 100)
    with pytest.warns(UserWarning, match=r"header that says int32 \(300, 100\)") as warned:
        assert Table.open(headed, dtype="f4", shape=(2, 100))[:].tobytes() == wanted.tobytes()
    assert warned[0].filename == __file__
    assert Table.open(headed, dtype="f4", shape=(2, 100), offset=0)[:].tobytes() == wanted.tobytes()


def test_a_list_of_shards_is_no_stripe(headed, write, npy, random):
    other = write(f"b{headed.suffix}", headed.read_bytes())
    for call in (Table.open, nvm_gpu.open):
        with pytest.raises(ValueError, match="help: Table.concat"):
            call([headed, other])
    data = random.integers(256, size=(512 << 10) - 128, dtype=np.uint8)
    units = np.fromfile(npy(data), np.uint8).reshape(2, 2, -1)
    stripe = [write(str(member), units[:, member].tobytes()) for member in (0, 1)]
    assert np.array_equal(Table.open(stripe, stripe=True)[:], data)


def test_raw_rows_that_only_resemble_a_header(write):
    data = np.array([[5, ord("{")], [0x8B1F, 0x280]])
    for rows in (data, data[::-1]):
        assert np.array_equal(
            Table.open(write("raw", rows.tobytes()), dtype="i8", shape=(-1, 2))[:], rows
        )
    assert Table.open(write("empty", b""), dtype="f4", shape=(-1, 4))[:].shape == (0, 4)


@pytest.mark.parametrize(("suffix", "dtype"), [("fbin", "f4"), ("u8bin", "u1"), ("I8BIN", "i1")])
def test_vector_files(write, data, suffix, dtype):
    content = vectors(data.astype(dtype))
    assert np.array_equal(Table.open(write(f"a.{suffix}", content))[:], data.astype(dtype))
    with pytest.raises(ValueError, match="truncated"):
        Table.open(write(f"a.{suffix}", content[:-1]))
    with pytest.raises(ValueError, match="but its header says"):
        Table.open(write(f"a.{suffix}", content + b"x"))


def test_members_of_an_npz_file(write, data):
    path = write("a.npz", npz(x=data, y=data[:, 0] * 0.5, words=np.array(["a"])))
    assert np.array_equal(Table.open(path, name="y")[:], data[:, 0] * 0.5)
    assert np.array_equal(Table.open(path, name="x")[:], data)
    with pytest.raises(ValueError, match="needs name= .* x, y, words"):
        Table.open(path)


def test_types_that_an_npy_file_cannot_name(npy, data, tmp_path):
    weights = (data % 100).astype(ml_dtypes.bfloat16)
    found = Table.open(npy(weights))[:]
    assert (found.dtype, found.tobytes()) == (weights.dtype, weights.tobytes())
    for kind in ("float8_e4m3fn", "float8_e5m2"):
        small = weights.astype(kind)
        with pytest.raises(ValueError, match="ml_dtypes\nhelp: .*dtype="):
            Table.open(npy(small))
        assert Table.open(npy(small), dtype=kind, shape=(-1, 100))[:].tobytes() == small.tobytes()
    Table.create(tmp_path / "new.npy", dtype="bfloat16", shape=(2, 3)).close()
    assert (Table.open(tmp_path / "new.npy").dtype, np.load(tmp_path / "new.npy").shape) == (
        "bfloat16",
        (2, 3),
    )


@pytest.mark.parametrize("lead", [b" ", b"\r\n\t", b" " * 1000, b" " * (0x088B1F - 58)], ids=len)
def test_white_space_before_a_safetensors_header(write, lead):
    text = lead + json.dumps({"w": {"dtype": "U8", "shape": [2], "data_offsets": [0, 2]}}).encode()
    assert Table.open(write("a", struct.pack("<Q", len(text)) + text + b"\5\6"))[1] == 6


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1\r\n", "Git LFS"),
        ("a.fbin", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        ("a.npy", b"<!DOCTYPE html>\n<html>", "web page"),
        ("a", b"GGUF\3\0\0\0", "GGUF"),
        *[("a.bin", pickle.dumps({"w": [1.0]}, protocol), "pickle") for protocol in (2, 3, 4, 5)],
        ("a.bin", pickle.dumps(np.ones(9), 2), "pickle"),
        ("a.bin", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "torch.save"),
        ("a.pt", zipped("archive/data.pkl"), "PyTorch archive"),
        ("a.zip", zipped("notes.txt"), "zip archive with no .npy"),
        ("a.npz", npz(np.savez_compressed, w=np.ones(9)), "compressed"),
        ("a.npz", npz(w=np.ones(9))[:-30], "truncated zip"),
        *[("a.npy", it.compress(b"rows"), "compressed") for it in (gzip, bz2, lzma)],
        ("a.npy.zst", b"\x28\xb5\x2f\xfd\0", "compressed with zstd"),
        ("a.fvecs", struct.pack("<if", 1, 0.5), "fvecs"),
        ("a", b"PAR1\x15", "Parquet"),
        ("a", b"ARROW1\0\0", "Arrow"),
        ("a.arrow", b"\xff\xff\xff\xff\x78\0\0\0", "Arrow"),
        ("a", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("a", struct.pack("<Q", 132_095_296) + b'{"w":', "132095296 bytes, and the format's limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_we_do_not_read_is_named(write, name, content, words):
    path = write(name, content)
    for call in (
        Table.open,
        nvm_gpu.tensors,
        nvm_gpu.numpy.load_file,
        lambda path: Table.concat([path]),
    ):
        # The second is for a format whose library is not installed.
        with pytest.raises((ValueError, nvm_gpu.UnsupportedError), match=words) as raised:
            call(path)
        assert "raw rows" not in str(raised.value)
    with pytest.warns(UserWarning, match=words):
        assert Table.open(path, dtype="u1", shape=(-1,))[:].tobytes() == content


def test_names_that_only_resemble_a_model_s(npy, data, tmp_path, monkeypatch):
    assert np.array_equal(Table.open(npy(data).rename(tmp_path / "rows.json"))[:], data)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "emu").mkdir()
    with pytest.raises(ValueError, match="emu has no .npy"):
        Table.open("emu")
    with pytest.raises(FileNotFoundError, match="manifest.json"):
        Table.open("stripe:manifest.json")


def test_each_version_of_a_file_has_its_own_header(tmp_path, data):
    path = tmp_path / "file"
    for version in (1, 2):
        save_file({f"{version}.{number}": data[:version] for number in range(20)}, path)
        time.sleep(0.03)
        assert {len(Table.open(path, name=name)) for name in nvm_gpu.tensors(path)} == {version}


def test_an_open_drive_gives_the_tables_of_the_header_that_it_has_now(tmp_path, data):
    path = tmp_path / "file"
    save_file({"old": data[:2]}, path)
    time.sleep(0.03)
    with nvm_gpu.open(path) as drive:
        assert len(Table.open(drive, name="old")) == 2
        with path.open("r+b") as file:
            file.write(save({"new": data[:2]}))
        assert len(Table.open(drive, name="new")) == 2
