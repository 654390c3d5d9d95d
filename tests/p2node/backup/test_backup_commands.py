"""The commands, on real processes and files."""

import errno
import os
import resource
import signal
import subprocess

import pytest

import p2node
from p2node._backup.contents import BackupError
from p2node._backup.new_file import new_file
from tests.p2node.backup.copies import read
from tests.p2node.commands import run
from tests.p2node.processes import P2NODE, cli, eventually


@pytest.mark.parametrize("has_links", [True, False])
def test_a_file_that_appears_meanwhile_is_not_replaced(tmp_path, monkeypatch, has_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    if not has_links:
        monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(BackupError, match="--replace"), new_file(tmp_path / "a", may_replace=False):
        (tmp_path / "a").write_text("theirs")
    with new_file(tmp_path / "b", may_replace=False) as partial:
        partial.write_text("ours")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a": "theirs", "b": "ours"}


def test_names_that_cannot_be_used(tmp_path):
    (tmp_path / "open-wal").write_text("a log")
    for name, error in ("open", "in use"), (".", "not a plain file"), ("no/folder", "No such file"):
        with pytest.raises(BackupError, match=error), new_file(tmp_path / name, may_replace=True):
            pass
    run("backup", tmp_path / "a", "--from-data", status=2)
    run("backup", tmp_path / "a", "--from-data", tmp_path, status=2)
    run("restore", tmp_path / "a", "--move-node", "a", status=2)


def test_a_backup_appears_whole_or_not_at_all(nodes, tmp_path):
    node = nodes.start("--data", tmp_path / "data")
    with p2node.connect(node.address, autocommit=True) as db:
        db.executescript("CREATE TABLE t (v); INSERT INTO t VALUES (zeroblob(3000000))")
    (out := tmp_path / "out").mkdir()
    (file := out / "copy.db").write_text("earlier")
    command = "backup", file, "--node", node.address, "--replace"

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))

    assert "out of space\nno backup was written" in cli(*command, status=1, preexec_fn=fill_disk).stderr
    node.process.send_signal(signal.SIGSTOP)
    try:
        with subprocess.Popen([*P2NODE, *map(str, command)], stderr=subprocess.PIPE, text=True) as stuck:
            eventually(lambda: list(out.glob("*.partial")))
            stuck.send_signal(signal.SIGINT)
            assert stuck.stderr.read() == "interrupted\nno backup was written\n" and stuck.wait() == 1
    finally:
        node.process.send_signal(signal.SIGCONT)
    assert list(out.iterdir()) == [file] and file.read_text() == "earlier"
    cli(*command)
    assert list(out.iterdir()) == [file] and read(file, "SELECT length(v) FROM t") == [(3000000,)]
    assert file.stat().st_mode & 0o777 == 0o600
    assert "stop its node" in cli("backup", out / "b", "--from-data", tmp_path / "data", status=1).stderr


@pytest.mark.soak
def test_the_way_back_after_losing_a_majority(nodes, tmp_path):
    keys = tmp_path / "keys"
    run("keygen", keys)
    run("keygen", keys, "--client", "ann", "--admin", "second")
    member, admin = ("--tls", keys / "node"), ("--tls", keys / "admin")
    old = [nodes.start(*member, "--data", tmp_path / "0")]
    old += [nodes.start(*member, "--data", tmp_path / name, "--join", old[0].address) for name in "12"]
    with p2node.connect(old[0].address, tls=keys / "second", autocommit=True) as db:
        eventually(lambda: db.execute("SELECT nodes, settled FROM p2_cluster").fetchall() == [(3, 1)])
        db.executescript("CREATE TABLE t (k PRIMARY KEY); GRANT SELECT ON t TO ann; REVOKE CERTIFICATE admin")
        db.executemany("INSERT INTO t VALUES (?)", [(k,) for k in range(100)])
        eventually(lambda: db.execute('SELECT sum("rows") FROM p2_replicas').fetchall() == [(300,)])
    for node in old[1:]:
        node.process.kill()
    cli(
        "forget",
        old[1].address,
        "--force",
        "--node",
        old[0].address,
        "--tls",
        keys / "second",
        "--timeout",
        3,
        status=1,
    )
    old[0].process.kill()
    old[0].wait()
    assert "only 1 of 3 copies" in cli("backup", file := tmp_path / "saved.db", "--from-data", tmp_path / "0").stderr
    new = nodes.start(*member)
    assert "not revoking admin" in cli("restore", file, "--node", new.address, *admin).stderr
    with p2node.connect(new.address, tls=keys / "ann") as db:
        assert db.execute("SELECT count(*) FROM t").fetchall() == [(100,)]
