"""The public face of the simulator."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from random import Random
from typing import TYPE_CHECKING

from dbops.model.clients import restricted
from elements.program import Program
from elements.runtime.effects import Failure
from elements.runtime.node import Node
from elements.runtime.workspace import Identity, RuleCounters, misfit
from elements.suggestions import did_you_mean
from elements.values import ID, ID_BITS, Row, Value, to_value
from overlog import Source
from p2node._client.connection import Connection, open_connection
from p2node._client.parameters import Parameters
from p2node._client.program import Part
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.session import Session
from p2node._errors import ProgrammingError, Unavailable
from p2node._garbage import rare_collections
from p2node._programs import STOCK_RULES, Plugin, RuleFile, load_plugins, shared_program
from p2node._simulation.channel import SimulatedChannel
from p2node._simulation.clock import Clock
from p2node._simulation.counters import ElementCounters, Totals
from p2node._simulation.host import Host
from p2node._simulation.mentions import check_watch
from p2node._simulation.network import Network, Traffic
from p2node._simulation.pending import Pending
from p2node._simulation.properties import Checker, PropertyBroken
from p2node._simulation.recorder import Happening, Recorder, Seen

if TYPE_CHECKING:
    from p2node._lineage.lineage import Lineage
    from p2node._lineage.why import Explanation

MAX_CLOCK_OFFSET_S = 4_000_000_000  # Beyond that, a float cannot tell one microsecond from the next.
_SETTINGS = "latency", "bandwidth", "loss"


class Simulation:
    """Nodes on virtual time, in one process. The seed fixes the whole run.

    `latency` is in seconds one way, a number or a range. `bandwidth` is in bytes per second on each link.
    `timed` measures the real time that each rule takes. Without `fused`, each element runs by itself and counts.
    `lineage` records what each tuple rests on, for `why` and `why_not`.
    """

    _network_type, _host_type = Network, Host

    def __init__(
        self,
        seed: int = 1,
        latency: float | tuple[float, float] = (0.001, 0.005),
        bandwidth: float | None = None,
        plugins: Iterable[Plugin] = (),
        *,
        timed: bool = False,
        fused: bool = True,
        lineage: bool = False,
    ) -> None:
        load_plugins([plugins] if isinstance(plugins, str | os.PathLike) else plugins)
        self._seed = seed
        self._clock = Clock()
        self._recorder = Recorder(fused, time.perf_counter if timed else None)
        if lineage:
            from p2node._lineage.lineage import Lineage

            self._recorder.lineage = Lineage(lambda: self._clock.now)
            self._recorder.listeners.append(self._recorder.lineage.hear)
        self._network = self._network_type(self._clock, Random(f"{seed} network"), self._recorder)
        self.latency, self.bandwidth = latency, bandwidth
        self._unchecked_watches: list[str] = []
        self._checker = Checker(self._clock, self._recorder)
        self._programs: dict[object, Program] = {}
        self._connections = 0

    def __setattr__(self, name: str, value: object) -> None:
        """A misspelt setting would otherwise change nothing, in silence."""
        if not name.startswith("_") and not hasattr(type(self), name):
            hint = did_you_mean(name, _SETTINGS) or f"It has {', '.join(_SETTINGS)}."
            raise AttributeError(f"a simulation has no setting {name}. {hint}")
        super().__setattr__(name, value)

    @property
    def now(self) -> float:
        return self._clock.now

    def add(
        self,
        address: str,
        rules: RuleFile | Sequence[RuleFile] = STOCK_RULES,
        join: str | Sequence[str] | None = None,
        defines: Mapping[str, object] | None = None,
    ) -> None:
        """Start a node. `rules` is a path or a bundled name, or several, and `defines` are as -D."""
        if not isinstance(address, str):
            raise ProgrammingError(f'an address is a string, such as "a", not {address!r}')
        if address in self._network.hosts:
            raise ProgrammingError(f"{address!r} is not a new address")
        if defines is not None and not (isinstance(defines, Mapping) and all(type(name) is str for name in defines)):
            raise ProgrammingError(f'defines is a dict, such as {{"PERIOD": 1}}, not {defines!r}')
        files, landmark = _rule_files(rules), _landmark(join)
        key = files, tuple(map(_version, files)), repr(defines or {})
        if key not in self._programs:
            self._programs[key] = shared_program(files, defines)
        self._start(address, self._programs[key], landmark)

    def _start(self, address: str, program: Program, join: str | None) -> None:
        random = Random(f"{self._seed} node {address}")  # Its own, so that adding a node does not change the others.
        identity = Identity(address, ID(random.getrandbits(ID_BITS)), join or address)
        host = self._host_type(identity, program, random, self._clock, self._network, self._recorder)
        self._network.hosts[address] = host
        self._checker.add(host, self._network.hosts.values())
        host.start()

    def run(self, seconds: float = math.inf, until: Callable[[], object] | None = None) -> bool:
        """Advance time by `seconds`, or only until the predicate holds. Return whether it does."""
        if until is not None and not callable(until):
            raise ProgrammingError(f"until is a function, such as lambda: sim.now >= 10, not {until!r}")
        if not isinstance(seconds, int | float) or not seconds >= 0 or (seconds == math.inf and until is None):
            raise ProgrammingError("run needs a number of seconds from 0, or until=")
        self._check_watches()
        with rare_collections():
            holds = self._clock.run(self.now + seconds, until)
        self._checker.raise_broken()
        return holds

    def check_finally(self) -> None:
        """Raise PropertyBroken if a `finally never` has a match. Call it once faults have healed and time has run."""
        self._checker.check_finally()

    def _lasting_faults(self) -> list[str]:
        network = self._network
        is_paused = any(host.node and not host.is_running for host in network.hosts.values())
        faults = {"a partition": network.groups, "a cut": network.cuts, "loss": self.loss, "a pause": is_paused}
        return [name for name, stands in faults.items() if stands]

    @property
    def unmet(self) -> list[str]:
        """The name of each `sometimes` that has not held so far."""
        return self._checker.unmet

    @property
    def stopped(self) -> list[Failure]:
        """Those of `errors` that ended a node."""
        return self._recorder.stopped

    def _host(self, address: Value) -> Host:
        if not isinstance(address, str) or address not in self._network.hosts:
            raise ProgrammingError(f"there is no node {address!r}")
        return self._network.hosts[address]

    def _addressed(self, name: str, fields: Row, at: str | None) -> tuple[Host, Row]:
        try:
            row: Row = to_value(fields)
        except TypeError as error:
            raise ProgrammingError(f"cannot send {name}: {error}") from None
        return self._host(row[0] if at is None and row else at), row

    def send(self, name: str, *fields: Value, at: str | None = None) -> None:
        """Hand a tuple to the node `at`, by default its first field. A table's tuple is inserted."""
        host, row = self._addressed(name, fields, at)
        host.later(0.0, self._hand_over, host, name, row)

    def _hand_over(self, node: Node, host: Host, name: str, row: Row) -> None:
        if problem := node.unheard(name):
            node.report(host.now, None, f"dropped a tuple: {problem}")
        else:
            node.receive(host.now, name, row, None)

    def delete(self, name: str, *fields: Value, at: str | None = None) -> None:
        """Delete the row that equals this one."""
        host, row = self._addressed(name, fields, at)
        self._check_table(host, name)
        if problem := misfit(host.program.relations[name], row):
            raise ProgrammingError(problem)
        host.later(0.0, lambda node: node.delete(host.now, name, row))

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

    def _check_watches(self) -> None:
        while self._unchecked_watches and self._network.hosts:
            name = self._unchecked_watches.pop(0).partition("#")[0]
            programs = [host.program for host in self._network.hosts.values()] + [n.program for n in self._nodes()]
            check_watch(name, list(dict.fromkeys(programs)))

    def _nodes(self) -> list[Node]:
        return [host.node for host in self._network.hosts.values() if host.node]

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

    def _fault(self, text: str, address: str = "") -> None:
        self._recorder.tell(Happening(self.now, "fault", address, text))

    def _strike(self, verb: str, address: str) -> Host:
        host = self._host(address)
        self._fault(f"{verb} {address}", address)
        return host

    def crash(self, address: str) -> None:
        """Stop a node at once and in silence. It loses all that was not on disk."""
        self._strike("crash", address).crash()

    def restart(self, address: str) -> None:
        """Start a node again from its disk, crashing it first if it is up."""
        self._strike("restart", address).crash()
        self._host(address).start()
        for host in self._network.hosts.values():
            host.hasten_reset(address)

    def wipe(self, address: str) -> None:
        """Empty a crashed node's disk. It restarts with a new ID, and joins the others even if it was the first."""
        host = self._host(address)
        if host.node:
            raise ProgrammingError(f"{address} is up: crash it before you wipe it")
        others = [other for other in self._network.hosts.values() if other is not host]
        guide = min(others, key=lambda other: other.node is None, default=host)
        self._strike("wipe", address).wipe(guide.address if host.landmark == address else host.landmark)

    def pause(self, address: str) -> None:
        """Freeze a node, as SIGSTOP does. Its connections stay open, and its tuples and timers wait."""
        self._strike("pause", address).pause()

    def resume(self, address: str) -> None:
        self._strike("resume", address).resume()

    def set_clock(self, address: str, offset_s: float) -> None:
        """Put a node's system clock this far ahead of virtual time, through restarts too. Its timers do not move."""
        if not isinstance(offset_s, int | float) or not abs(offset_s) <= MAX_CLOCK_OFFSET_S:
            raise ProgrammingError(f"a clock's offset is a number of seconds, within {MAX_CLOCK_OFFSET_S:,} of 0")
        host = self._host(address)
        self._fault(f"clock {address} {offset_s:g}", address)
        host.set_clock(offset_s)

    def cut(self, sender: str, receiver: str, *, one_way: bool = False) -> None:
        """Stop two nodes from talking to each other, or only the first from sending to the second."""
        one, other = self._host(sender), self._host(receiver)
        if one is other:
            raise ProgrammingError(f"a link has two ends, and both of these are {sender}")
        self._fault(f"cut {sender} {'> ' if one_way else ''}{receiver}")
        self._network.cuts |= {(sender, receiver)} if one_way else {(sender, receiver), (receiver, sender)}
        self._network.cut(one)

    def partition(self, *groups: Iterable[str]) -> None:
        """Only nodes in the same group can talk. Those in no group form one more."""
        members = [[group] if isinstance(group, str) else list(group) for group in groups]
        sides: dict[str, int] = {}
        for side, group in enumerate(members):
            for name in group:
                if sides.setdefault(self._host(name).address, side) != side:
                    raise ProgrammingError(f"{name} is in two groups")
        self._fault(" ".join(["partition", *map(",".join, members)]))
        self._network.groups = sides
        for host in self._network.hosts.values():
            self._network.cut(host)

    def heal(self) -> None:
        """End the partition, and mend every cut."""
        self._fault("heal")
        self._network.groups = None
        self._network.cuts.clear()

    @property
    def latency(self) -> float | tuple[float, float]:
        """Seconds one way, a number or a range. A change holds for the tuples that are sent after it."""
        return self._latency

    @latency.setter
    def latency(self, seconds: float | tuple[float, float]) -> None:
        match (seconds, seconds) if isinstance(seconds, int | float) else seconds:
            case [int() | float() as least_s, int() | float() as most_s] if 0 <= least_s <= most_s < math.inf:
                self._latency, self._network.least_s, self._network.spread_s = seconds, least_s, most_s - least_s
            case _:
                raise ProgrammingError(f"latency is a number of seconds from 0 or a range of them, not {seconds!r}")

    @property
    def bandwidth(self) -> float | None:
        """Bytes per second on each link, or None for no limit."""
        return self._network.bandwidth

    @bandwidth.setter
    def bandwidth(self, rate: float | None) -> None:
        if rate is not None and not (isinstance(rate, int | float) and rate > 0):
            raise ProgrammingError(f"bandwidth is above 0 bytes per second, or None, not {rate!r}")
        self._network.bandwidth = rate

    @property
    def loss(self) -> float:
        """The chance that a connection breaks at a send, losing what was in flight."""
        return self._network.loss

    @loss.setter
    def loss(self, chance: float) -> None:
        if not 0 <= chance <= 1:
            raise ProgrammingError("loss is a chance from 0 to 1")
        if chance != self._network.loss:
            self._fault(f"loss {chance:g}")
        self._network.loss = chance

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

    def connect(
        self,
        address: str | Sequence[str],
        *,
        timeout: float = DEFAULT_TIMEOUT_S,
        autocommit: bool = False,
        client: str | None = None,
        **options: str,
    ) -> Connection:
        """A client of this node, or of the first of several that is up. Its waits advance virtual time.

        With `client`, it may do only what GRANT allows that name.
        """
        addresses = address if isinstance(address, list | tuple) else [address]
        session = Session([self._host(each).address for each in addresses], timeout, autocommit, **options)
        return open_connection(session, lambda node, timeout_s: self._dial(node, client))

    def submit(self, address: str, sql: str | Sequence[Part], params: Parameters = (), **options: str) -> Pending:
        """Start one statement or program without waiting. Whatever happens, it is done within the default timeout."""
        host = self._host(address)
        return Pending(lambda: self._dial(host.address), self._clock, sql, params, options)

    def _dial(self, address: str, client: str | None = None) -> SimulatedChannel:
        host = self._host(address)
        if host.node is None:
            raise Unavailable(f"{address} is down")
        self._connections += 1
        reply_address = f"{address}/{self._connections}"
        if client:
            reply_address = restricted(reply_address, client)
        return SimulatedChannel(reply_address, host, self._clock, self._network, partial(self._dial, client=client))


def _rule_files(rules: RuleFile | Sequence[RuleFile]) -> tuple[RuleFile, ...]:
    files = (rules,) if isinstance(rules, str | Source) or not isinstance(rules, Iterable) else tuple(rules)
    if not all(isinstance(file, str | os.PathLike | Source) for file in files):
        raise ProgrammingError(f"rules is a path, the name of a bundled file or a list of them, not {rules!r}")
    return files


def _landmark(join: str | Sequence[str] | None) -> str | None:
    first = next(iter(join), None) if isinstance(join, list | tuple) else join
    if first is not None and not isinstance(first, str):
        raise ProgrammingError(f"join is an address or a list of them, not {join!r}")
    return first


def _version(file: RuleFile) -> object:
    """Changes when the file does, so that a node added later runs what the file says then."""
    try:
        return None if isinstance(file, Source) else (os.stat(file).st_mtime_ns, os.stat(file).st_size)
    except OSError:
        return None
