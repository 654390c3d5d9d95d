"""INSERT ... SELECT by a distributed plan. Many rows go from where they are made straight to their fragments."""

from collections.abc import Iterator
from typing import Any

from dbops.executor import numbering, selects
from dbops.executor.counters import Ledger
from dbops.executor.driver import Driver
from dbops.executor.insertions import KEYS_PER_SITE, NO_KEY, Insertion
from dbops.executor.remote_writes import RemoteWrite
from dbops.executor.row_images import Outcome
from dbops.executor.write_plans import WritePlan
from dbops.model import keys
from dbops.model.errors import SqlError
from dbops.model.needs import EXCLUSIVE, Attempt, Lock, Restart, Steps, diverted
from dbops.model.packing import pack
from dbops.model.schema import LOCAL
from dbops.planner.analysis import Statement
from dbops.planner.phrases import key_at, nested
from dbops.planner.plans import Plan, plan_for, values_of
from dbops.storage.batches import joined
from dbops.storage.spool import Spool
from dbops.syntax import rowids
from dbops.syntax.text import Bindings
from dbops.txn import slices
from dbops.txn.write_set import Spooled

_MANY_ROWS = 1000
_CHUNK_SLICES = 4


def choose(
    attempt: Attempt, statement: Statement, bindings: Bindings, *, is_linked: bool = False
) -> Steps[Plan | None]:
    """The plan's last section may send to the target. None if the statement is to run on rows that are gathered."""
    write, target = statement.derived(WritePlan), statement.target
    assert target
    if not write.is_insert or write.lists_rows or {"returning", "conflict"} & statement.mentions.keys():
        return None
    if target.placement == LOCAL and target.name in statement.reads:  # It must see only this node's rows.
        return None
    plan = yield from plan_for(attempt, statement, values_of(attempt, statement, bindings))
    if plan.gathers:
        return None
    is_careful = write.resolves or write.may_roll_back or attempt.collisions
    if is_linked or is_careful or write.indexes or target.placement == LOCAL:
        return plan  # It must look at the target, from the gateway.
    if write.sets_hidden_keys or rowids.leaves_out_key(statement.parsed.words, target):
        return plan  # Only there do its keys come one after another.
    return plan.delivered_to(attempt.catalog, target, _MANY_ROWS if attempt.options.strategy == "auto" else 0)


def in_chunks(
    attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan
) -> Steps[tuple[str, Iterator[list[Any]], bool]]:
    """Runs the query, and keeps its locks. Returns an INSERT of one row, chunks of rows, and if those are several."""
    spool, most_bytes = Spool(), _CHUNK_SLICES * slices.SLICE_BYTES
    yield from diverted(selects.run(attempt, statement, bindings), lambda rows: spool.add(pack(rows)))
    return _one_row(statement, plan), joined(spool.batches(), most_bytes), spool.size_bytes > most_bytes


def at_sites(attempt: Attempt, statement: Statement, bindings: Bindings, plan: Plan) -> Steps[Outcome]:
    """If a key is taken, the next attempt has a collision, and finds out why in the ordinary way."""
    assert statement.target
    key, driver = keys.lock_prefix(statement.target), Driver(attempt, plan, values_of(attempt, statement, bindings))
    fragments = attempt.catalog.fragments_of(statement.target)
    yield from driver.pin(is_last=False, more={group: [Lock(key, EXCLUSIVE)] for group in fragments})
    write, floor = RemoteWrite.of(attempt, statement, _one_row(statement, plan)), 0
    if not statement.target.key:
        count = KEYS_PER_SITE * plan.last_inputs[0].home.size
        floor = yield from numbering.take(attempt, statement.target, 0, count)
    try:
        counts, count, largest = yield from driver.deliver(Insertion(write, floor, attempt.random.getrandbits(62)))
    except SqlError as error:
        if str(error) == NO_KEY:
            yield Restart("collision")
        raise
    Ledger.of(attempt).note(statement.target, largest)
    spooled = Spooled(statement.target, driver.number, counts, has_guesses=True)
    return Outcome(count, at_leaders=[spooled] if counts else ())


def _one_row(statement: Statement, plan: Plan) -> str:
    """With VALUES in place of its query."""
    phrase = nested(statement.parsed.words)
    start = next(at for at, item in enumerate(phrase) if item.key in ("insert", "replace"))
    end = next(at for at in range(start, len(phrase)) if key_at(phrase, at) in ("select", "with"))
    head = statement.sql[phrase[start].end - len(phrase[start].key) : phrase[end - 1].end]
    return f"{head} VALUES ({', '.join('?' * len(plan.result.outputs))})"
