"""Finds the separator, the title rows and the header from the first lines of a delimited file."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any, NamedTuple

from p2node._loading.names import column_names, find_name
from p2node._loading.numbers import MISSING
from p2node._loading.quoting import SEPARATORS, is_guarded, quoted_cells
from p2node._loading.records import InputError, Note, Options, shown
from p2node._terminal import counted

LINES_SEEN = 500
NO_SEPARATOR = "\udfff"  # No decoded text has a lone surrogate.
_MAX_TITLES = 10  # Of those that only their shape sets apart from rows.
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]*', re.IGNORECASE)
_FIGURE = re.compile(r"[-+$€£]?[0-9.][-0-9.,:/ TZ+]*%?")  # A number, a code of digits, a date or a time.
_YEAR = re.compile(r"(1[89]|20)[0-9]{2}")


class Layout(NamedTuple):
    dialect: dict[str, Any]  # For csv.reader.
    headings: list[str]  # Empty texts if there is no header.
    first_line: int  # Of the data.
    header_line: int  # Of the first row, if there is no header.
    titles: int


class _Record(NamedTuple):
    line: int
    next_line: int
    cells: list[str]  # Stripped.
    is_comment: bool  # It starts with a # that is not in quotes.

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_layout(lines: Sequence[str], first_line: int, options: Options, note: Note) -> Layout:
    separator = options.separator
    if lines and (declared := _DECLARATION.fullmatch(lines[0])):
        lines, first_line = lines[1:], first_line + 1
        separator = declared[1] if separator is None else separator
    if separator is None:
        separator = _sniff(lines, options.quote)
        if separator and _is_one_column(list(_records(lines, first_line, _dialect(separator, options.quote))), options):
            note(f"read as one column, though some rows have {separator!r}. If not, give --separator and --skip.")
            separator = ""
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
    names = column_names(cell[is_guarded(cell) :] for cell in first.cells)
    is_header = set(names) <= set(column_names(options.table_columns))
    if options.header is None and not is_header and _looks_like_data(first, rest):
        raise InputError(
            f"line {first.line} looks like data, not like names of columns: {shown(separator.join(first.cells))}. "
            "Give --no-header, or --header if these are the names."
        )
    is_named = any(find_name(name, options.columns) for name in names)
    if options.header is None and options.columns and not is_named and not _tops_figures(first, rest):
        raise InputError(  # With other names for the columns, nothing would show that a row is gone.
            f"line {first.line} may be a row, or the header that --columns replaces: "
            f"{shown(separator.join(first.cells))}. Give --no-header or --header."
        )
    if options.header is False:
        return Layout(dialect, [""] * len(first.cells), first.line, first.line, titles)
    return Layout(dialect, first.cells, first.next_line, first.line, titles)


def shows_layout(lines: Sequence[str], options: Options) -> bool:
    """Whether these first lines of a pipe reach past any titles and the header, to a row."""
    separators = SEPARATORS if options.separator is None else options.separator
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
            record = _Record(
                line,
                first_line + reader.line_num,
                [cell.strip() for cell in cells],
                lines[line - first_line][:1] == "#",
            )
            line = record.next_line
            if record.filled:
                yield record


def _sniff(lines: Sequence[str], quote: str) -> str:
    """The separator. The sniffer gets the separators alone, since its search for quotes can take quadratic time."""
    text = "".join([line for line in lines if not line.startswith("# ")] or lines)
    text = quoted_cells(SEPARATORS + " ").sub("", text.replace(quote, '"')) if quote else text
    shapes = list(filter(None, re.sub(f"[^{SEPARATORS}\r\n]+", "", text).splitlines()))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        return sniffer.sniff("\n".join(shapes), SEPARATORS).delimiter
    except csv.Error:  # The rows are ragged, and reading them will say which.
        return max(SEPARATORS, key=lambda each: sum(each in shape for shape in shapes)) if shapes else ""


def _is_one_column(records: Sequence[_Record], options: Options) -> bool:
    """Whether the first rows, which lack the separator, are rows rather than titles. Raises if nothing tells."""
    records = [record for record in records if not record.is_comment] or records
    lone = list(takewhile(lambda record: len(record.cells) == 1, records))
    if not lone or len(lone) == len(records):
        return False
    header, *rows = records[len(lone) :]
    is_table = sum(len(row.cells) > 1 for row in rows) > len(rows) / 2
    if options.skip is not None or not is_table:
        return True
    is_named = not any(map(_FIGURE.fullmatch, header.cells)) or _has_years(header, rows)
    is_wide = len(header.cells) > 2  # Prose seldom has the same two separators in row after row.
    is_set_apart = header.line > lone[-1].next_line or (is_named and _tops_figures(header, rows))
    if is_set_apart and (is_wide or len(lone) <= _MAX_TITLES):
        return False
    if len(lone) > 1 and not is_wide:
        return True
    is_phrase_over_words = " " in lone[0].cells[0] and not any(" " in cell for cell in header.cells)
    if len(lone) == 1 and is_wide and is_phrase_over_words and {len(row.cells) for row in rows} == {len(header.cells)}:
        return False
    raise InputError(
        f"line {lone[0].line}, {shown(lone[0].cells[0])}, may be a title or the name of the only column. "
        f"Give --skip {header.line - 1} or --separator none."
    )


def _count_titles(records: Sequence[_Record], options: Options) -> int:
    """A title has fewer cells than the table, and something more must set it apart from a header with gaps."""
    if options.skip is not None:
        return 0
    # Not the commonest width: titles may outnumber the rows of a short table.
    usual = Counter(record.filled for record in records if record.filled > 1 and not record.is_comment)
    width = max((filled for filled, count in usual.items() if count >= min(2, usual.total() / 3)), default=1)
    if width == 1:
        return _count_titles_of_one_column(records)
    titles = 0
    for place, (record, following) in enumerate(pairwise(records)):
        is_apart = following.line > record.next_line
        is_comment = record.is_comment and len(record.cells) != len(following.cells)
        if record.filled >= width and not is_comment:
            break
        tops_table = following.filled > record.filled and not any(map(_FIGURE.fullmatch, following.cells))
        is_evident = tops_table and (is_apart or _tops_figures(following, records[place + 2 :]))
        is_lone = record.filled == 1 and bool(record.cells[0]) and (len(record.cells) != 2 or is_apart)
        if is_comment or is_evident or (is_lone and titles == place):
            titles = place + 1
    first, *others = records[: titles or 1]
    is_table = len(others) > 1 and _tops_figures(first, others) and not any(map(_FIGURE.fullmatch, first.cells))
    is_table = is_table and all(other.filled == first.filled > 1 for other in others)
    may_be_rows = titles > _MAX_TITLES or is_table or (titles and options.header is False)
    if may_be_rows and len(first.cells) > 1 and not first.is_comment:
        raise InputError(
            f"the lines before line {records[titles].line} may be titles, or rows with fewer cells. "
            f"Give --skip {records[titles].line - 1} or --skip 0."
        )
    return titles


def _count_titles_of_one_column(records: Sequence[_Record]) -> int:
    """Here a title has the shape of a row, so only a comment sign or a gap above the name of figures shows it."""
    texts = list(takewhile(lambda record: not any(map(_FIGURE.fullmatch, record.cells)), records))
    if 1 < len(texts) < len(records) and texts[-1].line > texts[-2].next_line and _tops_figures(texts[-1], records):
        return len(texts) - 1
    return len(list(takewhile(lambda record: record.is_comment and record.cells[0][:2] == "# ", records[:-1])))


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
    return not _has_years(first, rest)


def _has_years(first: _Record, rest: Sequence[_Record]) -> bool:
    """Whether its figures are years in order, above figures of another kind, or else a run of three or more."""
    places = [place for place, cell in enumerate(first.cells) if _FIGURE.fullmatch(cell)]
    if not all(_YEAR.fullmatch(first.cells[place]) for place in places):
        return False
    steps = {int(first.cells[after]) - int(first.cells[before]) for before, after in pairwise(places)}
    below = [cell for row in rest for place in places for cell in row.cells[place : place + 1] if cell not in MISSING]
    if below and sum(map(bool, map(_YEAR.fullmatch, below))) > len(below) / 2:
        return False
    if len(places) > 2 and steps in ({1}, {-1}):
        return True
    has_fractions = bool(below) and not any(map(str.isdigit, below))
    is_ordered = bool(steps) and (min(steps) > 0 or max(steps) < 0)
    return bool(below) and is_ordered and (has_fractions or steps in ({1}, {-1}) or len(places) > 2)
