"""The last stage, which runs on the node that was asked and at its client's pace."""

import heapq
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from dbops.executor.scratch import Blueprint, Scratch
from dbops.model.brief import budget_for
from dbops.model.needs import Attempt, Columns, Rows, Steps, Work
from dbops.model.packing import unpack
from dbops.model.positions import sort_key
from dbops.model.schema import Schema
from dbops.planner.expressions import as_variable
from dbops.planner.plans import Plan
from dbops.planner.relations import Stage
from dbops.storage.batches import BATCH_BYTES, Batcher
from dbops.storage.spool import Spool

_NO_TABLES = Schema()


def stream(
    attempt: Attempt, plan: Plan, values: Sequence[Any], spools: dict[Stage, Spool], names: Sequence[str]
) -> Steps[None]:
    if stage := plan.passed_on:
        yield from _merge(plan, stage, spools[stage], names) if plan.ending.order else spools[stage].stream(names)
        return
    text, by_slot = plan.last_text, {plan.slots[stage]: spool for stage, spool in spools.items()}
    setup = tuple([statement for each in text.inputs for statement in each.setup])
    with Scratch.borrow(attempt, Blueprint(_NO_TABLES, setup, budget=budget_for(text.query.sql))) as scratch:

        def load() -> None:
            for each in text.inputs:
                for batch in by_slot[each.slot].batches():
                    if not attempt.is_cancelled:
                        scratch.sink(each.insert)(batch)

        if sum(spool.size_bytes for spool in spools.values()) > BATCH_BYTES // 4:
            yield Work(load)
        else:
            load()
        yield from scratch.stream(text.query.sql, text.query.values(values), names)


def _merge(plan: Plan, stage: Stage, spool: Spool, names: Sequence[str]) -> Steps[None]:
    """Each site has sorted its own rows."""
    columns = [list(stage.variables).index(as_variable(term.expression)) for term in plan.ending.order]  # type: ignore[arg-type]
    parts = [
        partial(_sort_key, at, stage.variables[at].collation, term.is_descending, term.has_nulls_first)
        for at, term in zip(columns, plan.ending.order, strict=True)
    ]

    def run(origin: int) -> Iterator[Any]:
        for batch in spool.batches([origin]):
            yield from unpack(batch)

    key: Callable[[Any], bytes] = parts[0] if len(parts) == 1 else lambda row: b"".join([part(row) for part in parts])
    batcher = Batcher(row[: len(names)] for row in heapq.merge(*map(run, spool.origins), key=key))
    yield Columns(names)
    while not batcher.is_done:
        if rows := batcher.take() if spool.size_bytes < BATCH_BYTES // 16 else (yield Work(batcher.take)):
            yield Rows(rows)


def _sort_key(at: int, collation: str, is_descending: bool, has_nulls_first: bool, row: Sequence[Any]) -> bytes:
    return sort_key(row[at], collation, is_descending, has_nulls_first)
