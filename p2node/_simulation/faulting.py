"""The faults that a simulation can be dealt."""

from collections.abc import Iterable

from p2node._errors import ProgrammingError
from p2node._simulation.host import Host
from p2node._simulation.recorder import Happening
from p2node._simulation.world import World

MAX_CLOCK_OFFSET_S = 4_000_000_000  # Beyond that, a float cannot tell one microsecond from the next.


class Faulting(World):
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

    def _finish(self) -> None:
        """Check each `finally never`, which cannot be done while a fault stands. A node may stay down for good."""
        network = self._network
        paused = [host.address for host in network.hosts.values() if host.node and not host.is_running]
        faults = [
            (network.groups, "a partition", "heal", "heal()"),
            (network.cuts, "a cut", "heal", "heal()"),
            (self.loss, "loss", "loss 0", "loss = 0"),
            *((True, "a pause", f"resume {address}", f"resume({address!r})") for address in paused),
        ]
        obstacles = (
            f"the run ends during {name}. End that in time to recover, with --at 'TIME {action}' or sim.{call}"
            for stands, name, action, call in faults
            if stands
        )
        self._checker.check_finally(next(obstacles, ""))
