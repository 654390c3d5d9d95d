import codecs
import gc
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import click

from p2node._cli.options import client_options
from p2node._client.sockets import connect
from p2node._loading.loader import Loader
from p2node._loading.names import table_name
from p2node._loading.records import Options, counted
from p2node._loading.target import Target
from p2node._terminal import printable

_TYPES = "integer", "real", "text"
_CHARACTER_NAMES = {"tab": "\t", "\\t": "\t", "space": " ", "none": ""}
_NOTES_REMEMBERED = 100


def _encoding(name: str) -> str:
    try:
        "".encode(name)
        return codecs.lookup(name).name
    except LookupError:
        raise ValueError(f"{name!r} is not the name of an encoding") from None


def _character(text: str) -> str:
    character = _CHARACTER_NAMES.get(text, text)
    if len(character) > 1 or character in ("\r", "\n"):
        raise ValueError(f"{text!r} is not one character, tab, space or none")
    return character


def _column_type(text: str) -> tuple[str, str]:
    column, _, kind = text.rpartition("=")
    if not column or kind.lower() not in _TYPES:
        raise ValueError(f"{text!r} is not COLUMN=integer, COLUMN=real or COLUMN=text")
    return column, kind.lower()


def _names(text: str | None) -> list[str]:
    return [name.strip() for name in text.split(",")] if text else []


@click.command()
@click.argument("file")
@click.option("--table", metavar="NAME", help="The table to fill.  [default: the file's name]")
@click.option("--key", metavar="COLUMN,...", help="The primary key of a new table.")
@click.option("--placement", metavar="SQL", default="", help="For a new table: REPLICATED, 'WITH (replicas = 1)', ...")
@click.option(
    "--type",
    "types",
    metavar="COLUMN=TYPE",
    type=_column_type,
    multiple=True,
    help="integer, real or text. May repeat.",
)
@click.option("--null", "nulls", metavar="TEXT", multiple=True, help="A cell that means NULL. May repeat.")
@click.option("--columns", metavar="NAME,...", help="Names for the file's columns, in its order.")
@click.option("--header/--no-header", default=None, help="Whether the first row names the columns.")
@click.option("--skip", metavar="LINES", type=click.IntRange(0), help="How many lines come before the header.")
@click.option("--format", type=click.Choice(["csv", "jsonl"]), help="csv stands for any separator.")
@click.option("--encoding", metavar="NAME", type=_encoding, help="Such as utf-8, cp1252 or shift-jis.")
@click.option("--separator", metavar="CHARACTER", type=_character, help="Or tab, space, or none for one column.")
@click.option("--quote", metavar="CHARACTER", type=_character, default='"', help='Or none.  [default: "]')
@click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark.")
@click.option("--pad", is_flag=True, help="Fill short rows with NULL.")
@click.option("--from-line", metavar="LINE", type=click.IntRange(1), default=1, help="Leave out the rows before it.")
@click.option("--to-line", metavar="LINE", type=click.IntRange(1), help="Leave out the lines after it.")
@click.option("--skip-bad-rows", is_flag=True, help="Report each bad row and go on, instead of stopping.")
@client_options
def load(
    file: str,
    table: str | None,
    key: str | None,
    placement: str,
    types: tuple[tuple[str, str], ...],
    nulls: tuple[str, ...],
    columns: str | None,
    skip_bad_rows: bool,
    node: str,
    timeout_s: float,
    **reading: Any,
) -> None:
    """Load CSV, TSV or JSON Lines, also compressed, from a FILE or from - for standard input.

    The table is created if need be. Into an existing one, columns go by name. The format, encoding, separator, decimal
    mark, title rows and types are detected, and the options overrule that. A load that stops says what it has stored.
    """
    if not (table := table or table_name(file)):
        raise click.UsageError("give --table, since there is no file name to take it from")
    if reading["quote"] and reading["quote"] == reading["separator"]:
        raise click.UsageError("--quote and --separator must differ")
    options = Options(types=dict(types), nulls=frozenset(nulls), columns=_names(columns), **reading)
    started = time.monotonic()
    with closing(connect(node, timeout=timeout_s, autocommit=True)) as db, _display(table) as (note, progress):
        loader = Loader(db, file, Target(table, _names(key), placement), options, skip_bad_rows, note, progress)
        with _interruptible(loader), _rare_collections():
            loader.run()
    if loader.created:
        definitions = (f"{column.name} {column.type.declaration}".rstrip() for column in loader.created)
        click.echo(printable(f"created {table} ({', '.join(definitions)})"))
    skipped = f", skipped {counted(loader.skipped, 'bad row')}" if loader.skipped else ""
    click.echo(printable(f"loaded {counted(loader.stored, 'row')} into {table}{skipped}"))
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
def _rare_collections() -> Iterator[None]:
    """Rows make no cycles, yet each few hundred would start a search for them."""
    before = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*before)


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
