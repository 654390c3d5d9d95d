"""Whether a node is worth sending work to, and what is wrong."""

from collections.abc import Collection
from typing import NamedTuple

from dbops.model.catalog import CATALOG, Catalog
from p2node._pages.members import members_of
from p2node._pages.readings import Reading

_GIVE_UP_S = 10.0  # A dead node delays an answer by a few seconds.
_MOST_NAMES = 5


class Health(NamedTuple):
    status: str  # ok, degraded, unavailable or starting
    problems: list[str]

    @property
    def can_serve(self) -> bool:
        return self.status in ("ok", "degraded")


def without_majority(reading: Reading) -> set[int] | None:
    """Those fragments, unless it is not known who is live."""
    if not reading.catalog or reading.rows("p2_nodes") is None:
        return None
    live = {member.id for member in members_of(reading) if member.state == "live"}
    voters = {number: fragment.voters for number, fragment in reading.catalog.fragments.items()}
    return {number for number, ids in voters.items() if ids and 2 * len(live.intersection(ids)) <= len(ids)}


def stranded_tables(catalog: Catalog, fragments: set[int]) -> list[str]:
    return sorted(table.name for table in catalog.schema.published if fragments & set(catalog.fragments_of(table)))


def _listed(names: Collection[str]) -> str:
    rest = len(names) - _MOST_NAMES
    return ", ".join(sorted(names)[:_MOST_NAMES]) + (f" and {rest:,} more" if rest > 0 else "")


def health_of(reading: Reading) -> Health:
    if not reading.node:
        return Health("starting", ["This node is waiting for an answer from a member to join."])
    if not reading.node.ready:
        return Health("starting", ["This node is not ready yet."])
    if not reading.catalog or not (answer := reading.answers.get("p2_nodes")):
        return Health("ok", [])
    problems = [f"The members cannot be counted: {answer.problem}."] if answer.problem else []
    if away := [member.address for member in members_of(reading) if member.state in ("silent", "dead")]:
        problems.append(f"No answer from {_listed(away)}.")
    lost = without_majority(reading) or set()
    if CATALOG in lost:
        problems.append("The catalog has no majority, so the schema and the membership cannot change.")
    if tables := stranded_tables(reading.catalog, lost):
        problems.append(f"Some rows of {_listed(tables)} have no majority, so they cannot be read or written.")
    has_failed = answer.rows is None and not answer.waited_s
    if CATALOG in lost or has_failed or answer.waited_s > _GIVE_UP_S:
        return Health("unavailable", problems)
    return Health("degraded" if problems else "ok", problems)
