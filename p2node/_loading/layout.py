"""Finds the separator, the title rows and the header from the first lines of a delimited file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from p2node._loading.numbers import MISSING
from p2node._loading.records import InputError, Note, Options, counted, shown

LINES_SEEN = 500
NO_SEPARATOR = "\0"  # No decoded text has one.
_SEPARATORS = "\t;,|"  # Among equals, the one that is rarer in text wins.
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]*', re.IGNORECASE)
_FIGURE = re.compile(r"[-+$€£]?[0-9.][-0-9.,:/ TZ+]*%?")  # A number, a code of digits, a date or a time.


class Layout(NamedTuple):
    dialect: dict[str, Any]  # For csv.reader.
    headings: list[str]  # Empty texts if there is no header.
    first_line: int  # Of the data.


class _Record(NamedTuple):
    line: int
    next_line: int
    cells: list[str]  # Stripped.

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(lines: Sequence[str], first_line: int, options: Options, note: Note) -> Layout:
    separator = options.separator
    if lines and (declared := _DECLARATION.fullmatch(lines[0])):
        lines, first_line = lines[1:], first_line + 1
        separator = declared[1] if separator is None else separator
    if separator is None:
        separator = _find_separator(lines, options.quote)
    dialect = _dialect(separator or NO_SEPARATOR, options.quote)
    records = list(_records(lines, first_line, dialect))
    if not records:
        raise InputError("there is nothing to load")
    if titles := _count_titles(records, options):
        title = lines[records[0].line - first_line].strip().rstrip(separator)
        note(f"skipped {counted(titles, 'title row')}: {shown(title)}. To start elsewhere, give --skip.")
    first, *rest = records[titles:]
    gaps = lines[first.line - first_line].rstrip().split(separator or NO_SEPARATOR)[1:]
    dialect["skipinitialspace"] = separator == " " or (bool(gaps) and all(gap.startswith(" ") for gap in gaps))
    if options.header is None and _looks_like_data(first, rest):
        raise InputError(
            f"line {first.line} looks like data, not like names of columns: {shown(separator.join(first.cells))}. "
            "Give --no-header, or --header if these are the names."
        )
    if options.header is False:
        return Layout(dialect, [""] * len(first.cells), first.line)
    return Layout(dialect, first.cells, first.next_line)


def shows_layout(lines: Sequence[str], options: Options) -> bool:
    """Whether these first lines of a pipe reach past any titles and the header, to a row."""
    separators = _SEPARATORS if options.separator is None else options.separator
    are_split = [any(each in line for each in separators) for line in lines if line.strip() and line[:2] != "# "]
    if len(are_split) < 2:
        return len(lines) >= LINES_SEEN or (bool(are_split) and options.header is False)
    return len(lines) >= LINES_SEEN or are_split[-1] == are_split[-2]


def _dialect(separator: str, quote: str) -> dict[str, Any]:
    quoting = csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE
    return {"delimiter": separator, "quotechar": quote or None, "quoting": quoting, "skipinitialspace": True}


def _records(lines: Sequence[str], first_line: int, dialect: dict[str, Any]) -> Iterator[_Record]:
    """Those that are not blank."""
    reader, line = csv.reader(lines, **dialect), first_line
    with suppress(csv.Error):  # Reading in earnest will report it.
        for cells in reader:
            record = _Record(line, first_line + reader.line_num, [cell.strip() for cell in cells])
            line = record.next_line
            if record.filled:
                yield record


def _find_separator(lines: Sequence[str], quote: str) -> str:
    """The one that splits the most records into the same number of cells."""
    lines = [line for line in lines if not line.startswith("# ")] or lines

    def merit(separator: str) -> tuple[float, bool, bool]:
        records = list(_records(lines, 1, _dialect(separator, quote)))
        widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
        if not widths:
            return 0, False, False
        ((width, count),) = widths.most_common(1)
        if len(records[0].cells) == 1 and (count < 2 or widths.total() < len(records) / 3):
            return 0, False, False
        has_stray_quotes = bool(quote) and any(quote in cell for cell in records[0].cells)
        return count / len(records), not has_stray_quotes, width > 2

    merits = {separator: merit(separator) for separator in _SEPARATORS}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best][0] else ""


def _count_titles(records: Sequence[_Record], options: Options) -> int:
    """A title has fewer cells than the table, and something more must set it apart from a header with gaps."""
    if options.skip is not None:
        return 0
    # Not the commonest width: titles may outnumber the rows of a short table.
    usual = Counter(record.filled for record in records if record.filled > 1 and not record.cells[0].startswith("#"))
    width = max((filled for filled, count in usual.items() if count >= min(2, usual.total() / 3)), default=1)
    if width == 1:
        return _count_titles_of_one_column(records)
    titles = 0
    for place, (record, following) in enumerate(pairwise(records)):
        is_apart = following.line > record.next_line
        is_comment = record.cells[0].startswith("#") and len(record.cells) != len(following.cells)
        if record.filled >= width and not is_comment:
            break
        tops_table = following.filled > record.filled and not any(map(_FIGURE.fullmatch, following.cells))
        is_evident = tops_table and (is_apart or _tops_figures(following, records[place + 2 :]))
        is_lone = record.filled == 1 and bool(record.cells[0]) and (len(record.cells) != 2 or is_apart)
        if is_lone and len(record.cells) == 1 and place == 0 and not is_apart and not is_evident:
            _refuse_lone_word(record, following)
        if is_comment or is_evident or (is_lone and titles == place):
            titles = place + 1
    return titles


def _count_titles_of_one_column(records: Sequence[_Record]) -> int:
    """Here a title has the shape of a row, so only a comment sign or a gap above the name of figures shows it."""
    texts = list(takewhile(lambda record: not any(map(_FIGURE.fullmatch, record.cells)), records))
    if 1 < len(texts) < len(records) and texts[-1].line > texts[-2].next_line and _tops_figures(texts[-1], records):
        return len(texts) - 1
    return len(list(takewhile(lambda record: record.cells[0].startswith("# "), records[:-1])))


def _refuse_lone_word(record: _Record, following: _Record) -> None:
    if record.cells[0].isidentifier() and len(following.cells) == 2:
        raise InputError(
            f"line {record.line}, {shown(record.cells[0])}, may be a title or the name of the only column. "
            f"Give --skip {record.line} or --separator none."
        )


def _figure_columns(width: int, records: Sequence[_Record]) -> list[int]:
    def holds_figures(place: int) -> bool:
        cells = [r.cells[place] for r in records if place < len(r.cells) and r.cells[place] not in MISSING]
        return sum(bool(_FIGURE.fullmatch(cell)) for cell in cells) > len(cells) / 2

    return list(filter(holds_figures, range(width)))


def _tops_figures(record: _Record, rest: Sequence[_Record]) -> bool:
    return any(record.cells[place] not in MISSING for place in _figure_columns(len(record.cells), rest))


def _looks_like_data(first: _Record, rest: Sequence[_Record]) -> bool:
    tops = [first.cells[place] for place in _figure_columns(len(first.cells), rest or [first])]
    tops = [cell for cell in tops if cell not in MISSING]
    if not tops or not all(map(_FIGURE.fullmatch, tops)):
        return False
    years = [int(cell) for cell in tops if re.fullmatch(r"(19|20)[0-9]{2}", cell)]
    return not (len(years) == len(tops) > 2 and all(after == before + 1 for before, after in pairwise(years)))
