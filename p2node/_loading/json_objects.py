"""JSON objects as columns of values."""

import json
import math
import re
from collections import Counter
from decimal import Decimal, InvalidOperation
from itertools import chain
from typing import Any

from p2node._exporting.json_text import INFINITY, blob_in
from p2node._loading.records import BadRow, Chunk, Note, shown

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class JsonObjects:
    """Keys that differ only in case share a column, unless the objects that first show them give them two values."""

    def __init__(self, note: Note) -> None:
        self.headings: list[str] = []  # Grows as keys turn up.
        self.left_out = Counter[str]()
        self._note, self._places = note, dict[str, int]()
        self._records: dict[int, dict[str, Any]] = {}
        self._bad_rows: list[BadRow] = []
        self._decoder = json.JSONDecoder(object_pairs_hook=_object, parse_float=_number, parse_constant=_constant)

    def _take(self, line: int, text: str, start: int = 0) -> int:
        """Keep the value there for the next chunk, and give its end. Raises one of FAULTS."""
        record, end = self._decoder.raw_decode(text, start)
        if not isinstance(record, dict):
            raise ValueError(f"not a JSON object: {shown(text[start:end])}")
        if _SURROGATE.search(text, start, end):
            json.dumps(record, ensure_ascii=False, default=str).encode()
        self._records[line] = record
        return end

    def _reject(self, line: int, fault: Exception) -> None:
        problems = {UnicodeEncodeError: "a \\u escape is only half of a character", RecursionError: "nested too deeply"}
        self._records.pop(line, None)
        self._bad_rows.append(BadRow(line, f"{problems.get(type(fault), fault)}."))

    def _chunk(self, characters: int) -> Chunk:
        keys = dict.fromkeys(chain(*self._records.values()))
        for key in keys:
            if key not in self._places:
                self._places[key] = self._place_for(key)
        if any(key != self.headings[self._places[key]] for key in keys):
            self._respell()
        records, bad_rows, self._records, self._bad_rows = self._records, sorted(self._bad_rows), {}, []
        columns = [_with_blobs([record.get(key) for record in records.values()]) for key in self.headings]
        return Chunk(list(records), columns, bad_rows, characters)

    def _place_for(self, key: str) -> int:
        if key in self.headings:
            return self.headings.index(key)
        if twin := next((heading for heading in self.headings if heading.lower() == key.lower()), None):
            if not any(_differ(record.get(key), record.get(twin)) for record in self._records.values()):
                return self.headings.index(twin)
            self._note(f"the keys {shown(twin)} and {shown(key)} differ within one object, so they are two columns.")
        self.headings.append(key)
        return len(self.headings) - 1

    def _respell(self) -> None:
        for line, record in list(self._records.items()):
            for key, value in list(record.items()):
                heading = self.headings[self._places[key]]
                if _differ(record.get(heading), value):
                    keys = f"{shown(heading)} and {shown(key)}"
                    self._reject(line, ValueError(f"the keys {keys} are one column, but have different values"))
                    break
                if value is not None:
                    record[heading] = value


FAULTS = ValueError, RecursionError


def _differ(one: Any, other: Any) -> bool:
    return one is not None and other is not None and one != other


def _with_blobs(cells: list[Any]) -> list[Any]:
    if dict not in map(type, cells):
        return cells
    return [blob if isinstance(cell, dict) and (blob := blob_in(cell)) is not None else cell for cell in cells]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {shown(key)} is repeated")
    return members


def _number(text: str) -> float | Decimal:
    """A decimal, unless the text is how programs write a float: in the fewest digits, or in 17."""
    number = float(text)
    if text in (repr(number), f"{number:.17g}") or text.lstrip("-") in (INFINITY, "9.0e+999"):  # SQLite's own.
        return number
    try:
        if not math.isinf(number):
            return Decimal(text)
    except InvalidOperation:
        pass
    raise ValueError(f"the number {shown(text)} is out of range")


def _constant(text: str) -> float | None:
    return None if text == "NaN" else float(text)
