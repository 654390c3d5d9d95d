"""RouteKeyed: sorts the statements at hand into a flight of gets and one of puts for each group (keyed.olg)."""

from collections.abc import Iterator
from typing import Any

from dbops.executor.counters import Counters
from dbops.executor.keyed_plans import VERBS, KeyedPlans
from dbops.gateway.admission import Admission
from dbops.gateway.sessions import read_options, read_parameters
from dbops.model import routes
from dbops.model.catalog import CATALOG, Catalog, read_catalog
from dbops.model.clients import name_in
from dbops.model.connection_state import counts
from dbops.model.errors import SqlError
from dbops.model.needs import GLANCE, WRITING
from dbops.model.packing import pack, unpack
from dbops.planner.comparisons import Unserved
from dbops.storage.pacing import Traffic
from dbops.syntax.literals import template_of
from dbops.syntax.statement import parse
from elements.registry import add_function, element, trusted_element
from elements.runtime.stages import Context
from elements.values import Fact, Row

_MOST_CHARACTERS_WITH_LITERALS = 4000  # A longer text mostly has many rows, and would be cut up twice.


@trusted_element
def RouteKeyed(context: Context, event: Fact) -> Iterator[Fact]:
    """route(@N, Catalog, Requests) -> routed(@N, G, IsPut, Statements, Flight) for each, and unrouted(@N, Requests)"""
    node, data, requests = event.fields
    admission, now = context.shared(Admission), context.now
    if data is None or admission.is_behind(now):
        yield Fact("unrouted", (node, requests))
        return
    catalog, others = read_catalog(data), []
    flights: dict[tuple[int, bool], list[tuple[Row, Row, Row]]] = {}
    for asked in requests:
        try:
            found = _route(context, catalog, asked)
        except (SqlError, Unserved, TypeError, ValueError):
            found = None
        if found:
            flights.setdefault(found[0], []).append(found[1])
        else:
            others.append(asked)
    for (group, is_put), items in flights.items():
        statements, locks, runs = zip(*items, strict=True)
        planned_on = catalog.schema.version, catalog.span_epoch(group)
        yield Fact("routed", (node, group, is_put, statements, (planned_on, locks, pack(runs))))
    if others:
        yield Fact("unrouted", (node, tuple(others)))
    admission.note_short(len(requests) - len(others), now)
    context.shared(Traffic).extend(now, len(requests) - len(others))


def _route(context: Context, catalog: Catalog, asked: Row) -> tuple[tuple[int, bool], tuple[Row, Row, Row]] | None:
    """Its flight, and there its keyedStatement, its lock and what the leader runs."""
    client, _, text, packed, _, pairs = asked
    options, schema, shared = read_options(pairs), catalog.schema, context.shared
    if options.strategy != "auto" or options.reads != "current" or options.script or options.download:
        return None
    (given,) = read_parameters(text, packed)
    bindings: Any = given
    if not given:
        if len(text) > _MOST_CHARACTERS_WITH_LITERALS or (parsed := parse(text)).verb not in VERBS:
            return None
        text, bindings = template_of(schema, parsed) or (text, ())
    if not (plan := shared(KeyedPlans).of(shared, schema, text, name_in(client))):
        return None
    values = plan.statement.parameters.values(bindings)
    key = plan.key_for(values)
    for each in key:
        if each is None or each != each:  # SQLite binds NaN as NULL.
            return None
    lock_key, position = plan.place_of(key)
    group, hint = catalog.fragment_at(plan.table, position), None
    if options.hints and values is given and plan.partition_parameters:
        hint = routes.hint(catalog, plan.table, group, plan.partition_parameters, "")[1:]  # Rules add the leader.
    statement = asked, plan.typed_names if options.declared_types else plan.names, hint, plan.counter
    return (group, plan.is_put), (statement, (lock_key, WRITING if plan.is_put else GLANCE), (text, values, position))


@add_function
def f_keyedResults(packed: bytes) -> Row:
    """As a leader has made them, each with the news for its connection. A get has changed -1 rows."""
    results = unpack(packed) if packed else ()
    return tuple([each and (*each, counts(each[2], each[1], each[1]) if each[1] >= 0 else ()) for each in results])


@element
def NoteFallback(context: Context, event: Fact) -> None:
    """fellBack(@N): one that was routed has not ended after all, and must not hide that the general path is behind."""
    context.shared(Admission).note_short(-1, context.now)


@element
def NoteKeys(context: Context, event: Fact) -> Iterator[Row]:
    """keysGiven(@N, Txn, [[Counter, Key or null], ...]) -> keyStored(@N, Txn, G, Counter, Key, Delay)"""
    node, txn, given = event.fields
    counters = context.shared(Counters)
    for counter, key in {counter: key for counter, key in given if key is not None}.items():  # They come sorted.
        for news in counters.stored(counter, CATALOG, key, context.now):
            yield node, txn, *news
