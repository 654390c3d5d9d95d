"""The changes that the catalog's log holds. Every replica applies them, so nothing here may differ between nodes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from dbops.cluster.placer import DEFAULT_FRAGMENTS, families, hosts, place
from dbops.model.catalog import CATALOG, Catalog, Fragment, Member, SpanChange, read_schema
from dbops.model.errors import SqlError
from dbops.model.schema import HASH, Table
from elements.values import ID

MAX_CATALOG_BYTES = 16 * 2**20
_FRAGMENT_BYTES = 150
_VERSION_BYTES = 2


class Draft(NamedTuple):
    """The fragments that a transaction wants for a new family."""

    family: int  # Negative, and its drafter's own.
    fragments: int
    replicas: int
    max_nodes: int | None


class Adoption(NamedTuple):
    """What a draft becomes."""

    fragment: int  # If there is none with this number, a new one is made.
    family: int
    start: bytes | None


def first_catalog(node_id: ID, member: Member) -> Catalog:
    return Catalog(1, {node_id: member}, {CATALOG: Fragment(0, b"", (node_id,), (node_id,))})


def enrol(catalog: Catalog, node_id: ID, member: Member) -> Catalog:
    """Whoever was at this address before is not there now. If it kept nothing, it cannot come back either."""
    members = {}
    for other_id, other in catalog.members.items():
        if other_id == node_id or other.address != member.address:
            members[other_id] = other
        elif other.is_durable:
            members[other_id] = other._replace(is_dead=True)
    return replace(catalog, members=members | {node_id: member})


def bury(catalog: Catalog, node_id: ID) -> Catalog:
    if node_id not in catalog.members:
        return catalog
    return replace(catalog, members=catalog.members | {node_id: catalog.members[node_id]._replace(is_dead=True)})


def record_placement(
    catalog: Catalog, number: int, epoch: int, voters: tuple[ID, ...], learners: tuple[ID, ...]
) -> Catalog:
    fragment = catalog.fragments.get(number)
    if fragment is None or fragment.epoch >= epoch:
        return catalog
    fragment = fragment._replace(placed=voters + learners, epoch=epoch, learners=len(learners))
    return replace(catalog, fragments=catalog.fragments | {number: fragment})


def first_starts(table: Table, host_count: int) -> list[bytes]:
    """Nothing is known of a range table's keys, so it starts as one fragment."""
    count = table.fragments or max(1, min(host_count, table.max_nodes or DEFAULT_FRAGMENTS, DEFAULT_FRAGMENTS))
    return [b"", *((part * 2**64 // count).to_bytes(8) for part in range(1, count if table.placement == HASH else 1))]


def _with_new(catalog: Catalog, new: Sequence[Fragment]) -> Catalog:
    """A new fragment's copies are chosen when the placer next sees it."""
    fragments = catalog.fragments | dict(enumerate(new, catalog.next_fragment))
    return replace(catalog, fragments=fragments, next_fragment=catalog.next_fragment + len(new))


def define(catalog: Catalog, base_version: int, packed_schema: bytes, adopted: Sequence[Adoption] = ()) -> Catalog:
    """A new family gets new fragments, unless it has drafts. One of those that was forgotten by force starts empty."""
    if catalog.schema.version != base_version or read_schema(packed_schema).version != base_version + 1:
        return catalog
    catalog = replace(catalog, packed_schema=packed_schema)
    tables, host_count, fragments, new = families(catalog), len(hosts(catalog)), dict(catalog.fragments), []
    for number, family, start in [each for each in adopted if each.family in tables]:
        if number in fragments:
            fragments[number] = fragments[number]._replace(family=family, start=start, drafter=())
        else:
            new.append(Fragment(family, start, (), ()))
    kept = {n: each for n, each in fragments.items() if each.family <= 0 or each.family in tables}
    added = sorted(tables.keys() - {each.family for each in [*kept.values(), *new]})
    new += [Fragment(family, start, (), ()) for family in added for start in first_starts(tables[family], host_count)]
    return _with_new(replace(catalog, fragments=kept), new)


def add_drafts(catalog: Catalog, drafter: tuple[int, ...], drafts: Sequence[Draft], absent: Collection[ID]) -> Catalog:
    present = {each.family for each in catalog.fragments.values() if each.drafter == drafter}
    drafts = [draft for draft in drafts if draft.family not in present]
    new = [Fragment(draft.family, None, (), (), drafter=drafter) for draft in drafts for _ in range(draft.fragments)]
    tables = {
        each.family: Table(0, "", "", (), (), replicas=each.replicas, max_nodes=each.max_nodes) for each in drafts
    }
    return place(_with_new(catalog, new), absent, moves_leaders=False, drafted=tables)


def drop_drafts(catalog: Catalog, drafters: Collection[tuple[int, ...]]) -> Catalog:
    return replace(
        catalog, fragments={n: each for n, each in catalog.fragments.items() if each.drafter not in drafters}
    )


def check_growth(catalog: Catalog, packed_schema: bytes) -> None:
    """Before a new schema is logged. The catalog travels whole, so it must stay well within a frame."""
    count = sum(not each.drafter for each in define(catalog, catalog.schema.version, packed_schema).fragments.values())
    if _size(packed_schema, count) > _size(catalog.packed_schema, len(catalog.fragments)) + _VERSION_BYTES:
        check_size(packed_schema, count)


def check_size(packed_schema: bytes, fragment_count: int) -> None:
    if _size(packed_schema, fragment_count) > MAX_CATALOG_BYTES:
        limit = f"the limit of {MAX_CATALOG_BYTES >> 20} MiB"
        raise SqlError(
            f"the schema, with {_FRAGMENT_BYTES} bytes for each fragment, would be over {limit}", "DataError"
        )


def _size(packed_schema: bytes, fragment_count: int) -> int:
    return len(packed_schema) + _FRAGMENT_BYTES * fragment_count


def add_spare(catalog: Catalog, family: int, leader: ID | None) -> Catalog:
    has_one = any(each.family == family and each.start is None for each in catalog.fragments.values())
    if has_one or family not in families(catalog):
        return catalog
    return _with_new(catalog, [Fragment(family, None, () if leader is None else (leader,), ())])


def prefer(catalog: Catalog, number: int, leader: ID) -> Catalog:
    fragment = catalog.fragments.get(number)
    if fragment is None or leader not in fragment.wanted:
        return catalog
    wanted = tuple(sorted(fragment.wanted, key=lambda node_id: node_id != leader))
    return replace(catalog, fragments=catalog.fragments | {number: fragment._replace(wanted=wanted)})


def record_spans(catalog: Catalog, changes: Sequence[SpanChange]) -> Catalog:
    """The fragments have committed this already, and each of them reports it."""
    fragments = dict(catalog.fragments)
    changes = [change for change in changes if change.fragment in fragments]
    if any(fragments[change.fragment].span_epoch != change.span_epoch - 1 for change in changes):
        return catalog
    for number, span_epoch, start, is_retired in changes:
        fragments[number] = fragments[number]._replace(start=start, span_epoch=span_epoch)
        if is_retired:
            del fragments[number]
    return replace(catalog, fragments=fragments)


def lost_without(catalog: Catalog, node_id: ID) -> list[int]:
    """The fragments that could never again have a majority."""
    return [
        number
        for number, fragment in catalog.fragments.items()
        if node_id in fragment.voters
        and 2 * sum(other != node_id and other in catalog.members for other in fragment.voters) <= len(fragment.voters)
    ]


def forget(catalog: Catalog, node_id: ID, is_forced: bool, absent: Collection[ID]) -> Catalog:
    """A lost fragment is founded again under a new number, by a survivor if there is one, and otherwise empty."""
    lost = lost_without(catalog, node_id)
    if lost and (not is_forced or CATALOG in lost):
        return catalog
    members = {other: member for other, member in catalog.members.items() if other != node_id}
    heirs = []
    for number in lost:
        if (old := catalog.fragments[number]).drafter:
            continue
        survivors = tuple(sorted(members.keys() & set(old.placed), key=lambda n: (n in absent, old.placed.index(n))))
        heirs.append(Fragment(old.family, old.start, survivors[:1], survivors[:1], heir_of=number))
    kept = {number: fragment for number, fragment in catalog.fragments.items() if number not in lost}
    return _with_new(replace(catalog, members=members, fragments=kept), heirs)
