"""Notes on what loads without loss, but perhaps not as the user hopes."""

import re

from p2node._loading.numbers import MISSING, parse_number
from p2node._loading.records import Chunk, Note, shown

_CELLS_SEEN = 300
_WITH_UNIT = re.compile(r"-?[$€£¥]\s?-?[0-9.,]+|-?[0-9.,]+\s?[$€£¥%]|\([0-9.,]+\)")
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


def explain_text(name: str, chunk: Chunk, place: int, mark: str | None, nulls: frozenset[str], note: Note) -> None:
    """Say so if a few odd cells, or units, keep a column from holding numbers."""
    cells = zip(chunk.lines[:_CELLS_SEEN], chunk.columns[place], strict=False)
    filled = [(line, cell) for line, cell in cells if cell not in MISSING and cell not in nulls]
    odd = [(line, cell) for line, cell in filled if parse_number(cell, mark or ".", is_forced=True) is None]
    if not odd:
        return
    (line, cell), other_mark = odd[0], "." if mark == "," else ","
    if mark and all(isinstance(parse_number(cell, other_mark), float) for _, cell in odd):
        note(f"column {name} is text, because {shown(cell)} in line {line} is a number only with another --decimal.")
    elif len(odd) <= len(filled) / 3 or all(_WITH_UNIT.fullmatch(cell) for _, cell in odd):
        note(f"column {name} is text, because {shown(cell)} in line {line} is not a number.")


def warn_of_totals(last: Chunk, note: Note) -> None:
    if _TOTAL.fullmatch(next(filter(None, (cells[-1] for cells in last.columns)), "")):
        line = last.lines[-1]
        note(f"line {line} looks like totals, but is read as a row. To leave it out, give --to-line {line - 1}.")
