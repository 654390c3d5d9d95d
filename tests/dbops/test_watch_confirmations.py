"""A watch that cannot confirm its result ends at its timeout, and no other does."""

import pytest

import p2node
from tests.dbops.clusters import settle
from tests.dbops.test_slow_scans import SLOW_S, slow_down
from tests.dbops.test_watch_faults import table, wording

COUNT = "SELECT count(*) FROM t"
LAG_S = 8  # Until the next cut has waited long, or a silent node is given up.


def begun(sim, node, sql=COUNT, **options):
    watch = sim.connect(node, **options).watch(sql)
    assert watch.poll(0)
    return watch


def seconds_until_it_ends(sim, watch, since, match="could not confirm its result"):
    with pytest.raises(p2node.Unavailable, match=match):
        watch.poll(100)
    return sim.now - since


@pytest.mark.parametrize("sql", [COUNT, "SELECT a FROM t WHERE k = 1", "SELECT a FROM t UNION SELECT 1"])
def test_a_node_that_is_cut_off_ends_each_watch_at_its_own_timeout(sql):
    sim, _ = table(3)
    watches = {timeout: begun(sim, "n2", sql, timeout=timeout) for timeout in (3, 30)}
    spared, since = begun(sim, "n0", sql), sim.now
    sim.partition(["n2"])
    for timeout, watch in watches.items():
        assert timeout <= seconds_until_it_ends(sim, watch, since, f"for {timeout} s") < timeout + LAG_S
    assert spared.poll(30) == []


def test_a_lost_fragment_ends_relayed_fed_and_subscribed_watches():
    sim, db = table(4, "WITH (replicas = 1, fragments = 8)")
    settle(sim, "n0")
    ((victim,),) = db.execute("SELECT max(node) FROM p2_replicas WHERE table_name = 't'")
    sql, _ = wording(db, "SELECT a FROM t", lambda node: node not in ("n0", victim))
    relayed, fed = begun(sim, "n0", sql, timeout=20), begun(sim, "n0", "SELECT sum(a) FROM t", timeout=10)
    assert db.execute("SELECT count(feeds_from) FROM p2_streams").fetchall() == [(1,)]
    db.send("subscribe", db.node, db.address, 7, sql, [])
    assert db.receive(5).name == "changes"
    since = sim.now
    sim.crash(victim)
    assert 10 <= seconds_until_it_ends(sim, fed, since) < 10 + LAG_S
    assert 20 <= seconds_until_it_ends(sim, relayed, since) < 20 + LAG_S
    reply = db.receive(100)
    assert (reply.name, reply.fields[2][:32]) == ("failed", "unavailable: the watch could not")
    assert 30 <= sim.now - since < 30 + LAG_S
    sim.run(10)
    assert db.execute("SELECT * FROM p2_streams").fetchall() == []


@pytest.mark.parametrize("fault", ["crash", "pause"])
def test_a_watch_outlives_the_node_that_runs_it(fault):
    sim, db = table(4)
    settle(sim, "n0")
    sql, node = wording(db, "SELECT a FROM t WHERE k = 1", "n0".__ne__)
    watch = begun(sim, "n0", sql)
    getattr(sim, fault)(node)
    assert watch.poll(60) == []
    db.execute("UPDATE t SET a = 5")
    assert watch.poll(5) == [(-1, (1, 1)), (1, (1, 5))]


def test_outages_that_are_each_shorter_than_the_timeout_do_not_add_up():
    sim, _ = table(3)
    watch = begun(sim, "n2")
    for _ in range(3):
        sim.partition(["n2"])
        assert watch.poll(15) == []
        sim.heal()
        assert watch.poll(15) == []


def test_an_idle_watch_lasts_however_short_its_timeout_and_costs_little():
    sim, _ = table(3)
    watches = [begun(sim, f"n{number % 3}", timeout=0.5) for number in range(30)]
    answers, pings = sim.traffic["db::isCurrent"].messages, sim.watch("p2Ping")
    sim.run(60)
    assert 0 < sim.traffic["db::isCurrent"].messages == answers and not pings
    assert watches[0].poll(20) == [] and not any(watch.poll(0) for watch in watches)


@pytest.mark.parametrize(("name", "prompt_outputs"), [("t", 1), ("own", 0)])
def test_a_watch_that_is_slow_to_compute_lasts(name, prompt_outputs, monkeypatch):
    sim, db = table(2)
    db.execute("CREATE TABLE own (k, a, b) LOCAL")
    watch = begun(sim, "n0", f"SELECT a FROM {name} UNION SELECT 1", timeout=3)
    db.execute(f"INSERT INTO {name} VALUES (9, 99, 0)")
    slow_down(monkeypatch, prompt_outputs)
    since = sim.now
    assert watch.poll(200) == [(1, (99,))] and sim.now - since >= SLOW_S


def test_a_subscription_waits_for_a_slow_first_scan(monkeypatch):
    sim, db = table(2)
    slow_down(monkeypatch, prompt_outputs=0)
    db.send("subscribe", db.node, db.address, 7, COUNT, [])
    since = sim.now
    assert db.receive(200).name == "changes" and sim.now - since >= SLOW_S
