"""Makes a tree of a statement that SQLite has accepted."""

from collections.abc import Iterator

from dbops.model.connection_state import COUNTS
from dbops.model.schema import fold
from dbops.planner.analysis import Statement
from dbops.planner.expressions import (
    Collate,
    Constant,
    Expression,
    Nest,
    Unplannable,
    affinity_of,
    as_variable,
    calls_in,
    collation_of,
    conjuncts,
    enclosed,
    subqueries_in,
    unwrapped,
    variables_in,
    walk,
)
from dbops.planner.phrases import Parentheses, Phrase, clauses, inside, key_at, listed, name_of, nested
from dbops.planner.reader import is_stable, read, read_start, read_term
from dbops.planner.rewrites import rewrite
from dbops.planner.scopes import Scope
from dbops.planner.sources import Sources
from dbops.planner.subtypes import loses_json
from dbops.planner.tree import Bound, Compound, Limit, Query, Select

_MAX_CHARACTERS = 100_000  # Beyond that, planning would hold up the node for longer than it could save.
_OPERATORS = ("union", "intersect", "except")


def bind(statement: Statement) -> Bound:
    """If the text is beyond it, the result has an obstacle and no selects."""
    try:
        if len(statement.sql) > _MAX_CHARACTERS:
            raise Unplannable("its length")
        bound = _Binder(statement).statement()
    except Unplannable as obstacle:
        return Bound(obstacle=str(obstacle))
    except (LookupError, RecursionError):
        return Bound(obstacle="its syntax")
    if not {table.name for table in bound.tables} >= statement.reads.keys():
        return Bound(obstacle="its syntax")
    if not bound.obstacle and loses_json(bound):
        bound.obstacle = "JSON that passes from one query or aggregate to a JSON function"
    rewrite(bound)
    return bound


class _Binder:
    def __init__(self, statement: Statement) -> None:
        self._statement, self._bound = statement, Bound()
        self._sources = Sources(statement, self._bound)
        self._depth = 0

    def statement(self) -> Bound:
        counts = {"SELECT": COUNTS, "INSERT": ()}.get(self._statement.kind, ("last_insert_rowid",))
        scope = Scope(self._statement.parameters, counts, self._query)
        phrase = self._sources.define(nested(self._statement.parsed.words), scope)
        if self._statement.kind == "INSERT":
            phrase = phrase[next(at for at, item in enumerate(phrase) if item.key in ("select", "with", "values")) :]
            if any(any(_subqueries(part)) for _, part in clauses(phrase, "conflict", "returning")[1:]):
                raise Unplannable("a subquery after the rows of an INSERT")  # Its use of a table would go unseen.
        if self._statement.kind in ("SELECT", "INSERT"):
            self._bound.query = self._query(phrase, scope)
            self._bound.end = clauses(phrase, "limit")[0][1][-1].end
        else:
            self._write(phrase, scope)
        return self._bound

    def _object(self, obstacle: str) -> None:
        self._bound.obstacle = self._bound.obstacle or obstacle

    def _write(self, phrase: Phrase, scope: Scope) -> None:
        """An UPDATE or a DELETE reads what a SELECT from its target would."""
        parts = dict(clauses(phrase[1:], "set", "from", "where", "returning", "order", "limit"))
        target = parts[""][2 * (key_at(phrase, 1) == "or") :] if "set" in parts else parts.pop("from")
        select = self._with_sources(scope, target, *([parts["from"]] if "from" in parts else []))
        if not select.sources[0].table:
            raise Unplannable("a WITH that hides its target")
        self._depth, self._bound.target = 1, select.sources[0]
        self._conditions(select, parts, scope)
        for keyword in ("set", "returning", "order", "limit"):
            for inner in _subqueries(parts.get(keyword, ())):
                self._query(inner, scope)

    def _query(self, phrase: Phrase, outer: Scope) -> Query:
        self._depth += 1
        base = outer.inner()
        ending = dict(clauses(self._sources.define(phrase, base), "order", "limit"))
        parts = clauses(ending[""], *_OPERATORS)
        scopes = [base.inner() for _ in parts]
        arms = [self._select(arm[key_at(arm, 0) == "all" :], at) for (_, arm), at in zip(parts, scopes, strict=True)]
        operators = [keyword.upper() + " ALL" * (key_at(arm, 0) == "all") for keyword, arm in parts[1:]]
        query = self._compound(arms, operators, "order" in ending) if operators else arms[0]
        for part in listed(ending["order"][1:]) if "order" in ending else ():
            query.order.append(read_term(part, lambda body: self._ordering(body, query, scopes[0])))
        if "limit" in ending:
            query.limit = self._limit(ending["limit"], base)
        if isinstance(query, Select):
            query.order = [term for term in query.order if not _is_constant(term.expression)]
        for arm in arms:
            self._check(arm)
        self._depth -= 1
        return query

    def _with_sources(self, scope: Scope, *phrases: Phrase) -> Select:
        select = Select(scope.sources)
        for phrase in phrases:
            self._sources.add(phrase, scope)
        self._bound.selects.append(select)
        return select

    def _select(self, phrase: Phrase, scope: Scope) -> Select:
        if phrase[0].key == "values":
            self._object("VALUES")
            rows = [[read(item, scope) for item in listed(inside(row[0]))] for row in listed(phrase[1:])]
            names = [f"column{at}" for at in range(1, len(rows[0]) + 1)]
            return self._with_outputs(Select(items=rows[0], names=names))
        parts = dict(clauses(phrase[1:], "from", "where", "group", "having", "window"))
        select = self._with_sources(scope, *([parts["from"]] if "from" in parts else []))
        scope.windows = {name_of(each[0]): each[2:] for each in listed(parts["window"])} if "window" in parts else {}
        results = parts[""]
        select.is_distinct = results[0].key == "distinct"
        aliases: dict[str, Expression] = {}
        for result in listed(results[results[0].key in ("distinct", "all") :]):
            for name, item, is_alias in self._items(result, scope):
                if is_alias or result[-1].key == "*":
                    scope.results.setdefault(name, len(select.items))
                select.names.append(name)
                select.items.append(item)
                if is_alias:
                    aliases.setdefault(name, item)
        scope.aliases = aliases
        self._conditions(select, parts, scope)
        for part in listed(parts["group"][1:]) if "group" in parts else ():
            term = self._numbered(read(part, scope), select.items, part)
            select.group.append((Constant("NULL"),) if _is_constant(term) else term)
        select.having = conjuncts(read(parts["having"], scope)) if "having" in parts else []
        return self._with_outputs(select)

    def _conditions(self, select: Select, parts: dict[str, Phrase], scope: Scope) -> None:
        select.where = conjuncts(read(parts["where"], scope)) if "where" in parts else []
        for source in select.sources:
            if phrase := self._sources.conditions.pop(source, None):
                source.on += conjuncts(read(phrase, scope))
            if source.join == "INNER" and not select.is_rigid:
                select.where, source.on = select.where + source.on, []

    @staticmethod
    def _items(phrase: Phrase, scope: Scope) -> Iterator[tuple[str, Expression, bool]]:
        """Each with its name, and whether that is an alias."""
        if phrase[-1].key == "*":
            table = name_of(phrase[0]) if len(phrase) > 1 else None
            for source in scope.sources:
                for name, variable in zip(source.names, source.variables, strict=False):
                    if source.alias == table or (not table and name not in source.merged):
                        yield name, (variable,), False
            return
        item, rest = read_start(phrase, scope)
        if len(rest) > 1 + (key_at(rest, 0) == "as"):
            raise Unplannable("its syntax")
        column = as_variable(_without_collate(item))
        is_rowid = len(item) == 1 and any(source.rowid.get(phrase[-1].key) == item[0] for source in scope.sources)
        name = name_of(phrase[-1]) if rest or is_rowid else fold(column.label) if column else ""
        yield name, item, bool(rest)

    def _with_outputs(self, select: Select) -> Select:
        for name, item in zip(select.names, select.items, strict=True):
            affinity, collation = None, None
            try:
                affinity, collation = affinity_of(item) if self._depth > 1 else None, collation_of(item)
            except Unplannable as obstacle:
                self._object(str(obstacle))
            if affinity == "NUMERIC" and not as_variable(item):  # Storing would change it.
                self._object("CAST AS NUMERIC in a subquery's result")
            select.outputs.append(self._bound.variable(name or "a result", affinity, collation))
        return select

    def _compound(self, arms: list[Select], operators: list[str], is_ordered: bool) -> Compound:
        outputs, is_compared = [], is_ordered or self._depth > 1 or set(operators) != {"UNION ALL"}
        for at, first in enumerate(arms[0].outputs):
            others = [arm.outputs[at] for arm in arms]
            # A result that is no column and has no COLLATE takes the collation of the other arms.
            is_mixed = any(
                other.collation != first.collation and (other.collation != "BINARY" or as_variable(arm.items[at]))
                for arm, other in zip(arms, others, strict=True)
            )
            if (is_mixed and is_compared) or any(other.affinity != first.affinity for other in others):
                self._object("a set operation on columns of different affinities or collations")
            for other in others:
                other.collation = first.collation
            outputs.append(self._bound.variable(first.label, first.affinity, first.collation))
        return Compound(arms, operators, outputs, arms[0].names)

    def _ordering(self, phrase: Phrase, query: Query, scope: Scope) -> Expression:
        """An alias comes before a column here, and in a compound only results can be named."""
        has_collate = key_at(phrase, len(phrase) - 2) == "collate"
        collate = (Collate(name_of(phrase[-1]).upper()),) if has_collate else ()
        bare = phrase[:-2] if has_collate else phrase
        while len(bare) == 1 and isinstance(bare[0], Parentheses) and not bare[0].is_query:
            bare = bare[0].inner
        is_name = len(bare) == 1 and bare[0].kind in ("bare", "quoted") and bare[0].key[0] != "'"
        name = name_of(bare[0]) if is_name else ""
        at = scope.results.get(name) if name else None
        if isinstance(query, Select):
            if at is None:
                return self._numbered(read(phrase, scope), query.items, phrase)
            return (enclosed(query.items[at]), *collate) if collate else query.items[at]
        if at is not None:
            return query.outputs[at], *collate
        if name and query.names.count(name) == 1:
            return query.outputs[query.names.index(name)], *collate
        if len(bare) == 1 and bare[0].key.isdecimal():
            return query.outputs[int(bare[0].key) - 1], *collate
        self._object("ORDER BY an expression after a set operation")
        return (query.outputs[0],)

    def _numbered(self, term: Expression, items: list[Expression], phrase: Phrase) -> Expression:
        """A number stands for a result."""
        number = phrase[0].key
        if number.isdecimal() and _without_collate(term) == (Constant(number),):
            item = items[int(number) - 1]
            return (enclosed(item), *term[1:]) if term[1:] else item
        if _is_constant(term) and phrase[0].key != "null":
            self._object("a constant in GROUP BY or ORDER BY")
        return term

    def _limit(self, phrase: Phrase, scope: Scope) -> Limit:
        count, rest = read_start(phrase, scope)
        other = read(rest[1:], scope) if rest else (Constant("0"),)
        if subqueries_in(count, other) or not is_stable(count, other):
            self._object("a LIMIT that is not constant")
        return Limit(other, count) if key_at(rest, 0) == "," else Limit(count, other)

    def _check(self, select: Select) -> None:
        expressions = select.expressions
        if not is_stable(*expressions):
            self._object("a function that differs from node to node")
        for call in calls_in(*expressions):
            used = variables_in((call,))
            if call.is_aggregate and (used and used.isdisjoint(select.own)):
                self._object("an aggregate of an outer query")
        for subquery in subqueries_in(*expressions):
            arms = subquery.query.arms if isinstance(subquery.query, Compound) else [subquery.query]
            if any(isinstance(piece, Collate) for arm in arms for item in arm.items for piece in walk(item)):
                self._object("COLLATE in a subquery's result")
        outside = [piece for item in select.items for piece in walk(item, enters_aggregates=False)]
        # SQLite drops an aggregate from `count(*) AND 0`, and the query then no longer aggregates.
        is_folded = Nest(()) in outside or ("AND" in outside and (Constant("0") in outside or "FALSE" in outside))
        if is_folded and select.is_grouped and not select.group:
            self._object("an aggregate in a constant condition")


def _without_collate(expression: Expression) -> Expression:
    expression = unwrapped(expression)
    while isinstance(expression[-1], Collate):
        expression = unwrapped(expression[:-1])
    return expression


def _is_constant(expression: Expression) -> bool:
    """SQLite might take it for the number of a result."""
    return all(isinstance(piece, str | Constant | Collate | Nest) for piece in walk(expression))


def _subqueries(phrase: Phrase) -> Iterator[Phrase]:
    for at, item in enumerate(phrase):
        if item.key == "in" and key_at(phrase, at + 1) != "(":
            raise Unplannable("IN with the name of a table")
        if isinstance(item, Parentheses):
            yield from [item.inner] if item.is_query else _subqueries(item.inner)
