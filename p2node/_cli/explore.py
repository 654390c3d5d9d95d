import os
import shlex
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import click

from elements.errors import Error
from elements.program import Program
from overlog import bundle
from p2node._cli.check import compile_and_warn
from p2node._cli.options import seconds
from p2node._cli.progress_line import ProgressLine
from p2node._cli.signals import interrupt_once
from p2node._cli.sim import check_names, narrate, prepare, sim, writable_path
from p2node._cli.sim_replay import rule_files
from p2node._cli.sim_run import NarratedSimulation
from p2node._cli.sim_script import follow_script
from p2node._cli.sim_why import check_questions
from p2node._cores import cores
from p2node._exploring.api import DEFAULT_SECONDS, limits, parse_faults
from p2node._exploring.improviser import Faults
from p2node._exploring.saved import SavedRun, Setup
from p2node._exploring.search import Coverage, Search
from p2node._exploring.shrinking import shrink, story
from p2node._exploring.trial import STOPPED, SearchingSimulation, Trial
from p2node._programs import BUNDLED_FOLDERS
from p2node._terminal import counted, printable

_LOG_EVERY_S = 10  # Where there is no terminal to rewrite a line on.
_INTERRUPTED = 130


class _Silent(SearchingSimulation, NarratedSimulation):
    def _tell(self, address: str, what: str, text: str) -> None:
        pass


def _faults(text: str) -> Faults:
    try:
        return parse_faults(text)
    except Error as error:
        raise ValueError(printable(str(error))) from None


def _trial(program: Program, setup: Setup, options: dict[str, Any]) -> Trial:
    addresses, actions, until_s = prepare(program, setup.nodes, setup.script, setup.until_s)
    check_names(program, options["dumps"], ())
    check_questions(program, options["whys"], options["why_nots"])

    def scenario(run: _Silent) -> None:
        run.loss = setup.loss
        run.start(program, addresses)
        follow_script(run, actions, until_s)

    if not program.properties:
        click.echo("warning: the rules state no property, so only a node that stops is a failure", err=True)
    return Trial(scenario, partial(_Silent, latency=setup.latency, bandwidth=setup.bandwidth))


def _progress(line: ProgressLine) -> Callable[[str], None]:
    next_s, is_terminal = time.monotonic() + _LOG_EVERY_S * (not sys.stderr.isatty()), sys.stderr.isatty()

    def show(text: str) -> None:
        nonlocal next_s
        if (now := time.monotonic()) >= next_s:
            next_s = now + (0.1 if is_terminal else _LOG_EVERY_S)
            line.write(f"{text} (Ctrl-C stops)") if is_terminal else click.echo(text, err=True)

    return show


def _so_far(coverage: Coverage) -> str:
    return f"{coverage.seconds:.0f} s: {counted(coverage.runs, 'run')}, {counted(coverage.states, 'state')}"


@click.command(params=[each for each in sim.params if each.name != "saved"], context_settings={"show_default": True})
@click.option(
    "--seconds", "limit_s", metavar="SECONDS", type=seconds, help=f"How long to search.  [default: {DEFAULT_SECONDS}]"
)
@click.option("--runs", metavar="N", type=click.IntRange(min=1), help="How many runs to try. The seed then fixes all.")
@click.option(
    "--faults",
    metavar="KINDS[,MOST]",
    type=_faults,
    default=f"break,crash,pause,partition,{Faults().most}",
    help="Which faults, how many in one run, or none.",
)
@click.option(
    "--jobs", metavar="N", type=click.IntRange(min=1), help="How many processes.  [default: one for each core]"
)
@click.option("--save", metavar="FILE", type=writable_path, help="Write the run that fails, for sim --replay.")
def explore(
    limit_s: float | None, runs: int | None, faults: Faults, jobs: int | None, save: Path | None, **options: Any
) -> None:
    """Search for a run that breaks a property or stops a node, and shrink it to the faults and delays that it needs.

    Each run is what `p2node sim` does with these options, with delays, late timers, broken links, crashes, pauses and
    partitions added. The options that print or draw apply to the run that fails. The status is 1 if one does.

    \b
    p2node explore paxos.olg --until 4 --at '0 send propose("n1", 7)' --save run.json
    p2node sim --replay run.json --trace
    """
    rules = tuple(bundle(file, BUNDLED_FOLDERS) for file in rule_files(options))
    given: dict[str, Any] = options | {"rules": rules, "folder": os.getcwd()}
    setup = Setup(**{name: given[name] for name in Setup.__struct_fields__})
    program = compile_and_warn(setup.rules, setup.defines, setup.plugins)
    trial, line = _trial(program, setup, options), ProgressLine()
    search, show = Search(trial, options["seed"], faults), _progress(line)
    failed, status = None, _INTERRUPTED
    interrupt_once()
    with suppress(KeyboardInterrupt):  # What has been found by then is still told.
        failed = search.run(*limits(limit_s, runs), jobs or cores(), lambda coverage: show(_so_far(coverage)))
        for simpler in shrink(trial, failed) if failed else ():
            failed = simpler
            show(f"Shrinking a run that fails: {len(failed.applied)} faults and delays are left")
        status = 0
    line.clear()
    if not (failed and failed.verdict):
        click.echo(printable(str(search.coverage)))
        raise SystemExit(status)
    click.echo(printable(story(failed, search.coverage.runs)))
    if save:
        SavedRun("p2node run 1", failed.verdict.name, failed.schedule, setup).write(save)
    if failed.verdict.name == STOPPED:
        click.echo(printable(failed.verdict.text))
    told = {name: value for name, value in options.items() if name not in ("files", "defines", "plugins")}
    told |= {"rules": rules, "seed": failed.schedule.seed, "schedule": failed.schedule}
    with suppress(SystemExit):  # The replay tells the verdict and its why.
        narrate(program, **told)
        click.echo(printable(failed.verdict.text))
        click.echo("warning: the replay did not fail, so something here is random, such as a plugin", err=True)
    if save:
        click.echo(printable(f"To repeat it: p2node sim --replay {shlex.quote(str(save))}"), err=True)
    raise SystemExit(1)
