"""A save keeps who may use the file, and never lets anyone more in."""

import os
import struct
import tempfile
from pathlib import Path

import pytest
from conftest import run_program

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to be other users")

OWNER, SAVER, TEAM, GUEST = 54001, 54002, 54321, 54003
ACCESS, DEFAULT = "system.posix_acl_access", "system.posix_acl_default"
SAVE = """
import os, sys
import numpy as np
from nvm_gpu.numpy import save_file

user, *groups = map(int, sys.argv[2:])
os.setgroups(groups), os.setgid(user), os.setuid(user)
save_file({"w": np.ones(2)}, sys.argv[1])
"""


def access_list(guest):
    """The owner and the group may write, the guest has those rights, and all others may read."""
    entries = [(1, 6, -1), (2, guest, GUEST), (4, 6, -1), (0x10, 6, -1), (0x20, 4, -1)]
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *it) for it in entries)


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        os.chmod(folder, 0o777)
        Path(folder, "file").touch()
        os.chown(Path(folder, "file"), OWNER, TEAM)
        yield Path(folder, "file")


def saved_by(path, *ids):
    ended = run_program(SAVE, path, *ids)
    assert (ended.returncode, ended.stderr) == (0, "")
    found = path.stat()
    return found.st_uid, found.st_gid, found.st_mode & 0o777


def set_list(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip("this file system has no access lists")


@pytest.mark.parametrize(
    ("ids", "mode", "wanted"),
    [
        ([0], 0o440, (OWNER, TEAM, 0o440)),
        ([SAVER, TEAM], 0o660, (SAVER, TEAM, 0o660)),
        ([SAVER], 0o664, (SAVER, SAVER, 0o644)),
        ([SAVER], 0o604, (SAVER, SAVER, 0o600)),
    ],
)
def test_the_owner_the_group_and_the_mode(path, ids, mode, wanted):
    path.chmod(mode)
    assert saved_by(path, *ids) == wanted


def test_the_access_list_is_kept_or_else_nobody_is_let_in(path):
    set_list(path, ACCESS, access_list(guest=0))
    assert saved_by(path, SAVER, TEAM) == (SAVER, TEAM, 0o664)
    assert os.getxattr(path, ACCESS) == access_list(guest=0)
    assert saved_by(path, OWNER) == (OWNER, OWNER, 0o600)


def test_the_folder_s_list_does_not_reach_a_file_that_had_none(path):
    path.chmod(0o660)
    set_list(path.parent, DEFAULT, access_list(guest=6))
    assert saved_by(path, 0) == (OWNER, TEAM, 0o660)
    assert ACCESS not in os.listxattr(path)
