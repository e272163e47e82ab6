"""A comparison's figures, as PNG files."""

import io
import math
import textwrap
from collections.abc import Iterable
from typing import Any

import matplotlib
from matplotlib import font_manager
from matplotlib.figure import Figure

from reverie.analysis.comparison import Comparison
from reverie.analysis.statistics import Estimate
from reverie.analysis.text import TITLES
from reverie.core.terminal import printable

STYLE: Any = {
    # A name with dollar signs is not a formula.
    "text.parse_math": False,
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "figure.constrained_layout.use": True,
}
LINES = ("-", "--", ":", "-.")
LONGEST_LABEL = 40


def draw_figures(comparison: Comparison) -> dict[str, bytes]:
    """Those that there is something to show in."""
    with matplotlib.rc_context(STYLE):
        figures = {"aggregates": _aggregates(comparison)}
        figures["profiles"] = _bands(
            comparison.thresholds, comparison.profiles, "Score", "Fraction of runs above it"
        )
        if comparison.improvement:
            figures["improvement"] = _improvement(comparison)
        if comparison.curves:
            axis = comparison.curve_axis.capitalize()
            figures["curves"] = _bands(comparison.curve_points, comparison.curves, axis, "IQM of the score")
        return {name: as_png(figure) for name, figure in figures.items()}


def _aggregates(comparison: Comparison) -> Figure:
    figure = Figure((11, 1.1 + 0.4 * len(comparison.agents)))
    for axes, metric in zip(figure.subplots(1, len(TITLES), sharey=True), TITLES, strict=True):
        estimates = [metrics[metric] for metrics in comparison.agents.values()]
        _intervals(axes, map(drawable, comparison.agents), estimates, range(len(estimates)))
        axes.set_title(TITLES[metric])
        axes.locator_params("x", nbins=4)
    return figure


def _improvement(comparison: Comparison) -> Figure:
    figure = Figure((8, 1.1 + 0.4 * len(comparison.improvement)))
    axes = figure.subplots()
    labels = [f"{drawable(first)} over {drawable(second)}" for first, second in comparison.improvement]
    colours = [list(comparison.agents).index(first) for first, _ in comparison.improvement]
    _intervals(axes, labels, comparison.improvement.values(), colours)
    axes.axvline(0.5, color="grey", linestyle="--")
    axes.set(xlim=(-0.02, 1.02), xlabel="Probability of improvement")
    return figure


def _intervals(
    axes: Any, labels: Iterable[str], estimates: Iterable[Estimate], colours: Iterable[int]
) -> None:
    axes.use_sticky_edges = False
    for row, (estimate, colour) in enumerate(zip(estimates, colours, strict=True)):
        if math.isfinite(estimate.high):
            axes.barh(row, estimate.high - estimate.low, 0.6, estimate.low, color=f"C{colour}", alpha=0.6)
        axes.vlines(estimate.value, row - 0.3, row + 0.3, color="black")
    axes.set_yticks(range(row + 1), list(labels))
    axes.set_ylim(row + 0.6, -0.6)


def _bands(points: list[float], curves: dict[str, Estimate], across: str, up: str) -> Figure:
    figure = Figure((8, max(4, 0.25 * len(curves))))
    axes = figure.subplots()
    lines = []
    for index, curve in enumerate(curves.values()):
        lines += axes.plot(points, curve.value, color=f"C{index}", linestyle=LINES[index // 10 % len(LINES)])
        axes.fill_between(points, curve.low, curve.high, color=f"C{index}", alpha=0.2, linewidth=0)
    axes.set(xlabel=across, ylabel=up)
    figure.legend(lines, list(map(drawable, curves)), loc="outside right upper", frameon=False)
    return figure


def drawable(name: str) -> str:
    """A letter that the font lacks is spelled as its code, or unlike names would be drawn alike."""
    font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    letters = [each if font.get_char_index(ord(each)) else ascii(each)[1:-1] for each in printable(name)]
    return textwrap.fill("".join(letters), LONGEST_LABEL, max_lines=2, placeholder="…")


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=130)
    return file.getvalue()
