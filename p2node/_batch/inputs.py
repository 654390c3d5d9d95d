"""A run's input. It is read whole into a temporary file first, so that it is checked before anything takes effect."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from typing import IO, Any, NamedTuple

import msgpack

from dbops.jobs.code import Step
from dbops.jobs.records import Keyed, in_pieces, sealed
from dbops.model.errors import SqlError
from dbops.syntax.statement import parse
from p2node._client.connection import Connection
from p2node._errors import DataError, ProgrammingError, Unavailable, error_named
from p2node._loading.conversion import Column
from p2node._loading.reader import Reader, SampleMisled
from p2node._loading.records import InputError, NoRecords, Note, Options
from p2node._loading.several import expanded, naming, notes_of, options_of, settle_among, shared_columns
from p2node._loading.spellings import Ledger

_BATCH_RECORDS = 5000
_BATCH_BYTES = 2 * 2**20


class Source(NamedTuple):
    # Each record with its place, such as "line 3", from the top. After SampleMisled it is called again, with True.
    read: Callable[[bool], Iterable[tuple[str, Mapping[str, Any]]]]
    query: str | None = None


def from_records(records: Iterable[Mapping[str, Any]]) -> Source:
    return Source(lambda _: ((f"record {number}", record) for number, record in enumerate(records, 1)))


def from_files(
    patterns: Iterable[str],
    options: Options | None = None,
    note: Note = lambda _: None,
    left_out: Counter[str] | None = None,
) -> Source:
    """`left_out` gets the counts of the rows that are no records."""
    settled, counts = options or Options(), Counter[str]() if left_out is None else left_out

    def read(surveys_all: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        counts.clear()
        try:
            paths = expanded(patterns)
            ledger = Ledger() if len(paths) > 1 else None
            shared = shared_columns(paths, settled, surveys_all, ledger) if ledger else []
            columns = shared
            for number, path in enumerate(paths):
                own, own_note = options_of(number, settled, shared), notes_of(path, paths, note)
                with naming(path), suppress(NoRecords), Reader(path, own, own_note, surveys_all, ledger) as reader:
                    yield from _records(reader, shared, f"{path}: " if shared else "", surveys_all)
                    counts.update(reader.left_out)
                    columns = shared or reader.columns
        except InputError as error:
            raise DataError(str(error)) from None
        if fields := [f"{column.name} {column.type.declaration}".rstrip() for column in columns]:
            note(f"read the fields {', '.join(fields)}")  # One odd cell makes text of a whole column.

    return Source(read)


def _records(
    reader: Reader, shared: list[Column], prefix: str, surveys_all: bool
) -> Iterator[tuple[str, dict[str, Any]]]:
    can_start_again = reader.source.can_reopen and not surveys_all
    names, absent = settle_among(reader, shared), dict.fromkeys(column.name for column in shared)
    for batch in reader.batches(can_start_again):
        if batch.bad_rows:
            raise DataError(f"{prefix}{batch.bad_rows[0].described(reader.unit)} Nothing has run.")
        for line, row in zip(batch.lines, batch.rows, strict=True):
            yield f"{prefix}{reader.unit} {line}", absent | dict(zip(names, row, strict=True))


def from_query(db: Connection, query: str) -> Source:
    def read(_: bool) -> Iterator[tuple[str, dict[str, Any]]]:
        cursor = db.execute(query)
        names = [column[0] for column in cursor.description or ()]
        if len(set(names)) < len(names):
            raise ProgrammingError(f"the query's columns need different names: {', '.join(names)}")
        yield from ((f"row {number}", dict(zip(names, row, strict=True))) for number, row in enumerate(cursor, 1))
        if cursor.messages:  # They come after the last row.
            raise Unavailable(f"the query's result is not whole: {cursor.messages[0][1]}")

    if parse(query).may_write:
        raise ProgrammingError("a job's query must be a SELECT")
    return Source(read, query)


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
                raise error_named(error.kind, f"{place}: {error}") from None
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
