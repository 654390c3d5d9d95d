"""Where a row lies in its table's order: bytes that compare as the rows are to be ordered. The encoding is frozen.

In a hash table the position is the eight bytes of the hash. In a range table it is the partition columns in SQLite's
order and collation, each a tag and a body:

    1                              NULL
    2, 8 bytes, 2 bytes            a number: the nearest real, then how far an integer lies from that
    3, UTF-8, 0 0                  text, as its collation sees it, with each zero byte as 0 1
    4, bytes, 0 0                  a blob, likewise
"""

from collections.abc import Sequence
from itertools import repeat
from operator import itemgetter
from struct import Struct
from struct import error as StructError
from typing import Any

from mmh3 import hash64, hash_bytes

from dbops.model import keys
from dbops.model.catalog import OWN_ROWS, Catalog, Group
from dbops.model.records import MANY, planes_of, records_of
from dbops.model.schema import LOCAL, RANGE, Table

BEYOND = b"\xff"  # After a prefix, it is above every position that starts with that prefix.

_REAL_BITS, _NUMBER = Struct(">d"), Struct(">cQH")
_SIGN = 1 << 63
# By the first byte of a real. An ordinary one is not minus zero, and is small enough to hold any integer exactly.
_ORDINARY = bytes([*range(0x43), *range(0x81, 0xC3)])
_SIGNS = bytes([*range(128, 256), *range(127, -1, -1)])
_INVERTING = bytes(128) + b"\xff" * 128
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


def value_of(encoded: bytes) -> Any:
    """The inverse of `ordered_value`. A whole number comes as an integer, and text as its collation has seen it."""
    if encoded[0] == 1:
        return None
    if encoded[0] == 2:
        _, bits, excess = _NUMBER.unpack(encoded)
        (nearest,) = _REAL_BITS.unpack((bits ^ (_SIGN if bits & _SIGN else 2 * _SIGN - 1)).to_bytes(8))
        return int(nearest) + excess - 2**15 if nearest.is_integer() else nearest
    body = encoded[1:-2].replace(b"\0\1", b"\0")
    return body if encoded[0] == 4 else body.decode(errors="surrogateescape")


def ordered_values(values: Sequence[Any], collation: str) -> list[bytes]:
    """The same for many, with shortcuts for a column of numbers or of text."""
    if len(values) >= MANY:
        if found := _ordered_numbers(values) or _ordered_texts(values, collation):
            return found
        if None in values:
            rest = iter(ordered_values([each for each in values if each is not None], collation))
            return [b"\1" if each is None else next(rest) for each in values]
    return list(map(ordered_value, values, repeat(collation)))


def _ordered_numbers(values: Sequence[Any]) -> list[bytes] | None:
    try:
        first, *rest = planes_of(Struct(f">{len(values)}d").pack(*values), 8)
    except StructError:
        return None
    if first.translate(None, _ORDINARY):
        return None
    if not first.isascii():  # The bits of a negative one are all inverted.
        mask = int.from_bytes(first.translate(_INVERTING))
        rest = [(int.from_bytes(plane) ^ mask).to_bytes(len(plane)) for plane in rest]
    return records_of([first.translate(_SIGNS), *rest], b"\2", (2**15).to_bytes(2))


def _ordered_texts(values: Sequence[Any], collation: str) -> list[bytes] | None:
    try:
        data = "\0".join(values).encode()
    except (TypeError, UnicodeEncodeError):
        return None
    if collation == "RTRIM" or data.count(0) >= len(values):
        return None
    data = data.lower() if collation == "NOCASE" else data
    return (b"\3" + data.replace(b"\0", b"\0\0\xff\3") + b"\0\0").split(b"\xff")  # UTF-8 has no such byte.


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
        return hashes(found)
    pairs = zip(places or table.partition, collations, strict=True)
    columns = [ordered_values(list(map(itemgetter(place), rows)), collation) for place, collation in pairs]
    return list(map(b"".join, zip(*columns, strict=True)))


def hashes(partition_keys: Sequence[bytes]) -> list[bytes]:
    if len(partition_keys) < MANY:
        return [hash64(key, signed=False)[0].to_bytes(8) for key in partition_keys]
    return records_of(planes_of(b"".join(map(hash_bytes, partition_keys)), 16)[7::-1])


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
