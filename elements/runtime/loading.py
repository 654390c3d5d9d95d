"""Fills a program's tables: from the store, from the program that ran before, and from its facts."""

from typing import TypeAlias

from elements.errors import Refused
from elements.program import InitialFact, Program, Relation
from elements.runtime.workspace import Workspace, misfit
from elements.state.durable import DurableTables
from elements.state.table import Entry

Snapshot: TypeAlias = dict[str, tuple[Relation, list[Entry]]]


def snapshot(workspace: Workspace) -> Snapshot:
    """The direct rows of every table, as they were when the step began."""
    entries = {table: dict(table.entries()) for table in workspace.tables.values()}
    for table, key, before in reversed(workspace.ledger.journal):
        if before is None:
            entries[table].pop(key, None)
        else:
            entries[table][key] = before
    return {table.relation.name: (table.relation, list(rows.values())) for table, rows in entries.items()}


def restore(workspace: Workspace, rows: Snapshot, durable: DurableTables | None) -> set[str]:
    """Return the names of the durable tables that the store knew."""
    stored = set()
    for name, table in workspace.tables.items():
        if durable and table.relation.durable and durable.load(table, workspace.address, workspace.now):
            stored.add(name)
    workspace.ledger.journal.clear()
    for name, (before, entries) in rows.items():
        if name not in workspace.tables or (before.durable and name in stored):
            continue
        table = workspace.tables[name]
        for row, _ in entries:
            if misfit(table.relation, row) or row[table.relation.location] != workspace.address:
                raise Refused(
                    f"the table {name} holds rows of another layout; uninstall the rules that declare it first"
                )
        table.restore([(row, min(expiry, workspace.now + table.relation.lifetime_s)) for row, expiry in entries])
    return stored


def _identity(fact: InitialFact) -> tuple[object, ...]:
    return fact.rule.file, fact.name, fact.fields


def load_facts(workspace: Workspace, earlier: Program, stored: set[str]) -> None:
    loaded = set(map(_identity, earlier.facts))
    for fact in workspace.program.facts:
        relation = workspace.relation(fact.name)
        if (relation.annotated_in or fact.name) in stored or (loaded and _identity(fact) in loaded):
            continue
        try:
            row = tuple([field.evaluate({}, workspace) for field in fact.fields])
        except Exception as error:
            workspace.fail(fact.rule, error)
            continue
        if row[relation.location] == workspace.address:
            workspace.trace(fact.rule, "derive", relation, row)
            workspace.accept(relation, row)
