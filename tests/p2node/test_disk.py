import sqlite3
from contextlib import closing

import pytest

from elements.errors import StoreError
from p2node._disk import STORE_FILE, open_disk


def test_a_store_keeps_its_identity_and_counts_boots(tmp_path):
    folder = tmp_path / "odd ?#% name"
    with open_disk(folder) as first:
        assert (first.cluster_id, first.boot_count) == ("", 1)
        first.enter_cluster("c")
    with open_disk(folder) as second, open_disk(tmp_path / "other") as other, closing(second.open_reader()) as reader:
        assert (second.node_id, second.cluster_id, second.boot_count) == (first.node_id, "c", 2)
        assert other.node_id != first.node_id
        assert second.store.connection.execute("PRAGMA synchronous").fetchall() == [(2,)]
        assert reader.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


def test_without_a_folder_nothing_is_left(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with open_disk(None) as disk:
        assert not disk.store.is_durable and list(tmp_path.iterdir())
    assert not list(tmp_path.iterdir())


def assert_refused(folder, cause):
    with pytest.raises(StoreError, match=cause), open_disk(folder):
        pass


def test_a_folder_in_use_is_refused(tmp_path):
    with open_disk(tmp_path):
        assert_refused(tmp_path, "in use")
    assert_refused(tmp_path / STORE_FILE, "it is a file")


@pytest.mark.parametrize(
    ("change", "cause"),
    [("PRAGMA user_version = 2", "format version 2"), ("PRAGMA application_id = 0", "not a p2node")],
)
def test_a_newer_or_foreign_store_is_refused_untouched(tmp_path, change, cause):
    with open_disk(tmp_path), closing(sqlite3.connect(tmp_path / STORE_FILE)) as connection:
        connection.execute(change)
    before = (tmp_path / STORE_FILE).read_bytes()
    assert_refused(tmp_path, cause)
    assert (tmp_path / STORE_FILE).read_bytes() == before


def test_a_damaged_store_is_refused(tmp_path):
    (tmp_path / STORE_FILE).write_bytes(b"junk" * 1000)
    assert_refused(tmp_path, "not a database")
