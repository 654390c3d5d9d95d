"""Where a section can have rows for given parameters, and in which order its fragments give the first of them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from dbops.model.catalog import Catalog, Group
from dbops.model.schema import Table
from dbops.planner.expressions import calls_in
from dbops.planner.reach import Place, Reach
from dbops.planner.relations import MEMBERS, Block, Section, Stored, parts_in
from dbops.planner.tops import Top


@lru_cache(maxsize=256)
def _outline(section: Section) -> tuple[Table, bool, list[Stored], list[Sequence[Reach]]]:
    """Its home's table and whether that is single, its stored parts, and the reaches of each relation."""
    assert section.home.table
    stored = [part for part in parts_in(section.result) if isinstance(part, Stored)]
    return (
        section.home.table,
        section.home.is_single,
        stored,
        [relation.reaches for relation in section.result.relations],
    )


def groups_of(catalog: Catalog, section: Section, values: Sequence[Any]) -> dict[Group, list[tuple[Stored, Place]]]:
    """The fragments in which the section can have rows, in order, with what it needs there of each table."""
    table, is_single, stored, relations = _outline(section)
    places = {part.reach: part.reach.places(catalog, [values]) for part in stored}
    every = catalog.fragments_of(table)
    groups: set[Group] = set(every if is_single else ())
    for reaches in relations:
        reached = [places[reach] for reach in reaches]
        groups.update(set(reached[0]).intersection(*reached[1:]) if reached else every)
    return {
        group: [(part, places[part.reach][group]) for part in stored if group in places[part.reach]]
        for group in (groups if len(groups) < 2 else filter(groups.__contains__, every))
    }


def members_of(section: Section, values: Sequence[Any]) -> set[str] | None:
    """The members on which the section can have rows. None if that is any."""
    members: set[str] = set()
    for relation in section.result.relations:
        named = [each for reach in relation.reaches if (each := reach.members(values)) is not None]
        if not named:
            return None
        members |= set.intersection(*named)
    return members


def order_of_visits(section: Section, values: Sequence[Any]) -> int | None:
    """1 or -1 if the fragments, taken in that order, give the rows within its LIMIT first."""
    top = _top_of(section)
    return top.direction(values) if top else None


@lru_cache(maxsize=256)
def _top_of(section: Section) -> Top | None:
    block = section.result
    if section.home.kind == MEMBERS or not (isinstance(block, Block) and block.limit):
        return None
    part, *others = block.relation.all_parts
    is_grouped = block.is_distinct or block.group or any(call.is_aggregate for call in calls_in(*block.items))
    return (
        Top(part.reach, block.order, block.limit) if isinstance(part, Stored) and not (others or is_grouped) else None
    )
