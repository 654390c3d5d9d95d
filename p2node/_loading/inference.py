"""What the cells seen so far say about a column's type, and about how its numbers are written."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from p2node._loading.conversion import Notation, Type
from p2node._loading.numbers import INFINITIES, MISSING, Number, parse_number, parse_plain
from p2node._loading.quoting import BLOB, QUOTED
from p2node._loading.records import Chunk, InputError, shown
from p2node._loading.spellings import Ledger, Spellings

_LONG = 10**18  # Only some numbers of 19 digits fit an integer, so all of them count as codes.
_OTHER = {".": ",", ",": "."}
_NO_VALUES = MISSING | {QUOTED}
_NO_LIST = re.compile(r"[.,]0[0-9]|\.[0-9]+,|,[0-9]+\.")  # A list of numbers has no leading zeros, and one separator.
_SHORT_START = re.compile(r"\D*[0-9]{1,2}[.,]")


class _Reading:
    """A column of texts, as read with one decimal mark."""

    def __init__(self, mark: str, spellings: Spellings) -> None:
        self._mark, self.spellings = mark, spellings
        self.is_empty, self.has_text, self.has_floats = True, False, False
        self._has_wide_integers = self.has_long_integers = self._has_infinities = False

    def see(self, cells: list[str]) -> None:
        if self.has_text or not cells:
            return
        if plain := parse_plain(cells, self._mark):
            self._add(plain[0])
            self.spellings.clashes(cells, plain)
            return
        numbers = {}
        for cell in map(str.strip, cells):
            if cell in INFINITIES:
                self._has_infinities = True
            elif cell not in MISSING:
                if (number := parse_number(cell, self._mark)) is None:
                    self.has_text = True
                    return
                self._add(number)
                numbers[cell] = number
        self.spellings.clashes(list(numbers), list(numbers.values()))

    def _add(self, number: Number) -> None:
        self.is_empty = False
        if isinstance(number, float):
            self.has_floats = True
        else:
            self._has_wide_integers |= abs(number) > 2**53
            self.has_long_integers |= abs(number) >= _LONG

    @property
    def type(self) -> Type:
        if self.has_text or self.is_empty or self.has_long_integers or self.spellings.first_clash:
            return Type.TEXT
        if self.has_floats:
            return Type.TEXT if self._has_wide_integers else Type.REAL
        return Type.TEXT if self._has_infinities else Type.INTEGER


class TextEvidence:
    def __init__(self, nulls: frozenset[str], spellings: Mapping[str, Spellings]) -> None:
        self._nulls, self.is_blank, self.has_only_blobs = nulls, True, True
        self.readings = {mark: _Reading(mark, spellings[mark]) for mark in ".,"}
        self.marked: dict[str, tuple[int, str]] = {}  # The first cell with a point, and with a comma, and its line.
        self.has_bare_digits, self._has_only_markers = False, True
        self.not_listing = set[str]()  # Those of point and comma that some cell shows not to separate items.
        self._short_starts = Counter[str]()  # How many more cells start like 1,234 than like 101,102.

    def see(self, cells: Sequence[str], lines: Sequence[int]) -> None:
        if self.has_text and not self.has_only_blobs:
            return
        distinct = [cell for cell in dict.fromkeys(cells) if cell not in self._nulls]
        text = "\n".join(distinct)
        self.is_blank = self.is_blank and not text.strip()
        self.has_only_blobs = self.has_only_blobs and all(map(BLOB.fullmatch, filter(None, distinct)))
        self._has_only_markers = self._has_only_markers and MISSING.issuperset(map(str.strip, distinct))
        distinct = [cell for cell in distinct if cell not in _NO_VALUES]
        for reading in self.readings.values():
            reading.see(distinct)
        self.has_bare_digits = self.has_bare_digits or any(map(str.isdigit, distinct))
        for mark in ".,":
            if mark in text and not self.has_text:
                marked = {cell for cell in distinct if mark in cell}
                if marked and mark not in self.marked:
                    self.marked[mark] = next(pair for pair in zip(lines, cells, strict=True) if pair[1] in marked)
                if any(map(_NO_LIST.search, marked)):
                    self.not_listing.add(mark)
                elif mark not in self.not_listing:
                    self._short_starts[mark] += 2 * sum(map(bool, map(_SHORT_START.match, marked))) - len(marked)

    @property
    def has_text(self) -> bool:
        return all(reading.has_text for reading in self.readings.values())

    @property
    def marks(self) -> list[str]:
        """The decimal marks with which all its cells are numbers."""
        return [mark for mark, reading in self.readings.items() if not reading.has_text and not reading.is_empty]

    def notation(self, mark: str) -> Notation:
        """With thousands, if its groups of three digits look like that rather than like the items of a list."""
        return Notation(mark, is_grouped=_OTHER[mark] in self.not_listing or self._short_starts[_OTHER[mark]] > 0)

    def type(self, notation: Notation) -> Type:
        if self.is_blank:
            return Type.UNKNOWN
        if self._has_only_markers:
            return Type.MARKERS
        return self.readings[notation.mark or "."].type if all(map(notation.allows, self.marked)) else Type.TEXT


def evidence_of_numbers(chunks: Iterable[Chunk], place: int) -> TextEvidence:
    """For a column that is to hold numbers, whatever else it has."""
    evidence = TextEvidence(frozenset(), *Ledger().spellings([""]))
    for chunk in chunks:
        cells = chunk.columns[place]
        numbers = {cell for cell in set(cells) if any(parse_number(cell, mark) is not None for mark in ".,")}
        evidence.see([cell if cell in numbers else "" for cell in cells], chunk.lines)
    return evidence


class Usage:
    """What the columns that can be read in one way only show of the file's points and commas."""

    def __init__(self, columns: Collection[TextEvidence], separator: str) -> None:
        self._separator = separator
        self._decimal, self._grouping = set[str](), set[str]()
        for column in columns:
            if len(column.marks) == 1:
                (mark,) = column.marks
                if mark in column.marked and (mark == "." or separator == ";" or "," in column.not_listing):
                    self._decimal.add(mark)
                if mark in column.marked and column.notation(mark).is_grouped:
                    self._grouping.add(_OTHER[mark])

    def notation(self, name: str, column: TextEvidence) -> Notation:
        """One without a mark leaves the column text. Raises if its cells are numbers with either mark."""
        if not column.marked:
            return Notation()
        if not column.marks:  # If it must hold numbers all the same, the cells with the unusual mark are the bad ones.
            return Notation("," if self._separator == ";" else ".")
        if len(column.marks) == 1:
            (mark,) = column.marks
            if mark == "," and self._separator != ";" and "," not in self._decimal:
                return Notation()  # Such as 2,4 and 192.168.100.200.
            return column.notation(mark)
        if len(column.marked) == 1 and (notation := self._either_way(column)):
            return notation
        line, cell = min(column.marked.values())
        raise InputError(
            f"line {line}: {shown(cell)} in column {name} is ambiguous. "
            f"Give --decimal . for {parse_number(cell, '.')}, --decimal , for {parse_number(cell, ',')}, "
            "or make the column text with --type."
        )

    def _either_way(self, column: TextEvidence) -> Notation | None:
        """For cells such as 1.500, or such as 1,500."""
        (sign,) = column.marked
        is_decimal, is_grouping = sign in self._decimal, sign in self._grouping
        if sign == "." and self._separator != ";" and not is_grouping:
            is_decimal = is_decimal or self._separator == "," or "," not in self._decimal
        elif sign == "," and self._separator != ";" and not is_decimal:
            is_grouping = is_grouping or "." in self._decimal
        is_among_counts = sign == "," and column.has_bare_digits  # Such as 3, 7 and 1,200.
        if is_decimal == is_grouping or (is_decimal and is_among_counts):
            return None
        if is_decimal:
            return Notation(sign)
        return grouped if (grouped := column.notation(_OTHER[sign])).is_grouped else None
