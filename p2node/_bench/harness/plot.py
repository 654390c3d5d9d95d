"""Draws a report's charts. Only --plot imports this, since matplotlib is an extra."""

import math
from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from textwrap import fill

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter

from elements.errors import Error
from p2node._bench.harness.report import Bars, Curves

FORMATS = sorted(FigureCanvasBase.get_supported_filetypes().keys() - {"pgf"})  # That one needs LaTeX.
_MOST_COLUMNS = 3


def _draw_curves(axes: Axes, chart: Curves) -> None:
    for (name, points), marker in zip(chart.points.items(), cycle("os^Dv"), strict=False):
        axes.plot([x for x, _ in points], [y for _, y in points], marker=marker, markersize=4, label=name)
    if chart.log_x:
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    if chart.log_y:
        axes.set_yscale("log")
    axes.set(xlabel=chart.x_label, ylabel=chart.y_label)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small")


def _draw_bars(axes: Axes, chart: Bars) -> None:
    bars = axes.bar(list(chart.heights), list(chart.heights.values()), log=chart.log)
    axes.bar_label(bars, fmt=lambda height: f"{height:,.0f}" if height >= 100 else f"{height:.3g}")
    axes.set(ylabel=chart.unit)
    axes.margins(y=0.12)


def draw(charts: Sequence[Curves | Bars], path: Path) -> None:
    rows = math.ceil(len(charts) / _MOST_COLUMNS) or 1
    columns = math.ceil(len(charts) / rows) or 1
    figure = Figure(figsize=(4.6 * columns, 3.6 * rows), layout="constrained")
    for number, chart in enumerate(charts, 1):
        axes = figure.add_subplot(rows, columns, number, title=fill(chart.title, 44))
        if isinstance(chart, Curves):
            _draw_curves(axes, chart)
        else:
            _draw_bars(axes, chart)
    try:
        figure.savefig(path, dpi=110)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
