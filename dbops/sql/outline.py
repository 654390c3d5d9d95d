"""Where the clauses of a statement lie, so that slices of its text can run at the data.

Only the outermost level is cut up, and only of a statement that SQLite has accepted. No text is ever generated from a
tree: a slice means what it meant in place.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

from dbops.sql.analysis import Statement
from dbops.sql.schema import fold, quote
from dbops.sql.text import unquote

_CLAUSES = ("FROM", "SET", "WHERE", "GROUP BY", "HAVING", "RETURNING", "ORDER BY", "LIMIT")
_BEYOND = ("UNION", "INTERSECT", "EXCEPT", "WINDOW")
_JOIN_WORDS = ("NATURAL", "LEFT", "RIGHT", "FULL", "OUTER", "INNER", "CROSS")
_PAIRS = {"GROUP_BY": "GROUP BY", "ORDER_BY": "ORDER BY"}
_LITERALS = ("NUMBER", "STRING", "HEX_STRING")


class Token(NamedTuple):
    text: str  # As it can stand elsewhere: a parameter has its number, and a quoted name cannot turn into a string.
    word: str  # A keyword or an operator, in capitals. Empty for a quoted name, a literal or a parameter.
    name: str | None  # Folded, if it may be a name.
    is_constant: bool
    start: int
    end: int
    depth: int  # Of parentheses, which count as outside themselves.


Span: TypeAlias = Sequence[Token]


class Source(NamedTuple):
    """A table or view that FROM names."""

    name: str
    alias: str
    is_optional: bool  # An outer join may put NULLs in its place.
    is_alone: bool


def text_of(span: Span) -> str:
    gaps = ["", *("" if left.end == right.start else " " for left, right in itertools.pairwise(span))]
    return "".join(gap + token.text for gap, token in zip(gaps, span, strict=False))


def split(span: Span, *separators: str) -> list[Span]:
    parts: list[list[Token]] = [[]]
    for token in span:
        if token.depth == span[0].depth and token.word in separators:
            parts.append([])
        else:
            parts[-1].append(token)
    return list(parts)


def closing(span: Span, opening: int) -> int:
    return next(at for at in range(opening + 1, len(span)) if span[at].depth == span[opening].depth)


def is_enclosed(span: Span) -> bool:
    return len(span) > 2 and span[0].word == "(" and closing(span, 0) == len(span) - 1


def has_subquery(span: Span) -> bool:
    words = [token.word for token in span]
    in_table = any(word == "IN" and after != "(" for word, after in itertools.pairwise(words))
    return in_table or "SELECT" in words or "VALUES" in words


def calls(span: Span) -> Iterator[tuple[int, str]]:
    """The place and the name of all that may be a call."""
    for at, token in enumerate(span[:-1]):
        if token.name and span[at + 1].word == "(":
            yield at, token.name


def conjuncts(span: Span) -> list[Span]:
    """Conditions that all hold exactly when this one does."""
    if is_enclosed(span) and span[1].word not in ("SELECT", "VALUES", "WITH"):
        return conjuncts(span[1:-1])
    words = [token.word for token in span if token.depth == span[0].depth]
    if "CASE" in words and words.count("CASE") != words.count("END"):  # A column is named `end`.
        return [span]
    parts: list[list[Token]] = [[]]
    cases = betweens = 0
    for token in span:
        word = token.word if token.depth == span[0].depth else ""
        cases += (word == "CASE") - (word == "END" and cases > 0)
        if not cases:
            if word == "OR":
                return [span]
            if word == "AND" and not betweens:
                parts.append([])
                continue
            betweens += (word == "BETWEEN") - (word == "AND")
        parts[-1].append(token)
    return [span] if len(parts) == 1 else [found for part in parts for found in conjuncts(part)]


def outline(statement: Statement) -> dict[str, Span]:
    """The clauses of a simple SELECT, an UPDATE or a DELETE, by their keywords. Empty for any other statement."""
    tokens = _tokens(statement)
    if not tokens or tokens[0].word != statement.kind:
        return {}
    clause: list[Token] = []
    clauses: dict[str, Span] = {statement.kind: clause}
    for before, token in itertools.pairwise(tokens):
        word = token.word if token.depth == 0 else ""
        if word in _BEYOND:
            return {}
        if word in _CLAUSES and before.word != "DISTINCT":
            clause = clauses[word] = []
        elif word != ";":
            clause.append(token)
    return clauses


def sources(clauses: dict[str, Span]) -> list[Source]:
    if "UPDATE" in clauses:
        span = clauses["UPDATE"]
        target = _source(span[2:] if span[0].word == "OR" else span, is_optional=False, is_alone="FROM" not in clauses)
        return [target] if target else []
    span = clauses.get("FROM", ())
    words = [token.word for token in span if token.depth == 0]
    if not span or "RIGHT" in words or "FULL" in words:
        return []
    parts = split(span, ",", "JOIN")
    found = []
    for at, part in enumerate(parts):
        is_optional = at > 0 and any(token.word == "LEFT" for token in parts[at - 1][-3:])
        # An unqualified column of USING is the left table's, whose value may be equal and yet not the same.
        if at == 0 or not ("USING" in words or "NATURAL" in words):
            found.append(_source(split(part, "ON", "USING", *_JOIN_WORDS)[0], is_optional, len(parts) == 1))
    return [source for source in found if source]


def _source(span: Span, is_optional: bool, is_alone: bool) -> Source | None:
    names = [token.name for token in span if token.word != "AS"]
    if len(names) in (1, 2) and names[0] and names[-1]:
        return Source(names[0], names[-1], is_optional, is_alone)
    return None


def load_tokenizer() -> None:
    import sqlglot.dialects.sqlite  # noqa: F401


def _tokens(statement: Statement) -> list[Token]:
    from sqlglot.dialects.sqlite import SQLite
    from sqlglot.errors import SqlglotError

    sql, places = statement.sql, statement.parameters.places
    try:
        found = SQLite().tokenize(sql)
    except SqlglotError:
        return []
    tokens: list[Token] = []
    depth = 0
    for token in found:
        start, end, kind = token.start, token.end + 1, token.token_type.name
        text = sql[start:end]
        if tokens and start < tokens[-1].end:  # sqlglot cuts parameters into pieces.
            if end > tokens[-1].end:
                return []
        elif start in places:
            end, number = places[start]
            tokens.append(Token(f"?{number}", "", None, True, start, end, depth))
        elif kind == "IDENTIFIER":
            tokens.append(Token(quote(unquote(text)), "", fold(unquote(text)), False, start, end, depth))
        elif kind in _LITERALS:
            tokens.append(Token(text, "", None, True, start, end, depth))
        else:
            word = (
                kind.replace("_", " ") if kind in ("GROUP_BY", "ORDER_BY") else text.upper() if text.isascii() else ""
            )
            name = fold(text) if text.isidentifier() or "$" in text or not text.isascii() else None
            depth -= word == ")"
            tokens.append(Token(text, word, name, word == "NULL", start, end, depth))
            depth += word == "("
    return tokens
