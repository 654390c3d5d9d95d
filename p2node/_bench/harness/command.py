"""Makes a `p2node bench` command of a benchmark's parts and options."""

import inspect
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import click

from elements.errors import Error
from p2node._bench.harness.report import Report
from p2node._cli.signals import interrupt_once

Part: TypeAlias = Callable[..., None]


def progress(text: str) -> None:
    click.echo(text, err=True)


def require(holds: object, problem: str) -> None:
    """The speed of a wrong answer is not worth reporting."""
    if not holds:
        raise Error(f"the benchmark failed: {problem}")


def _check_plot(_context: click.Context, _option: click.Parameter, path: Path | None) -> Path | None:
    """Before the run, which may take minutes."""
    if path is None:
        return None
    try:
        from p2node._bench.harness.plot import FORMATS
    except ImportError:
        raise Error("--plot needs matplotlib: pip install 'p2node[plot]'") from None
    if path.suffix[1:].lower() not in FORMATS:
        raise click.BadParameter(f"the name must end in one of .{', .'.join(FORMATS)}")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    return path


def _check_number(_context: click.Context, _option: click.Parameter, value: float | None) -> float | None:
    """NaN passes any range."""
    if value is not None and math.isnan(value):
        raise click.BadParameter("it must be a number")
    return value


def number(flag: str, default: Any, least: float, most: float | None, help: str, **more: Any) -> click.Option:
    """An integer, unless `least` is a float."""
    if isinstance(least, float):
        more |= {"type": click.FloatRange(least, most), "callback": _check_number}
    else:
        more |= {"type": click.IntRange(least, most and int(most))}
    return click.Option([flag], default=default, help=help, **more)


SEED = click.Option(["--seed"], default=1)
ROUNDS = number("--rounds", 3, 1, None, "The sides take turns, and keep their medians.")
_JSON = click.Option(["--json", "as_json"], is_flag=True, help="Print the results as one JSON object.")
_FILE = click.Path(dir_okay=False, writable=True, path_type=Path)
_PLOT = click.Option(
    ["--plot"], metavar="FILE", type=_FILE, callback=_check_plot, help="Also draw them, as .png, .svg or .pdf."
)


def benchmark(
    name: str, about: str | None, parts: Mapping[str, Part], *options: click.Option, if_named: str | None = None
) -> click.Command:
    """A part is a function whose parameters name what it needs: `report`, options, and `only`, the chosen parts.

    Parts that share their set-up name one function, which runs once. The part `if_named` runs only on request.
    """

    def run(as_json: bool, plot: Path | None, only: tuple[str, ...] = (), **given: Any) -> None:
        report, chosen = Report(), [part for part in parts if part in (only or parts.keys() - {if_named})]
        given |= {"report": report, "only": chosen}
        interrupt_once()
        for function in dict.fromkeys(parts[part] for part in chosen):
            function(**{parameter: given[parameter] for parameter in inspect.signature(function).parameters})
        click.echo(report.as_json(name) if as_json else report.as_text())
        if plot:
            from p2node._bench.harness.plot import draw

            draw(report.charts, plot)
            progress(f"wrote {plot}")

    if len(parts) > 1:
        text = "Run just this part. May repeat." + (f" {if_named.title()} runs only if named." if if_named else "")
        options = click.Option(["--only"], type=click.Choice(list(parts)), multiple=True, help=text), *options
    return click.Command(name, {"show_default": True}, run, [_JSON, _PLOT, *options], about)
