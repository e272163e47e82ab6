"""A run's pictures, drawn with Pillow: importing Matplotlib takes longer than a small run."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from reverie.core.files import replacing
from reverie.monitor.recorder import Row

Point = tuple[float, float]
Box = tuple[int, int, int, int]
BLUE, ORANGE, RED = "#1f77b4", "#e8710a", "#d62728"
SERIES = {"": ("training episodes", BLUE, 3), "eval_": ("evaluation", ORANGE, 6)}
WIDTH, HEIGHT = 1440, 880
LEFT, TOP, RIGHT, BOTTOM = 170, 130, 1370, 760
COLUMNS = 3
PANEL_WIDTH, PANEL_HEIGHT = 640, 460
PANEL_LEFT, PANEL_TOP = 160, 200
Line = tuple[list[Point], str]
DREAMS, DREAM_SIDE, DREAM_LABELS, GAP, DREAM_MS = 6, 128, 80, 6, 200


class Axis:
    """Maps values to pixels, over a range that starts and ends on a round number."""

    def __init__(self, values: list[float], first_pixel: int, last_pixel: int, most_ticks: int) -> None:
        low, high = min(values, default=0), max(values, default=1)
        span = max(high - low, 1e-3 * abs(high)) or 1
        unit = 10 ** math.floor(math.log10(span / most_ticks))
        step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor * most_ticks >= span)
        start = math.floor(low / step)
        end = max(math.ceil(high / step), start + 1)
        self.ticks = [step * index for index in range(start, end + 1)]
        self.first_pixel = first_pixel
        self.scale = (last_pixel - first_pixel) / (self.ticks[-1] - self.ticks[0])

    def pixel(self, value: float) -> float:
        return self.first_pixel + (value - self.ticks[0]) * self.scale


class Picture:
    """It is drawn at twice the size and then halved, which smooths the lines."""

    def __init__(self, width: int, height: int, title: str, left: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self.image)
        self.draw.font = ImageFont.load_default(26)
        self.heading(title, left)

    def heading(self, title: str, left: int) -> None:
        self.draw.text((left, 24), " ".join(title.split()), fill="black", font=ImageFont.load_default(34))

    def legend(self, left: int, middle: int, colours: dict[str, str]) -> None:
        for label, colour in colours.items():
            self.dot((left, middle), 9, colour)
            self.draw.text((left + 20, middle), label, fill="black", anchor="lm")
            left += round(self.draw.textlength(label)) + 70

    def dot(self, centre: Point, radius: int, colour: str) -> None:
        x, y = centre
        self.draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)

    def save(self, path: Path) -> None:
        with replacing(path) as partial:
            self.image.reduce(2).save(partial, format="PNG", compress_level=3)


class Chart:
    """A grid in one box of a picture, wide enough for `points` and for 0 across."""

    def __init__(
        self, picture: Picture, box: Box, points: list[Point], across: str, most_ticks: int = 6
    ) -> None:
        self.picture = picture
        left, top, right, bottom = box
        self.across = Axis([0, *(x for x, _ in points)], left, right, most_ticks)
        self.up = Axis([y for _, y in points], bottom, top, most_ticks)
        draw = picture.draw
        for tick in self.across.ticks:
            x = self.across.pixel(tick)
            draw.line([(x, top), (x, bottom)], fill="#dddddd", width=2)
            draw.text((x, bottom + 14), f"{tick:,.10g}", fill="black", anchor="ma")
        for tick in self.up.ticks:
            y = self.up.pixel(tick)
            draw.line([(left, y), (right, y)], fill="#dddddd", width=2)
            draw.text((left - 14, y), f"{tick:,.7g}", fill="black", anchor="rm")
        draw.text(((left + right) / 2, bottom + 56), across, fill="black", anchor="ma")

    def line(self, points: list[Point], colour: str, radius: int = 3) -> None:
        pixels = [(self.across.pixel(x), self.up.pixel(y)) for x, y in points]
        self.picture.draw.line(pixels, fill=colour, width=3, joint="curve")
        for pixel in pixels:
            self.picture.dot(pixel, radius, colour)


def draw_curve(
    path: Path,
    rows: list[Row],
    title: str,
    final: tuple[int, float, float | None] | None = None,
    across: str = "real steps",
    cost_limit: float | None = None,
) -> None:
    """Plot the return, and any cost beside it. `final` is the final policy's step, return and cost."""
    steps, final_return, final_cost = final or (0, None, None)
    panels = {f"Return of {title}": _series(rows, "return", steps, final_return)}
    if costs := _series(rows, "cost", steps, final_cost):
        if cost_limit is not None:
            last = max(x for points in costs.values() for x, _ in points)
            costs[f"limit: {cost_limit:g}", RED, 0] = [(0, cost_limit), (last, cost_limit)]
        panels["Cost of an episode"] = costs
    picture = Picture(WIDTH * len(panels), HEIGHT, "", LEFT)
    for index, (name, lines) in enumerate(panels.items()):
        left, right = LEFT + index * WIDTH, RIGHT + index * WIDTH
        picture.heading(name, left)
        picture.legend(left + 10, TOP - 30, {label: colour for label, colour, _ in lines})
        every_point = [point for points in lines.values() for point in points]
        chart = Chart(picture, (left, TOP, right, BOTTOM), every_point, across)
        for (_, colour, radius), points in lines.items():
            chart.line(points, colour, radius)
    picture.save(path)


def _series(
    rows: list[Row], name: str, steps: int, final: float | None
) -> dict[tuple[str, str, int], list[Point]]:
    """By their label, colour and radius."""
    lines = {style: _points(rows, prefix + name) for prefix, style in SERIES.items()}
    if final is not None and math.isfinite(final):
        lines[f"final policy: {final:.5g}", "black", 9] = [(steps, final)]
    return {style: points for style, points in lines.items() if points}


def _points(rows: list[Row], name: str) -> list[Point]:
    return [(row["steps"], row[name]) for row in rows if math.isfinite(row.get(name, math.nan))]


def draw_model(path: Path, trace: dict[str, Any], title: str) -> None:
    """Plot a predicted trajectory beside the real one, and the error by horizon."""
    panels = _panels(trace) if trace else {}
    height = PANEL_TOP + PANEL_HEIGHT * math.ceil(len(panels) / COLUMNS)
    picture = Picture(COLUMNS * PANEL_WIDTH + 40, height, f"Model of {title}", PANEL_LEFT)
    if trace:
        predicted = "predicted from the real actions"
        if "steps" in trace:
            predicted += f", as fitted on the {trace['steps']:,} steps before them"
        picture.legend(PANEL_LEFT + 10, 105, {"real": BLUE, predicted: ORANGE})
    else:
        picture.draw.text(
            (PANEL_LEFT, 95), "No real step came after a fit, so there is nothing to compare.", "black"
        )
    for index, (name, lines) in enumerate(panels.items()):
        left = PANEL_LEFT + PANEL_WIDTH * (index % COLUMNS)
        top = PANEL_TOP + PANEL_HEIGHT * (index // COLUMNS)
        picture.draw.text((left, top - 14), name, fill="black", anchor="ld")
        every_point = [point for points, _ in lines for point in points]
        chart = Chart(picture, (left, top, left + 460, top + 290), every_point, "steps ahead", most_ticks=4)
        for points, colour in lines:
            # The real points are larger, so that they still show under an exact prediction.
            chart.line(points, colour, radius=8 if colour == BLUE else 3)
    picture.save(path)


def draw_dreams(path: Path, real: np.ndarray, imagined: np.ndarray, alive: np.ndarray) -> None:
    """A GIF of `[steps, sequences, channels, height, width]` images: a column each, the real on top."""
    longest = np.argsort(-alive.sum(0), kind="stable")[:DREAMS]
    # A sequence stands still once its episode has ended.
    shown = np.minimum(np.arange(max(alive.sum(0).max(), 1))[:, None], alive.sum(0)[longest] - 1).clip(min=0)
    _, _, _, height, width = real.shape
    zoom = max(DREAM_SIDE // max(height, width), 1)
    frames = []
    for number, steps in enumerate(shown, start=1):
        size = (DREAM_LABELS + len(longest) * (zoom * width + GAP), 2 * (zoom * height + GAP) + GAP)
        frame = Image.new("RGB", size, "lightgray")
        for row, (name, images) in enumerate({"real": real, f"imagined\nstep {number}": imagined}.items()):
            top = GAP + row * (zoom * height + GAP)
            ImageDraw.Draw(frame).text((GAP, top), name, "black", ImageFont.load_default(14))
            for column, image in enumerate(images[steps, longest]):
                pixels = (255 * np.nan_to_num(image).clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)
                tile = Image.fromarray(pixels if len(image) == 3 else pixels[..., 0])
                tile = tile.resize((zoom * width, zoom * height), Image.Resampling.NEAREST)
                frame.paste(tile, (DREAM_LABELS + column * (zoom * width + GAP), top))
        frames.append(frame)
    with replacing(path) as partial:
        frames[0].save(
            partial, format="GIF", save_all=True, append_images=frames[1:], duration=DREAM_MS, loop=0
        )


def _panels(trace: dict[str, Any]) -> dict[str, list[Line]]:
    panels: dict[str, list[Line]] = {"error, in standard deviations": [(_by_step(trace["errors"]), "black")]}
    names = trace.get("names") or [f"observation {index}" for index in range(len(trace["real"]) - 1)]
    for name, real, members in zip([*names, "reward"], trace["real"], trace["predicted"], strict=True):
        panels[name] = [(_by_step(real), BLUE), *((_by_step(member), ORANGE) for member in members)]
    return panels


def _by_step(values: list[float]) -> list[Point]:
    return list(enumerate(values, start=1))
