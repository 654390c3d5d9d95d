"""Calling a step's function. A call that raises is undone and halved, until the records at fault stand alone."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from dbops.jobs.code import Code
from dbops.jobs.holdings import Broken
from dbops.jobs.inboxes import Item
from dbops.jobs.records import Keyed, opened, sealed
from dbops.jobs.transaction import LacksTable, Transaction, is_broken, one_call
from dbops.model.errors import SqlError
from dbops.model.packing import pack

_SHOWN_CHARACTERS = 2000


class Calls:
    def __init__(self, transaction: Transaction, code: Code, number: int, rejects: bool) -> None:
        self._transaction, self._rejects, self._is_ctrl_c = transaction, rejects, code.is_ctrl_c
        self._step, self._function = code.steps[number], code.functions[number]
        following = next(iter(code.steps[number + 1 :]), None)
        self._key, self._for = (following.key, following.name) if following else ((), "")
        self.yielded: list[Keyed] = []
        self.rejected: list[bytes] = []  # Each is [record, step, error, place].

    def run(self, items: Sequence[Item], is_cancelled: Callable[[], bool]) -> None:
        todo: list[Sequence[Item]] = [items]  # The last comes first.
        if is_grouped := self._step.is_grouped:
            todo = [list(own) for _, own in groupby(items, lambda item: item.key)]
            todo.reverse()
        while todo:
            if is_cancelled():
                raise Broken("interrupted")
            if (error := self._call(some := todo.pop())) is None:
                continue
            if is_grouped or len(some) == 1:
                self._reject(some, error)
            else:
                todo += some[len(some) // 2 :], some[: len(some) // 2]

    def _call(self, items: Sequence[Item]) -> BaseException | None:
        key, name = self._key, self._for
        try:
            with one_call(self._transaction, items):
                result = self._function(self._transaction, [opened(item.record) for item in items])
                records = [result] if isinstance(result, Mapping) else () if result is None else result
                yielded = [sealed(record, key, name) for record in records]
        except (Broken, LacksTable):
            raise
        except BaseException as error:  # Even sys.exit() must not end the node.
            if self._is_ctrl_c(error):
                raise
            if is_broken(error):
                raise Broken(f"{str(error) or type(error).__name__}, at {self._place_of(error)[0]}") from error
            return error
        self.yielded += yielded
        return None

    def _reject(self, items: Sequence[Item], error: BaseException) -> None:
        kind = error.kind if isinstance(error, SqlError) else type(error).__name__
        message, (place, line) = _shortened(f"{kind}: {error}"), self._place_of(error)
        if self._rejects:
            self.rejected += [pack((item.record, self._step.name, message, place)) for item in items]
            return
        which = f"the {len(items):,} records of one key, the first being" if len(items) > 1 else "the record"
        shown = _shortened(repr(opened(items[0].record)))
        where = f"{place}: {line}" if line else place
        raise SqlError(f"the step {self._step.name} failed on {which} {shown}\n  {where}\n  {message}", "DataError")

    def _place_of(self, error: BaseException) -> tuple[str, str | None]:
        """The last line of the job's file that the error passed through, or else the step's first."""
        code = getattr(self._function, "__code__", None)
        if code is None:
            return self._step.name, None
        frames = [each for each in traceback.extract_tb(error.__traceback__) if each.filename == code.co_filename]
        number, line = (frames[-1].lineno, frames[-1].line) if frames else (code.co_firstlineno, None)
        return f"{code.co_filename.rpartition('/')[2]}:{number}", line


def _shortened(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."
