"""Whichever element of the database fails, and however, a statement is at worst given up. No node stops."""

import random
from contextlib import suppress

import pytest

import p2node
from elements.runtime.stages import Context, Stages
from elements.strand.stage import Stage
from p2node._programs import shared_program
from tests.dbops.clusters import cluster, request, settle

RULES = "chord.olg"
STAGES = {
    each.definition.element.__name__: each.definition
    for strand in shared_program([RULES]).strands
    for each in strand.elements
    if isinstance(each, Stage) and each.definition.rule.strict
}
# They are given nothing that a user's input could make fail.
OF_THE_STORE = {"ApplyChanges", "InstallSnapshot", "InheritRows", "Durability", "PaceSettling"}
ERRORS = MemoryError(), OSError(24, "Too many open files"), KeyError("\ud800"), RecursionError(), UnicodeError("odd")
ACCOUNTS = 40


class Injector:
    """Fails a share of one element's calls and jobs: before they have begun, or after their first output."""

    def __init__(self, monkeypatch, name, rng):
        self.share, self.count, self._rng = 0, 0, rng
        instance, background = Stages._instance, Context.background

        def is_target(definition):
            return definition.element.__name__ == name

        def failing_instance(stages, definition):
            return (
                self._failing(instance(stages, definition)) if is_target(definition) else instance(stages, definition)
            )

        def failing_background(context, work, *rest, **options):
            background(context, self._failing(work) if is_target(context._definition) else work, *rest, **options)

        monkeypatch.setattr(Stages, "_instance", failing_instance)
        monkeypatch.setattr(Context, "background", failing_background)

    def _failing(self, call):
        def failing(argument):
            if self._rng.random() >= self.share:
                return call(argument)
            self.count += 1
            if self._rng.random() < 0.5:
                next(iter(call(argument) or ()), None)
            raise self._rng.choice(ERRORS).with_traceback(None)

        return failing


def transfer(db, rng):
    db.execute("BEGIN")
    try:
        for amount in 1, -1:
            db.execute("UPDATE account SET balance = balance + ? WHERE k = ?", (amount, rng.randrange(ACCOUNTS)))
        db.commit()
    finally:
        db.rollback()


def insert_twice(db):
    """It leaves the short path for its error."""
    with pytest.raises(p2node.IntegrityError):
        db.execute("INSERT INTO account VALUES (1, -1, 0, '')")


def read_snapshot(sim, db, other):
    """A reader that is in a writer's way moves to a snapshot."""
    db.execute("BEGIN READ ONLY")
    try:
        other.execute("UPDATE account SET note = note")
        assert db.execute("SELECT sum(balance) FROM account").fetchall() == [(0,)]
    finally:
        db.rollback()


def watch(db, other, rng):
    with db.watch("SELECT k, balance FROM account") as wide, db.watch("SELECT sum(balance) FROM account") as total:
        assert total.poll(5) in ([], [(1, (0,))])
        wide.poll(5)
        transfer(other, rng)
        assert sum(diff * balance for diff, (_, balance) in wide.poll(0.5)) == 0


def expect(db, sql, rows):
    assert db.execute(sql).fetchall() == rows, sql


def expect_reply(db, rows, *fields):
    replies = request(db, *fields)
    assert "failed" in replies or replies["rows"] == rows


def verify(db):
    db.send("p2Verify", db.node, db.address, 9, 1, 5)
    findings = db.receive(timeout=30).fields[2][1]
    assert len({finding for _, finding in findings if not isinstance(finding, str)}) <= 1


def workload(sim, rng):
    """Each action touches other elements, and checks whatever answer it gets."""
    db, other = (sim.connect(name, autocommit=True, timeout=4) for name in rng.sample(["n0", "n1", "n2"], 2))
    moving = sim.connect("n0", autocommit=True, timeout=4, strategy="rehash")
    whole = sim.connect("n1", autocommit=True, timeout=4, strategy="tree", missed="error")
    restricted = sim.connect("n2", timeout=4, client="analyst")
    yield lambda: transfer(db, rng)
    yield lambda: db.execute("UPDATE account SET note = ? WHERE k = ?", (str(rng.random()), rng.randrange(ACCOUNTS)))
    yield lambda: db.execute("INSERT OR IGNORE INTO account VALUES (1, -1, 0, '')")
    yield lambda: insert_twice(db)
    yield lambda: expect(db, "SELECT sum(balance), count(*) FROM account", [(0, ACCOUNTS)])
    yield lambda: expect(db, "SELECT zeroblob(5000) FROM account", [(bytes(5000),)] * ACCOUNTS)
    yield lambda: expect(moving, "SELECT count(*) FROM account a JOIN account b ON a.twin = b.twin", [(ACCOUNTS,)])
    yield lambda: expect(whole, "SELECT count(*) FROM own", [(3,)])
    yield lambda: expect_reply(db, [(ACCOUNTS,)], "aggregateData", "account", [], ["*"], ["count"], "auto")
    yield lambda: request(db, "mapData", "account", [], "unknown", None)
    yield lambda: db.execute("SELECT * FROM p2_replicas").fetchall()
    yield lambda: db.execute("INSERT INTO brief VALUES (unixepoch())")
    yield lambda: db.executescript("DROP INDEX IF EXISTS by_note; CREATE INDEX by_note ON account (k, note)")
    yield lambda: read_snapshot(sim, db, other)
    yield lambda: watch(restricted, other, rng)
    yield lambda: verify(db)
    yield lambda: sim.run(5)  # For upkeep.


def start(seed):
    sim, db = cluster(3, seed)
    db.execute("CREATE TABLE account (k INTEGER PRIMARY KEY, twin, balance, note)")
    db.executemany("INSERT INTO account VALUES (?1, -?1, 0, '')", [(k,) for k in range(ACCOUNTS)])
    db.executescript("CREATE TABLE own (v) LOCAL; CREATE TABLE brief (at) WITH (ttl = 1, ttl_column = 'at')")
    db.execute("GRANT SELECT ON account TO analyst")
    for name in "n0", "n1", "n2":
        sim.connect(name, autocommit=True).execute("INSERT INTO own VALUES (1)")
    return sim, db


def test_every_other_element_has_a_rule_for_its_failure():
    assert {name for name, stage in STAGES.items() if stage.fault is None} == OF_THE_STORE


@pytest.mark.parametrize("name", sorted(STAGES.keys() - OF_THE_STORE))
@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 8))])
def test_a_failing_element_stops_no_node(name, seed, monkeypatch):
    rng, (sim, _) = random.Random(f"{name} {seed}"), start(seed)
    injector = Injector(monkeypatch, name, rng)
    if name == "ReadChunk":
        sim.add("n3", join="n0")
    if name == "Outflow":  # Only batches that wait for credit reach it.
        monkeypatch.setattr("dbops.storage.batches.BATCH_BYTES", 1)
    for injector.share in 1, 0.2:
        for action in workload(sim, rng):
            with suppress(p2node.OperationalError):
                action()
    assert injector.count
    injector.share = 0
    settle(sim, "n0")
    for action in workload(sim, rng):
        action()
    for address in "n0", "n1", "n2":
        sim.run(until=lambda address=address: not sim.table(address, "db::claim"), seconds=5)
        assert not sim.table(address, "db::claim")


@pytest.mark.parametrize("error", ERRORS[:2])
def test_a_store_that_cannot_apply_an_entry_stops_only_its_node_and_loses_nothing(error, monkeypatch):
    (sim, db), run = start(1), Stages._instance

    def failing(stages, definition):
        if definition.element.__name__ == "ApplyChanges" and stages.workspace.address == "n1":
            raise error
        return run(stages, definition)

    with monkeypatch.context() as patch:
        patch.setattr(Stages, "_instance", failing)
        db.execute("UPDATE account SET note = 'new'")
        sim.run(10)
    expect(db, "SELECT live FROM p2_cluster", [(2,)])
    sim.restart("n1")
    settle(sim, "n0")
    stale = sim.connect("n1", reads="stale")
    expect(stale, "SELECT count(*) FROM account WHERE note = 'new'", [(ACCOUNTS,)])
