"""The messages that a short transaction costs, as simulated nodes, fragments and rows grow together."""

from contextlib import suppress
from statistics import mean

from p2node._bench.command import progress, require
from p2node._bench.orders_shop import SHORT_KINDS, Shop
from p2node._bench.report import Bars, Measure, Report
from p2node._client.connection import Connection
from p2node._errors import IntegrityError, OperationalError
from p2node._simulation.simulation import Simulation

_FEW_NODES = 8
_CUSTOMERS_PER_NODE = 10
_TRANSACTIONS = 60  # Of each kind, after as many to warm up.
_LATENCY_S = 0.00001  # Transactions then end so soon that the upkeep meanwhile is a small correction.
_TAIL_S, _IDLE_S, _PATIENCE_S = 0.01, 2, 300
_MOST_GROWTH = 1.5


def _settle(sim: Simulation, db: Connection, nodes: int) -> None:
    deadline = sim.now + _PATIENCE_S
    while True:
        sim.run(1)
        with suppress(OperationalError):
            if db.execute("SELECT live, settled FROM p2_cluster").fetchall() == [(nodes, 1)]:
                return
        require(sim.now < deadline, f"{nodes} simulated nodes did not settle")


def _cost(sim: Simulation, db: Connection, shop: Shop, kind: str, upkeep_per_s: float) -> float:
    """One at a time, so that no message serves two of them."""
    messages, started = sim.messages, sim.now
    for _ in range(_TRANSACTIONS):
        transaction = shop.transaction(kind)
        try:
            db.execute_program(transaction.program)
        except IntegrityError:
            shop.decline(transaction)
        else:
            shop.commit(transaction)
    sim.run(_TAIL_S)
    return (sim.messages - messages - upkeep_per_s * (sim.now - started)) / _TRANSACTIONS


def _costs(nodes: int, seed: int) -> dict[str, float]:
    progress(f"messages on {nodes} simulated nodes")
    sim, shop = Simulation(seed, _LATENCY_S), Shop(_CUSTOMERS_PER_NODE * nodes, seed)
    for number in range(nodes):
        sim.add(f"n{number}", join="n0" if number else None)
        sim.run(0.05)
    with sim.connect("n1", autocommit=True) as db:
        _settle(sim, db, nodes)
        shop.fill(db, nodes)
        _settle(sim, db, nodes)
        messages = sim.messages
        sim.run(_IDLE_S)
        upkeep_per_s = (sim.messages - messages) / _IDLE_S
        _warm_up, costs = ({kind: _cost(sim, db, shop, kind, upkeep_per_s) for kind in SHORT_KINDS} for _ in range(2))
        shop.audit(db)
    return costs


def scale(report: Report, nodes: int, seed: int) -> None:
    few, many = _costs(_FEW_NODES, seed), _costs(nodes, seed)
    report.tables["Messages between nodes for one transaction"] = [
        {"transaction": kind, f"{_FEW_NODES} nodes": cost, f"{nodes} nodes": many[kind], "growth": many[kind] / cost}
        for kind, cost in few.items()
    ]
    before, after = mean(few.values()), mean(many.values())
    ratio = after / before
    report.measures.append(
        Measure(
            f"Messages per short transaction on {nodes} simulated nodes, with a fragment of each table for each node",
            f"On {_FEW_NODES}: {before:.1f}",
            f"at most {_MOST_GROWTH}x",
            f"{ratio:.2f}x ({after:.1f})",
            ratio <= _MOST_GROWTH,
            {"few_nodes": before, "many_nodes": after, "ratio": ratio},
        )
    )
    heights = {f"{_FEW_NODES} nodes": before, f"{nodes} nodes": after}
    report.charts.append(Bars("A short transaction", "messages", heights))
