"""Runs the statements and dot commands of a script or a shell, and prints what comes of them."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from dbops.syntax.statement import Kind, parse
from elements.errors import Error
from p2node._cli.copying import progress_display
from p2node._cli.export import Export
from p2node._cli.progress_line import ProgressLine
from p2node._cli.results import FORMATS, Writer, width_of_terminal
from p2node._client.connection import Connection
from p2node._client.cursor import Cursor
from p2node._client.loop import finish
from p2node._client.partial import leave_to
from p2node._client.script import Bursts, Steps
from p2node._client.statement import SqlRow
from p2node._client.transaction import ROLLED_BACK
from p2node._errors import OperationalError, OutcomeUnknown, ProgrammingError
from p2node._terminal import counted, pipe_utf8, printable

COMMANDS = {
    ".tables": "List the tables and views.",
    ".schema [NAME]": "Show how everything was created, or one table or view.",
    ".format NAME": f"Print results as one of {', '.join(FORMATS)}.",
    ".help": "Show this list.",
    ".quit": "Leave, as does Ctrl-D.",
}
_BATCH_ROWS = 1000


def _report(outcome: str, started: float) -> None:
    if sys.stderr.isatty():
        took_s = time.perf_counter() - started
        took = f"{took_s * 1000:.1f} ms" if took_s < 1 else f"{took_s:.2f} s"
        click.secho(f"{outcome} in {took}", dim=True, err=True)


class Console:
    def __init__(self, db: Connection, writer: Writer, export: Export | None = None) -> None:
        leave_to(__name__)
        self.db = db
        self._writer, self._export = writer, export
        self._rows = 0
        self._is_interrupted = False
        self._progress = ProgressLine()
        if sys.stderr.isatty():
            db._session.on_progress = self._progress.show

    def run(self, step: str) -> None:
        """A statement or a dot command. Raises EOFError to leave."""
        (self._command if step.startswith(".") else self._statement)(step)

    def run_all(self, bursts: Bursts, steps: Steps) -> None:
        """Removes each once it has run."""
        while steps:
            started, before = time.perf_counter(), len(steps)
            with self._interruptible():
                finish(bursts.advance(steps))
                if self._is_interrupted:
                    raise OperationalError("interrupted")
            if len(steps) < before:
                _report(counted(before - len(steps), "statement"), started)
            if steps:
                self.run(steps[0][1])
                steps.popleft()

    def roll_back(self) -> bool:
        """Returns whether there was a transaction."""
        was_open = self.db.in_transaction
        self.db.rollback()
        return was_open

    def _statement(self, sql: str) -> None:
        started, self._rows = time.perf_counter(), 0
        if self._writer.format_name in ("csv", "tsv"):
            self.db._session.state["declared_types"] = True
        with self._interruptible(), self._keeping_changes(sql), self.db.execute(sql) as cursor:
            names = [column[0] for column in cursor.description or ()]
            if names and self._export:
                self._write_result(self._export, names, cursor)
            elif names:
                self._print_result(names, cursor)
        for _, warning in cursor.messages:
            click.echo(f"warning: {printable(str(warning))}", err=True)
        changed = f"{counted(cursor.rowcount, 'row')} changed" if cursor.rowcount >= 0 else "done"
        _report(counted(self._rows, "row") if cursor.description else changed, started)

    def _print_result(self, names: list[str], cursor: Cursor) -> None:
        if self._writer.format_name != "table":
            pipe_utf8()
        width = width_of_terminal(sys.stdout)
        batches = self._batches(lambda: cursor.fetchmany(_BATCH_ROWS))
        for text in self._writer.texts(names, batches, width, cursor._declared):
            self._progress.clear()
            sys.stdout.write(text)
            sys.stdout.flush()

    def _write_result(self, export: Export, names: list[str], cursor: Cursor) -> None:
        def fetch() -> list[SqlRow]:
            """The rows that have come, since a fixed number of large ones could fill the memory."""
            show("reading", self._rows)
            return cursor.fetchmany(1) + cursor._take(_BATCH_ROWS)

        def count_written(rows: int) -> None:
            show("writing", rows)
            self._stop_if_interrupted()

        with self._progress.hidden(), progress_display() as show:
            export.write(names, cursor._declared, self._batches(fetch), count_written)
        self._stop_if_interrupted()

    def _batches(self, fetch: Callable[[], list[SqlRow]]) -> Iterator[list[SqlRow]]:
        while rows := fetch():
            self._rows += len(rows)
            yield rows
            self._stop_if_interrupted()

    def _stop_if_interrupted(self) -> None:
        if self._is_interrupted:
            raise OperationalError("interrupted while writing the result")

    @contextmanager
    def _keeping_changes(self, sql: str) -> Iterator[None]:
        """What a DELETE returns exists nowhere else. So it commits only once that is in the file, which then stays."""
        if not (export := self._export) or parse(sql).kind is not Kind.WRITE or not parse(sql).has("returning"):
            yield
            return
        export.expect_result()
        if commits := not self.db.in_transaction:
            self.db.begin()
        yield
        export.holds_changes = True
        try:
            if commits:
                self.db.commit()
        except Error as error:
            export.holds_changes = isinstance(error, OutcomeUnknown)
            raise

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Ctrl-C asks the node to stop, and its answer says whether anything changed. A second one does not wait."""

        def interrupt(*_: object) -> None:
            if self._is_interrupted:
                raise OperationalError("interrupted without waiting for the node")
            self._is_interrupted = True
            self.db.interrupt()

        self._is_interrupted = False
        previous = signal.signal(signal.SIGINT, interrupt)
        try:
            yield
            if self._is_interrupted and self.db.in_transaction:  # Too late for the statement, but not for the rest.
                raise OperationalError("interrupted")
        except Error as error:
            if self._is_interrupted and self.roll_back():
                raise OperationalError(f"{error}; {ROLLED_BACK}") from None
            raise
        finally:
            self._progress.clear()
            signal.signal(signal.SIGINT, previous)

    def _command(self, line: str) -> None:
        match line.strip().rstrip(";").split(maxsplit=1):
            case [".tables"]:
                tables = "type IN ('table', 'view') AND name != 'sqlite_sequence'"
                self._print(f"SELECT name FROM sqlite_master WHERE {tables} ORDER BY name")
            case [".schema"]:
                self._print("SELECT sql || ';' FROM sqlite_master WHERE sql IS NOT NULL")
            case [".schema", name]:
                query = "SELECT sql || ';' FROM sqlite_master WHERE sql IS NOT NULL AND tbl_name = ? COLLATE NOCASE"
                if not self._print(query, name.strip("\"'")):
                    raise ProgrammingError(f"no such table: {name}")
            case [".format", name] if name in FORMATS:
                if self._export:
                    raise ProgrammingError(".format cannot change the format of --output")
                self._writer.format_name = name
            case [".format", *_]:
                raise ProgrammingError(f".format takes one of {', '.join(FORMATS)}")
            case [".help"]:
                click.echo("\n".join(f"{usage:24}{purpose}" for usage, purpose in COMMANDS.items()))
            case [".quit" | ".exit"]:
                raise EOFError
            case _:
                raise ProgrammingError(f"{line.strip()} is not one of {', '.join(COMMANDS)}")

    def _print(self, query: str, *parameters: str) -> bool:
        with self._interruptible():
            rows = self.db.execute(query, parameters).fetchall()
        pipe_utf8()
        for (text,) in rows:
            click.echo(printable(text))
        return bool(rows)
