"""What rules can ask of a catalog, which they hold as bytes."""

from dataclasses import replace
from functools import lru_cache

from dbops.cluster import changes
from dbops.cluster.placer import place
from dbops.model.catalog import CATALOG, Fragment, Group, Member, SpanChange, read_catalog
from elements.registry import function
from elements.state.sql_functions import plugged_in
from elements.values import ID, Fact, Row

_NEIGHBOURS = 8


def _fragment(data: bytes, group: Group) -> Fragment | None:
    return read_catalog(data).fragments.get(group) if isinstance(group, int) else None


def _member(address: str, holds_replicas: bool, is_durable: bool, functions: Row = ()) -> Member:
    """An entry in an older log has no functions."""
    return Member(address, holds_replicas, is_durable, functions=tuple(functions))


@function
def f_sqlFunctions(_node: str) -> Row:
    return plugged_in()


@function
def f_firstCatalog(entry: Row) -> bytes:
    node_id, *member = entry
    return changes.first_catalog(node_id, _member(*member)).to_bytes()


@function
@lru_cache(maxsize=4)  # In a simulation, the replicas share the work and the result.
def f_amend(data: bytes, change: Fact, absent: tuple[ID, ...]) -> bytes:
    old = new = read_catalog(data)
    match change.name.rpartition("::")[2], change.fields:
        case "enrol", [[node_id, *member]]:
            new = place(changes.enrol(old, node_id, _member(*member)), absent)
        case "dead", [node_id]:
            new = place(changes.bury(old, node_id), absent)
        case "placed", [number, epoch, voters, learners]:
            new = changes.record_placement(old, number, epoch, voters, learners)
        case "schema", [_, base_version, packed_schema, *_]:  # In a log of format 1.
            new = place(changes.define(old, base_version, packed_schema), absent, moves_leaders=False)
        case "define", [base_version, packed_schema, adopted]:
            adopted = [changes.Adoption(*each) for each in adopted]
            new = place(changes.define(old, base_version, packed_schema, adopted), absent, moves_leaders=False)
        case "reserving", [drafter, drafts]:
            new = changes.add_drafts(old, drafter, [changes.Draft(*each) for each in drafts], absent)
        case "deserted", [drafters]:
            new = changes.drop_drafts(old, drafters)
        case "spare", [family, leader]:
            new = place(changes.add_spare(old, family, leader), absent, moves_leaders=False)
        case "spans", [spans]:
            new = changes.record_spans(old, [SpanChange(*span) for span in spans])
            if len(new.fragments) < len(old.fragments):
                new = place(new, absent, moves_leaders=False)
        case "lead", [number, leader]:
            new = changes.prefer(old, number, leader)
        case "forget", [node_id, is_forced]:
            new = place(changes.forget(old, node_id, is_forced, absent), absent)
    is_same = (new.members, new.fragments, new.packed_schema) == (old.members, old.fragments, old.packed_schema)
    return data if is_same else replace(new, version=old.version + 1).to_bytes()


@function
def f_drafters(data: bytes) -> list[Row]:
    return sorted({each.drafter for each in read_catalog(data).fragments.values() if each.drafter})


@function
def f_version(data: bytes) -> int:
    return read_catalog(data).version


@function
def f_schemaVersion(data: bytes) -> int:
    return read_catalog(data).schema.version


@function
def f_revoked(data: bytes) -> Row:
    return read_catalog(data).schema.revoked


@function
def f_installed(data: bytes) -> Row:
    return read_catalog(data).schema.installed


@function
def f_drafts(data: bytes) -> list[str]:
    """The names of those in the schema. Only a store of format 1 can have a table that is one."""
    tables = read_catalog(data).schema.tables
    indexes = [index.draft for table in tables for index in table.lookups if index.draft]
    return indexes + [table.name for table in tables if table.lapses_at]


@function
def f_members(data: bytes) -> list[ID]:
    return list(read_catalog(data).members)


@function
def f_address(data: bytes, node_id: ID) -> str | None:
    member = read_catalog(data).members.get(node_id)
    return member.address if member else None


@function
def f_neighbours(data: bytes, node_id: ID) -> list[str]:
    """The addresses of a few other members, the longest-standing first."""
    members = read_catalog(data).members
    return [member.address for other, member in members.items() if other != node_id and not member.is_dead][
        :_NEIGHBOURS
    ]


@function
def f_isEnrolled(data: bytes, entry: Row) -> bool:
    node_id, *member = entry
    return read_catalog(data).members.get(node_id) == _member(*member)


@function
def f_isDead(data: bytes, node_id: ID) -> bool:
    """Given up, or forgotten."""
    member = read_catalog(data).members.get(node_id)
    return member is None or member.is_dead


@function
def f_wanted(data: bytes, group: Group) -> Row | None:
    fragment = _fragment(data, group)
    return (fragment.wanted, fragment.epoch) if fragment else None


@function
def f_holders(data: bytes, group: Group) -> list[ID]:
    """Every node that may lead the group."""
    fragment = _fragment(data, group)
    return list(dict.fromkeys(fragment.placed + fragment.wanted)) if fragment else []


@function
def f_founded(data: bytes, node_id: ID) -> list[Row]:
    """The groups that still have their first members, this node among them."""
    fragments = read_catalog(data).fragments
    return [
        (n, each.placed, each.heir_of) for n, each in fragments.items() if not each.epoch and node_id in each.placed
    ]


@function
def f_spanEpoch(data: bytes, group: Group) -> int | None:
    catalog = read_catalog(data)
    return catalog.span_epoch(group) if group in catalog.fragments else None


@function
def f_isDrained(data: bytes, node_id: ID) -> bool:
    """Whether it is a member that holds no copy, and is to be given none."""
    catalog = read_catalog(data)
    member = catalog.members.get(node_id)
    is_used = any(node_id in each.placed + each.wanted for each in catalog.fragments.values())
    return bool(member and not member.holds_replicas and not is_used)


@function
def f_isDraft(data: bytes, group: Group) -> bool:
    fragment = _fragment(data, group)
    return bool(fragment and fragment.drafter)


@function
def f_isDropped(data: bytes, group: Group) -> bool:
    catalog = read_catalog(data)
    return isinstance(group, int) and group < catalog.next_fragment and group not in catalog.fragments


@function
def f_isReplaced(data: bytes, group: Group, node_id: ID, epoch: int) -> bool:
    """Whether a replica that knows of this epoch can go: its group has committed a later one without it."""
    fragment = _fragment(data, group)
    return fragment is not None and fragment.epoch > epoch and node_id not in fragment.placed


@function
def f_describe(data: bytes, group: Group) -> str:
    catalog = read_catalog(data)
    fragment = _fragment(data, group)
    if fragment is None:
        return f"fragment {group}"
    tables = catalog.schema.contents([fragment.family]) or "a new table"
    nodes = ", ".join(catalog.members[n].address if n in catalog.members else "a lost node" for n in fragment.placed)
    return f"{'the catalog' if group == CATALOG else f'fragment {group} of {tables}'} (on {nodes})"
