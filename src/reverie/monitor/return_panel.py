"""An agent's distribution of returns, drawn beside a frame of video."""

import math

import numpy as np
from PIL import Image, ImageDraw

WIDTH = 320
MARGIN = 24
BINS = 40
BACKGROUND = (18, 20, 28)
BAR = (110, 170, 255)
MEAN = (255, 200, 80)
TEXT = (220, 220, 220)


class ReturnPanel:
    """A histogram whose axis only ever widens, so that the bars can be compared from frame to frame."""

    def __init__(self) -> None:
        self.low = math.inf
        self.high = -math.inf

    def beside(self, frame: np.ndarray, returns: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        height = max(len(frame), 6 * MARGIN)
        likely = returns[probabilities >= 0.01 * probabilities.max()]
        self.low = min(self.low, math.floor(likely.min()))
        self.high = max(self.high, math.ceil(likely.max()), self.low + 1)
        mass, _ = np.histogram(returns, BINS, (self.low, self.high), weights=probabilities)
        mean = float(returns @ probabilities)

        picture = Image.new("RGB", (frame.shape[1] + WIDTH, height), BACKGROUND)
        picture.paste(Image.fromarray(frame))
        draw = ImageDraw.Draw(picture)
        left, span = frame.shape[1] + MARGIN, WIDTH - 2 * MARGIN
        top, bottom = 2 * MARGIN, height - 2 * MARGIN
        for index, share in enumerate(mass / max(mass.max(), 0.25)):
            x = left + span * index / BINS
            draw.rectangle((x, bottom - share * (bottom - top), x + span / BINS - 2, bottom), fill=BAR)
        x = left + span * (mean - self.low) / (self.high - self.low)
        draw.line((x, top, x, bottom), fill=MEAN, width=2)
        draw.text((left, MARGIN / 2), f"Discounted return, mean {mean:.2f}", fill=TEXT, font_size=14)
        draw.text((left, bottom + 6), f"{self.low:g}", fill=TEXT, font_size=14)
        draw.text((left + span, bottom + 6), f"{self.high:g}", fill=TEXT, font_size=14, anchor="ra")
        return np.asarray(picture)
