"""A client's connection, whatever carries it."""

from types import TracebackType
from typing import Protocol, Self

from elements.values import Fact, Value, to_value
from p2node._errors import InterfaceError, ProgrammingError

REFUSED = "sys::refused"  # sys::refused(Client, Reason): the node's answer to a tuple that it cannot take.


class Channel(Protocol):
    """Carries tuples between one client and one node."""

    node: str
    address: str

    def send(self, fact: Fact) -> None: ...

    def receive(self, timeout_s: float | None) -> Fact:
        """Raises TimeoutError, or OperationalError if the connection broke."""

    def close(self) -> None: ...


class Connection:
    def __init__(self, channel: Channel) -> None:
        self._open_channel: Channel | None = channel

    @property
    def _channel(self) -> Channel:
        if self._open_channel is None:
            raise InterfaceError("the connection is closed")
        return self._open_channel

    @property
    def node(self) -> str:
        """The node's address."""
        return self._channel.node

    @property
    def address(self) -> str:
        """The address at which rules reach this client."""
        return self._channel.address

    def send(self, name: str, *fields: Value) -> None:
        """Send a tuple to the node. If the node refuses it, the next `receive` raises ProgrammingError."""
        try:
            fact = to_value(Fact(name, fields))
        except (TypeError, RecursionError) as error:
            raise ProgrammingError(f"cannot send {name}: {error}") from None
        self._channel.send(fact)

    def receive(self, timeout: float | None = None) -> Fact:
        """The next tuple addressed to this client. Raises TimeoutError after `timeout` seconds."""
        fact = self._channel.receive(timeout)
        if fact.name == REFUSED:
            raise ProgrammingError(fact.fields[1])
        return fact

    def close(self) -> None:
        if self._open_channel:
            self._open_channel.close()
            self._open_channel = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()
