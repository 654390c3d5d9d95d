"""The client's side of a watch: against a scripted node, in simulation, and under trio."""

import msgpack
import pytest
import trio

import p2node
from overlog import Source
from p2node._client.session import Session
from p2node._client.subscription import Subscription

TABLE = "CREATE TABLE t (k INTEGER PRIMARY KEY, v); INSERT INTO t VALUES (1, 0)"
READ, WRITE = "SELECT v FROM t", "UPDATE t SET v = v + 1"


class Script:
    def __init__(self):
        self.session, self.subscription = Session(["a"], 30), Subscription(READ, (), True, None)
        self.session.connected("a", "c")
        self.session.start(self.subscription, 30)

    def tell(self, *rows, is_last=True, missed=(), packed=None):
        packed = packed or msgpack.packb([(diff, msgpack.packb([value])) for diff, value in rows])
        self.session.take(p2node.Fact("p2Changes", ("c", self.subscription.id, ("v",), packed, is_last, missed)))
        return self.sent()

    def sent(self):
        return [self.session.outbox.popleft().name for _ in range(len(self.session.outbox))]

    def take(self):
        return self.session.next_change(self.subscription)


def test_parts_are_netted_by_their_bytes_and_one_change_is_held():
    script = Script()
    assert script.tell((1, 1.0), (1, "gone"), (1, "x"), is_last=False) == ["p2More"]
    assert script.take() == [] and not script.subscription.is_answered()
    assert script.tell((-1, 1), (-1, "gone"), (1, "x")) == []
    assert repr(script.take()) == "[(-1, (1,)), (1, (1.0,)), (2, ('x',))]" and script.sent() == ["p2More"]
    assert script.tell((1, 5), (-1, 5)) == ["p2More"] and not script.subscription.has_news()


def test_a_member_is_warned_of_each_time_it_falls_silent():
    script = Script()
    for missed in ("b",), ("b",), (), ("b", "d"):
        script.tell(missed=missed)
    assert [str(warning).split()[0] for _, warning in script.subscription.messages] == ["b", "b", "d"]


@pytest.mark.parametrize("packed", [b"\xc1", msgpack.packb([1]), msgpack.packb([[1, b"\x01"]]), "text"])
def test_a_malformed_change_ends_the_watch(packed):
    script = Script()
    assert script.tell(packed=packed) == ["p2Cancel"]
    with pytest.raises(p2node.InterfaceError, match="malformed"):
        script.take()


def test_a_whole_change_comes_before_the_error_and_half_a_one_never():
    whole, half = Script(), Script()
    whole.tell((1, 7))
    half.tell((1, 7), is_last=False)
    whole.session.disconnected("broke")
    half.session.disconnected("broke")
    assert whole.take() == [(1, (7,))]
    for script in whole, half:
        with pytest.raises(p2node.Unavailable, match="broke"):
            script.take()


@pytest.fixture
def sim():
    sim = p2node.Simulation()
    for name in "abc":
        sim.add(name, join="a" if name != "a" else None)
        sim.run(5)
    with sim.connect("a") as db:
        db.executescript(TABLE)
    return sim


def test_watches_statements_and_transactions_share_a_connection(sim):
    db = sim.connect("a")
    watch, later = db.watch(READ), db.watch("SELECT v + :n AS more FROM t", {"n": 10}, initial=False)
    assert (watch.poll(0), later.description[0][0], later.missed, later.messages) == ([(1, (0,))], "more", [], [])
    db.execute(WRITE)
    db.execute(WRITE)
    started = sim.now
    assert watch.poll(2) == [] and sim.now == pytest.approx(started + 2)
    db.commit()
    db.interrupt()
    assert watch.poll(10) == [(-1, (0,)), (1, (2,))]
    assert (next(iter(later)), later.poll(0)) == ((-1, (10,)), [(1, (12,))])


def test_a_client_that_does_not_poll_is_sent_nothing_more(sim):
    db = sim.connect("a", autocommit=True)
    watch = db.watch(READ)
    for _ in range(5):
        db.execute(WRITE)
        sim.run(1)
    assert (watch.poll(1), watch.poll(1)) == ([(1, (0,))], [(-1, (0,)), (1, (5,))])


def test_closing_or_dropping_a_watch_stops_its_stream(sim):
    db = sim.connect("a")
    with db.watch(READ) as watch:
        db.watch("SELECT count(*) FROM t")
    sim.run(1)
    assert db.execute("SELECT * FROM p2_streams").fetchall() == [] and list(watch) == []
    with pytest.raises(p2node.ProgrammingError, match="the watch is closed"):
        watch.poll(0)


def test_mistakes_are_raised_at_once(sim):
    db = sim.connect("a")
    for every in 0, -1, float("nan"), "1", True:
        with pytest.raises(p2node.ProgrammingError, match="every must be a positive number"):
            db.watch(READ, every=every)
    with pytest.raises(p2node.ProgrammingError, match="timeout must be"):
        db.watch(READ).poll("1")
    with pytest.raises(p2node.DatabaseError, match="no such table"):
        db.watch("SELECT * FROM nowhere")
    for sql in WRITE, "BEGIN", "SELECT ?":
        with pytest.raises((p2node.ProgrammingError, p2node.NotSupportedError)):
            db.watch(sql)
    assert not db.in_transaction and db.execute(READ).fetchall() == [(0,)]


def test_a_broken_connection_ends_a_watch_and_the_next_connects_again(sim):
    db = sim.connect(["a", "b"])
    watch = db.watch(READ, initial=False)
    sim.crash("a")
    with pytest.raises(p2node.Unavailable, match="broke"):
        watch.poll()
    assert (db.watch(READ).poll(0), db.node) == ([(1, (0,))], "b")


def test_a_watch_that_never_starts_leaves_the_connection_alone():
    sim = p2node.Simulation()
    sim.add("a", Source("mute.olg", "out(@N) :- p2Watch(@N, _, _, _, _, _, _, _). out(@N) :- p2Cancel(@N, _, _)."))
    sim.add("b", "ring.olg")
    db, cancels = sim.connect("a", timeout=5), sim.watch("p2Cancel")
    with pytest.raises(p2node.Unavailable, match="no result from a within 5 s"):
        db.watch(READ)
    with pytest.raises(TimeoutError):
        db.receive(1)
    assert len(cancels) == 1
    with pytest.raises(p2node.NotSupportedError, match="answers no SQL"):
        sim.connect("b").watch(READ)


def test_under_trio(nodes):
    node = nodes.start()

    async def collect(watch, seen):
        async for each in watch:
            seen.append(each)

    async def main():
        async with p2node.aconnect(node.address, autocommit=True) as db:
            await db.executescript(TABLE)
            with pytest.raises(p2node.DatabaseError, match="no such table"):
                await db.watch("SELECT * FROM nowhere")
            other, seen = await db.watch(READ, initial=False), []
            async with trio.open_nursery() as nursery, await db.watch(READ) as watch:
                nursery.start_soon(collect, watch, seen)
                assert await other.poll(0.05) == []
                with trio.move_on_after(0.05):
                    await other.poll()
                await db.execute(WRITE)
                assert await other.poll() == [(-1, (0,)), (1, (1,))]
                while len(seen) < 3:
                    await trio.sleep(0.01)
            assert seen == [(1, (0,)), (-1, (0,)), (1, (1,))]
            node.process.kill()
            with pytest.raises(p2node.Unavailable):
                await other.poll()

    async def bounded():
        with trio.fail_after(30):
            await main()

    trio.run(bounded)
