"""A client of a simulated node. Its waits advance virtual time."""

from collections import deque
from collections.abc import Callable

from dbops.model import clients
from elements.codec import MAX_FRAME_BYTES, encode
from elements.errors import CodecError, Refused
from elements.runtime.node import Node
from elements.values import Fact, Row
from p2node._client.protocol import REFUSED
from p2node._errors import OperationalError, ProgrammingError
from p2node._simulation.clock import Clock
from p2node._simulation.host import Host
from p2node._simulation.network import Network


class SimulatedChannel:
    longest_wait_s = 3600.0  # Timers keep a simulation going for ever, so even a wait without a timeout must end.

    def __init__(
        self, address: str, host: Host, clock: Clock, network: Network, dial: Callable[[str], "SimulatedChannel"]
    ) -> None:
        self.node, self.address, self.host = host.address, address, host
        self._clock, self._network, self._incarnation = clock, network, host.node
        self._inbox: deque[Fact] = deque()
        self._dial, self.cluster_id = dial, host.cluster_id
        self.on_arrival: Callable[[Fact], None] = self._inbox.append
        network.clients[address] = self

    def dial(self, node: str, timeout_s: float) -> "SimulatedChannel":
        return self._dial(node)

    def now(self) -> float:
        return self._clock.now

    def sleep(self, seconds: float) -> None:
        self._clock.run(self._clock.now + seconds)

    @property
    def is_broken(self) -> bool:
        return self.host.node is not self._incarnation

    def _broken(self) -> OperationalError:
        return OperationalError(f"the connection to {self.node} broke")

    def send(self, fact: Fact) -> None:
        try:
            if len(encode((fact.name, fact.fields))) > MAX_FRAME_BYTES:
                raise CodecError(f"it is over the limit of {MAX_FRAME_BYTES} bytes")
        except CodecError as error:
            raise ProgrammingError(f"cannot send {fact.name}: {error}") from None
        if self.is_broken:
            raise self._broken()
        self.host.later(0.0, self._arrive, fact)

    def _arrive(self, node: Node, fact: Fact) -> None:
        try:
            clients.check_tuple(self.address, fact.name, fact.fields)
            node.check_client_tuple(fact.name, fact.fields)
        except Refused as error:
            self.deliver(REFUSED, (self.address, str(error), fact.name))
        else:
            node.receive(self.host.now, fact.name, fact.fields, self.address)

    def deliver(self, name: str, row: Row) -> None:
        if not self.is_broken:
            self.on_arrival(Fact(name, row))

    def receive(self, timeout_s: float | None) -> Fact:
        timeout_s = self.longest_wait_s if timeout_s is None else timeout_s
        if not self._clock.run(self._clock.now + timeout_s, lambda: self._inbox or self.is_broken):
            raise TimeoutError(f"no tuple came within {timeout_s:g} simulated seconds")
        if not self._inbox:
            raise self._broken()
        return self._inbox.popleft()

    def is_quiet(self) -> bool:
        return False  # Something may be due at this very moment.

    def close(self) -> None:
        del self._network.clients[self.address]
        self.on_arrival = lambda fact: None
        if not self.is_broken:
            gone = self.node, self.address
            self.host.later(0.0, lambda node: node.receive(self.host.now, "sys::clientGone", gone, None))

    abort = close
