"""What a benchmark returns, and how it is printed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

import click

from p2node._columns import Cell, columns


@dataclass(frozen=True)
class Measure:
    """One headline result. The texts are for people, and `values` holds the numbers behind them."""

    measure: str
    reference: str
    target: str
    figure: str
    met: bool | None = None  # None where there is no target.
    values: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    points: Mapping[str, Sequence[tuple[float, float]]]  # By the curve's name.
    log_x: bool = False
    log_y: bool = False


@dataclass(frozen=True)
class Bars:
    title: str
    unit: str
    heights: Mapping[str, float]
    log: bool = False


@dataclass
class Report:
    measures: list[Measure] = field(default_factory=list)
    tables: dict[str, list[dict[str, Cell]]] = field(default_factory=dict)  # Details: rows by title, cells by column.
    charts: list[Curves | Bars] = field(default_factory=list)  # Only for --plot.


def print_json(name: str, report: Report) -> None:
    measures = [asdict(measure) for measure in report.measures]
    click.echo(json.dumps({"benchmark": name, "measures": measures, "tables": report.tables}, indent=2))


def print_text(report: Report) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    for title, rows in report.tables.items():
        names = list(dict.fromkeys(name for row in rows for name in row))
        click.echo(f"{title}\n{columns(names, [[row.get(name) for name in names] for row in rows])}\n")
    if report.measures:
        table = Table("measure", "reference", "target", "figure", "met", box=box.HORIZONTALS, show_lines=True)
        for each in report.measures:
            met = {True: "yes", False: "NO", None: ""}[each.met]
            table.add_row(each.measure, each.reference, each.target, each.figure, met)
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 120
        console.print(table)
