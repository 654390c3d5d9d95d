"""With AUTOINCREMENT, a new key is above every key that was ever committed, whichever node stored that one."""

import random

import pytest

import p2node
from tests.dbops.clusters import cluster, settle
from tests.support import one_sqlite

TABLE = "CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT, u UNIQUE)"
GENERATE = "INSERT INTO t DEFAULT VALUES"
MANY = "WITH RECURSIVE n (k) AS (SELECT 100 UNION ALL SELECT k + 1 FROM n LIMIT 3000) SELECT k"


def next_key(db):
    return db.execute(GENERATE).lastrowid


def leader_of_counters(sim, names):
    return next(name for name in names if any(row[1] == 0 for row in sim.table(name, "db::serving")))


@pytest.mark.parametrize(
    "script",
    [
        "INSERT INTO t VALUES (3, 3); INSERT INTO t VALUES (4, 4); REPLACE INTO t VALUES (500, 5)",
        "BEGIN; INSERT INTO t VALUES (70, 1); DELETE FROM t; COMMIT",
        "BEGIN; INSERT INTO t VALUES (7, 1); SAVEPOINT s; INSERT INTO t VALUES (70, 2); ROLLBACK TO s; COMMIT",
        "REPLACE INTO t VALUES (70, 1), (7, 1)",
        "INSERT OR IGNORE INTO t VALUES (7, 1), (70, 1)",
        f"INSERT INTO t (id) {MANY} FROM n",
        f"CREATE TABLE many AS {MANY} FROM n; INSERT INTO t SELECT k, k FROM many",
        "CREATE TABLE s (k); CREATE TRIGGER pass AFTER INSERT ON s BEGIN INSERT INTO t VALUES (new.k, 1);"
        "DELETE FROM t; END; INSERT INTO s VALUES (70)",
        f"BEGIN; DROP TABLE t; {TABLE}; INSERT INTO t VALUES (70, 1); DELETE FROM t; COMMIT",
        "BEGIN; UPDATE sqlite_sequence SET seq = 5; INSERT INTO t VALUES (70, 1); DELETE FROM t; COMMIT",
        "BEGIN; INSERT INTO t VALUES (70, 1); DELETE FROM t; UPDATE sqlite_sequence SET seq = 5; COMMIT",
    ],
)
def test_a_given_key_is_not_generated_after_its_row_is_deleted(three, db, script):
    oracle, giver = one_sqlite(), three.sim.connect("n1", autocommit=True)
    for each, other in (oracle, oracle), (db, giver):
        each.execute(TABLE)
        next_key(each)
        other.execute("INSERT INTO t VALUES (2, NULL)")
        other.executescript(script)
        other.execute("DELETE FROM t")
    assert next_key(db) == next_key(oracle)


@pytest.mark.parametrize("write", ["update", "upsert", "program", "executemany", "step", "step that deletes"])
def test_other_ways_to_give_a_key(three, db, write):
    giver = three.sim.connect("n1", autocommit=True)
    db.execute(TABLE)
    next_key(db)
    giver.execute("INSERT INTO t VALUES (2, 2)")
    if write == "update":
        giver.execute("UPDATE t SET id = 700 WHERE id = 2")
    elif write == "upsert":
        giver.execute("INSERT INTO t VALUES (2, 2) ON CONFLICT DO UPDATE SET id = 700")
    elif write == "program":
        giver.execute_program(["INSERT INTO t VALUES (700, 3)", "DELETE FROM t"])
    elif write == "executemany":
        giver.executemany("INSERT INTO t VALUES (?, NULL)", [(key,) for key in range(3, 701)])
    else:
        job = p2node.Job("give")

        @job.step(table="t", key="id")
        def give(tx, records):
            tx.executemany("INSERT INTO t VALUES (:id, NULL)", records)
            if write == "step that deletes":
                tx.executemany("DELETE FROM t WHERE id = :id", records)

        job.run(giver, [{"id": 70}, {"id": 700}], run=write)
    giver.execute("DELETE FROM t")
    assert next_key(db) == 701


def test_a_key_among_those_that_another_node_gives_back(three, db):
    db.execute(TABLE)
    db.executescript("BEGIN; INSERT INTO t (u) VALUES (1), (2), (3), (4); ROLLBACK")
    three.sql("SELECT * FROM sqlite_sequence", at="n1")
    three.sql("INSERT INTO t VALUES (2, 2)", at="n1")
    three.sql("DELETE FROM t", at="n1")
    assert next_key(db) == 3


def test_a_given_key_whose_commit_fails_leaves_no_gap(db):
    db.execute(TABLE)
    db.execute("INSERT INTO t (u) VALUES (1)")
    for key in "NULL", 70, 80:
        with pytest.raises(p2node.IntegrityError):
            db.execute(f"INSERT INTO t VALUES ({key}, 1)")
    assert next_key(db) == 2


def test_only_a_key_above_those_that_the_counter_has_waits(three, db):
    def extra_trips(sql, at):
        return three.sql(sql.format("t"), at=at).round_trips - three.sql(sql.format("plain"), at=at).round_trips

    db.execute("CREATE TABLE t (id INTEGER PRIMARY KEY AUTOINCREMENT) REPLICATED")
    db.execute("CREATE TABLE plain (id INTEGER PRIMARY KEY) REPLICATED")
    for number, at in enumerate(three.addresses):
        top = 1000 * (number + 1)
        extra_trips(f"INSERT INTO {{}} VALUES ({top})", at)
        assert extra_trips(f"INSERT INTO {{}} VALUES ({top + 1}), ({top + 2})", at) <= 1
        assert extra_trips(f"INSERT INTO {{}} VALUES ({top - 1})", at) == 0
        extra_trips("INSERT INTO {} VALUES (NULL)", at)
        assert extra_trips("INSERT INTO {} VALUES (NULL)", at) == 0


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 12))])
def test_a_given_key_outlasts_its_gateway_and_the_counters_leader(seed):
    sim, db = cluster(3, seed)
    rng, names = random.Random(seed), ["n0", "n1", "n2"]
    db.execute(TABLE)
    for crashes_gateway, step in (True, 1), (False, 1), (True, 500), (False, 500):
        giver, taker = (sim.connect(name, autocommit=True) for name in rng.sample(names, 2))
        key = next_key(taker) + step
        taker.executescript("BEGIN; INSERT INTO t (u) VALUES (1), (2), (3); ROLLBACK")
        sim.run(rng.choice([0, 1]))
        giver.execute_program([f"INSERT INTO t VALUES ({key}, NULL)", "DELETE FROM t"])
        victim = giver.node if crashes_gateway else leader_of_counters(sim, names)
        sim.crash(victim)
        sim.restart(victim)
        settle(sim, "n0")
        assert next_key(sim.connect(taker.node, autocommit=True)) > key


def test_a_request_that_is_sent_again_does_not_take_the_counter_back():
    sim, db = cluster(3)
    names = ["n0", "n1", "n2"]
    db.execute(TABLE)
    leader = leader_of_counters(sim, names)
    asker, third = (name for name in names if name != leader)
    sim.connect(asker, autocommit=True).executescript("BEGIN; INSERT INTO t (u) VALUES (1), (2); ROLLBACK")
    pending = sim.submit(asker, GENERATE)
    assert sim.run(until=lambda: sim.table(leader, "db::counter")[0][3] == 1)
    sim.partition([asker], [leader, third])  # The answer is lost.
    racing = sim.submit(leader, [GENERATE, "DELETE FROM t WHERE id = 2"])
    sim.run(8)
    sim.heal()
    assert sim.run(until=lambda: pending.done and racing.done)
    assert not racing.error
    assert next_key(sim.connect(third, autocommit=True)) > 2
