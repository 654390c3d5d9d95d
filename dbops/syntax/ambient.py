"""Chance and time as SQL functions see them. They come from the node, so that a seed fixes a simulation."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from random import Random
from typing import Any

import apsw

from dbops.model.errors import MAX_ROW_BYTES

DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime", "timediff")
CURRENT = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}
SUBSECOND = "subsec", "subsecond"  # In place of the time, these also mean now.


def as_text(now: float) -> str:
    return datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%d %H:%M:%S.%f")[:-3]


def places_of_time(function: str) -> tuple[int, ...]:
    """Among a date function's arguments."""
    return {"strftime": (1,), "timediff": (0, 1)}.get(function, (0,))


class Ambient:
    def __init__(self, connection: apsw.Connection, reads_clock: bool) -> None:
        """Date functions are replaced only if `reads_clock`, because SQLite's own are several times faster."""
        self.now = 0.0
        self._make_random: Callable[[], Random] = Random
        self._random: Random | None = None
        connection.create_scalar_function("random", lambda *_: self._generator().getrandbits(64) - 2**63, 0)
        connection.create_scalar_function("randomblob", self._random_blob, 1)
        if reads_clock:
            self._calendar = apsw.Connection(":memory:")
            for name in DATE_FUNCTIONS:
                connection.create_scalar_function(name, partial(self._date, name), deterministic=True)
            for name, function in CURRENT.items():
                connection.create_scalar_function(name, partial(self._date, function), 0)

    def reset(self, now: float, make_random: Callable[[], Random]) -> None:
        self.now, self._make_random, self._random = now, make_random, None

    def _generator(self) -> Random:
        if self._random is None:  # Seeding one costs as much as a keyed read.
            self._random = self._make_random()
        return self._random

    def _random_blob(self, *arguments: Any) -> bytes:
        try:
            size = max(1, int(float(arguments[0])))
        except (TypeError, ValueError, OverflowError):
            size = 1
        if size > MAX_ROW_BYTES:
            raise apsw.TooBigError("string or blob too big")
        return self._generator().randbytes(size)

    def _date(self, name: str, *arguments: Any) -> Any:
        given = list(arguments)
        for at in places_of_time(name):
            if len(given) == at and name != "timediff":
                given.append("now")
            if at < len(given) and (word := str(given[at]).lower()) in ("now", *SUBSECOND):
                given[at : at + 1] = [as_text(self.now), *[word] * (word != "now" and name != "timediff")]
        return self._calendar.execute(f"SELECT {name}({', '.join('?' * len(given))})", given).get
