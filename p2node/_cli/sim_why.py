"""`sim --why` and `--why-not`, and the second run that explains a broken property."""

from collections.abc import Sequence
from typing import Any

import click

from elements.errors import Error
from elements.program import Program
from p2node._cli.sim_run import NarratedSimulation
from p2node._cli.sim_script import Action, follow_script
from p2node._simulation.broken import PropertyBroken
from p2node._simulation.simulation import Simulation
from p2node._terminal import printable


def check_questions(program: Program, whys: Sequence[str], why_nots: Sequence[str]) -> None:
    """Before the run, which may be long."""
    for option, texts in ("--why", whys), ("--why-not", why_nots):
        for text in texts:
            from p2node._lineage.terms import parse_pattern

            try:
                parse_pattern(text, [program])
            except Error as error:
                raise click.BadParameter(printable(str(error)), param_hint=option) from None


def answer(run: Simulation, whys: Sequence[str], why_nots: Sequence[str]) -> None:
    if trees := [*map(run.why, whys), *map(run.why_not, why_nots)]:
        click.echo("\n\n".join(map(str, trees)))


def play(run: NarratedSimulation, actions: Sequence[Action], until_s: float) -> PropertyBroken | None:
    """To the end, or to the first property that breaks."""
    try:
        follow_script(run, actions, until_s)
        run._finish()
    except PropertyBroken as error:
        return error
    return None


def is_short(run: Simulation, addresses: Sequence[str]) -> bool:
    """Whether it is worth a space-time diagram, though no property broke."""
    from p2node._pages import spacetime

    return run.messages <= spacetime.MOST_MESSAGES and len(addresses) <= spacetime.MOST_NODES


def _print_why(run: NarratedSimulation, broken: PropertyBroken) -> None:
    from p2node._lineage.why import GOES_ON

    lines = run.why_in_brief(broken)
    if any(line.endswith(GOES_ON) for line in lines):
        lines.append("Where a line ends with dots, --why 'TUPLE' prints the rest.")
    for line in lines:
        click.echo(line)


def look_back(
    run: NarratedSimulation,
    addresses: Sequence[str],
    actions: Sequence[Action],
    until_s: float,
    program: Program,
    *,
    draws: bool,
) -> dict[str, Any] | None:
    """Repeat a run with its lineage, which is too slow to record just in case, and print why a property broke."""
    run.is_silent = True
    diagram = run.draw(addresses) if draws else None
    run.start(program, addresses)
    if broken := play(run, actions, until_s):
        _print_why(run, broken)
    return diagram.drawing(broken) if diagram else None
