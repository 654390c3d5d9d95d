"""Backups made from data directories, here the disks of simulated nodes that were all stopped at one instant."""

import re
from contextlib import closing
from itertools import combinations

import pytest

from dbops.model.positions import ordered_value
from p2node._backup.contents import BackupError
from p2node._backup.salvage import salvage
from p2node._backup.spans import _values
from p2node._disk import APPLICATION_ID, STORE_FILE, connect
from tests.dbops.clusters import cluster, settle
from tests.p2node.backup.copies import quiet, read, restore


def stop(sim, tmp_path, count):
    folders = []
    for number in range(count):
        host = sim._host(f"n{number}")
        host.crash()
        folders.append(tmp_path / host.address)
        folders[-1].mkdir()
        (folders[-1] / STORE_FILE).touch()
        with closing(connect(folders[-1] / STORE_FILE, is_writable=True)) as file:
            file.execute("PRAGMA synchronous = OFF")
            with file.backup("main", host._disk(), "main") as backup:
                backup.step()
            file.execute(f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = 1")  # Without checksums.
            file.execute("CREATE TABLE node_identity (node_id, cluster_id)")
            file.execute("INSERT INTO node_identity VALUES (?, 'c')", (host._identity.node_id.to_bytes(20),))
    return folders


def salvaged(folders, file):
    file.write_bytes(b"")
    return salvage(folders, file, quiet).gaps


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 20))])
def test_a_majority_of_copies_has_every_acknowledged_write_and_no_half_of_one(tmp_path, seed):
    sim, db = cluster(3, seed)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, batch)")
    insert = "INSERT INTO t SELECT ?1 * 10 + value, ?1 FROM json_each('[0, 1, 2, 3, 4, 5]')"
    sent = [sim.submit(f"n{batch % 3}", insert, (batch,)) for batch in range(12)]
    sim.run(until=lambda: sum(pending.done for pending in sent) > seed % 5)
    sim.run(0.002 * (seed // 5))
    acknowledged = {batch for batch, pending in enumerate(sent) if pending.done and not pending.error}
    assert acknowledged
    file = tmp_path / "saved.db"
    for folders in combinations(stop(sim, tmp_path, 3), 2):
        assert salvaged(folders, file) == []
        sizes = dict(read(file, "SELECT batch, count(*) FROM t GROUP BY 1"))
        assert acknowledged <= sizes.keys() and set(sizes.values()) == {6}


@pytest.mark.parametrize("settled", [0, 3])
def test_a_large_commit_that_was_partly_applied_comes_whole(tmp_path, monkeypatch, settled):
    monkeypatch.setattr("dbops.txn.slices.SLICE_BYTES", 100)
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 2)")
    sim.connect("n1").executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(400, 500)])
    db.execute("CREATE TABLE u (k INTEGER PRIMARY KEY) WITH (fragments = 2)")
    db.executemany("INSERT INTO u VALUES (?)", [(k,) for k in range(400)])
    sim.run(until=lambda: any(memo[2] == "staged" and memo[4][0] >= settled for memo in sim.table("n0", "db::memo")))
    file = tmp_path / "saved.db"
    assert salvaged(stop(sim, tmp_path, 3)[:2], file) == []
    assert read(file, "SELECT (SELECT count(*) FROM t), count(*) FROM u") == [(0, 400)]


@pytest.mark.parametrize(
    "after_s", [pytest.param(step / 50, marks=pytest.mark.soak if step != 5 else ()) for step in range(16)]
)
def test_rows_that_were_being_moved_come_once(tmp_path, after_s):
    sim, db = cluster(3, latency=(0.005, 0.02))
    db.execute("CREATE TABLE t (k) PARTITION BY RANGE (k)")
    db.executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(1500)])
    moves, file = sim.watch("db::commitAll"), tmp_path / "saved.db"
    sim.run(60, until=lambda: moves)
    sim.run(after_s)
    assert moves and salvaged(stop(sim, tmp_path, 3)[1:], file) == []
    assert read(file, "SELECT k FROM t ORDER BY k") == [(k,) for k in range(1500)]


def test_one_survivor_says_what_is_missing_and_what_may_be_stale(tmp_path):
    sim, db = cluster(3)
    db.executescript("""
        CREATE TABLE thin (k INTEGER PRIMARY KEY) PARTITION BY RANGE (k) WITH (replicas = 1);
        CREATE TABLE hashed (k PRIMARY KEY) WITH (replicas = 1);
        CREATE TABLE safe (k PRIMARY KEY, gone, twice AS (2 * k)); INSERT INTO safe VALUES (1, 0), (2, 0);
        ALTER TABLE safe DROP COLUMN gone; ALTER TABLE safe ADD COLUMN late DEFAULT 'x';
        CREATE TABLE born (v) LOCAL; INSERT INTO born VALUES (1.0); GRANT SELECT ON safe TO ann""")
    db.executemany("INSERT INTO thin VALUES (?)", [(k,) for k in range(1800)])
    sim.run(10)
    settle(sim, "n0")
    folders = stop(sim, tmp_path, 3)
    before = (folders[0] / STORE_FILE).read_bytes()
    gaps = salvaged(folders[:1], file := tmp_path / "saved.db")
    assert (folders[0] / STORE_FILE).read_bytes() == before
    text = "\n".join(gaps)
    for said in "schema may be stale", "born lacks the rows of n1", "safe may be stale", "hashed lacks about 33%":
        assert said in text
    ranges = re.findall(r"thin lacks the rows with (.*): no copy is here; look on n[12]", text)
    lost = {k for k in range(1800) if any(eval(bounds, {"k": k}) for bounds in ranges)}
    assert len(ranges) == 2 and {k for (k,) in read(file, "SELECT k FROM thin")} == set(range(1800)) - lost

    sim, db = cluster(1)
    assert gaps[-1] in restore(sim, file)
    assert sorted(db.execute("SELECT * FROM safe, born")) == [(1, 2, "x", 1.0), (2, 4, "x", 1.0)]
    assert db.execute("SELECT * FROM p2_grants").fetchall() == [("safe", "ann", "SELECT")]
    assert salvaged(folders, file) == [] and read(file, "SELECT count(*) FROM thin") == [(1800,)]
    for given, error in ([folders[0], folders[0]], "same node"), ([tmp_path], "not a data directory"):
        with pytest.raises(BackupError, match=error):
            salvaged(given, file)


@pytest.mark.soak
def test_rows_of_copies_that_differ_in_age_may_clash_and_are_kept(tmp_path):
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, u UNIQUE ON CONFLICT IGNORE) WITH (replicas = 1)")
    db.executemany("INSERT INTO t VALUES (?, ?)", [(k, k) for k in range(30)])
    (tmp_path / "early").mkdir()
    early = stop(sim, tmp_path / "early", 1)
    sim.restart("n0")
    settle(sim, "n0")
    sim.connect("n1", autocommit=True).executescript("UPDATE t SET u = NULL; UPDATE t SET u = (k + 1) % 30")
    gaps = salvaged(early + stop(sim, tmp_path, 3)[1:], file := tmp_path / "saved.db")
    assert "see p2_clashes_t" in gaps[-1]
    assert read(file, "SELECT k FROM t UNION ALL SELECT k FROM p2_clashes_t ORDER BY 1") == [(k,) for k in range(30)]


def test_positions_read_backwards():
    values = [None, -(2**63), 2**63 - 1, -1.5, 0, "it's\0", "", b"\0\1"]
    shown = ["NULL", str(-(2**63)), str(2**63 - 1), "-1.5", "0", "'it''s\0'", "''", "x'0001'"]
    assert list(_values(b"".join(ordered_value(value, "BINARY") for value in values))) == shown
