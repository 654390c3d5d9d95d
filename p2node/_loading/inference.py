"""What the cells seen so far say about the type of each column, and about the file's decimal mark."""

from collections.abc import Iterable, Sequence

from p2node._loading.conversion import Type
from p2node._loading.numbers import MISSING, Number, parse_number, parse_plain
from p2node._loading.records import Chunk, InputError, shown

_LONG = 10**18  # Only some numbers of 19 digits fit an integer, so all of them count as codes.


class _Numbers:
    """The least type that holds some numbers exactly."""

    def __init__(self) -> None:
        self.is_empty, self.has_floats, self.has_wide_integers = True, False, False

    def add(self, number: Number) -> None:
        self.is_empty = False
        if isinstance(number, float):
            self.has_floats = True
        elif float(number) != number:
            self.has_wide_integers = True

    @property
    def type(self) -> Type:
        return Type.INTEGER if not self.has_floats else Type.TEXT if self.has_wide_integers else Type.REAL


class _Reading(_Numbers):
    """A column of texts, as read with one decimal mark."""

    def __init__(self, mark: str) -> None:
        super().__init__()
        self._mark, self.has_text = mark, False

    def see(self, distinct: set[str]) -> None:
        if self.has_text or not distinct:
            return
        if plain := parse_plain(distinct, self._mark):
            self.add(plain[0])
            return
        for cell in distinct:
            if (number := parse_number(cell, self._mark)) is None or (isinstance(number, int) and abs(number) >= _LONG):
                if cell.strip() in MISSING:
                    continue
                self.has_text = True
                return
            self.add(number)

    @property
    def is_numeric(self) -> bool:
        return not self.has_text and not self.is_empty


class TextEvidence:
    def __init__(self, nulls: frozenset[str]) -> None:
        self._nulls, self._is_blank = nulls, True
        self.readings = {".": _Reading("."), ",": _Reading(",")}
        self.marked: tuple[int, str] | None = None  # The first cell with a point or a comma, and its line.

    def see(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self.has_text:
            return
        distinct = set(cells) - self._nulls
        text = "".join(distinct)
        self._is_blank = self._is_blank and not text.strip()
        for reading in self.readings.values():
            reading.see(distinct - MISSING)
        if self.marked is None and ("." in text or "," in text):
            pairs = zip(lines, cells, strict=True)
            self.marked = next((line, cell) for line, cell in pairs if cell in distinct and {*cell} & {".", ","})

    @property
    def has_text(self) -> bool:
        return all(reading.has_text for reading in self.readings.values())

    def type(self, mark: str | None) -> Type:
        reading = self.readings[mark or "."]
        return Type.UNKNOWN if self._is_blank else reading.type if reading.is_numeric else Type.TEXT


def evidence_of_numbers(chunks: Iterable[Chunk], place: int) -> TextEvidence:
    """For a column that is to hold numbers, whatever else it has."""
    evidence = TextEvidence(frozenset())
    for chunk in chunks:
        cells = chunk.columns[place]
        numbers = {cell for cell in set(cells) if any(parse_number(cell, mark) is not None for mark in ".,")}
        evidence.see([cell if cell in numbers else "" for cell in cells], chunk.lines)
    return evidence


def decimal_mark(columns: dict[str, TextEvidence], separator: str) -> str | None:
    """None while no number has a point or a comma. Raises if they could as well separate thousands."""
    votes, doubts = set(), []
    for name, column in columns.items():
        marks = [mark for mark, reading in column.readings.items() if reading.is_numeric]
        if not column.marked or not marks:
            continue
        if len(marks) == 2:
            doubts.append((name, *column.marked))
        elif separator == ";" or column.readings[marks[0]].has_floats or marks == ["."]:  # Not 192.168.100.200.
            votes.add(marks[0])
    if len(votes) == 1:
        return votes.pop()
    for name, line, cell in doubts:
        if "," in cell or separator == ";" or (votes and separator != ","):
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            raise InputError(
                f"line {line}: {shown(cell)} in column {name} is ambiguous. "
                f"Give --decimal . for {point}, --decimal , for {comma}, or make the column text with --type."
            )
    if votes:  # The columns disagree, and some will stay text.
        return "," if separator == ";" else "."
    return "." if doubts else None
