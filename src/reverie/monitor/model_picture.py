"""`model.png`: a predicted trajectory beside the real one, and the error by horizon."""

import math
from pathlib import Path
from typing import Any

from reverie.monitor.chart import BLUE, ORANGE, Chart, Picture, Point

COLUMNS = 3
PANEL_WIDTH, PANEL_HEIGHT = 640, 460
LEFT, TOP = 160, 200
Line = tuple[list[Point], str]


def draw_model(path: Path, trace: dict[str, Any], title: str) -> None:
    panels = _panels(trace) if trace else {}
    height = TOP + PANEL_HEIGHT * math.ceil(len(panels) / COLUMNS)
    picture = Picture(COLUMNS * PANEL_WIDTH + 40, height, f"Model of {title}", LEFT)
    if trace:
        predicted = f"predicted from the real actions, as fitted on the {trace['steps']:,} steps before them"
        picture.legend(LEFT + 10, 105, {"real": BLUE, predicted: ORANGE})
    else:
        picture.draw.text(
            (LEFT, 95), "No real step came after a fit, so there is nothing to compare.", "black"
        )
    for index, (name, lines) in enumerate(panels.items()):
        left = LEFT + PANEL_WIDTH * (index % COLUMNS)
        top = TOP + PANEL_HEIGHT * (index // COLUMNS)
        picture.draw.text((left, top - 14), name, fill="black", anchor="ld")
        every_point = [point for points, _ in lines for point in points]
        chart = Chart(picture, (left, top, left + 460, top + 290), every_point, "steps ahead", most_ticks=4)
        for points, colour in lines:
            # The real points are larger, so that they still show under an exact prediction.
            chart.line(points, colour, radius=8 if colour == BLUE else 3)
    picture.save(path)


def _panels(trace: dict[str, Any]) -> dict[str, list[Line]]:
    panels: dict[str, list[Line]] = {
        "error, in deviations of the data": [(_by_step(trace["errors"]), "black")]
    }
    names = [*(f"observation {index}" for index in range(len(trace["real"]) - 1)), "reward"]
    for name, real, members in zip(names, trace["real"], trace["predicted"], strict=True):
        panels[name] = [(_by_step(real), BLUE), *((_by_step(member), ORANGE) for member in members)]
    return panels


def _by_step(values: list[float]) -> list[Point]:
    return list(enumerate(values, start=1))
