"""A sweep's history and the importance of its options, as PNG files."""

import itertools

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from reverie.analysis.figures import STYLE, as_png, drawable
from reverie.sweep.results import Result


def draw_history(results: list[Result]) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure((8, 4))
        axes = figure.subplots()
        finished = [each for each in results if each.state == "finished" and each.score is not None]
        pruned = [each for each in results if each.state == "pruned" and each.score is not None]
        for own, style, name in ((finished, "oC0", "Finished"), (pruned, "vC7", "Pruned, last evaluation")):
            if own:
                axes.plot([each.index for each in own], _scores(own), style, markersize=5, label=name)
        if finished:
            best = list(itertools.accumulate(_scores(finished), max))
            across = [*(each.index for each in finished), results[-1].index]
            axes.step(across, [*best, best[-1]], "C1", where="post", label="Best so far", zorder=1)
        if failed := [each.index for each in results if each.state == "failed"]:
            # Along the lower edge, since they have no score.
            edge = {"transform": axes.get_xaxis_transform(), "clip_on": False}
            axes.plot(failed, [0] * len(failed), "xC3", label="Failed", **edge)  # type: ignore[arg-type]
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="Trial", ylabel="Return")
        figure.legend(loc="outside upper center", ncols=4, frameon=False)
        return as_png(figure)


def draw_importance(shares: dict[str, float]) -> bytes:
    with matplotlib.rc_context(STYLE):
        figure = Figure((7, 1.1 + 0.4 * len(shares)))
        axes = figure.subplots()
        bars = axes.barh(range(len(shares)), list(shares.values()), 0.6)
        axes.bar_label(bars, [f"{share:.0%}" for share in shares.values()], padding=3)
        axes.set_yticks(range(len(shares)), list(map(drawable, shares)))
        axes.set(xlim=(0, 1.08), ylim=(len(shares) - 0.4, -0.6), xlabel="Importance for the return (fANOVA)")
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        return as_png(figure)


def _scores(results: list[Result]) -> list[float]:
    return [each.score for each in results if each.score is not None]
