"""Stores a file's rows in order, one atomic statement at a time.

So what is stored is always the file up to some line, and a load that stops can say exactly where to go on.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any

from elements.errors import Error
from p2node._client.connection import Connection
from p2node._client.parameters import PackedSets
from p2node._client.permission import restricted_name
from p2node._errors import DataError, IntegrityError, OutcomeUnknown
from p2node._loading.conversion import Column
from p2node._loading.names import quoted
from p2node._loading.read_ahead import MAX_ROWS, merged, read_ahead
from p2node._loading.reader import Reader, SampleMisled
from p2node._loading.records import BadRow, Batch, InputError, Note, Options, counted
from p2node._loading.target import Target, make_plan


class LoadError(Error):
    """Says what went wrong, what is stored, and how to go on."""


class _BadRowError(Error):
    pass


class Loader:
    """`db` must commit each statement. `progress` gets the rows stored, the bytes read, and the file's size if any."""

    def __init__(
        self,
        db: Connection,
        path: str,
        target: Target,
        options: Options,
        skips_bad_rows: bool,
        note: Note,
        progress: Callable[[int, int, int | None], None],
    ) -> None:
        self._db, self._path, self._target, self._options = db, path, target, options
        self._skips_bad_rows, self._note, self._progress = skips_bad_rows, note, progress
        self.stored = self.skipped = 0
        self.created: list[Column] | None = None
        self._next_line = options.from_line  # Every row before it is dealt with.
        self._sent: Sequence[int] = ()  # The lines of the statement whose outcome is not yet known.
        self._is_interrupted = False

    def run(self) -> None:
        try:
            try:
                self._load(surveys_all=False)
            except SampleMisled:
                self._start_again()
                self._load(surveys_all=True)
        except (Error, KeyboardInterrupt) as error:
            raise LoadError(self._explanation(error)) from error

    def interrupt(self) -> None:
        """For a signal handler. The first time, it lets a statement end, so that its outcome is known."""
        if not self._sent or self._is_interrupted:
            raise KeyboardInterrupt
        self._is_interrupted = True

    def _load(self, surveys_all: bool) -> None:
        with Reader(self._path, self._options, self._note, surveys_all) as reader:
            self._plan, source = make_plan(self._db, self._target, reader, self._note), reader.source
            can_start_again = source.can_reopen and bool(self._plan.create) and not surveys_all
            with closing(read_ahead(merged(reader.batches(can_start_again)))) as batches:
                for batch, packed in batches:
                    if batch.bad_rows and not self._skips_bad_rows and not self.stored and source.can_reopen:
                        raise _BadRowError(batch.bad_rows[0])  # The corrected file can simply be loaded again.
                    self._store_batch(batch, packed)
                    self._progress(self.stored, source.position_bytes, source.size_bytes)
            self._create()

    def _create(self) -> None:
        if self._plan.create and not self.created:
            if name := restricted_name(self._db):  # To it, a table without a grant looks like none.
                raise Error(
                    f"permission denied: {name} has no grant on a table {self._target.name}, "
                    "and creating one needs an admin key"
                )
            self._db.execute(self._plan.create)
            self.created = self._plan.columns

    def _start_again(self) -> None:
        if self.created:
            table = quoted(self._target.name)
            if self._db.execute(f"SELECT count(*) FROM {table}").fetchall() != [(self.stored,)]:
                raise InputError("a later row needs other types, but someone else has already written to the table.")
            self._note("a later row needs other columns or types than the first ones did. Starting again.")
            self._db.execute(f"DROP TABLE {table}")
        self.created, self.stored, self.skipped, self._next_line = None, 0, 0, self._options.from_line

    def _store_batch(self, batch: Batch, packed: PackedSets | None) -> None:
        stops = batch.bad_rows and not self._skips_bad_rows
        count = bisect_left(batch.lines, batch.bad_rows[0].line) if stops else len(batch.lines)
        for start in range(0, count, 2 * MAX_ROWS):
            end = min(start + 2 * MAX_ROWS, count)
            self._store(
                batch.lines[start:end], batch.rows[start:end], packed if end - start == len(batch.rows) else None
            )
        for row in batch.bad_rows:
            self._reject(row)

    def _store(self, lines: Sequence[int], rows: Sequence[tuple[Any, ...]], packed: PackedSets | None = None) -> None:
        """A statement that is refused changes nothing, so halving it finds the row at fault."""
        self._create()
        self._sent = lines
        try:
            changed = self._db.executemany(self._plan.insert, packed or rows).rowcount
        except OutcomeUnknown:
            raise
        except (IntegrityError, DataError) as error:
            self._sent, refusal = (), f"{error}."
        except Error:
            self._sent = ()
            raise
        else:
            self.stored, self._next_line, self._sent, refusal = self.stored + changed, lines[-1] + 1, (), ""
        if self._is_interrupted:
            raise KeyboardInterrupt
        if refusal and len(rows) == 1:
            self._reject(BadRow(lines[0], refusal))
        elif refusal:
            half = len(rows) // 2
            self._store(lines[:half], rows[:half])
            self._store(lines[half:], rows[half:])

    def _reject(self, row: BadRow) -> None:
        if not self._skips_bad_rows:
            self._next_line = row.line
            raise _BadRowError(row)
        self.skipped += 1
        self._note(f"skipped {row}")

    def _explanation(self, error: BaseException) -> str:
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
        if isinstance(error, InputError | _BadRowError):
            cause = f"{'standard input' if self._path == '-' else self._path}: {cause}"
        table, line = self._target.name, self._next_line
        stored = f"Stored in {table}: {counted(self.stored, 'row')}, from before line {line}."
        if self._sent:
            first, last = self._sent[0], self._sent[-1]
            return (
                f"{cause}\n{stored} The {counted(len(self._sent), 'row')} of lines {first} to {last} "
                "may be stored too: all or none.\n"
                f"Count the table's rows. Then go on with --from-line {last + 1} if so, or --from-line {first} if not."
            )
        skipping = " To leave out bad rows, give --skip-bad-rows." if isinstance(error, _BadRowError) else ""
        if self.stored:
            anew = f" To start anew, first DROP TABLE {quoted(table)}." if self.created else ""
            return (
                f"{cause}\n{stored}\nTo go on from there with the same input, give --from-line {line}.{skipping}{anew}"
            )
        if isinstance(error, OutcomeUnknown):
            return f"{cause}\nThe table {table} may or may not exist now. If it does, DROP it before loading again."
        return f"{cause}\nNothing was stored{f', but {table} was created' if self.created else ''}.{skipping}"
