"""Data directories of format 1 whose nodes stopped in the middle of commits.

The last release of that format made the archive in its simulator. Three nodes each ran some of nine transactions, and
all crashed at the instant at which the third was acknowledged. Transaction B inserts six rows with `batch` B into
`t (k INTEGER PRIMARY KEY, batch, tag UNIQUE)`, and one into the LOCAL table `own (batch)`.
"""

import tarfile
from pathlib import Path

import pytest

import p2node
from p2node._backup.salvage import salvage
from p2node._backup.stores import open_stopped
from tests.p2node.backup.copies import quiet, read
from tests.p2node.processes import eventually

ACKNOWLEDGED = {0, 1, 3}


@pytest.fixture
def folders(tmp_path):
    with tarfile.open(Path(__file__).with_name("unfinished_1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return [tmp_path / f"n{number}" for number in range(3)]


def whole_batches(query):
    sizes = dict(query("SELECT batch, count(*) FROM t GROUP BY 1"))
    assert sizes.keys() >= ACKNOWLEDGED and set(sizes.values()) == {6}
    return sorted(sizes)


def test_each_has_unapplied_entries_and_a_prepared_transaction(folders):
    for folder in folders:
        with open_stopped(folder) as node:
            applied = {group: index for _, group, index in node.rows("applied")}
            assert node.connection.pragma("user_version") == 1
            assert any(index > applied[group] for _, group, index, *_ in node.rows("log"))
            assert any(kind == "prepared" for _, _, kind, *_ in node.rows("memo"))


def test_they_open_whole(folders, nodes):
    address = nodes.start("--data", folders[0]).address
    for folder in folders[1:]:
        nodes.start("--data", folder, "--join", address)
    with p2node.connect(address, autocommit=True) as db:
        eventually(lambda: db.execute("SELECT live, settled FROM p2_cluster").fetchone() == (3, 1))
        batches = whole_batches(db.execute)
        eventually(lambda: sorted(batch for (batch,) in db.execute("SELECT batch FROM own")) == batches)
        for batch in range(9):  # The index agrees with the table, and no lock is left.
            inserted = db.execute("INSERT OR IGNORE INTO t VALUES (?, NULL, ?)", (100 + batch, f"tag {batch * 10}"))
            assert inserted.rowcount == (batch not in batches)
        assert db.execute("DELETE FROM t").rowcount == 5 * len(batches) + 9


@pytest.mark.parametrize("given", [(0, 1, 2), (0, 1), (1, 2)])
def test_they_are_salvaged_whole_and_stay_untouched(folders, tmp_path, given):
    before = [(folder / "store.sqlite").read_bytes() for folder in folders]
    (file := tmp_path / "saved.db").touch()
    gaps = salvage([folders[number] for number in given], file, quiet).gaps
    assert gaps == [f"own lacks the rows of n{number}, whose data is not here" for number in {0, 1, 2} - {*given}]
    batches = whole_batches(lambda sql: read(file, sql))
    assert read(file, "SELECT batch FROM own ORDER BY 1") == [(batch,) for batch in batches if batch % 3 in given]
    assert [(folder / "store.sqlite").read_bytes() for folder in folders] == before
