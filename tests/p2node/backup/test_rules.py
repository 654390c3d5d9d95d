"""Installed rules in a backup, and a backup from before there were any."""

import json
from pathlib import Path

import pytest

import p2node
from elements.codec import encode
from p2node._backup.contents import BackupError
from p2node._backup.restorer import Restorer
from p2node._backup.rules import install, installed_on
from tests.dbops.clusters import cluster, settle
from tests.p2node.backup.copies import backup, names, read, restore, write
from tests.p2node.processes import cli


def packed(text):
    return encode((("r.olg", text, (("part.olg", "// é"),)), (("SIZE", "3"),)))


FILES = {"z": packed("// First."), "a": packed("// Second.")}


@pytest.fixture
def file(tmp_path):
    sim, db = cluster(2)
    db.executescript("CREATE TABLE t (k PRIMARY KEY); INSERT INTO t VALUES (1)")
    with sim.connect("n1") as other:
        for name, each in {**FILES, "junk": b"\1"}.items():
            install(other, name, each)
    assert backup(sim, tmp_path / "copy.db").gaps == ["the installed rules junk are left out: they are no text"]
    return tmp_path / "copy.db"


def test_rules_come_back_in_their_order_unless_they_are_skipped(file):
    name, _, text, includes, defines = read(file, "SELECT * FROM p2_installed")[0]
    assert (name, text, json.loads(includes), defines) == ("z", "// First.", {"part.olg": "// é"}, '{"SIZE": "3"}')
    sim, db = cluster(1)
    restore(sim, file, skips_rules=True)
    assert installed_on(db) == {} and names(db) == ["t"]
    assert "installing the rules z" in restore(sim, file, replaces=True)
    assert list(installed_on(db).items()) == list(FILES.items())


def test_other_rules_of_the_same_name_are_kept_unless_a_replacement_succeeds(file, monkeypatch):
    def fail(*_):
        raise p2node.Unavailable("lost")

    sim, db = cluster(1)
    install(db, "a", own := packed("// Its own."))
    with pytest.raises(BackupError, match=r"other rules installed as a; .*\nnothing was changed"):
        restore(sim, file)
    with monkeypatch.context() as patch, pytest.raises(BackupError, match="nothing was changed"):
        patch.setattr(Restorer, "_restore_access", fail)
        restore(sim, file, replaces=True)
    assert installed_on(db) == {"a": own} and names(db) == []
    restore(sim, file, replaces=True)
    assert installed_on(db) == FILES


def test_damaged_rules_are_refused_before_any_change(file):
    sim, db = cluster(1)
    whole = file.read_bytes()
    for change in "defines = '[1]'", "includes = '{\"a\": {}}'", "text = NULL", "name = 'same'", "defines = 7":
        file.write_bytes(whole)
        with pytest.raises(BackupError, match="its installed rules make no sense"):
            restore(sim, write(file, f"UPDATE p2_installed SET {change}"))
    file.write_bytes(whole)
    with pytest.raises(BackupError, match="over the limit of 1 MiB"):
        restore(sim, write(file, "UPDATE p2_installed SET text = hex(zeroblob(300000))"))
    assert names(db) == []


def test_a_backup_by_version_0_1_is_restored_whole():
    sim, db = cluster(1)
    restore(sim, Path(__file__).with_name("backup_1.db"), moves={"127.0.0.1:36197": "n0"})
    assert db.execute("SELECT * FROM pairs").fetchall() == [("Ünï", b"\0\xff", 1, "mine")]
    assert db.execute("SELECT * FROM p2_grants").fetchall() == [("pairs", "analyst", "SELECT")]
    assert names(db) == ["by_value", "own", "pairs", "t"] and installed_on(db) == {}


def test_the_commands_install_what_was_backed_up_or_salvaged(nodes):
    old, new = nodes.start("--data", nodes.folder / "old"), nodes.start()
    nodes.file("part.olg", "materialize(note, infinity, infinity, keys(2)).")
    rules = nodes.file("notes.olg", '#include "part.olg"\nnote(@Me, WORD).')
    cli("install", rules, "--all", "-D", 'WORD="kept"', "--node", old.address)
    with p2node.connect(old.address) as db:
        install(db, "broken", packed("r a(@X)"))
    cli("backup", nodes.folder / "copy.db", "--node", old.address)
    old.process.terminate()
    old.wait()
    cli("backup", nodes.folder / "saved.db", "--from-data", nodes.folder / "old")
    copied, saved = (read(nodes.folder / name, "SELECT * FROM p2_installed") for name in ("copy.db", "saved.db"))
    assert copied == saved and len(saved) == 2
    said = cli("restore", nodes.folder / "saved.db", "--node", new.address).stderr
    assert "warning: broken is in the catalog, but these nodes cannot run it" in said and said.count("warning") == 1
    assert '"kept"' in cli("dump", "note", "--node", new.address).stdout


def test_a_node_that_has_just_come_back_backs_up_the_latest_rules(tmp_path):
    sim, _ = cluster(3)
    settle(sim, "n0")
    sim.partition(["n0"])
    sim.run(10)
    install(sim.connect("n1"), "z", FILES["z"])
    sim.heal()
    backup(sim, tmp_path / "copy.db")
    assert read(tmp_path / "copy.db", "SELECT name FROM p2_installed") == [("z",)]
