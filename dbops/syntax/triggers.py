"""The parts of a trigger, and of the statements in its body. SQLite has accepted them, so they are well formed."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from dbops.model.names import fold, quote
from dbops.syntax.words import Word, split_words

_EVENTS = "insert", "update", "delete"
_VERBS = *_EVENTS, "replace", "select", "values"

Words = Sequence[Word]


class Trigger(NamedTuple):
    event: str  # INSERT, UPDATE or DELETE
    columns: frozenset[str]  # Of UPDATE OF, folded.
    head: str  # Its text up to the WHEN.
    condition: Words
    statements: list[Words]
    body: str  # From BEGIN to END.


class Outline(NamedTuple):
    """What a statement writes, and where it can read."""

    kind: str  # SELECT, INSERT, UPDATE or DELETE
    target: str = ""
    assigned: frozenset[str] = frozenset()  # By an UPDATE or an upsert, folded.
    replaces: bool = False
    query: str = ""  # It uses the tables as the statement does, under the same conditions.
    rest: Words = ()  # Its upserts and RETURNING, which that leaves out.


@lru_cache(maxsize=1024)
def read_trigger(sql: str) -> Trigger:
    words = split_words(sql)
    event, on = _find(words, *_EVENTS), _find(words, "on")
    begin = next(
        at
        for at in range(on + 2, len(words))
        if words[at].key == "begin" and words[at + 1].key in (*_VERBS, "with") and words[at - 1].key != "."
    )
    when = _find(words[:begin], "when")
    return Trigger(
        words[event].key.upper(),
        frozenset([fold(word.name) for word in words[event + 2 : on : 2]]),
        sql[: words[when].start],
        words[when + 1 : begin],
        [part for part in _split(words[begin + 1 : -1], ";") if part],
        sql[words[begin].start : words[-1].end],
    )


def outline(words: Words) -> Outline:
    verb = next(at for at, word in enumerate(words) if _is_verb(words, at) and not word.depth)
    prefix, kind = text_of(words[:verb]), words[verb].key.upper().replace("REPLACE", "INSERT")
    if kind in ("SELECT", "VALUES"):
        return Outline("SELECT", query=text_of(words))
    has_action = words[verb + 1].key == "or"
    replaces = words[verb + 2 * has_action].key == "replace"
    words = words[verb + 1 + 2 * has_action + (kind != "UPDATE") :]
    words = words[2 * (len(words) > 1 and words[1].key == ".") :]
    end = next((at for at in range(1, len(words)) if _starts_rest(words, at)), len(words))
    target, words, rest = words[0].name, words[1:end], words[end:]
    source = f"main.{quote(target)}"
    if kind == "INSERT":
        start = _find(words, "select", "values", "with")
        is_default = words[start - 1].key == "default" and start > 0
        query = (
            ""
            if is_default
            else f"{prefix} SELECT 1 FROM ({text_of(words[start:])})"
            if prefix
            else text_of(words[start:])
        )
        updates = [part[: _find(part, "where", "on", "returning")] for part in _split(rest, "set")[1:]]
        return Outline(kind, target, _assigned(updates), replaces, query, rest)
    if kind == "DELETE":
        return Outline(kind, target, query=f"{prefix} SELECT 1 FROM {source} {text_of(words)}", rest=rest)
    start, where = _find(words, "set"), _find(words, "where")
    tables = _find(words[:where], "from")
    items = [part[_find(part, "=", "==") + 1 :] for part in _split(words[start + 1 : tables], ",")]
    # A row value is no result, but it can be compared with itself.
    results = ", ".join(
        f"{text} IS {text}" if item[0].key == "(" else text for item in items for text in [text_of(item)]
    )
    sources = f"{source} {text_of(words[:start])}" + f", {text_of(words[tables + 1 : where])}" * (tables < where)
    query = f"{prefix} SELECT {results} FROM {sources} {text_of(words[where:])}"
    return Outline(kind, target, _assigned([words[start + 1 : tables]]), replaces, query, rest)


def text_of(words: Words) -> str:
    return " ".join([word.text for word in words])


def has_subquery(words: Words) -> bool:
    return any(word.key == "select" or (word.key == "in" and after.key != "(") for word, after in pairwise(words))


def without_raise(words: Words) -> list[Word]:
    """Outside a trigger, SQLite takes no RAISE. A message stays, since it can be any expression."""
    kept = list(words)
    for at, (word, after) in enumerate(pairwise(words)):
        if word.key == "raise" and after.key == "(":
            kept[at], kept[at + 2] = word._replace(text="coalesce"), words[at + 2]._replace(text="NULL, NULL")
    return kept


def _is_verb(words: Words, at: int) -> bool:
    return words[at].key in _VERBS and (words[at].key != "replace" or words[at + 1].key == "into")


def _starts_rest(words: Words, at: int) -> bool:
    keys = [word.key for word in words[at : at + 3]]
    return not words[at].depth and (
        keys[0] == "returning" or keys in (["on", "conflict", "("], ["on", "conflict", "do"])
    )


def _assigned(clauses: Sequence[Words]) -> frozenset[str]:
    names = [word for clause in clauses for part in _split(clause, ",") for word in part[: _find(part, "=", "==")]]
    return frozenset([fold(word.name) for word in names if word.kind != "sign"])


def _find(words: Words, *keys: str) -> int:
    """The first of these outside all parentheses, or the end."""
    for at, word in enumerate(words):
        if word.key in keys and not word.depth and not (word.key == "from" and at and words[at - 1].key == "distinct"):
            return at
    return len(words)


def _split(words: Words, key: str) -> list[Words]:
    cuts = [-1, *(at for at, word in enumerate(words) if word.key == key and not word.depth), len(words)]
    return [words[start + 1 : end] for start, end in pairwise(cuts)]
