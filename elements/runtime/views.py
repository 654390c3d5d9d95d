"""Keeps views and maintained aggregates up to date, a stratum at a time.

Rules that are not recursive count their derivations. Recursive rules delete and rederive: every row that rested on
a lost one is withdrawn, those with another derivation come back, and growth then runs to a fixpoint.
"""

from collections import Counter
from collections.abc import Callable, Sequence, Sized
from functools import partial
from typing import Any, TypeAlias

from elements.program import MaintainedAggregate, Role, Strand, Stratum
from elements.runtime.workspace import Workspace
from elements.state.groups import Groups
from elements.state.table import Hook, Hooks, Table
from elements.state.view_table import ViewTable
from elements.values import Row

BatchStrand: TypeAlias = Callable[[Sequence[Row], Any], None]

_BATCH_ROWS = 256


def _hooks(table: Table, strand: Strand, stratum: int) -> Hooks:
    table.hooks = table.hooks or Hooks()
    table.hooks.row_by_row |= strand.row_by_row
    table.hooks.strata |= stratum
    return table.hooks


def _hook_lazily(hooks: list[Hook], bind: Callable[[], BatchStrand], sign: int) -> None:
    """A node starts sooner for not generating the strands of tables that are still empty."""
    place = len(hooks)

    def first_run(rows: Sequence[Row], sign: int) -> None:
        hooks[place] = (run := bind()), sign
        run(rows, sign)

    hooks.append((first_run, sign))


def _add_to(rows: Sequence[Row], collected: list[Row]) -> None:
    collected += rows


class _Aggregate:
    def __init__(self, workspace: Workspace, definition: MaintainedAggregate) -> None:
        self._workspace, self._definition = workspace, definition
        self._pending = workspace.pending[definition.name]
        self._groups = Groups(definition.grouping)
        self._recount: Callable[[], None] | None = None
        self._counted: Counter[Row] = Counter()
        self.stale: set[bool] = set()  # Empty unless it has to be counted again.

    def recount_with(self, strand: Strand, run: BatchStrand, stratum: int) -> None:
        tables = self._workspace.tables
        self._recount = lambda: run(list(tables[strand.trigger].rows.values()), 1)
        for name in strand.trigger, *strand.reads:
            hooks = _hooks(tables[name], strand, stratum)
            hooks.after_add.append((self._mark_stale, None))
            hooks.before_remove.append((self._mark_stale, None))

    def _mark_stale(self, rows: Sequence[Row], _: None) -> None:
        self.stale.add(True)

    def settle(self) -> None:
        if self.stale and self._recount:
            self.stale.clear()
            self._recount()
            counted, self._counted = self._counted, Counter(self._pending)
            for match, count in counted.items():
                self._pending[match] = self._pending.get(match, 0) - count
        if not self._pending:
            return
        workspace, rule = self._workspace, self._definition.rule
        head = workspace.relation(self._definition.head)
        for old, new, is_empty in self._groups.update(self._pending):
            if head.is_table:
                pending = workspace.pending[head.name]
                if old is not None:
                    pending[old] = pending.get(old, 0) - 1
                if not is_empty:
                    pending[new] = pending.get(new, 0) + 1
            elif new != old:
                workspace.accept(head, new)
            if new != old:
                workspace.trace(rule, "derive", head, new)
        self._pending.clear()


class _Stratum:
    def __init__(self, workspace: Workspace, definition: Stratum, bit: int) -> None:
        self._workspace, self.bit = workspace, bit
        self.aggregates = {each.name: _Aggregate(workspace, each) for each in definition.aggregates}
        tables = [workspace.tables[name] for name in definition.tables]
        self._tables = {table.relation.name: table for table in tables if isinstance(table, ViewTable)}
        for table in self._tables.values():
            table.stratum = bit
        self._suspects: dict[str, dict[Row, Row | None]] = {name: {} for name in self._tables}
        # While all of these are empty, there is nothing to do.
        self.inputs: list[Sized] = [workspace.pending[name] for name in (*self.aggregates, *self._tables)]
        self.inputs += [table.vacated for table in self._tables.values()]
        self.inputs += [*self._suspects.values(), *(aggregate.stale for aggregate in self.aggregates.values())]
        self._checks: list[tuple[Strand, BatchStrand]] = []
        self._growth: list[tuple[Strand, BatchStrand, list[Row]]] = []  # With the changed rows each has yet to see.

    def add_recursive(self, strand: Strand, run: BatchStrand) -> None:
        if strand.role is Role.CHECK:
            self._checks.append((strand, run))
            return
        hooks, unseen = _hooks(self._workspace.tables[strand.trigger], strand, self.bit), list[Row]()
        positive = strand.role is Role.FOLLOW
        (hooks.before_remove if positive else hooks.before_add).append((run, (self._suspects[strand.target], ())))
        (hooks.after_add if positive else hooks.after_remove).append((_add_to, unseen))
        self._growth.append((strand, run, unseen))
        self.inputs.append(unseen)

    def settle(self) -> None:
        for aggregate in self.aggregates.values():
            aggregate.settle()
        gained = [(table, self._count(table)) for table in self._tables.values()]
        if self._growth:
            self._delete_and_rederive()
        for table, rows in gained:
            if table.vacated:
                table.fill_vacancies()
            if rows:
                table.offer(rows)
        if self._growth:
            self._grow()

    def _count(self, table: ViewTable) -> list[Row]:
        """Apply the changes in support. Rows that lost it all go; return those that gained their first."""
        gained: list[Row] = []
        pending, support = self._workspace.pending[table.relation.name], table.support
        if not pending:
            return gained
        lost = self._suspects[table.relation.name].setdefault if self._growth else table.withdraw
        for row, change in pending.items():
            before = support.get(row, 0)
            if before + change > 0:
                support[row] = before + change
                if not before:
                    gained.append(row)
            elif before:
                del support[row]
                lost(row)
        pending.clear()
        return gained

    def _delete_and_rederive(self) -> None:
        withdrawn: dict[str, list[Row]] = {name: [] for name in self._tables}
        while any(self._suspects.values()):
            for name, suspects in self._suspects.items():
                table, rows = self._tables[name], list(suspects)
                suspects.clear()
                withdrawn[name] += [row for row in rows if row not in table.support and table.withdraw(row)]
        for strand, run in self._checks:
            self._derive(strand, run, withdrawn[strand.target])

    def _grow(self) -> None:
        for strand, _, unseen in self._growth:
            if unseen and strand.role is Role.FOLLOW:  # A row may have come and gone within this commit.
                unseen[:] = filter(self._workspace.tables[strand.trigger].holds, unseen)
        while any(unseen for _, _, unseen in self._growth):
            for strand, run, unseen in self._growth:
                # Depth first, a set meets its duplicates while the processor's cache still holds them. Where rows
                # compete for a key, breadth first lets the shortest derivation win.
                start = -_BATCH_ROWS if self._tables[strand.target].is_set else 0
                rows = unseen[start:]
                del unseen[start:]
                self._derive(strand, run, rows)

    def _derive(self, strand: Strand, run: BatchStrand, rows: Sequence[Row]) -> None:
        if not rows:
            return
        workspace, table = self._workspace, self._tables[strand.target]
        found: dict[Row, Row] = {}
        is_set = table.is_set
        run(rows, (found, table.rows if is_set else ()))
        if workspace.tracing:
            for row in found:
                if not table.holds(row):
                    workspace.trace(strand.rule, "derive", table.relation, row)
        if found:
            workspace.spend(strand.rule, next(iter(found)), table.add_all(found) if is_set else table.offer(found))


class Views:
    def __init__(self, workspace: Workspace, bind: Callable[[Strand], BatchStrand]) -> None:
        self._ledger, definitions = workspace.ledger, workspace.program.strata
        self._strata = [_Stratum(workspace, definition, 1 << n) for n, definition in enumerate(definitions)]
        homes = {
            name: stratum
            for stratum, definition in zip(self._strata, definitions, strict=True)
            for name in (*definition.tables, *stratum.aggregates)
        }
        for strand in workspace.program.view_strands:
            home = homes[strand.target]
            if strand.role is Role.COUNT:
                hooks = _hooks(workspace.tables[strand.trigger], strand, home.bit)
                _hook_lazily(hooks.after_add, partial(bind, strand), 1)
                _hook_lazily(hooks.before_remove, partial(bind, strand), -1)
            elif strand.role is Role.RECOUNT:
                home.aggregates[strand.target].recount_with(strand, bind(strand), home.bit)
            else:
                home.add_recursive(strand, bind(strand))

    def settle(self) -> None:
        """Lowest stratum first, since each gives work only to later ones."""
        ledger = self._ledger
        while stale := ledger.stale_strata:
            stratum = self._strata[(stale & -stale).bit_length() - 1]
            ledger.stale_strata = stale ^ stratum.bit
            if any(stratum.inputs):
                stratum.settle()
