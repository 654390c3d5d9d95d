"""Notes on what loads without loss, but perhaps not as the user hopes."""

import re

from p2node._loading.conversion import Column
from p2node._loading.inference import TextEvidence
from p2node._loading.numbers import MISSING, parse_number
from p2node._loading.quoting import QUOTED
from p2node._loading.records import Chunk, Note, shown

_CELLS_SEEN = 300
_WITH_UNIT = re.compile(r"-?[$€£¥]\s?-?[0-9.,]+|-?[0-9.,]+\s?[$€£¥%]|\([0-9.,]+\)")
_TOTAL = re.compile(r"\s*((grand )?totals?|sum|summe|gesamt)\s*:?\s*", re.IGNORECASE)


def explain_text(
    column: Column,
    evidence: TextEvidence,
    mark: str | None,
    first: Chunk,
    place: int,
    nulls: frozenset[str],
    note: Note,
) -> None:
    """Say so if a doubt, a few odd cells or units keep a column from holding numbers."""
    because, reading = f"column {column.name} is text, because", evidence.readings[mark or "."]
    if reading.spellings.first_clash and not reading.has_text:
        pair = " and ".join(map(shown, reading.spellings.first_clash))
        note(f"{because} {pair} would be the same number. For numbers, give {column.type_flag('real')}.")
    elif reading.has_long_integers and not reading.has_text:
        note(f"{because} numbers of 19 digits may be codes. If not, give {column.type_flag('integer')}.")
    elif evidence.marks and (
        "," in evidence.marked or (evidence.marks == [","] and evidence.has_bare_digits and evidence.marked)
    ):
        line, cell = evidence.marked.get(",") or evidence.marked["."]
        note(f"{because} {shown(cell)} in line {line} may be a list. If not, give --decimal '{evidence.marks[0]}'.")
    else:
        cells = zip(first.lines[:_CELLS_SEEN], first.columns[place], strict=False)
        filled = [
            (line, cell.removeprefix(QUOTED)) for line, cell in cells if cell not in MISSING and cell not in nulls
        ]
        odd = [pair for pair in filled if all(parse_number(pair[1], each, is_forced=True) is None for each in ".,")]
        quoted = next((cell for cell in first.columns[place] if cell[:1] == QUOTED), "")
        if odd and (len(odd) <= len(filled) / 3 or all(_WITH_UNIT.fullmatch(cell) for _, cell in odd)):
            note(f"{because} {shown(odd[0][1])} in line {odd[0][0]} is not a number.")
        elif not odd and quoted and any(parse_number(cell, ".") is not None for cell in first.columns[place]):
            note(f"{because} {shown(quoted[1:])} is in quotes. For numbers, give {column.type_flag('real')}.")
        elif not odd and len(evidence.marked) == 2:
            note(f"{because} some of its numbers have a decimal point and others a comma.")


def warn_of_totals(last: Chunk, note: Note) -> None:
    if _TOTAL.fullmatch(next(filter(None, (cells[-1] for cells in last.columns)), "")):
        line = last.lines[-1]
        note(f"line {line} looks like totals, but is read as a row. To leave it out, give --to-line {line - 1}.")
