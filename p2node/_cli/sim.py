import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from elements.errors import Error
from elements.program import Program
from overlog import Source
from p2node._cli.check import compile_and_warn
from p2node._cli.options import compile_options, rules_option, watch_option
from p2node._cli.sim_replay import ReplayedSimulation, replayable
from p2node._cli.sim_run import NarratedSimulation, written
from p2node._cli.sim_script import Action, Script, find_relation, time_of
from p2node._cli.sim_why import answer, check_questions, is_short, look_back, play
from p2node._exploring.saved import MOST_NODES
from p2node._exploring.schedule import Schedule
from p2node._programs import RuleFile
from p2node._terminal import printable

_DEFAULT_RUN_S = 60.0


def _amount(text: str) -> float:
    if not 0 <= (number := float(text)) < math.inf:
        raise ValueError(f"{text} is not a number from 0")
    return number


def _chance(text: str) -> float:
    if not 0 <= (number := float(text)) <= 1:
        raise ValueError(f"{text} is not a chance from 0 to 1")
    return number


def _rate(text: str) -> float:
    if not (number := float(text)) > 0:
        raise ValueError(f"{text} is not a number above 0")
    return number


def _latency(text: str) -> tuple[float, float]:
    try:
        ends = [_amount(end) for end in text.split(",")]
    except ValueError:
        ends = []
    if len(ends) not in (1, 2) or ends[0] > ends[-1]:
        raise ValueError(f"{text} is not seconds, such as 0.02, or a range of them, such as 0.01,0.05")
    return ends[0], ends[-1]


def writable_path(text: str) -> Path:
    """Checked before the run, which may be long."""
    path = Path(text)
    if path.suffix == ".olg":
        raise ValueError(f"{text} is a rule file; name a file to write, such as run.html or run.json")
    if os.path.isdir(path) or not os.path.isdir(path.parent):
        raise ValueError(f"{path} is a folder" if os.path.isdir(path) else f"there is no folder {path.parent}")
    if not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise ValueError(f"{text} cannot be written")
    return path


def _file_name(file: RuleFile) -> str:
    return Path(file.name if isinstance(file, Source) else file).name


def _write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page, "utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None


def _parse_actions(script: Script, texts: Sequence[str], until_s: float | None) -> list[Action]:
    actions, times = [], {}
    try:
        for text in texts:
            times[text] = time_of(text)
        for text in sorted(texts, key=times.__getitem__):
            actions.append(script.parse(text))
            if until_s is not None and actions[-1].time > until_s:
                raise Error(f"it comes after the end, at --until {until_s:g}")
    except Error as error:
        raise click.BadParameter(printable(f"'{text}': {error}"), param_hint="--at") from None
    return actions


def prepare(
    program: Program, nodes: int, script: Sequence[str], until_s: float | None
) -> tuple[list[str], list[Action], float]:
    """The addresses, the actions and the end."""
    addresses = [f"n{number}" for number in range(1, nodes + 1)]
    actions = _parse_actions(Script(program, addresses), script, until_s)
    return addresses, actions, _DEFAULT_RUN_S + (actions[-1].time if actions else 0) if until_s is None else until_s


def check_names(program: Program, dumps: Sequence[str], followed: Sequence[str]) -> None:
    for name in dumps:
        try:
            find_relation(program, name, is_table=True)
        except Error as error:
            raise click.BadParameter(printable(str(error)), param_hint="--dump") from None
    for name in followed:
        try:
            find_relation(program, name)
        except Error as error:  # It can still arrive inside a tuple value.
            click.echo(printable(f"warning: {error}"), err=True)


@click.command(context_settings={"show_default": True})
@click.argument("files", metavar="[FILE]...", nargs=-1)
@rules_option
@click.option("-n", "--nodes", type=click.IntRange(1, MOST_NODES), metavar="N", default=3, help="How many nodes.")
@click.option("--seed", default=1, help="Fixes the whole run.")
@click.option(
    "--until", "until_s", metavar="SECONDS", type=_amount, help="When to stop.  [default: 60 after the last --at]"
)
@click.option("--at", "script", metavar="'TIME ACTION'", multiple=True, help="Do something then. May repeat.")
@watch_option
@click.option("--dump", "dumps", metavar="TABLE", multiple=True, help="Print every node's rows at the end. May repeat.")
@click.option("--trace", is_flag=True, help="Print each derivation, receipt, drop and fault.")
@click.option("--trace-only", "traced", metavar="RELATION", multiple=True, help="Trace just this relation. May repeat.")
@click.option("--why", "whys", metavar="'TUPLE'", multiple=True, help="Print the rules and rows behind it. May repeat.")
@click.option("--why-not", "why_nots", metavar="'TUPLE'", multiple=True, help="Print where each rule for it stopped.")
@click.option("--counters", is_flag=True, help="Print each rule's counters and time at the end.")
@click.option("--elements", is_flag=True, help="Run unfused, and print each element's counters at the end.")
@click.option("--report", metavar="FILE", type=writable_path, help="Write an HTML page that replays the run.")
@click.option("--latency", metavar="SECONDS[,MOST]", type=_latency, default="0.001,0.005", help="One way.")
@click.option("--bandwidth", metavar="BYTES", type=_rate, help="Each second, on each link.  [default: no limit]")
@click.option("--loss", metavar="CHANCE", type=_chance, default="0", help="That a connection breaks at a send.")
@compile_options
@replayable
def sim(defines: dict[str, str], plugins: tuple[str, ...], **options: Any) -> None:
    """Run rules on simulated nodes n1...nN, which join through n1. A summary of traffic and errors goes to stderr.

    A FILE means --rules FILE. These are the actions, each after its time in seconds:

    \b
    --at '10 crash n3'
    --at '15 wipe n3'                       Empties the disk of a crashed node.
    --at '20 restart n3'
    --at '22 pause n2' --at '24 resume n2'
    --at '26 cut n1 n2'                     'cut n1 > n2' stops only what n1 sends.
    --at '28 clock n2 -3600'                Sets its system's clock an hour behind.
    --at '30 partition n1,n2 n3'            Nodes left out form one more group.
    --at '40 heal'
    --at '50 loss 0.01'
    --at '60 send ping(@"n2", Client)'      Node stands for n1. Tuples for Client are printed.
    --at '70 delete link(@"n1", "n2")'
    """
    narrate(compile_and_warn(options["rules"], defines, plugins), **options)


def narrate(
    program: Program,
    rules: tuple[RuleFile, ...],
    nodes: int,
    seed: int,
    until_s: float | None,
    script: tuple[str, ...],
    watches: tuple[str, ...],
    dumps: tuple[str, ...],
    trace: bool,
    traced: tuple[str, ...],
    whys: tuple[str, ...],
    why_nots: tuple[str, ...],
    counters: bool,
    elements: bool,
    report: Path | None,
    latency: tuple[float, float],
    bandwidth: float | None,
    loss: float,
    schedule: Schedule | None,
) -> None:
    """Run once, and print what the options ask for. A run that fails ends in SystemExit."""
    addresses, actions, until_s = prepare(program, nodes, script, until_s)
    check_names(program, dumps, (*watches, *traced))
    check_questions(program, whys, why_nots)

    simulate = partial(ReplayedSimulation, schedule) if schedule else partial(NarratedSimulation, seed)
    run = simulate(latency, bandwidth, timed=counters, fused=not elements, lineage=bool(whys or why_nots))
    run.loss = loss
    run.print_watches(watches)
    if trace or traced:
        run.print_trace(traced)
    run.start(program, addresses)
    replay = run.record(until_s) if report else None
    if broken := play(run, actions, until_s):
        click.echo("\n".join(map(printable, str(broken).split("\n"))))
    diagram = None
    if (broken and broken.matches) or (report and is_short(run, addresses)):
        again = simulate(latency, bandwidth, lineage=True)
        again.loss = loss
        diagram = look_back(again, addresses, actions, until_s, program, draws=bool(report))

    for name in dumps:
        for address in addresses:
            for row in run.table(address, name):
                click.echo(written(name, row, program))
    if broken and (whys or why_nots):
        click.echo()
    answer(run, whys, why_nots)
    if counters:
        click.echo(run.rule_table())
    if elements:
        click.echo(run.element_table())
    click.echo(run.summary(), err=True)
    if report and replay:
        _write_page(report, replay.page(run, [_file_name(file) for file in rules], seed, diagram))
    if broken or run.stopped:
        raise SystemExit(1)
    if isinstance(run, ReplayedSimulation):
        run.tell_of_passing()
