import io
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import click

from dbops.syntax.scripts import steps_in
from elements.errors import Error
from p2node._cli.options import client_options
from p2node._cli.results import FORMATS
from p2node._cli.sql_console import Console
from p2node._client.options import CHOICES
from p2node._client.sockets import connect
from p2node._client.transaction import ROLLED_BACK
from p2node._errors import DataError


def _connection_option(name: str, meaning: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    choices = CHOICES[name]
    return click.option(f"--{name}", type=click.Choice(choices), default=choices[0], show_default=True, help=meaning)


@click.command()
@click.argument("script", metavar="[STATEMENT]", required=False)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(list(FORMATS)),
    default="table",
    show_default=True,
    help="How to print results. json is one array of objects for each.",
)
@_connection_option("strategy", "Force this plan wherever it applies.")
@_connection_option("missed", "What to do if members do not answer for a LOCAL table.")
@_connection_option("reads", "Whether a query outside a transaction may read the nearest copy, which can lag.")
@client_options
def sql(script: str | None, format_name: str, node: str, timeout_s: float, tls: str | None, **options: str) -> None:
    """Run SQL from the argument or from stdin, or open a shell.

    Each statement commits by itself, unless it comes after BEGIN. A script stops at the first that fails, and a
    transaction that it leaves open is rolled back.

    \b
    p2node sql 'SELECT * FROM p2_nodes'
    p2node sql --format csv < report.sql
    """
    with connect(node, timeout_s, autocommit=True, tls=tls, detect_types=0, **options) as db:
        console = Console(db, format_name)
        if script is not None and script != "-":
            _run(console, io.StringIO(script, newline="\n"), names_lines="\n" in script.strip())
        elif script or not sys.stdin.isatty():
            _run(console, _input_lines(), names_lines=True)
        else:
            from p2node._cli.sql_shell import run_shell

            run_shell(console, timeout_s, tls)


def _input_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig" if number == 1 else "utf-8")
        except UnicodeDecodeError:
            raise DataError(f"line {number}: the script is not UTF-8 text") from None


def _run(console: Console, lines: Iterable[str], *, names_lines: bool) -> None:
    try:
        with suppress(EOFError):
            for number, step in steps_in(lines):
                try:
                    console.run(step)
                except Error as error:
                    raise Error(f"line {number}: {error}" if names_lines else str(error)) from None
    except (Error, KeyboardInterrupt) as error:
        if console.roll_back():
            raise Error(f"{str(error) or 'interrupted'}; {ROLLED_BACK}") from None
        raise
    if console.roll_back():
        raise Error(f"the script ended without COMMIT; {ROLLED_BACK}")
