"""A simulation that prints what happens in it, and its summary."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import click

from elements.program import Program, Rule
from elements.runtime.effects import Derivation, Failure, Observation
from elements.shapes import show_tuple
from elements.values import Fact, Row, show
from p2node._columns import columns
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.channel import SimulatedChannel
from p2node._simulation.host import Host
from p2node._simulation.recorder import Happening
from p2node._simulation.simulation import Simulation
from p2node._terminal import counted, printable

if TYPE_CHECKING:
    from p2node._pages.replay import Replay
    from p2node._pages.spacetime import SpaceTime

_MOST_KINDS_OF_ERROR = 20


def written(name: str, fields: Row, program: Program | None = None) -> str:
    """With the names of the fields, if there is a program and it declares them."""
    return show_tuple(name, fields, program.shapes if program else {})


def _say(now: float, address: str, what: str, text: str) -> None:
    click.echo(printable(f"{now:8.3f}  {address:<4} {what:<7} {text}"))


class _LastingClient(SimulatedChannel):
    """It hears its node after a restart too."""

    def deliver(self, name: str, row: Row) -> None:
        self.on_arrival(Fact(name, row))


class NarratedSimulation(Simulation):
    _replay: "Replay | None" = None
    _diagram: "SpaceTime | None" = None
    _action = ""  # The one being performed.
    is_silent = False  # For a run that repeats one which has been told.

    def _tell(self, address: str, what: str, text: str) -> None:
        if not self.is_silent:
            _say(self.now, address, what, text)
        if self._replay:
            self._replay.note(self.now, "line", address, f"{what} {text}")

    def print_watches(self, names: Collection[str]) -> None:
        """These relations, and those that the program itself watches."""

        def say(now: float, address: str, seen: Observation) -> None:
            program = self._host(address).program
            kinds = program.watches.get(seen.name, ())
            is_asked_for = seen.name in names and seen.kind in ("event", "insert", "delete")
            is_derived_here = seen.kind == "event" and seen.source == address
            if is_asked_for or seen.kind in kinds or (is_derived_here and "send" in kinds):
                sender = "" if seen.source in (None, address) else f" from {seen.source}"
                self._tell(address, seen.kind, written(seen.name, seen.fields, program) + sender)

        self._recorder.on_observation = say
        for name in names:
            self._recorder.watches.setdefault(name, [])  # With no list to fill, a long run keeps nothing.

    def print_trace(self, names: Collection[str]) -> None:
        """Faults, and what becomes of these relations' tuples, or of all if there are none. Call it before `start`."""

        def is_traced(name: str) -> bool:
            return not names or name.partition("~")[0] in names

        def report(happening: Happening) -> None:
            now, kind, address, text, message = happening
            if not message:
                _say(now, address or "-", kind, text)
            elif kind != "send" and is_traced(message.name):  # Its derivation has told of the send.
                end = f"from {message.sender}" if kind == "receive" else f"-> {show(message.receiver)}: {text}"
                _say(now, address, kind, f"{written(message.name, message.fields, self._host(address).program)} {end}")

        def say(now: float, address: str, derivation: Derivation) -> None:
            rule, action, name, fields, location = derivation
            if is_traced(name):
                verb = "" if action == "derive" else f"{action} "
                receiver = "" if fields[location] == address else f" -> {show(fields[location])}"
                _say(now, address, rule.label, verb + written(name, fields, self._host(address).program) + receiver)

        self._recorder.on_derivation = say
        self._recorder.listeners.append(report)

    def start(self, program: Program, addresses: Sequence[str]) -> None:
        for address in addresses:
            self._start(address, program, join=addresses[0])

    def record(self, until_s: float) -> "Replay":
        """Call it after `start`."""
        from p2node._pages.replay import Replay

        self._replay = Replay(self._network, until_s)
        return self._replay

    def draw(self, addresses: Sequence[str]) -> "SpaceTime | None":
        """Call it before `start`. There is no diagram of very many nodes."""
        from p2node._pages.spacetime import MOST_NODES, SpaceTime

        if len(addresses) <= MOST_NODES:
            self._diagram = SpaceTime(self._lineage(), addresses)
            self._recorder.listeners.append(self._diagram.hear)
        return self._diagram

    def why_in_brief(self, broken: PropertyBroken) -> list[str]:
        return self._lineage().why_in_brief(broken)

    def note_action(self, text: str) -> None:
        self._action = text
        if self._replay:
            self._replay.note(self.now, "action", "", text)

    def _addressed(self, name: str, fields: Row, at: str | None) -> tuple[Host, Row]:
        host, row = super()._addressed(name, fields, at)
        if self._diagram:
            self._diagram.hear(Happening(self.now, "action", host.address, self._action))
        return host, row

    def run_to(self, time: float) -> None:
        """A frame that is due just then is left for later, so that it shows what an action at that time did."""
        while self._replay and (due := self._replay.next_time) < time:
            self._clock.run(due)
            self._replay.take_frame(due)
        self._clock.run(time)

    def client(self, address: str) -> str:
        """The address of a client of this node, whose replies are printed."""
        channel = _LastingClient(f"{address}/client", self._host(address), self._clock, self._network, self._dial)
        channel.on_arrival = lambda fact: self._tell(address, "reply", written(fact.name, fact.fields))
        return channel.address

    def rule_table(self) -> str:
        """The costliest first. A rule that never ran is listed too, since that is often the bug."""
        facts = {fact.rule for host in self._network.hosts.values() for fact in host.program.facts}
        counters = sorted(self.counters(), key=lambda each: -each.seconds)
        counters = [each for each in counters if each.failed or each.rule not in facts]
        rows = [(str(c.rule), c.runs, c.derived, c.failed, c.seconds * 1000 or None) for c in counters]
        return columns(("rule", "runs", "derived", "failed", "ms"), rows)

    def element_table(self) -> str:
        rows = [(each.rule.label, each.received, each.emitted, each.element) for each in self.element_counters()]
        return columns(("rule", "in", "out", "element"), rows)

    def summary(self) -> str:
        totals = counted(self.messages, "message"), counted(self.bytes, "byte"), counted(len(self.errors), "error")
        parts = [f"{counted(len(self._network.hosts), 'node')}, {self.now:g} s: {', '.join(totals)}"]
        if traffic := sorted(self.traffic.items(), key=lambda item: -item[1].bytes):
            parts.append(columns(("relation", "messages", "bytes"), [(name, *counts) for name, counts in traffic]))
        if self.errors:
            parts.append(self._error_table())
        if not self._checker.broken:  # That has cut the run short.
            parts += [f"sometimes {name} never held" for name in self.unmet]
        parts += [printable(f"{each.node} stopped at {each.time:.3f} s: {each.message}") for each in self.stopped]
        return "\n".join(parts)

    def _error_table(self) -> str:
        """One line for each rule and kind of error, which the first word of its message tells well enough."""
        first: dict[tuple[Rule | None, str], Failure] = {}
        counts: Counter[tuple[Rule | None, str]] = Counter()
        for error in self.errors:
            kind = error.rule, error.message.partition(" ")[0]
            first.setdefault(kind, error)
            counts[kind] += 1
        # Dropped tuples are routine after a fault, and must not crowd out a failed expression.
        kinds = sorted(counts, key=lambda kind: (kind[1] == "dropped", -counts[kind]))
        rows = [(counts[kind], f"{first[kind].time:.3f}", first[kind].node, str(first[kind])) for kind in kinds]
        rest = rows[_MOST_KINDS_OF_ERROR:]
        table = columns(("errors", "first", "node", "the first of them"), rows[:_MOST_KINDS_OF_ERROR])
        return f"{table}\nand {sum(row[0] for row in rest):,} more" if rest else table
