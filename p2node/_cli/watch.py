import os
import select
import sys
from collections.abc import Iterator
from contextlib import suppress

import click

from p2node._cli.options import client_options, seconds, sql_text
from p2node._cli.signals import interrupt_once
from p2node._client.partial import leave_to
from p2node._client.sockets import connect
from p2node._client.subscription import Change
from p2node._client.watch import Watch
from p2node._exporting.json_text import json_objects
from p2node._terminal import pipe_utf8, printable

_LOOK_AROUND_S = 0.25  # A silent member, a closed pipe and a resized terminal bring no change to wake up for.


@click.command()
@click.argument("query", callback=sql_text)
@click.option(
    "--format",
    "format_name",
    type=click.Choice(["table", "json"]),
    help="A live table, or a line for each row that enters or leaves.  [default: table on a terminal, else json]",
)
@click.option("--no-initial", is_flag=True, help="Leave out the first result, and show only what changes.")
@click.option("--every", "every_s", metavar="SECONDS", type=seconds, help="Also run the query on a timer.")
@client_options
def watch(
    query: str,
    format_name: str | None,
    no_initial: bool,
    every_s: float | None,
    node: str,
    timeout_s: float,
    tls: str | None,
) -> None:
    """Print a query's result, and then its changes, until Ctrl-C.

    \b
    p2node watch 'SELECT item, sum(amount) FROM sale GROUP BY item'
    p2node watch 'SELECT * FROM sale WHERE amount > 100' --no-initial | jq .row
    """
    interrupt_once()
    leave_to(__name__)
    try:
        with suppress(KeyboardInterrupt), connect(node, timeout_s, tls=tls) as db:
            watched = db.watch(query, initial=not no_initial, every=every_s)
            names = [column[0] for column in watched.description]
            if format_name == "table" or (format_name is None and sys.stdout.isatty()):
                from p2node._cli.watch_table import show_table

                show_table(query, names, _changes(watched), has_initial=not no_initial)
            else:
                _print_lines(names, _changes(watched))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit would complain.


def _changes(watched: Watch) -> Iterator[Change]:
    """The first comes at once. Any may be empty."""
    missed: list[str] = []
    yield watched.poll(0)
    while not _is_pipe_closed():
        notes = [f"warning: {warning}" for _, warning in watched.messages]
        notes += [f"{node} is no longer missed" for node in missed if node not in watched.missed]
        for note in notes:
            print(printable(note), file=sys.stderr)
        watched.messages.clear()
        missed = watched.missed
        yield watched.poll(_LOOK_AROUND_S)


def _is_pipe_closed() -> bool:
    poller = select.poll()
    poller.register(sys.stdout, select.POLLERR | select.POLLHUP)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poller.poll(0))


def _print_lines(names: list[str], changes: Iterator[Change]) -> None:
    pipe_utf8()
    as_object = json_objects(names)
    for change in changes:
        sys.stdout.writelines(f'{{"diff": {diff}, "row": {as_object(row)}}}\n' for diff, row in change)
        sys.stdout.flush()
