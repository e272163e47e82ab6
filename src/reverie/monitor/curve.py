"""The learning curve."""

import math
from pathlib import Path

from reverie.monitor.chart import BLUE, ORANGE, Chart, Picture, Point
from reverie.monitor.recorder import Row

SERIES = {"return": ("training episodes", BLUE, 3), "eval_return": ("evaluation", ORANGE, 6)}
WIDTH, HEIGHT = 1440, 880
LEFT, TOP, RIGHT, BOTTOM = 170, 130, 1370, 760


def draw_curve(path: Path, rows: list[Row], title: str, final: tuple[int, float] | None = None) -> None:
    """Plot return against real steps. `final` is the final policy's step and score."""
    lines = {style: _points(rows, name) for name, style in SERIES.items()}
    if final is not None and math.isfinite(final[1]):
        lines[f"final policy: {final[1]:.5g}", "black", 9] = [final]
    lines = {style: points for style, points in lines.items() if points}
    every_point = [point for points in lines.values() for point in points]

    picture = Picture(WIDTH, HEIGHT, f"Return of {title}", LEFT)
    picture.legend(LEFT + 10, TOP - 30, {label: colour for label, colour, _ in lines})
    chart = Chart(picture, (LEFT, TOP, RIGHT, BOTTOM), every_point, "real steps")
    for (_, colour, radius), points in lines.items():
        chart.line(points, colour, radius)
    picture.save(path)


def _points(rows: list[Row], name: str) -> list[Point]:
    return [(row["steps"], row[name]) for row in rows if math.isfinite(row.get(name, math.nan))]
