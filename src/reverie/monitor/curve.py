"""The learning curve."""

from pathlib import Path

from reverie.core.files import replacing
from reverie.monitor.recorder import Row

SERIES = {"return": ("training episodes", ".-"), "eval_return": ("evaluation", "o-")}


def draw_curve(path: Path, rows: list[Row], title: str, final: tuple[int, float] | None = None) -> None:
    """Plot return against real steps. `final` is the final policy's step and score."""
    # A bare Figure leaves the user's back end and open figures alone.
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), dpi=100)
    axes = figure.add_axes((0.13, 0.13, 0.83, 0.78))
    for name, (label, style) in SERIES.items():
        points = [(row["steps"], row[name]) for row in rows if name in row]
        if points:
            axes.plot(*zip(*points, strict=True), style, label=label, markersize=4, linewidth=1.2)
    if final is not None:
        axes.plot(*final, "*", color="black", markersize=11, label=f"final policy: {final[1]:.5g}")
    if axes.lines:
        axes.legend(loc="lower right")
    axes.set(xlabel="real steps", ylabel="return")
    axes.set_title(title, parse_math=False)
    axes.locator_params(nbins=6)
    axes.grid(alpha=0.3)
    with replacing(path) as partial:
        figure.savefig(partial, format="png")
