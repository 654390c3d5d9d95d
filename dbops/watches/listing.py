"""The rows of p2_streams."""

from collections.abc import Iterator, Sequence

from dbops.watches.journals import AllJournals
from dbops.watches.standing import Running
from elements.runtime.stages import Context
from elements.values import Row


def report(context: Context, table: str) -> Iterator[Row]:
    """Each standing query that runs here, and how many subscribe here to any. Or those that could feed another."""
    running = context.shared(Running)
    if table == "_p2_parents":
        ready = [each for each in running.values() if each.is_incremental and not (each.parent or each.is_new)]
        yield from [(each.spec, each.tables) for each in ready]
        return
    for key, each in running.items():
        way = "incrementally" if each.is_incremental else "again"
        yield key, context.address, (each.spec[0], way, each.parent and each.parent[0])
    for name, journal in context.shared(AllJournals).items():
        if name.name == "db::copy":
            yield name.fields[0], context.address, len(journal.readers)


def rows(details: Sequence[Row]) -> list[Row]:
    """Subscribers count for the standing query on their own node, or else for the first one with their key."""
    rows = {(key, node): [node, *about, 0] for key, node, about in details if not isinstance(about, int)}
    first = {key: row for (key, _), row in reversed(rows.items())}
    for key, node, count in details:
        if isinstance(count, int) and key in first:
            rows.get((key, node), first[key])[-1] += count
    return list(map(tuple, rows.values()))
