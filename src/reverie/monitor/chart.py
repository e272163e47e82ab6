"""Line charts, drawn with Pillow: importing Matplotlib takes longer than training a small task."""

import math
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from reverie.core.files import replacing

Point = tuple[float, float]
Box = tuple[int, int, int, int]
BLUE, ORANGE = "#1f77b4", "#e8710a"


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
