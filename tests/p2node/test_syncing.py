import errno
import fcntl
import os

import pytest

from p2node._keys.issuing import found
from p2node._syncing import sync_file, sync_folder


@pytest.fixture
def synced(monkeypatch):
    inodes = []
    monkeypatch.delattr(fcntl, "F_FULLFSYNC", raising=False)
    monkeypatch.setattr(os, "fsync", lambda descriptor: inodes.append(os.fstat(descriptor).st_ino))
    return inodes


def test_new_keys_are_synced_with_every_folder_that_names_them(tmp_path, synced):
    found(tmp_path / "new" / "keys")
    assert {path.stat().st_ino for path in (tmp_path, *tmp_path.rglob("*"))} == set(synced)


def test_a_full_sync_is_used_where_there_is_one(tmp_path, synced, monkeypatch):
    commands = []
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: commands.append(command))
    sync_file(tmp_path)
    assert (commands, synced) == ([51], [])


def test_a_folder_that_cannot_be_synced_is_no_error_but_a_failing_disk_is(tmp_path, synced, monkeypatch):
    def fail(_):
        raise OSError(codes.pop(), "no")

    codes = [errno.EIO, errno.EINVAL]
    monkeypatch.setattr(os, "fsync", fail)
    sync_folder(tmp_path)
    with pytest.raises(OSError, match="no"):
        sync_folder(tmp_path)
