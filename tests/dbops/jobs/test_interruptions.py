"""Each record of a batch job takes effect once, through crashes and rival clients."""

import random
from collections import Counter

import pytest

import p2node
from dbops.jobs import chunks, inboxes
from dbops.jobs.inboxes import DONE
from p2node._batch import inputs
from p2node._batch.runner import Runner
from tests.dbops.clusters import cluster
from tests.dbops.jobs.bank import Bank, ClientDied, before, dying


@pytest.mark.parametrize(
    ("placement", "seed"),
    [
        ("RANGE", 2),
        *(pytest.param(("HASH", "RANGE")[n % 2], n, marks=pytest.mark.soak) for n in range(3, 40)),
    ],
)
def test_each_record_takes_effect_once_through_faults(placement, seed, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 40)
    monkeypatch.setattr(inputs, "_BATCH_RECORDS", 300)
    bank = Bank(placement, seed, size=1500, nodes=4)  # Large enough to be split and spread meanwhile.
    sim, rng, payments, down, faults = bank.sim, bank.rng, bank.payments(6000 if seed > 2 else 2500), [], Counter()
    sim.add("n4", join="n0")

    def disturb(*_):
        kinds = ["crash", "client", "loss"] + [None] * (faults.total() >= 3)  # A short run must have its faults too.
        fault = rng.choice(kinds) if faults.total() < 12 else None
        faults[fault] += bool(fault)
        sim.loss = 0.01 * (fault == "loss")
        if fault == "crash":
            sim.restart(down.pop()) if down else (down.append(f"n{rng.randrange(4)}"), sim.crash(down[0]))
        if fault == "client":
            raise ClientDied

    for _ in range(40):
        db = sim.connect(rng.choice([name for name in ("n0", "n1", "n2") if name not in down]))
        try:
            Runner(db, "payments", "june", progress=disturb).run(inputs.from_records(payments))
            break
        except (ClientDied, p2node.Unavailable):
            db.close()
    sim.loss, bank.db = 0, sim.connect("n4")
    assert faults.total() >= 3
    bank.check(payments)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(20))
def test_groups_rejects_and_unique_values_through_faults_and_rival_clients(seed, monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 30)
    monkeypatch.setattr(inputs, "_BATCH_RECORDS", 200)
    (sim, db), job, rng, placement = (
        cluster(4, seed),
        p2node.Job("sums"),
        random.Random(seed),
        ("HASH", "RANGE")[seed % 2],
    )
    db.executescript(f"""
        CREATE TABLE seen (id INTEGER PRIMARY KEY, code UNIQUE) PARTITION BY {placement} (id);
        CREATE TABLE total (k INTEGER PRIMARY KEY, n) PARTITION BY {placement} (k)""")

    @job.step(table="seen", key="id")
    def note(tx, records):
        tx.executemany("INSERT INTO seen VALUES (:id, :id % 1190)", records)
        return records

    job.step(lambda tx, records: [{"k": each["id"] % 1190 % k} for each in records for k in (7, 300)])

    @job.step(table="total", key="k", grouped=True)
    def add(tx, records):
        tx.execute("INSERT INTO total VALUES (?, ?)", (records[0]["k"], len(records)))
        yield {"k": records[0]["k"], "n": len(records)}

    records, down, faults, summaries = [{"id": n} for n in range(1200)], [], iter(range(14)), []

    def disturb(*_):
        fault = rng.choice(["crash", "cut", "client", "rival", "loss", "alter"]) if rng.random() < 0.2 else None
        if fault and (number := next(faults, None)) is not None:
            sim.loss = 0.01 * (fault == "loss")
            sim.heal()
            if down:
                sim.restart(down.pop())
            elif fault == "crash":
                down.append(f"n{rng.randrange(4)}")
                sim.crash(down[0])
            elif fault == "cut":
                names = rng.sample(["n0", "n1", "n2", "n3"], 4)
                sim.partition(names[:1], names[1:])
            elif fault == "alter":
                sim.submit("n0", f"CREATE INDEX i{number} ON seen (code, id)")
            elif fault == "client":
                raise ClientDied
            elif fault == "rival":
                start()

    def start():
        output, rejects = [], []
        try:
            with sim.connect([name for name in rng.sample(["n0", "n1", "n2"], 3) if name not in down]) as db:
                if not Runner(db, "sums", "1", output, rejects, disturb).run(inputs.from_records(records)).was_finished:
                    summaries.append((output, rejects))
        except (ClientDied, p2node.OperationalError):
            sim.heal()
            summaries.extend([(output, rejects)] * bool(output))

    for _ in range(30):
        if not summaries:
            start()
    sim.loss, expected = 0, sorted(Counter(n % k for n in range(1190) for k in (7, 300)).items())
    sim.heal()
    db = sim.connect([name for name in ("n0", "n1") if name not in down])
    assert summaries and db.execute("SELECT * FROM total ORDER BY k").fetchall() == expected
    for output, rejects in summaries:
        assert sorted((each["k"], each["n"]) for each in output) == expected
        assert sorted(each["id"] % 1190 for each in rejects) == list(range(10))


def test_a_chunk_is_given_up_after_its_client_has_died():
    bank = Bank()
    holder = bank.sim.connect("n0", timeout=1000)
    runner = before(Runner(bank.db, "payments", "1"), "supervise", dying, 4)
    before(runner, "supervise", lambda: holder.execute("UPDATE customer SET account = 1"))
    with pytest.raises(ClientDied):
        runner.run(inputs.from_records(bank.payments(10)))
    running = []
    for _ in range(14):
        holder.execute("SELECT 1")
        bank.sim.run(5)
        running += bank.db.execute("SELECT count(*) FROM p2_queries WHERE sql LIKE 'a chunk%'").fetchone()
    assert (running[5], running[-1]) == (1, 0)


@pytest.mark.parametrize("verb", ["open", "furnish", "feed", "supervise"])
def test_a_second_client_finishes_the_run_meanwhile(verb):
    bank = Bank()
    payments = bank.payments(300)
    first = Runner(bank.sim.connect("n0"), "payments", "june")
    before(first, verb, lambda: bank.job.run(bank.db, payments, run="june"))
    assert first.run(inputs.from_records(payments)).was_finished
    bank.check(payments)


@pytest.mark.parametrize("overtakes", [True, False])
def test_two_clients_never_mix_their_results_of_a_query(overtakes, monkeypatch):
    monkeypatch.setattr(inputs, "_BATCH_RECORDS", 100)
    bank = Bank()
    payments = bank.payments(300)

    def start(records, dies_at=(None,)):
        runner = before(Runner(bank.sim.connect("n0"), "payments", "june"), dies_at[0], dying, *dies_at[1:])
        return runner, inputs.from_records(records)._replace(query="SELECT in any order")

    def other_feeds_some():
        runner, source = start(payments[::-1], ("feed", 2))
        with pytest.raises(ClientDied):
            runner.run(source)

    runner, source = start(payments)
    if overtakes:
        with pytest.raises(p2node.Unavailable, match="another client"):
            before(runner, "feed", other_feeds_some, 2).run(source)
        runner, source = start(payments)
    else:
        before(runner, "open", other_feeds_some)
    runner.run(source)
    bank.check(payments)


def test_a_run_goes_on_through_another_node():
    bank = Bank(nodes=3)
    payments, db = bank.payments(500), bank.sim.connect(["n0", "n1"], timeout=10)
    before(Runner(db, "payments", "june"), "supervise", lambda: bank.sim.crash("n0"), 3).run(
        inputs.from_records(payments)
    )
    bank.db = db
    bank.check(payments)


def test_a_grouped_step_waits_for_all_its_input_though_the_supervisor_dies(monkeypatch):
    monkeypatch.setattr(chunks, "_MOST_RECORDS", 10)
    (sim, _), job, output = cluster(3), p2node.Job("twice"), []
    job.step(key="k", grouped=True)(lambda tx, records: [{"k": records[0]["k"] % 3, "n": len(records)}])
    job.step(key="k", grouped=True)(lambda tx, records: [{"n": sum(each["n"] for each in records)}])

    def crash_midway(steps, counts, unfed):
        if counts[0][DONE] and not crashed:
            crashed.append(sim.crash("n0"))

    crashed, db = [], sim.connect(["n0", "n1"], timeout=20)
    Runner(db, "twice", "1", output, progress=crash_midway).run(inputs.from_records({"k": n % 90} for n in range(270)))
    assert crashed and output == [{"n": 90}] * 3
    assert not sim.table("n1", "db::supervised")


def test_a_run_in_which_nothing_moves_ends_at_the_timeout(monkeypatch):
    bank = Bank()
    monkeypatch.setattr(inboxes, "stored_rows", lambda snapshot, *_: snapshot.execute("SELECT 1 WHERE 0"))
    with pytest.raises(p2node.Unavailable, match="no record has moved for 5 s"):
        bank.job.run(bank.sim.connect("n0", timeout=5), bank.payments(10), run="1")


def test_a_query_that_misses_a_member_is_refused():
    (sim, db), job = cluster(4), p2node.Job("copy")
    job.step(lambda tx, records: records)
    db.execute("CREATE TABLE log (line) LOCAL")
    db.executemany("INSERT INTO log VALUES (?)", [("x" * 200,)] * 10_000)
    sim.crash("n3")
    with pytest.raises(p2node.Unavailable, match="not whole: n3"):
        job.run(db, query="SELECT * FROM log", run="1")
