"""What a name means at one place in a statement, by SQLite's rules."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from dbops.model.schema import fold
from dbops.planner.expressions import Constant, Expression, Piece, Subquery, Unplannable, calls_in, enclosed
from dbops.planner.phrases import Phrase
from dbops.planner.tree import Query, Source
from dbops.syntax.text import Parameters
from dbops.syntax.words import Word


@dataclass(eq=False)
class Definition:
    """A view, or a common table expression."""

    body: Phrase
    names: list[str] | None
    scope: "Scope"
    shared: Query | None = None
    size: int = 0  # How many sources it has, at any depth.
    is_being_bound: bool = False


@dataclass(eq=False)
class Scope:
    parameters: Parameters
    counts: Collection[str]  # The functions for a connection's counts whose values the statement cannot change.
    bind: Callable[[Phrase, "Scope"], Query]
    definitions: dict[str, Definition] = field(default_factory=dict)
    outer: "Scope | None" = None
    sources: list[Source] = field(default_factory=list)
    aliases: dict[str, Expression] = field(default_factory=dict)
    windows: dict[str, Phrase] = field(default_factory=dict)
    results: dict[str, int] = field(default_factory=dict)  # The places of those that ORDER BY can name.
    is_cut_off: bool = False  # A common table expression is bound without the queries around its use.

    def inner(self) -> "Scope":
        return Scope(self.parameters, self.counts, self.bind, dict(self.definitions), self)

    def column(self, table: str | None, word: Word) -> Piece:
        name, scope, has_derived = fold(word.name), self, False
        while True:
            for source in scope.sources:
                if name in source.names and (source.alias == table or (not table and name not in source.merged)):
                    return source.variables[source.names.index(name)]
                has_derived |= source.table is None
            for source in scope.sources:  # SQLite has accepted the name, so only one can have it.
                if name in source.rowid and table in (None, source.alias):
                    source.uses_rowid = True
                    return source.rowid[name]
            if not table and name in scope.aliases:
                if scope is not self and any(call.is_aggregate for call in calls_in(scope.aliases[name])):
                    raise Unplannable("an aggregate of an outer query")
                return enclosed(scope.aliases[name])
            if scope.outer is None:
                break
            scope = scope.outer
        if scope.is_cut_off and word.text[0] == '"':
            raise Unplannable(f"the name {word.text}")
        if word.key in ("true", "false") and not table:
            return word.key.upper()
        if word.text[0] == '"' and not (table or has_derived):  # SQLite takes it for a string.
            return Constant("'" + word.name.replace("'", "''") + "'")
        raise Unplannable(f"the name {word.text}")

    def subquery(self, phrase: Phrase) -> Subquery:
        query = self.bind(phrase, self)
        return Subquery(query, query.free)
