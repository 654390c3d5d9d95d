"""Sends a keyed statement straight to the node that leads its key, if that is at one of the user's addresses.

Each such node gets a connection of its own, which shares the options and the state of the user's. It runs a statement
on the short path or not at all, so nothing there depends on which node was asked. Whatever has had no effect there goes
to the connection's own node.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

from p2node._client.leaders import Leaders
from p2node._client.session import DIRECT_READ_S
from p2node._client.statement import Statement
from p2node._errors import OutcomeUnknown, Unavailable

if TYPE_CHECKING:
    from p2node._client.loop import BaseConnection

_Connection: TypeAlias = "BaseConnection[Any]"

_DIAL_S = 0.5
_AVOID_S = 30.0  # An address that could not be reached, or was silent.


class Direct:
    """Its methods take the user's connection, which would not close as soon as it is dropped if this kept it."""

    def __init__(self) -> None:
        self.leaders = Leaders()
        self.connections: dict[str, _Connection] = {}  # By node.
        self._nodes: dict[str, str] = {}  # By address: what answered there, which may go by another name.
        self._avoided_until: dict[str, float] = {}

    async def ask(self, db: _Connection, statement: Statement, now: float, interrupts: int) -> bool:
        """Returns whether the statement is over."""
        if type(statement) is not Statement or statement.transaction or statement.is_many:
            return False
        session, sql = db._session, str(statement.sql)
        if not session.options.may_go_direct(statement.may_write):
            return False
        leader = self.leaders.guess(sql, statement.packed, now)
        if leader is None or leader == session.node or session.failure:
            return False
        deadline = now + session.timeout_s
        if not (other := self.connections.get(leader) or await self._connect(db, leader, now)):
            return False
        address, own_interrupts = other._session.addresses[0], other._interrupts
        if interrupts != db._interrupts or now < self._avoided_until.get(address, now):
            return False
        patience = deadline if statement.may_write else db._channel.now() + DIRECT_READ_S
        try:
            await other._attempt(statement, patience, own_interrupts)
        except BaseException:
            other._session.abandon(statement)
            other._flush()
            raise
        now = db._channel.now()
        if not statement.error:
            self.leaders.hear_from(leader, now)
            return True
        self.leaders.forget(sql)
        if now >= patience:
            self._avoided_until[address] = now + _AVOID_S
        if other._session.failure or (now >= patience and other._session.is_idle):
            self._drop(leader, other)
        statement.id = 0  # It was the other session's.
        return isinstance(statement.error, OutcomeUnknown) or not db._will_retry(statement, deadline - now, interrupts)

    async def _connect(self, db: _Connection, leader: str, now: float) -> "_Connection | None":
        """Dials one address at most: the leader's, or else one that may turn out to be."""
        session, nodes = db._session, self._nodes
        *others, own = session.addresses
        fitting = [each for each in others if nodes.get(each, each) == leader]
        for address in fitting or [each for each in others if each not in nodes and each != own]:
            if now >= self._avoided_until.get(address, now):
                break
        else:
            return None
        self._avoided_until[address] = now + _AVOID_S  # Other tasks do not wait for this one.
        try:
            channel = await db._dial(address, _DIAL_S)
        except Unavailable:
            return None
        if db._is_closed or not channel.cluster_id or channel.cluster_id != session.cluster_id:
            channel.abort()
            db._check_open()
            return None
        nodes[address] = channel.node
        del self._avoided_until[address]
        if channel.node in self.connections:
            channel.abort()
        else:
            self.connections[channel.node] = type(db)(channel, session.beside(address))
        return self.connections.get(leader)

    def _drop(self, node: str, other: _Connection) -> None:
        other._disconnect("the connection is closed")
        if self.connections.get(node) is other:
            del self.connections[node]

    def interrupt(self) -> None:
        for other in list(self.connections.values()):
            other.interrupt()

    def close(self) -> None:
        for node, other in list(self.connections.items()):
            self._drop(node, other)
