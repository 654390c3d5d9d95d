"""What can be read from a simulation: tables, watches, verdicts, lineage and counters."""

from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from elements.runtime.effects import Failure
from elements.runtime.workspace import RuleCounters
from elements.suggestions import did_you_mean
from elements.values import Row
from p2node._errors import ProgrammingError
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.counters import ElementCounters, Totals
from p2node._simulation.host import Host
from p2node._simulation.network import Traffic
from p2node._simulation.recorder import Seen
from p2node._simulation.world import World

if TYPE_CHECKING:
    from p2node._lineage.lineage import Lineage
    from p2node._lineage.why import Explanation


class Inspecting(World):
    def _check_table(self, host: Host, name: str) -> None:
        relations = host.program.relations
        if name not in relations or not relations[name].is_table:
            tables = [name for name, relation in relations.items() if relation.is_table and "~" not in name]
            raise ProgrammingError(f"{host.address} has no table {name}. {did_you_mean(name, tables) or ''}".strip())

    def table(self, address: str, name: str) -> list[Row]:
        """A rule table's rows, in insertion order. A node that is down has none."""
        self._check_table(self._host(address), name)
        return self._host(address).table(name)

    def watch(self, name: str, *, check: bool = True) -> list[Seen]:
        """A list that grows with each event of this relation, or each net change of this table, on any node.

        Some node's rules must know the name, now or, if there is no node yet, when time first runs with one.
        `check=False` is for a relation that only arrives from outside, or that only later nodes know.
        """
        if check:
            self._unchecked_watches.append(name)
            self._check_watches()
        seen: list[Seen] = []
        self._recorder.watches.setdefault(name, []).append(seen)
        for node in self._nodes():
            node.watch(name, with_sends=False)
        return seen

    def check_finally(self) -> None:
        """Raise PropertyBroken if a `finally never` has a match. Call it once faults have healed and time has run."""
        self._checker.check_finally()

    @property
    def unmet(self) -> list[str]:
        """The name of each `sometimes` that has not held so far."""
        return self._checker.unmet

    @property
    def stopped(self) -> list[Failure]:
        """Those of `errors` that ended a node."""
        return self._recorder.stopped

    @property
    def errors(self) -> list[Failure]:
        """Failed expressions, dropped tuples and undone steps: `time`, `node`, `rule` and `message`."""
        return self._recorder.errors

    def why(self, text: str | PropertyBroken) -> "Explanation":
        """The tree of rules and rows behind a tuple, such as `'reach("a", _)'`, or behind a broken property."""
        return self._lineage().why_broken(text) if isinstance(text, PropertyBroken) else self._lineage().why(text)

    def why_not(self, text: str) -> "Explanation":
        """What became of a tuple, or the term at which each rule for it stopped matching."""
        return self._lineage().why_not(text)

    def _lineage(self) -> "Lineage":
        if not self._recorder.lineage:
            raise ProgrammingError("this run is not recorded: use Simulation(lineage=True)")
        return self._recorder.lineage

    def _totals(self, address: str | None) -> Totals:
        totals = Totals()
        for host in self._network.hosts.values() if address is None else [self._host(address)]:
            totals.add(host.earlier)
            if host.node:
                totals.add_node(host.node)
        return totals

    def counters(self, address: str | None = None) -> list[RuleCounters]:
        """Each `rule` with its `runs`, `derived`, `failed` and `seconds` so far, on one node or summed over all."""
        return list(self._totals(address).rules.values())

    def element_counters(self, address: str | None = None) -> list[ElementCounters]:
        """Each `rule`'s every `element`, with the tuples that it `received` and `emitted`."""
        if self._recorder.fused:
            raise ProgrammingError("fused elements do not count: use Simulation(fused=False)")
        return list(self._totals(address).elements.values())

    @property
    def messages(self) -> int:
        return sum(count[0] for count in self._network.counts.values())

    @property
    def bytes(self) -> int:
        return sum(count[1] for count in self._network.counts.values())

    @property
    def received(self) -> Counter[str]:
        """How many tuples each node has received from the others."""
        return Counter({address: host.received for address, host in self._network.hosts.items() if host.received})

    @property
    def traffic(self) -> dict[str, Traffic]:
        """The `messages` and `bytes` sent between nodes so far, by relation."""
        counts = {name: Traffic(*count) for name, count in self._network.counts.items()}
        return defaultdict(lambda: Traffic(0, 0), counts)
