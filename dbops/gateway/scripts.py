"""A burst of a script: writes that arrive together, and run in order for as long as they succeed.

No statement fails here. The burst ends before one that would, or that may be slow, and the answer says how many
have run. The client sends the next by itself, so its error, and what that undoes, are those of any other statement.
"""

from collections import Counter
from collections.abc import Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

from dbops.executor import writes
from dbops.executor.debts import debt_of
from dbops.executor.linked_plans import planned, policy_of
from dbops.executor.scope import Scope
from dbops.executor.write_plans import WritePlan
from dbops.gateway.regrouping import Insert, Series, Window, as_insert, windows
from dbops.model.connection_state import updated
from dbops.model.errors import SqlError
from dbops.model.needs import Attempt, Done, Steps, Work
from dbops.model.schema import Schema
from dbops.planner.accesses import accesses
from dbops.planner.analysis import Statement
from dbops.planner.plans import reads_counts
from dbops.planner.preparing import prepare
from dbops.syntax.literals import Template, template_of
from dbops.syntax.statement import Kind, Parsed
from dbops.syntax.text import read

_MAX_STATEMENTS = 10_000
_LONGEST_S = 0.25  # Outside a transaction, others wait for its locks that long.
_WRITES_PER_STEP = 8
_MAX_REGROUPED = 12  # Texts in one burst.


class Burst:
    """Once it has run to its end, it repeats just what it did then."""

    def __init__(self, texts: Sequence[Any]) -> None:
        if len(texts) > _MAX_STATEMENTS or not all(isinstance(text, str) for text in texts):
            raise SqlError(f"a script is sent as up to {_MAX_STATEMENTS:,} texts at a time")
        self._texts = texts
        self._performed: list[Series] | None = None

    def run(self, attempt: Attempt, scope: Scope, *, is_transaction: bool) -> Steps[Done]:
        """`changed` is how many have run. Unless they are part of a transaction, each must be fit to commit."""
        run = _Run(attempt, scope, is_transaction)
        if self._performed is None:
            yield from run.take((yield Work(partial(_series_in, attempt.catalog.schema, self._texts))))
            self._texts, self._performed = (), run.performed
        else:
            for series in self._performed:
                yield from run.write(series)
        state = reduce(updated, [each.state for each in run.outcomes], dict[str, Any]())
        count = sum(len(series.parameter_sets) for series in run.performed)
        return Done(count, state.get("last_insert_rowid"), state=tuple(state.items()))


def alone(attempt: Attempt, texts: Sequence[Any]) -> Steps[Done]:
    """Outside a transaction. They share one commit, which nobody can tell from one for each."""
    scope = Scope(attempt, is_shown=True)
    return scope.run(Burst(texts).run(attempt, scope, is_transaction=False))


def _series_in(schema: Schema, texts: Sequence[str]) -> list[Series]:
    templates = [template_of(schema, Parsed(text)) or Template(text, ()) for text in texts]
    return [Series(sql, [tuple(each.values) for each in own]) for sql, own in groupby(templates, lambda each: each.sql)]


def _each_alone(script: Sequence[Series]) -> list[Window]:
    return [Window([each], [each]) for each in script]


class _Run:
    def __init__(self, attempt: Attempt, scope: Scope, is_transaction: bool) -> None:
        self._attempt, self._scope, self._is_transaction = attempt, scope, is_transaction
        self.performed: list[Series] = []
        self.outcomes: list[Done] = []

    def take(self, script: list[Series]) -> Steps[None]:
        """A series runs as one `executemany` where it can. If that fails, halving it finds the one at fault."""
        attempt = self._attempt
        deadline = attempt.clock() + min(_LONGEST_S, attempt.timeout_s / 8)
        pending = list(reversed((yield from self._windows(script))))
        while pending and not (self.performed and attempt.clock() > deadline):
            written, regrouped = pending.pop()
            if len(written) > 1:
                if not (yield from self._try(regrouped)):
                    pending = _each_alone(written[::-1])
                continue
            ((sql, sets),) = written
            if not (statement := (yield from self._brief(sql))):
                return
            if len(sets) > 1 and not self._may_merge(statement):
                pending += _each_alone([Series(sql, [each]) for each in reversed(sets)])
            elif not (yield from self._try(written)):
                if len(sets) == 1:
                    return
                pending = _each_alone([Series(sql, sets[len(sets) // 2 :]), Series(sql, sets[: len(sets) // 2])])

    def _windows(self, script: list[Series]) -> Steps[list[Window]]:
        attempt, inserts = self._attempt, dict[str, Insert]()
        for sql, count in Counter(each.sql for each in script).most_common(_MAX_REGROUPED):
            if count > 1 and (statement := (yield from self._brief(sql))):
                insert = as_insert(attempt.catalog.schema, statement, enforces_keys=policy_of(attempt).enforces_keys)
                inserts |= {sql: insert} if insert and self._may_merge(statement) else {}
        return (yield Work(partial(list, windows(script, inserts)))) if inserts else _each_alone(script)

    def _brief(self, sql: str) -> Steps[Statement | None]:
        """If it is a write that returns nothing, and whose rows are listed or looked up."""
        try:
            if (parsed := read(sql)).kind is not Kind.WRITE:
                return None
            statement = yield from prepare(self._attempt, parsed)
        except SqlError:
            return None
        if not self._is_transaction and self._attempt.options.defer_foreign_keys:  # That ends with the first commit.
            return None
        return statement if statement.derived(_is_brief) else None

    def _may_merge(self, statement: Statement) -> bool:
        try:
            linked = planned(self._attempt, statement)
        except SqlError:
            return False
        merges = statement.derived(_merges)
        if linked and any("changes" in sql.lower() for sql in linked.consequences.fired):
            return False
        if linked and not self._is_transaction and any(key.declared.is_deferred for key in linked.keys):
            # It is checked only after the last of them, so none may mend another's violation.
            return merges and statement.kind == "INSERT" and linked.runs_row_by_row and not linked.resolves
        return merges

    def _try(self, script: Sequence[Series]) -> Steps[bool]:
        """All or none."""
        attempt, mark, first_execution = self._attempt, self._scope.mark(), self._attempt.next_execution()
        count, options = len(self.performed), attempt.options
        try:
            for series in script:
                yield from self.write(series)
        except SqlError:
            if attempt.is_cancelled:
                raise
            yield from self._scope.abandon(mark, first_execution)
            del self.performed[count:], self.outcomes[count:]
            attempt.options = options
            return False
        return True

    def write(self, series: Series) -> Steps[None]:
        attempt = self._attempt
        if len(self.performed) % _WRITES_PER_STEP == _WRITES_PER_STEP - 1:
            yield Work(lambda: None)  # Writes to a new table need nothing, and would all be in one step.
        yield from self._scope.make_room(parsed := read(series.sql))
        statement = yield from prepare(attempt, parsed)
        done = yield from writes.run(attempt, statement, series.parameter_sets, many=True)
        if not self._is_transaction and debt_of(attempt).violations:
            raise SqlError("a deferred foreign key is violated")
        attempt.options = attempt.options.after(done)
        self.performed.append(series)
        self.outcomes.append(done)


def _is_brief(statement: Statement) -> bool:
    if statement.result_names or statement.system_tables or statement.reads_pragma or not statement.target:
        return False
    if statement.kind == "INSERT" and not statement.reads:
        return "with" not in statement.mentions
    return all(each.is_point or (each.search and each.search.finds_one) for each in statement.derived(accesses))


def _merges(statement: Statement) -> bool:
    """Whether many sets of parameters cost it no more than each by itself, and come to the same."""
    plan = statement.derived(WritePlan)
    if statement.derived(reads_counts) or plan.needs_whole_table(2, 0) > plan.needs_whole_table(1, 0):
        return False
    is_keyed = all(each.is_point for each in statement.derived(accesses))
    return is_keyed and not (plan.unique and (plan.resolves or not plan.is_insert))
