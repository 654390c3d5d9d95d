import os
import sys
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from typing import Any

import click

from dbops.jobs.code import Step
from dbops.jobs.inboxes import DONE, WAITING
from elements.errors import Error
from p2node._batch import inputs
from p2node._batch.runner import Counts, Progress, Runner, Summary
from p2node._cli.copying import note
from p2node._cli.options import client_options
from p2node._cli.reading import as_options, reading_options
from p2node._cli.signals import interrupt_once
from p2node._client.connection import Connection
from p2node._client.partial import leave_to
from p2node._client.sockets import connect
from p2node._errors import DataError
from p2node._exporting.csv_text import FORMULA_NOTE
from p2node._loading.records import skipped
from p2node._loading.several import expanded
from p2node._new_file import is_stream
from p2node._terminal import counted, printable

_MOST_SPARE_NODES = 4  # They share the timeout.


@click.command()
@click.argument("job")
@click.argument("files", metavar="[FILE]...", nargs=-1)
@click.option("--run", "name", metavar="NAME", required=True, help="Names this run. The same name resumes it.")
@click.option("--query", metavar="SELECT", help="Take the records from a query, in place of a FILE.")
@click.option(
    "--output", metavar="FILE", help="For the last step's records: .csv, .tsv, or else JSON Lines. - is stdout."
)
@click.option("--rejects", metavar="FILE", help="For records whose step raises. Without it, one stops the job.")
@click.option("--discard", is_flag=True, help="Forget the run and its waiting records. What it has done stays.")
@reading_options
@client_options
def batch(
    job: str,
    files: tuple[str, ...],
    name: str,
    query: str | None,
    output: str | None,
    rejects: str | None,
    discard: bool,
    node: str,
    timeout_s: float,
    tls: str | None,
    **reading: Any,
) -> None:
    """Run or resume a JOB, which every node has loaded with --plugin, on the records of each FILE.

    Files are read as by load. Each record takes effect exactly once, however often the command is stopped and given
    again.
    """
    if [bool(files), query is not None, discard].count(True) != 1:
        raise click.UsageError("give one of FILE, --query and --discard")
    paths = [os.path.realpath(path) for path in (*expanded(files), output, rejects) if path and not is_stream(path)]
    if len(set(paths)) < len(paths):
        raise click.UsageError("FILE, --output and --rejects must be different files")
    options, started, has_begun = as_options(**reading), time.monotonic(), False
    left_out = Counter[str]()
    interrupt_once()
    leave_to(inputs.__name__)
    with closing(_connected(node, timeout_s, tls)) as db, _bars() as show:

        def progress(steps: Sequence[Step], counts: Counts, unfed: int) -> None:
            nonlocal has_begun
            has_begun = True
            show(steps, counts, unfed)

        runner = Runner(db, job, name, output, rejects, progress, options.raw, cache(lambda: note(FORMULA_NOTE)))
        if discard:
            runner.discard()
            click.echo(printable(f"discarded the run {name} of {job}"))
            return
        try:
            source = inputs.from_files(files, options, note, left_out) if files else inputs.from_query(db, query or "")
            summary = runner.run(source)
        except (Error, KeyboardInterrupt) as error:
            if not has_begun:
                raise
            can_reject = isinstance(error, DataError) and not rejects
            advice = "; with --rejects FILE it sets such records aside" * can_reject
            raise Error(f"{str(error) or 'interrupted'}\nThe same command resumes the run{advice}.") from None
    click.echo(
        printable(_described(summary, f"the run {name} of {job}", output, rejects, has_begun) + skipped(left_out)),
        err="-" in (output, rejects),
    )
    if sys.stderr.isatty():
        click.echo(f"{time.monotonic() - started:.1f} s", err=True)


def _connected(node: str, timeout_s: float, tls: str | None) -> Connection:
    """A run is long, so if its node dies it goes on through another member."""
    with closing(connect(node, timeout=timeout_s, tls=tls)) as db:
        others = [
            each for (each,) in db.execute("SELECT address FROM p2_nodes WHERE state = 'live'") if each != db.node
        ]
    return connect([node, *others[:_MOST_SPARE_NODES]], timeout=timeout_s, autocommit=True, tls=tls)


def _described(summary: Summary, run: str, output: str | None, rejects: str | None, has_begun: bool) -> str:
    if summary.was_finished and has_begun:
        return f"another client has finished {run}, and has its output and rejects"
    if summary.was_finished:
        unwritten = " or ".join(filter(None, (output, rejects)))
        return f"{run} had already finished; nothing was done{f', or written to {unwritten}' * bool(unwritten)}"
    parts = [counted(summary.records, "record")]
    if summary.rejected:
        parts.append(f"{summary.rejected:,} rejected into {rejects}")
    if output or summary.output:
        parts.append(f"{summary.output:,} output {f'into {output}' if output else 'and not kept, without --output'}")
    return f"finished {run}: {', '.join(parts)}"


@contextmanager
def _bars() -> Iterator[Progress]:
    """One for each step. Only a terminal gets them."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    label = progress.TextColumn("{task.description}", markup=False)
    done = progress.TextColumn("{task.completed:,} of {task.total:,}")
    with progress.Progress(label, progress.BarColumn(), done, console=Console(stderr=True), transient=True) as bars:

        def show(steps: Sequence[Step], counts: Counts, unfed: int) -> None:
            for step in steps[len(bars.task_ids) :]:
                bars.add_task(printable(step.name), total=0)
            for number, (task, own) in enumerate(zip(bars.task_ids, counts, strict=True)):
                bars.update(task, completed=own[DONE], total=own[DONE] + own[WAITING] + (0 if number else unfed))

        yield show
