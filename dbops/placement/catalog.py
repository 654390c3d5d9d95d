"""The catalog, as one immutable value that rules hold as bytes. Its encoding is a stored format."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from dbops.sql.schema import Schema, Table
from dbops.storage.packing import pack, unpack
from elements.values import ID

Group: TypeAlias = int | str  # A fragment's number, or OWN_ROWS.

CATALOG = 0  # The group that replicates the catalog.
OWN_ROWS = "local"  # On each node, the group of one that holds its rows of all LOCAL tables.
HASH_SPACE = 2**64


class Member(NamedTuple):
    address: str  # Where it was last seen.
    holds_replicas: bool
    is_durable: bool
    is_dead: bool = False  # Silent for longer than the grace period, so its copies are made again elsewhere.


class Fragment(NamedTuple):
    """A span of one family of tables. It ends where the family's next fragment starts."""

    family: int  # 0 for the catalog itself.
    start: int  # The least hash that it holds.
    wanted: tuple[ID, ...]  # Where its copies should be, the preferred leader first.
    placed: tuple[ID, ...]  # Where they are, as its leader last reported.
    epoch: int = 0  # The index in its log of that membership. 0: those are the members that found it.


@dataclass(frozen=True, eq=False)
class Catalog:
    version: int = 0
    members: dict[ID, Member] = field(default_factory=dict)
    fragments: dict[int, Fragment] = field(default_factory=dict)
    next_fragment: int = 1
    recent_changes: tuple[int, ...] = ()  # Tags of the last schema changes, so that one sent twice applies once.
    packed_schema: bytes = pack(Schema().to_plain())

    @property
    def schema(self) -> Schema:
        return read_schema(self.packed_schema)

    @cached_property
    def _families(self) -> dict[int, tuple[list[int], list[int]]]:
        families: dict[int, tuple[list[int], list[int]]] = {}
        for number, fragment in sorted(self.fragments.items(), key=lambda item: item[1].start):
            starts, numbers = families.setdefault(fragment.family, ([], []))
            starts.append(fragment.start)
            numbers.append(number)
        return families

    def fragments_of(self, table: Table) -> list[int]:
        """In span order. A LOCAL table has none."""
        return self._families.get(table.family, ([], []))[1]

    def fragment_at(self, table: Table, hashed: int) -> int:
        """The fragment that holds this unsigned 64-bit hash of a partition key."""
        starts, numbers = self._families[table.family]
        return numbers[bisect_right(starts, hashed) - 1]

    def to_bytes(self) -> bytes:
        members = [(node_id.to_bytes(20), *member) for node_id, member in self.members.items()]
        fragments = [
            (number, family, start, _joined(wanted), _joined(placed), epoch)
            for number, (family, start, wanted, placed, epoch) in self.fragments.items()
        ]
        return pack((self.version, members, fragments, self.next_fragment, self.recent_changes, self.packed_schema))


def _joined(ids: tuple[ID, ...]) -> bytes:
    return b"".join(node_id.to_bytes(20) for node_id in ids)


def _split(data: bytes) -> tuple[ID, ...]:
    return tuple([ID(int.from_bytes(data[start : start + 20])) for start in range(0, len(data), 20)])


@lru_cache(maxsize=16)
def read_schema(data: bytes) -> Schema:
    """One object for as long as the schema stays the same, so that it can key a cache of plans."""
    return Schema.from_plain(unpack(data))


@lru_cache(maxsize=16)
def read_catalog(data: bytes) -> Catalog:
    version, members, fragments, *rest = unpack(data)
    return Catalog(
        version,
        {ID(int.from_bytes(node_id)): Member(*member) for node_id, *member in members},
        {
            number: Fragment(family, start, _split(wanted), _split(placed), epoch)
            for number, family, start, wanted, placed, epoch in fragments
        },
        *rest,
    )
