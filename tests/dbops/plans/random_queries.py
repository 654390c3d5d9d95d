"""Seeded random tables, and queries whose answers do not depend on the order of rows.

Of values that compare equal, such as 1 and 1.0 or 'a' and 'A', grouping and sorting may keep either. So subqueries
group and sort only *exact* values, which equal nothing but themselves. The outermost query may use any, and is *loose*.
"""

import re
from itertools import count
from random import Random
from typing import NamedTuple

from tests.dbops.test_ranges import fragments, shift
from tests.dbops.twin import Twin

# Fractions are sums of powers of two, so that they add up alike in any order.
EXACT_VALUES = (None, 0, 1, 2, 3, -3, 2.5, "a", "B", "c ", b"a")
VALUES = (*EXACT_VALUES, None, 1, 1.0, 2.0, -0.5, "1", "2.5", "A", "a ", "b", "c", "")
LITERALS = ("NULL", "0", "1", "2", "2.0", "-3", "2.5", "'1'", "'2'", "'a'", "'A'", "'b'", "'c'", "x'61'", ":p", ":q")
AFFINITIES = ("INT", "INT", "REAL", "NUMERIC", "TEXT", "TEXT", "")
METHODS = ("HASH", "HASH", "RANGE")
JOINS = ("JOIN", "JOIN", "JOIN", "LEFT JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN")


class Value(NamedTuple):
    sql: str
    is_exact: bool = True


class Query(NamedTuple):
    sql: str
    results: list
    is_loose: bool = False
    is_ordered: bool = False


def named(values, names):
    return ", ".join(f"{value.sql} AS {name}" for value, name in zip(values, names, strict=True))


class RandomTables:
    """Tables have the columns a, b, k and one of their own. `relations` has the columns of each table and view."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.pick = self.random.choice
        self.twin = Twin(nodes=self.pick([2, 3, 3, 4, 10]), seed=seed, latency=(0.001, 0.005))
        self.collations = ["BINARY", "BINARY", "NOCASE", *(["RTRIM"] * 2 if self.has_rtrim(seed) else [])]
        self.usual_kind, self.usual_method = self.kind(), self.pick(METHODS)
        self.relations, self.schema, self.families = {}, [], {}
        for name in "tuvw"[: self.pick([3, 4])]:
            self.relations[name] = self.create(name, self.pick([0, 2, *[12, 20, 30] * 4]))
        self.create("target", 0, keys=[""])

    @staticmethod
    def has_rtrim(seed):
        return seed % 3 == 0

    def chance(self, share):
        return self.random.random() < share

    def kind(self):
        return f"{self.pick(AFFINITIES)} COLLATE {self.pick(self.collations)}"

    def create(self, name, size, keys=("", "", "k", "k", "a", "a, k", "k, b")):
        key = self.pick(keys)
        kinds = {
            column: self.usual_kind if self.chance(0.6) else self.kind() for column in ("a", "b", "k", name[0] * 2)
        }
        kinds["k"] = self.pick(["INTEGER", "INTEGER", "INT", "REAL", "TEXT"]) + " COLLATE BINARY"
        pools = {column: self.pick([VALUES, EXACT_VALUES]) for column in kinds} | {"k": range(size)}
        for column in filter(None, key.split(", ")):
            pools[column] = [value for value in pools[column] if value is not None]
        columns = ", ".join(f"{column} {kind}" for column, kind in kinds.items())
        definition = f"{name} ({columns}{f', PRIMARY KEY ({key})' if key else ''})"
        placement = self.placement(name, key.split(", ") if key else ["a", "b", "k"], kinds)
        self.twin.create(definition, placement, self.rows(definition, pools.values(), size))
        self.schema.append(f"CREATE TABLE {definition} {placement}")
        if "RANGE" in placement:
            self.move_borders(name)
        return [Value(column, "A" not in pool) for column, pool in pools.items()]

    def rows(self, definition, pools, size):
        """Without those that the key refuses."""
        oracle, name = self.twin.oracle, definition.split()[0]
        rows = [[self.pick(pool) for pool in pools] for _ in range(size)]
        oracle.execute(f"CREATE TABLE {definition}")
        rows = [
            row for row in rows if oracle.execute(f"INSERT OR IGNORE INTO {name} VALUES (?, ?, ?, ?)", row).rowcount
        ]
        oracle.execute(f"DROP TABLE {name}")
        return rows

    def placement(self, name, candidates, kinds):
        if self.chance(0.3):
            return self.pick(["", "REPLICATED", "REPLICATED", "LOCAL"])
        columns = candidates[: self.pick([1, 1, 2])] if self.chance(0.8) else candidates[-1:]
        method = self.usual_method if self.chance(0.8) else self.pick(METHODS)
        clause = f"PARTITION BY {method} ({', '.join(columns)})"
        likeness = [re.sub("INTEGER|INT|REAL|NUMERIC", "number", kinds[column]) for column in columns]
        first = self.families.setdefault((method, *likeness), name)
        if first != name and self.chance(0.8):
            return f"{clause} WITH (colocate = '{first}')"
        return f"{clause} WITH (fragments = {self.pick([1, 3, 3, 12])})" if method == "HASH" else clause

    def move_borders(self, name):
        for _ in range(4):
            order = fragments(self.twin, name)
            at = self.random.randrange(len(order))
            shift(self.twin.cluster, order[at], self.pick([None, None, *order[at + 1 : at + 2]]), self.pick([2, 5, 10]))


class RandomQueries(RandomTables):
    """A `scope` is the columns that an expression may name, and `depth` is how deep subqueries may still nest."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = count()
        for name in "first_view", "second_view":
            sql, columns = self.derived(0)
            self.schema.append(f"CREATE VIEW {name} AS {sql.replace(':p', '1').replace(':q', '2')}")
            self.twin.both(self.schema[-1])
            self.relations[name] = columns

    def parameters(self):
        return {"p": self.pick(VALUES), "q": self.pick(VALUES)}

    def value(self, scope, exact=False):
        column = self.pick(scope)
        if self.chance(0.7) and (column.is_exact or not exact):
            return column
        forms = ["length({})", "CAST({} AS INT)", "{} || ''", "{} || :q", "{} % 2 IS 1", "typeof({})"]
        if exact or self.chance(0.4):
            return Value(f"({self.pick(forms).format(column.sql)})")
        forms = ["+{}", "({} + 1)", "CAST({} AS TEXT)", "{} COLLATE NOCASE", "{} COLLATE BINARY", "coalesce({}, 1)"]
        return Value(self.pick(forms).format(column.sql), False)

    def link(self, left, right):
        """Mostly an equality, and often of namesakes, which tend to have one type and to be partition keys."""
        one = self.pick(left)
        namesakes = [column for column in right if column.sql[-2:] == one.sql[-2:]]
        pair = [one, self.pick(namesakes)] if namesakes and self.chance(0.6) else [self.value(left), self.value(right)]
        self.random.shuffle(pair)
        return f"{pair[0].sql} {self.pick([*'=' * 12, 'IS', '<', '>=', '!='])} {pair[1].sql}"

    def condition(self, scope, depth):
        if self.chance(0.25):
            form = self.pick(["{} AND {}", "{} AND {}", "({} OR {})", "({} OR {})", "NOT ({} AND {})"])
            return form.format(self.condition(scope, depth), self.condition(scope, 0))
        value = self.value(scope).sql
        if depth and self.chance(0.5):
            negation, (rest, inner) = self.pick(["", "NOT "]), self.subquery(scope, depth - 1)
            forms = [
                f"{value} {negation}IN (SELECT {self.value(inner).sql} {rest})",
                f"{negation}EXISTS (SELECT 1 {rest})",
                f"{value} {self.pick(['=', '<', '>='])} {self.scalar(scope, depth - 1).sql}",
            ]
            return self.pick(forms)
        forms = ["{0} = {1}", "{1} = {0}", "{0} < {1}", "{0} >= {1}", "{0} > {1}", "{0} != {1}", "{0} IN ({1}, {2}, 1)"]
        forms += ["{0} BETWEEN 0 AND {1}", "{0} IS NOT {1}", "{0} IS NULL", "{0} IS NOT NULL", "{0} NOT IN (0, {1})"]
        other = self.value(scope).sql if self.chance(0.2) else self.pick(LITERALS)
        return self.pick(forms).format(value, other, self.pick(LITERALS))

    def subquery(self, outer, depth):
        """Its FROM and WHERE, and its scope."""
        outer = [column for column in outer if column.sql.startswith("r") and "(" not in column.sql]
        tables, scope = self.tables(self.pick([1, 1, 1, 2]), depth)
        terms = [self.link(outer, scope) for _ in range(self.pick([0, 0, 1, 1, 1, 2]) if outer else 0)]
        if self.chance(0.5):
            terms.append(self.condition(scope + outer if self.chance(0.2) else scope, depth))
        return f"FROM {tables}{' WHERE ' if terms else ''}{' AND '.join(terms)}", scope

    def scalar(self, outer, depth):
        rest, scope = self.subquery(outer, depth)
        if self.chance(0.8):
            result = self.aggregate(scope, exact=True)
            return Value(f"(SELECT {result.sql} {rest})", result.is_exact)
        return Value(f"(SELECT {self.value(scope, exact=True).sql} {rest} ORDER BY 1 DESC LIMIT 1)", False)

    def aggregate(self, scope, exact):
        name, distinct = self.pick(["count", "count", "sum", "total", "avg", "min", "max"]), self.chance(0.25)
        picks = name in ("min", "max")
        value = self.value(scope, exact if picks else distinct and name != "count")
        call = "count(*)" if self.chance(0.2) else f"{name}({'DISTINCT ' * distinct}{value.sql})"
        call += f" FILTER (WHERE {self.condition(scope, 0)})" if self.chance(0.2) else ""
        return Value(
            f"round({call})" if exact and name == "avg" else call, name == "count" or (picks and value.is_exact)
        )

    def window(self, scope):
        """Peers get the same value, so their order does not show."""
        call = self.pick(["rank()", "dense_rank()", "count(*)", f"total({self.value(scope).sql})"])
        partition = self.pick(["", f"PARTITION BY {self.value(scope).sql} "])
        return Value(f"{call} OVER ({partition}ORDER BY {self.value(scope).sql})")

    def source(self, depth):
        alias, name = f"r{next(self.numbers)}", self.pick([*self.relations, *"tuv" * 2])
        name = "common" if "common" in self.relations and self.chance(0.5) else name
        columns = self.relations[name]
        if depth and self.chance(0.2):
            sql, columns = self.derived(depth - 1)
            name = f"({sql})"
        return f"{name} AS {alias}", [Value(f"{alias}.{column.sql}", column.is_exact) for column in columns]

    def tables(self, number, depth):
        sql, scope = self.source(depth)
        for _ in range(number - 1):
            (source, columns), join = self.source(depth), self.pick(JOINS)
            if number == 2 and self.chance(0.3):
                forms = [f"{join} {source} USING (a)", f"{join} {source} USING (b, a)", f"NATURAL {join} {source}"]
                sql += " " + self.pick([*forms, f"CROSS JOIN {source}"])
            else:
                on, more = self.link(scope, columns), self.pick([0] * 5 + [1, 2, 2])
                if more:
                    other = self.link(scope, columns) if more == 1 else self.condition(scope + columns, depth)
                    on += f" {self.pick(['AND', 'AND', 'AND', 'OR'])} {other}"
                sql += f" {join} {source} ON {on}"
            scope = scope + columns
        return sql, scope

    def rows_from(self, depth, sizes):
        """FROM and WHERE, and their scope."""
        number = self.pick(sizes)
        if number == 2 and self.chance(0.2):
            (one, left), (other, right) = self.source(depth), self.source(depth)
            tables, scope, terms = f"{one}, {other}", left + right, [self.link(left, right)]
        else:
            (tables, scope), terms = self.tables(number, depth), []
        if tables.endswith(("USING (a)", "USING (b, a)")):
            scope = [*scope, Value("a", False)]
        if self.chance(0.6):
            terms.append(self.condition(scope, depth))
        if self.chance(0.12):
            terms.append(f"{self.pick(scope[:3]).sql} {self.pick(['= 1', '= :p', 'IN (1, 2, :q)'])}")
        return f"FROM {tables}{' WHERE ' if terms else ''}{' AND '.join(terms)}", scope

    def select(self, names, depth, exact, sizes=(1, 1, 2, 2, 2, 3, 4)):
        rest, scope = self.rows_from(depth, sizes)
        shape = self.pick(["plain"] * 5 + ["grouped"] * 4 + ["distinct", "total"])
        if shape in ("plain", "distinct"):
            results = [self.value(scope, exact and shape == "distinct") for _ in names]
            if shape == "plain" and self.chance(0.3):
                results[-1] = self.scalar(scope, depth - 1) if depth and self.chance(0.7) else self.window(scope)
        else:
            keys = [self.value(scope, exact) for _ in range(self.pick([1, 1, 2]) if shape == "grouped" else 0)]
            results = keys + [self.aggregate(scope, exact) for _ in names[len(keys) :]]
            # A column of the same name would hide the alias.
            terms = [
                self.pick([key.sql, str(i + 1), names[i] if names[i] > "w" else key.sql]) for i, key in enumerate(keys)
            ]
            rest += f" GROUP BY {', '.join(terms)}" if keys else ""
            if keys and self.chance(0.4):
                columns = [key for key in keys if key.is_exact and key in scope]
                rest += f" HAVING {self.condition([*columns, Value('count(*)'), self.aggregate(scope, True)], depth)}"
        items = named(results, names)
        return Query(f"SELECT {'DISTINCT ' * (shape == 'distinct')}{items} {rest}", results, shape != "plain"), scope

    def derived(self, depth):
        """A subquery for FROM, a CTE or a view, and its columns."""
        names = ["a", "b", f"c{next(self.numbers)}"]
        if self.chance(0.15):
            # The arms have the same columns, or SQLite would not define their affinity.
            table = self.pick("tuv")
            results = [self.value(self.relations[table], exact=True) for _ in names]
            items = named(results, names)
            arms = [f"SELECT {items} FROM {table} WHERE {self.condition(self.relations[table], 0)}" for _ in "12"]
            sql = self.set_operator().join(arms)
        else:
            (sql, results, *_), _ = self.select(names, depth, exact=True, sizes=(1, 1, 2))
            if all(result.is_exact for result in results) and self.chance(0.2):
                sql += " ORDER BY 2 DESC, 1, 3 LIMIT 7"
        return sql, [Value(name, result.is_exact) for name, result in zip(names, results, strict=True)]

    def set_operator(self):
        return self.pick([" UNION ", " UNION ALL ", " INTERSECT ", " EXCEPT "])

    def ordered(self, query, terms):
        """Sorts by some of `terms`, and then by every result."""
        terms = [term + self.pick(["", "", " COLLATE NOCASE"]) for term in terms if self.chance(0.4)]
        terms += self.random.sample(["1", "x1", "3"], 3)
        order = ", ".join(term + self.pick(["", "", " DESC", " NULLS LAST", " DESC NULLS FIRST"]) for term in terms)
        limit = self.pick(["", " LIMIT 1", " LIMIT 5", " LIMIT 4 OFFSET 2", " LIMIT -1 OFFSET 3"])
        return Query(f"{query.sql} ORDER BY {order}{limit}", query.results, True, True)

    def query(self):
        names, depth, prefix = ["x0", "x1", "x2"], self.pick([0, 1, 1, 2]), ""
        if self.chance(0.2):
            sql, columns = self.derived(0)
            prefix = f"WITH common AS {self.pick(['', '', 'MATERIALIZED '])}({sql}) "
            self.relations["common"] = columns
        query, scope = self.select(names, depth, exact=False)
        terms = [str(i + 1) for i, result in enumerate(query.results) if result.is_exact]
        if self.chance(0.15):
            # An arm must not pick among values that the other arm's collation tells apart.
            arms = [self.select(names, 0, exact=True, sizes=(1, 1, 2))[0].sql for _ in "12"]
            operator = self.set_operator()
            query, terms = Query(operator.join(arms), [], "ALL" not in operator), []
        elif not query.is_loose:
            terms = [self.value(scope).sql for _ in "12"]
        if self.chance(0.35):
            query = self.ordered(query, terms)
        elif self.chance(0.1):
            query = Query(f"SELECT * {self.rows_from(depth, (1, 2, 2))[0]}", [])
        self.relations.pop("common", None)
        is_loose = query.is_loose and not (query.results and all(result.is_exact for result in query.results))
        return query._replace(sql=prefix + query.sql, is_loose=is_loose)

    def rows_to_insert(self):
        return self.select(["x0", "x1", "x2", "x3"], 1, exact=True, sizes=(1, 2))[0]
