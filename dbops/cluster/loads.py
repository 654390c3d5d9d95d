"""What the balancer knows: each fragment's load from its leader, and the order of the fragments from the catalog."""

import math
from collections.abc import Iterator

from dbops.cluster.placer import DEFAULT_FRAGMENTS, families, hosts
from dbops.model.catalog import Catalog, read_catalog
from dbops.model.schema import HASH, REPLICATED, Table
from dbops.storage.usage import WINDOW_S, Usage
from elements.registry import element, function
from elements.runtime.stages import Context
from elements.values import Fact, Row

_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_REPEAT_S = 3 * WINDOW_S  # A load is reported for this long after it changed, in case a round goes astray.


@function
def f_level(rows: int) -> int:
    """How many of the geometric thresholds a load has crossed."""
    return int(math.log(max(rows, 1), _GOLDEN_RATIO))


def _movable(catalog: Catalog) -> dict[int, Table]:
    """An index is filled from one end, so it looks uneven until it is finished."""
    unfinished = {index.entries for table in catalog.schema.tables for index in table.lookups if index.draft}
    return {family: table for family, table in families(catalog).items() if family not in unfinished}


@function
def f_families(data: bytes) -> list[Row]:
    """[Family, Hosts, Least, Most, Spanned, Spare]: how many fragments it keeps when small, wants when large, and has.

    Nodes get equal shares of equal fragments only if they hold equally many, so Most is a multiple of Hosts. A table
    that was given many fragments to start with is even enough as it is.
    """
    catalog, found = read_catalog(data), []
    for family, table in _movable(catalog).items():
        if table.placement != REPLICATED:
            count = max(1, min(len(hosts(catalog)), table.max_nodes or math.inf))
            least = (table.fragments or min(count, DEFAULT_FRAGMENTS)) if table.placement == HASH else 1
            most = least if least >= 4 * count else count * math.ceil(least / count)
            spares = [n for n, each in catalog.fragments.items() if each.family == family and each.start is None]
            found.append((family, count, least, most, len(catalog.fragments_of(table)), min(spares, default=None)))
    return found


@function
def f_spans(data: bytes) -> list[Row]:
    """[G, Family, Index, Below, Above, SpanEpoch, Holders] for each fragment that the balancer may change."""
    catalog, found = read_catalog(data), []
    for family, table in _movable(catalog).items():
        order = [None, *catalog.fragments_of(table), None] if table.placement != REPLICATED else []
        for index, (below, number, above) in enumerate(zip(order, order[1:], order[2:], strict=False)):
            fragment = catalog.fragments[number or 0]
            found.append((number, family, index, below, above, fragment.span_epoch, fragment.wanted))
    return found


@function
def f_hosts(data: bytes) -> list[int]:
    return list(hosts(read_catalog(data)))


@element
class Weigh:
    """weighOwn(@N, Ticket, WantsAll, Led) -> weighedOwn(@N, Ticket, Loads), with Led as [G, SpanEpoch, HasSlices]s.

    A load is [G, SpanEpoch, Leader, Rows, ReadsPerSecond, RowsWrittenPerSecond, MedianRead, HasSlices]. Those that
    have not changed are left out, so that an idle table costs nothing however many fragments it has.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._loads: dict[int, tuple[Row, float]] = {}  # With the time at which each last changed.

    def __call__(self, event: Fact) -> Iterator[Row]:
        node, ticket, wants_all, led = event.fields
        context, now, earlier, self._loads = self._context, self._context.now, self._loads, {}
        usage = context.shared(Usage)
        for group, span_epoch, has_slices in led:
            used, rows = usage[group], usage.rows(group, context.read())
            rates = round(used.reads.at(now)), math.ceil(used.rows_written.at(now))
            median = used.median_read(now) if rates[0] else None
            load = group, span_epoch, context.node_id, rows, *rates, median, has_slices
            self._loads[group] = earlier[group] if group in earlier and earlier[group][0] == load else (load, now)
        yield node, ticket, [load for load, changed in self._loads.values() if wants_all or now < changed + _REPEAT_S]
