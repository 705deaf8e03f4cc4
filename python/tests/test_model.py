"""Our reads and writes, mixed at random with another process's, against a model of the files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nvm_gpu
from nvm_gpu import Table

PAGE, ROW, FILE_ROWS = 4096, 512, 64
FILE_BYTES = ROW * FILE_ROWS
SEEDS = range(*map(int, os.environ.get("NVM_TEST_SEEDS", "7..8").split("..")))
TIERS = {
    "lists": {},
    "direct": {"page_cache": "bypass"},
    "pinned": {"pin": "1G"},
    "cached": {"cache": "1MiB"},
    "cached-pinned": {"cache": "16KiB", "pin": "1G"},
}


@pytest.fixture
def other():
    """Has another process make a change, and waits for that."""
    command = [sys.executable, Path(__file__).with_name("other_writer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:

        def ask(*request):
            print(json.dumps(request), file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        yield ask


class Game:
    """A table, the model of its files, and the reasons for which a call may now fail."""

    def __init__(self, backend, folder, count, options, other, seed):
        self.backend, self.options, self.other = backend, options, other
        self.random = np.random.default_rng([seed, count])
        self.model = self.random.integers(255, size=(count, FILE_BYTES), dtype=np.uint8)
        self.rows = self.model.reshape(-1, ROW)
        self.paths = [str(folder / str(number)) for number in range(count)]
        for path, content in zip(self.paths, self.model, strict=True):
            content.tofile(path)
        self.log, self.answered = [], 0
        self.open()

    def open(self):
        options = {"dtype": "uint8", "shape": (-1, ROW), "offset": 0, **self.options}
        if len(self.paths) == 1:
            self.table = Table.open(self.paths[0], **options)
        else:
            self.table = Table.concat(self.paths, **options)
        self.reads_may_fail = self.writes_may_fail = False

    def close(self):
        try:
            self.table.close()
        except nvm_gpu.Error:
            assert self.writes_may_fail, " ".join(self.log)

    def reopen(self):
        self.close()
        self.open()

    def indices(self):
        """Rows of the files that change. They repeat, so that caches and pins come to hold them."""
        return self.random.permutation(min(len(self.rows), 2 * FILE_ROWS))[:48]

    def gather(self):
        indices = self.indices()
        try:
            found = self.backend.get(self.table.gather(self.backend.put(indices)))
        except nvm_gpu.Error:
            assert self.reads_may_fail, " ".join(self.log)
            return self.reopen()
        assert np.array_equal(found, self.rows[indices]), " ".join(self.log)
        self.answered += 1

    def scatter(self):
        if not self.options["writable"]:
            return self.gather()
        indices = self.indices()[:5]
        rows = self.random.integers(255, size=(5, ROW), dtype=np.uint8)
        # On a GPU's backend, half of these come from the CPU. Half of all are not waited for.
        put = self.backend.put if self.random.integers(2) else np.asarray
        for attempt in range(2):
            try:
                self.table.scatter(put(indices), put(rows), check=bool(self.random.integers(2)))
                self.table.check()
                break
            except nvm_gpu.Error:
                assert attempt == 0
                assert self.reads_may_fail or self.writes_may_fail, " ".join(self.log)
                self.reopen()
        self.rows[indices] = rows

    def pick_file(self):
        return int(self.random.integers(min(len(self.paths), 2)))

    def write(self, how):
        number, byte = self.pick_file(), int(self.random.integers(255))
        offset = int(self.random.integers(FILE_BYTES // PAGE - 1)) * PAGE
        self.other(how, self.paths[number], offset, 2 * PAGE, byte)
        self.model[number, offset : offset + 2 * PAGE] = byte
        self.reads_may_fail |= "cache" in self.options

    def truncate(self):
        number, size = self.pick_file(), int(self.random.integers(FILE_BYTES))
        self.other("unmap")
        self.other("truncate", self.paths[number], size)
        if self.random.integers(2):
            last = self.backend.put(np.array([(number + 1) * FILE_ROWS - 1]))
            with pytest.raises(nvm_gpu.Error):
                self.table.gather(last)
        self.other("truncate", self.paths[number], FILE_BYTES)
        self.model[number, size:] = 0
        self.writes_may_fail = True
        # A large set reads a renamed file through its mapping, which a truncation can break.
        self.reads_may_fail |= "cache" in self.options or len(self.paths) > 32

    def rename(self):
        number = self.pick_file()
        self.other("unmap")
        self.other("rename", self.paths[number], self.paths[number] + "+")
        self.paths[number] += "+"
        self.writes_may_fail |= len(self.paths) > 32
        self.reads_may_fail |= len(self.paths) > 32 and "cache" in self.options

    def play(self, steps):
        moves = {
            how: lambda how=how: self.write(how)
            for how in ("buffered", "direct", "mapped", "mapped_for_good")
        }
        moves.update(unmap=lambda: self.other("unmap"), truncate=self.truncate, rename=self.rename)
        moves.update(scatter=self.scatter, scatter_again=self.scatter, reopen=self.reopen)
        for name in self.random.choice(list(moves), steps):
            self.log.append(str(name))
            moves[name]()
            self.gather()
            self.gather()
        self.close()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("count", [1, pytest.param(3, marks=pytest.mark.slow), 40])
@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize("backend", ["numpy", "simulator", "torch-gpu"], indirect=True)
def test_every_call_gives_the_newest_bytes_or_has_a_reason_to_fail(
    backend, tier, count, writable, seed, disk, other, monkeypatch
):
    if not backend.has_kernels and tier not in ("lists", "direct"):
        pytest.skip("the CPU has no cache and no pins")
    if not writable:
        # The simulator's pins then keep old pages, as a GPU's can.
        monkeypatch.setenv("NVM_TEST_GPU_IS", "stale")
    game, steps = Game(backend, disk, count, {**TIERS[tier], "writable": writable}, other, seed), 40
    game.play(steps)
    assert game.answered >= steps
    assert np.array_equal([np.fromfile(path, np.uint8) for path in game.paths], game.model)
