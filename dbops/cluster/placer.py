"""Chooses the nodes for each fragment's copies. Every replica of the catalog runs this, and must choose alike."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace

from dbops.model.catalog import Catalog, Fragment
from dbops.model.schema import LOCAL, Table
from elements.values import ID

DEFAULT_FRAGMENTS = 8
_CATALOG_REPLICAS = 3
_FEWEST_VOTERS = 3  # With which a group outlives a node.


def families(catalog: Catalog) -> dict[int, Table]:
    """For each family, the table whose options count: the oldest that is left."""
    tables = sorted(catalog.schema.tables, key=lambda table: -table.id)
    return {table.family: table for table in tables if table.placement != LOCAL}


def hosts(catalog: Catalog) -> list[ID]:
    return [node_id for node_id, member in catalog.members.items() if member.holds_replicas and not member.is_dead]


class _Family:
    """Gives each node equally many of a family's copies, and as far as that goes, equally many to lead."""

    def __init__(
        self,
        table: Table | None,
        wanted: dict[int, list[ID]],
        candidates: list[ID],
        absent: Collection[ID],
        overall: Counter[ID],
    ) -> None:
        self.wanted, self._absent, self._overall = wanted, absent, overall
        self._held = Counter(node_id for ids in wanted.values() for node_id in ids)
        if table and table.max_nodes:
            candidates = sorted(candidates, key=lambda n: (-self._held[n], n in absent, overall[n]))[: table.max_nodes]
        self._allowed = dict.fromkeys(candidates)
        self.copies = table.replicas if table else _CATALOG_REPLICAS

    def _count(self, node_id: ID, change: int) -> None:
        self._held[node_id] += change
        self._overall[node_id] += change

    def _emptiest(self, unless: Collection[ID]) -> ID | None:
        free = (node_id for node_id in self._allowed if node_id not in unless)
        return min(free, key=lambda n: (n in self._absent, self._held[n], self._overall[n]), default=None)

    def fill(self) -> None:
        for ids in self.wanted.values():
            kept = [node_id for node_id in ids if node_id in self._allowed][: self.copies]
            for node_id in ids:
                self._count(node_id, -(node_id not in kept))
            ids[:] = kept
        for ids in self.wanted.values():
            while len(ids) < min(self.copies, len(self._allowed)) and (chosen := self._emptiest(ids)) is not None:
                ids.append(chosen)
                self._count(chosen, 1)

    def even_out_copies(self) -> None:
        while len(self.wanted) > 1 and (poorest := self._emptiest(self._absent)) is not None:
            richest = max(self._allowed, key=self._held.__getitem__)
            if self._held[richest] - self._held[poorest] < 2:
                return
            choices = [ids for ids in self.wanted.values() if richest in ids and poorest not in ids]
            ids = min(choices, key=lambda ids: ids[0] == richest)  # A leader stays where it is, if it can.
            ids[ids.index(richest)] = poorest
            self._count(richest, -1)
            self._count(poorest, 1)

    def even_out_leaders(self, movable: Collection[int]) -> None:
        leads = Counter(ids[0] for ids in self.wanted.values() if ids)
        is_improving = True
        while is_improving:
            is_improving = False
            for ids in (self.wanted[number] for number in movable if self.wanted[number]):
                best = min(ids, key=lambda node_id: (node_id in self._absent, leads[node_id]))
                if leads[ids[0]] - leads[best] >= 2 and best not in self._absent:
                    leads.update({ids[0]: -1, best: 1})
                    ids.insert(0, ids.pop(ids.index(best)))
                    is_improving = True


def _seats_for_dead(fragment: Fragment, live: int, copies: int) -> int:
    """A dead node that cannot be replaced stays, as it may return. Without it, too few copies would look enough.

    But the dead must not come to outvote the rest. So a newcomer takes a dead node's seat before it gets a new one, and
    a fragment that never had all its copies keeps no more dead nodes than it takes to have three voters.
    """
    seats = len(fragment.wanted)
    return max((copies if seats >= copies else min(seats, _FEWEST_VOTERS)) - live, 0)


def _with_wanted(catalog: Catalog, fragment: Fragment, wanted: list[ID], copies: int) -> Fragment:
    members = catalog.members
    dead = [n for n in fragment.wanted if n in members and members[n].is_dead]
    # One whose address another has taken is the least likely to return.
    dead.sort(key=lambda n: any(members[other].address == members[n].address for other in wanted))
    kept = dead[: _seats_for_dead(fragment, len(wanted), copies)]
    ids = (*wanted, *kept) or fragment.wanted or tuple(catalog.members)[:1]
    return fragment._replace(wanted=ids, placed=fragment.placed or ids)


def place(
    catalog: Catalog, absent: Collection[ID], *, moves_leaders: bool = True, drafted: dict[int, Table] | None = None
) -> Catalog:
    """Without `moves_leaders`, only new fragments get theirs chosen: the balancer may have placed the others.

    Drafts are placed only once, by the options in `drafted`.
    """
    tables, candidates, fragments = families(catalog) | (drafted or {}), hosts(catalog), dict(catalog.fragments)
    overall = Counter(node_id for fragment in fragments.values() for node_id in fragment.wanted)
    by_family: dict[int, dict[int, list[ID]]] = {}
    for number, fragment in fragments.items():
        if not (fragment.drafter and fragment.wanted):
            by_family.setdefault(fragment.family, {})[number] = list(fragment.wanted)
    for family_id, wanted in by_family.items():
        movable = [number for number, ids in wanted.items() if moves_leaders or not ids]
        family = _Family(tables.get(family_id), wanted, candidates, frozenset(absent), overall)
        family.fill()
        family.even_out_copies()
        family.even_out_leaders(movable)
        fragments |= {n: _with_wanted(catalog, fragments[n], ids, family.copies) for n, ids in wanted.items()}
    return replace(catalog, fragments=fragments)
