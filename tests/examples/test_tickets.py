"""The box office on three real nodes, one of which is killed under its buyers."""

import runpy
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import sqlalchemy as sa

import p2node
from p2node._local_cluster import LocalCluster

EXAMPLE = Path(__file__).parents[2] / "examples" / "tickets.py"
BUYERS, ORDERS, SEATS = 3, 8, 60


@pytest.mark.parametrize("victim", [0, pytest.param(1, marks=pytest.mark.soak)])
def test_no_seat_is_sold_twice_and_no_order_is_lost(victim):
    office = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    with LocalCluster(["--temporary"]) as cluster:
        cluster.start(3)
        cluster.settle()
        first, *others = cluster.addresses
        engine = sa.create_engine(f"p2node://{first}?node={','.join(others)}")
        office.announce(engine, "Hamlet", SEATS)
        cluster.settle()
        under_way = threading.Event()

        def shop(buyer):
            kept = {}
            for number in range(ORDERS):
                reference = f"{buyer}-{number}"
                kept[reference] = office.buy(engine, reference, f"buyer {buyer}", "Hamlet", 2)
                if number % 3 == 1:
                    office.refund(engine, reference)
                    del kept[reference]
                    under_way.set()
            return kept

        with ThreadPoolExecutor(BUYERS) as pool:
            buyers = [pool.submit(shop, buyer) for buyer in range(BUYERS)]
            under_way.wait(60)
            assert not any(buyer.done() for buyer in buyers), [buyer.result() for buyer in buyers]
            cluster.nodes[victim].process.kill()
        promised = [(seat, order) for each in buyers for order, seats in each.result().items() for seat in seats]

        assert len(promised) == BUYERS * 5 * 2
        with p2node.connect(cluster.addresses[2]) as db:
            assert db.execute('SELECT seat, "order" FROM ticket ORDER BY seat').fetchall() == sorted(promised)
            assert {order for (order,) in db.execute('SELECT reference FROM "order"')} == set(dict(promised).values())
        assert office.sales(engine) == [("Hamlet", len(promised), SEATS)]
        with pytest.raises(office.Refused, match="only 30 seats left"):
            office.buy(engine, "late", "a crowd", "Hamlet", 31)
        engine.dispose()
