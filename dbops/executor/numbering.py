"""Gives a write the keys that it generates.

How many it needs is known only once it has run. So it runs with the keys that this gateway expects to come next, takes
that many from the counter, and runs again if it got others. A write that gives all its keys asks nobody.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any, TypeVar

from dbops.executor import selects
from dbops.executor.counters import END, Ledger, counter_of
from dbops.executor.key_makers import KeyMaker
from dbops.model.errors import SqlError
from dbops.model.needs import Allotment, Allotments, Attempt, Steps, diverted
from dbops.model.schema import Table, quote
from dbops.planner.preparing import analyse
from dbops.syntax.rowids import has_autoincrement, rowid_column

_Result = TypeVar("_Result")

_LARGEST = 2**63 - 1
_MAX_RETRIED = 4096  # Statements. One that is forgotten leaves a gap.


class _Retried(OrderedDict[Any, Allotments]):
    """By statement, for its next attempt. A transaction's session keeps those of its statements itself."""


def _allotments_of(attempt: Attempt, *, must_last: bool) -> Allotments:
    retried: _Retried = attempt.shared(_Retried)
    if attempt.allotments is None:
        if not (must_last or attempt.setback):
            return Allotments()
        attempt.allotments = retried.setdefault(attempt.txn[:3], Allotments()).again()
        if len(retried) > _MAX_RETRIED:
            retried.popitem(last=False)
    return attempt.allotments


def current_floor(attempt: Attempt, table: Table) -> Steps[int]:
    """The key before the one that the table would generate now."""
    ledger = Ledger.of(attempt)
    yield from _survey(attempt, table)
    return ledger.floor(table) if ledger.is_private(table) else (yield from ledger.take(table, 0, 0))


def _take(attempt: Attempt, table: Table, floor: int, count: int, *, is_behind: bool) -> Steps[int]:
    """Returns the key before them. `is_behind`: the table has been found to hold keys that are above the counter."""
    ledger = Ledger.of(attempt)
    yield from _survey(attempt, table, again=is_behind or attempt.collisions > 1)
    if ledger.is_private(table) or max(floor, ledger.floor(table)) + count > END:
        return max(floor, ledger.floor(table))
    return (yield from ledger.take(table, floor, count))


def _survey(attempt: Attempt, table: Table, *, again: bool = False) -> Steps[None]:
    ledger = Ledger.of(attempt)
    if not ledger.is_private(table):
        yield from ledger.survey(table, again=again)
    elif again or (table.sequence[0] and counter_of(table) not in ledger.surveyed):
        # Its sequence was set. A query sees what the transaction has deleted since.
        query, rows = f"SELECT max({rowid_column(table)}) FROM {quote(table.name)}", list[Any]()
        yield from diverted(selects.run(attempt, analyse(attempt, query), ()), rows.extend)
        ledger.note(table, rows[0][0] or 0)
        ledger.surveyed.add(counter_of(table))


class Numbering:
    """For one statement, and all the tables that it inserts into."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self._ledger = attempt, Ledger.of(attempt)
        self._makers: dict[int, KeyMaker] = {}
        self._held: dict[int, Allotment] = {}  # By table id, as the makers are.
        self._asked: set[int] = set()

    def maker(self, table: Table, *, is_read: bool = False, is_exposed: bool = False) -> KeyMaker:
        """For a table whose rowids are counted. It has the keys of an earlier attempt, if there was one."""
        if table.id not in self._makers:
            attempt = self._attempt
            maker = KeyMaker(table, self._ledger.floor(table), is_read=is_read, is_exposed=is_exposed)
            allotment = _allotments_of(attempt, must_last=False).claim(counter_of(table))
            if allotment and attempt.collisions < 2:
                maker.floor, maker.limit, self._held[table.id] = allotment.floor, allotment.top, allotment
                self._ledger.hold(table, allotment.floor, allotment.top)
            self._makers[table.id] = maker
        return self._makers[table.id]

    def run(self, write: Callable[[], Steps[_Result]]) -> Steps[_Result]:
        """Runs the write, which must leave nothing behind but locks, until the keys that it generated are its own."""
        while True:
            try:
                result = yield from write()
            except SqlError:
                if self._attempt.is_cancelled:
                    raise
                if not (yield from self._any(self._may_pass)):
                    for maker in self._makers.values():
                        self._give_back(maker.table)
                    raise
            else:
                if not (yield from self.settle_all()):
                    for maker in self._makers.values():
                        self._ledger.note(maker.table, maker.top)
                    return result

    def block(self, table: Table, count: int) -> Steps[int]:
        """For a write that knows how many keys it needs. Returns the key before them."""
        maker = self.maker(table)
        while True:
            maker.first, maker.top, maker.count = maker.floor + 1, maker.floor + count, count
            if not (yield from self.settle(maker)):
                return maker.floor

    def settle_all(self) -> Steps[bool]:
        return self._any(self.settle)

    def _any(self, ask: Callable[[KeyMaker], Steps[bool]]) -> Steps[bool]:
        answers = []
        for maker in self._makers.values():
            answers.append(maker.is_spoilt or (yield from ask(maker)))
        return any(answers)

    def _may_pass(self, maker: KeyMaker) -> Steps[bool]:
        """Whether a run that failed may owe that to keys which were only expected."""
        return maker.count > 0 and (yield from self._correct(maker))

    def _correct(self, maker: KeyMaker) -> Steps[bool]:
        if maker.limit is not None or maker.table.id in self._asked:
            return False
        self._asked.add(maker.table.id)
        expected, maker.floor = maker.floor, min((yield from current_floor(self._attempt, maker.table)), END)
        return maker.floor != expected

    def settle(self, maker: KeyMaker) -> Steps[bool]:
        """Takes keys for those of the latest run. Returns whether they are others, so that it must run again."""
        if maker.is_settled or maker.first is None:
            return False
        attempt, table, expected = self._attempt, maker.table, maker.first - 1
        count = maker.top - expected
        if count > maker.count and (yield from self._correct(maker)):  # Given keys are among them, and stay put.
            return True
        is_behind = maker.limit is not None and expected > maker.floor
        self._give_back(table)
        maker.floor = yield from _take(attempt, table, expected, count, is_behind=is_behind)
        maker.limit = maker.floor + count
        if maker.limit > END:
            if has_autoincrement(table):
                raise SqlError(f"database or disk is full: {table.name} has used up its keys", "OperationalError")
            maker.floor, maker.limit = attempt.random.getrandbits(62), _LARGEST  # As SQLite then picks them.
        if not self._ledger.is_private(table):
            self._held[table.id] = Allotment(counter_of(table), maker.floor, maker.limit)
            _allotments_of(attempt, must_last=True).made.append(self._held[table.id])
        return maker.floor != expected

    def _give_back(self, table: Table) -> None:
        if allotment := self._held.pop(table.id, None):
            _allotments_of(self._attempt, must_last=True).made.remove(allotment)
            self._ledger.give_back(table, allotment.floor, allotment.top)
