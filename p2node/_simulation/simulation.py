"""The public face of the simulator, and the ways in for tuples and clients."""

from collections.abc import Sequence
from functools import partial

from dbops.model.clients import restricted
from elements.runtime.node import Node
from elements.runtime.workspace import misfit
from elements.values import Row, Value, to_value
from p2node._client.connection import Connection, open_connection
from p2node._client.parameters import Parameters
from p2node._client.program import Part
from p2node._client.progress import DEFAULT_TIMEOUT_S
from p2node._client.session import Session
from p2node._errors import ProgrammingError, Unavailable
from p2node._simulation.channel import SimulatedChannel
from p2node._simulation.faulting import Faulting
from p2node._simulation.host import Host
from p2node._simulation.inspecting import Inspecting
from p2node._simulation.pending import Pending


class Simulation(Faulting, Inspecting):
    """Nodes on virtual time, in one process. The seed fixes the whole run.

    `latency` is in seconds one way, a number or a range. `bandwidth` is in bytes per second on each link.
    `timed` measures the real time that each rule takes. Without `fused`, each element runs by itself and counts.
    `lineage` records what each tuple rests on, for `why` and `why_not`.
    """

    def _addressed(self, name: str, fields: Row, at: str | None) -> tuple[Host, Row]:
        try:
            row: Row = to_value(fields)
        except TypeError as error:
            raise ProgrammingError(f"cannot send {name}: {error}") from None
        return self._host(row[0] if at is None and row else at), row

    def send(self, name: str, *fields: Value, at: str | None = None) -> None:
        """Hand a tuple to the node `at`, by default its first field. A table's tuple is inserted."""
        host, row = self._addressed(name, fields, at)
        if not host.node and self._recorder.lineage:
            self._recorder.lineage.sent_while_down(host.address, name, row)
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
