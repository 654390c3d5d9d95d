"""A fragment's span in words. It reads the positions of dbops/model/positions.py backwards."""

import struct
from collections.abc import Iterator

from dbops.model.catalog import Catalog
from dbops.model.schema import HIDDEN_KEY, RANGE, Table

_SIGN = 1 << 63


def describe_span(catalog: Catalog, table: Table, number: int) -> str:
    numbers = catalog.fragments_of(table)
    if len(numbers) == 1:
        return "all rows"
    starts = [catalog.fragments[each].start or b"" for each in numbers] + [b""]
    low, high = starts[numbers.index(number) :][:2]
    key = _listed([table.columns[position].name for position in table.partition] or [HIDDEN_KEY])
    if table.placement == RANGE:
        bounds = [f"{key} {sign} {_listed(list(_values(at)))}" for sign, at in ((">=", low), ("<", high)) if at]
        return f"the rows with {' and '.join(bounds)}"
    first, end = (int.from_bytes(at.ljust(8, b"\0")[:8]) / 2**64 for at in (low, high or b"\xff" * 8))
    hashed = f"the hash of {key}" if table.partition else "a hash"
    return f"about {end - first:.0%} of the rows, with {hashed} from {first:.3f} to {end:.3f} of its range"


def _listed(items: list[str]) -> str:
    return items[0] if len(items) == 1 else f"({', '.join(items)})"


def _values(position: bytes) -> Iterator[str]:
    """A border may end within a value, and then stands for the least value that starts so."""
    while position[:1] in (b"\1", b"\2", b"\3", b"\4"):
        tag, position = position[0], position[1:]
        if tag == 1:
            yield "NULL"
        elif tag == 2:
            (bits, excess), position = struct.unpack(">QH", position[:10].ljust(10, b"\0")), position[10:]
            (real,) = struct.unpack(">d", (bits ^ (_SIGN if bits & _SIGN else 2 * _SIGN - 1)).to_bytes(8))
            if real.is_integer() and abs(real) <= _SIGN:
                yield str(int(real) + (excess and excess - 2**15))
            else:
                yield repr(real) if bits else "-inf"
        else:
            body, _, position = position.partition(b"\0\0")
            body = body.replace(b"\0\1", b"\0")
            yield "'" + body.decode(errors="replace").replace("'", "''") + "'" if tag == 3 else f"x'{body.hex()}'"
