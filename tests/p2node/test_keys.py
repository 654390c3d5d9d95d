"""keygen and TLS, on real processes."""

import socket
import sqlite3
import ssl
import stat
from contextlib import closing
from unittest.mock import Mock

import pytest
import trio
import trio.testing

import p2node
from p2node._errors import NotAdmitted
from p2node._keys.tls import Keys
from p2node._network.clients import ClientSession
from p2node._network.outbox import HIGH_WATER_BYTES
from p2node._wire import ProtocolError
from tests.p2node.commands import run
from tests.p2node.processes import Nodes, RawWire, await_log, eventually, member, place


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keys")
    run("keygen", folder)
    run("keygen", folder, "--client", "analyst", "--node", "edge", "--admin", "gone")
    run("keygen", folder / "theirs")
    return folder


@pytest.fixture(scope="module")
def node(keys):
    with Nodes(keys) as nodes:
        first = nodes.start("--tls", keys / "node")
        nodes.start("--tls", keys / "node", "--join", first.address)
        with p2node.connect(first.address, tls=keys / "admin") as db:
            db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY, v)")
        yield first


def test_private_keys_are_private_and_never_overwritten(keys):
    before = {path: path.read_bytes() for path in keys.rglob("key.pem")}
    assert len(before) == 9 and {stat.S_IMODE(path.stat().st_mode) for path in before} == {0o600}
    assert "already exists" in run("keygen", keys, status=1).output
    assert "already exists" in run("keygen", keys, "--client", "admin", status=1).output
    assert "cannot be a key's name" in run("keygen", keys, "--client", "../up", status=1).output
    assert "first run" in run("keygen", keys / "empty", "--client", "a", status=1).output
    assert before == {path: path.read_bytes() for path in keys.rglob("key.pem")}


async def test_large_rows_cross_tls_both_ways(node, keys):
    blob = bytes(range(256)) * 2**15
    with p2node.connect(node.address, tls=keys / "admin") as db:
        db.execute("INSERT INTO t VALUES (1, ?)", (blob,))
    async with p2node.aconnect(node.address, tls=keys / "admin") as db:
        await db.execute("INSERT INTO t VALUES (2, ?)", (blob,))
        assert await (await db.execute("SELECT v FROM t")).fetchall() == [(blob,), (blob,)]


def test_strangers_are_told_why_not(node, keys, nodes):
    plain = nodes.start("--rules", "ring.olg")
    for address, folder, cause in [
        (node.address, None, "pass --tls"),
        (node.address, keys / "theirs" / "admin", "different runs of p2node keygen"),
        (node.address, keys, "one key's folder"),
        (plain.address, keys / "admin", "does not use TLS"),
    ]:
        with pytest.raises(p2node.DatabaseError, match=cause):
            p2node.connect(address, tls=folder)
    for folder, cause in (keys / "admin", "not a node's"), (keys / "theirs" / "node", "different runs"):
        joining = nodes.launch("--tls", folder, "--join", node.address)
        assert joining.wait() == 1 and cause in "".join(joining.log)


def _wrapped(address, keys, name):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.load_verify_locations(keys / "node" / "authority.pem")
    if name:
        context.load_cert_chain(keys / name / "certificate.pem", keys / name / "key.pem")
    return RawWire(context.wrap_socket(socket.create_connection(place(address))))


@pytest.mark.parametrize("name", ["analyst", "admin"])
def test_a_client_cannot_be_a_peer(node, keys, name):
    with _wrapped(node.address, keys, name) as wire:
        wire.write(["p2node", 2, "peer", [member("127.0.0.1:1"), node.address]])
        assert wire.read()[2:] == ["rejected", [f"the certificate of {name} is not a node's"]]


@pytest.mark.parametrize("name", [None, "theirs/admin"])
def test_the_node_checks_the_callers_certificate(node, keys, name):
    with _wrapped(node.address, keys, name) as wire, pytest.raises(OSError):
        wire.write(["p2node", 2, "client", []])
        wire.read()


def test_nothing_piles_up_after_the_end_of_tls(keys):
    client, server = Keys(keys / "analyst").tunnel(), Keys(keys / "node").tunnel(is_server=True)
    while not server.holder:
        server.open(client.seal(b""))
        client.open(server.seal(b""))
    last = client.seal(b"last")
    with pytest.raises(ssl.SSLWantReadError):
        client._tls.unwrap()
    assert server.open(last + client.seal(b"")) == b"last"
    with pytest.raises(ProtocolError, match="closed"):
        server.open(b"more")


def test_a_node_that_restarts_admits_no_revoked_key_even_briefly(keys, nodes):
    arguments = "--tls", keys / "node", "--data", nodes.folder / "data"
    first = nodes.start(*arguments)
    with p2node.connect(first.address, tls=keys / "admin") as db:
        db.execute("REVOKE CERTIFICATE gone")
        with pytest.raises(p2node.Unavailable, match="revoked"):
            p2node.connect(first.address, tls=keys / "gone")

    async def connect_under_trio():
        await p2node.aconnect(first.address, tls=keys / "gone")

    with pytest.raises(NotAdmitted, match="revoked"):
        trio.run(connect_under_trio)
    first.process.terminate()
    first.wait()
    nodes.launch(*arguments, listen=first.address)

    def is_told():
        with pytest.raises(p2node.Unavailable) as refusal:
            p2node.connect(first.address, tls=keys / "gone")
        return "revoked" in str(refusal.value)

    eventually(is_told)


def test_waiting_for_the_status_ends_at_a_refused_key(node, keys):
    for key in (), ("--tls", keys / "theirs" / "admin"):
        output = run("status", "--wait", "--timeout", 5, "--node", node.address, *key, status=1).output
        assert "key" in output and "did not settle" not in output


def test_commands_name_what_a_restricted_client_lacks(node, keys, tmp_path):
    (tmp_path / "t.csv").write_text("k,v\n7,8\n")
    with closing(sqlite3.connect(tmp_path / "old.db")) as file:
        file.execute("CREATE TABLE t (k)")
    for *command, error in (
        ("backup", tmp_path / "new.db", "a backup needs an admin key"),
        ("restore", tmp_path / "old.db", "a restore needs an admin key"),
        ("leave", "changing the members needs an admin key"),
        ("load", tmp_path / "t.csv", "analyst has no grant on a table t"),
        ("load", tmp_path / "old.db", "p2node restore"),
    ):
        assert error in run(*command, "--node", node.address, "--tls", keys / "analyst", status=1).output


def test_only_an_admin_changes_rules_or_members(node, keys):
    (keys / "a.olg").write_text("r b(@N) :- a(@N).")
    for command in (
        ("install", keys / "a.olg"),
        ("install", keys / "a.olg", "--all"),
        ("uninstall", "a"),
        ("dump", "db::catalog"),
        ("leave", "--force"),
        ("forget", "abc"),
        ("send", "db::boot(@Node)"),
    ):
        result = run(*command, "--node", node.address, "--tls", keys / "analyst", status=1)
        assert "needs an admin key" in result.output


def test_a_revoked_certificate_is_cut_off_and_stays_out(node, keys, nodes):
    edge = nodes.start("--tls", keys / "edge", "--join", node.address, "--no-replicas")
    with p2node.connect(node.address, tls=keys / "admin") as db, _wrapped(node.address, keys, "gone") as wire:
        wire.write(["p2node", 2, "client", []])
        assert wire.read()[2] == "welcome"
        with pytest.raises(p2node.ProgrammingError, match="2 of the 3 live nodes"):
            db.execute("REVOKE CERTIFICATE node")
        with pytest.raises(p2node.ProgrammingError, match="this connection uses"):
            db.execute("REVOKE CERTIFICATE admin")
        (warning,) = db.execute("REVOKE CERTIFICATE gone, edge").messages
        assert "gone has no grants" in str(warning)
        assert wire.read() is None
        with pytest.raises(p2node.Unavailable, match="revoked"):
            p2node.connect(node.address, tls=keys / "gone")
        await_log(edge, "revoked")
        live = "SELECT version, certificate FROM p2_nodes WHERE state = 'live'"
        eventually(lambda: db.execute(live).fetchall() == [(p2node.__version__, "node")] * 2)


async def test_no_job_waits_for_ever_on_a_client_that_was_cut_off():
    driver = Mock(address="n:1", clients={})
    session = ClientSession(driver, Mock(), Mock())
    outbox = driver.clients[session.address] = session._outbox
    outbox.write(bytes(HIGH_WATER_BYTES + 1))
    with trio.fail_after(5):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(outbox.wait_for_room)
            await trio.testing.wait_all_tasks_blocked()
            session.end()
    assert outbox.is_empty
