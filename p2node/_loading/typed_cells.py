"""Cells that have types of their own."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from p2node._loading.conversion import Column, Type, all_fit, from_number, from_text
from p2node._loading.format import Convert
from p2node._loading.numbers import INTEGERS
from p2node._loading.records import Chunk, Options

_KINDS = {Type.INTEGER: (int, bool), Type.REAL: (int, bool, float), Type.TEXT: (str, list, dict)}


class TypedCells:
    def __init__(self, options: Options) -> None:
        self._nulls = options.nulls
        self._kinds: list[set[str]] = []

    def see(self, chunk: Chunk) -> None:
        while len(self._kinds) < len(chunk.columns):
            self._kinds.append(set())
        for kinds, cells in zip(self._kinds, chunk.columns, strict=False):
            kinds.update(_kind(cell) for cell in cells if cell is not None)

    def decide(self, wanted: Mapping[int, Column], chunks: Sequence[Chunk]) -> None:
        pass

    def type(self, place: int) -> Type:
        kinds = self._kinds[place]
        if kinds <= {"text", "long"}:
            return Type.TEXT if kinds else Type.UNKNOWN
        if "text" in kinds or {"wide", "float"} <= kinds:
            return Type.ANY
        return Type.TEXT if "long" in kinds else Type.REAL if "float" in kinds else Type.INTEGER

    def explain(self, inferred: Mapping[int, Column], first: Chunk) -> None:
        pass

    def converters(self, columns: Mapping[int, Column]) -> dict[int, Convert]:
        return {place: partial(self._convert, column) for place, column in columns.items()}

    def finish(self, last: Chunk) -> None:
        pass

    def _convert(self, column: Column, cells: Sequence[Any]) -> tuple[Sequence[Any], bool]:
        values = [None if cell is None else _value(column, cell, self._nulls) for cell in cells]
        has_other_kinds = not {*map(type, cells)} <= {type(None), *_KINDS.get(column.type, ())}
        return values, all_fit(column, values) and not has_other_kinds


def _kind(cell: Any) -> str:
    if isinstance(cell, int):
        return "long" if cell not in INTEGERS else "integer" if float(cell) == cell else "wide"
    return "float" if isinstance(cell, float) else "text"


def _value(column: Column, cell: Any, nulls: frozenset[str]) -> Any:
    if isinstance(cell, int | float) and column.type is not Type.TEXT and (isinstance(cell, float) or cell in INTEGERS):
        return from_number(column, cell + 0, str(cell))  # Adding makes true 1.
    if not isinstance(cell, str):
        cell = json.dumps(cell, ensure_ascii=False, separators=(",", ":"))
    if cell in nulls:
        return None
    return cell if column.type in (Type.TEXT, Type.ANY, Type.UNKNOWN) else from_text(column, cell, ".")
