"""`p2node sql --output`: the one result of a script, in a file."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import click

from elements.errors import Error
from p2node._cli.copying import note
from p2node._cli.results import FORMATS, Writer, width_of_terminal
from p2node._errors import ProgrammingError
from p2node._exporting.arrow import pyarrow_for, write_parquet
from p2node._exporting.rows import Batches
from p2node._new_file import is_stream, output_file, reporting

FILE_FORMATS = *FORMATS, "parquet", "xlsx"

_SUFFIXES = {f".{name}": name for name in FILE_FORMATS if name != "table"} | {".ndjson": "jsonl"}
# A file of text under such a name would mislead whoever opens it.
_NOT_WRITTEN = ".gz", ".bz2", ".xz", ".zst", ".zip", ".xls", ".ods", ".arrow", ".feather", ".db", ".sqlite"


def format_for(name: str, chosen: str | None) -> str:
    suffix = Path(name).suffix.lower()
    implied = _SUFFIXES.get(suffix)
    if suffix in _NOT_WRITTEN:
        raise click.UsageError(f"--output writes no {suffix} files, but {', '.join(_SUFFIXES)}")
    if implied and chosen and implied != chosen:
        raise click.UsageError(f"--format {chosen} does not go with a name that ends in {suffix}")
    if not (format_name := implied or chosen):
        raise click.UsageError(f"end the name of --output in one of {', '.join(_SUFFIXES)}, or give --format")
    if format_name not in FORMATS and is_stream(name):
        raise click.UsageError(f"{format_name} needs a file, and {name} is a pipe or a device")
    return format_name


class Export:
    has_result = False
    holds_changes = False  # The rows of a RETURNING, which may exist nowhere else.

    def __init__(self, name: str, file: IO[bytes], writer: Writer) -> None:
        self.name, self._file, self._writer = name, file, writer

    def expect_result(self) -> None:
        if self.has_result:
            raise ProgrammingError("--output takes one result, and this is a second")

    def write(
        self, names: Sequence[str], declared: Sequence[str | None], batches: Batches, progress: Callable[[int], None]
    ) -> None:
        """`progress` counts the rows of a second pass."""
        self.expect_result()
        with reporting(self.name):
            if self._writer.format_name in FORMATS:
                self._file.writelines(
                    map(str.encode, self._writer.texts(names, batches, width_of_terminal(self._file), declared))
                )
            else:
                self._write_spooled(names, batches, progress)
            self._file.flush()
        self.has_result = True

    def _write_spooled(self, names: Sequence[str], batches: Batches, progress: Callable[[int], None]) -> None:
        import tempfile  # It would slow the start of every `p2node sql`.

        with tempfile.TemporaryFile(dir=os.path.dirname(os.path.realpath(self.name))) as spool:  # /tmp may be memory.
            if self._writer.format_name == "xlsx":
                from p2node._exporting.workbook import write_workbook

                return write_workbook(names, batches, self._file, spool)
            for name in write_parquet(names, batches, self._file, spool, progress):
                note(f"column {name} has values of several types, so it is a struct. For a plain column, CAST it.")


@contextmanager
def exporting(name: str, writer: Writer) -> Iterator[Export]:
    """Whatever can be found wrong with the file is found before the block runs a statement."""
    if writer.format_name == "parquet":
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")  # Its own keeps tens of MB that are free.
        pyarrow_for("writing Parquet")
    late_error = None
    try:
        with reporting(name), output_file(name) as file:
            export = Export(name, file, writer)
            try:
                yield export
            except (Error, KeyboardInterrupt) as error:
                if not export.holds_changes:
                    raise
                late_error = error
            if not export.has_result:
                raise ProgrammingError("the statements have run, but none has a result")
    except (Error, KeyboardInterrupt) as error:
        outcome = "the output is not whole" if is_stream(name) else f"{name} was not written"
        raise Error(f"{str(error) or 'interrupted'}\n{outcome}") from None
    if late_error:
        raise Error(f"{str(late_error) or 'interrupted'}\n{name} was written, to keep the rows of RETURNING")
