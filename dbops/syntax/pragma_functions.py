"""Functions such as pragma_table_info, in place of SQLite's own, which would describe a scratch database."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import closing
from functools import cache
from typing import Any

import apsw

from dbops.model.schema import quote
from dbops.syntax.pragmas import ANSWERED, columns
from dbops.syntax.statement import Pragma

NAMES = frozenset([f"pragma_{name}" for name in ANSWERED])

_Answering = Callable[[Pragma], Iterable[Sequence[Any]]]


def among(names: Container[str]) -> tuple[str, ...]:
    return tuple(sorted(name for name in NAMES if name in names))


def install(connection: apsw.Connection, function: str, answer: _Answering) -> None:
    table: Any = _Table(function.removeprefix("pragma_"), answer)
    connection.create_module(function, table, use_bestindex_object=True, eponymous_only=True, read_only=True)


@cache
def _parameters(name: str) -> list[str]:
    """Its hidden columns: arg, schema, both or none."""
    with closing(apsw.Connection(":memory:")) as connection:
        query = "SELECT name FROM pragma_table_xinfo(?) WHERE hidden"
        return [each for (each,) in connection.execute(query, (f"pragma_{name}",))]


class _Table:
    """An APSW module, and its one virtual table."""

    def __init__(self, name: str, answer: _Answering) -> None:
        self.name, self.answer, self.parameters = name, answer, _parameters(name)

    def Connect(self, *_: Any) -> tuple[str, "_Table"]:
        declared = [*map(quote, columns(self.name)), *(f"{each} HIDDEN" for each in self.parameters)]
        return f"CREATE TABLE x ({', '.join(declared)})", self

    def BestIndexObject(self, plan: apsw.IndexInfo) -> bool:
        """It refuses an order of the join in which an argument is not known yet."""
        given: list[str] = []
        for at in range(plan.nConstraint):
            hidden = plan.get_aConstraint_iColumn(at) - len(columns(self.name))
            if hidden >= 0 and plan.get_aConstraint_op(at) == apsw.SQLITE_INDEX_CONSTRAINT_EQ:
                if not plan.get_aConstraint_usable(at):
                    return False
                if self.parameters[hidden] not in given:
                    given.append(self.parameters[hidden])
                    plan.set_aConstraintUsage_argvIndex(at, len(given))
                    plan.set_aConstraintUsage_omit(at, True)
        plan.idxStr = " ".join(given)
        plan.estimatedCost = plan.estimatedRows = 20 if given else 2**31 - 1
        return True

    def Open(self) -> "_Cursor":
        return _Cursor(self)

    def Disconnect(self) -> None:
        pass


class _Cursor:
    def __init__(self, table: _Table) -> None:
        self._table, self._at = table, 0
        self._rest: Iterator[tuple[Any, ...]] = iter(())
        self._row: tuple[Any, ...] = ()  # Empty at the end.

    def Filter(self, _: int, given: str, values: Sequence[Any]) -> None:
        table = self._table
        texts = {name: str(value) for name, value in zip(given.split(), values, strict=True) if value is not None}
        rows = table.answer(Pragma(texts.get("schema"), table.name, texts.get("arg")))
        self._rest, self._at = ((*row, *map(texts.get, table.parameters)) for row in rows), 0
        self.Next()

    def Eof(self) -> bool:
        return not self._row

    def Next(self) -> None:
        self._row, self._at = next(self._rest, ()), self._at + 1

    def Column(self, number: int) -> Any:
        return self._row[number]

    def Rowid(self) -> int:
        return self._at

    def Close(self) -> None:
        pass
