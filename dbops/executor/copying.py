"""INSERT ... SELECT by a distributed plan. Many rows go from where they are made straight to their fragments."""

from dataclasses import replace
from typing import Any

from dbops.executor import selects
from dbops.executor.fresh_keys import FreshKeys
from dbops.executor.insertions import KEYS_PER_SITE, Insertion
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Outcome
from dbops.executor.staged import Job
from dbops.executor.tallies import Tallies
from dbops.executor.write_plans import WritePlan
from dbops.model import keys
from dbops.model.catalog import Group
from dbops.model.needs import EXCLUSIVE, WRITING, Attempt, Fetch, Lock, Need, Steps, diverted, intercepted
from dbops.model.schema import LOCAL
from dbops.planner.analysis import Statement
from dbops.planner.phrases import key_at, nested
from dbops.planner.planner import home_of
from dbops.planner.plans import Plan, values_of
from dbops.planner.relations import HERE, ROUTE, Received, Relation, Stage, projection
from dbops.syntax.text import Bindings
from dbops.txn.requests import HeldChanges, part_for

_MANY_ROWS = 1000


def choose(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Plan | None]:
    """The plan's last stage may send to the target. None if the statement is to run on rows that are gathered."""
    write, target = statement.derived(WritePlan), statement.target
    assert target
    if not write.is_insert or write.lists_rows or {"returning", "conflict"} & statement.mentions.keys():
        return None
    if target.placement == LOCAL and target.name in statement.reads:  # It must see only this node's rows.
        return None
    plan = yield from selects.choose(attempt, statement, values_of(attempt, statement, bindings))
    if isinstance(plan, str):
        return None
    stage = None if plan.ending.order else plan.passed_on
    must_look = write.resolves or write.indexes or attempt.written or attempt.collisions or target.placement == LOCAL
    if (
        must_look
        or not stage
        or stage.home.kind == HERE
        or (stage.rows < _MANY_ROWS and attempt.options.strategy == "auto")
    ):
        return plan
    last = Stage(stage.result, stage.variables, home_of(attempt.catalog, target), ROUTE, "new rows to their fragments")
    return replace(plan, ending=projection(Relation(last.to, (Received(last),)), last.variables), stages=[])


def ends_here(plan: Plan) -> bool:
    return plan.ending.relations[0].home.kind == HERE


def as_values(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[tuple[str, list[Any]]]:
    """Runs the query, and keeps its locks. Returns an INSERT of one row, and the rows."""

    def meet(need: Need) -> Steps[Any]:
        return (yield need._replace(is_last=False) if isinstance(need, Fetch) else need)

    rows: list[Any] = []
    yield from intercepted(diverted(selects.run(attempt, statement, bindings), rows.extend), meet)
    return _one_row(statement, plan), rows


def at_sites(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[Outcome]:
    """If a key is taken, the next attempt has a collision, and finds out why in the ordinary way."""
    table, last, tallies = statement.target, plan.stages[-1], Tallies()
    assert table
    locks = [Lock(keys.lock_prefix(table), WRITING)]
    job = Job(attempt, plan, values_of(attempt, statement, bindings), tallies)
    groups: list[Group] = [*attempt.catalog.fragments_of(table)]
    yield from job.pin(is_last=False, more={group: [Lock(locks[0].key, EXCLUSIVE)] for group in groups})
    first_key = attempt.shared(FreshKeys).reserve(attempt, KEYS_PER_SITE * last.home.size).start
    write = RemoteWrite.of(attempt, statement, _one_row(statement, plan))
    insertion = Insertion(write, first_key, attempt.random.getrandbits(62))
    yield from job.run((last, insertion))
    groups = yield from job.assemble(last, insertion)
    parts = [part_for(group, locks, HeldChanges(job.number)) for group in groups]
    return Outcome(tallies.stages[last].rows, at_leaders=parts)


def _one_row(statement: Statement, plan: Plan) -> str:
    """With VALUES in place of its query."""
    phrase = nested(statement.sql)
    start = next(at for at, item in enumerate(phrase) if item.key in ("insert", "replace"))
    end = next(at for at in range(start, len(phrase)) if key_at(phrase, at) in ("select", "with"))
    head = statement.sql[phrase[start].end - len(phrase[start].key) : phrase[end - 1].end]
    return f"{head} VALUES ({', '.join('?' * len(plan.ending.outputs))})"
