"""Reads an expression. All that it must know is whether an operand or an operator comes next."""

from collections.abc import Callable, Iterable
from functools import cache

from dbops.model.connection_state import COUNTS
from dbops.model.keys import calculate
from dbops.planner.expressions import (
    Call,
    Collate,
    Constant,
    Expression,
    Nest,
    Piece,
    Subquery,
    Unplannable,
    Variable,
    calls_in,
    split,
    walk,
)
from dbops.planner.phrases import Item, Parentheses, Phrase, clauses, inside, key_at, listed, name_of
from dbops.planner.scopes import Scope
from dbops.planner.tree import FIRST_ROW, Select, Term
from dbops.syntax.ambient import CURRENT, DATE_FUNCTIONS, SUBSECOND, places_of_time
from dbops.syntax.definitions import affinity_named
from dbops.syntax.words import Word
from elements.state.sql_functions import SQL_FUNCTIONS

_BINARY = ("and", "or", "is", "in", "like", "glob", "match", "regexp", "between", "escape")
_FRAMES = ("rows", "range", "groups")
_OWN_CLOCK = ("'localtime'", "'utc'", "'now'")  # A 'now' that is a whole argument has become a parameter.


@cache
def _aggregate_names() -> frozenset[str]:
    query = "SELECT name FROM pragma_function_list WHERE type != 's'"
    return frozenset(name for (name,) in calculate(query))


def is_stable(*expressions: Expression) -> bool:
    """Whether they give the same on any node, and each time."""
    return not any(_varies(call.name) or _reads_clock(call) for call in calls_in(*expressions))


def _varies(function: str) -> bool:
    own = SQL_FUNCTIONS.get(function)
    return not own.is_deterministic if own else function in COUNTS or function.startswith(("random", "sqlite_"))


def _reads_clock(call: Call) -> bool:
    return call.name in DATE_FUNCTIONS and any(_is_text(piece, *_OWN_CLOCK) for piece in walk(call.arguments))


def _is_text(piece: Piece, *texts: str) -> bool:
    return isinstance(piece, Constant) and piece.text.lower() in texts


def read(phrase: Phrase, scope: Scope) -> Expression:
    expression, rest = read_start(phrase, scope)
    if rest:
        raise Unplannable("its syntax")
    return expression


def read_start(phrase: Phrase, scope: Scope) -> tuple[Expression, Phrase]:
    """The expression that the phrase starts with, and the rest."""
    reader = _Reader(phrase, scope)
    return reader.expression(), phrase[reader.at :]


def read_term(phrase: Phrase, read_body: Callable[[Phrase], Expression]) -> Term:
    nulls = key_at(phrase, len(phrase) - 1) if key_at(phrase, len(phrase) - 2) == "nulls" else ""
    phrase = phrase[:-2] if nulls in ("first", "last") else phrase
    has_direction = len(phrase) > 1 and phrase[-1].key in ("asc", "desc") and phrase[-2].kind != "sign"
    is_descending = has_direction and phrase[-1].key == "desc"
    body = read_body(phrase[:-1] if has_direction else phrase)
    return Term(body, is_descending, nulls == "first" if nulls in ("first", "last") else not is_descending)


def term_pieces(term: Term) -> Expression:
    nulls = ("NULLS FIRST" if term.has_nulls_first else "NULLS LAST",) * (term.has_nulls_first == term.is_descending)
    return *term.expression, *("DESC",) * term.is_descending, *nulls


def _for_exists(operand: Piece) -> Piece:
    """Its results do not matter, so they need not travel."""
    assert isinstance(operand, Subquery)
    select = operand.query
    if select.limit == FIRST_ROW:
        select.limit = None
    if isinstance(select, Select) and not (select.is_grouped or select.limit or select.has_window):
        select.items, select.outputs = [(Constant("1"),)], select.outputs[:1]
        select.order, select.is_distinct = [], False
    return Subquery(select, select.free)


def _without_parentheses(operand: Piece) -> Piece:
    """Django puts them round each column of an outer query."""
    match operand:
        case Nest((Variable() as variable,)):
            return variable
    return operand


def _lists_constants(row: Phrase) -> bool:
    """Whether it is a row value of nothing else."""
    fields = listed(row[0].inner) if len(row) == 1 and isinstance(row[0], Parentheses) else []
    return len(fields) > 1 and all(len(each) == 1 and _is_constant(each[0]) for each in fields)


def _is_constant(item: Item) -> bool:
    return item.kind in ("parameter", "literal") or (isinstance(item, Word) and item.text[0] == "'")


def _with_commas(expressions: Iterable[Expression]) -> Expression:
    return tuple([piece for expression in expressions for piece in (",", *expression)])[1:]


class _Reader:
    def __init__(self, phrase: Phrase, scope: Scope) -> None:
        self._phrase, self._scope, self.at = phrase, scope, 0

    def _key(self, ahead: int = 0) -> str:
        return key_at(self._phrase, self.at + ahead)

    def _accept(self, *keys: str) -> list[str]:
        if self._key() not in keys:
            return []
        self.at += 1
        return [self._key(-1).upper()]

    def expression(self) -> Expression:
        pieces: list[Piece] = []
        while True:
            while prefix := self._accept("not", "exists", "+", "~") or (not self._is_negative() and self._accept("-")):
                pieces += prefix
            if pieces[-1:] == ["IN"] and self._key() != "(":
                raise Unplannable("IN with the name of a table")
            operand = self._set() if pieces[-1:] == ["IN"] else _without_parentheses(self._operand())
            pieces.append(_for_exists(operand) if pieces[-1:] == ["EXISTS"] else operand)
            if not self._operator(pieces):
                return tuple(pieces)

    def _is_negative(self) -> bool:
        return self._key() == "-" and self._key(1)[:1].isdigit()

    def _operator(self, pieces: list[Piece]) -> bool:
        """Takes what may follow an operand. Returns whether another operand must come."""
        while self.at < len(self._phrase):
            if self._accept("collate"):
                pieces.append(Collate(name_of(self._phrase[self.at]).upper()))
                self.at += 1
            elif suffix := self._accept("isnull", "notnull", "not") or (pieces[-1] == "NOT" and self._accept("null")):
                pieces += suffix
            elif self._key() in _BINARY or (self._phrase[self.at].kind == "sign" and self._key() != ","):
                pieces += ["="] if self._accept("==") else self._accept(self._key())
                if pieces[-1] == "IS":
                    pieces += [*self._accept("not"), *self._accept("distinct"), *self._accept("from")]
                return True
            else:
                break
        return False

    def _set(self) -> Piece:
        """What follows IN. To SQLite, a list of row values is short for VALUES."""
        inner = inside(self._phrase[self.at])
        if key_at(inner, 0) != "values" or not all(map(_lists_constants, listed(inner[1:]))):
            return self._operand()
        self.at += 1
        return Nest(self._list(inner[1:]))

    def _operand(self) -> Piece:
        sign = "-" * bool(self._accept("-"))
        item = self._phrase[self.at]
        self.at += 1
        if isinstance(item, Parentheses):
            return self._scope.subquery(item.inner) if item.is_query else Nest(self._list(item.inner))
        if item.kind == "parameter":
            return Constant(f"?{self._scope.parameters.places[item.start][1]}")
        if item.kind == "literal" or item.key == "null" or (item.text[0] == "'" and self._key() != "."):
            return Constant(sign + item.text)
        if item.key == "case":
            return self._case()
        if item.key in CURRENT:
            return Call(CURRENT[item.key], (self._now(),))
        if self._key() == "(" and name_of(item) in self._scope.counts:  # Parameters too, after the time.
            self.at += 1
            return Constant(f"?{len(self._scope.parameters.names) + 2 + COUNTS.index(name_of(item))}")
        if self._key() == "(":
            return self._call(name_of(item))
        table = None
        while self._accept("."):
            table, item = name_of(item), self._phrase[self.at]
            self.at += 1
        assert isinstance(item, Word)
        return self._scope.column(table, item)

    def _now(self) -> Constant:
        """The statement's time is one more parameter, so that every node sees the same."""
        return Constant(f"?{len(self._scope.parameters.names) + 1}")

    def _list(self, phrase: Phrase) -> Expression:
        return _with_commas(read(part, self._scope) for part in listed(phrase)) if phrase else ()

    def _case(self) -> Nest:
        pieces: list[Piece] = ["CASE", *self._accept("when"), *self.expression()]
        while keyword := self._accept("when", "then", "else"):
            pieces += [*keyword, *self.expression()]
        return Nest((*pieces, *self._accept("end")))

    def _call(self, name: str) -> Call:
        inner = inside(self._phrase[self.at])
        self.at += 1
        if name == "cast":
            operand, rest = read_start(inner, self._scope)
            declared = " ".join(item.key for item in rest[1:])
            return Call(name, (*operand, "AS", affinity_named(declared or "numeric")))
        if not name.isidentifier():
            raise Unplannable("its syntax")
        arguments = self._arguments(name, inner)
        condition = window = None
        if (self._key(), self._key(1)) == ("filter", "("):
            condition = read(inside(self._phrase[self.at + 1])[1:], self._scope)
            self.at += 2
        if self._key() == "over" and self._key(1):
            window = self._window(self._phrase[self.at + 1 : self.at + 2])
            self.at += 2
        is_aggregate = SQL_FUNCTIONS[name].is_aggregate if name in SQL_FUNCTIONS else name in _aggregate_names()
        is_aggregate &= not (name in ("min", "max") and "," in arguments)
        return Call(name, arguments, condition, window, is_aggregate and window is None)

    def _arguments(self, name: str, inner: Phrase) -> Expression:
        if key_at(inner, 0) == "*":
            return ("*",)
        if any(item.key == "order" for item in inner):
            raise Unplannable("ORDER BY inside an aggregate")
        if key_at(inner, 0) in ("distinct", "all"):
            return inner[0].key.upper(), *self._list(inner[1:])
        arguments = self._list(inner)
        if name not in DATE_FUNCTIONS:
            return arguments
        parts = split(arguments, ",") if arguments else []
        for at in places_of_time(name):
            if len(parts) == at or (len(parts[at]) == 1 and _is_text(parts[at][0], "'now'")):
                parts[at : at + 1] = [(self._now(),)]
            elif len(parts[at]) == 1 and _is_text(parts[at][0], *(f"'{word}'" for word in SUBSECOND)):
                parts[at : at + (name == "timediff")] = [(self._now(),)]
        return _with_commas(parts)

    def _window(self, phrase: Phrase) -> Expression:
        """`phrase` is a window's name, or its definition in parentheses."""
        inner = phrase[0].inner if isinstance(phrase[0], Parentheses) else phrase
        pieces: list[Piece] = []
        if key_at(inner, 0) not in ("", "partition", "order", *_FRAMES):
            pieces, inner = list(self._window(self._scope.windows[name_of(inner[0])])), inner[1:]
        parts = clauses(inner, "partition", "order", *_FRAMES)
        for keyword, rest in parts[1:]:
            if len(rest) < 2:
                raise Unplannable("a keyword as a name in a window")
            if keyword == "partition":
                pieces += ["PARTITION BY", *self._list(rest[1:])]
            elif keyword == "order":
                terms = [read_term(part, lambda body: read(body, self._scope)) for part in listed(rest[1:])]
                pieces += ["ORDER BY", *_with_commas(map(term_pieces, terms))]
            else:
                frame = [item.key.upper() if item.kind == "bare" else read([item], self._scope)[0] for item in rest]
                pieces += [keyword.upper(), *frame]
        return tuple(pieces)
