"""Parquet and Arrow, a batch at a time. A row's number stands for its line."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from p2node._exporting.arrow import is_mixed, restored
from p2node._loading.arrow_values import declared_types, decoded, values
from p2node._loading.format import Format
from p2node._loading.records import Chunk, InputError, Note, Options
from p2node._loading.source import Source
from p2node._loading.typed_cells import TypedCells

_CHUNK_BYTES = 2**18
_MOST_ROWS = 4096


def open_columnar(source: Source, options: Options, note: Note) -> Format:
    parser = _Columnar(source, note)
    declared = [[int, str] if is_mixed(field) else declared_types(field.type) for field in parser.schema]
    return Format(parser, TypedCells(options, note, declared), "row")


class _Columnar:
    def __init__(self, source: Source, note: Note) -> None:
        self._source, self._note, self._with_nan = source, note, set[str]()
        with self._explained():
            self.schema, self._batches = _open(source, note)
            _warn_of_pandas(self.schema, note)
            self.headings: list[str] = self.schema.names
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
                        columns = list(map(self._cells, self.schema, part.columns))
                        yield Chunk(range(row, row + part.num_rows), columns, [], size)
                        row += part.num_rows
        if self._source.kind == "Arrow stream" and self._source.stream.has_run_out:  # pyarrow takes that for the end.
            raise InputError(f"this Arrow stream is cut short: it lacks its end-of-stream mark after row {row - 1:,}.")

    def _cells(self, field: Any, array: Any) -> list[Any]:
        if is_mixed(field):
            return restored(field, array.to_pylist())
        cells = values(array)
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


def _open(source: Source, note: Note) -> tuple[Any, Iterator[Any]]:
    if source.kind == "Arrow stream":
        stream = pa.ipc.open_stream(source.stream)
        return stream.schema, iter(stream)
    if source.kind == "Arrow file":
        file = pa.ipc.open_file(source.whole(), options=pa.ipc.IpcReadOptions(use_threads=False))
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    # With a buffer, a row group is read a page at a time, however large it is.
    opened = partial(
        pa.parquet.ParquetFile, source.whole(), buffer_size=2**16, pre_buffer=False, page_checksum_verification=True
    )
    file = opened()
    columns = list(map(file.schema.column, range(len(file.schema))))
    if int96 := [column.path for column in columns if column.physical_type == "INT96"]:
        coarse = opened(coerce_int96_timestamp_unit="us")
        if not _fits_nanoseconds(coarse, file.schema_arrow, int96):
            file = coarse
            note("some timestamps are before 1678 or after 2261, so all are read to the microsecond.")
    for column in columns:
        if column.converted_type == "INTERVAL":
            note(f"column {column.path} has intervals, which are stored as Parquet's 12 bytes. Export them as text.")
    size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    return file.schema_arrow, file.iter_batches(_rows_per_chunk(file.metadata.num_rows, size), use_threads=False)


def _fits_nanoseconds(file: Any, schema: Any, columns: list[str]) -> bool:
    """Spark's timestamps have a wider range than 64 bits of nanoseconds, into which pyarrow wraps them in silence."""
    for batch in file.iter_batches(_MOST_ROWS, columns=[path.partition(".")[0] for path in columns] + columns):
        for name, array in zip(batch.schema.names, batch.columns, strict=True):
            try:
                array.cast(schema.field(name).type)
            except pa.ArrowInvalid:
                return False
    return True


def _warn_of_pandas(schema: Any, note: Note) -> None:
    """What pandas keeps in its own metadata, and not in the cells."""
    described = schema.pandas_metadata or {}
    for index in described.get("index_columns", ()):
        if isinstance(index, dict) and index.get("name") is not None:
            note(f"pandas wrote no cells for the index {index['name']}. To load it, save the frame with index=True.")
    for column in described.get("columns", ()):
        if str(column.get("numpy_type")).startswith("period["):
            note(f"column {column.get('name')} has pandas' periods, which are counts from 1970. Save them as text.")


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
