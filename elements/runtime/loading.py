"""Fills a program's tables: from the store, from the program that ran before, and from its facts."""

from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

from elements.errors import Refused
from elements.program import InitialFact, Program, Relation
from elements.runtime.workspace import Workspace, misfit
from elements.state.durable import DurableTables
from elements.state.table import Entry, Table
from elements.values import Row

Snapshot: TypeAlias = dict[str, tuple[Relation, list[Entry]]]


def snapshot(workspace: Workspace) -> Snapshot:
    """The direct rows of every table, as they were when the step began."""
    entries = {table: dict(table.entries()) for table in workspace.tables.values()}
    for table, key, before in reversed(workspace.ledger.journal):
        if before is None:
            entries[table].pop(key, None)
        else:
            entries[table][key] = before
    tables = {table.relation.name: (table.relation, list(rows.values())) for table, rows in entries.items()}
    for name, table in workspace.tables.items():
        if table.relation.annotated_in:  # The next program may not have the cycle that needs the annotation.
            annotated, rows = tables.pop(table.relation.annotated_in)
            tables[name] = annotated, [(row[:-1], expiry) for row, expiry in rows]
    return tables


def restore(workspace: Workspace, rows: Snapshot, durable: DurableTables | None) -> set[str]:
    """Return the names of the durable tables that the store knew."""
    stored = set()
    for name, table in workspace.tables.items():
        if durable and table.relation.durable and durable.load(table, workspace.address, workspace.now):
            stored.add(name)
    workspace.ledger.journal.clear()
    for name, (before, entries) in rows.items():
        if name not in workspace.tables:
            continue
        table = workspace.tables[name]
        if before.durable and (table.relation.annotated_in or name) in stored:
            continue
        if any(misfit(table.relation, row) or row[table.relation.location] != workspace.address for row, _ in entries):
            if "~" in name:  # An inbox, which its senders fill again.
                continue
            raise Refused(f"the table {name} holds rows of another layout; uninstall the rules that declare it first")
        table.restore([(row, min(expiry, workspace.now + table.relation.lifetime_s)) for row, expiry in entries])
    return stored


def _stored_rows(workspace: Workspace, table: Table) -> list[Row]:
    if annotated_in := table.relation.annotated_in:
        return [row[:-1] for _, (row, _) in workspace.tables[annotated_in].entries()]
    return [row for _, (row, _) in table.entries()]


def note_differences(workspace: Workspace, old: Workspace, stored: set[str]) -> None:
    """Of all that filling the tables changed, only what neither the program before nor the store held is news."""
    for name, table in workspace.tables.items():
        if table.announced and name in old.tables:
            unmatched = Counter(row for row in old.tables[name].rows.values() if not misfit(table.relation, row))
            table.before.clear()
            for key, row in table.rows.items():
                if unmatched[row]:
                    unmatched[row] -= 1
                else:
                    table.before[key] = None
            table.before.update({object(): row for row in unmatched.elements()})
        elif table.announced and (table.relation.annotated_in or name) in stored:
            known = set(_stored_rows(workspace, table))
            table.before.clear()
            table.before.update({key: None for key, row in table.rows.items() if row not in known})
    workspace.ledger.changed[:] = [table for table in workspace.tables.values() if table.before]
    workspace.events.clear()
    workspace.serial_events.clear()


def _identity(fact: InitialFact) -> tuple[object, ...]:
    return fact.rule.file, fact.name, fact.fields


def load_facts(workspace: Workspace, earlier: Program, stored: set[str]) -> None:
    loaded = set(map(_identity, earlier.facts))
    system_calls: dict[str, Callable[..., None]] = {
        "sys::emit": workspace.emit,
        "sys::after": workspace.after,
        "sys::afterSync": workspace.after_sync,
        "sys::ready": workspace.ready,
        "sys::stop": workspace.stop,
        "sys::fail": workspace.stop_failing,
    }
    for fact in workspace.program.facts:
        relation = workspace.relation(fact.name)
        if (relation.annotated_in or fact.name) in stored or (loaded and _identity(fact) in loaded):
            continue
        try:
            row = tuple([field.evaluate({}, workspace) for field in fact.fields])
        except Exception as error:
            workspace.fail(fact.rule, error)
            continue
        if row[relation.location] != workspace.address:
            continue
        workspace.trace(fact.rule, "derive", relation, row)
        if fact.name in system_calls:
            system_calls[fact.name](fact.rule, *row)
        else:
            workspace.accept(relation, row)
