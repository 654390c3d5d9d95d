"""scanLocal and mapData: shares of a table that add up to all of it, or a failure."""

import random

import pytest

from overlog import Source, bundle
from p2node import ID, Fact
from p2node._programs import BUNDLED_FOLDERS
from tests.dbops.clusters import cluster, request, settle

OPERATORS = """
mapAnswer(@N, T, Row) :- mapRows(@N, T, "rows", _, Rows), for Row in Rows.
mapAnswer(@N, T, sum<Row[At]>) :- mapRows(@N, T, "sum", At, Rows), for Row in Rows.
mapAnswer(@N, T, [N, Args]) :- mapRows(@N, T, "echo", Args, _).
mapAnswer(@N, T, 100 / (Row[0] - 7)) :- mapRows(@N, T, "divide", _, Rows), for Row in Rows.
mapAnswer(@N, T, Args) :- mapRows(@N, T, "repeat", Args, Rows), for _ in Rows.
spin(@N, T) :- mapRows(@N, T, "spin", _, _).
spin(@N, T) :- spin(@N, T).
mapAnswer(@N, T, 1) :- spin(@N, T).
sys::after(@N, T, 1, mapAnswer(@N, T, 1)) :- mapRows(@N, T, "later", _, _).
mapAnswer(@Other, T, 1) :- mapRows(@N, T, "elsewhere", Other, _).
"""
RULES = [bundle("examples/semijoin.olg", BUNDLED_FOLDERS), Source("operators.olg", OPERATORS)]  # Texts compile once.
PLACEMENTS = {
    "hashed": "PARTITION BY HASH (k)",
    "ranged": "PARTITION BY RANGE (k)",
    "everywhere": "REPLICATED",
    "own": "LOCAL",
}
ROWS = [(k, k % 5) for k in range(2500)]


def create(db):
    for table, placement in PLACEMENTS.items():
        db.execute(f"CREATE TABLE {table} (k INTEGER PRIMARY KEY, v) {placement}")


def fill(sim, count):
    for number in range(count):
        for table in PLACEMENTS:
            db = sim.connect(f"n{number}", autocommit=True)
            db.executemany(f"INSERT INTO {table} VALUES (?, ?)", ROWS[number::count])


def mapped(db, table, operator, args=None, where=()):
    replies = request(db, "mapData", table, where, operator, args)
    assert ("failed" in replies) != ("mapResults" in replies)
    return replies.get("failed") or sorted(replies["mapResults"])


def scanned(sim, addresses, table):
    """All are asked at once."""
    clients = [sim.connect(address) for address in addresses]
    for client in clients:
        client.send("scanLocal", client.node, client.address, 1, table, [])
    rows = []
    for client in clients:
        while (reply := client.receive(timeout=60)).name == "rows":
            rows += reply.fields[2]
        assert reply.name == "done", reply
    return sorted(rows)


@pytest.fixture(scope="module")
def filled():
    sim, db = cluster(3, rules=RULES, defines={"MAX_DERIVATIONS": 100_000})
    create(db)
    fill(sim, 3)
    settle(sim, "n0")
    return db


@pytest.mark.parametrize("table", PLACEMENTS)
def test_an_operator_sees_each_row_once(filled, table):
    assert mapped(filled, table, "rows") == ROWS
    assert sum(mapped(filled, table, "sum", 0)) == sum(k for k, _ in ROWS)
    assert mapped(filled, table, "rows", where=[["k", "<", 12], [2, "==", 1]]) == [(1, 1), (6, 1), (11, 1)]
    assert mapped(filled, table, "rows", where=[["k", "==", 12]]) == [(12, 2)]
    assert mapped(filled, table, "rows", where=[["v", ">", 9]]) == []


def test_it_runs_where_the_rows_are_and_takes_any_value(filled):
    args = ID(7), Fact("tag", (2**70, b"\xff")), None
    assert mapped(filled, "own", "echo", args) == [(f"n{number}", args) for number in range(3)]
    assert mapped(filled, "own", "echo", 0, [["_node", "==", "n1"]]) == [("n1", 0)]


@pytest.mark.parametrize("table", ["hashed", "own"])
@pytest.mark.parametrize(
    ("operator", "args", "cause"),
    [
        ("divide", None, "operators.olg:5: mapAnswer: division by zero"),
        ("spin", None, "the step was undone"),
        ("later", None, "must end within their step"),
        ("elsewhere", "n1", "must end within their step"),
        ("rose", None, 'names the operator "rose"'),
        (7, None, "must be a string"),
        ("repeat", "x" * 12_000, "over the limit of 24 MiB"),
    ],
    ids=lambda value: str(value)[:10],
)
def test_an_operator_that_fails_gives_no_result_and_stops_no_node(filled, table, operator, args, cause):
    reason = mapped(filled, table, operator, args)
    assert reason.startswith("invalid: ") and cause in reason
    assert len(mapped(filled, table, "rows")) == len(ROWS)


def test_a_node_without_the_operator_does_not_pass_for_one_without_rows():
    sim, db = cluster(2, rules=RULES)
    create(db)
    sim.add("plain", join="n0")
    settle(sim, "n0")
    sim.connect("plain", autocommit=True).execute("INSERT INTO own VALUES (1, 1)")
    assert "on plain, no rule" in mapped(db, "own", "rows")
    sim.crash("plain")
    assert mapped(db, "own", "rows").startswith("unavailable: plain did not answer")


def test_shares_hold_every_commit_before_them():
    sim, db = cluster(4, rules=RULES)
    create(db)
    settle(sim, "n0")
    names, expected = [f"n{number}" for number in range(4)], []
    reads = [
        lambda table: scanned(sim, names, table),
        lambda table: mapped(db, table, "rows"),
        lambda table: sorted(db.execute(f"SELECT * FROM {table}")),
    ]
    for read in reads:
        for table in PLACEMENTS:
            rows = ROWS[len(expected) :][:8]
            expected += rows
            db.execute_program([(f"INSERT INTO {each} VALUES (?, ?)", rows) for each in PLACEMENTS])
            assert read(table) == expected


def test_a_deposed_leader_serves_no_share():
    sim, db = cluster(3)
    db.execute("CREATE TABLE t (k INTEGER PRIMARY KEY) WITH (fragments = 1)")
    db.execute("INSERT INTO t VALUES (1)")
    settle(sim, "n0")
    ((leader,),) = db.execute("SELECT node FROM p2_replicas WHERE table_name = 't' AND role = 'leader'")
    others = sorted({"n0", "n1", "n2"} - {leader})
    sim.partition([leader], others)
    assert request(sim.connect(leader), "scanLocal", "t", [])["failed"].startswith("unavailable")
    sim.connect(others[0], autocommit=True).execute("INSERT INTO t VALUES (2)")
    assert scanned(sim, others, "t") == [(1,), (2,)]


def check_or_unavailable(db, rng):
    """Returns whether there was an answer."""
    table = rng.choice(list(PLACEMENTS))
    if rng.random() < 0.5:
        answer, wanted = mapped(db, table, "rows"), ROWS
    else:
        replies = request(db, "joinStart", "few", table, [1], [1], ["=="], "semijoin")
        answer, wanted = replies.get("failed") or sorted(replies["rows"]), [(k, k, v) for k, v in ROWS if not k % 97]
    assert answer.startswith("unavailable") if isinstance(answer, str) else answer == wanted
    return not isinstance(answer, str)


def start_balancing(seed, count):
    sim, db = cluster(count, seed, RULES, latency=(0.001, 0.01))
    create(db)
    db.execute("CREATE TABLE few (k INTEGER PRIMARY KEY) REPLICATED")
    db.executemany("INSERT INTO few VALUES (?)", [(k,) for k in range(0, len(ROWS), 97)])
    fill(sim, count)
    return sim, db


def test_an_operator_is_exact_while_rows_move():
    sim, db = start_balancing(1, 5)
    moves, retries = sim.watch("db::moved"), sim.watch("db::retry")
    while len(moves) < 4:
        sim.run(60, until=lambda: any(sim.table(f"n{number}", "db::moving") for number in range(5)))
        assert sum(mapped(db, "ranged", "sum", 0)) == sum(k for k, _ in ROWS) and sim.now < 60
    assert any(retry.node == "n0" and retry.fields[2] == "stale" for retry in retries)


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 20))])
def test_an_operator_is_exact_or_fails_under_faults(seed):
    sim, db = start_balancing(seed, 5)
    rng, others, answered = random.Random(seed), ["n1", "n2", "n3", "n4"], 0
    for _ in range(10):
        victim = rng.choice(others)
        fault = rng.choice([sim.crash, sim.restart, lambda name: sim.partition([name])])
        sim._clock.at(sim.now + rng.uniform(0, 0.06), fault, victim)  # While the request is under way.
        for _ in range(2):
            answered += check_or_unavailable(db, rng)
        sim.run(0.1)
        sim.heal()
        sim.restart(victim)
        sim.run(rng.choice([0, 1, 8]))
    assert answered >= 10
