"""The changes that the catalog's log holds. Every replica applies them, so nothing here may differ between nodes."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from dbops.placement.catalog import CATALOG, HASH_SPACE, Catalog, Fragment, Member, read_schema
from dbops.sql.schema import LOCAL, REPLICATED, Table
from elements.values import ID

_CATALOG_REPLICAS = 3
_DEFAULT_FRAGMENTS = 8
_REMEMBERED_CHANGES = 256


def first_catalog(node_id: ID, member: Member) -> Catalog:
    return Catalog(1, {node_id: member}, {CATALOG: Fragment(0, 0, (node_id,), (node_id,))})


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


def record_placement(catalog: Catalog, number: int, epoch: int, placed: tuple[ID, ...]) -> Catalog:
    fragment = catalog.fragments.get(number)
    if fragment is None or fragment.epoch >= epoch:
        return catalog
    return replace(catalog, fragments=catalog.fragments | {number: fragment._replace(placed=placed, epoch=epoch)})


def _families(catalog: Catalog) -> dict[int, Table]:
    """For each family, the table whose options count: the oldest that is left."""
    tables = sorted(catalog.schema.tables, key=lambda table: -table.id)
    return {table.family: table for table in tables if table.placement != LOCAL}


def hosts(catalog: Catalog) -> list[ID]:
    return [node_id for node_id, member in catalog.members.items() if member.holds_replicas and not member.is_dead]


def define(catalog: Catalog, tag: int, base_version: int, packed_schema: bytes) -> Catalog:
    """A new fragment is wanted nowhere until `place` has seen it."""
    if catalog.schema.version != base_version or read_schema(packed_schema).version != base_version + 1:
        return catalog
    recent = (*catalog.recent_changes[-_REMEMBERED_CHANGES:], tag)
    catalog = replace(catalog, packed_schema=packed_schema, recent_changes=recent)
    families = _families(catalog)
    fragments = {n: each for n, each in catalog.fragments.items() if n == CATALOG or each.family in families}
    number = catalog.next_fragment
    for family in sorted(families.keys() - {each.family for each in fragments.values()}):
        table = families[family]
        count = table.fragments or max(
            1, min(len(hosts(catalog)), table.max_nodes or _DEFAULT_FRAGMENTS, _DEFAULT_FRAGMENTS)
        )
        count = 1 if table.placement == REPLICATED else count
        for part in range(count):
            fragments[number] = Fragment(family, part * HASH_SPACE // count, (), ())
            number += 1
    return replace(catalog, fragments=fragments, next_fragment=number)


class _Placer:
    """Puts each missing copy on the node with the fewest, of its own family first and then overall."""

    def __init__(self, catalog: Catalog, absent: Collection[ID]) -> None:
        self._catalog, self._absent, self._hosts = catalog, frozenset(absent), hosts(catalog)
        self._families = _families(catalog)
        self._copies: Counter[ID] = Counter()
        self._leads: Counter[tuple[int, ID]] = Counter()
        self._by_family: dict[int, Counter[ID]] = {}
        for fragment in catalog.fragments.values():
            self._count(fragment.family, fragment.wanted, 1)

    def _count(self, family: int, wanted: Sequence[ID], change: int) -> None:
        for node_id in wanted:
            self._copies[node_id] += change
            self._by_family.setdefault(family, Counter())[node_id] += change
        if wanted:
            self._leads[family, wanted[0]] += change

    def _allowed(self, family: int, max_nodes: int | None) -> list[ID]:
        in_use = self._by_family.get(family, Counter())
        used = sorted((node_id for node_id in self._hosts if in_use[node_id]), key=lambda node_id: -in_use[node_id])
        return used[:max_nodes] if max_nodes and len(used) >= max_nodes else self._hosts

    def place(self, fragment: Fragment) -> Fragment:
        family, table = fragment.family, self._families.get(fragment.family)
        max_nodes = table.max_nodes if table else None
        copies = min(table.replicas, max_nodes or table.replicas) if table else _CATALOG_REPLICAS
        allowed = frozenset(self._allowed(family, max_nodes))
        wanted = [node_id for node_id in fragment.wanted if node_id in allowed][:copies]
        if len(wanted) == len(fragment.wanted) == min(copies, len(self._hosts)):
            return fragment
        self._count(family, fragment.wanted, -1)
        self._count(family, wanted, 1)
        while len(wanted) < copies and (free := [n for n in self._allowed(family, max_nodes) if n not in wanted]):
            in_family = self._by_family.get(family, Counter())
            chosen = min(free, key=lambda n: (n in self._absent, in_family[n], self._copies[n]))
            self._count(family, wanted, -1)
            wanted.append(chosen)
            self._count(family, wanted, 1)
        self._count(family, wanted, -1)
        wanted.sort(key=lambda node_id: (node_id in self._absent, self._leads[family, node_id]))
        # A dead node that cannot be replaced stays, as it may return. Without it, too few copies would look enough.
        stand_ins = [n for n in fragment.wanted if n not in wanted and n in self._catalog.members]
        wanted += [n for n in stand_ins if self._catalog.members[n].is_dead][: copies - len(wanted)]
        wanted = wanted or list(fragment.wanted) or list(self._catalog.members)[:1]
        self._count(family, wanted, 1)
        return fragment._replace(wanted=tuple(wanted), placed=fragment.placed or tuple(wanted))


def place(catalog: Catalog, absent: Collection[ID]) -> Catalog:
    placer = _Placer(catalog, absent)
    return replace(catalog, fragments={number: placer.place(each) for number, each in catalog.fragments.items()})
