"""The learning curve.

It is drawn with Pillow, because importing Matplotlib takes longer than training a small task.
"""

import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from reverie.core.files import replacing
from reverie.monitor.recorder import Row

SERIES = {"return": ("training episodes", "#1f77b4", 0), "eval_return": ("evaluation", "#e8710a", 6)}
# Drawn at twice the size and then halved, which smooths the lines.
WIDTH, HEIGHT = 1440, 880
LEFT, TOP, RIGHT, BOTTOM = 170, 130, 1370, 760
MOST_TICKS = 6
Point = tuple[float, float]


class Axis:
    """Maps values to pixels, over a range that starts and ends on a round number."""

    def __init__(self, values: list[float], first_pixel: int, last_pixel: int) -> None:
        low, high = min(values, default=0), max(values, default=1)
        span = max(high - low, 1e-3 * abs(high)) or 1
        unit = 10 ** math.floor(math.log10(span / MOST_TICKS))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor * MOST_TICKS >= span)
        start = math.floor(low / step)
        end = max(math.ceil(high / step), start + 1)
        self.ticks = [step * index for index in range(start, end + 1)]
        self.first_pixel = first_pixel
        self.scale = (last_pixel - first_pixel) / (self.ticks[-1] - self.ticks[0])

    def pixel(self, value: float) -> float:
        return self.first_pixel + (value - self.ticks[0]) * self.scale


def draw_curve(path: Path, rows: list[Row], title: str, final: tuple[int, float] | None = None) -> None:
    """Plot return against real steps. `final` is the final policy's step and score."""
    lines = {style: _points(rows, name) for name, style in SERIES.items()}
    if final is not None and math.isfinite(final[1]):
        lines[f"final policy: {final[1]:.5g}", "black", 9] = [final]
    lines = {style: points for style, points in lines.items() if points}
    every_point = [point for points in lines.values() for point in points]
    across = Axis([0, *(steps for steps, _ in every_point)], LEFT, RIGHT)
    up = Axis([score for _, score in every_point], BOTTOM, TOP)

    picture = Image.new("RGB", (WIDTH, HEIGHT), "white")
    draw = ImageDraw.Draw(picture)
    draw.font = ImageFont.load_default(26)
    _draw_frame(draw, across, up, title)
    legend = LEFT + 10
    for (label, colour, radius), points in lines.items():
        pixels = [(across.pixel(steps), up.pixel(score)) for steps, score in points]
        draw.line(pixels, fill=colour, width=3, joint="curve")
        for pixel in pixels:
            _dot(draw, pixel, max(radius, 3), colour)
        _dot(draw, (legend, TOP - 30), 9, colour)
        draw.text((legend + 20, TOP - 30), label, fill="black", anchor="lm")
        legend += round(draw.textlength(label)) + 70
    with replacing(path) as partial:
        picture.reduce(2).save(partial, format="PNG", compress_level=3)


def _points(rows: list[Row], name: str) -> list[Point]:
    return [(row["steps"], row[name]) for row in rows if math.isfinite(row.get(name, math.nan))]


def _draw_frame(draw: ImageDraw.ImageDraw, across: Axis, up: Axis, title: str) -> None:
    for tick in across.ticks:
        draw.line([(across.pixel(tick), TOP), (across.pixel(tick), BOTTOM)], fill="#dddddd", width=2)
        draw.text((across.pixel(tick), BOTTOM + 14), f"{tick:,.10g}", fill="black", anchor="ma")
    for tick in up.ticks:
        draw.line([(LEFT, up.pixel(tick)), (RIGHT, up.pixel(tick))], fill="#dddddd", width=2)
        draw.text((LEFT - 14, up.pixel(tick)), f"{tick:,.7g}", fill="black", anchor="rm")
    draw.text(((LEFT + RIGHT) / 2, BOTTOM + 64), "real steps", fill="black", anchor="ma")
    draw.text(
        (LEFT, 24), f"Return of {' '.join(title.split())}", fill="black", font=ImageFont.load_default(34)
    )


def _dot(draw: ImageDraw.ImageDraw, centre: Point, radius: int, colour: str) -> None:
    x, y = centre
    draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
