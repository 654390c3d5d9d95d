"""A large INSERT ... SELECT, whose rows go from where they are made straight to the fragments that will hold them."""

from dataclasses import replace

from dbops.planning.phrases import key_at, nested
from dbops.planning.planner import home_of
from dbops.planning.plans import Plan, plan_for, values_of
from dbops.planning.relations import HERE, ROUTE, Received, Relation, Stage, projection
from dbops.sql import keys, selects
from dbops.sql.analysis import Statement
from dbops.sql.fresh_keys import FreshKeys
from dbops.sql.needs import Attempt, Commit, Done, Lock, Part, Steps
from dbops.sql.schema import LOCAL
from dbops.sql.text import Bindings
from dbops.sql.write_plans import WritePlan
from dbops.stages.insertions import KEYS_PER_SITE, Insertion
from dbops.stages.staged import Job, alone
from dbops.stages.tallies import Tallies
from dbops.storage.changes import STAGED
from dbops.storage.packing import pack

_MANY_ROWS = 1000


def choose(attempt: Attempt, statement: Statement, bindings: Bindings) -> Steps[Plan | None]:
    """Its last stage sends to the target. None where the node that was asked should run the statement."""
    write, target = statement.derived(WritePlan), statement.target
    assert target
    if not write.is_insert or write.lists_rows or write.resolves or write.needs_whole_table(1, 0):
        return None
    if (
        attempt.collisions
        or attempt.options.strategy == "central"
        or target.placement == LOCAL
        or "returning" in statement.mentions
    ):
        return None
    plan = yield from plan_for(attempt, statement, values_of(attempt, statement, bindings))
    if isinstance(plan, str) or not (stage := plan.passed_on) or plan.ending.order or stage.home.kind == HERE:
        return None
    if stage.rows < _MANY_ROWS and attempt.options.strategy == "auto":
        return None
    last = Stage(stage.result, stage.variables, home_of(attempt.catalog, target), ROUTE, "new rows to their fragments")
    return replace(plan, ending=projection(Relation(last.to, (Received(last),)), last.variables), stages=[])


def run(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[Done]:
    """If a key is taken, the next attempt has a collision, and finds out why in the ordinary way."""
    table, last, tallies = statement.target, plan.stages[-1], Tallies()
    assert table
    locks = [Lock(keys.lock_prefix(table), True)]
    job = Job(attempt, plan, values_of(attempt, statement, bindings), tallies)
    yield from job.pin(is_last=False, more=dict.fromkeys(attempt.catalog.fragments_of(table), locks))
    first_key = attempt.shared(FreshKeys).reserve(attempt, KEYS_PER_SITE * last.home.size).start
    sql = f"{_head(statement)} VALUES ({', '.join('?' * len(last.variables))})"
    insertion = Insertion(alone(table), sql, first_key, attempt.random.getrandbits(62), attempt.now)
    yield from job.run((last, insertion))
    selects.check_missed(attempt, tallies.missed)
    groups = yield from job.assemble(last, insertion)
    yield Commit([Part(group, locks, STAGED, pack(job.number)) for group in groups])
    yield from job.end()
    return Done(tallies.stages[last].rows, missed=tallies.missed)


def _head(statement: Statement) -> str:
    """From INSERT up to its query."""
    phrase = nested(statement.sql)
    start = next(at for at, item in enumerate(phrase) if item.key == "insert")
    end = next(at for at in range(start, len(phrase)) if key_at(phrase, at) in ("select", "with"))
    return statement.sql[phrase[start].end - len("insert") : phrase[end - 1].end]
