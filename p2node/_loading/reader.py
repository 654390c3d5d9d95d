"""A file as batches of typed rows, in bounded memory.

Types come from a sample at the start of the file. Each later cell is still checked, so none is changed in silence.
"""

import sys
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import compress
from typing import Any

from p2node._loading.conversion import Column, Misfit, Type
from p2node._loading.format import Cells
from p2node._loading.formats import open_format
from p2node._loading.names import column_names, find_name
from p2node._loading.partitions import partitions
from p2node._loading.records import BadRow, Batch, Chunk, InputError, NoRecords, Note, Options, shown
from p2node._loading.source import Source
from p2node._loading.spellings import Ledger
from p2node._loading.typed_cells import TypedCells
from p2node._terminal import counted

SAMPLE_CHARACTERS = 2**21


class SampleMisled(Exception):
    """A later row needs other columns or types. A reader with `surveys_all` gets them right."""


class Reader(ExitStack):
    """Open it, look at `columns`, perhaps `adopt` a table's types, and then take the `batches`.

    `surveys_all` takes the types from the whole file, which must then be one that can be read twice.
    Several files for one table share a `ledger`, and --type may then name another file's column.
    """

    def __init__(
        self, path: str, options: Options, note: Note, surveys_all: bool = False, ledger: Ledger | None = None
    ) -> None:
        super().__init__()
        self._options, self._note, self._is_alone, self._ledger = options, note, not ledger, ledger or Ledger()
        self._least: Mapping[str, Type] = {}
        self._given: dict[str, Column] = {}
        self._columns: dict[int, Column] = {}  # By their place in the file.
        self.partitions = {} if options.only_cells else partitions(path, options.nulls)
        with ExitStack() as opened:
            if surveys_all:
                with Source(path) as source:
                    self._cells = self._open(source)
                    for chunk in self._chunks:
                        self._cells.see(chunk)
            headings = self._parser.headings if surveys_all else None
            self.source = opened.enter_context(Source(path))
            cells = self._open(self.source)
            self._cells = self._cells if surveys_all else cells
            self._parser.headings = headings or self._parser.headings  # The survey may have met more JSON keys.
            self._sample = _take_sample(self._chunks)
            for chunk in self._sample:
                self._cells.see(chunk)
            self._choose_columns()
            self.enter_context(opened.pop_all())

    def _open(self, source: Source) -> Cells:
        self._left_out = Counter[str]()
        self._parser, cells, self.unit = open_format(source, self._options, self._note, self._left_out, self._ledger)
        self._chunks = self._parser.chunks()
        if self._options.to_line and self.unit != "line":  # Text is cut before it is parsed.
            self._chunks = (self._within(chunk, range(self._options.to_line + 1)) for chunk in self._chunks)
        return cells

    @property
    def is_typed(self) -> bool:
        return isinstance(self._cells, TypedCells)

    @property
    def left_out(self) -> Counter[str]:
        """So far, by noun. Bad rows are not among them."""
        return self._parser.left_out + self._left_out

    @property
    def columns(self) -> list[Column]:
        """The file's own, and then those of its folders."""
        return [*self._columns.values(), *map(self._partition_column, self.partitions)]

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

    def widen(self, types: Mapping[str, Type]) -> None:
        """Infer no narrower types than these, which other files need."""
        self._least = types

    def settle(self) -> list[Column]:
        """Decide the types. Raises if the decimal mark is ambiguous."""
        self._decide(self._sample)
        for place, column in self._columns.items():
            self._columns[place] = self._given.get(column.name) or self._inferred(place)
        inferred = {place: column for place, column in self._columns.items() if column.name not in self._given}
        self._cells.explain(inferred, self._sample[0])
        self._converters = self._cells.converters(self._columns)
        self._constants = [each.value(self._partition_column(name)) for name, each in self.partitions.items()]
        return self.columns

    def own_types(self) -> dict[str, Type]:
        """After `settle`. What this file needs of columns that it shares with others."""
        types = {column.name: self._cells.type(place) for place, column in self._columns.items()}
        types |= {name: each.type for name, each in self.partitions.items()}
        return types | {name: column.type for name, column in self._given.items()}

    def batches(self, can_start_again: bool = False) -> Iterator[Batch]:
        """After `settle`. A row that the sample did not foresee is a bad row, or else raises SampleMisled."""
        last = None
        while chunk := (self._sample.popleft() if self._sample else next(self._chunks, None)):
            if chunk.is_pause:
                yield Batch((), (), [], is_pause=True)
                continue
            last = chunk if chunk.lines else last
            if self._options.from_line > 1:
                chunk = self._within(chunk, range(self._options.from_line, sys.maxsize))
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
            values += [[constant] * len(chunk.lines) for constant in self._constants]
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
            if bad_rows:
                raise InputError(bad_rows[0].described(self.unit))
            raise (InputError if any(chunk.lines for chunk in self._sample) else NoRecords)("there is nothing to load")
        if options.columns and len(options.columns) != len(places):
            raise InputError(f"there are {counted(len(places), 'column')}, but --columns names {len(options.columns)}")
        names = column_names(options.columns or [headings[place] for place in places])
        self._columns = {place: Column(name, Type.UNKNOWN) for place, name in zip(places, names, strict=True)}
        self.partitions = {name: each for name, each in self.partitions.items() if not find_name(name, names)}
        for wanted, type_name in options.types.items():
            if self._is_alone or find_name(wanted, [*names, *self.partitions]):
                name = find_column(wanted, self.columns, "--type")
                self._given[name] = Column(name, Type(type_name), is_forced=True)

    def _decide(self, chunks: Sequence[Chunk]) -> None:
        self._cells.decide({place: self._given.get(c.name, c) for place, c in self._columns.items()}, chunks)

    def _inferred(self, place: int) -> Column:
        name = self._columns[place].name
        return settled(name, wider(self._least.get(name, Type.UNKNOWN), self._cells.type(place), self.is_typed))

    def _partition_column(self, name: str) -> Column:
        kind = wider(self._least.get(name, Type.UNKNOWN), self.partitions[name].type, is_typed=False)
        return self._given.get(name) or settled(name, kind)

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

    def _within(self, chunk: Chunk, wanted: range) -> Chunk:
        start, end = bisect_left(chunk.lines, wanted.start), bisect_left(chunk.lines, wanted.stop)
        bad_rows = [row for row in chunk.bad_rows if row.line in wanted]
        self._left_out["row"] += len(chunk.lines) - (end - start) + len(chunk.bad_rows) - len(bad_rows)
        columns = [cells[start:end] for cells in chunk.columns]
        return chunk._replace(lines=chunk.lines[start:end], columns=columns, bad_rows=bad_rows)


def find_column(wanted: str, columns: Sequence[Column], flag: str) -> str:
    names = [column.name for column in columns]
    if (name := find_name(wanted, names)) is None:
        raise InputError(f"{flag} names {shown(wanted)}, but the columns are {', '.join(names)}")
    return name


def wider(one: Type, other: Type, is_typed: bool) -> Type:
    """A type for the values of both. Cells that have no types of their own are all text, if some are."""
    types = {one, other} - {Type.UNKNOWN}
    if len(types) < 2:
        return types.pop() if types else Type.UNKNOWN
    if Type.MARKERS in types and Type.BLOB not in types:
        return (types - {Type.MARKERS}).pop()
    if types == {Type.INTEGER, Type.REAL}:
        return Type.REAL
    return Type.ANY if is_typed or types & {Type.ANY, Type.BLOB} else Type.TEXT


def settled(name: str, kind: Type) -> Column:
    return Column(name, Type.TEXT if kind is Type.MARKERS else kind)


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


def _misfits(columns: list[Sequence[Any]]) -> dict[int, str]:
    return {row: value for values in reversed(columns) for row, value in enumerate(values) if type(value) is Misfit}


def _batch(chunk: Chunk, columns: list[Sequence[Any]], problems: dict[int, str]) -> Batch:
    lines, rows = chunk.lines, list(zip(*columns, strict=True))
    bad_rows = sorted([*chunk.bad_rows, *(BadRow(lines[row], problem) for row, problem in problems.items())])
    if problems:
        is_good = [row not in problems for row in range(len(rows))]
        lines, rows = list(compress(lines, is_good)), list(compress(rows, is_good))
    return Batch(lines, rows, bad_rows, chunk.characters)
