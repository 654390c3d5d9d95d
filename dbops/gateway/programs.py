"""A transaction program: statements that arrive together. Those that do not depend on each other run side by side.

Keyed updates of a table that the program uses for nothing else are postponed: their leaders run them as it commits.
"""

from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial, reduce
from itertools import chain, groupby
from typing import Any, NamedTuple

from dbops.executor import keyed_updates
from dbops.executor.scope import Scope
from dbops.gateway import statements
from dbops.model.connection_state import counts, updated
from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.needs import Attempt, Columns, Done, Fetch, Need, Rows, Steps, intercepted
from dbops.model.packing import pack
from dbops.model.schema import Schema
from dbops.planner.analysis import Statement
from dbops.planner.consequences import may_have_consequences
from dbops.planner.function_checks import uneven
from dbops.planner.plans import reads_counts
from dbops.planner.preparing import analyse, with_refresh
from dbops.syntax.literals import template_of
from dbops.syntax.statement import Kind, Parsed
from dbops.syntax.text import Bindings, read, refuse_unless_rows

_ANY_TABLE = "_p2_any"  # Every statement uses it, and one that can set off triggers or foreign keys writes it.
_MAX_STATEMENTS = 1000
_MAX_TOGETHER = 64  # Each has a scratch database, and all run within one step.


def run(attempt: Attempt, texts: Sequence[Any], parameters: Sequence[Any]) -> Steps[Done]:
    """Its result has a row for each statement: names, rows, how many it changed, and its last key."""
    if len(texts) > _MAX_STATEMENTS:
        raise SqlError(f"a program is over the limit of {_MAX_STATEMENTS:,} statements", "OperationalError")
    are_pairs = all(isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], tuple) for each in parameters)
    if len(texts) != len(parameters) or not are_pairs or not all(isinstance(text, str) for text in texts):
        raise SqlError("a program needs texts, and parameters for each")
    parsed = [read(text) for text in texts]
    for each in parsed:
        if each.kind is not Kind.DEFINITION:
            refuse_unless_rows(each, "a program")
    if any(each.kind in (Kind.WRITE, Kind.DEFINITION) for each in parsed):
        attempt.options = attempt.options.without_misses()
    program = _Program(attempt, parsed, parameters)
    yield from program.scope.run(program.in_order())
    results = program.results
    yield Columns(["names", "rows", "changed", "last_key"])
    yield Rows([(each.names, each.rows, each.done.changed, each.done.last_key) for each in results])
    state = reduce(updated, [each.done.state for each in results], dict[str, Any]())
    missed = dict.fromkeys(address for each in results for address in each.done.missed)
    return Done(missed=list(missed), state=tuple(state.items()))


class _Analysed(NamedTuple):
    place: int
    statement: Statement
    parameter_sets: Sequence[Bindings]


class _Program:
    def __init__(self, attempt: Attempt, parsed: Sequence[Parsed], parameters: Sequence[Any]) -> None:
        self._attempt, self._parsed, self._parameters = attempt, parsed, parameters
        self.scope, total = Scope(attempt, is_shown=False), _Size()
        self.results = [_Result(total) for _ in parsed]

    def in_order(self) -> Steps[None]:
        """From the first change of the schema on, each statement runs alone."""
        parsed = self._parsed
        for is_definition, found in groupby(range(len(parsed)), lambda at: parsed[at].kind is Kind.DEFINITION):
            places = list(found)
            if is_definition or self.scope.has_own_schema:
                tiers = [[at] for at in places]
            else:
                analysed = yield from with_refresh(partial(self._analysed, places))
                left = self._postpone(analysed) if len(places) == len(parsed) else analysed
                tiers = _tiers(self._attempt.catalog.schema, left)
            for tier in tiers:
                for first in range(0, len(tier), _MAX_TOGETHER):
                    runs = [self._run(at) for at in tier[first : first + _MAX_TOGETHER]]
                    yield from runs[0] if len(runs) == 1 else _together(runs)

    def _run(self, at: int) -> Steps[None]:
        attempt, result, (sets, is_many) = self._attempt, self.results[at], self._parameters[at]
        yield from result.of(statements.run(attempt, self._parsed[at], sets, is_many, self.scope))
        attempt.options = attempt.options.after(result.done)

    def _analysed(self, places: Sequence[int]) -> list[_Analysed]:
        return [self._shared(at) or self._as_given(at) for at in places]

    def _as_given(self, at: int) -> _Analysed:
        return _Analysed(at, analyse(self._attempt, self._parsed[at]), self._parameters[at][0])

    def _shared(self, at: int) -> _Analysed | None:
        sets = self._parameters[at][0]
        if len(sets) == 1 and not sets[0]:
            with suppress(SqlError):
                if template := template_of(self._attempt.catalog.schema, self._parsed[at]):
                    return _Analysed(at, analyse(self._attempt, template.sql), [template.values])
        return None

    def _postpone(self, analysed: list[_Analysed]) -> list[_Analysed]:
        """Returns those that are left to run."""
        attempt = self._attempt
        chosen = [] if attempt.collisions or uneven(attempt.catalog) else _to_postpone(attempt.catalog.schema, analysed)
        if not chosen:
            return analysed
        try:
            updates = [keyed_updates.postponed(attempt, statement, sets) for _, statement, sets in chosen]
        except SqlError:  # It will come again in its turn.
            return analysed
        self.scope.written.postpone(list(chain(*updates)))
        for at, statement, sets in chosen:
            changed = len(sets) if statement.parsed.counts_rows else -1
            self.results[at].done = Done(changed, state=counts(None, 1, len(sets)))
        places = {each.place for each in chosen}
        return [each for each in analysed if each.place not in places]


def _to_postpone(schema: Schema, analysed: Sequence[_Analysed]) -> list[_Analysed]:
    keyed, used = [], set[str]()
    for each in analysed:
        _, statement, sets = each
        if statement.derived(reads_counts) or (statement.target and may_have_consequences(schema, statement.target)):
            return []
        if statement.derived(keyed_updates.is_keyed_update) and sets:
            keyed.append(each)
        else:
            used.update(table.name for table in statement.mentioned)
    chosen = [each for each in keyed if each.statement.target and each.statement.target.name not in used]
    return chosen if sum(len(each.parameter_sets) for each in chosen) <= keyed_updates.MAX_ROWS else []


class _Size:
    """Of all the results, which wait in memory for the commit."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, rows: Sequence[Any]) -> None:
        self._bytes += len(pack(rows))
        if self._bytes > MAX_ROW_BYTES:
            raise SqlError(f"a program's results are over the limit of {MAX_ROW_BYTES >> 20} MiB", "OperationalError")


class _Result:
    def __init__(self, total: _Size) -> None:
        self.names: Sequence[str] | None = None
        self.rows: list[Any] = []
        self._total, self.done = total, Done()

    def of(self, steps: Steps[Done]) -> Steps[None]:
        self.done = yield from intercepted(steps, self._meet)

    def _meet(self, need: Need) -> Steps[Any]:
        if isinstance(need, Columns):
            self.names = need.names
        elif isinstance(need, Rows):
            self.rows += need.rows
            self._total.add(need.rows)
        else:
            return (yield need)
        return None


def _tiers(schema: Schema, analysed: Sequence[_Analysed]) -> list[list[int]]:
    """Each statement comes after the earlier ones that write a table it uses, or use the table it writes."""
    if any(statement.derived(reads_counts) for _, statement, _ in analysed):  # Those go by the order of all the writes.
        return [[each.place] for each in analysed]
    tiers: list[list[int]] = []
    after_write: dict[str, int] = {}
    after_use: dict[str, int] = {}
    for at, statement, _ in analysed:
        target = [statement.target.name] if statement.target else []
        if statement.target and may_have_consequences(schema, statement.target):
            target.append(_ANY_TABLE)
        used = [*(table.name for table in statement.mentioned), *target, _ANY_TABLE]
        tier = max([0, *(after_write.get(name, 0) for name in used), *(after_use.get(name, 0) for name in target)])
        tiers += [[]] if tier == len(tiers) else []
        tiers[tier].append(at)
        after_use |= {name: max(tier + 1, after_use.get(name, 0)) for name in used}
        after_write |= dict.fromkeys(target, tier + 1)
    return tiers


def _together(runs: Sequence[Steps[None]]) -> Steps[None]:
    """Runs each up to its next lookups, and sends those of all in one round."""
    with ExitStack() as stack:
        waiting = [stack.enter_context(closing(run)) for run in runs]
        found = None
        while waiting:
            fetches = {}
            for run in waiting:
                if fetch := (yield from _until_lookups(run, found)):
                    fetches[run] = fetch
            waiting = list(fetches)
            found = yield Fetch([read for fetch in fetches.values() for read in fetch.reads], is_last=False)


def _until_lookups(run: Steps[None], answer: Any) -> Steps[Fetch | None]:
    try:
        need = run.send(answer)
        while not (isinstance(need, Fetch) and all(read.is_small for read in need.reads)):
            try:
                answer = yield need
            except Exception as error:
                need = run.throw(error)
            else:
                need = run.send(answer)
    except StopIteration:
        return None
    return need
