"""The values of the rule language, their total order and their written form."""

from collections.abc import Iterable
from functools import total_ordering
from typing import Any, TypeAlias

Value: TypeAlias = Any
Row: TypeAlias = tuple[Value, ...]

ID_BITS = 160
ID_MASK = (1 << ID_BITS) - 1


class ID(int):
    """A position on the ring: an integer modulo 2^160. Rules wrap its arithmetic; Python does not."""

    __slots__ = ()

    def __new__(cls, value: int = 0) -> "ID":
        return int.__new__(cls, value & ID_MASK)

    def __repr__(self) -> str:
        return f"ID({self:#x})"

    __str__ = int.__repr__


@total_ordering
class Fact:
    """A named tuple of the rule language, such as `ping(@"a", 7)`."""

    __slots__ = ("fields", "name")

    def __init__(self, name: str, fields: Iterable[Value] = ()) -> None:
        self.name = name
        self.fields: Row = tuple(fields)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fact) and self.name == other.name and self.fields == other.fields

    def __lt__(self, other: "Fact") -> bool:
        if not isinstance(other, Fact):
            return NotImplemented
        return (self.name, self.fields) < (other.name, other.fields)

    def __hash__(self) -> int:
        return hash((self.name, self.fields))

    def __repr__(self) -> str:
        return f"Fact({self.name!r}, {self.fields!r})"

    def __str__(self) -> str:
        return show(self)


class Record(tuple[Value, ...]):
    """A list whose items an element can read by name."""

    __slots__ = ()


_SCALARS = frozenset({type(None), bool, int, float, str, bytes, ID})


def to_value(thing: object) -> Value:
    """Turn a Python object into a value: lists become tuples. Raises TypeError for anything else."""
    if isinstance(thing, (tuple, list)):
        if _SCALARS.issuperset(map(type, thing)):
            return tuple(thing)
        return tuple([item if type(item) in _SCALARS else to_value(item) for item in thing])
    if type(thing) in _SCALARS:
        return thing
    if isinstance(thing, Fact) and isinstance(thing.name, str):
        return Fact(thing.name, to_value(thing.fields))
    if isinstance(thing, bytes | bytearray | memoryview):
        return bytes(thing)
    for kind in (int, float, str):
        if isinstance(thing, kind):
            return kind(thing)
    raise TypeError(f"a {type(thing).__name__} is not a value of the rule language")


def order_key(value: Value) -> tuple[Any, ...]:
    """A sort key for the one total order: null, numbers, strings, bytes, lists, tuples."""
    if isinstance(value, int | float):
        return (1, value) if value == value else (0, 1)  # NaN would break every sort.
    if isinstance(value, str):
        return (2, value)
    if isinstance(value, bytes):
        return (3, value)
    if isinstance(value, tuple):
        return (4, tuple(map(order_key, value)))
    if isinstance(value, Fact):
        return (5, value.name, order_key(value.fields))
    return (0, 0)


_ESCAPES = {'"': '\\"', "\\": "\\\\", "\n": "\\n", "\t": "\\t", "\r": "\\r"}


def _show_character(character: str) -> str:
    if character in _ESCAPES:
        return _ESCAPES[character]
    if character.isprintable():
        return character
    code = ord(character)
    return f"\\x{code:02x}" if code < 0x80 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"


def show(value: Value) -> str:
    """Write a value as a rule file would. Control characters are escaped, so it is safe on a terminal."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, ID):
        return f"{value:#x}I"
    if isinstance(value, str):
        if value.isprintable():
            return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
        return '"' + "".join(map(_show_character, value)) + '"'
    if isinstance(value, bytes):
        return 'b"' + "".join(_show_character(chr(b)) if b < 0x80 else f"\\x{b:02x}" for b in value) + '"'
    if isinstance(value, tuple):
        return "[" + ", ".join(map(show, value)) + "]"
    if isinstance(value, Fact):
        return "".join(map(_show_character, value.name)) + "(" + ", ".join(map(show, value.fields)) + ")"
    return repr(value)


def brief(value: Value, width: int = 80) -> str:
    """`show`, cut short for a message."""
    text = show(value[: width + 1] if isinstance(value, str | bytes | tuple) else value)
    return text if len(text) <= width else text[: width - 3] + "..."
