import io
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import Any

import click

from dbops.syntax.scripts import steps_by_block
from elements.errors import Error
from p2node._cli.export import FILE_FORMATS, exporting, format_for
from p2node._cli.options import client_options, sql_text
from p2node._cli.results import FORMATS, Writer
from p2node._cli.signals import interrupt_once
from p2node._cli.sql_console import Console
from p2node._client.options import CHOICES
from p2node._client.script import Bursts
from p2node._client.sockets import connect
from p2node._client.transaction import ROLLED_BACK
from p2node._errors import DataError

_BLOCK_BYTES = 2**19


def _connection_option(name: str, meaning: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    choices = CHOICES[name]
    return click.option(f"--{name}", type=click.Choice(choices), default=choices[0], show_default=True, help=meaning)


@click.command()
@click.argument("script", metavar="[STATEMENT]", required=False, callback=sql_text)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(FILE_FORMATS),
    help="How to write results. json is one array of objects for each.  [default: table, or by the suffix of --output]",
)
@click.option("--output", "-o", metavar="FILE", help="Write the result to a file, whole or not at all.")
@click.option("--raw", is_flag=True, help="In CSV, put no apostrophe before text that a spreadsheet would run.")
@_connection_option("strategy", "Force this plan wherever it applies.")
@_connection_option("missed", "What to do if members do not answer for a LOCAL table.")
@_connection_option("reads", "Whether a query outside a transaction may read the nearest copy, which can lag.")
@client_options
def sql(
    script: str | None,
    format_name: str | None,
    output: str | None,
    raw: bool,
    node: str,
    timeout_s: float,
    tls: str | None,
    **options: str,
) -> None:
    """Run SQL from the argument or from stdin, or open a shell.

    Each statement commits by itself, unless it comes after BEGIN. A script stops at the first that fails, and a
    transaction that it leaves open is rolled back.

    \b
    p2node sql 'SELECT * FROM p2_nodes'
    p2node sql --format csv < report.sql
    p2node sql 'SELECT * FROM sale' --output sale.parquet
    """
    is_shell = script is None and sys.stdin.isatty()
    if output is not None:
        if is_shell:
            raise click.UsageError("--output needs a statement, or a script on stdin")
        format_name = format_for(output, format_name)
        if click.get_current_context().get_parameter_source("missed") is click.core.ParameterSource.DEFAULT:
            options["missed"] = "error"  # The file would outlive the warning, and look whole.
        interrupt_once()
    elif format_name and format_name not in FORMATS:
        raise click.UsageError(f"--format {format_name} needs --output")
    writer = Writer(format_name or "table", raw)
    with (
        nullcontext() if output is None else exporting(output, writer) as export,
        connect(node, timeout_s, autocommit=True, tls=tls, detect_types=0, **options) as db,
    ):
        console = Console(db, writer, export)
        if is_shell:
            from p2node._cli.sql_shell import run_shell

            run_shell(console, timeout_s, tls)
        elif script is None or script == "-":
            _run(console, _input_blocks(), names_lines=True)
        else:
            _run(console, [io.StringIO(script, newline="\n")], names_lines="\n" in script.strip())


def _input_blocks() -> Iterator[list[str]]:
    """The lines that have come so far, since whoever writes to a pipe may be waiting for their results."""
    number, rest, is_over = 0, list[bytes](), False
    while not is_over:
        block = sys.stdin.buffer.read1(_BLOCK_BYTES)  # type: ignore[union-attr]
        is_over, end = not block, block.rfind(b"\n") + 1
        if end or is_over:
            lines = list[str]()
            for line in io.BytesIO(b"".join([*rest, block[:end]])):
                try:
                    lines.append(line.decode("utf-8" if number else "utf-8-sig"))
                except UnicodeDecodeError:
                    yield lines
                    raise DataError(f"line {number + 1}: the script is not UTF-8 text") from None
                number += 1
            yield lines
            rest = []
        rest.append(block[end:])


def _run(console: Console, blocks: Iterable[Iterable[str]], *, names_lines: bool) -> None:
    bursts = Bursts(console.db)
    try:
        with suppress(EOFError):
            for steps in map(deque, steps_by_block(blocks)):
                try:
                    console.run_all(bursts, steps)
                except Error as error:
                    raise Error(f"line {steps[0][0]}: {error}" if names_lines and steps else str(error)) from None
    except (Error, KeyboardInterrupt) as error:
        if console.roll_back():
            raise Error(f"{str(error) or 'interrupted'}; {ROLLED_BACK}") from None
        raise
    if console.roll_back():
        raise Error(f"the script ended without COMMIT; {ROLLED_BACK}")
