"""What a benchmark found, and how it is printed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import median

from p2node._columns import Cell, columns

ONLY_ON_LINUX = "Measured only on Linux"


@dataclass(frozen=True)
class Measure:
    """One headline result. The texts are for people, and `values` holds the numbers behind them."""

    measure: str
    figure: str
    baseline: str
    values: Mapping[str, float]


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

    def add(self, title: str, figure: str, baseline: str = "", values: Mapping[str, float] | None = None) -> None:
        self.measures.append(Measure(title, figure, baseline, values or {}))

    def compare(
        self, title: str, unit: str, baseline: str, values: Mapping[str, float], note: str = "", inverse: str = ""
    ) -> None:
        """The first of `values` is the figure, and the second is the baseline's. Adds their ratio and a chart.

        With `inverse`, a word such as "faster", the ratio is the baseline over the figure.
        """
        heights = {name.replace("_", " "): value for name, value in list(values.items())[:2]}
        ours, theirs = heights.values()
        above, below = (theirs, ours) if inverse else (ours, theirs)
        ratio = above / below if below else 0.0
        figure = f"{ratio:,.2f}x {inverse}".strip() + f" ({amount(ours, unit)}){note}"
        self.add(title, figure, f"{baseline}: {amount(theirs, unit)}", {**values, "ratio": ratio})
        self.charts.append(Bars(title, unit, heights, log=not 0.01 < ratio < 100))

    def as_json(self, name: str) -> str:
        measures = [asdict(measure) for measure in self.measures]
        return json.dumps({"benchmark": name, "measures": measures, "tables": self.tables}, indent=2)

    def as_text(self) -> str:
        blocks = []
        for title, rows in self.tables.items():
            names = list(dict.fromkeys(name for row in rows for name in row))
            blocks.append(f"{title}\n{columns(names, [[row.get(name) for name in names] for row in rows])}")
        for each in self.measures:
            baseline = f"\n  baseline  {each.baseline}" if each.baseline else ""
            blocks.append(f"{each.measure}\n  figure    {each.figure}{baseline}")
        return "\n\n".join(blocks)


def amount(value: float, unit: str) -> str:
    return f"{value:,.0f} {unit}" if abs(value) >= 100 else f"{value:.3g} {unit}"


def p99(samples: Sequence[float]) -> float:
    return sorted(samples)[int(0.99 * len(samples))]


def spread(samples: Sequence[float]) -> dict[str, Cell]:
    """The cells of a table of times."""
    return {"count": len(samples), "median": median(samples), "p99": p99(samples), "longest": max(samples)}
