"""Range tables: their order, which fragments a statement visits, and moving a border."""

import random
from typing import NamedTuple

import pytest

from dbops.model import positions
from dbops.model.catalog import CATALOG, read_catalog
from dbops.storage import slices
from elements.values import Fact
from tests.dbops.twin import Twin

VALUES = [
    *(None, 0, -0.0, 1, -1, 1.5, -2.5, 7, "7", 7.0, 2**53, 2**53 + 1, float(2**53), 2**63 - 1, -(2**63), 1e300, -9e999),
    *("", "a", "A", "a ", "ab", "B", "é", "a\0b", "10", "9", b"", b"\0", b"\0\1", b"a", b"\xff"),
]
TYPES = ["", "INTEGER", "REAL", "TEXT", "TEXT COLLATE NOCASE", "COLLATE RTRIM"]


class Moved(NamedTuple):
    rows: int
    is_partial: bool
    is_blocked: bool


def catalog(cluster):
    return read_catalog(cluster.sim.table("n0", "db::catalog")[0][-1])


def shift(cluster, donor, receiver=None, rows=None):
    """Move a border as the balancer would, into a spare unless a receiver is given. No user can ask for this."""
    sim, family = cluster.sim, catalog(cluster).fragments[donor].family

    def spares():
        return [n for n, each in catalog(cluster).fragments.items() if each.family == family and each.start is None]

    if receiver is None and not spares():
        sim.send("db::insist", "n0", CATALOG, Fact("byTest"), Fact("db::amend", (Fact("db::spare", (family, None)),)))
        assert sim.run(30, until=spares)
    epoch, completed = catalog(cluster).span_epoch(donor), sim.watch("db::completed")
    move = Fact("db::shift", (donor, epoch, receiver or spares()[0], rows, None))
    sim.send("db::submit", "n0", "n0", Fact("byTest"), move, 30)

    def results():
        return [each.fields[2] for each in completed if each.fields[1] == Fact("byTest")]

    assert sim.run(30, until=results)
    result = Moved(*results()[0][:3])
    if result.rows or not result.is_blocked:
        assert sim.run(30, until=lambda: catalog(cluster).span_epoch(donor) > epoch)
    return result


def fragments(twin, table="t"):
    """In the order of their spans."""
    current = catalog(twin.cluster)
    return current.fragments_of(current.schema.table(table))


def scramble(twin, rng, turns):
    for _ in range(turns):
        order = fragments(twin)
        at = rng.randrange(len(order))
        neighbours = order[max(at - 1, 0) : at] + order[at + 1 : at + 2]
        receiver = rng.choice([None, None, *neighbours])
        shift(twin.cluster, order[at], receiver, rng.choice([3, 10, 40, None if receiver else 20]))


@pytest.mark.parametrize("kind", TYPES)
def test_positions_are_in_sqlites_order(kind):
    twin = Twin()
    twin.create(f"t (v {kind})", "PARTITION BY RANGE (v)", [(value,) for value in VALUES])
    ranked = twin.oracle.execute("SELECT v, dense_rank() OVER (ORDER BY v) FROM t").fetchall()
    places = positions.positions(catalog(twin.cluster).schema.table("t"), ranked)
    assert [sorted(set(places)).index(place) + 1 for place in places] == [rank for _, rank in ranked]


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(3, 300))])
def test_any_borders_give_sqlites_answers(seed):
    rng, twin = random.Random(seed), Twin()
    placement = rng.choice(["RANGE (a, b)", "RANGE (a, b)", "RANGE (a)", "HASH (a)"])
    rows = [(rng.choice(VALUES), rng.choice(VALUES), number) for number in range(150)]
    twin.create(f"t (a {rng.choice(TYPES)}, b {rng.choice(TYPES)}, n INTEGER)", f"PARTITION BY {placement}", rows)
    scramble(twin, rng, 12)
    conditions = ["a < ?1", "a <= ?1", "?1 < a", "a >= ?1 AND a < ?2", "a BETWEEN ?1 AND ?2", "a = ?1", "a > ?1 = 0"]
    conditions += ["a = ?1 AND b > ?2", "a IN (?1, ?2) AND b <= ?2", "(a, b) > (?1, ?2)", "a NOT BETWEEN ?1 AND ?2"]
    for condition in conditions * 3:
        parameters = (rng.choice(VALUES), rng.choice(VALUES))[: 1 + ("?2" in condition)]
        twin.check(f"SELECT n FROM t WHERE {condition}", parameters)
        order = rng.choice(["a, b, n", "a DESC, b DESC, n", "a, b DESC, n", "b, n", "a NULLS LAST, n"])
        twin.check(f"SELECT n FROM t WHERE {condition} ORDER BY {order} LIMIT 4 OFFSET 2", parameters, ordered=True)
    twin.both("UPDATE t SET a = b, b = a WHERE n % 3 = 0")
    twin.both("DELETE FROM t WHERE a > 5 AND a < 'b'")
    scramble(twin, rng, 6)
    twin.check("SELECT * FROM t")
    for alias in "a", "'a'":
        twin.check(f"SELECT -n AS {alias} FROM t ORDER BY a LIMIT 3", ordered=True)


def in_eighths():
    twin = Twin()
    twin.create("t (k INTEGER PRIMARY KEY, v)", "PARTITION BY RANGE (k)", [(k, k) for k in range(800)])
    for _ in range(7):
        assert shift(twin.cluster, fragments(twin)[0], rows=100).rows == 100
    return twin


@pytest.fixture(scope="module")
def eighths():
    twin = in_eighths()
    twin.cluster.sim.run(60)  # The moves' heat fades.
    return twin


def heat(twin):
    return dict(twin.cluster.sql("SELECT fragment, sum(heat) FROM p2_replicas WHERE table_name = 't' GROUP BY 1").rows)


@pytest.mark.parametrize(
    ("rest", "visited"),
    [
        ("WHERE k BETWEEN 110 AND 190", 1),
        ("WHERE k >= '150' AND k < 299", 2),
        ("WHERE k > 500 AND k < 400", 0),
        ("ORDER BY k LIMIT 5", 1),
        ("ORDER BY k DESC LIMIT 150", 3),
        ("WHERE k > 350 ORDER BY 1 LIMIT 5", 1),
        ("ORDER BY v LIMIT 5", 8),
    ],
)
def test_a_query_visits_only_the_fragments_that_it_needs(eighths, rest, visited):
    before = heat(eighths)
    eighths.check(f"SELECT k, v FROM t {rest}", ordered="ORDER" in rest)
    assert sum(after > before[fragment] for fragment, after in heat(eighths).items()) == visited


def test_a_long_move_goes_in_slices(monkeypatch):
    eighths = in_eighths()
    monkeypatch.setattr(slices, "SLICE_ROWS", 30)
    donor, receiver = fragments(eighths)[:2]
    results = [shift(eighths.cluster, donor, receiver) for _ in range(4)]
    assert [moved.is_partial for moved in results] == [True, True, True, False]
    assert sum(moved.rows for moved in results) == 100 and donor not in fragments(eighths)
    eighths.check("SELECT * FROM t WHERE k < 150")


def test_rows_with_one_partition_key_stay_together():
    twin = Twin()
    twin.create("t (a, n)", "PARTITION BY RANGE (a)", [(1, n) for n in range(100)])
    assert shift(twin.cluster, fragments(twin)[0], rows=50) == Moved(0, is_partial=False, is_blocked=True)
    assert len(fragments(twin)) == 1


def test_a_write_that_needs_the_whole_table_gets_it():
    eighths = in_eighths()
    eighths.both("UPDATE OR REPLACE t SET k = 2 WHERE k = 700")
    eighths.check("SELECT * FROM t")
