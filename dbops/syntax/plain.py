"""Recognising plain forms: an INSERT of one row, and an INSERT and an index that compute nothing."""

import re
from typing import NamedTuple

from dbops.model.schema import fold
from dbops.syntax.statement import Parsed
from dbops.syntax.words import Word

_INSERT = r"(?:insert|insert or abort) into \S+ (?:\( [^()]* \) )?values \( (?P<row>\?(?: , \?)*) \)"


class ParameterRow(NamedTuple):
    names: list[str]  # Of the columns, folded. Empty if the statement lists none.
    width: int


def parameter_row(insert: Parsed) -> ParameterRow | None:
    """If it inserts one row that has only a `?` for each value, and aborts on a conflict."""
    outline = " ".join("name" if word.kind == "quoted" else word.key for word in insert.words)
    if not (match := re.fullmatch(_INSERT, outline)):
        return None
    names = [fold(word.name) for word in insert.words if word.depth and word.kind in ("quoted", "bare")]
    return ParameterRow(names, match["row"].count("?"))


class OnlyRow(NamedTuple):
    names: list[str]  # Of the columns, folded. Empty if the statement lists none.
    items: list[list[Word]]


def only_row(insert: Parsed) -> OnlyRow | None:
    """If it has VALUES with one row. It must have no subquery, and SQLite must have accepted it."""
    words = insert.words
    start = next((at for at, word in enumerate(words) if word.key == "values"), 0)
    if not start or words[start - 1].key == "default":
        return None
    end = next(at for at in range(start + 2, len(words)) if not words[at].depth)
    if [word.key for word in words[end + 1 : end + 2]] == [","]:
        return None
    items: list[list[Word]] = [[]]
    for word in words[start + 2 : end]:
        if (word.key, word.depth) == (",", 1):
            items.append([])
        else:
            items[-1].append(word)
    return OnlyRow([fold(word.name) for word in words[:start] if word.depth and word.kind != "sign"], items)


def is_plain_index(index: Parsed) -> bool:
    """It is on columns and is not unique, so it can refuse no row."""
    terms = [word.key if word.kind == "sign" else "name" for word in index.words if word.depth]
    return {"where", "unique"}.isdisjoint(index.mentions) and set(terms[1::2]) <= {","} and terms[-1] == "name"
