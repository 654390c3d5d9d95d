"""A file as batches of typed rows, in bounded memory.

Types come from a sample at the start of the file. Each later cell is still checked, so none is changed in silence.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

from p2node._loading.conversion import Column, Misfit, Type
from p2node._loading.decoding import between, passages
from p2node._loading.format import Format
from p2node._loading.json_lines import JsonLines, is_json
from p2node._loading.names import column_names, find_name
from p2node._loading.records import BadRow, Batch, Chunk, InputError, Note, Options, counted, shown
from p2node._loading.source import Source
from p2node._loading.text_cells import open_delimited
from p2node._loading.typed_cells import TypedCells

SAMPLE_CHARACTERS = 2**21


class SampleMisled(Exception):
    """A later row needs other columns or types. A reader with `surveys_all` gets them right."""


class Reader(ExitStack):
    """Open it, look at `columns`, perhaps `adopt` a table's types, and then take the `batches`.

    `surveys_all` takes the types from the whole file, which must then be one that can be read twice.
    """

    def __init__(self, path: str, options: Options, note: Note, surveys_all: bool = False) -> None:
        super().__init__()
        self._options, self._note = options, note
        self._given: dict[str, Column] = {}
        self._columns: dict[int, Column] = {}  # By their place in the file.
        with ExitStack() as opened:
            if surveys_all:
                with Source(path) as source:
                    self._parser, self._cells = _open(source, options, note)
                    for chunk in self._parser.chunks():
                        self._cells.see(chunk)
            headings = self._parser.headings if surveys_all else None
            self.source = opened.enter_context(Source(path))
            self._parser, cells = _open(self.source, options, note)
            self._cells = self._cells if surveys_all else cells
            self._parser.headings = headings or self._parser.headings  # The survey may have met more JSON keys.
            self._chunks = self._parser.chunks()
            self._sample = _take_sample(self._chunks)
            for chunk in self._sample:
                self._cells.see(chunk)
            self._choose_columns()
            self.enter_context(opened.pop_all())

    @property
    def columns(self) -> list[Column]:
        return list(self._columns.values())

    @property
    def has_names(self) -> bool:
        return bool(self._options.columns) or any(self._parser.headings)

    @property
    def rows_before_pause(self) -> int | None:
        """The size of the sample, if a pipe's pause has cut it short."""
        return sum(len(chunk.lines) for chunk in self._sample) if self._sample[-1].is_pause else None

    def adopt(self, types: Mapping[str, Type]) -> None:
        """Convert for a table whose columns have these types."""
        for name, wanted in types.items():
            forced = self._given.get(name)
            if forced is None:
                self._given[name] = Column(name, wanted)
            elif forced.type is Type.TEXT and wanted is not Type.TEXT:
                self._given[name] = Column(name, Type.NUMERIC)  # SQLite would not leave 007 alone there.

    def settle(self) -> list[Column]:
        """Decide the types. Raises if the decimal mark is ambiguous."""
        self._decide(self._sample)
        for place, column in self._columns.items():
            self._columns[place] = self._given.get(column.name) or self._inferred(place)
        inferred = {place: column for place, column in self._columns.items() if column.name not in self._given}
        self._cells.explain(inferred, self._sample[0])
        self._converters = self._cells.converters(self._columns)
        return self.columns

    def batches(self, can_start_again: bool = False) -> Iterator[Batch]:
        """After `settle`. A row that the sample did not foresee is a bad row, or else raises SampleMisled."""
        last = None
        while chunk := (self._sample.popleft() if self._sample else next(self._chunks, None)):
            if chunk.is_pause:
                yield Batch((), (), [], is_pause=True)
                continue
            last = chunk if chunk.lines else last
            if self._options.from_line > 1:
                chunk = _from_line(chunk, self._options.from_line)
            values, fits = self._convert(chunk)
            strays = self._strays(chunk)
            if strays or not fits:
                self._cells.see(chunk)
                self._decide([chunk])
                if can_start_again and (strays or self._has_new_types()):
                    raise SampleMisled
                self._fill_unknown_types()
                self._converters = self._cells.converters(self._columns)
                values, fits = self._convert(chunk)
            yield _batch(chunk, values, strays if fits else {**strays, **_misfits(values)})
        if last:
            self._cells.finish(last)

    def _choose_columns(self) -> None:
        headings, options = self._parser.headings, self._options
        places = [
            place
            for place in range(len(headings) if self._sample else 0)
            if headings[place] or not any(headings) or self._cells.type(place) is not Type.UNKNOWN
        ]
        if not places:
            bad_rows = [row for chunk in self._sample for row in chunk.bad_rows]
            raise InputError(str(bad_rows[0]) if bad_rows else "there is nothing to load")
        if options.columns and len(options.columns) != len(places):
            raise InputError(f"there are {counted(len(places), 'column')}, but --columns names {len(options.columns)}")
        names = column_names(options.columns or [headings[place] for place in places])
        self._columns = {place: Column(name, Type.UNKNOWN) for place, name in zip(places, names, strict=True)}
        for wanted, type_name in options.types.items():
            name = self.find_column(wanted, "--type")
            self._given[name] = Column(name, Type(type_name), is_forced=True)

    def find_column(self, wanted: str, flag: str) -> str:
        names = [column.name for column in self.columns]
        if (name := find_name(wanted, names)) is None:
            raise InputError(f"{flag} names {shown(wanted)}, but the columns are {', '.join(names)}")
        return name

    def _decide(self, chunks: Sequence[Chunk]) -> None:
        self._cells.decide({place: self._given.get(c.name, c) for place, c in self._columns.items()}, chunks)

    def _inferred(self, place: int) -> Column:
        return Column(self._columns[place].name, self._cells.type(place))

    def _has_new_types(self) -> bool:
        return any(c.name not in self._given and c != self._inferred(place) for place, c in self._columns.items())

    def _fill_unknown_types(self) -> None:
        for place, column in self._columns.items():
            if column.type is Type.UNKNOWN:
                self._columns[place] = self._inferred(place)

    def _convert(self, chunk: Chunk) -> tuple[list[Sequence[Any]], bool]:
        absent: list[Any] = [None] * len(chunk.lines)  # For a JSON key that comes only later.
        converted = [
            convert(chunk.columns[place] if place < len(chunk.columns) else absent)
            for place, convert in self._converters.items()
        ]
        return [values for values, _ in converted], all(fits for _, fits in converted)

    def _strays(self, chunk: Chunk) -> dict[int, str]:
        """The rows with a value that has no column, because the sample had none there."""
        strays = {}
        for place, cells in enumerate(chunk.columns):
            if place not in self._columns:
                heading = self._parser.headings[place]
                where = f"the key {shown(heading)}" if heading else f"cell {place + 1}"
                problem = f"{where} has no column, because the first rows had nothing there."
                for row, cell in enumerate(cells):
                    if cell is not None and str(cell).strip() and cell not in tuple(self._options.nulls):
                        strays[row] = problem
        return strays


def _open(source: Source, options: Options, note: Note) -> Format:
    rest = between(passages(source.blocks(), options.encoding, note), (options.skip or 0) + 1, options.to_line)
    for head in rest:
        if head.text.strip(",; \t\r\n"):
            if options.format == "jsonl" or (options.format is None and is_json(head.text)):
                return Format(JsonLines(head, rest), TypedCells(options))
            return open_delimited(head, rest, source.can_pause, options, note)
    raise InputError("there is nothing to load")


def _take_sample(chunks: Iterator[Chunk]) -> deque[Chunk]:
    sample, characters = deque[Chunk](), 0
    while characters < SAMPLE_CHARACTERS and (chunk := next(chunks, None)):
        if not chunk.is_pause:
            sample.append(chunk)
            characters += chunk.characters
        elif any(each.lines or each.bad_rows for each in sample):
            sample.append(chunk)
            break
    return sample


def _from_line(chunk: Chunk, first_line: int) -> Chunk:
    start = sum(line < first_line for line in chunk.lines)
    bad_rows = [row for row in chunk.bad_rows if row.line >= first_line]
    return Chunk(chunk.lines[start:], [cells[start:] for cells in chunk.columns], bad_rows, chunk.characters)


def _misfits(columns: list[Sequence[Any]]) -> dict[int, str]:
    return {row: value for values in reversed(columns) for row, value in enumerate(values) if type(value) is Misfit}


def _batch(chunk: Chunk, columns: list[Sequence[Any]], problems: dict[int, str]) -> Batch:
    lines, rows = chunk.lines, list(zip(*columns, strict=True))
    bad_rows = sorted([*chunk.bad_rows, *(BadRow(lines[row], problem) for row, problem in problems.items())])
    if problems:
        is_good = [row not in problems for row in range(len(rows))]
        lines, rows = list(compress(lines, is_good)), list(compress(rows, is_good))
    return Batch(lines, rows, bad_rows, chunk.characters)
