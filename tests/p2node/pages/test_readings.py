"""How questions are shared, and what the page makes of the answers of simulated nodes."""

import math
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from random import Random

import pytest
import trio

import p2node
from elements.errors import Error
from p2node._pages import ring
from p2node._pages.health import health_of
from p2node._pages.metrics import metrics_text
from p2node._pages.readings import FRESH_S, PATIENCE_S, QUESTIONS, Answer, Question, Reading, catalog_of
from p2node._pages.status import status_page

MESH = Path(__file__).parents[3] / "examples/mesh.olg"


class SlowClient:
    def __init__(self, delay_s):
        self.delay_s, self.asked, self.failure = delay_s, 0, None

    async def query(self, sql):
        self.asked += 1
        await trio.sleep(self.delay_s)
        if self.failure:
            raise Error(self.failure)
        return [(self.asked,)]


async def look(question, nursery, client):
    question.renew(nursery, client)
    await question.wait()
    return question.answer()


async def test_an_answer_is_shared_while_it_is_fresh(nursery, autojump_clock):
    question, client = Question("sql"), SlowClient(0.1)
    assert [(await look(question, nursery, client)).rows for _ in range(3)] == [[(1,)]] * 3
    await trio.sleep(100)
    assert client.asked == 1 and (await look(question, nursery, client)).rows == [(2,)]


async def test_a_slow_question_is_waited_for_once_and_never_asked_twice(nursery, autojump_clock):
    question, client = Question("sql"), SlowClient(0)
    await look(question, nursery, client)
    await trio.sleep(FRESH_S)
    client.delay_s, client.failure = 30, "unavailable"
    for _ in range(3):
        assert await look(question, nursery, client) == ([(1,)], FRESH_S + PATIENCE_S, "no answer for 2 s", PATIENCE_S)
    await trio.sleep(29)
    assert await look(question, nursery, client) == (None, 1, "unavailable", 0) and client.asked == 2


async def test_a_costly_question_rests(nursery, autojump_clock):
    question, client = Question("sql", rest=5), SlowClient(1)
    for pause_s, asked in (0, 1), (4, 1), (1, 2):
        await trio.sleep(pause_s)
        await look(question, nursery, client)
        assert client.asked == asked


def simulate(rules):
    sim = p2node.Simulation()
    for address in "abc":
        sim.add(address, rules, join="a")
    sim.run(10)
    return sim


def read(sim):
    node = sim._host("a").node
    if not (catalog := catalog_of(node)):
        return Reading(node)
    with sim.connect("a") as db:
        return Reading(node, 0, catalog, {name: Answer(db.execute(sql).fetchall()) for name, sql in QUESTIONS.items()})


def test_without_the_database_it_shows_the_ring_and_who_is_lost():
    sim = simulate("ring.olg")
    assert status_page(read(sim)).count('class="node live') == 3
    sim.crash("c")
    sim.run(10)
    page = status_page(reading := read(sim))
    assert page.count('class="node live') == 2 and page.count('<path class="finger"') == 1 and ">lost<" in page
    assert 'id="tables"' not in page and "runs no database" in page and health_of(reading).status == "ok"
    assert "p2node_rule_runs_total{" in metrics_text(reading) and "p2node_nodes" not in metrics_text(reading)


def test_without_the_ring_it_follows_a_cluster_down_to_one_node():
    sim = simulate([MESH, "database.olg"])
    with sim.connect("a", autocommit=True) as db:
        for table, placement in ("t", ""), ("own", "LOCAL"):
            db.execute(f"CREATE TABLE {table} (k INTEGER PRIMARY KEY) {placement}")
            db.execute(f"INSERT INTO {table} VALUES (1), (2)")
    sim.run(5)
    page = status_page(whole := read(sim))
    assert health_of(whole) == ("ok", []) and 'id="ring"' not in page and "runs no ring" in page and "≥" not in page

    check_long_lists(whole)

    sim.crash("c")
    reading = read(sim)
    assert health_of(reading) == ("degraded", ["No answer from c."])
    metrics = metrics_text(reading)
    assert 'p2node_table_rows{table="t"} 2' in metrics and 'p2node_table_rows{table="own"}' not in metrics

    sim.crash("b")
    status, problems = health_of(reading := read(sim))
    assert status == "unavailable" and "The catalog has no" in problems[1] and "rows of t have no" in problems[2]
    assert "≥ 2 rows" in status_page(reading) and ">no majority<" in status_page(reading)

    silent = replace(whole, answers=dict.fromkeys(QUESTIONS, Answer(None, math.inf, "no answer for 11 s", 11)))
    assert status_page(silent).count("Unavailable: no answer for 11 s") == 3 and ">own<" in status_page(silent)
    assert health_of(silent).status == "unavailable" and "p2node_settled" not in metrics_text(silent)
    late = replace(
        whole, answers={name: Answer(a.rows, 40, "no answer for 2 s", 2) for name, a in whole.answers.items()}
    )
    assert "As of 40 s ago: no answer for 2 s" in status_page(late) and health_of(late).status == "degraded"


def check_long_lists(reading):
    members = [(f"{n:040x}", f"m{n}", "dead" if n == 99 else "live") for n in range(1, 100)]
    rows = {
        "p2_nodes": members,
        "p2_replicas": [("own", None, address, "leader", 1, 0.5) for _, address, _ in members],
        "p2_moves": [("t", "copy", 1, None, "m1")] * 30,
        "p2_queries": [("SELECT " + "x" * 1000, "m1", 0.5, 1)] * 27,
    }
    page = status_page(replace(reading, answers=reading.answers | {name: Answer(rows[name]) for name in rows}))
    for note in "36 more nodes", "87 more nodes", "5 more moves", "2 more statements", '"pill dead">dead':
        assert note in page
    assert "x" * 400 not in page and "None" not in page


@pytest.mark.parametrize("count", [2, 5, 40, 200])
def test_nodes_never_overlap_on_the_ring(count):
    random = Random(count)
    points, dot = ring.lay_out(sorted(random.getrandbits(150) for _ in range(count)))
    assert min(math.dist(*pair) for pair in pairwise([*points, points[0]])) > 2 * dot
