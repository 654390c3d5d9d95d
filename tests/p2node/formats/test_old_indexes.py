"""A data directory of format 1, whose release stored no index on expressions or on some rows.

person (name TEXT, city TEXT, is_mayor)     Ann, mayor of Oslo; Bob of Oslo; Cy, mayor of Lima
UNIQUE by_name (lower(name)), UNIQUE one_mayor (city) WHERE is_mayor, by_length (length(name)), by_city (city)
"""

import tarfile
from pathlib import Path

import pytest

import p2node

STORED = "SELECT contents FROM p2_fragments WHERE contents GLOB 'person(*' ORDER BY 1"


def check(db):
    for row, cause in [(("ANN", "Rome", 0), "index 'by_name'"), (("Di", "Lima", 1), "person.city")]:
        with pytest.raises(p2node.IntegrityError, match=cause):
            db.execute("INSERT INTO person VALUES (?, ?, ?)", row)
    assert db.execute("SELECT name FROM person WHERE length(name) = 2").fetchall() == [("Cy",)]
    assert db.execute("SELECT city FROM person WHERE lower(name) = 'ann'").fetchall() == [("Oslo",)]


def test_they_are_enforced_as_they_are_and_stored_once_they_are_made_again(nodes):
    with tarfile.open(Path(__file__).with_name("indexes_1.tar.xz")) as archive:
        archive.extractall(nodes.folder, filter="data")
    with p2node.connect(nodes.start("--data", nodes.folder / "data").address, autocommit=True) as db:
        check(db)
        db.executescript("ALTER TABLE person RENAME is_mayor TO leads; DELETE FROM person WHERE name = 'Bob'")
        check(db)
        assert db.execute(STORED).fetchall() == [("person(city)",)]
        assert db.execute("SELECT sum(rows) FROM p2_replicas WHERE table_name = 'person(city)'").fetchall() == [(2,)]
        db.executescript("BEGIN; DROP INDEX by_name; CREATE UNIQUE INDEX by_name ON person (lower(name)); COMMIT")
        check(db)
        assert db.execute(STORED).fetchall() == [("person(by_name)",), ("person(city)",)]
