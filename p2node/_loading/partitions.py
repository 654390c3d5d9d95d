"""Columns that Hive, Spark and DuckDB keep in the names of folders, such as year=2019, and not in the files."""

import os
from pathlib import PurePath
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from p2node._loading.conversion import Column, Misfit, Type, from_text
from p2node._loading.numbers import MISSING, Number, parse_number
from p2node._loading.records import InputError


class Partition(NamedTuple):
    text: str | None

    @property
    def type(self) -> Type:
        """Numbers only as a program prints them, so that a code such as 01 keeps its spelling."""
        if self.text is None or self.text in MISSING:
            return Type.UNKNOWN if self.text is None else Type.MARKERS
        if (number := parse_number(self.text, ".")) is None or repr(number) != self.text:
            return Type.TEXT
        return Type.INTEGER if isinstance(number, int) else Type.REAL

    def value(self, column: Column) -> str | Number | None:
        if self.text is None or column.type is Type.TEXT:
            return self.text
        if column.type is Type.ANY:
            return parse_number(self.text, ".") if self.type.is_number else self.text
        value: str | Number | None = from_text(column, self.text, ".")
        if isinstance(value, Misfit):
            raise InputError(f"in a folder's name, {value}")
        return value


def partitions(path: str, nulls: frozenset[str]) -> dict[str, Partition]:
    folders = PurePath(os.path.normpath(path)).parent.parts
    pairs = [map(_decoded, folder.split("=", 1)) for folder in folders if folder.find("=") > 0]
    return {name: Partition(None if text in {"__HIVE_DEFAULT_PARTITION__", *nulls} else text) for name, text in pairs}


def _decoded(text: str) -> str:
    try:
        return unquote_to_bytes(text).decode()
    except UnicodeError:
        raise InputError(f"{text!a} in a folder's name is not UTF-8. Rename it, or give --only-cells.") from None
