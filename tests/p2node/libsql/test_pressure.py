"""Readers that fall behind, inputs and changes that are too large, and a node that loses its peers."""

import http.client
import json
import signal
import tracemalloc
from unittest.mock import AsyncMock, MagicMock

import psutil
import pytest
import trio

from p2node._libsql import events
from p2node._libsql.reply import Reply
from p2node._libsql.requests import EventsBody, Malformed, parse_body
from tests.p2node.libsql.hrana import CLOSE, Failed, events_in, execute, read, start
from tests.p2node.processes import eventually

COUNT_TO = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {}) "


def test_an_array_in_place_of_a_value_is_refused_without_being_built():
    body = b'{"sql": "", "args": [{"type": "text", "value": [%b[]]}]}' % (b"[]," * 300_000)
    tracemalloc.start()
    try:
        with pytest.raises(Malformed, match="a string, a number or null"):
            parse_body(EventsBody, body)
        assert tracemalloc.get_traced_memory()[1] < len(body)
    finally:
        tracemalloc.stop()


async def test_a_quiet_watch_has_a_heartbeat(autojump_clock):
    async def poll(timeout):
        await trio.sleep(timeout)
        return []

    async def send(message):
        sent.append((trio.current_time(), message.get("body")))

    sent, stream = [], MagicMock(subscribe=AsyncMock(return_value=MagicMock(poll=poll)))
    with trio.move_on_after(40):
        await events.relay(stream, EventsBody("SELECT 1"), Reply(send), lambda: None)
    assert sent[2:] == [(15, b": heartbeat\n\n"), (30, b": heartbeat\n\n")]


@pytest.mark.soak
def test_a_watcher_that_falls_too_far_behind_is_told_so(streams):
    writer = streams()
    writer.run("CREATE TABLE behind (k INTEGER PRIMARY KEY, v)")
    slow, quick = [events_in(streams().post("/v3/events", sql="SELECT * FROM behind")) for _ in range(2)]
    next(quick)
    for _ in range(60):
        writer.run("INSERT INTO behind (v) VALUES (randomblob(1000000))")
        # Otherwise the rows might come in a few large changes, and the one that is being read does not count.
        assert len(next(quick)[1]["changes"]) == 1
    assert list(slow)[-1][1]["code"] == "WATCH_TOO_SLOW"


@pytest.mark.soak
def test_a_slow_watcher_gets_net_changes_and_one_over_the_limit_ends_its_watch(streams):
    writer = streams()
    writer.script("CREATE TABLE slow (k PRIMARY KEY, v, size); INSERT INTO slow VALUES (0, 0, 0)")
    writer.run(COUNT_TO.format(16) + "INSERT INTO slow SELECT i, 0, 1000000 FROM n")  # More than the sockets hold.
    watched = events_in(streams().post("/v3/events", sql="SELECT k, v, zeroblob(size) FROM slow"))
    for _ in range(30):
        writer.run("UPDATE slow SET v = v + 1 WHERE k = 0")
    assert len(next(watched)[1]["changes"]) == 17
    seen = [0]
    while seen[-1] != 30:
        gone, come = [read(each["row"][1]) for each in next(watched)[1]["changes"]]
        assert gone == seen[-1]
        seen.append(come)
    assert len(seen) < 10
    writer.run(COUNT_TO.format(70) + "INSERT INTO slow SELECT -i, 0, 1000000 FROM n")
    ((name, error),) = watched
    assert (name, error["code"]) == ("error", "RESPONSE_TOO_LARGE")
    eventually(lambda: not writer.query("SELECT 1 FROM p2_streams WHERE sql LIKE '%slow'"))


@pytest.mark.soak
@pytest.mark.parametrize("path", ["/v3/pipeline", "/v3/events"])
def test_answers_that_nobody_reads_stay_within_the_memory_limit(nodes, streams, path):
    node = start(nodes, "--memory-limit", "400M")
    streams(node).script("CREATE TABLE t (k PRIMARY KEY);" + COUNT_TO.format(20) + "INSERT INTO t SELECT i FROM n")
    unread = []
    for number in range(30):
        sql = f"SELECT k, {number}, zeroblob(1000000) FROM t"
        body = {"sql": sql} if path == "/v3/events" else {"requests": [execute(sql), CLOSE]}
        try:
            unread.append(streams(node).post(path, **body))
        except Failed as error:
            assert "memory" in str(error)
        assert psutil.Process(node.process.pid).memory_info().rss < 550 * 2**20
    with pytest.raises(http.client.IncompleteRead):
        unread[0].read()
    assert streams(node).query("SELECT count(*) FROM t") == [(20,)]


@pytest.mark.soak
def test_a_write_whose_replicas_fall_silent_never_looks_safe_to_run_again(nodes, streams):
    first = start(nodes)
    others = [nodes.start("--join", first.address) for _ in range(2)]
    alone, in_transaction = streams(first), streams(first)
    eventually(lambda: alone.query("SELECT count(*) FROM p2_nodes WHERE state = 'live'") == [(3,)])
    alone.script("CREATE TABLE t (k PRIMARY KEY); INSERT INTO t VALUES (0)")
    eventually(lambda: alone.query("SELECT settled FROM p2_cluster") == [(1,)])
    in_transaction.script("BEGIN; INSERT INTO t VALUES (1)")
    try:
        for node in others:
            node.process.send_signal(signal.SIGSTOP)
        for stream, sql in (in_transaction, "COMMIT"), (alone, "INSERT INTO t VALUES (2)"):
            stream.http.sock.settimeout(90)
            stream.send("/v3/pipeline", baton=stream.baton, requests=[execute(sql), CLOSE])
        codes = [json.load(each.http.getresponse())["results"][0]["error"]["code"] for each in (in_transaction, alone)]
    finally:
        for node in others:
            node.process.send_signal(signal.SIGCONT)
    assert "OUTCOME_UNKNOWN" in codes
    for (key,) in streams(first).query("SELECT k FROM t WHERE k > 0"):
        assert codes[key - 1] == "OUTCOME_UNKNOWN"
