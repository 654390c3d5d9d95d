"""The cost of a simulated message: ring.olg under a load of lookups, against the least that a Chord hop needs."""

import heapq
from bisect import bisect_left
from collections.abc import Callable, Sequence
from random import Random
from time import process_time
from typing import TypeAlias

from elements.values import ID_BITS, ID_MASK
from p2node import ID, Simulation
from p2node._bench.harness.command import progress, require
from p2node._bench.harness.report import Report
from p2node._bench.harness.simulated import Ring
from p2node._bench.harness.timing import take_turns, timed

_Lookup: TypeAlias = tuple[int, int]  # The asker's ID and the key.

_LOOKUPS_PER_TICK, _TICK_S = 100, 0.01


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


def message_rate(report: Report, seed: int, nodes: int, lookups: int, rounds: int) -> None:
    title = f"Simulated messages per second, {nodes:,}-node ring"
    progress(f"{title}: building it")
    ring = Ring.with_fingers(sim := Simulation(seed), seed, nodes)
    addresses, ids = dict(ring.places), [node_id for node_id, _ in ring.places]

    def in_rules(asked: Sequence[_Lookup]) -> tuple[dict[int, int], int]:
        ring.results.clear()
        before = sim.messages
        for number, (asker, key) in enumerate(asked):
            sim.send("lookup", addresses[asker], ID(key), addresses[asker], number)
            if number % _LOOKUPS_PER_TICK == 0:
                sim.run(_TICK_S)
        sim.run(2)  # Long enough for the last answer, and for every timeout that a hop set.
        return {seen.fields[4]: seen.fields[2] for seen in ring.results}, sim.messages - before

    def rate(look_up: Callable[[Sequence[_Lookup]], tuple[dict[int, int], int]]) -> float:
        asked = [(ring.random.choice(ids), ring.random.getrandbits(ID_BITS)) for _ in range(lookups)]
        seconds, (owners, messages) = timed(lambda: look_up(asked), process_time)
        require(owners == {n: _owner(ids, key) for n, (_, key) in enumerate(asked)}, "a lookup missed its owner")
        return messages / seconds

    ours, bare = map(max, take_turns(title, rounds, [in_rules, _BareChord(ids, ring.random).run], rate))
    values = {"messages_per_s": ours, "bare_messages_per_s": bare}
    report.compare(title, "a second", "A bare Python Chord hop over a heap", values, inverse="slower")
