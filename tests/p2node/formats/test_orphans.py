"""A data directory and a backup of format 1, whose release did not enforce foreign keys.

child (id INTEGER PRIMARY KEY, parent REFERENCES parent ON DELETE CASCADE, note)    rows for parents 1, 2 and 3
own (id INTEGER PRIMARY KEY, parent REFERENCES parent) LOCAL                        rows for parents 1 and 2
stray (id INTEGER PRIMARY KEY, gone REFERENCES gone)                                one row; there is no `gone`
parent (id INTEGER PRIMARY KEY)                                                     1 and 3
"""

import tarfile
from pathlib import Path

import pytest

import p2node
from tests.p2node.processes import cli

BACKED_UP_AT = "127.0.0.1:45969"


@pytest.mark.parametrize("source", ["data", "backup"])
def test_stored_orphans_stay_and_are_found_and_no_new_one_is_made(nodes, source):
    with tarfile.open(Path(__file__).with_name("orphans_1.tar.xz")) as archive:
        archive.extractall(nodes.folder, filter="data")
    address = nodes.start("--data", nodes.folder / source).address
    if source == "backup":
        cli("restore", nodes.folder / "backup.db", "--node", address, "--move-node", f"{BACKED_UP_AT}={address}")
    with p2node.connect(address, autocommit=True) as db:
        orphans = [("child", 2, "parent", 0), ("own", 2, "parent", 0), ("stray", 1, "gone", 0)]
        assert sorted(db.execute("PRAGMA foreign_key_check")) == orphans
        with pytest.raises(p2node.IntegrityError):
            db.execute("INSERT INTO child VALUES (4, 2, NULL)")
        with pytest.raises(p2node.OperationalError, match=r"no such table: main\.gone"):
            db.execute("INSERT INTO stray VALUES (2, 1)")
        db.executescript("""
            UPDATE child SET note = 'kept'; DELETE FROM parent WHERE id = 3;
            ALTER TABLE own ADD COLUMN more; INSERT INTO own VALUES (3, 1, NULL)""")
        assert db.execute("SELECT * FROM child ORDER BY id").fetchall() == [(1, 1, "kept"), (2, 2, "kept")]
        assert sorted(db.execute("PRAGMA foreign_key_check")) == orphans
