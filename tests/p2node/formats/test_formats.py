"""What later releases must keep: every stored format opens, and the bundled rules' messages change only knowingly.

A new format version adds an archive here, made by running this file as a module, and keeps the older ones.
"""

import hashlib
import tarfile
import tempfile
from pathlib import Path

import pytest

import chord
import dbops
import p2node
from elements.strand.sinks import Send
from p2node._disk import FORMAT_VERSION
from p2node._programs import compile_rules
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


@pytest.mark.parametrize(
    ("module", "revisions", "pinned"),
    [("ring", chord.REVISIONS, "1 b15b69f7dc56"), ("db", dbops.REVISIONS, "1 aaa1560081ee")],
)
def test_a_change_of_the_messages_comes_with_a_new_revision(module, revisions, pinned):
    """Raise REVISIONS[0] with any change, and REVISIONS[1] too unless the old nodes still understand the new."""
    strands = [strand for strand in compile_rules(["chord.olg"]).strands if strand.rule.module == module]
    sent = {each.relation for strand in strands for each in strand.elements if isinstance(each, Send)}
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
