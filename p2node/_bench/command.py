"""Turns a function that returns a Report into a `p2node bench` command.

@benchmark
@click.option("--nodes", default=100)
def example(nodes: int) -> Report:
    progress(f"building a ring of {nodes}")
    require(answer == expected, "the answer differs from SQLite's")
    return Report([Measure(...)])
"""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import click

from elements.errors import Error
from p2node._bench.report import Report, print_json, print_text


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
        from p2node._bench.plot import FORMATS
    except ImportError:
        raise Error("--plot needs matplotlib: pip install 'p2node[plot]'") from None
    if path.suffix[1:].lower() not in FORMATS:
        raise click.BadParameter(f"the name must end in one of .{', .'.join(FORMATS)}")
    if not path.parent.is_dir():
        raise click.BadParameter(f"there is no folder {path.parent}")
    return path


def benchmark(measure: Callable[..., Report]) -> click.Command:
    @click.command(measure.__name__, context_settings={"show_default": True})
    @click.option("--json", "as_json", is_flag=True, help="Print the results as one JSON object.")
    @click.option(
        "--plot",
        metavar="FILE",
        type=click.Path(dir_okay=False, writable=True, path_type=Path),
        callback=_check_plot,
        help="Also draw them, as .png, .svg or .pdf.",
    )
    @wraps(measure)
    def command(as_json: bool, plot: Path | None, **options: Any) -> None:
        report = measure(**options)
        if as_json:
            print_json(measure.__name__, report)
        else:
            print_text(report)
        if plot:
            from p2node._bench.plot import draw

            try:
                draw(report.charts, plot)
            except OSError as error:
                raise Error(f"cannot write {plot}: {error.strerror}") from None
            progress(f"wrote {plot}")

    return command
