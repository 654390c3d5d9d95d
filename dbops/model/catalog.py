"""The catalog, as one immutable value that rules hold as bytes. Its encoding is a stored format."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple, TypeAlias

from dbops.model.packing import pack, unpack
from dbops.model.schema import Schema, Table
from elements.values import ID

Group: TypeAlias = int | str  # A fragment's number, or OWN_ROWS.

CATALOG = 0  # The group that replicates the catalog.
OWN_ROWS = "local"  # On each node, the group of one that holds its rows of all LOCAL tables.


def is_imaginary(group: Group) -> bool:
    """Whether it is a fragment of a table so new that it has no Raft groups. Its rows are all at the gateway."""
    return isinstance(group, int) and group < 0


class Member(NamedTuple):
    address: str  # Where it was last seen.
    holds_replicas: bool
    is_durable: bool
    is_dead: bool = False  # Silent for longer than the grace period, so its copies are made again elsewhere.
    functions: tuple[str, ...] = ()  # The SQL functions that it has from plugins.


class Fragment(NamedTuple):
    """A span of one family of tables. It ends where the family's next fragment starts."""

    family: int  # 0 for the catalog itself, and negative for a draft.
    start: bytes | None  # The least position that it holds. None for a spare, which holds nothing.
    wanted: tuple[ID, ...]  # Where its copies should be, the preferred leader first.
    placed: tuple[ID, ...]  # Where they are, as its leader last reported.
    epoch: int = 0  # The index in its log of that membership. 0: those are the members that found it.
    learners: int = 0  # How many of `placed`, at its end, do not vote yet.
    span_epoch: int = 0  # How often its span has changed. Its own log has the last word on that.
    heir_of: int = 0  # A fragment that lost its majority for good, whose rows its founder brings along.
    drafter: tuple[int, ...] = ()  # Of a draft: names the attempt that is filling it for a new table.

    @property
    def voters(self) -> tuple[ID, ...]:
        return self.placed[: len(self.placed) - self.learners]


class SpanChange(NamedTuple):
    fragment: int
    span_epoch: int
    start: bytes | None
    is_retired: bool = False


@dataclass(frozen=True, eq=False)
class Catalog:
    version: int = 0
    members: dict[ID, Member] = field(default_factory=dict)
    fragments: dict[int, Fragment] = field(default_factory=dict)
    next_fragment: int = 1
    packed_schema: bytes = pack(Schema().to_plain())

    @property
    def schema(self) -> Schema:
        return read_schema(self.packed_schema)

    @cached_property
    def _families(self) -> dict[int, tuple[list[bytes], list[int]]]:
        families: dict[int, tuple[list[bytes], list[int]]] = {}
        spans = [(each.start, number, each.family) for number, each in self.fragments.items() if each.start is not None]
        for start, number, family in sorted(spans):
            starts, numbers = families.setdefault(family, ([], []))
            starts.append(start)
            numbers.append(number)
        return families

    def fragments_of(self, table: Table) -> list[int]:
        """In span order. A LOCAL table has none."""
        return self._families.get(table.family, ([], []))[1]

    def fragment_at(self, table: Table, position: bytes) -> int:
        starts, numbers = self._families[table.family]
        return numbers[bisect_right(starts, position) - 1]

    def span_of(self, table: Table, fragment: int) -> tuple[bytes, bytes | None]:
        """Its start, and that of the next, if there is one."""
        starts, start = self._families[table.family][0], self.fragments[fragment].start or b""
        after = bisect_right(starts, start)
        return start, starts[after] if after < len(starts) else None

    def fragments_between(self, table: Table, low: bytes, high: bytes) -> list[int]:
        """Those that overlap the positions from `low` up to, but without, `high`."""
        starts, numbers = self._families[table.family]
        return numbers[bisect_right(starts, low) - 1 : bisect_left(starts, high)] if low < high else []

    def is_imaginary(self, table: Table) -> bool:
        return False

    def span_epoch(self, group: Group) -> int:
        return self.fragments[group].span_epoch if isinstance(group, int) else 0

    def to_bytes(self) -> bytes:
        members = [(node_id.to_bytes(20), *member) for node_id, member in self.members.items()]
        fragments = [
            (number, family, start, _joined(wanted), _joined(placed), *rest)
            for number, (family, start, wanted, placed, *rest) in self.fragments.items()
        ]
        return pack((self.version, members, fragments, self.next_fragment, self.packed_schema))


@dataclass(frozen=True, eq=False)
class PrivateCatalog(Catalog):
    """As a transaction that has changed the schema sees it. Its schema keeps the version of the shared one."""

    own_schema: Schema = field(default_factory=Schema)

    @property
    def schema(self) -> Schema:
        return self.own_schema

    def is_imaginary(self, table: Table) -> bool:
        return any(map(is_imaginary, self.fragments_of(table)))

    def span_epoch(self, group: Group) -> int:
        """The drafts of a table that is gone again are not listed, but still have changes to undo. No draft moves."""
        return super().span_epoch(group) if group in self.fragments else 0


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
    version, members, fragments, next_fragment, *_, packed_schema = unpack(data)  # Format 1 has one more.
    return Catalog(
        version,
        {ID(int.from_bytes(node_id)): Member(*member) for node_id, *member in members},
        {
            number: Fragment(family, start, _split(wanted), _split(placed), *epochs)
            for number, family, start, wanted, placed, *epochs in fragments
        },
        next_fragment,
        packed_schema,
    )
