"""Generates the code that changes a busy table, and that tells its triggers.

It does what `Table` and `Dataflow` do for any table, with this one's key, indexes, views and listeners written in.
"""

from collections.abc import Callable, Sequence
from typing import Any

from elements.code import Code
from elements.expressions import Expression
from elements.program import Strand
from elements.runtime.workspace import Workspace
from elements.state.table import Hook, Hooks, Listener, Table
from elements.strand.antijoin import AntiJoin
from elements.strand.join import Join
from elements.strand.lookup import Skip
from elements.strand.select import Select


def _bind(workspace: Workspace, key: object, write: Callable[[Code], dict[str, list[str]]]) -> Any:
    """The functions for this node, or None if `write` gives none. The nodes of a program share their code."""
    binds = workspace.program.fused
    if key not in binds:
        functions = write(code := Code(is_batch=False))
        binds[key] = code.load(code.source(functions), "<commit>") if functions else None
    return bind(workspace, None) if (bind := binds[key]) else None


def _fields(row: str, positions: Sequence[int]) -> str:
    """As `fields_getter`."""
    fields = [f"{row}[{position:d}]" for position in positions]
    return fields[0] if len(fields) == 1 else f"({', '.join(fields)})"


class _Writer:
    def __init__(self, code: Code, table: Table) -> None:
        self._code, self._table, self._hooks = code, table, table.hooks or Hooks()
        self._self, self._rows, self._ledger = self._own(""), self._own(".rows"), code.workspace("ledger")
        self._indexes = {each: self._own(f".index({code.constant(each)})") for each in table.hash_indexes}

    def _own(self, attribute: str) -> str:
        return self._code.table(self._table.relation.name, attribute)

    def _call(self, moment: str, row: str) -> list[str]:
        hooks: list[Hook] = getattr(self._hooks, moment)
        return [f"for run, argument in {self._own('.hooks.' + moment)}: run(({row},), argument)"] if hooks else []

    def _note(self) -> list[str]:
        lines = [f"{self._ledger}.stale_strata |= {self._hooks.strata:d}"] if self._hooks.strata else []
        if self._table.announced:
            before = self._own(".before")
            lines += [
                f"if not {before}: {self._ledger}.changed.append({self._self}); {before}[key] = old",
                f"elif key not in {before}: {before}[key] = old",
            ]
        return lines

    def _remove(self) -> list[str]:
        lines = [*self._call("before_remove", "old"), f"del {self._rows}[key]"]
        for positions, buckets in self._indexes.items():
            lines += [
                f"bucket = {buckets}[(indexed := {_fields('old', positions)})]",
                "del bucket[key]",
                f"if not bucket: del {buckets}[indexed]",
            ]
        lines.append(f"if {self._self}.has_other_indexes: {self._self}.unindex(key, old)")
        return lines + self._call("after_remove", "old")

    def _add(self) -> list[str]:
        lines = [*self._call("before_add", "new"), f"{self._rows}[key] = new"]
        for positions, buckets in self._indexes.items():
            lines += [
                f"if (indexed := {_fields('new', positions)}) in {buckets}: {buckets}[indexed][key] = new",
                f"else: {buckets}[indexed] = {{key: new}}",
            ]
        lines.append(f"if {self._self}.has_other_indexes: {self._self}.add_to_indexes(key, new)")
        return lines + self._call("after_add", "new")

    def functions(self) -> dict[str, list[str]]:
        relation, note, add = self._table.relation, self._note(), self._add()
        remove_any = ["if old is not None:", *(f"    {line}" for line in self._remove())]
        if not self._table.is_plain:
            return {"change(key, old, new)": [*note, *remove_any, "if new is None: return", *add]}
        key = "tuple(new)" if relation.key_is_row else _fields("new", relation.key or ())
        find, entry = f"old = {self._rows}.get(key := {key})", f"(old, {self._code.constant(float('inf'))})"
        journal = f"{self._ledger}.journal.append(({self._self}, key, None if old is None else {entry}))"
        return {
            "put(new, now)": [find, "if old == new: return", journal, *note, *remove_any, *add],
            "remove(new)": [find, "if old != new: return", journal, *note, *self._remove()],
        }


def specialize(workspace: Workspace, table: Table) -> None:
    key = table.relation.name, table.announced, table.hooks is None, table.hash_indexes
    table.specialize(_bind(workspace, key, lambda code: _Writer(code, table).functions()))


def _guard(code: Code, strand: Strand) -> str:
    """A test that cannot fail, without which the strand does nothing. Empty if it starts with none."""
    tests = []
    with code.strand(strand.rule):
        strand.elements[0].fuse(code)
    for element in strand.elements[1:]:
        if isinstance(element, Select) and not element.condition.can_fail():
            tests.append(element.condition.source(code))
            continue
        if not isinstance(element, Join | AntiJoin) or any(map(Expression.can_fail, element.lookup.values)):
            break
        if isinstance(element, Join):
            tests.append(element.lookup.fuse_test(code))
            break
        if element.filters or element.lookup.skip is not Skip.NOTHING:
            break
        tests.append(f"not {element.lookup.fuse_test(code)}")
    return " and ".join(tests)


def guarded_listener(workspace: Workspace, event: str) -> Listener | None:
    """Queues a change only if some trigger could pass its first tests. The tables stand as its round will find them."""
    strands = workspace.program.event_strands[event]

    def write(code: Code) -> dict[str, list[str]]:
        guards = [_guard(code, strand) for strand in strands]
        if not all(guards):
            return {}
        code.lines = [
            f"if {' or '.join(guards)}: {code.workspace('events')}.append(({code.constant(event)}, row))",
            f"else: {code.run_counter(strands)} += 1",
        ]
        return {"listen(row)": code.take_lines()}

    listener: Listener | None = _bind(workspace, event, write)
    return listener
