"""The filters that keep state. Each takes signed rows, and gives the signed rows that its result changes by.

SQLite evaluates every expression. Python only counts, and compares by encodings that follow SQLite's order.
"""

import math
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias

import apsw

from dbops.model.errors import SqlError
from dbops.model.keys import as_summed
from dbops.model.packing import pack, unpack
from dbops.model.positions import ordered_value, sort_key
from dbops.planner.expressions import (
    Call,
    Collate,
    Expression,
    Variable,
    calls_in,
    collation_of,
    joined,
    ordered,
    substitute,
    variables_in,
    walk,
    written,
)
from dbops.planner.tree import Select, Term
from dbops.syntax.text import Query

Signed: TypeAlias = tuple[int, Sequence[Any]]


def sql_of(expression: Expression) -> str:
    return written(expression, lambda variable: variable.name if isinstance(variable, Variable) else "")


def declared(variables: Iterable[Variable]) -> list[str]:
    return [f"{each.name} {each.affinity or 'BLOB'} COLLATE {each.collation}" for each in variables]


def _key(values: Sequence[Any], collations: Sequence[str]) -> bytes:
    return b"".join(map(ordered_value, values, collations))


class Bags:
    """Many sorted bags in one table. A value is known by its place in the order, and by its exact form."""

    def __init__(self, database: apsw.Connection, name: str) -> None:
        self._database, self._name = database, name
        self._pending: Counter[tuple[bytes, bytes, bytes]] = Counter()
        database.execute(
            f"CREATE TABLE {name} (bag, place, value, count, PRIMARY KEY (bag, place, value)) WITHOUT ROWID"
        )

    def add(self, bag: bytes, place: bytes, value: Any, diff: int) -> None:
        self._pending[bag, place, pack(value)] += diff
        if len(self._pending) > 20_000:
            self.flush()

    def flush(self) -> None:
        changes, self._pending = [(*key, diff) for key, diff in self._pending.items() if diff], Counter()
        upsert = (
            f"INSERT INTO {self._name} VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET count = count + excluded.count"
        )
        self._database.executemany(upsert, changes)
        delete = f"DELETE FROM {self._name} WHERE bag = ? AND place = ? AND value = ? AND count = 0"
        self._database.executemany(delete, [change[:3] for change in changes if change[3] < 0])

    def values(self, bag: bytes, *, backwards: bool = False, place: bytes | None = None) -> Iterator[tuple[Any, int]]:
        self.flush()
        where = "" if place is None else " AND place = ?"
        query = f"SELECT value, count FROM {self._name} WHERE bag = ?{where} ORDER BY place {'DESC' * backwards}"
        rows = self._database.execute(query, (bag,) if place is None else (bag, place))
        return ((unpack(value), count) for value, count in rows)

    def first(self, bag: bytes, *, backwards: bool = False, place: bytes | None = None) -> list[Any]:
        """With one value, or none."""
        return next(([value] for value, _ in self.values(bag, backwards=backwards, place=place)), [])


class _Sum:
    """Exact, so that a value which is taken out again leaves no trace."""

    __slots__ = "count", "falling", "integers", "reals", "rising", "total"

    def __init__(self) -> None:
        self.count = self.integers = self.reals = self.rising = self.falling = 0
        self.total: Fraction | int = 0

    def add(self, value: Any, diff: int) -> None:
        self.count += diff
        value = as_summed(value) if isinstance(value, str | bytes) else value
        if isinstance(value, int):
            self.integers += diff * value
            return
        self.reals += diff
        if math.isinf(value):
            self.rising, self.falling = self.rising + diff * (value > 0), self.falling + diff * (value < 0)
        else:
            self.total += diff * Fraction(value)

    def result(self, name: str) -> Any:
        if name == "count" or not self.count:
            return {"count": self.count, "total": 0.0}.get(name)
        if name == "sum" and not self.reals:
            if not -(2**63) <= self.integers < 2**63:
                raise SqlError("integer overflow", "OperationalError")
            return self.integers
        if self.rising or self.falling:
            return None if self.rising and self.falling else math.inf if self.rising else -math.inf
        exact = Fraction(self.total + self.integers, self.count if name == "avg" else 1)
        try:
            return float(exact)
        except OverflowError:
            return math.inf if exact > 0 else -math.inf


class Grouping:
    """Takes rows of `inputs`: the terms of GROUP BY, the columns in those, and then each aggregate's argument."""

    def __init__(
        self, database: apsw.Connection, select: Select, results: Sequence[Expression], values: Sequence[Any]
    ) -> None:
        self._database, self._bags = database, Bags(database, "_p2_groups")
        self._calls = [call for call in calls_in(*results, *select.having) if call.is_aggregate]
        self._members = ordered(variables_in(*select.group))
        self._collations = [collation_of(each) or "BINARY" for each in select.group]
        self.inputs = [*select.group, *((each,) for each in self._members), *map(_argument, self._calls)]
        self._orders = [collation_of(_bare(call)) or "BINARY" for call in self._calls]
        names = {call: f"a{at}" for at, call in enumerate(self._calls)}
        database.execute(
            f"CREATE TABLE _p2_group ({', '.join([*declared(self._members), *names.values(), '_p2_one'])})"
        )

        def stored(call: Call) -> str:
            # Like an aggregate, the result of a call has no affinity, and no collation but one that COLLATE gave it.
            value = f"coalesce({names[call]}, NULL)"
            is_collated = any(isinstance(each, Collate) for each in walk(_bare(call)))
            return f"({value} COLLATE {collation_of(_bare(call))})" if is_collated else value

        def final(expression: Expression) -> str:
            return sql_of(substitute(expression, lambda piece: stored(piece) if piece in names else None))

        having = f" WHERE {final(joined('AND', select.having))}" if select.having else ""
        query = Query.of(f"SELECT {', '.join(map(final, results))} FROM _p2_group{having}")
        self._query, self._values = query.sql, query.values(values)
        self._sums: dict[bytes, list[_Sum]] = {}
        self._shown: dict[bytes, Any] = {}
        self._touched: dict[bytes, None] = {} if select.group else {b"": None}

    def add(self, rows: Iterable[Signed]) -> None:
        terms = len(self._collations)
        first_argument = terms + len(self._members)
        for diff, row in rows:
            key = _key(row[:terms], self._collations)
            self._touched[key] = None
            sums = self._sums.get(key) or self._sums.setdefault(key, [_Sum() for _ in self._calls])
            if terms:
                self._bags.add(b"m" + key, b"", row[terms:first_argument], diff)
            for at, value in enumerate(row[first_argument:]):
                if value is not None:
                    self._count(at, key, sums[at], value, diff)

    def _count(self, at: int, key: bytes, total: _Sum, value: Any, diff: int) -> None:
        call = self._calls[at]
        if call.name in ("min", "max"):
            self._bags.add(b"%d:" % at + key, ordered_value(value, self._orders[at]), value, diff)
        elif call.arguments[:1] == ("DISTINCT",):
            bag, place = b"%d:" % at + key, ordered_value(value, self._orders[at])
            before = self._bags.first(bag, place=place)
            self._bags.add(bag, place, value, diff)
            for sign, shown in (-1, before), (1, self._bags.first(bag, place=place)):
                for each in shown:
                    total.add(each, sign)
        else:
            total.add(0 if call.name == "count" else value, diff)

    def changes(self) -> Iterator[Signed]:
        touched, self._touched = self._touched, {}
        for key in touched:
            if (old := self._shown.pop(key, None)) is not None:
                yield -1, old
            member = self._bags.first(b"m" + key) if self._collations else [()]
            if not member:
                del self._sums[key]
                continue
            row = [*member[0], *(self._result(at, key) for at in range(len(self._calls))), 1]
            self._database.execute("DELETE FROM _p2_group")
            self._database.execute(f"INSERT INTO _p2_group VALUES ({', '.join('?' * len(row))})", row)
            for new in self._database.execute(self._query, self._values).fetchall():
                self._shown[key] = new
                yield 1, new

    def _result(self, at: int, key: bytes) -> Any:
        name = self._calls[at].name
        if name in ("min", "max"):
            return next(iter(self._bags.first(b"%d:" % at + key, backwards=name == "max")), None)
        return (self._sums[key][at] if key in self._sums else _Sum()).result(name)


def _bare(call: Call) -> Expression:
    arguments = call.arguments[call.arguments[:1] in (("DISTINCT",), ("ALL",)) :]
    return ("1",) if arguments in ((), ("*",)) else arguments


def _argument(call: Call) -> Expression:
    return ("CASE WHEN", *call.condition, "THEN", *_bare(call), "END") if call.condition else _bare(call)


class Distinct:
    def __init__(self, database: apsw.Connection, collations: Sequence[str]) -> None:
        self._bags, self._collations = Bags(database, "_p2_distinct"), collations
        self._before: dict[bytes, list[Any]] = {}

    def add(self, rows: Iterable[Signed]) -> None:
        keyed = [(_key(row, self._collations), diff, row) for diff, row in rows]
        self._before |= {key: self._bags.first(key) for key, _, _ in keyed if key not in self._before}
        for key, diff, row in keyed:
            self._bags.add(key, b"", row, diff)

    def changes(self) -> Iterator[Signed]:
        before, self._before = self._before, {}
        for key, old in before.items():
            yield from [*((-1, row) for row in old), *((1, row) for row in self._bags.first(key))]


class Top:
    """Takes rows that end with the terms of ORDER BY."""

    def __init__(self, database: apsw.Connection, order: Sequence[Term], limit: int, offset: int) -> None:
        self._bags = Bags(database, "_p2_top")
        self._order = [
            (collation_of(each.expression) or "BINARY", each.is_descending, each.has_nulls_first) for each in order
        ]
        self._limit, self._offset = limit if limit >= 0 else sys.maxsize, max(offset, 0)
        self._shown: list[Signed] = []

    def add(self, rows: Iterable[Signed]) -> None:
        for diff, row in rows:
            width = len(row) - len(self._order)
            place = b"".join([sort_key(value, *each) for value, each in zip(row[width:], self._order, strict=True)])
            self._bags.add(b"", place, row[:width], diff)

    def changes(self) -> Iterator[Signed]:
        yield from [(-count, row) for count, row in self._shown]
        self._shown, skip, left = [], self._offset, self._limit
        for row, count in self._bags.values(b""):
            if left <= 0:
                break
            if taken := min(max(count - skip, 0), left):
                self._shown.append((taken, row))
            skip, left = max(skip - count, 0), left - taken
        yield from self._shown
