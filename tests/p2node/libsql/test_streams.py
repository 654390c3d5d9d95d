"""Streams and watches over time: clients that go, stall or lose their rights, and a node that stops."""

from contextlib import closing
from unittest.mock import MagicMock, Mock

import psutil
import pytest
import trio

import p2node
from p2node._keys.layout import Holder
from p2node._libsql import batons
from p2node._libsql.application import Application
from p2node._libsql.errors import HranaError
from tests.p2node.commands import run
from tests.p2node.libsql.hrana import CLOSE, Failed, events_in, execute, read, start, stmt
from tests.p2node.processes import eventually

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


def changes(event):
    name, data = event
    assert name == "change" and data["missed"] == []
    return [(each["diff"], *map(read, each["row"])) for each in data["changes"]]


def running(stream):
    return stream.query("SELECT count(*) FROM p2_queries WHERE sql LIKE '%RECURSIVE' || ' n%'")[0][0]


def test_a_client_that_hangs_up_frees_its_locks(streams):
    leaver, other = streams(), streams()
    leaver.script("CREATE TABLE h (k PRIMARY KEY); BEGIN; INSERT INTO h VALUES (1); SELECT * FROM h")
    requests = [execute(ENDLESS + "SELECT max(i) FROM n"), execute("COMMIT")]
    leaver.send("/v3/pipeline", baton=leaver.baton, requests=requests)
    eventually(lambda: running(other))
    leaver.http.close()
    eventually(lambda: not running(other))
    assert other.run("INSERT INTO h VALUES (1)")["affected_row_count"] == 1
    with pytest.raises(Failed, match="BATON_INVALID"):
        leaver.run("COMMIT")


@pytest.mark.parametrize("in_transaction", [False, True])
def test_an_endless_cursor_waits_for_its_reader(node, streams, in_transaction):
    reader, other = streams(), streams()
    reader.run("BEGIN" if in_transaction else "SELECT 1")
    assert next(reader.cursor(ENDLESS + "SELECT zeroblob(10000) FROM n"))["type"] == "step_begin"
    eventually(lambda: is_idle(node))
    assert running(other) == 1
    reader.http.close()
    eventually(lambda: not running(other))
    if in_transaction:
        with pytest.raises(Failed, match="STREAM_EXPIRED"):
            reader.run("COMMIT")
    else:
        assert reader.query("SELECT 2") == [(2,)]


def is_idle(node):
    return psutil.Process(node.process.pid).cpu_percent(0.2) < 20


def test_a_watch_sends_its_result_and_then_changes(node, streams):
    writer, watcher = streams(), streams()
    writer.script("CREATE TABLE w (k PRIMARY KEY, v); INSERT INTO w VALUES (1, 'a\n\nb'), (2, x'ff')")
    response = watcher.post("/v3/events", **stmt("SELECT * FROM w WHERE k != :k", k=2))
    events = events_in(response)
    first = next(events)
    assert response.headers["Content-Type"] == "text/event-stream"
    assert changes(first) == [(1, 1, "a\n\nb")] and [each["name"] for each in first[1]["cols"]] == ["k", "v"]
    writer.run("UPDATE w SET v = 0.5")
    assert changes(next(events)) == [(-1, 1, "a\n\nb"), (1, 1, 0.5)]
    writer.run(ENDLESS + "INSERT INTO w SELECT i + 2, 0 FROM n LIMIT 2500")
    assert sorted(changes(next(events))) == [(1, k, 0) for k in range(3, 2503)]

    (quiet := streams()).http.request("GET", "/v3/events?sql=SELECT+k+FROM+w&initial=false")
    assert changes(next(events_in(quiet.http.getresponse()))) == []
    quiet.http.close()
    eventually(lambda: writer.query("SELECT sum(subscribers) FROM p2_streams") == [(1,)])
    writer.run("DROP TABLE w")
    assert list(events)[-1][0] == "error"
    with pytest.raises(Failed, match="SQLITE_ERROR: no such table"):
        watcher.post("/v3/events", sql="SELECT * FROM w")


def test_grants_batons_and_watches_follow_the_token(nodes, streams):
    run("keygen", keys := nodes.folder / "keys")
    node = start(nodes, "--tls", keys / "node")

    def holder(name, *options):
        return streams(node, run("keygen", keys, "--token", name, *options).stdout.strip())

    admin, shop, stranger = holder("admin"), holder("shop"), holder("stranger")
    admin.script("CREATE TABLE open (k); CREATE TABLE secret (k); GRANT SELECT ON open TO shop, brief")
    brief = events_in(holder("brief", "--expires", "2s").post("/v3/events", sql="SELECT * FROM open"))
    lasting = events_in(holder("shop").post("/v3/events", sql="SELECT * FROM open"))
    assert shop.query("SELECT * FROM open") == []
    asked = execute("INSERT INTO open VALUES (1)"), {"type": "describe", "sql": "SELECT * FROM secret"}
    assert [each["code"] for each in shop.pipeline(*asked)] == ["SQLITE_AUTH"] * 2
    with pytest.raises(Failed, match="SQLITE_AUTH"):
        shop.post("/v3/events", sql="SELECT * FROM secret")
    stranger.baton = admin.baton
    with pytest.raises(Failed, match="BATON_INVALID"):
        stranger.run("SELECT * FROM secret")
    admin.run("REVOKE CERTIFICATE shop")
    assert "revoked" in list(lasting)[-1][1]["message"] and "expired" in list(brief)[-1][1]["message"]


@pytest.mark.soak
def test_a_stopping_node_lets_a_transaction_end_and_a_missed_member_is_an_error(nodes, streams):
    first = start(nodes)
    second = start(nodes, "--join", first.address)
    third = nodes.start("--join", first.address)
    stream, writer = streams(first), streams(second)
    eventually(lambda: stream.query("SELECT count(*) FROM p2_nodes WHERE state = 'live'") == [(3,)])
    eventually(lambda: stream.query("SELECT settled FROM p2_cluster") == [(1,)])
    stream.script("CREATE TABLE t (k PRIMARY KEY); CREATE TABLE own (k) LOCAL")
    events = events_in(streams(second).post("/v3/events", sql="SELECT * FROM own"))
    writer.script("BEGIN; INSERT INTO t VALUES (1)")
    second.process.terminate()
    assert list(events)[-1][1]["code"] == "UNAVAILABLE"
    assert "result" in writer.pipeline(execute("COMMIT"), CLOSE)[0]
    second.wait()
    with pytest.raises(Failed, match=f"UNAVAILABLE.*{second.address}"):
        stream.run("SELECT * FROM own")
    with closing(p2node.connect(third.address)) as db:
        assert db.execute("SELECT * FROM t").fetchall() == [(1,)]


async def test_idle_streams_expire_and_make_way_but_transactions_do_not_make_way(monkeypatch, autojump_clock):
    monkeypatch.setattr(batons, "MAX_STREAMS", 2)
    monkeypatch.setattr(batons, "Stream", lambda _, holder: Mock(holder=holder, is_closed=False, in_transaction=False))
    streams, holder = batons.Streams(Mock()), Holder("client", "shop")

    async def opened(*, in_transaction):
        lease = await streams.acquire(None, holder)
        lease.stream.in_transaction = in_transaction
        streams.release(lease, goes_on=True)
        return lease.stream.drop

    first, plain, last = [await opened(in_transaction=each) for each in (True, False, True)]
    assert (first.called, plain.called) == (False, True)
    with pytest.raises(HranaError, match="limit of 2 streams"):
        await streams.acquire(None, holder)
    await trio.sleep(batons.IDLE_IN_TRANSACTION_S + 1)
    streams.expire()
    assert first.called and last.called
    plain = await opened(in_transaction=False)
    for wait_s, is_closed in (batons.IDLE_S - 1, False), (2, True):
        await trio.sleep(wait_s)
        streams.expire()
        assert plain.called == is_closed


async def test_nothing_reads_a_connection_once_its_request_is_over(nursery, monkeypatch, autojump_clock):
    monkeypatch.setattr(batons, "Stream", lambda *_: MagicMock(is_closed=False))
    unread, readers = [{"type": "http.request", "body": b'{"requests": []}'}], []

    async def receive():
        if unread:
            return unread.pop()
        readers.append("reading")
        try:
            await trio.sleep_forever()
        finally:
            readers.append("gone")

    application = Application(Mock(), Mock())
    nursery.start_soon(application.run)
    await application({"path": "/v3/pipeline", "method": "POST"}, receive, lambda _: trio.sleep(1))
    assert readers == ["reading", "gone"]
