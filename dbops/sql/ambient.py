"""Chance and time as SQL functions see them. They come from the node, so that a seed fixes a simulation."""

from collections.abc import Callable
from functools import partial
from random import Random
from typing import Any

import apsw

from dbops.sql.errors import MAX_ROW_BYTES

DATE_FUNCTIONS = ("date", "time", "datetime", "julianday", "unixepoch", "strftime")
CURRENT = {"current_date": "date", "current_time": "time", "current_timestamp": "datetime"}


class Ambient:
    def __init__(self, connection: apsw.Connection, reads_clock: bool) -> None:
        """Date functions are replaced only if `reads_clock`, because SQLite's own are several times faster."""
        self._now = 0.0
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
        self._now, self._make_random, self._random = now, make_random, None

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
        at = int(name == "strftime")
        if len(arguments) == at or (len(arguments) > at and str(arguments[at]).lower() == "now"):
            arguments = (*arguments[:at], self._now, "unixepoch", *arguments[at + 1 :])
        return self._calendar.execute(f"SELECT {name}({', '.join('?' * len(arguments))})", arguments).get
