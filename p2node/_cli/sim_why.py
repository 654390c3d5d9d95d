"""`sim --why` and `--why-not`."""

from collections.abc import Sequence

import click

from elements.errors import Error
from elements.program import Program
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
