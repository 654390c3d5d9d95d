"""Parquet and Arrow, a batch at a time. A row's number stands for its line."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from p2node._exporting.arrow import is_mixed, restored
from p2node._loading.arrow_values import declared_types, values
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
            self.schema, self._batches = _open(source)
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


def _open(source: Source) -> tuple[Any, Iterator[Any]]:
    if source.kind == "Arrow stream":
        stream = pa.ipc.open_stream(source.stream)
        return stream.schema, iter(stream)
    if source.kind == "Arrow file":
        file = pa.ipc.open_file(source.whole(), options=pa.ipc.IpcReadOptions(use_threads=False))
        return file.schema, map(file.get_batch, range(file.num_record_batches))
    # With a buffer, a row group is read a page at a time, however large it is.
    file = pa.parquet.ParquetFile(source.whole(), buffer_size=2**16, pre_buffer=False, page_checksum_verification=True)
    size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
    return file.schema_arrow, file.iter_batches(_rows_per_chunk(file.metadata.num_rows, size), use_threads=False)


def _rows_per_chunk(rows: int, size: int) -> int:
    return max(1, min(_MOST_ROWS, rows * _CHUNK_BYTES // max(size, 1)))


def _halved(batch: Any) -> Iterator[tuple[Any, int]]:
    """Parts and their sizes. Rows may differ much in size, and a statement must not grow past its limit."""
    decoded = (each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in batch.columns)
    size = sum(each.nbytes + len(each) for each in decoded)
    if size <= 4 * _CHUNK_BYTES or batch.num_rows == 1:
        yield batch, size
    else:
        yield from _halved(batch.slice(0, batch.num_rows // 2))
        yield from _halved(batch.slice(batch.num_rows // 2))
