"""A sheet of an Excel or OpenDocument workbook. A row's number stands for its line."""

import datetime
import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from itertools import chain, islice
from typing import IO, Any

from python_calamine import (
    CalamineError,
    CalamineSheet,
    CalamineWorkbook,
    CellError,
    MergedCellsNotSupported,
    PasswordError,
    SheetTypeEnum,
    SheetVisibleEnum,
)

from p2node._exporting.workbook import TYPES_SHEET, restored
from p2node._loading import iso
from p2node._loading.format import Format
from p2node._loading.layout import LINES_SEEN, find_layout
from p2node._loading.names import find_name
from p2node._loading.oddities import warn_of_totals
from p2node._loading.records import Chunk, InputError, Note, Options, shown
from p2node._loading.source import Source, unpacking
from p2node._loading.typed_cells import TypedCells, marked

MAX_UNPACKED_BYTES = 2**30  # A sheet is read into memory whole.
_CHUNK_CHARACTERS = 2**16
_NEGATIVE_CELL = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]* s="[1-9][^>]*><v>(-[0-9.]+)<')  # With a style, as a date has.
_BARE_FORMULA = re.compile(rb'<c r="\w+"( s="\d+")?><f>[^<]*</f>(<v ?/>|<v></v>)?</c>')


def open_workbook(source: Source, options: Options, note: Note) -> Format:
    file = source.whole()
    with unpacking():
        _inspect(file, options)
    file.seek(0)
    with _explained(), CalamineWorkbook.from_filelike(file) as book:
        sheet = _choose_sheet(book, options.sheet, note)
        exact = _as_written(book, sheet, note) if options.skip is None and options.header is not False else None
    return Format(_Sheet(file, sheet, exact, options, note), TypedCells(options, note), "row")


class _Sheet:
    """`exact` has the rows of a sheet that p2node wrote, in which nothing is a title or a blank."""

    def __init__(
        self, file: IO[bytes], sheet: CalamineSheet, exact: Sequence[Sequence[Any]] | None, options: Options, note: Note
    ):
        self.left_out, self._note, self._has_errors = Counter[str](), note, False
        self._rows: Iterator[tuple[int, Sequence[Any]]]
        if exact:
            self.headings, self._rows = list(map(str, exact[0])), enumerate(exact[1:], 2)
            return
        cells = _checked_rows(file, sheet)
        rows = ((number, [self._value(cell, number) for cell in row]) for number, row in enumerate(cells, 1))
        skip = options.skip or 0
        self.left_out["row"] = sum(not _is_blank(row) for _, row in islice(rows, skip))
        head = list(islice(rows, LINES_SEEN + max(0, (sheet.start or (0, 0))[0] - skip)))
        lines = ["\t".join(" ".join(_text(cell).split()) for cell in row) + "\n" for _, row in head]
        layout = find_layout(lines, skip + 1, replace(options, separator="\t", quote=""), note)
        self.headings, self.left_out["title row"] = layout.headings, layout.titles
        self._rows = self._sifted(islice(chain(head, rows), layout.first_line - skip - 1, None))
        if any(top + 1 >= layout.first_line for (top, _), _ in _merged_ranges(sheet)):
            note("the sheet has merged cells. The first of them has the value, and the others are NULL.")

    def chunks(self) -> Iterator[Chunk]:
        rows: dict[int, Sequence[Any]] = {}
        characters = 0
        for number, row in self._rows:
            rows[number] = row
            characters += sum(len(cell) + 1 if isinstance(cell, str | bytes) else 8 for cell in row)
            if characters >= _CHUNK_CHARACTERS:
                yield self._chunk(rows, characters)
                rows, characters = {}, 0
        yield self._chunk(rows, characters)

    def _chunk(self, rows: dict[int, Sequence[Any]], characters: int) -> Chunk:
        return Chunk(list(rows), list(zip(*rows.values(), strict=True)) or [()] * len(self.headings), [], characters)

    def _sifted(self, rows: Iterator[tuple[int, list[Any]]]) -> Iterator[tuple[int, list[Any]]]:
        last = None
        for number, row in rows:
            if _is_blank(row):
                self.left_out["blank row"] += 1
            elif len(row) > 1 and _text(row[0]) == self.headings[0] and list(map(_text, row)) == self.headings:
                self.left_out["repeated header"] += 1
            else:
                last = number, row
                yield last
        if last:
            warn_of_totals(Chunk([last[0]], [[_text(cell)] for cell in last[1]], []), self._note)

    def _value(self, cell: Any, row: int) -> Any:
        if isinstance(cell, float):  # A workbook has no integers.
            return int(cell) if cell.is_integer() and abs(cell) <= 2**53 else cell
        if isinstance(cell, str):
            return marked(cell) if cell else None
        if isinstance(cell, datetime.timedelta):
            return iso.duration(cell // datetime.timedelta(microseconds=1), 6)
        if isinstance(cell, datetime.date | datetime.time):
            return re.sub(r"(\.\d{3})000$", r"\1", str(cell))
        if isinstance(cell, CellError):
            if not self._has_errors and cell.value != "#N/A":
                self._has_errors = True
                self._note(f"row {row} has the error {shown(cell.value)}, kept as text. For NULL, give it as --null.")
            return marked(cell.value)
        return cell


def _checked_rows(file: IO[bytes], sheet: CalamineSheet) -> Iterator[list[Any]]:
    """A date before 1900 is a negative number of days, of which calamine gives only the time."""
    negatives = None
    for number, row in enumerate(sheet.iter_rows(preserve_errors=True, empty_as_none=True), 1):
        if sheet.end and datetime.time in map(type, row):
            negatives = _negative_cells(file) if negatives is None else negatives
            for column, cell in enumerate(row, sheet.end[1] + 2 - len(row)):
                if isinstance(cell, datetime.time) and (number, column, cell.hour) in negatives:
                    raise InputError(f"row {number} has a date before 1900, which cannot be read. Save it as text.")
        yield row


def _negative_cells(file: IO[bytes]) -> set[tuple[int, int, int]]:
    """The row, the column and the hour of each, in any sheet."""
    if not zipfile.is_zipfile(file):
        return set()
    with unpacking(), zipfile.ZipFile(file) as archive:
        sheets = (archive.read(name) for name in archive.namelist() if name.startswith("xl/worksheets/"))
        return {
            (int(row), reduce(lambda so_far, letter: 26 * so_far + letter - 64, letters, 0), _hour(float(days)))
            for letters, row, days in chain.from_iterable(map(_NEGATIVE_CELL.findall, sheets))
        }


def _hour(days: float) -> int:
    return round(days * 86_400_000) // 3_600_000 % 24


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell)


def _is_blank(row: list[Any]) -> bool:
    return not any(_text(cell).strip() for cell in row)


def _merged_ranges(sheet: CalamineSheet) -> list[tuple[tuple[int, int], tuple[int, int]]]:
    try:
        return sheet.merged_cell_ranges
    except CalamineError:  # OpenDocument
        return []


def _inspect(file: IO[bytes], options: Options) -> None:
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        members = [each for each in archive.infolist() if each.filename.endswith((".xml", ".bin"))]
        if sum(each.file_size for each in members) > MAX_UNPACKED_BYTES:
            raise InputError(f"unpacked, this workbook is over the limit of {MAX_UNPACKED_BYTES >> 20:,} MiB. Use CSV.")
        if "" not in options.nulls and any(_has_bare_formulas(archive, member) for member in members):
            raise InputError(
                "some formulas of the workbook have no saved result. "
                "Open and save it in a spreadsheet program, or give --null '' to load them as NULL."
            )


def _has_bare_formulas(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bool:
    with archive.open(member) as part:
        while block := part.read(2**20):
            if b"</f>" in block and _BARE_FORMULA.search(block):
                return True
    return False


def _choose_sheet(book: CalamineWorkbook, wanted: str | None, note: Note) -> CalamineSheet:
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet and each.name != TYPES_SHEET]
    names = [each.name for each in sheets]
    if wanted is not None:
        numbered = {str(number): name for number, name in enumerate(names, 1)}
        if not (name := find_name(wanted, names) or numbered.get(wanted)):
            raise InputError(f"--sheet names {shown(wanted)}, but the sheets are {', '.join(map(shown, names))}")
        names = [name]
    hidden = [each.name for each in sheets if each.visible != SheetVisibleEnum.Visible and wanted is None]
    filled = (sheet for name in names if name not in hidden and (sheet := _sheet(book, name)).start is not None)
    chosen = list(islice(filled, 2))
    if len(chosen) > 1 or (hidden and not chosen):
        raise InputError(f"the workbook has the sheets {', '.join(map(shown, names))}. Choose one with --sheet.")
    if not chosen:
        raise InputError("there is nothing to load")
    if hidden:
        note(f"left out what is hidden: {', '.join(map(shown, hidden))}. To load such a sheet, give --sheet.")
    return chosen[0]


def _sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _as_written(book: CalamineWorkbook, sheet: CalamineSheet, note: Note) -> Sequence[Sequence[Any]] | None:
    if TYPES_SHEET not in book.sheet_names or sheet.name != book.sheet_names[0]:
        return None
    rows = restored(sheet.to_python(skip_empty_area=False), _sheet(book, TYPES_SHEET).to_python())
    if rows is None:
        note("the sheet has been edited since p2node wrote it, so its cells are read as they show.")
    return rows


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except PasswordError:
        raise InputError("the workbook has a password. Save it without one.") from None
    except BaseException as error:
        if not isinstance(error, CalamineError | OSError) and type(error).__name__ != "PanicException":  # Rust's.
            raise
        if "limit" in str(error):
            raise InputError(f"the sheet is too large: {error}. Delete any stray cells far from the table.") from None
        raise InputError(f"this is not a workbook, or is damaged: {error}") from None
