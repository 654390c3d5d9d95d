"""Simulated clusters of stock nodes."""

from dataclasses import replace

import p2node
from p2node._simulation.host import Host


def cluster(count, seed=1, rules="chord.olg", defines=None, **options):
    """A settled cluster of n0, n1, ..., and a connection to n0."""
    sim = p2node.Simulation(seed=seed, **options)
    for number in range(count):
        sim.add(f"n{number}", rules=rules, join="n0" if number else None, defines=defines)
        sim.run(0.2)
    settle(sim, "n0")
    return sim, sim.connect("n0", autocommit=True)


def settle(sim, address, within_s=300):
    deadline = sim.now + within_s
    while True:
        pending = sim.submit(address, "SELECT settled FROM p2_cluster")
        sim.run(until=lambda pending=pending: pending.done)
        if pending.rows == [(1,)]:
            return
        assert sim.now < deadline, f"not settled: {pending.rows or pending.error}"
        sim.run(1)


def request(db, name, *fields):
    """Send a data tuple, and return all its replies by name, with the rows put together."""
    db.send(name, db.node, db.address, 1, *fields)
    replies = {"rows": []}
    while not replies.keys() & {"done", "failed"}:
        reply = db.receive(timeout=60)
        replies[reply.name] = [*replies["rows"], *reply.fields[2]] if reply.name == "rows" else reply.fields[2]
    return replies


def move(sim, name, address, join, kind=Host):
    """Crash a node, and start it from its disk at another address."""
    old = sim._host(name)
    old.crash()
    identity = replace(old._identity, address=address, landmark=join)
    new = sim._network.hosts[address] = kind(
        identity, old.program, old._random, sim._clock, sim._network, sim._recorder
    )
    new._disk = old._disk
    sim._checker.add(new, sim._network.hosts.values())
    new.start()
    return address
