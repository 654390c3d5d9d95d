"""Stores the rows of files in order, one atomic statement at a time.

So what is stored is always the input up to some line, and a load that stops can say exactly where to go on.
"""

import shlex
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from elements.errors import Error
from p2node._client.connection import Connection
from p2node._client.parameters import PackedSets
from p2node._client.permission import restricted_name
from p2node._errors import DataError, IntegrityError, OutcomeUnknown
from p2node._loading.conversion import Column, Type
from p2node._loading.names import quoted
from p2node._loading.read_ahead import MAX_ROWS, merged, read_ahead
from p2node._loading.reader import Reader, SampleMisled
from p2node._loading.records import BadRow, Batch, InputError, NoRecords, Note, Options
from p2node._loading.several import FileError, label, naming, notes_of, options_of, shared_columns
from p2node._loading.spellings import Ledger
from p2node._loading.target import Target, declared_columns, make_plan
from p2node._terminal import counted

_FILES_LISTED = 5


class LoadError(Error):
    """Says what went wrong, what is stored, and how to go on."""


class _BadRowError(Error):
    pass


def _listed(paths: Sequence[str]) -> str:
    return shlex.join(paths) if len(paths) <= _FILES_LISTED else f"the {len(paths):,} files from {paths[0]} on"


def _ignore(note: str) -> None:
    pass


class Loader:
    """`db` must commit each statement. `progress` gets the rows stored, the bytes read, and the file's size if any."""

    def __init__(
        self,
        db: Connection,
        paths: Sequence[str],
        target: Target,
        options: Options,
        skips_bad_rows: bool,
        note: Note,
        progress: Callable[[int, int, int | None], None],
    ) -> None:
        self._db, self._paths, self._target, self._options = db, paths, target, options
        self._skips_bad_rows, self._shared_note, self._progress = skips_bad_rows, note, progress
        self._forget()
        self._sent: Sequence[int] = ()  # The lines of the statement whose outcome is not yet known.
        self._is_interrupted = False

    def _forget(self) -> None:
        self.stored = 0
        self.left_out = Counter[str]()  # By noun.
        self.created: list[Column] | None = None
        self._file, self._unit = 0, "line"  # Which of the paths is being read, and what its places are called.
        self._next_line = self._options.from_line  # Every row before it is dealt with.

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

    def _note(self, text: str) -> None:
        notes_of(self._paths[self._file], self._paths, self._shared_note)(text)

    def _load(self, surveys_all: bool) -> None:
        declared, shared = declared_columns(self._db, self._target), []
        self._options = replace(self._options, table_columns={name: kind.is_number for name, kind in declared.items()})
        ledger = Ledger() if len(self._paths) > 1 else None
        if ledger and declared:
            self._check_columns(declared)
        elif ledger:
            shared = shared_columns(self._paths, self._options, surveys_all, ledger)
        for number, path in enumerate(self._paths):
            options = options_of(number, self._options, shared)
            self._file, self._next_line, self._unit = number, options.from_line, "line"
            try:
                reader = Reader(path, options, self._note, surveys_all, ledger)
            except NoRecords:
                if declared or shared:
                    continue
                raise
            with reader:
                self._unit = reader.unit
                self._plan = make_plan(self._db, self._target, declared, reader, self._note, shared)
                self._load_file(reader, can_start_again=reader.source.can_reopen and not declared and not surveys_all)

    def _check_columns(self, declared: dict[str, Type]) -> None:
        """So that a file that does not suit the table is found before any is stored."""
        for path in self._paths:
            with naming(path), suppress(NoRecords), Reader(path, self._options, _ignore, ledger=Ledger()) as reader:
                make_plan(self._db, self._target, declared, reader, _ignore)

    def _load_file(self, reader: Reader, can_start_again: bool) -> None:
        source = reader.source
        with closing(read_ahead(merged(reader.batches(can_start_again)))) as batches:
            for batch, packed in batches:
                if batch.bad_rows and not self._skips_bad_rows and not self.stored and source.can_reopen:
                    # The corrected file can simply be loaded again.
                    raise _BadRowError(batch.bad_rows[0].described(self._unit))
                self._store_batch(batch, packed)
                self._progress(self.stored, source.position_bytes, source.size_bytes)
        self._create()
        self.left_out += reader.left_out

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
        self._forget()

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
            raise _BadRowError(row.described(self._unit))
        self.left_out["bad row"] += 1
        self._note(f"skipped {row.described(self._unit)}")

    def _explanation(self, error: BaseException) -> str:
        cause = "interrupted" if isinstance(error, KeyboardInterrupt) else str(error)
        path, rest = self._paths[self._file], self._paths[self._file :]
        if isinstance(error, InputError | _BadRowError) and not isinstance(error, FileError):
            cause = f"{label(path)}: {cause}"
        table, line, unit = self._target.name, self._next_line, self._unit
        of_file, inputs = "", "the same input"
        if len(self._paths) > 1:
            of_file, inputs = f" of {path}", f"--table {shlex.quote(table)} and only {_listed(rest)}"
        stored = f"Stored in {table}: {counted(self.stored, 'row')}, from before {unit} {line}{of_file}."
        if self._sent:
            first, last = self._sent[0], self._sent[-1]
            return (
                f"{cause}\n{stored} The {counted(len(self._sent), 'row')} of {unit}s {first} to {last} "
                "may be stored too: all or none.\n"
                f"Count the table's rows. Then go on with --from-line {last + 1} if so, or --from-line {first} if not."
                + f" Give {inputs}."
                * bool(of_file)
            )
        skipping = " To leave out bad rows, give --skip-bad-rows." if isinstance(error, _BadRowError) else ""
        if self.stored:
            anew = f" To start anew, first DROP TABLE {quoted(table)}." if self.created else ""
            return f"{cause}\n{stored}\nTo go on from there with {inputs}, give --from-line {line}.{skipping}{anew}"
        if isinstance(error, OutcomeUnknown):
            return f"{cause}\nThe table {table} may or may not exist now. If it does, DROP it before loading again."
        return f"{cause}\nNothing was stored{f', but {table} was created' if self.created else ''}.{skipping}"
