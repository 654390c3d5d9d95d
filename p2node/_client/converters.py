"""`detect_types`: results pass through the functions of `sqlite3.register_converter`, chosen as sqlite3 chooses."""

import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from p2node._client.statement import SqlRow


class Converters:
    def __init__(self, columns: Sequence[Any], detect_types: int) -> None:
        """A column is a name, or a name and a declared type."""
        names, self._converters = [], []
        for column in columns:
            name, declared = (column, None) if isinstance(column, str) else column
            types = []
            if detect_types & sqlite3.PARSE_COLNAMES:
                types += re.findall(r"\[([^][]*)\]", name)[:1]
                name = re.split(r" ?\[", name)[0]
            if detect_types & sqlite3.PARSE_DECLTYPES and declared:
                types.append(re.split("[ (]", declared)[0])
            names.append(name)
            self._converters.append(next(filter(None, (sqlite3.converters.get(each.upper()) for each in types)), None))
        self.names = tuple(names)

    def convert(self, rows: Iterable[SqlRow]) -> Iterable[SqlRow]:
        return [tuple(self._values(row)) for row in rows] if any(self._converters) else rows

    def _values(self, row: SqlRow) -> Iterator[Any]:
        converter: Callable[[bytes], Any] | None
        for converter, value in zip(self._converters, row, strict=True):
            if converter is None or value is None:
                yield value
            else:  # sqlite3 takes an empty value for NULL.
                data = value if isinstance(value, bytes) else str(value).encode()
                yield converter(data) if data else None
