"""Keyed updates that run at their leaders as a program commits, beside SQLite; and what such a commit costs."""

import sqlite3
from collections import Counter
from random import Random

import pytest

import p2node
from tests.dbops.twin import LATENCY_S, Twin, canonical

KEYS = 12
TABLES = {
    "a (k INTEGER PRIMARY KEY, v CHECK (v < 40))": "WITH (fragments = 3)",
    "b (k INTEGER, name TEXT COLLATE NOCASE, v REAL NOT NULL, w AS (v * 2), PRIMARY KEY (k, name))": (
        "PARTITION BY HASH (k) WITH (colocate = 'a')"
    ),
}


@pytest.fixture
def twin():
    twin = Twin()
    for definition, placement in TABLES.items():
        twin.create(definition, placement)
    for k in range(KEYS):
        twin.both(f"INSERT INTO a VALUES ({k}, 0)")
        twin.both(f"INSERT INTO b VALUES ({k}, 'x', 0)")
    return twin


def random_statement(rng):
    k, keys = rng.randrange(KEYS + 1), [rng.randrange(KEYS) for _ in range(rng.randint(1, 4))]
    choices = [
        (8, "UPDATE a SET v = v + ? WHERE k = ?", [(rng.randint(-5, 9), str(each)) for each in keys]),
        (3, f"UPDATE a SET v = -v WHERE k = {k}", ()),
        (2, "UPDATE a SET v = v * 1.0 WHERE k = :k + 0", {"k": k}),
        (1, "UPDATE a SET v = 1 WHERE k = ? AND v > 0", (k,)),
        (1, "UPDATE a SET v = v + 1 WHERE k IN (?, ?)", (k, keys[0])),
        (1, "UPDATE a SET v = 40 WHERE k = ?", (k,)),
        (6, "UPDATE b SET v = w + rowid % 1 + ? WHERE k = ? AND name = 'X'", [(1, each) for each in keys]),
        (1, "UPDATE b SET v = NULL WHERE k = ? AND name = 'x'", (k,)),
        (2, "DELETE FROM b WHERE k = ? AND name = ?", (k, "y")),
        (4, "INSERT INTO b VALUES (?, ?, 1)", (k, rng.choice("yyzuvw"))),
        (1, "SELECT sum(v) FROM a", ()),
        (1, "SELECT changes()", ()),
    ]
    return rng.choices(choices, [weight for weight, *_ in choices])[0][1:]


def on_sqlite(oracle, program):
    oracle.execute("SAVEPOINT program")
    try:
        return [(oracle.executemany if isinstance(sets, list) else oracle.execute)(sql, sets) for sql, sets in program]
    except sqlite3.Error:
        oracle.execute("ROLLBACK TO program")
        raise
    finally:
        oracle.execute("RELEASE program")


def test_random_programs_do_what_sqlite_does(twin):
    rng, db, ends = Random(1), twin.cluster.sim.connect("n1", autocommit=True), Counter()
    for _ in range(60):
        program = [random_statement(rng) for _ in range(rng.randint(1, 4))]
        program = [each for at, each in enumerate(program) if at or "changes" not in each[0]] or [("SELECT 1", ())]
        try:
            expected = [each.rowcount for each in on_sqlite(twin.oracle, program)]
        except sqlite3.IntegrityError:
            with pytest.raises(p2node.IntegrityError):
                db.execute_program(program)
            ends["failed"] += 1
        else:
            assert [each.rowcount for each in db.execute_program(program)] == expected, program
            ends["committed"] += 1
    assert min(ends["failed"], ends["committed"]) > 5
    for query in "SELECT * FROM a", "SELECT * FROM b":
        assert canonical(db.execute(query)) == canonical(twin.oracle.execute(query))


def test_a_program_of_keyed_writes_reads_nothing_and_logs_once_at_its_home(twin):
    sim = twin.cluster.sim
    db = sim.connect("n1", autocommit=True)
    program = [("UPDATE a SET v = v + 1 WHERE k = ?", [(k,) for k in range(KEYS)])]
    db.execute_program(program)
    sim.run(1)
    scans, entries = sim.watch("db::scan"), sim.watch("db::log")
    db.execute_program([*program, "INSERT INTO b VALUES (1, 'y', 1)"])
    sim.run(1000 * LATENCY_S)
    logged = {each.fields[1:3]: each.fields[4].fields[2].name for each in entries if each.kind == "insert"
              if each.fields[4].name == "db::entry"}  # fmt: skip
    assert not scans
    assert Counter(logged.values()) == {"db::prepare": 2, "db::commitHome": 1, "db::finishAll": 2, "db::forgetAll": 1}
    assert db.execute("SELECT min(v), max(v), (SELECT count(*) FROM b) FROM a").fetchall() == [(2, 2, KEYS + 1)]


def transfer(twin, payer, payee, amount=1, at="n1"):
    sets = [(-amount, payer), (amount, payee)]
    return twin.cluster.sim.submit(at, [("UPDATE a SET v = v + ? WHERE k = ?", sets)])


@pytest.fixture
def pairs(twin):
    """Disjoint pairs of keys. The first lies in two fragments, so the others wait while it commits."""
    sim, apart = twin.cluster.sim, None
    for key in range(1, KEYS):
        seen, pending = sim.watch("db::twoPhase"), transfer(twin, 0, key, 0)
        sim.run(1)
        assert pending.done
        apart = apart or (seen and key)
    rest = [key for key in range(1, KEYS) if key != apart]
    return [(0, apart), *zip(rest[::2], rest[1::2], strict=True)]


def balances(twin):
    return dict(twin.cluster.sql("SELECT k, v FROM a").rows)


def test_programs_that_come_together_commit_as_one_unless_they_share_a_key(twin, pairs):
    sim = twin.cluster.sim
    components, pendings = sim.watch("db::component"), [transfer(twin, *pair) for pair in [*pairs, pairs[-1]]]
    sim.run(0.5)
    assert [(each.done, each.error) for each in pendings] == [(True, None)] * (len(pairs) + 1)
    assert [each.kind for each in components].count("insert") == len(pairs) - 1
    assert sorted(balances(twin).values()) == [-2, *[-1] * (len(pairs) - 1), *[1] * (len(pairs) - 1), 2]


def test_programs_behind_a_slow_composite_gather_but_do_not_wait_for_it_long(twin, pairs):
    sim = twin.cluster.sim
    holder = sim.connect("n0", autocommit=True)
    holder.execute("BEGIN")
    holder.execute("UPDATE a SET v = 5 WHERE k = ?", pairs[1][:1])
    sim.run(0.1)
    middle = len(pairs) // 2
    _, blocked, *_ = [transfer(twin, *pair) for pair in pairs[:middle]]
    assert sim.run(0.1, until=lambda: sim.table("n1", "db::component"))
    rounds, late = sim.watch("db::compose"), []
    for pair in pairs[middle:]:
        late.append(transfer(twin, *pair))
        sim.run(0.1 / middle)
    sim.run(0.2)
    assert len(rounds) == 1 and not blocked.done
    assert [(each.done, each.error) for each in late] == [(True, None)] * len(late)


def test_a_components_error_is_its_own(twin, pairs):
    components = twin.cluster.sim.watch("db::component")
    *sound, broken = [transfer(twin, *pair, amount=1 if pair != pairs[-1] else 40) for pair in pairs]
    twin.cluster.sim.run(0.5)
    assert components and isinstance(broken.error, p2node.IntegrityError)
    assert all(each.done and each.error is None for each in sound)
    assert sorted(balances(twin).values()) == [*[-1] * len(sound), 0, 0, *[1] * len(sound)]


def test_a_components_wait_for_a_lock_is_its_own(twin, pairs):
    sim = twin.cluster.sim
    holder = sim.connect("n0", autocommit=True)
    holder.execute("BEGIN")
    holder.execute("UPDATE a SET v = 5 WHERE k = ?", pairs[-1][:1])
    sim.run(0.1)  # So that it is the older.
    components, (*free, blocked) = sim.watch("db::component"), [transfer(twin, *pair) for pair in pairs]
    sim.run(1.5)
    assert components and not blocked.done
    assert all(each.done and each.error is None for each in free)
    holder.commit()
    assert sim.run(1, until=lambda: blocked.done) and blocked.error is None
    assert sum(balances(twin).values()) == 5
    assert not sim.table("n1", "db::attempt") and not sim.table("n1", "db::setback")


@pytest.mark.parametrize("phase", ["prepare", "decide"])
def test_members_take_effect_once_though_the_links_break(twin, pairs, phase):
    sim = twin.cluster.sim
    pendings = [transfer(twin, *pair) for pair in pairs]
    assert sim.run(1, until=lambda: any(row[1][3] < 0 and row[2] == phase for row in sim.table("n1", "db::todo")))
    for other in "n0", "n2":
        sim.cut(other, "n1", one_way=True)
    sim.run(5)
    sim.heal()
    assert sim.run(20, until=lambda: all(each.done for each in pendings))
    assert [each.error for each in pendings] == [None] * len(pairs)
    assert sorted(balances(twin).values()) == [-1] * len(pairs) + [1] * len(pairs)


def test_composites_that_wait_for_each_other_do_not_wait_to_be_disbanded(twin, pairs):
    sim = twin.cluster.sim
    retries, pendings = sim.watch("db::retry"), [transfer(twin, *pair, at=at) for at in ("n0", "n1") for pair in pairs]
    assert sim.run(0.5, until=lambda: all(each.done for each in pendings))
    assert any(each.fields[1][3] < 0 for each in retries)
    assert sorted(balances(twin).values()) == [-2] * len(pairs) + [2] * len(pairs)
