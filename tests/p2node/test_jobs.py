"""Background jobs on a real node."""

import os
import sys

import pytest

import p2node
from tests.p2node.processes import WAIT_S, Nodes, await_log, eventually

PLUGIN = """
import os, threading
import p2node

produced = [0]

@p2node.element
def Work(context, event):
    _, client, kind = event.fields
    context.write().execute("CREATE TABLE IF NOT EXISTS marks (x)")
    context.write().execute("INSERT INTO marks VALUES (1)")
    marks = context.read().execute("SELECT count(*) FROM marks").fetchall()[0][0]

    def work(snapshot):
        if kind == "count":
            yield client, snapshot.execute("SELECT count(*) FROM marks").fetchall()[0][0] - marks
        elif kind == "priority":
            yield client, os.getpriority(os.PRIO_PROCESS, threading.get_native_id())
        elif kind == "write":
            snapshot.execute("DELETE FROM marks")
        elif kind == "produced":
            yield client, produced[0]
        elif kind == "flood":
            for _ in range(200):
                produced[0] += 1
                yield client, bytes(2**20)
        elif kind == "endless":
            yield client, "started"
            snapshot.execute("WITH RECURSIVE c(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM c) SELECT max(i) FROM c")

    context.background(work)
"""
RULES = 'stage("Work", work, result).'


def start(nodes):
    return nodes.start("--rules", nodes.file("work.olg", RULES), "--plugin", nodes.file("work.py", PLUGIN))


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("jobs")) as nodes:
        yield start(nodes)


def ask(db, kind):
    db.send("work", db.node, db.address, kind)
    return db.receive(WAIT_S).fields[1]


def test_each_of_many_jobs_sees_its_own_writes_and_no_later_ones(node):
    with p2node.connect(node.address) as db:
        for _ in range(1200):
            db.send("work", db.node, db.address, "count")
        assert {db.receive(WAIT_S).fields[1] for _ in range(1200)} == {0}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has priorities for threads")
def test_jobs_give_way_to_steps_but_not_wholly_to_other_processes(node):
    with p2node.connect(node.address) as db:
        assert 0 < ask(db, "priority") - os.nice(0) < 10


def test_a_job_cannot_write_and_its_failure_is_logged(node):
    with p2node.connect(node.address) as db:
        db.send("work", db.node, db.address, "write")
        await_log(node, "readonly")
        assert ask(db, "count") == 0


def test_jobs_wait_for_a_slow_client_without_holding_up_others(node):
    with p2node.connect(node.address) as slow, p2node.connect(node.address) as db:
        for _ in range(5):
            slow.send("work", slow.node, slow.address, "flood")
        eventually(lambda: ask(db, "produced") >= 5)
        assert max(ask(db, "produced") for _ in range(50)) < 50
        assert all(len(slow.receive(WAIT_S).fields[1]) == 2**20 for _ in range(1000))


def test_stopping_interrupts_a_job(nodes):
    node = start(nodes)
    with p2node.connect(node.address) as db:
        assert ask(db, "endless") == "started"
        node.process.terminate()
        assert node.wait() == 0
        with pytest.raises(p2node.OperationalError, match="has stopped"):
            db.receive(WAIT_S)
