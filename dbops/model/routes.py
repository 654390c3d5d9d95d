"""What a node tells a client that has asked it about a key which another node leads, and how the client uses that."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from mmh3 import hash64

from dbops.model.catalog import Catalog
from dbops.model.keys import encode_value, with_affinity
from dbops.model.positions import BEYOND, ordered_value
from dbops.model.schema import RANGE, Table

_LAST = BEYOND * 9  # Above any hash too.

Term: TypeAlias = tuple[
    int, str, str
]  # Of a partition column: which parameter has its value, its affinity and collation.


class Hint(NamedTuple):
    leader: str
    family: int
    start: bytes  # The span of the key's fragment,
    end: bytes  # without this position.
    is_ordered: bool
    terms: tuple[Term, ...]


def hint(catalog: Catalog, table: Table, fragment: int, parameters: Sequence[int], leader: str) -> tuple[Any, ...]:
    """`parameters` has, for each of `table.partition`, which of the client's parameters is its value, from 0."""
    start, end = catalog.span_of(table, fragment)
    columns = [table.columns[place] for place in table.partition]
    terms = tuple([(at, column.affinity, column.collation) for at, column in zip(parameters, columns, strict=True)])
    return leader, table.family, start, end or _LAST, table.placement == RANGE, terms


def position_of(is_ordered: bool, terms: Sequence[Term], parameters: Sequence[Any]) -> bytes:
    """As `positions.position`, for one who has no schema."""
    encode, key = ordered_value if is_ordered else encode_value, b""
    for at, affinity, collation in terms:
        key += encode(with_affinity(parameters[at], affinity), collation)
    return key if is_ordered else hash64(key, signed=False)[0].to_bytes(8)
