"""Recognising an INSERT and an index that compute nothing."""

import re
from typing import NamedTuple

from dbops.model.schema import fold
from dbops.syntax.statement import Parsed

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


def is_plain_index(index: Parsed) -> bool:
    """It is on columns and is not unique, so it can refuse no row."""
    terms = [word.key if word.kind == "sign" else "name" for word in index.words if word.depth]
    return {"where", "unique"}.isdisjoint(index.mentions) and set(terms[1::2]) <= {","} and terms[-1] == "name"
