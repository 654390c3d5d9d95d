"""A connection fails over only within the cluster that it began with."""

import pytest
import trio

import p2node

CREATE = "CREATE TABLE t (k)"


@pytest.fixture
def sim():
    sim = p2node.Simulation()
    for name in "a", "b", "c", "other":
        sim.add(name, join=None if name == "other" else "a")
        sim.run(5)
    return sim


def test_another_cluster_is_passed_over(sim):
    db = sim.connect(["a", "other", "b"])
    sim.crash("a")
    db.execute(CREATE)
    assert db.node == "b"


@pytest.mark.parametrize("sql", ["SELECT 1", CREATE, "BEGIN"])
def test_the_error_names_it_and_the_connection_can_go_on(sim, sql):
    db = sim.connect(["a", "other"], timeout=5)
    sim.crash("a")
    with pytest.raises(p2node.Unavailable, match="other answered for another cluster"):
        db.execute(sql)
    assert sim.connect("other").execute("SELECT * FROM sqlite_master").fetchall() == []
    sim.restart("a")
    assert db.execute("SELECT 1").fetchall() == [(1,)] and db.node == "a"


def test_a_node_that_starts_afresh_is_another_cluster_and_one_with_its_data_is_not(nodes):
    def again(node, *arguments):
        node.process.kill()
        node.wait()
        return nodes.start(*arguments, listen=node.address)

    async def main():
        node = nodes.start("--data", nodes.folder / "one")
        with p2node.connect(node.address) as db:
            async with p2node.aconnect(node.address) as adb:
                node = again(node, "--data", nodes.folder / "one")
                db.execute(CREATE)
                await adb.execute("SELECT * FROM t")
                again(node)
                started = trio.current_time()
                with pytest.raises(p2node.Unavailable, match=f"{node.address} answered for another cluster"):
                    db.execute(CREATE)
                with pytest.raises(p2node.Unavailable, match=f"{node.address} answered for another cluster"):
                    await adb.execute(CREATE)
                assert trio.current_time() < started + 20  # It does not wait for its timeout.

    trio.run(main)
