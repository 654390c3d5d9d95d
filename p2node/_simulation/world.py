"""A simulation's nodes, network and time."""

import math
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from random import Random

from elements.program import Program
from elements.runtime.node import Node
from elements.runtime.workspace import Identity
from elements.suggestions import did_you_mean
from elements.values import ID, ID_BITS, Value
from overlog import Source
from p2node._errors import ProgrammingError
from p2node._garbage import rare_collections
from p2node._programs import STOCK_RULES, Plugin, RuleFile, load_plugins, shared_program
from p2node._simulation.clock import Clock
from p2node._simulation.host import Host
from p2node._simulation.mentions import check_watch
from p2node._simulation.network import Network
from p2node._simulation.properties import Checker
from p2node._simulation.recorder import Recorder

_SETTINGS = "latency", "bandwidth", "loss"


class World:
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
        self._checker = Checker(self._clock)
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

    def _host(self, address: Value) -> Host:
        if not isinstance(address, str) or address not in self._network.hosts:
            raise ProgrammingError(f"there is no node {address!r}")
        return self._network.hosts[address]

    def _check_watches(self) -> None:
        while self._unchecked_watches and self._network.hosts:
            name = self._unchecked_watches.pop(0).partition("#")[0]
            programs = [host.program for host in self._network.hosts.values()] + [n.program for n in self._nodes()]
            check_watch(name, list(dict.fromkeys(programs)))

    def _nodes(self) -> list[Node]:
        return [host.node for host in self._network.hosts.values() if host.node]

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
