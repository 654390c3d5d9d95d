"""Rows as JSON objects."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from p2node._exporting.rows import Batches, Row, distinct

INFINITY = "9e999"  # JSON has none, but parsers round this to it.

_WORDS = {"None": "null", "inf": INFINITY, "-inf": f"-{INFINITY}"}
_BLOB_KEY = "bytes"
_HEX = re.compile("[0-9a-f]*")


def as_json(names: Sequence[str], batches: Batches) -> Iterator[str]:
    """A result that fails midway lacks its closing bracket, so that no parser takes it for complete."""
    form, opening = _object_form(names), "["
    for batch in batches:
        yield opening + ",\n ".join(_objects(form, batch))
        opening = ",\n "
    yield "[]\n" if opening == "[" else "]\n"


def as_json_lines(names: Sequence[str], batches: Batches) -> Iterator[str]:
    form = _object_form(names) + "\n"
    return ("".join(_objects(form, batch)) for batch in batches)


def json_objects(names: Sequence[str]) -> Callable[[Row], str]:
    """A function that writes a row as an object."""
    form = _object_form(names)
    return lambda row: form % tuple(map(_json, row))


def blob_out(blob: bytes) -> dict[str, str]:
    return {_BLOB_KEY: blob.hex()}


def blob_in(members: dict[str, Any]) -> bytes | None:
    """The blob that an object stands for, if it is spelled just as one is written."""
    digits = members.get(_BLOB_KEY)
    is_blob = len(members) == 1 and isinstance(digits, str) and len(digits) % 2 == 0 and _HEX.fullmatch(digits)
    return bytes.fromhex(members[_BLOB_KEY]) if is_blob else None


def _object_form(names: Sequence[str]) -> str:
    return "{" + ", ".join(_json(name).replace("%", "%%") + ": %s" for name in distinct(names)) + "}"


def _objects(form: str, batch: Sequence[Row]) -> Iterator[str]:
    return map(form.__mod__, zip(*map(_json_column, zip(*batch, strict=True)), strict=True))


def _json(value: Any) -> str:
    if isinstance(value, str):
        return json.encoder.encode_basestring(value) if value.isprintable() else json.dumps(value)
    if isinstance(value, bytes):
        return json.dumps(blob_out(value))
    return _WORDS.get(text := repr(value), text)


def _json_column(values: Sequence[Any]) -> Iterable[str]:
    """As `_json` of each, with shortcuts for a column of one type."""
    kinds = set(map(type, values))
    if kinds <= {int, float, type(None)}:
        texts = list(map(repr, values))
        return map(_WORDS.get, texts, texts)
    return map(json.encoder.encode_basestring if kinds == {str} and "".join(values).isprintable() else _json, values)
