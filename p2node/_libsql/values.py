"""SQL's values in Hrana's JSON, in both directions."""

import math
import re
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

from msgspec import Raw, Struct
from msgspec.json import Decoder

_INTEGER = re.compile(r"[-+]?[0-9]{1,19}")
_INFINITIES = {math.inf: Raw(b"1e999"), -math.inf: Raw(b"-1e999")}  # JSON has no word for them.
_SCALARS = Decoder(float_hook=float)  # By itself it refuses 1e999.
_NULL = Raw(b"null")


class Value(Struct, gc=False):
    """Once it is made, `value` is what SQLite binds."""

    type: Literal["null", "integer", "float", "text", "blob"]
    value: Raw = _NULL  # Decoding an array, only to refuse it, could take twenty times its size.
    base64: str | None = None

    def __post_init__(self) -> None:
        if memoryview(self.value)[0] in b"[{":
            raise ValueError("a value must be a string, a number or null")
        given = self.base64 if self.type == "blob" else _SCALARS.decode(self.value)
        self.value, self.base64 = _READERS[self.type](given), None


def _integer(value: Any) -> int:
    if (type(value) is int or (type(value) is str and _INTEGER.fullmatch(value))) and -(2**63) <= int(value) < 2**63:
        return int(value)
    raise ValueError("an integer's value must be a string of digits that fits in 64 bits")


def _float(value: Any) -> float:
    if type(value) not in (int, float):
        raise ValueError("a float's value must be a number; write infinity as 1e999")
    return value if type(value) is float else float(str(value))  # An int may be too large for `float`.


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError("a text's value must be a string")
    return value


def _blob(text: str | None) -> bytes:
    if text is None:
        raise ValueError("a blob needs base64")
    return b64decode(text + "=" * (-len(text) % 4), validate=True)


_READERS: dict[str, Callable[[Any], Any]] = {
    **{"null": lambda _: None, "integer": _integer, "float": _float, "text": _text, "blob": _blob}
}
_WRITERS: dict[type, Callable[[Any], dict[str, Any]]] = {
    type(None): lambda _: {"type": "null"},
    int: lambda value: {"type": "integer", "value": str(value)},
    bool: lambda value: {"type": "integer", "value": str(int(value))},
    float: lambda value: {"type": "float", "value": _INFINITIES.get(value, value)},
    str: lambda value: {"type": "text", "value": value},
    bytes: lambda value: {"type": "blob", "base64": b64encode(value).rstrip(b"=").decode()},  # Go refuses padding.
}


def written(row: Iterable[Any]) -> list[dict[str, Any]]:
    return [_WRITERS[type(value)](value) for value in row]


def columns(names: Sequence[Any]) -> list[dict[str, Any]]:
    """Each is a name, or a name and a declared type."""
    pairs = [(each, None) if isinstance(each, str) else each for each in names]
    return [{"name": name, "decltype": declared} for name, declared in pairs]
