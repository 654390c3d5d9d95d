"""A client inside the node. It needs no socket, and so no key."""

from dataclasses import dataclass, field
from itertools import count

import trio

from elements.codec import decode
from elements.errors import Error
from elements.values import Row
from p2node._network.driver import Driver
from p2node._network.outbox import Outbox

NAME = "status-page"
_LENGTH_BYTES = 4


@dataclass
class _Request:
    rows: list[Row] = field(default_factory=list)
    failure: str = ""
    ended: trio.Event = field(default_factory=trio.Event)


class OwnClient(Outbox):
    """It stands where the queue of a client's connection would, and takes each frame as it is written."""

    def __init__(self, driver: Driver) -> None:
        super().__init__()
        self._driver, self._address = driver, f"{driver.address}/{NAME}"
        self._requests: dict[int, _Request] = {}
        self._ids = count()
        driver.clients[self._address] = self

    async def query(self, sql: str) -> list[Row]:
        """Raises Error. The rules end each request within their own timeout."""
        driver, number = self._driver, next(self._ids)
        request = self._requests[number] = _Request()
        try:
            driver.step(driver.node.receive, "sql", (driver.address, self._address, number, sql, ()), self._address)
            driver.flush()
            await request.ended.wait()
        finally:
            del self._requests[number]
        if request.failure:
            raise Error(request.failure)
        return request.rows

    def write(self, data: bytes) -> None:
        match decode(data[_LENGTH_BYTES:]):
            case "rows", (_, int(number), tuple(rows)) if number in self._requests:
                self._requests[number].rows += rows
            case "done" | "failed" as name, (_, int(number), outcome) if number in self._requests:
                self._requests[number].failure = str(outcome) if name == "failed" else ""
                self._requests[number].ended.set()
