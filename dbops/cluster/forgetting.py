"""`p2node forget`: what giving up on a member would lose, and the request to do so."""

from dbops.cluster.changes import lost_without
from dbops.model.catalog import Catalog
from dbops.model.errors import SqlError
from dbops.model.needs import Amend, Attempt, Done, Inspect, Refresh, Steps
from dbops.model.requests import Asker, request
from dbops.model.schema import LOCAL
from elements.values import ID, Fact, Value

_LEAST_ID_DIGITS = 6


def _losses(catalog: Catalog, node_id: ID) -> list[str]:
    families = {catalog.fragments[number].family for number in lost_without(catalog, node_id)}
    shared = catalog.schema.contents(families)
    local = [table.name for table in catalog.schema.tables if table.placement == LOCAL]
    losses = [f"some or all rows of {shared}, of which too few copies would be left"] if shared else []
    return losses + ([f"any rows that it has of {', '.join(local)}"] if local else [])


@request("db::forget", "forget {0}", Asker.RULES)
def run(attempt: Attempt, name: Value, is_forced: Value) -> Steps[Done]:
    if not (yield Refresh()):
        raise SqlError("the catalog has no leader within reach", "Unavailable")
    is_id = isinstance(name, str) and len(name) >= _LEAST_ID_DIGITS
    members = [row for row in (yield Inspect("p2_nodes")) if row[0] == name or (is_id and row[1].startswith(name))]
    away = [row for row in members if row[2] != "live"]
    if not members:
        raise SqlError(f"there is no member {name}; p2node status lists them")
    if not away:
        raise SqlError(f"{name} is live; run p2node leave on it instead")
    if len(away) > 1:
        raise SqlError(f"several members were at {name}; name one by its ID: {', '.join(row[1][:8] for row in away)}")
    node_id = ID(int(away[0][1], 16))
    if (losses := _losses(attempt.catalog, node_id)) and not is_forced:
        raise SqlError(f"forgetting {name} loses {', and '.join(losses)}; bring it back, or say --force")
    yield Amend(Fact("db::forget", (node_id, bool(is_forced))))
    if node_id in attempt.catalog.members:
        raise SqlError(f"{name} has meanwhile become needed; try again", "Unavailable")
    return Done(0)
