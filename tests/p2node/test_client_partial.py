"""A result that lacks a member's rows says so where the user will see it, and once."""

import subprocess
import warnings

import pandas
import pytest
import trio

import p2node
from tests.p2node.processes import P2NODE, cli

TABLE, READ = "CREATE TABLE seen (k) LOCAL; INSERT INTO seen VALUES (1)", "SELECT k FROM seen"
SCRIPT = f"REVOKE SELECT ON seen FROM nobody; {READ}; SELECT 1"


@pytest.fixture
def db():
    sim = p2node.Simulation()
    for name in "abc":
        sim.add(name, join="a")
        sim.run(5)
    db = sim.connect("a", autocommit=True)
    db.executescript(TABLE)
    sim.crash("c")
    sim.run(10)
    return db


def test_each_way_to_read_warns_once_at_the_callers_line(db):
    for read in (
        lambda: db.execute(READ).fetchall(),
        lambda: list(db.execute(f"{READ}, json_each(?) WHERE zeroblob(1) NOT NULL", (str([0] * 50_000),))),
        lambda: db.execute_program([READ, "SELECT 1"]),
        lambda: db.executescript(f"{READ}; SELECT 1"),
        lambda: db.watch(READ).poll(0),
    ):
        with pytest.warns(p2node.Warning, match="^c d.* not answer") as caught:
            read()
        assert [each.filename for each in caught] == [__file__]
    with pytest.warns(p2node.Warning, match="c did not answer"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "pandas only supports")
        assert pandas.read_sql(READ, db).k.tolist() == [1]


def test_a_submitted_read_warns_too():
    sim = p2node.Simulation()
    for name in "ab":
        sim.add(name, join="a")
        sim.run(5)
    sim.connect("a").executescript(TABLE)
    sim.crash("b")
    pending = sim.submit("a", READ)
    sim.run(until=lambda: pending.done)
    with pytest.warns(p2node.Warning, match="b did not answer"):
        assert pending.rows == [(1,)]


def test_a_script_keeps_the_messages_of_all_its_statements(db):
    with pytest.warns(p2node.Warning) as caught:
        cursor = db.executescript(SCRIPT)
    assert [str(warning).split()[0] for _, warning in cursor.messages] == ["there", "c"] and len(caught) == 1
    assert cursor.executescript("SELECT 1").messages == []


def test_a_warning_that_is_made_an_error_loses_no_change(db):
    watch = db.watch(READ)
    with warnings.catch_warnings(action="error"):
        with pytest.raises(p2node.Warning):
            watch.poll(0)
        assert watch.poll(0) == [(1, (1,))]


def test_the_commands_say_it_once_and_a_program_each_time(nodes):
    first = nodes.start()
    second = nodes.start("--join", first.address)
    cli("sql", TABLE, "--node", first.address)
    second.process.kill()
    missing = f"{second.address} did not answer, so its rows are missing"
    assert cli("sql", f"{READ}; {READ}", "--node", first.address).stderr == f"warning: {missing}\n" * 2
    command = [*P2NODE, "watch", READ, "--node", first.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as watch:
        said = watch.stderr.readline()
        watch.terminate()
        assert said.startswith(f"warning: {second.address} does not answer") and not watch.stderr.read()
    loop = f"import p2node\nfor _ in 1, 2: p2node.connect({first.address!r}).execute({READ!r})"
    assert subprocess.run([P2NODE[0], "-c", loop], capture_output=True, text=True).stderr.count(missing) == 2

    async def main():
        async with p2node.aconnect(first.address) as db:
            await db.execute_program([READ])
            return (await db.executescript(f"{READ}; SELECT 1")).messages

    with pytest.warns(p2node.Warning, match=missing) as caught:
        assert len(trio.run(main)) == 1
    assert [each.filename for each in caught] == [__file__] * 2
