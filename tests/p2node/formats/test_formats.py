"""What later releases must keep: every stored format opens, and the bundled rules' messages change only knowingly.

A new format version adds an archive here, made by running this file as a module, and keeps the older ones.
"""

import hashlib
import sqlite3
import tarfile
import tempfile
from contextlib import closing
from pathlib import Path

import pytest

import chord
import dbops
import p2node
from elements.codec import MAX_FRAME_BYTES, Encoder, decode
from elements.strand.sinks import Send
from elements.values import Fact
from p2node._disk import FORMAT_VERSION, STORE_FILE
from p2node._programs import shared_program
from tests.p2node.processes import Nodes, cli, eventually

HERE = Path(__file__).parent
SCRIPT = """
    CREATE TABLE hashed (k TEXT COLLATE NOCASE PRIMARY KEY, v, n INTEGER UNIQUE) WITH (fragments = 3);
    CREATE TABLE ranged (a, b, PRIMARY KEY (a, b)) PARTITION BY RANGE (a, b);
    CREATE TABLE cached (k INTEGER PRIMARY KEY, v) REPLICATED;
    CREATE TABLE own (at REAL, v) LOCAL WITH (ttl = 60, ttl_column = 'at');
    INSERT INTO hashed VALUES ('Ünï', x'00ff', 1), ('b', 2.5, 2), ('c', NULL, 3);
    INSERT INTO ranged VALUES (1, 'x'), (1.5, 'y'), ('z', -1);
    INSERT INTO cached VALUES (7, 'seven');
    INSERT INTO own VALUES (1e11, 'mine');
    ALTER TABLE hashed ADD COLUMN late DEFAULT 'old';
    CREATE INDEX by_value ON hashed (v);
    CREATE VIEW keys AS SELECT k FROM hashed;
    GRANT SELECT ON keys TO analyst;
    REVOKE CERTIFICATE lost
"""
RULES = "materialize(note, infinity, infinity, keys(2)). durable(note)."
ANSWERS = {
    "SELECT * FROM hashed WHERE k = 'B'": [("b", 2.5, 2, "old")],
    "SELECT v FROM hashed WHERE n = 1": [(b"\0\xff",)],
    "SELECT k FROM hashed WHERE v = 2.5": [("b",)],
    "SELECT * FROM keys ORDER BY k": [("b",), ("c",), ("Ünï",)],
    "SELECT * FROM ranged WHERE a > 1 ORDER BY a": [(1.5, "y"), ("z", -1)],
    "SELECT cached.v, own.v FROM cached, own": [("seven", "mine")],
    "SELECT * FROM p2_grants, p2_revoked": [("keys", "analyst", "SELECT", "lost")],
    "INSERT OR IGNORE INTO hashed (k, n) VALUES ('C', 9), ('d', 3), ('e', 4) RETURNING k": [("e",)],
}


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_data_directory_of_each_version_opens_whole(nodes, version):
    with tarfile.open(HERE / f"data_{version}.tar.xz") as archive:
        archive.extractall(nodes.folder, filter="data")
    node = nodes.start("--data", nodes.folder / "data")
    address = node.address
    assert "mean nothing without --tls" in "".join(node.log)
    with p2node.connect(address) as db:
        assert {sql: db.execute(sql).fetchall() for sql in ANSWERS} == ANSWERS
    assert '"kept"' in cli("dump", "note", "--node", address).stdout


def log_a_huge_schema(file):
    """As a leader of format 1 did with one that it could not send."""
    with closing(sqlite3.connect(file)) as store, store:
        entries = [decode(row) for (row,) in store.execute("SELECT row FROM durable_rows WHERE name = 'db::log'")]
        node, group, index, term, _ = max((each for each in entries if each[1] == 0), key=lambda each: each[2])
        change = Fact("db::amend", (Fact("db::schema", (1, 0, bytes(MAX_FRAME_BYTES), (), ())), ()))
        row = Encoder().encode((node, group, index + 1, term, Fact("db::entry", (None, None, change))))
        store.execute("INSERT INTO durable_rows VALUES (NULL, 'db::log', ?, 9e999)", (row,))


def test_stores_that_a_statement_had_blocked_open_and_are_backed_up(nodes):
    """The two nodes' logs end with a DELETE by a key of 1,000 columns. The table `offer` reads the clock."""
    with tarfile.open(HERE / "blocked_1.tar.xz") as archive:
        archive.extractall(nodes.folder, filter="data")
    log_a_huge_schema(nodes.folder / "a" / STORE_FILE)
    address = nodes.start("--data", nodes.folder / "a").address
    nodes.start("--data", nodes.folder / "b", "--join", address)
    with p2node.connect(address, autocommit=True) as db:
        assert db.execute("SELECT count(*) FROM wide").fetchall() == [(0,)]
        db.executescript("DROP TABLE wide; DELETE FROM offer WHERE k = 1; INSERT INTO offer VALUES (4, '2998')")
        with pytest.raises(p2node.IntegrityError):
            db.execute("INSERT INTO offer VALUES (5, '1998')")
        rows = db.execute("SELECT * FROM offer ORDER BY k").fetchall()
        assert "reads the clock" in cli("backup", nodes.folder / "copy.db", "--node", address).stderr
        db.executescript("DROP TABLE offer; DROP TABLE login")
        cli("restore", nodes.folder / "copy.db", "--node", address)
        assert db.execute("SELECT * FROM offer ORDER BY k").fetchall() == rows and len(rows) == 3
        assert db.execute("SELECT count(*) FROM login").fetchall() == [(2,)]


@pytest.mark.parametrize(
    ("module", "revisions", "pinned"),
    [("ring", chord.REVISIONS, "2 18d77297db1a"), ("db", dbops.REVISIONS, "2 bb1463daef3d")],
)
def test_a_change_of_the_messages_comes_with_a_new_revision(module, revisions, pinned):
    """Raise REVISIONS[0] with any change, and REVISIONS[1] too unless the old nodes still understand the new."""
    strands = [strand for strand in shared_program(["chord.olg"]).strands if strand.rule.module == module]
    sent = {each.relation for strand in strands for each in strand.walk() if isinstance(each, Send)}
    shapes = sorted((relation.name, relation.arity) for relation in sent if "~" not in relation.name)
    assert f"{revisions[0]} {hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]}" == pinned


def _make_archive():
    with tempfile.TemporaryDirectory() as folder, Nodes(Path(folder)) as nodes:
        node = nodes.start("--data", nodes.folder / "data")
        with p2node.connect(node.address, autocommit=True) as db:
            db.executescript(SCRIPT)
            cli("install", nodes.file("notes.olg", RULES).name, "--all", "--node", node.address, cwd=folder)
            cli("send", 'note(@Node, "kept")', "--node", node.address)
            eventually(lambda: db.execute("SELECT settled FROM p2_cluster").fetchone() == (1,))
        node.process.terminate()
        node.wait()
        with tarfile.open(HERE / f"data_{FORMAT_VERSION}.tar.xz", "x:xz") as archive:
            archive.add(nodes.folder / "data", "data")


if __name__ == "__main__":
    _make_archive()
