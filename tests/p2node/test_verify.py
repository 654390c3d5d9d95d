"""Comparing replicas, and saying when a cluster can tolerate no failure."""

import json

import pytest

from dbops.model.catalog import read_catalog
from dbops.storage import layout
from p2node._cli.tolerance import tolerated_failures
from p2node._cli.verifying import describe, verify
from p2node._disk import open_disk
from p2node._local_cluster import LocalCluster, NodeProcess
from tests.dbops.clusters import cluster, settle
from tests.p2node.processes import cli

TABLE = "CREATE TABLE t (k INTEGER PRIMARY KEY, v) WITH (fragments = 1)"


def filled(count=3, **options):
    sim, db = cluster(count, **options)
    db.executescript(f"{TABLE}; INSERT INTO t VALUES (1, 1), (2, 'two'), (3, NULL)")
    settle(sim, "n0")
    sim.run(1)
    return sim, db


def change(store, statement):
    """Behind the log's back."""
    ((name,),) = store.execute("SELECT 'rows_' || number FROM stored_tables")
    store.execute(statement.format(name))


def store_of(sim, name):
    return sim._host(name).node.store.write(in_element=False)


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_replicas_agree_while_writes_go_on(seed):
    sim, db = filled(seed=seed)
    writes, is_over = [], False

    def write():
        writes.extend(sim.submit(f"n{n % 3}", "INSERT INTO t VALUES (?, 0)", (10 + len(writes),)) for n in range(4))
        if not is_over:
            sim._clock.at(sim.now + 0.004, write)

    write()
    reports = [verify(db, 30) for _ in range(6)]
    is_over = True
    sim.run(2)
    assert reports == [{"agree": 2, "differ": [], "not_compared": []}] * 6
    assert len(writes) > 20 and all(each.done and not each.error for each in writes)
    for table in "comparison", "finding", "digesting", "checkpoint":
        assert not any(sim.table(f"n{n}", f"db::{table}") for n in range(3))


@pytest.mark.parametrize(
    "damage", ["UPDATE {} SET c1 = 1.0 WHERE c0 = 1", "DELETE FROM {} WHERE c0 = 3", "INSERT INTO {} VALUES (4, 4)"]
)
def test_the_replica_that_differs_is_named(damage):
    sim, db = filled()
    change(store_of(sim, "n1"), damage)
    report = verify(db, 30)
    assert [each["sides"] for each in report["differ"]] == [[["n0", "n2"], ["n1"]]]
    assert "fragment 1 of t: n1 differs from n0 and n2 at log index" in describe(report)


def test_the_layout_of_columns_does_not_count():
    sim, db = filled()
    db.executescript(
        "ALTER TABLE t ADD COLUMN a REAL DEFAULT 1; ALTER TABLE t ADD COLUMN b DEFAULT 'b'; ALTER TABLE t DROP COLUMN v"
    )
    sim.run(1)
    (table,) = read_catalog(sim.table("n1", "db::catalog")[0][2]).schema.tables
    layout.ensure(store_of(sim, "n1"), 1, layout.layout_of(table))
    change(store_of(sim, "n2"), "UPDATE {} SET c1 = 'in a dropped column'")
    assert verify(db, 30) == {"agree": 2, "differ": [], "not_compared": []}


def test_replicas_out_of_reach_are_named_and_the_others_compared():
    sim, db = filled()
    assert tolerated_failures(db) == 1
    change(store_of(sim, "n1"), "DELETE FROM {}")
    sim.crash("n2")
    report = verify(db, 30)
    assert [each["nodes"] for each in report["not_compared"]] == [["n2"], ["n2"]]
    assert [each["sides"] for each in report["differ"]] == [[["n0"], ["n1"]]]
    assert tolerated_failures(db) == 0
    sim.crash("n1")
    sim.run(10)
    assert describe(verify(db, 30)).count("most of its copies are out of reach") == 2


def test_a_table_that_asks_for_one_copy_does_not_count_against_tolerance():
    _, db = cluster(3)
    db.execute("CREATE TABLE t (k PRIMARY KEY) WITH (replicas = 1)")
    assert tolerated_failures(db) == 1


def test_the_commands_find_a_changed_row_and_a_lack_of_tolerance(tmp_path):
    with LocalCluster(data=tmp_path) as local:
        first, second, third = local.start(3)
        ask = "--node", first.address
        cli("sql", f"{TABLE}; INSERT INTO t VALUES (1, 'right')", *ask)
        output = cli("status", "--wait", "--verify", *ask).stdout
        assert "2 fragments agree" in output and "no failure" not in output
        third.process.terminate()
        third.wait()
        assert f"could not compare {third.address}" in cli("status", "--verify", *ask, status=1).stdout
        with open_disk(tmp_path / "node3") as disk:
            change(disk.store.write(in_element=False), "UPDATE {} SET c1 = 'wrong'")
            disk.store.sync()
        local.nodes[2] = NodeProcess(["--data", str(tmp_path / "node3"), "--listen", third.address])
        report = json.loads(cli("status", "--wait", "--verify", "--json", *ask, status=1).stdout)
        assert [(each["contents"], each["sides"][1]) for each in report["verified"]["differ"]] == [
            ("t", [third.address])
        ]
        assert "can tolerate no failure" in cli("leave", "--node", third.address).stdout
        assert "can tolerate no failure" in cli("status", "--node", second.address).stdout


def test_leave_minds_local_rows(nodes):
    first = nodes.start()
    ask = "--node", nodes.start("--join", first.address).address
    cli("sql", "CREATE TABLE own (x) LOCAL; CREATE TABLE empty (x) LOCAL; INSERT INTO own VALUES (1), (2)", *ask)
    assert "has LOCAL rows (2 of own)" in cli("leave", *ask, status=1).stderr
