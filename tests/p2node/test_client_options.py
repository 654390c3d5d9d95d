"""A connection's options, against rules that only say which ones came."""

import pytest
import trio
from click.testing import CliRunner

import p2node
from overlog import Source
from p2node._cli import main

ECHO = """p2Failed(@C, Id, "DataError", "got " + f_tostr(Options)) :- p2Execute(@N, C, Id, _, _, _, _, Options)."""
BOTH = "got .*strategy.*rehash.*missed.*error"


@pytest.fixture
def sim():
    sim = p2node.Simulation()
    sim.add("a", Source("echo.olg", ECHO))
    return sim


def test_only_options_that_differ_from_their_defaults_are_sent(sim):
    requests, db = sim.watch("p2Execute"), sim.connect("a", timeout=30, strategy="tree")

    def sent():
        with pytest.raises(p2node.DataError):
            db.execute("SELECT 1")
        return requests[-1].fields[-1]

    assert (db.strategy, db.missed, sent()) == ("tree", "warn", (("strategy", "tree"),))
    db.strategy, db.missed = "auto", "error"
    assert sent() == (("missed", "error"),)
    db.missed = "warn"
    assert sent() == ()
    db.reads = "stale"
    assert sent() == (("reads", "stale"),)
    pending = sim.submit("a", "SELECT 1", strategy="lookup")
    assert sim.run(until=lambda: pending.done) and requests[-1].fields[-1] == (("strategy", "lookup"),)


@pytest.mark.parametrize("value", ["fast", "", None, 1, ["tree"]])
def test_a_bad_value_is_refused_and_changes_nothing(sim, value):
    db = sim.connect("a", timeout=30, strategy="tree")
    with pytest.raises(p2node.ProgrammingError, match="strategy must be one of 'auto', "):
        db.strategy = value
    with pytest.raises(p2node.ProgrammingError, match="missed must be one of 'warn', 'error', not"):
        sim.connect("a", missed=value)
    assert db.strategy == "tree"


def test_an_unknown_option_is_refused(sim):
    with pytest.raises(p2node.ProgrammingError, match="no option 'plan'; its options are strategy, missed"):
        sim.connect("a", plan="tree")
    assert isinstance(sim.submit("a", "SELECT 1", plan="tree").error, p2node.ProgrammingError)


def test_every_real_client_sends_them(nodes):
    address = nodes.start("--rules", nodes.file("echo.olg", ECHO)).address
    with p2node.connect(address, strategy="rehash", missed="error") as db, pytest.raises(p2node.DataError, match=BOTH):
        db.execute("SELECT 1")

    async def under_trio():
        async with p2node.aconnect(address, strategy="rehash") as db:
            db.missed = "error"
            await db.execute("SELECT 1")

    with pytest.raises(p2node.DataError, match=BOTH):
        trio.run(under_trio)
    result = CliRunner().invoke(
        main, ["sql", "--node", address, "--strategy", "rehash", "--missed", "error", "--reads", "stale", "SELECT 1"]
    )
    assert "rehash" in result.output and "missed" in result.output and "stale" in result.output
