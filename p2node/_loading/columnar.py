"""Parquet and Arrow, a batch at a time. A row's number stands for its line."""

import math
import struct
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from p2node._exporting.arrow import is_mixed, restored
from p2node._loading import iso
from p2node._loading.arrow_values import declared_types, decoded, values
from p2node._loading.format import Format
from p2node._loading.pandas_metadata import period_readers, range_index
from p2node._loading.records import Chunk, InputError, Note, Options
from p2node._loading.source import Source
from p2node._loading.typed_cells import TypedCells

_CHUNK_BYTES = 2**18
_MOST_ROWS = 4096
_STALE_INDEX = "pandas' index in this Arrow stream is for another number of rows. To ignore it, give --only-cells."


def open_columnar(source: Source, options: Options, note: Note) -> Format:
    parser = _Columnar(source, options, note)
    return Format(parser, TypedCells(options, note, parser.declared), "row")


class _Columnar:
    def __init__(self, source: Source, options: Options, note: Note) -> None:
        self._source, self._note, self._with_nan = source, note, set[str]()
        self._as_text: dict[str, Callable[[Any], str]] = {}  # For columns whose cells mean nothing as they are stored.
        with self._explained():
            self._schema, self._batches, count_rows = self._open()
            self._as_text |= period_readers(self._schema, options)
            self.headings: list[str] = self._schema.names
            self.declared = list(map(self._declared_types, self._schema))
            self._index = None
            # As in pandas, an index of another length is ignored. It was of a frame that has since been cut up.
            if (index := range_index(self._schema, options)) and count_rows() in (None, len(index[1])):
                self._index = index[1]
                self.headings.append(index[0])
                self.declared.append([int])
        self.left_out = Counter[str]()

    def chunks(self) -> Iterator[Chunk]:
        yield Chunk((), [()] * len(self.headings), [])  # A file without rows still has columns.
        row = 1
        with self._explained():
            for batch in self._batches:
                batch.validate(full=True)
                step = _rows_per_chunk(batch.num_rows, batch.nbytes)
                for start in range(0, batch.num_rows, step):
                    for part, size in _halved(batch.slice(start, step)):
                        columns = list(map(self._cells, self._schema, part.columns))
                        if self._index is not None:
                            columns.append(self._indexed(row - 1, part.num_rows))
                        yield Chunk(range(row, row + part.num_rows), columns, [], size)
                        row += part.num_rows
        if self._source.kind == "Arrow stream" and self._source.stream.has_run_out:  # pyarrow takes that for the end.
            raise InputError(f"this Arrow stream is cut short: it lacks its end-of-stream mark after row {row - 1:,}.")
        if self._index is not None and len(self._index) != row - 1:
            raise InputError(_STALE_INDEX)

    def _indexed(self, start: int, count: int) -> list[int]:
        cells = list((self._index or ())[start : start + count])
        if len(cells) < count:
            raise InputError(_STALE_INDEX)
        return cells

    def _declared_types(self, field: Any) -> list[type]:
        return [str] if field.name in self._as_text else [int, str] if is_mixed(field) else declared_types(field.type)

    def _cells(self, field: Any, array: Any) -> list[Any]:
        if is_mixed(field):
            return restored(field, array.to_pylist())
        cells = values(array)
        if as_text := self._as_text.get(field.name):
            texts = {cell: as_text(cell) for cell in set(cells) if isinstance(cell, int | bytes)}
            return list(map(texts.get, cells, cells))
        if declared_types(field.type) == [float] and any(cell != cell for cell in cells):
            if field.name not in self._with_nan:
                self._with_nan.add(field.name)
                self._note(f"column {field.name} has NaN, which SQL stores as NULL.")
            return [None if cell is None or math.isnan(cell) else cell for cell in cells]
        return cells

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except pa.ArrowNotImplementedError as error:
            raise InputError(f"pyarrow cannot read this {self._source.kind}: {error}") from None
        except (pa.ArrowException, OSError, ValueError) as error:
            raise InputError(f"this {self._source.kind} is damaged or cut short: {str(error).strip()}") from None

    def _open(self) -> tuple[Any, Iterator[Any], Callable[[], int | None]]:
        """The schema, the batches, and a way to count the rows beforehand."""
        if self._source.kind == "Arrow stream":
            stream = pa.ipc.open_stream(self._source.stream)
            return stream.schema, iter(stream), lambda: None
        if self._source.kind == "Arrow file":
            file = pa.ipc.open_file(self._source.whole(), options=pa.ipc.IpcReadOptions(use_threads=False))
            batches = partial(map, file.get_batch, range(file.num_record_batches))
            return file.schema, batches(), lambda: sum(map(len, batches()))
        file = _open_parquet(self._source)
        for column in map(file.schema.column, range(len(file.schema))):
            if column.converted_type == "INTERVAL":
                if column.path not in file.schema_arrow.names:
                    raise InputError(f"{column.path} has nested intervals, which cannot be read. Export them as text.")
                self._as_text[column.path] = _interval
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        rows = file.metadata.num_rows
        return file.schema_arrow, file.iter_batches(_rows_per_chunk(rows, size), use_threads=False), lambda: rows


def _open_parquet(source: Source) -> Any:
    """Spark's timestamps have a wider range than 64 bits of nanoseconds, into which pyarrow wraps them in silence."""
    # With a buffer, a row group is read a page at a time, however large it is.
    opened = partial(
        pa.parquet.ParquetFile, source.whole(), buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
    )
    fine = opened()
    columns = map(fine.schema.column, range(len(fine.schema)))
    if not (paths := [column.path for column in columns if column.physical_type == "INT96"]):
        return fine
    coarse, is_far, has_nanoseconds = opened(coerce_int96_timestamp_unit="us"), False, False
    wanted = [path.partition(".")[0] for path in paths] + paths
    for batches in zip(*(file.iter_batches(_MOST_ROWS, columns=wanted) for file in (coarse, fine)), strict=True):
        for micros, nanos in zip(*(batch.columns for batch in batches), strict=True):
            wrapped = micros.cast(nanos.type, safe=False)
            if not has_nanoseconds and not wrapped.equals(nanos):
                has_nanoseconds = repr(values(wrapped)) != repr(values(nanos))  # A NaN equals nothing.
            try:
                micros.cast(nanos.type)
            except pa.ArrowInvalid:
                is_far = True
    if is_far and has_nanoseconds:
        raise InputError(
            "some INT96 timestamps have nanoseconds, and some are before 1678 or after 2261. "
            "pyarrow cannot read both, so export them as text."
        )
    return coarse if is_far else fine


def _interval(stored: bytes) -> str:
    months, days, milliseconds = struct.unpack("<3I", stored)
    return iso.interval(months, days, milliseconds, 3)


def _rows_per_chunk(rows: int, size: int) -> int:
    return max(1, min(_MOST_ROWS, rows * _CHUNK_BYTES // max(size, 1)))


def _halved(batch: Any) -> Iterator[tuple[Any, int]]:
    """Parts and their sizes. Rows may differ much in size, and a statement must not grow past its limit."""
    size = sum(each.nbytes + len(each) for each in map(decoded, batch.columns))
    if size <= 4 * _CHUNK_BYTES or batch.num_rows == 1:
        yield batch, size
    else:
        yield from _halved(batch.slice(0, batch.num_rows // 2))
        yield from _halved(batch.slice(batch.num_rows // 2))
