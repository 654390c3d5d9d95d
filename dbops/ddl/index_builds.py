"""CREATE INDEX outside a transaction, while the table is being written.

The index is first declared as a draft, and from then on every write keeps it, and notes the entries that it removes.
The rows of one snapshot are then entered a run at a time, each in a transaction of its own, but for those removals.
Only then may queries use it. A draft is named by its build, because the
index's own name may be dropped and taken again meanwhile.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from typing import Any

from dbops.cluster.changes import Adoption
from dbops.cluster.commits import define
from dbops.ddl import changes
from dbops.ddl.index_borders import first_starts, sample_of
from dbops.ddl.index_runs import Run, Runs
from dbops.executor import reads, selects
from dbops.model import keys
from dbops.model.errors import SqlError
from dbops.model.needs import (
    EXCLUSIVE,
    WRITING,
    Attempt,
    Build,
    Commit,
    Fetch,
    Lock,
    Part,
    Progress,
    Read,
    Refresh,
    Steps,
    Together,
    Work,
    diverted,
)
from dbops.model.packing import length, unpack
from dbops.model.schema import LOCAL, Index, Schema, Table, quote
from dbops.planner.accesses import whole_rows
from dbops.planner.preparing import analyse
from dbops.storage.changes import Guess, between, pack_guesses
from dbops.storage.layout import column_name
from dbops.storage.pacing import Traffic
from dbops.storage.scans import Scan
from dbops.syntax.statement import Parsed, parse
from dbops.txn import index_entries as entries
from dbops.txn.requests import RowImages, part_for
from elements.values import Fact

_DROPPED = "the index was dropped before it was complete"
_MAX_PRECHECKED_ROWS = 10_000
_LONG_RUN_ROWS, _SHORT_RUN_ROWS = 8000, 1000  # The second while other statements use the node.
_MOST_RUNS = 8  # Under way at once.


def find_draft(schema: Schema, name: str) -> tuple[Table, Index] | None:
    return next(((table, index) for table in schema.tables for index in table.lookups if index.draft == name), None)


def run(attempt: Attempt, parsed: Parsed) -> Steps[bool]:
    """Returns whether the statement needed a build."""
    yield Refresh()
    name = f"_p2_draft_{attempt.random.getrandbits(60):x}"
    if not (found := find_draft((yield from changes.planned(attempt, parsed, name)), name)):
        return False
    table, index = found
    sample = yield from sample_of(attempt, table)
    # A build that is bound to fail should not get in writers' way. But to find out takes as long as the build.
    if index.is_unique and sum(part.rows for part in sample) <= _MAX_PRECHECKED_ROWS:
        yield from refuse_duplicates(attempt, table, index)
    starts = yield from first_starts(attempt, table, index, sample)
    yield Build(name, Fact("db::newIndex", (parsed.sql, tuple(starts))))
    return True


def declare(attempt: Attempt, name: str, sql: str, starts: Sequence[bytes]) -> Steps[bool]:
    """Returns whether the index still has to be built."""
    yield Refresh()
    new = yield from changes.planned(attempt, parse(sql), name)
    found = find_draft(new, name)
    family = found[1].entries if found else 0
    yield from define(attempt, new, [Adoption(-1, family, start) for start in starts if family])
    return found is not None


def _draft(attempt: Attempt, name: str) -> Steps[tuple[Table, Index]]:
    if not find_draft(attempt.catalog.schema, name):
        yield Refresh()
    if found := find_draft(attempt.catalog.schema, name):
        return found
    raise SqlError(_DROPPED, "Unavailable")


def fill(attempt: Attempt, name: str) -> Steps[None]:
    """The index's fragments take turns to get a run, and each may have its next one waiting.

    None gets further ahead. The gateway's own would, and would leave it no time to supply the others.
    """
    table, index = yield from _draft(attempt, name)
    if not index.entries:
        return

    def is_busy() -> bool:
        return attempt.shared(Traffic).is_busy(attempt.clock())

    runs = Runs()
    yield from runs.fetch(attempt, table, index, is_last=True)
    lanes = runs.lanes(lambda: _SHORT_RUN_ROWS if is_busy() else _LONG_RUN_ROWS)
    rest = filter(None, chain.from_iterable(zip_longest(*lanes)))
    sent, under_way = 0, dict[int, int]()  # By the number of each run, how many entries it has.
    while True:
        window = 1 if is_busy() else min(2 * len(lanes), _MOST_RUNS)
        more = dict(enumerate(islice(rest, max(min(under_way, default=sent) + window - sent, 0)), sent))
        under_way |= {number: length(run.entries) for number, run in more.items()}
        if not under_way:
            return
        sent += len(more)
        ended = yield Together([Fact("db::enter", (name, number, *run)) for number, run in more.items()])
        yield Progress("indexing", under_way.pop(ended))


def enter(attempt: Attempt, name: str, run: Run) -> Steps[None]:
    """It first guesses that there are no removals. The run can then be logged as it is, in one round."""
    _, index = yield from _draft(attempt, name)
    catalog = attempt.catalog
    target, removals = (catalog.schema.by_id[each] for each in index.table_ids)
    groups, lock = run.groups(catalog, target), keys.lock_prefix(target)
    removed = (yield from _removed(removals, groups, lock, run)) if attempt.collisions else set()
    guess = None if attempt.collisions else pack_guesses([Guess(removals.id, [()])])

    def parts() -> list[Part]:
        changes = run.changes(catalog, target, removed)
        return [part_for(group, [Lock(lock, WRITING)], RowImages(own, guess)) for group, own in changes]

    yield Commit((yield Work(parts)) if removed or len(groups) > 1 else parts())


def _removed(removals: Table, groups: Sequence[int], lock: bytes, run: Run) -> Steps[set[Any]]:
    """Those within the run's bounds. Whoever adds to them needs a key under this lock."""
    access, found = whole_rows(removals), set[Any]()
    query = f"{access.unfiltered.sql} WHERE {between(list(map(column_name, removals.key)))}"
    scan = Scan([access.shape], query, [(*run.low, *run.high)])

    def take(batch: bytes) -> None:
        found.update(unpack(batch))

    yield Fetch([Read(group, [Lock(lock, EXCLUSIVE)], scan, take, is_small=True) for group in groups], is_last=False)
    return found


def verify(attempt: Attempt, name: str) -> Steps[None]:
    """Raises SQLite's error if two rows clash."""
    table, index = yield from _draft(attempt, name)
    if not index.is_unique:
        return
    if not index.entries:
        yield from refuse_duplicates(attempt, table, index)
    elif (yield from _has_equal_entries(attempt, index)):
        raise SqlError(table.clash(index), "IntegrityError")


def _has_equal_entries(attempt: Attempt, index: Index) -> Steps[bool]:
    """They are neighbours, within a fragment or at the ends of two, so nothing has to be sorted or sent."""
    table = attempt.catalog.schema.by_id[index.entries]
    access, groups = whole_rows(table), attempt.catalog.fragments_of(table)
    names, rows = [column_name(at) for at in range(len(index.collations))], access.unfiltered.sql
    not_null = " AND ".join(f"{name} != x'{entries.NULL.hex()}'" for name in names)
    equal = f"{rows} WHERE {not_null} GROUP BY {', '.join(names)} HAVING count(*) > 1 LIMIT 1"
    key = [*names, column_name(len(names))]
    first, last = (f"{rows} ORDER BY {', '.join(f'{name} {way}' for name in key)} LIMIT 1" for way in ("ASC", "DESC"))
    clashes: list[Any] = []
    ends: list[Any] = []

    def each_fragment(sql: str, found: list[Any]) -> list[Read]:
        scan = Scan([access.shape], sql, [()])
        return reads.whole_table(table, groups, scan, lambda _, batch: found.extend(unpack(batch)))

    attempt.is_query = True
    wanted = [*each_fragment(equal, clashes), *each_fragment(first, ends), *each_fragment(last, ends)]
    yield Fetch(wanted, is_last=True)
    values = [entry[:-2] for entry in set(ends) if entries.can_clash(entry[:-2])]
    return bool(clashes) or len(set(values)) < len(values)


def refuse_duplicates(attempt: Attempt, table: Table, index: Index) -> Steps[None]:
    """By a query, which does not need the index to be declared. GROUP BY would take a bare number for a position."""
    values = [f"coalesce({term}, NULL)" if index.name else term for term in table.terms(index)]
    terms = [f"{value} COLLATE {each}" for value, each in zip(values, index.collations, strict=True)]
    is_held = f"CASE WHEN {table.condition(index) or 1} THEN {' AND '.join(f'{term} NOT NULL' for term in terms)} END"
    groups = ["_node"] * (table.placement == LOCAL) + terms
    sql = f"SELECT 1 FROM {quote(table.name)} WHERE {is_held} GROUP BY {', '.join(groups)} HAVING count(*) > 1 LIMIT 1"
    clashes: list[Any] = []
    attempt.options = attempt.options.without_misses()
    yield from diverted(selects.run(attempt, analyse(attempt, sql), ()), clashes.extend)
    if clashes:
        raise SqlError(table.clash(index), "IntegrityError")


def publish(attempt: Attempt, name: str) -> Steps[None]:
    yield Refresh()
    if not (found := find_draft(attempt.catalog.schema, name)):
        raise SqlError(_DROPPED, "Unavailable")
    table, draft = found
    lookups = [index._replace(draft="", removals=0) if index is draft else index for index in table.lookups]
    new = attempt.catalog.schema.with_table(table._replace(lookups=tuple(lookups)))
    yield from define(attempt, replace(new, tables=tuple([each for each in new.tables if each.id != draft.removals])))
