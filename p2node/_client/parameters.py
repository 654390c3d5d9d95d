"""Checks parameters, and packs them for the node."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgpack

from dbops.syntax.statement import parse
from elements.codec import MAX_FRAME_BYTES
from p2node._errors import DataError, IntegerOverflow, ProgrammingError

Parameters: TypeAlias = Sequence[Any] | Mapping[str, Any]

_PLAIN_TYPES = frozenset({int, str, bytes, type(None)})
_UNSIGNED_64 = b"\xcf"
_SMALL_BYTES = 2**16
_IDLE_PACKERS: list[msgpack.Packer] = []  # Making one costs more than using it, and threads cannot share one.
MAX_REQUEST_BYTES = MAX_FRAME_BYTES - 2**12  # The rest of the frame is for addresses and lengths.


class PackedSets:
    """Rows that are packed already, to pass for the sets of an `executemany`. Only the node checks their values."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    def __iter__(self) -> Iterator[Parameters]:
        yield from msgpack.unpackb(self.data, use_list=False)


def pack_parameters(sql: str, parameter_sets: Iterable[Parameters]) -> bytes:
    """Stops reading `parameter_sets` once they are too many for one request."""
    if not isinstance(sql, str):
        raise ProgrammingError(f"a statement must be a str, not {type(sql).__name__}")
    if isinstance(parameter_sets, PackedSets):
        check_size(text_size(sql) + len(parameter_sets.data))
        return parameter_sets.data
    if type(parameter_sets) is tuple and len(parameter_sets) == 1 and (packed := _pack_small(sql, parameter_sets)):
        return packed
    packer, parts = msgpack.Packer(), []
    size = text_size(sql)
    for parameters in parameter_sets:
        try:
            part = packer.pack(plain := plain_set(sql, parameters))
            if _UNSIGNED_64 in part and not isinstance(plain, dict):  # It may be an integer from 2**63.
                part = packer.pack([_plain(value, number) for number, value in enumerate(plain, 1)])
        except OverflowError:
            raise IntegerOverflow("Python int too large to convert to SQLite INTEGER") from None
        except UnicodeEncodeError as error:
            raise DataError(f"text is not valid Unicode: {error.reason}") from None
        parts.append(part)
        if (size := size + len(part)) > MAX_REQUEST_BYTES:
            break
    check_size(size)
    return b"".join([packer.pack_array_header(len(parts)), *parts])


def _pack_small(sql: str, only_set: tuple[Parameters]) -> bytes | None:
    """The usual case: a few values that need no adapter. None leaves the rest, and all errors, to the caller."""
    if type(only_set[0]) not in (tuple, list) or not _PLAIN_TYPES.issuperset(map(type, only_set[0])):
        return None
    try:
        packer = _IDLE_PACKERS.pop()
    except IndexError:
        packer = msgpack.Packer()
    try:
        packed: bytes = packer.pack(only_set)
    except (OverflowError, ValueError):
        return None
    if len(packed) + len(sql) > _SMALL_BYTES:  # The packer would keep its grown buffer.
        return None
    _IDLE_PACKERS.append(packer)
    return None if _UNSIGNED_64 in packed else packed


def text_size(sql: str) -> int:
    return len(sql) if sql.isascii() else len(sql.encode(errors="replace"))


def check_size(size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise DataError(
            f"the statement and its parameters are over the limit of {MAX_FRAME_BYTES >> 20} MiB; send fewer at a time"
        )


def plain_set(sql: str, parameters: Any) -> Sequence[Any] | dict[str, Any]:
    if type(parameters) not in (tuple, list):
        if isinstance(parameters, Mapping):
            return _plain_mapping(sql, parameters)
        if not hasattr(parameters, "__getitem__") or not hasattr(parameters, "__len__"):
            raise ProgrammingError("parameters are of unsupported type")
    if _PLAIN_TYPES.issuperset(map(type, parameters)):  # Most rows, without a Python step for each value.
        return parameters if type(parameters) in (tuple, list) else list(parameters)
    return [
        value if type(value) is str or (type(value) is int and -(2**63) <= value < 2**63) else _plain(value, number)
        for number, value in enumerate(parameters, 1)
    ]


def _plain_mapping(sql: str, parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Only what the statement names: the rest may be of any type. The node reports what is missing."""
    plain = {}
    for number, name in enumerate(parse(sql).parameter_names, 1):
        try:
            value = parameters[name]
        except LookupError:
            continue
        plain[name] = _plain(value, number)
    return plain


def _plain(value: Any, number: int) -> Any:
    if value is not None and type(value) not in (float, int, str, bytes, bool):
        from p2node._client.adapters import adapted  # Importing sqlite3 would slow every command's start.

        value = adapted(value)
    if value is None or isinstance(value, str | bytes):
        return value
    if isinstance(value, float):
        return value if value == value else None  # SQLite has no NaN.
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:
            raise IntegerOverflow("Python int too large to convert to SQLite INTEGER")
        return int(value)
    raise ProgrammingError(f"Error binding parameter {number}: type '{type(value).__name__}' is not supported")
