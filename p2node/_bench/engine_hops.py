"""The cost of a simulated message: ring.olg under a load of lookups, against the least that a Chord hop needs."""

import heapq
from bisect import bisect_left
from collections.abc import Sequence
from random import Random
from time import process_time
from typing import TypeAlias

from elements.values import ID, ID_BITS, ID_MASK
from p2node._bench.command import progress, require
from p2node._bench.report import Bars, Measure
from p2node._simulation.simulation import Simulation

_Lookup: TypeAlias = tuple[int, int]  # The asker's ID and the key.

_LOOKUPS_PER_TICK, _TICK_S = 100, 0.01
_FINGERS_SETTLE_S = 35
_LONGEST_SETTLE_S = 600


def _owner(ids: Sequence[int], key: int) -> int:
    return ids[bisect_left(ids, key) % len(ids)]


class _BareChord:
    """Perfect finger tables and a heap: no acknowledgements, timers, upkeep or encoding."""

    def __init__(self, ids: Sequence[int], random: Random) -> None:
        self._random = random
        self._fingers = {}  # The farthest first, and so the successor last.
        for node in ids:
            owners = [_owner(ids, (node + (1 << bit)) & ID_MASK) for bit in reversed(range(ID_BITS))]
            self._fingers[node] = [finger for finger in dict.fromkeys(owners) if finger != node]

    def run(self, lookups: Sequence[_Lookup]) -> tuple[dict[int, int], int]:
        """The owner found by each lookup, and the number of messages."""
        owners, messages = {}, 0
        for first in range(0, len(lookups), _LOOKUPS_PER_TICK):
            batch = enumerate(lookups[first : first + _LOOKUPS_PER_TICK], first)
            heap = [(0.0, number, asker, key, False) for number, (asker, key) in batch]
            while heap:
                now, number, node, key, is_owner = heapq.heappop(heap)
                if is_owner:
                    owners[number] = node
                    continue
                fingers, gap = self._fingers[node], (key - node) & ID_MASK
                for finger in fingers:
                    if (finger - node) & ID_MASK < gap:
                        break
                else:
                    is_owner = True
                heapq.heappush(heap, (now + 0.001 + 0.004 * self._random.random(), number, finger, key, is_owner))
                messages += 1
        return owners, messages


def _ring(seed: int, nodes: int) -> tuple[Simulation, dict[int, str]]:
    """A settled ring, and its addresses in the order of their IDs."""
    sim = Simulation(seed)
    for number in range(1, nodes + 1):
        sim.add(f"n{number}", "ring.olg", join="n1")
        sim.run(1 / number)  # It grows by a steady share each second, so few join the same arc at once.
    addresses = dict(sorted((sim.table(f"n{n}", "node")[0][1], f"n{n}") for n in range(1, nodes + 1)))
    order = list(addresses.values())
    neighbours = list(zip(order, order[1:] + order[:1], strict=True))
    while not all([row[2] for row in sim.table(node, "bestSucc")] == [after] for node, after in neighbours):
        require(sim.now < _LONGEST_SETTLE_S, "the ring did not settle")
        sim.run(2)
    sim.run(_FINGERS_SETTLE_S)
    return sim, addresses


def message_rate(seed: int, nodes: int, count: int, rounds: int) -> tuple[Measure, Bars]:
    title = f"Simulated messages per second, {nodes:,}-node ring"
    progress(f"{title}: building it")
    sim, addresses = _ring(seed, nodes)
    random, ids, results = Random(seed), list(addresses), sim.watch("lookupResults")
    bare = _BareChord(ids, random)
    rate = bare_rate = 0.0
    for round_number in range(1, rounds + 1):
        progress(f"{title}: round {round_number} of {rounds}")
        lookups = [(random.choice(ids), random.getrandbits(ID_BITS)) for _ in range(count)]
        expected = {number: _owner(ids, key) for number, (_, key) in enumerate(lookups)}

        results.clear()
        before, start = sim.messages, process_time()
        for number, (asker, key) in enumerate(lookups):
            sim.send("lookup", addresses[asker], ID(key), addresses[asker], number)
            if number % _LOOKUPS_PER_TICK == 0:
                sim.run(_TICK_S)
        sim.run(2)  # Long enough for the last answer, and for every timeout that a hop set.
        rate = max(rate, (sim.messages - before) / (process_time() - start))
        require({seen.fields[4]: seen.fields[2] for seen in results} == expected, "a lookup missed its owner")

        start = process_time()
        owners, messages = bare.run(lookups)
        bare_rate = max(bare_rate, messages / (process_time() - start))
        require(owners == expected, "the bare Chord missed an owner")
    ratio = bare_rate / rate
    measure = Measure(
        title,
        f"A bare Python Chord hop over a heap: {bare_rate:,.0f}/s",
        "within 10x",
        f"{ratio:.1f}x ({rate:,.0f}/s)",
        ratio <= 10,
        {"messages_per_s": rate, "bare_messages_per_s": bare_rate, "ratio": ratio},
    )
    return measure, Bars("Simulated messages", "per second", {"ring.olg": rate, "bare Python": bare_rate})
