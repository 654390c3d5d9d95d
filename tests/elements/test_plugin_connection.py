"""Whatever a plugin does with the store, the node keeps its transaction."""

import contextlib

import pytest

import p2node
from tests.support import outputs, start


def block(store):
    with store as inner:
        inner.execute("INSERT INTO marks VALUES ('kept')")
    with contextlib.suppress(KeyError), store:
        store.execute("INSERT INTO marks VALUES ('undone')")
        raise KeyError


ALLOWED = {
    "block": block,
    "script": lambda store: store.executescript(
        "CREATE TRIGGER t AFTER DELETE ON marks BEGIN SELECT '; COMMIT;'; END; INSERT INTO marks VALUES ('kept') -- ;"
    ),
    "many": lambda store: store.cursor().executemany("INSERT INTO marks VALUES (?) /* OR ROLLBACK */", [("kept",)]),
}
REFUSED = {
    "commit": lambda store: store.commit(),
    "close": lambda store: store.close(),
    "cursor": lambda store: store.execute("SELECT 1").connection.rollback(),
    "statement": lambda store: store.execute("/* now */ commit"),
    "transaction": lambda store: store.cursor().executescript("SELECT 1; END;"),
    "conflict": lambda store: store.execute("INSERT OR ROLLBACK INTO marks VALUES ('first')"),
}


@p2node.element
def Marking(context, event):
    address, action, fails = event.fields
    context.write().execute("CREATE TABLE IF NOT EXISTS marks (mark UNIQUE)")
    if action:
        context.write().execute("INSERT INTO marks VALUES ('first')")
        (ALLOWED | REFUSED)[action](context.write())
    with context.read() as store:
        yield address, sorted(mark for (mark,) in store.execute("SELECT mark FROM marks"))
    if fails:
        raise ValueError("afterwards")


@pytest.mark.parametrize("action", ALLOWED)
def test_it_works_and_commits_only_with_the_step(action):
    sim = start('stage("Marking", go, out).')
    assert outputs(sim, ("go", action, True), ("go", None, False), ("go", action, False)) == [
        ((),),
        (("first", "kept"),),
    ]
    assert [error.message.split()[0] for error in sim.errors] == ["afterwards"]


@pytest.mark.parametrize("action", REFUSED)
def test_only_that_call_fails(action):
    sim = start('stage("Marking", go, out).')
    assert outputs(sim, ("go", action, False), ("go", None, False)) == [((),)]
    (error,) = sim.errors
    assert "Marking: an element cannot use" in str(error)
