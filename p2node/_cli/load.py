import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import click

from p2node._cli.options import client_options
from p2node._cli.reading import as_options, names, reading_options
from p2node._client.sockets import connect
from p2node._garbage import rare_collections
from p2node._loading.loader import Loader
from p2node._loading.names import table_name
from p2node._loading.records import skipped
from p2node._loading.several import expanded
from p2node._loading.target import Target
from p2node._terminal import counted, printable

_NOTES_REMEMBERED = 100


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--table", metavar="NAME", help="The table to fill.  [default: the file's name]")
@click.option("--key", metavar="COLUMN,...", help="The primary key of a new table.")
@click.option("--placement", metavar="SQL", default="", help="For a new table: REPLICATED, 'WITH (replicas = 1)', ...")
@reading_options
@click.option("--skip-bad-rows", is_flag=True, help="Report each bad row and go on, instead of stopping.")
@client_options
def load(
    files: tuple[str, ...],
    table: str | None,
    key: str | None,
    placement: str,
    skip_bad_rows: bool,
    node: str,
    timeout_s: float,
    tls: str | None,
    **reading: Any,
) -> None:
    """Load CSV, JSON, Parquet, Arrow or a workbook, also compressed. A FILE may be a glob, or - for standard input.

    The table is created if need be. Into an existing one, columns go by name. The format, encoding, separator, decimal
    mark, title rows and types are detected, and the options overrule that. A load that stops says what it has stored.
    """
    paths = expanded(files)
    if not table and (len(paths) > 1 or paths[0] not in files):
        raise click.UsageError("give --table, since several files or a glob have no one name to take it from")
    if not (table := table or table_name(paths[0])):
        raise click.UsageError("give --table, since there is no file name to take it from")
    options = as_options(**reading)
    started = time.monotonic()
    with closing(connect(node, timeout=timeout_s, autocommit=True, tls=tls)) as db, _display(table) as (note, progress):
        loader = Loader(db, paths, Target(table, names(key), placement), options, skip_bad_rows, note, progress)
        with _interruptible(loader), rare_collections():
            loader.run()
    if loader.created:
        definitions = (f"{column.name} {column.type.declaration}".rstrip() for column in loader.created)
        click.echo(printable(f"created {table} ({', '.join(definitions)})"))
    origin = f" from {len(paths):,} files" if len(paths) > 1 else ""
    click.echo(printable(f"loaded {counted(loader.stored, 'row')}{origin} into {table}{skipped(loader.left_out)}"))
    if sys.stderr.isatty():
        click.echo(f"{time.monotonic() - started:.1f} s", err=True)


@contextmanager
def _interruptible(loader: Loader) -> Iterator[None]:
    before = {
        number: signal.signal(number, lambda *_: loader.interrupt()) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


@contextmanager
def _display(table: str) -> Iterator[tuple[Callable[[str], None], Callable[[int, int, int | None], None]]]:
    """Functions that show a note and the progress. Only a terminal gets the bar."""
    said: set[str] = set()

    def note(text: str) -> None:
        if text not in said:  # A load that starts again makes the same guesses again.
            print(printable(f"note: {text}"), file=sys.stderr)  # Rich puts it above the bar.
        if len(said) < _NOTES_REMEMBERED:
            said.add(text)

    if not sys.stderr.isatty():
        yield note, lambda *_: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    label = TextColumn("{task.description}: {task.fields[rows]}", markup=False)
    parts = label, BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
    with Progress(*parts, console=Console(stderr=True), transient=True, refresh_per_second=4) as bar:
        task = bar.add_task(printable(table), total=None, rows="reading")
        yield note, lambda rows, read, size: bar.update(task, rows=counted(rows, "row"), completed=read, total=size)
