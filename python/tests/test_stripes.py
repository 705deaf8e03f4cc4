"""A list of files, or a manifest, is one drive."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from conftest import Backend

import nvm_gpu

UNIT = 128 << 10


@pytest.fixture
def rows(random: np.random.Generator, tmp_path: Path) -> np.ndarray:
    """Rows that straddle units, striped over the files 0, 1 and 2."""
    data = random.integers(256, size=(2, 3, UNIT), dtype=np.uint8)
    for member in range(3):
        (tmp_path / str(member)).write_bytes(data[:, member].tobytes())
    return data.reshape(-1)[: 260 * 3000].reshape(260, 3000)


def test_a_table_is_gathered_from_a_list(
    backend: Backend, rows: np.ndarray, tmp_path: Path
) -> None:
    members = [tmp_path / str(member) for member in range(3)]
    indices = np.arange(len(rows))[::-1].copy()
    with nvm_gpu.Table.open(members, stripe=True, dtype="uint8", shape=rows.shape) as table:
        assert np.array_equal(backend.get(table.gather(backend.put(indices))), rows[indices])


@pytest.mark.parametrize("name", [("0", "1", "2"), "stripe:list"])
def test_a_pickled_stripe_opens_in_another_directory(
    name: tuple[str, ...] | str, rows: np.ndarray, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    members = [{"type": "file", "path": str(member)} for member in range(3)]
    manifest = {"version": 1, "unit": UNIT, "size": 6 * UNIT, "members": members}
    (tmp_path / "list").write_text(json.dumps(manifest))
    monkeypatch.chdir(tmp_path)
    with nvm_gpu.open(name, stripe=True) as drive:
        pickled = pickle.dumps(drive)
    monkeypatch.chdir("/")
    with pickle.loads(pickled) as drive:
        assert np.array_equal(drive.read_into(np.empty_like(rows)), rows)


def test_bad_lists_are_refused(rows: np.ndarray, tmp_path: Path) -> None:
    with pytest.raises(ValueError, match="empty"):
        nvm_gpu.open([])
    with pytest.raises(ValueError, match="repeated"):
        nvm_gpu.open([tmp_path / "0", tmp_path / "0"], stripe=True)
    for opener in (nvm_gpu.open, nvm_gpu.Drive, nvm_gpu.Table.open):
        with pytest.raises(ValueError, match=r"Table\.concat.*stripe=True"):
            opener([tmp_path / "0", tmp_path / "1"])
    assert nvm_gpu.open(["emu:size=1M"] * 2).size == 2 << 20
    assert nvm_gpu.open([tmp_path / "0"]).size == 2 * UNIT
    with pytest.raises(TypeError):
        nvm_gpu.open([tmp_path / "0", 1])
