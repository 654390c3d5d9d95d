import errno
import math
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext

import apsw
import pytest

from elements.errors import Halt, StoreError
from p2node._disk import APPLICATION_ID, FORMAT_VERSION, STORE_FILE, open_disk, syncer


def test_a_store_keeps_its_identity_and_counts_boots(tmp_path):
    folder = tmp_path / "odd ?#% name"
    with open_disk(folder) as first:
        assert (first.cluster_id, first.boot_count) == ("", 1)
        first.enter_cluster("c")
    with open_disk(folder) as second, open_disk(tmp_path / "other") as other, closing(second.open_reader()) as reader:
        assert (second.node_id, second.cluster_id, second.boot_count) == (first.node_id, "c", 2)
        assert other.node_id != first.node_id
        assert reader.execute("PRAGMA journal_mode").fetchall() == [("wal",)]


@pytest.mark.parametrize("patience", [0, math.inf], ids=["on a thread", "at once"])
def test_each_commit_is_synced_before_the_next_and_a_failed_sync_halts(tmp_path, monkeypatch, patience):
    def sync_data(descriptor):
        assert os.path.samestat(os.fstat(descriptor), os.stat(tmp_path / f"{STORE_FILE}-wal"))
        seen.append(reader.execute("PRAGMA schema_version").get)
        if len(seen) == 4:
            raise OSError(errno.EIO, "it broke")

    seen = []
    monkeypatch.setattr(syncer, "_SLOW_IN_A_ROW", patience)
    monkeypatch.setattr(syncer, "_sync_data", sync_data)
    with open_disk(tmp_path) as disk, closing(disk.open_reader()) as reader:
        store, first = disk.store, reader.execute("PRAGMA schema_version").get
        for number, sync in enumerate([store.start_sync, store.start_sync, store.sync, store.start_sync]):
            store.begin().execute(f"CREATE TABLE t{number} (x)")
            with pytest.raises(Halt, match="it broke") if number == 3 else nullcontext():
                sync()
                if number == 3:
                    store.finish_sync()
    assert seen == [first + 1, first + 2, first + 3, first + 4] and store.synced_commits == 3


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
    [("PRAGMA user_version = 3", "format version 3"), ("PRAGMA application_id = 0", "not a p2node")],
)
def test_a_newer_or_foreign_store_is_refused_untouched(tmp_path, change, cause):
    with open_disk(tmp_path) as disk:
        disk.store.connection.execute(change)
    before = (tmp_path / STORE_FILE).read_bytes()
    assert_refused(tmp_path, cause)
    assert (tmp_path / STORE_FILE).read_bytes() == before


def test_a_damaged_store_is_refused(tmp_path):
    (tmp_path / STORE_FILE).write_bytes(b"junk" * 1000)
    assert_refused(tmp_path, "not a database")


def test_the_store_is_private_in_any_folder(tmp_path):
    tmp_path.chmod(0o755)
    with open_disk(tmp_path):
        pass
    (tmp_path / STORE_FILE).chmod(0o644)
    with open_disk(tmp_path):
        assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}


def fill(disk):
    disk.store.connection.execute("CREATE TABLE t (v)")
    for number in range(5):
        disk.store.connection.execute("INSERT INTO t VALUES (?)", (f"row {number}. " * 3000,))


@pytest.mark.parametrize("seed", range(20))
def test_any_changed_byte_is_found(tmp_path, seed):
    with open_disk(tmp_path) as disk:
        fill(disk)
    data, rng = bytearray((tmp_path / STORE_FILE).read_bytes()), random.Random(seed)
    data[[20, 63, rng.randrange(100, len(data))][min(seed, 2)]] ^= 1 << rng.randrange(8)
    (tmp_path / STORE_FILE).write_bytes(data)
    with pytest.raises((StoreError, Halt), match=r"is damaged.*--join"), open_disk(tmp_path) as disk:
        try:
            disk.open_reader().execute("SELECT * FROM t").fetchall()
        except apsw.Error as error:
            raise Halt("the store failed") from error
    assert_refused(tmp_path, "is damaged")


@pytest.mark.parametrize(("place", "is_refused"), [(b"row 1", True), (b"row 4", False), (10, True), (17, True)])
def test_damage_in_the_write_ahead_log_is_told_from_a_torn_end(tmp_path, place, is_refused):
    with open_disk(tmp_path / "live") as disk:
        fill(disk)
        shutil.copytree(tmp_path / "live", killed := tmp_path / "killed")
    log = killed / f"{STORE_FILE}-wal"
    data = bytearray(log.read_bytes())
    data[place if isinstance(place, int) else data.index(place)] ^= 1
    log.write_bytes(data)
    for _ in range(2):
        if is_refused:
            assert_refused(killed, "is damaged.*write-ahead log")
        else:
            with open_disk(killed) as disk:
                assert disk.store.connection.execute("SELECT count(*) FROM t").get == 4


def format_1(folder):
    """With a plugin's table, as Python's own SQLite wrote it."""
    with closing(sqlite3.connect(folder / STORE_FILE, isolation_level=None)) as old:
        old.create_function("twice", 1, lambda value: value * 2, deterministic=True)
        old.create_collation("backwards", lambda a, b: (a < b) - (a > b))
        old.executescript(f"""
            PRAGMA journal_mode = WAL; PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 1;
            CREATE TABLE node_identity (node_id BLOB, cluster_id TEXT, boot_count INTEGER);
            INSERT INTO node_identity VALUES (x'07', 'c', 4);
            CREATE TABLE notes (x REAL, name COLLATE backwards);
            CREATE INDEX as_text ON notes (x || ''); CREATE INDEX doubled ON notes (twice(x), name);
            CREATE TABLE bare (x);
            INSERT INTO notes VALUES (1.0 / 3, 'a'), (2, 'b'); INSERT INTO bare (rowid, x) VALUES (70, zeroblob(8e6))
        """)


def assert_migrated(folder):
    with open_disk(folder) as disk:
        store = disk.store.connection
        assert (disk.node_id, disk.cluster_id, store.pragma("user_version")) == (7, "c", FORMAT_VERSION)
        assert store.pragma("checksum_verification") == "1"
        assert store.execute("SELECT x FROM notes INDEXED BY as_text WHERE x || '' = (1.0 / 3) || ''").get == 1 / 3
        assert store.execute("SELECT rowid, x FROM bare").get == (70, bytes(8_000_000))  # More than SQLite's cache.
    assert sorted(each.name for each in folder.iterdir()) == ["lock", STORE_FILE]


@pytest.mark.parametrize("step", ["_copy", "_reindex", "sync_file", "sync_folder"])
def test_a_migration_that_is_killed_starts_again(tmp_path, step):
    format_1(tmp_path)
    script = f"""if True:
        import os, pathlib, sys
        from p2node._disk import migration, open_disk
        step = migration.{step}
        migration.{step} = lambda *arguments: (step(*arguments), os._exit(9))
        open_disk(pathlib.Path(sys.argv[1])).__enter__()
    """
    assert subprocess.run([sys.executable, "-c", script, tmp_path]).returncode == 9
    assert_migrated(tmp_path)


def test_a_store_that_has_lost_all_its_bytes_is_not_taken_for_a_new_one(tmp_path):
    with open_disk(tmp_path):
        pass
    (tmp_path / STORE_FILE).write_bytes(b"")
    assert_refused(tmp_path, "is damaged")
