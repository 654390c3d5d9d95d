"""Where a row lies in its table's order: bytes that compare as the rows are to be ordered. The encoding is frozen.

In a hash table the position is the eight bytes of the hash. In a range table it is the partition columns in SQLite's
order and collation, each a tag and a body:

    1                              NULL
    2, 8 bytes, 2 bytes            a number: the nearest real, then how far an integer lies from that
    3, UTF-8, 0 0                  text, as its collation sees it, with each zero byte as 0 1
    4, bytes, 0 0                  a blob, likewise
"""

from array import array
from collections.abc import Sequence
from itertools import repeat
from operator import add, itemgetter
from struct import Struct
from typing import Any

from mmh3 import hash64

from dbops.model import keys
from dbops.model.catalog import OWN_ROWS, Catalog, Group
from dbops.model.schema import LOCAL, RANGE, Table

BEYOND = b"\xff"  # After a prefix, it is above every position that starts with that prefix.

_REAL_BITS, _NUMBER = Struct(">d"), Struct(">cQH")
_SIGN = 1 << 63
_EXACT = 2**53  # A real holds any integer up to this.
_MANY = 8
_INVERTED = bytes(range(255, -1, -1))


def ordered_value(value: Any, collation: str) -> bytes:
    if isinstance(value, int | float):
        nearest = float(value) + 0.0  # Minus zero becomes zero.
        bits = int.from_bytes(_REAL_BITS.pack(nearest))
        excess = value - int(nearest) if isinstance(value, int) else 0
        return _NUMBER.pack(b"\2", bits ^ (2 * _SIGN - 1 if bits & _SIGN else _SIGN), excess + 2**15)
    if value is None:
        return b"\1"
    tag, body = (b"\3", keys.collated(value, collation)) if isinstance(value, str) else (b"\4", bytes(value))
    return tag + body.replace(b"\0", b"\0\1") + b"\0\0"


def ordered_values(values: Sequence[Any], collation: str) -> list[bytes]:
    """The same for many, with shortcuts for a column of one type."""
    kinds = set(map(type, values)) if len(values) >= _MANY else set()
    if type(None) in kinds:
        rest, null = iter(ordered_values([each for each in values if each is not None], collation)), b"\1"
        return [null if each is None else next(rest) for each in values]
    if kinds == {float} or (kinds and kinds <= {int, float} and min(values) >= -_EXACT and max(values) <= _EXACT):
        reals = array("d", map(add, values, repeat(0.0)) if float in kinds else values)
        number = _NUMBER.pack
        return [number(b"\2", ~bits if bits < 0 else bits | _SIGN, 2**15) for bits in array("q", reals.tobytes())]
    if kinds == {str} and collation != "RTRIM" and (text := "\0".join(values)).count("\0") < len(values):
        data = text.encode().lower() if collation == "NOCASE" else text.encode()
        return (b"\3" + data.replace(b"\0", b"\0\0\xff\3") + b"\0\0").split(b"\xff")  # UTF-8 has no such byte.
    return list(map(ordered_value, values, repeat(collation)))


def sort_key(value: Any, collation: str, is_descending: bool, has_nulls_first: bool) -> bytes:
    """A value's place under one term of ORDER BY."""
    if value is None:
        return b"\0" if has_nulls_first else b"\xff"
    key = ordered_value(value, collation)
    return key.translate(_INVERTED) if is_descending else key


def position(table: Table, values: Sequence[Any]) -> bytes:
    """`values` are those of `table.partition`, with any affinities. Of a range table, the first few give a prefix."""
    if table.placement != RANGE:
        return keys.partition_hash(table, values).to_bytes(8)
    columns = [table.columns[place] for place in table.partition]
    pairs = zip(values, columns, strict=False)
    return b"".join(
        [ordered_value(keys.with_affinity(value, column.affinity), column.collation) for value, column in pairs]
    )


def positions(table: Table, rows: Sequence[Sequence[Any]], places: Sequence[int] = ()) -> list[bytes]:
    """Of stored rows, or of any that have the partition key at these places."""
    collations = [table.columns[place].collation for place in table.partition]
    if table.placement != RANGE:
        found = (
            keys.encode_columns(rows, places, collations) if places else keys.encode_rows(table, table.partition, rows)
        )
        return [hash64(key, signed=False)[0].to_bytes(8) for key in found]
    pairs = zip(places or table.partition, collations, strict=True)
    columns = [ordered_values(list(map(itemgetter(place), rows)), collation) for place, collation in pairs]
    return list(map(b"".join, zip(*columns, strict=True)))


def group_at(catalog: Catalog, table: Table, place: bytes) -> Group:
    return OWN_ROWS if table.placement == LOCAL else catalog.fragment_at(table, place)


def groups_of(catalog: Catalog, table: Table) -> Sequence[Group]:
    """Every group in which a statement on this node can change the table."""
    return [OWN_ROWS] if table.placement == LOCAL else catalog.fragments_of(table)


def rows_by_group(catalog: Catalog, table: Table, rows: Sequence[Sequence[Any]]) -> dict[Group, list[Sequence[Any]]]:
    """Sort stored rows by where they belong."""
    groups = groups_of(catalog, table)
    if len(groups) == 1:
        return {groups[0]: list(rows)} if rows else {}
    found: dict[Group, list[Sequence[Any]]] = {}
    for row, place in zip(rows, positions(table, rows), strict=True):
        found.setdefault(catalog.fragment_at(table, place), []).append(row)
    return found
