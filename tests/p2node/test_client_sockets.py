"""Both clients, against real nodes."""

import threading

import pytest
import trio
import trio.testing

import p2node
from tests.p2node.processes import Nodes, RawWire, eventually

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
SLOW = f"SELECT count(*) FROM ({ENDLESS})"


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    with Nodes(tmp_path_factory.mktemp("nodes")) as nodes:
        yield nodes.start().address


def running(address):
    with p2node.connect(address) as db:
        return [sql for (sql,) in db.execute("SELECT sql FROM p2_queries") if "p2_queries" not in sql]


def test_interrupt_from_another_thread(address):
    with p2node.connect(address) as db:
        db.interrupt()  # With nothing running, it must not linger.
        thread = threading.Thread(target=lambda: eventually(lambda: running(address)) and db.interrupt())
        thread.start()
        with pytest.raises(p2node.OperationalError, match="interrupted"):
            db.execute(SLOW)
        thread.join()
        assert not running(address) and db.execute("SELECT 1").fetchall() == [(1,)]


def test_a_write_after_the_node_died_goes_elsewhere(nodes, address):
    def greet_and_hang_up():
        with RawWire(listener.accept()[0]) as wire:
            wire.read()
            wire.write(["p2node", 2, "welcome", [doomed, f"{doomed}/1", ""]])

    listener, doomed = nodes.reserve()
    listener.listen()
    thread = threading.Thread(target=greet_and_hang_up)
    thread.start()
    with p2node.connect([doomed, address]) as db:
        thread.join()
        assert db.node == doomed
        db.execute("CREATE TABLE moved (k)")
        assert db.node == address


async def test_many_statements_in_flight(address):
    async def write_then_read(k):
        assert (await db.execute("INSERT INTO many VALUES (?, ?)", (k, -k))).rowcount == 1
        found[k] = await (await db.execute("SELECT v FROM many WHERE k = ?", (k,))).fetchall()

    async def stream():
        found["sum"] = sum(
            [i async for i, _ in await db.execute(f"SELECT i, zeroblob(500) FROM ({ENDLESS}) LIMIT 20000")]
        )

    async def listen():
        found["tuple"] = (await db.receive()).fields[2]

    found = {}
    async with p2node.aconnect(address, autocommit=True) as db:
        await db.execute("CREATE TABLE many (k INTEGER PRIMARY KEY, v)")
        async with trio.open_nursery() as nursery:
            nursery.start_soon(listen)
            nursery.start_soon(stream)
            for k in range(200):
                nursery.start_soon(write_then_read, k)
            nursery.start_soon(db.send, "sql", db.node, db.address, 1, "SELECT 42", ())
        assert (await db.receive(30)).name == "done"
        with pytest.raises(TimeoutError):
            await db.receive(0)
        with pytest.raises(p2node.IntegrityError):
            await db.executemany("INSERT INTO many VALUES (?, 0)", [(500,), (1,)])
        assert await (await db.execute("SELECT length(?)", [bytes(20_000_000)])).fetchone() == (20_000_000,)
    assert found == {"sum": 200010000, "tuple": ((42,),)} | {k: [(-k,)] for k in range(200)}


async def test_cancelling_a_task_cancels_its_statement_only(address):
    async def slow():
        with scope:
            await db.execute(SLOW)

    async def interrupted():
        with pytest.raises(p2node.OperationalError, match="interrupted"):
            await db.execute(SLOW + " -- other")

    db, scope = await p2node.aconnect(address), trio.CancelScope()
    async with db, trio.open_nursery() as nursery:
        nursery.start_soon(slow)
        await trio.to_thread.run_sync(eventually, lambda: running(address))  # So it reads for both.
        nursery.start_soon(interrupted)
        scope.cancel()
        await trio.to_thread.run_sync(eventually, lambda: running(address) == [SLOW + " -- other"])
        await trio.to_thread.run_sync(db.interrupt)


async def test_tasks_take_turns_in_a_transaction(address):
    async def insert(k):
        await db.execute("INSERT INTO turns VALUES (?)", (k,))

    async def shift(db):
        return (await db.execute("UPDATE turns SET k = k + 100")).rowcount

    async with p2node.aconnect(address) as db:
        await db.execute("CREATE TABLE turns (k INTEGER PRIMARY KEY)")
        for end in db.rollback, db.commit:
            async with trio.open_nursery() as nursery:
                for k in range(20):
                    nursery.start_soon(insert, k)
            assert db.in_transaction
            await end()
        assert await db.transact(shift) == 20
        _, least = await db.execute_program([("DELETE FROM turns WHERE k = ?", [100]), "SELECT min(k) FROM turns"])
        assert await least.fetchall() == [(101,)]
        await insert(0)
    with p2node.connect(address) as db:
        assert db.execute("SELECT count(*) FROM turns").fetchone() == (20,)


async def test_cancelling_a_step_fails_those_behind_it_and_the_commit(address):
    async def slow():
        with scope:
            await db.execute(SLOW)

    async def queued():
        with pytest.raises(p2node.Unavailable, match="rolled back"):
            await db.execute("INSERT INTO undone VALUES (2)")

    async with p2node.aconnect(address, autocommit=True) as db:
        await db.executescript("CREATE TABLE undone (k); BEGIN; INSERT INTO undone VALUES (1)")
        async with trio.open_nursery() as nursery:
            scope = trio.CancelScope()
            nursery.start_soon(slow)
            await trio.testing.wait_all_tasks_blocked()
            nursery.start_soon(queued)
            nursery.start_soon(queued)
            await trio.testing.wait_all_tasks_blocked()
            scope.cancel()
        await db.executescript("BEGIN; INSERT INTO undone VALUES (3)")
        with trio.move_on_after(0.05):
            await db.execute(SLOW)
        with pytest.raises(p2node.Unavailable, match="interrupted; the transaction was rolled back"):
            await db.commit()
        assert await (await db.execute("SELECT * FROM undone")).fetchall() == []


async def test_async_failover_repeats_reads_and_never_writes(nodes):
    async def expect(kind, sql):
        with pytest.raises(kind):
            await db.execute(sql)

    address = nodes.start().address
    doomed, dead = nodes.start("--join", address, "--no-replicas"), nodes.reserve()[1]
    with pytest.raises(p2node.Unavailable, match=f"{dead}: Connection refused"):
        await p2node.aconnect(dead)
    async with p2node.aconnect([doomed.address, dead, address], autocommit=True) as db, trio.open_nursery() as nursery:
        await db.execute("CREATE TABLE only_there (k)")
        nursery.start_soon(expect, p2node.OutcomeUnknown, f"INSERT INTO only_there {SLOW}")
        nursery.start_soon(expect, p2node.Unavailable, SLOW)
        await trio.to_thread.run_sync(eventually, lambda: len(running(doomed.address)) == 2)
        doomed.process.kill()
        await trio.to_thread.run_sync(eventually, lambda: running(address) == [SLOW])
        db.interrupt()


def test_a_timeout_stops_scans_that_have_found_nothing_yet(nodes):
    """More of them than a node has threads, each with hours of work."""
    endless = "SELECT count(*) FROM t a JOIN t b USING (g) JOIN t c USING (g) WHERE a.k + b.k + c.k < 0"
    with p2node.connect(nodes.start().address, autocommit=True) as db:
        db.execute("CREATE TABLE t (g, k, PRIMARY KEY (g, k)) PARTITION BY HASH (g)")
        db.executemany("INSERT INTO t VALUES (1, ?)", [(k,) for k in range(10_000)])
        with p2node.connect(db.node, timeout=0.3) as hasty:
            for _ in range(6):
                with pytest.raises(p2node.Unavailable):
                    hasty.execute(endless)
        assert db.execute("SELECT sum(k) FROM t").fetchall() == [(sum(range(10_000)),)]
