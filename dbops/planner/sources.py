"""Binds FROM: tables, views, common table expressions, subqueries and their joins."""

from collections.abc import Sequence

from dbops.model.schema import Table, fold
from dbops.model.system_tables import COLUMNS
from dbops.planner.analysis import Statement
from dbops.planner.expressions import Call, Unplannable, conjuncts
from dbops.planner.phrases import Item, Parentheses, Phrase, clauses, inside, key_at, listed, name_of, nested
from dbops.planner.reader import read
from dbops.planner.scopes import Definition, Scope
from dbops.planner.tree import Bound, Query, Select, Source
from dbops.storage.layout import HIDDEN
from dbops.syntax import barriers, mirrors, rowids
from dbops.syntax.statement import parse

_JOIN_WORDS = ("natural", "left", "right", "full", "outer", "inner", "cross")
_NESTED = "a join in parentheses"
_JSON_COLUMNS = ("key", "value", "type", "atom", "id", "parent", "fullkey", "path")
_MAX_SOURCES, _MAX_VARIABLES = 600, 20_000  # Views on views can double at each level.


class Sources:
    def __init__(self, statement: Statement, bound: Bound) -> None:
        self._statement, self._bound = statement, bound
        self._views: dict[str, Definition] = {}
        self._count = 0  # Of sources, with those of a view counted for each use.
        self.conditions: dict[Source, Phrase] = {}  # Each ON, which can be read only once the aliases are known.

    @staticmethod
    def define(phrase: Phrase, scope: Scope) -> Phrase:
        """Takes a WITH off the phrase."""
        if phrase[0].key != "with":
            return phrase
        at = int(key_at(phrase, 1) == "recursive")
        while phrase[at].key in ("with", "recursive", ",") and (at < 2 or phrase[at].key == ","):
            name, names = name_of(phrase[at + 1]), _column_names(phrase[at + 2])
            at = next(each for each in range(at + 3 + bool(names), len(phrase)) if phrase[each].key == "(") + 1
            scope.definitions[name] = Definition(inside(phrase[at - 1]), names, scope)
        return phrase[at:]

    def add(self, phrase: Phrase, scope: Scope) -> None:
        """Add each source to the scope."""
        words: list[str] = []
        for _, part in clauses(phrase, ",", "join"):
            end = len(part)
            while end > 1 and part[end - 1].key in _JOIN_WORDS and part[end - 2].key not in (".", "as"):
                end -= 1
            pieces = dict(clauses(part[:end], "on", "using"))
            item, *rest = named = clauses(pieces[""], "indexed", "not")[0][1]
            is_plain = scope.sources and not (rest or "natural" in words or "using" in pieces)
            is_nested = is_plain and isinstance(item, Parentheses) and not item.is_query
            for source in self._nested(inside(item), scope) if is_nested else [self._source(named, scope)]:
                source.join = next((word.upper() for word in ("left", "right", "full") if word in words), "INNER")
                if {"left", "right"} <= set(words):
                    source.join = "FULL"
                if "on" in pieces:
                    self.conditions[source] = pieces["on"]
                if "natural" in words:
                    _merge(source, scope.sources, _shared_names(source, scope.sources))
                elif "using" in pieces:
                    _merge(source, scope.sources, _column_names(pieces["using"][0]) or [])
                scope.sources.append(source)
            words = [item.key for item in part[end:]]
        if any(source.merged for source in scope.sources) and Select(scope.sources).is_rigid:
            raise Unplannable("USING with a RIGHT or FULL join")

    def _nested(self, phrase: Phrase, outer: Scope) -> list[Source]:
        """The tables of an inner join in parentheses, each with all its conditions. Those tell which rows matter."""
        scope = Scope(outer.parameters, outer.counts, outer.bind, outer.definitions, outer.outer)
        scope.is_cut_off = outer.is_cut_off
        self.add(phrase, scope)
        is_renamed = any(":" in name for name in self._statement.mentions)  # SQLite calls a second `id` "id:1".
        if is_renamed or any(each.join != "INNER" or each.merged or each.rowid for each in scope.sources):
            raise Unplannable(_NESTED)
        self._bound.obstacle = self._bound.obstacle or _NESTED
        on = [condition for source in scope.sources for condition in source.on]
        for source in scope.sources:
            on += conjuncts(read(self.conditions.pop(source), scope)) if source in self.conditions else []
        for source in scope.sources:
            source.on = list(on)
        return scope.sources

    def _source(self, phrase: Phrase, scope: Scope) -> Source:
        self._count += 1
        if self._count > _MAX_SOURCES or self._bound.variable_count > _MAX_VARIABLES:
            raise Unplannable("its size")
        is_qualified = key_at(phrase, 1) == "."
        first, *rest = phrase[2 * is_qualified :]
        if isinstance(first, Parentheses):
            if not first.is_query:
                raise Unplannable(_NESTED)
            outside = Scope(scope.parameters, scope.counts, scope.bind, scope.definitions, scope.outer)
            return self._derived(name_of(rest[-1]) if rest else "", scope.bind(first.inner, outside), None)
        name = name_of(first)
        alias = name_of(rest[-1]) if rest and rest[-1].key != "(" else name
        if name in scope.definitions and not is_qualified:
            return self._defined(alias, scope.definitions[name], scope)
        if table := self._statement.schema.table(name):
            self._note(name)
            columns = mirrors.visible_columns(table, self._statement.names_node)
            variables = [self._bound.variable(each.name, each.affinity, each.collation) for each in columns]
            return self._with_rowid(Source(alias, [fold(column.name) for column in columns], variables, table), table)
        for view in self._statement.schema.views:
            if fold(view.name) == name:
                self._note(name)
                return self._defined(
                    alias, self._view(name, barriers.definition(self._statement.schema, view), scope), scope
                )
        if name in ("json_each", "json_tree", "jsonb_each", "jsonb_tree") and key_at(rest, 0) == "(":
            for argument in listed(inside(rest[0])):
                read(argument, scope)
            return self._opaque(alias, _JSON_COLUMNS, name)
        if name in COLUMNS:
            return self._opaque(alias, [column.split()[0] for column in COLUMNS[name]], "a system table")
        raise Unplannable(f"the table {name}")

    def _with_rowid(self, source: Source, table: Table) -> Source:
        if not rowids.may_name_rowid(table, self._statement.mentions):
            return source
        if not table.key:
            source.variables.append(self._bound.variable("rowid", "INTEGER", "BINARY"))
        key = [source.variables[at] for at in table.key or [HIDDEN]]
        hashed = Call(rowids.HASH, tuple([piece for each in key for piece in (",", each)][1:]))
        rowid = key[0] if rowids.is_counted(table) else Call("cast", (hashed, "AS", "INTEGER"))
        source.rowid = dict.fromkeys(rowids.rowid_names(table), rowid)
        return source

    def _note(self, name: str) -> None:
        if not any(view.is_being_bound for view in self._views.values()):
            self._bound.named.append(name)

    def _view(self, name: str, sql: str, scope: Scope) -> Definition:
        if name not in self._views:
            phrase = nested(parse(sql).words)
            at = [item.key for item in phrase].index("as")
            outside = Scope(scope.parameters, scope.counts, scope.bind)
            self._views[name] = Definition(phrase[at + 1 :], _column_names(phrase[at - 1]), outside)
        return self._views[name]

    def _defined(self, alias: str, definition: Definition, scope: Scope) -> Source:
        if definition.is_being_bound:
            if definition.names is None:
                raise Unplannable("recursion")
            return self._opaque(alias, definition.names, "recursion")
        if query := definition.shared:
            self._count += definition.size
        else:
            outside = Scope(scope.parameters, scope.counts, scope.bind, definition.scope.definitions, is_cut_off=True)
            definition.is_being_bound, before = True, self._count
            query = scope.bind(definition.body, outside)
            definition.is_being_bound, definition.size = False, self._count - before
            # A plain one is bound anew for each use, so that each can have its own filters.
            definition.shared = None if isinstance(query, Select) and query.is_plain else query
        return self._derived(alias, query, definition.names)

    def _derived(self, alias: str, query: Query, names: list[str] | None) -> Source:
        # SQLite renames a column that is called true or false, or the same as an earlier one.
        names = names or query.names
        names = ["" if name in ("true", "false", *names[:at]) else name for at, name in enumerate(names)]
        pairs = zip(names, query.outputs, strict=True)
        variables = [self._bound.variable(name or each.label, each.affinity, each.collation) for name, each in pairs]
        return Source(alias, names, variables, query=query)

    def _opaque(self, alias: str, names: Sequence[str], obstacle: str) -> Source:
        self._bound.obstacle = self._bound.obstacle or obstacle
        return Source(alias, list(names), [self._bound.variable(name, None, "UNKNOWN") for name in names])


def _shared_names(source: Source, earlier: Sequence[Source]) -> list[str]:
    names = {name for other in earlier for name in other.names}
    if "" in names or "" in source.names:
        raise Unplannable("a NATURAL join of columns without names")
    return [name for name in source.names if name in names]


def _merge(source: Source, earlier: Sequence[Source], names: Sequence[str]) -> None:
    for name in names:
        if not (left := next((other for other in earlier if name in other.names), None)):
            raise Unplannable(f"the name {name}")
        source.on.append((left.variables[left.names.index(name)], "=", source.variables[source.names.index(name)]))
        source.merged.add(name)


def _column_names(item: Item) -> list[str] | None:
    return [name_of(part[0]) for part in listed(item.inner)] if isinstance(item, Parentheses) else None
