"""A run's input. It is read whole into a temporary file first, so that it is checked before anything takes effect."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from hashlib import sha256
from typing import IO, Any, NamedTuple

import msgpack

from dbops.jobs.code import Step
from dbops.jobs.records import Keyed, in_pieces, sealed
from dbops.model.errors import SqlError
from dbops.syntax.statement import parse
from p2node._client.connection import Connection
from p2node._errors import DataError, ProgrammingError, Unavailable, error_named
from p2node._loading.reader import Reader, SampleMisled
from p2node._loading.records import InputError, Note, Options

_BATCH_RECORDS = 5000
_BATCH_BYTES = 2 * 2**20


class Source(NamedTuple):
    # Each record with its place, from the top. After SampleMisled it is called again, with True.
    read: Callable[[bool], Iterable[tuple[int, Mapping[str, Any]]]]
    unit: str  # What a place counts.
    query: str | None = None


def from_records(records: Iterable[Mapping[str, Any]]) -> Source:
    return Source(lambda _: enumerate(records, 1), "record")


def from_file(path: str, options: Options | None = None, note: Note = lambda _: None) -> Source:
    def read(surveys_all: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        try:
            with Reader(path, options or Options(), note, surveys_all) as reader:
                names = [column.name for column in reader.settle()]
                for batch in reader.batches(reader.source.can_reopen and not surveys_all):
                    if batch.bad_rows:
                        raise DataError(f"{batch.bad_rows[0]} Nothing has run.")
                    yield from zip(batch.lines, [dict(zip(names, row, strict=True)) for row in batch.rows], strict=True)
                fields = (f"{column.name} {column.type.declaration}".rstrip() for column in reader.columns)
                note(f"read the fields {', '.join(fields)}")  # One odd cell makes text of a whole column.
        except InputError as error:
            raise DataError(f"{'standard input' if path == '-' else path}: {error}") from None

    return Source(read, "line")


def from_query(db: Connection, query: str) -> Source:
    def read(_: bool) -> Iterator[tuple[int, dict[str, Any]]]:
        cursor = db.execute(query)
        names = [column[0] for column in cursor.description or ()]
        if len(set(names)) < len(names):
            raise ProgrammingError(f"the query's columns need different names: {', '.join(names)}")
        yield from enumerate((dict(zip(names, row, strict=True)) for row in cursor), 1)
        if cursor.messages:  # They come after the last row.
            raise Unavailable(f"the query's result is not whole: {cursor.messages[0][1]}")

    if parse(query).may_write:
        raise ProgrammingError("a job's query must be a SELECT")
    return Source(read, "row", query)


def digest_of(query: str) -> str:
    return sha256(f"query {query.strip()}".encode(errors="replace")).hexdigest()


class Spooled:
    def __init__(self, file: IO[bytes], source: Source, step: Step) -> None:
        self._file = file
        try:
            self._fill(source, step, is_second_try=False)
        except SampleMisled:
            self._fill(source, step, is_second_try=True)

    def _fill(self, source: Source, step: Step, *, is_second_try: bool) -> None:
        self._file.truncate(self._file.seek(0))
        self.count, digest, pack = 0, sha256(), msgpack.Packer().pack
        for place, record in source.read(is_second_try):
            try:
                keyed = sealed(record, step.key, step.name)
            except SqlError as error:
                raise error_named(error.kind, f"{source.unit} {place}: {error}") from None
            self._file.write(pack(keyed))
            digest.update(keyed[1])
            self.count += 1
        self.digest = digest_of(source.query) if source.query else digest.hexdigest()

    def batches(self, start: int) -> Iterator[list[Keyed]]:
        self._file.seek(0)
        unpacker = msgpack.Unpacker(self._file)
        for _ in range(start):
            unpacker.skip()
        yield from in_pieces(unpacker, _BATCH_RECORDS, _BATCH_BYTES, lambda keyed: len(keyed[1]))
