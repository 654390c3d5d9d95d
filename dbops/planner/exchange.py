"""Moving rows between homes, and the ways to bring two relations together."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from dbops.model.schema import REPLICATED
from dbops.planner.estimates import Estimates
from dbops.planner.expressions import Constant, Link, Piece, Subquery, Variable, ordered
from dbops.planner.relations import (
    COPY,
    FRAGMENTS,
    GATEWAY,
    HASHED,
    HERE,
    MEMBERS,
    ROUTE,
    Block,
    Home,
    Received,
    Relation,
    Result,
    Section,
    Stored,
    as_relation,
    cost_of,
    projection,
)
from dbops.planner.tree import Bound

_Choice = TypeVar("_Choice")

MAX_BORROWED = 64
_SECTION_BYTES = 10_000  # Waiting for one more section takes as long as moving this much.
_TASK_BYTES = 400  # What a section costs at each site, before any row.
_SCAN_BYTES = 0.5  # Reading a row again takes as long as moving this much.
SORT_BYTES = 2  # So does sorting one.
_TREE_FROM_NODES = 8
_FAN_IN = 4  # About how many sites' rows reach the root of a tree.
_MAX_CARRIED_BYTES = 8 * 2**20  # Rows for every member travel inside the request.


class Side(NamedTuple):
    relation: Relation
    columns: Collection[Variable]  # Those that are needed from here on.
    may_move: bool = True
    may_copy: bool = True  # Its rows count only where they match, so they can be copied, or left out if they do not.
    shrink: Callable[[Relation], Block] | None = None  # Fewer rows that will do as well, for when it has to move.
    is_usable_in_place: bool = True


class Meeting(NamedTuple):
    strategy: str
    left: Relation
    right: Relation
    is_left_copied: bool = False
    is_right_copied: bool = False


@dataclass
class Exchange:
    bound: Bound
    estimates: Estimates
    nodes: int
    strategy: str
    leaves: list[Relation] = field(default_factory=list)  # Each use of a table, with its filters.
    originals: dict[Piece, Piece] = field(default_factory=dict)  # What the planner's own pieces stand for.
    joins_to_try: int = 250  # Each takes a millisecond or two. Once they are used up, orders are chosen greedily.

    @property
    def borrowed(self) -> Home:
        return Home(HASHED, min(self.nodes, MAX_BORROWED))

    def preferred(self, choices: Iterable[tuple[str, _Choice]]) -> list[_Choice]:
        """Those of the strategy that is forced, if it has any."""
        named = list(choices)
        return [choice for name, choice in named if name == self.strategy != "auto"] or [choice for _, choice in named]

    def columns(self, relation: Relation, wanted: Collection[Variable]) -> Sequence[Variable]:
        """A row needs at least one."""
        return ordered(relation.variables.intersection(wanted)) or ordered(relation.variables)[:1]

    def send(self, result: Result, to: Home, why: str, keys: Sequence[Variable] = ()) -> Relation:
        """To the sites that these outputs pick, or without any, to all."""
        size = result.rows * self.estimates.width(result.outputs)
        home, copies = result.relations[0].home, 1 if keys else to.size
        if to.is_single:  # One node then takes what many could share.
            copies = self.nodes if home != to else 1
        elif to.kind == MEMBERS and size > _MAX_CARRIED_BYTES:
            copies *= 1000
        elif home.table and home.table.placement == REPLICATED and not keys:
            copies = 1  # The sites keep it.
        cost = cost_of(result) + size * copies + _TASK_BYTES * (home.size + (to.size if to.kind != HERE else 0))
        cost += _SECTION_BYTES
        section = Section(result, result.outputs, to, ROUTE if keys else COPY, why, keys)
        placed = tuple([frozenset([key]) for key in keys])
        return Relation(to, (Received(section),), keys=placed, rows=result.rows, cost=cost)

    def collect(self, result: Result, why: str, merge: Callable[[Relation], Result] | None = None) -> Relation:
        """To the node that was asked. `merge` makes fewer rows of the same kind wherever some of them meet."""
        home = result.relations[0].home
        if home.kind == HERE:
            return as_relation(result)
        is_wide = min(home.size, self.nodes) > _TREE_FROM_NODES or self.strategy == "tree"
        by_tree = merge if self.strategy != "distributed" else None
        is_merged = home.kind == MEMBERS or (is_wide and home.size > _FAN_IN)
        relation = self.send(result, GATEWAY, why)
        if by_tree and is_merged and home.kind != MEMBERS:
            rows = max(result.rows * _FAN_IN / home.size, 1)
            spared = (result.rows - rows) * self.estimates.width(result.outputs) * self.nodes
            relation = replace(relation, rows=rows, cost=relation.cost - spared - _TASK_BYTES * (home.size - _FAN_IN))
        if by_tree and is_merged:
            (received,) = relation.parts
            assert isinstance(received, Received)
            received.section.merge = by_tree(relation)
        return relation

    def meetings(self, left: Side, right: Side, links: Sequence[Link]) -> list[Meeting]:
        """Ways to put any two rows that these links join on one site, exactly once."""
        if _are_together(left.relation, right.relation, links) and right.is_usable_in_place:
            notes = right.relation.notes
            if not left.relation.home.is_single:
                notes += (f"joined in place, as both are placed by {links[0].left.label if links else 'a constant'}",)
            return [Meeting("colocated", left.relation, replace(right.relation, notes=notes))]
        found = list(self._bringing(right, left, links))
        if left.may_move and right.is_usable_in_place:
            for each in self._bringing(left, right, [Link(other, one) for one, other in links]):
                found.append(Meeting(each.strategy, each.right, each.left, is_left_copied=each.is_right_copied))
        if left.may_move:
            found += self._both_moving(left, right, links)
        return self.preferred((meeting.strategy, meeting) for meeting in found)

    def _rows(self, side: Side, relation: Relation | None = None) -> Block:
        relation = relation or side.relation
        if side.shrink:
            return side.shrink(replace(relation, cost=relation.cost + relation.rows * SORT_BYTES))
        return projection(relation, self.columns(relation, side.columns))

    def _bringing(self, guest: Side, host: Side, links: Sequence[Link]) -> Iterator[Meeting]:
        """The host stays. It is on the left of the links, and of each meeting."""
        home = host.relation.home
        keys = [next((link.right for link in links if link.left in key), None) for key in host.relation.keys]
        routed = [key for key in keys if key]
        can_route = home.kind in (FRAGMENTS, HASHED) and keys and len(routed) == len(keys) and not home.is_single
        for reduced in [None, *(self._reduced(guest.relation, host.relation, links) if guest.may_copy else ())]:
            rows = self._rows(guest, reduced)
            if home.is_single or guest.may_copy:
                why = "the smaller side of a join" if not home.is_single else "one side of a join"
                name = "semijoin" if reduced else "broadcast" if home.kind != HERE else "central"
                yield Meeting(name, host.relation, self.send(rows, home, why), is_right_copied=not home.is_single)
            if can_route:
                name = "semijoin" if reduced else "lookup" if home.kind == FRAGMENTS else "rehash"
                yield Meeting(name, host.relation, self.send(rows, home, "each row to those that it joins", routed))

    def _both_moving(self, left: Side, right: Side, links: Sequence[Link]) -> Iterator[Meeting]:
        one, other = self._rows(left), self._rows(right)
        if links:
            why = "neither side of the join is small or placed by its key"
            ours, theirs = zip(*links, strict=True)
            yield Meeting(
                "rehash", self.send(one, self.borrowed, why, ours), self.send(other, self.borrowed, why, theirs)
            )
        if GATEWAY not in (left.relation.home, right.relation.home):
            why = "one side of a join"
            yield Meeting("central", self.send(one, GATEWAY, why), self.send(other, GATEWAY, why))

    def _reduced(self, guest: Relation, host: Relation, links: Sequence[Link]) -> Iterator[Relation]:
        """The guest without rows that cannot match, by the set of keys of the host or of one of its tables."""
        for link in links:
            tables = [leaf for leaf in self.leaves if link.left in leaf.variables and leaf.conditions]
            for donor in dict.fromkeys([host, *tables]):
                count = self.estimates.groups([link.left], donor.rows)
                share = count * self.estimates.share_linked([link])
                if share < 0.5 or self.strategy == "semijoin":
                    # Each site sends its own set, so a key that lies on several is sent by each of them.
                    sent = count if donor.is_whole_for([link.left]) else min(count * donor.home.size, donor.rows)
                    block = replace(projection(donor, [link.left]), is_distinct=True, rows=sent)
                    keys = self.send(block, guest.home, "the keys that can match, for a semijoin")
                    condition = link.right, "IN", Subquery(projection(keys, [link.left]), frozenset())
                    cost = guest.cost + keys.cost - donor.cost + donor.scanned * _SCAN_BYTES
                    reduced = replace(guest.where([condition], min(share, 1)), cost=cost)
                    is_first = share * guest.scanned < guest.rows  # SQLite tests them in order.
                    yield replace(reduced, conditions=(condition, *guest.conditions)) if is_first else reduced


def _are_together(left: Relation, right: Relation, links: Sequence[Link]) -> bool:
    if left.home != right.home or left.home.is_single:
        return left.home == right.home
    return (
        bool(left.keys)
        and len(left.keys) == len(right.keys)
        and all(
            any(link.left in one and link.right in other for link in links)
            or any(isinstance(each, Constant) for each in one & other)
            for one, other in zip(left.keys, right.keys, strict=True)
        )
    )


def can_look_up(relation: Relation, variables: Collection[Variable]) -> bool:
    """Whether rows can be found by these columns without a scan."""
    match relation.all_parts:
        case (Stored(reach=reach),):
            return any(reach.source.variables[at] in variables for at in reach.table.key[:1]) or reach.is_keyed
        case (Received(),):
            return True
    return False
