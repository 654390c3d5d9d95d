"""A standing query's copy of the rows that it needs, by source and key, and the result that follows from them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from random import Random
from typing import Any

import apsw

from dbops.model.errors import MAX_ROW_BYTES, SqlError
from dbops.model.packing import pack
from dbops.model.schema import quote
from dbops.planner.analysis import Statement
from dbops.planner.expressions import as_link, collation_of, joined
from dbops.storage.spool import Spool
from dbops.syntax import mirrors
from dbops.syntax.ambient import Ambient
from dbops.syntax.text import Bindings, Query
from dbops.watches.bags import difference
from dbops.watches.operators import Distinct, Grouping, Signed, Top, declared, sql_of
from dbops.watches.shapes import Shape

_AT_ONCE = 2000


class Mirror:
    """Table `_p2_use_N` has the rows of each use. This kind runs the statement on them as it was written."""

    def __init__(self, statement: Statement, shape: Shape) -> None:
        self._statement, self._shape = statement, shape
        self.database = apsw.Connection("")
        self.database.limit(apsw.SQLITE_LIMIT_LENGTH, MAX_ROW_BYTES)
        self.database.pragma("journal_mode", "OFF")
        self.database.execute("BEGIN")
        self._ambient = Ambient(self.database, statement.reads_clock)
        self._widths = []
        for number, columns in enumerate(self._columns()):
            self._widths.append(len(columns))
            self.database.execute(f"CREATE TABLE _p2_use_{number} ({', '.join(['_source', '_key', *columns])})")
            self.database.execute(f"CREATE UNIQUE INDEX _p2_key_{number} ON _p2_use_{number} (_source, _key)")
        self._prepare()

    def _columns(self) -> Iterator[list[str]]:
        for use in self._shape.uses:
            visible = mirrors.visible_columns(use.table, self._statement.names_node)
            yield [f"c{at} {visible[at].affinity} COLLATE {visible[at].collation}" for at in use.columns]

    def _prepare(self) -> None:
        uses = {use.table: (number, use) for number, use in enumerate(self._shape.uses)}
        for table in self._statement.schema.declared:
            number, use = uses.get(table, (0, None))
            visible = mirrors.visible_columns(table, self._statement.names_node)
            columns = [
                f"{f'c{at}' if use and at in use.columns else 'NULL'} AS {quote(each.name)}"
                for at, each in enumerate(visible)
            ]
            self.database.execute(
                f"CREATE VIEW {quote(table.name)} AS SELECT {', '.join(columns)} FROM _p2_use_{number}"
            )
        for sql in mirrors.views_and_system_tables(self._statement.schema):
            self.database.execute(sql)

    def forget(self, source: Any) -> None:
        for number in range(len(self._widths)):
            query = f"SELECT _key, NULL FROM _p2_use_{number} WHERE _source = ? LIMIT {_AT_ONCE}"
            while some := list(self.database.execute(query, (source,))):
                self.put(number, source, some)

    def put(self, number: int, source: Any, images: Sequence[tuple[bytes, Any]]) -> None:
        """Each key ends as its image says. No key may come twice."""
        table, marks = f"_p2_use_{number}", ", ?" * self._widths[number]
        self.database.executemany(
            f"DELETE FROM {table} WHERE _source = ? AND _key = ?", [(source, key) for key, _ in images]
        )
        self.database.executemany(
            f"INSERT INTO {table} VALUES (?, ?{marks})", [(source, key, *row) for key, row in images if row is not None]
        )

    def rows(self, bindings: Bindings, now: float, seed: int) -> apsw.Cursor:
        self._ambient.reset(now, partial(Random, seed))
        return self.database.execute(self._statement.sql, bindings)


class Follower(Mirror):
    """This kind joins each changed row with the other tables' rows, and passes the matches through its operators."""

    def __init__(self, statement: Statement, shape: Shape, values: Sequence[Any]) -> None:
        self._values = values
        self._operators: list[Grouping | Distinct | Top] = []
        self._output = Spool()
        super().__init__(statement, shape)

    def _columns(self) -> Iterator[list[str]]:
        return (declared(use.variables) for use in self._shape.uses)

    def _prepare(self) -> None:
        select, database = self._shape.select, self.database
        assert select
        items = [*select.items, *(term.expression for term in select.order if select.limit)]
        if select.is_grouped:
            self._operators.append(grouping := Grouping(database, select, items, self._values))
        if select.is_distinct:
            self._operators.append(Distinct(database, [collation_of(item) or "BINARY" for item in items]))
        if select.limit:
            self._operators.append(Top(database, select.order, *map(self._integer, select.limit)))
        results = ", ".join(map(sql_of, grouping.inputs if select.is_grouped else items))
        where = f" WHERE {sql_of(joined('AND', self._shape.conditions))}" if self._shape.conditions else ""
        linked = {variable for link in map(as_link, self._shape.conditions) if link for variable in link}
        self._joins = []
        for number, use in enumerate(self._shape.uses):
            database.execute(
                f"CREATE TABLE _p2_delta_{number} ({', '.join(['_source', '_key', *declared(use.variables)])})"
            )
            for variable in filter(linked.__contains__, use.variables):
                database.execute(f"CREATE INDEX _p2_{variable.name} ON _p2_use_{number} ({variable.name})")
            others = ", ".join(f"_p2_use_{other}" for other in range(len(self._shape.uses)) if other != number)
            self._joins.append(
                Query.of(f"SELECT {results} FROM _p2_delta_{number}{' CROSS JOIN ' * bool(others)}{others}{where}")
            )

    def _integer(self, expression: Any) -> int:
        query = Query.of(f"SELECT CAST(x AS INTEGER), x = CAST(x AS INTEGER) FROM (SELECT {sql_of(expression)} AS x)")
        value, is_whole = self.database.execute(query.sql, query.values(self._values)).get
        if not is_whole:
            raise SqlError("datatype mismatch", "IntegrityError")
        return int(value)

    def put(self, number: int, source: Any, images: Sequence[tuple[bytes, Any]]) -> None:
        table, delta, database = f"_p2_use_{number}", f"_p2_delta_{number}", self.database
        keys = [(source, key) for key, _ in images]
        database.executemany(f"INSERT INTO {delta} SELECT * FROM {table} WHERE _source = ? AND _key = ?", keys)
        database.execute(f"DELETE FROM {table} WHERE (_source, _key) IN (SELECT _source, _key FROM {delta})")
        self._join(number, -1)
        rows = [(source, key, *row) for key, row in images if row is not None]
        database.executemany(f"INSERT INTO {delta} VALUES (?, ?{', ?' * self._widths[number]})", rows)
        database.execute(f"INSERT INTO {table} SELECT * FROM {delta}")
        self._join(number, 1)

    def take(self, sign: int, rows: Sequence[Sequence[Any]]) -> None:
        """For a query with one use, whose changes come as rows that are added or taken away."""
        self.database.executemany(f"INSERT INTO _p2_delta_0 VALUES (NULL, NULL{', ?' * self._widths[0]})", rows)
        self._join(0, sign)

    def _join(self, number: int, sign: int) -> None:
        query = self._joins[number]
        matches = self.database.execute(query.sql, query.values(self._values))
        while some := [(sign, row) for row in islice(matches, _AT_ONCE)]:
            (self._operators[0].add if self._operators else self._emit)(some)
        self.database.execute(f"DELETE FROM _p2_delta_{number}")

    def _emit(self, rows: Iterable[Signed]) -> None:
        self._output.add(pack([(diff, pack(row)) for diff, row in rows]))

    def settle(self, old: Iterable[Spool]) -> Spool:
        """Once all of a cut's changes are in: those of the result, less the `old` one that it starts in place of."""
        for at, operator in enumerate(self._operators):
            changes = operator.changes()
            while some := list(islice(changes, _AT_ONCE)):
                (self._operators[at + 1].add if at + 1 < len(self._operators) else self._emit)(some)
        output, self._output = self._output, Spool()
        return difference(old, output)
