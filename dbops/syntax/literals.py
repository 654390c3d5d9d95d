"""Turns a statement's literals into parameters, wherever they are nothing but values.

Elsewhere a literal's text matters. It names a result's column, counts columns in ORDER BY and GROUP BY, or makes an
expression the same as another, such as an index's. So only these become parameters: the items of VALUES, and outside
results and calls, what is compared or matched with, assigned, added in an assignment, or skipped by OFFSET.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from typing import Any, NamedTuple

import apsw

from dbops.model.caches import MAX_CACHED, MAX_CACHED_CHARACTERS
from dbops.model.keys import calculate
from dbops.model.schema import Schema
from dbops.syntax.statement import Parsed
from dbops.syntax.words import Word, cut_at_values, split_words

_MAX_CHARACTERS, _MAX_LITERALS = 2**15, 1000  # A longer statement seldom comes again.

_COMPARISONS = frozenset(["=", "==", "<", "<=", ">", ">=", "<>", "!=", "between", "like", "glob"])
_OPEN_CLAUSES = frozenset(["from", "where", "having", "set", "values"])
_CLOSED_CLAUSES = frozenset(["select", "with", "returning", "group", "order", "window", "limit"])
_BEFORE_NO_CALL = _OPEN_CLAUSES | {"and", "or", "not", "on", "in", "exists", "join", "as", "materialized", "between"}


class Template(NamedTuple):
    sql: str
    values: Sequence[Any]


class _Role(Enum):
    TEXT = auto()
    ITEM = auto()  # Of a row in VALUES.
    OPERAND = auto()


@dataclass
class _Level:
    """What is between two parentheses, or all of the statement."""

    clause: str
    is_sealed: bool = False  # It is within a call or a closed clause.
    listing: _Role = _Role.TEXT  # Of a literal that stands alone between its commas.
    betweens: int = 0  # That still lack their AND.

    @property
    def is_open(self) -> bool:
        return not self.is_sealed and self.clause not in _CLOSED_CLAUSES

    def inner(self, before: Word) -> "_Level":
        if not self.is_open or (before.kind != "sign" and before.key not in _BEFORE_NO_CALL):
            return _Level("", is_sealed=True)
        if self.clause == "values":
            return _Level("", listing=_Role.ITEM)
        is_list = before.key in _COMPARISONS or before.key == "in"
        return _Level("", listing=_Role.OPERAND if is_list else self.listing if before.key in "(," else _Role.TEXT)


def template_of(schema: Schema, parsed: Parsed) -> Template | None:
    """None if it has no such literal, or has parameters of its own."""
    texts, literals = _cut(parsed.sql)
    roles, of_items = _shape(texts)
    if not roles:
        return None
    try:
        if of_items:
            return Template(of_items, _values(literals))
        pieces, lifted, numbers, indexed = list[str](), list[str](), dict[str, int](), _in_indexes(schema)
        for text, literal, role in zip(texts, literals, roles, strict=False):
            if role is _Role.TEXT or (role is _Role.OPERAND and _must_stay(literal, indexed)):
                pieces += text, literal
                continue
            # The planner sees that equal operands are equal by their numbers.
            number = numbers.setdefault(literal, len(lifted) + 1) if role is _Role.OPERAND else len(lifted) + 1
            lifted += [literal] * (number > len(lifted))
            pieces += text, f"?{number}"
        return Template("".join([*pieces, texts[-1]]), _values(lifted)) if lifted else None
    except (apsw.Error, ValueError):
        return None


def _cut(sql: str) -> tuple[tuple[str, ...], Sequence[str]]:
    """The texts around its literals, and those. Nothing for a statement that is not worth it."""
    if len(sql) > _MAX_CHARACTERS or "\0" in sql:
        return (), ()
    texts, literals = zip(*cut_at_values(sql), strict=True)
    if len(literals) > _MAX_LITERALS or sum(map(len, texts)) > MAX_CACHED_CHARACTERS:
        return (), ()
    count = literals.index("")
    return texts[: count + 1], literals[:count]


@lru_cache(MAX_CACHED)
def _shape(texts: tuple[str, ...]) -> tuple[list[_Role], str | None]:
    """The roles of the literals between these texts, and the template if they are all items."""
    roles = _roles(split_words(" ? ".join(texts))) if len(texts) > 1 else []
    if len(roles) != len(texts) - 1 or set(roles) <= {_Role.TEXT}:
        return [], None
    return roles, "?".join(texts) if set(roles) == {_Role.ITEM} else None


def _roles(words: list[Word]) -> list[_Role]:
    """Of each parameter."""
    edge = Word("", "", "sign", 0, 0)
    words, levels, roles = [edge] * 3 + words + [edge], [_Level("")], []
    ends_between = 0  # Where the latest AND of a BETWEEN is.
    for at in range(3, len(words) - 1):
        word, level = words[at], levels[-1]
        if word.key == "(":
            levels.append(level.inner(words[at - 1]))
        elif word.key == ")" and len(levels) > 1:
            levels.pop()
        elif word.key in _CLOSED_CLAUSES or (word.key in _OPEN_CLAUSES and not _is_comparing(words, at)):
            level.clause, level.listing = word.key, _Role.TEXT
        elif word.key == "between" or (word.key == "and" and level.betweens):
            level.betweens += 1 if word.key == "between" else -1
            ends_between = at
        elif word.kind == "parameter":
            roles.append(_role(level, words[at - 3 : at + 2], is_bound=ends_between == at - 1))
    return roles


def _is_comparing(words: list[Word], at: int) -> bool:
    return words[at - 1].key == "distinct"  # IS DISTINCT FROM


def _role(level: _Level, around: list[Word], *, is_bound: bool) -> _Role:
    """`around` has three words before it, and one after."""
    start, operand, before, _, after = around
    if after.kind not in ("sign", "bare") or after.key == "." or level.is_sealed:
        return _Role.TEXT
    if level.clause == "limit" and before.key == "offset":
        return _Role.OPERAND
    if not level.is_open:
        return _Role.TEXT
    if before.key in ("(", ",") and after.key in (",", ")"):
        return level.listing
    is_column = start.key in ("=", ".") and operand.kind in ("bare", "quoted") and operand.key not in ("not", "case")
    is_step = level.clause == "set" and is_column and before.key in ("+", "-", "*", "/", "||")
    return _Role.OPERAND if is_bound or is_step or before.key in _COMPARISONS else _Role.TEXT


def _must_stay(literal: str, indexed: frozenset[Any]) -> bool:
    return literal[0] in "nNur" or (bool(indexed) and _values([literal.lstrip("-")])[0] in indexed)


@lru_cache(maxsize=4)
def _in_indexes(schema: Schema) -> frozenset[Any]:
    """An index on an expression, or on some rows, serves only a statement that spells these as it does."""
    return frozenset().union(*[_in_index(sql) for table in schema.tables for _, sql in table.indexes])


@lru_cache(maxsize=4096)
def _in_index(sql: str) -> frozenset[Any]:
    literals = [literal.lstrip("-") for _, literal in cut_at_values(sql)]
    return frozenset(_values([each for each in literals if each and each[0] not in "nNur"]))


def _values(literals: Sequence[str]) -> list[Any]:
    return [int(each) if each.isdigit() and len(each) < 19 else _value(each) for each in literals]


def _value(literal: str) -> Any:
    if literal[0] == "'":
        return literal[1:-1].replace("''", "'")
    if literal[0] in "nN":
        return None
    if literal[0] in "xX":
        return bytes.fromhex(literal[2:-1])
    return calculate(f"SELECT {literal}")[0][0]  # Python would round some fractions otherwise.
