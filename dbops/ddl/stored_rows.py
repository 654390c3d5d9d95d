"""What a change of the schema does with the rows that a table has, within its transaction.

It reads them under locks, so what it has checked still holds at the commit. What it makes of them joins the write set.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

from dbops.ddl import index_builds
from dbops.ddl.columns import addition
from dbops.ddl.index_borders import even_starts, most_fragments
from dbops.ddl.index_runs import Runs
from dbops.executor import dml, reads
from dbops.executor.row_images import Target, Workbench
from dbops.executor.scope import Scope
from dbops.executor.scratch import Blueprint, Scratch
from dbops.model import positions
from dbops.model.errors import SqlError, as_sql_errors
from dbops.model.needs import Attempt, Fetch, Steps, Work, diverted
from dbops.model.packing import pack, unpack
from dbops.model.schema import LOCAL, Index, Schema, Table, quote
from dbops.planner.accesses import whole_rows
from dbops.storage.changes import Row
from dbops.storage.spool import Spool
from dbops.syntax.statement import Parsed
from dbops.txn import index_entries as entries
from dbops.txn import slices
from dbops.txn.edits import Edit
from dbops.txn.write_set import Patches


def follow(attempt: Attempt, scope: Scope, parsed: Parsed, old: Schema) -> Steps[None]:
    """Once the statement's schema is the attempt's."""
    for table in attempt.catalog.schema.declared:
        if (before := old.by_id.get(table.id, table)) is table:
            continue
        if table.next_column_id > before.next_column_id:
            yield from _add_column(attempt, scope, parsed, before, table)
        known = {index.meaning for index in before.lookups}
        for index in table.lookups:
            if index.meaning not in known and parsed.creates and (index.is_unique or index.entries):
                yield from _add_index(attempt, scope, table, index)


def _require_locks(attempt: Attempt, scope: Scope, table: Table, what: str, advice: str) -> None:
    if table.placement == LOCAL and len(attempt.catalog.members) > 1 and not scope.is_new(table):
        cause = f"other nodes' rows of the LOCAL table {table.name} cannot be locked"
        raise SqlError(f"{what} is not supported, since {cause}; {advice}", "NotSupportedError")


def _batches(attempt: Attempt, table: Table) -> Steps[Iterator[bytes]]:
    spool = Spool()
    yield Fetch(reads.scans(attempt, whole_rows(table), (), spool.add), is_last=False)
    return spool.batches()


def _add_index(attempt: Attempt, scope: Scope, table: Table, index: Index) -> Steps[None]:
    _require_locks(attempt, scope, table, "this index in a transaction", "create it outside one")
    if index.entries:
        yield from _enter(attempt, scope, table, index)
    if index.is_unique:
        yield from index_builds.refuse_duplicates(attempt, table, index)


def _enter(attempt: Attempt, scope: Scope, table: Table, index: Index) -> Steps[None]:
    """A few entries can stay at the gateway, and need no fragment before the commit."""
    target = attempt.catalog.schema.by_id[index.entries]
    made: Iterator[Sequence[Row]]
    if attempt.catalog.is_imaginary(table):
        batches = map(unpack, (yield from _batches(attempt, table)))
        made = map(as_sql_errors()(partial(entries.entries_of, table, index)), batches)
    else:
        runs = Runs()
        yield from runs.fetch(attempt, table, index, is_last=False)
        lane = chain.from_iterable(runs.lanes(lambda: slices.SLICE_ROWS))
        first = list(islice(lane, 2))
        if len(first) > 1:
            starts = yield Work(partial(even_starts, target, runs.weights(), most_fragments(attempt, table)))
            yield from scope.place(target, starts)
            catalog = attempt.catalog
            sliced = ((*each, None) for run in chain(first, lane) for each in run.changes(catalog, target))
            return (yield from scope.written.add([], [Patches(target, catalog.fragments_of(target), sliced)]))
        made = (unpack(run.entries) for run in first)
    while (some := (yield Work(partial(next, made, None)))) is not None:
        (group,) = attempt.catalog.fragments_of(target)
        yield from scope.written.add([Edit(target, group, (), some)] if some else [])
        yield from scope.make_room()


def _add_column(attempt: Attempt, scope: Scope, parsed: Parsed, before: Table, table: Table) -> Steps[None]:
    _, objection, has_expression = addition(before, parsed, attempt.options.foreign_keys)
    if objection or has_expression:
        advice = "add a column with a constant default, and without an expression"
        _require_locks(attempt, scope, table, "a new column that depends on the rows", advice)
    if objection:
        found: list[Row] = []
        yield from diverted(dml.run(attempt, f"SELECT 1 FROM {quote(table.name)} LIMIT 1", [()]), found.extend)
        if found:
            raise SqlError(objection, "OperationalError")
    elif has_expression:
        bare = before._replace(indexes=(), lookups=(), triggers=())
        blueprint, target = (
            Blueprint(Schema(tables=(bare,)), exact=frozenset([bare.id]), reads_clock=True),
            Target(bare),
        )
        at = len(before.columns)
        for batch in (yield from _batches(attempt, table)):
            rows = unpack(batch) if table.key else sorted(unpack(batch), key=lambda row: row[-1])
            with Scratch.borrow(attempt, blueprint) as scratch:
                Workbench(target, scratch).load(pack([(*row[:at], *row[at + 1 :]) for row in rows]))
                new_rows = yield from scratch.evaluate(partial(_altered, scratch, parsed, table, rows), is_small=False)
            if table.columns[-1].generated:  # It is stored, even if SQLite would not store it.
                old, new = (positions.rows_by_group(attempt.catalog, table, each) for each in (rows, new_rows))
                yield from scope.written.add([Edit(table, group, old[group], new[group]) for group in old])
                yield from scope.make_room()


def _altered(scratch: Scratch, parsed: Parsed, table: Table, rows: Sequence[Row]) -> list[Row]:
    """The rows of a table without a key come back in the order of their hidden keys."""
    scratch.connection.execute(parsed.sql[: parsed.words[-1].end])
    found: list[Row] = list(scratch.connection.execute(f"SELECT * FROM {quote(table.name)}"))
    return found if table.key else [(*new, old[-1]) for new, old in zip(found, rows, strict=True)]
