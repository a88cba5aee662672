"""How far a scan is off level, and the same scan set level."""

import math
from dataclasses import dataclass

import numpy as np
from PIL import Image

from mmserve.documents.boxes import Box
from mmserve.documents.source.scan.lines import is_glyph
from mmserve.documents.source.scan.marks import Marks
from mmserve.documents.source.views import paper_colour

ANGLES = np.linspace(-10, 10, 201)
MIN_GLYPHS = 30
BINS_PER_GLYPH = 4
# Turning blurs a little, so a line must climb by this share of a glyph's height from end to end.
MIN_CLIMB = 0.5
MIN_GAIN = 1.05  # in the sharpness of the lines


def find_tilt(marks: Marks) -> float:
    """In degrees clockwise; 0 if it is too little to matter. At the right angle, the glyphs' feet line up."""
    edges = marks.edges[is_glyph(marks)]
    if len(edges) < MIN_GLYPHS:
        return 0
    x, y = (edges[:, 0] + edges[:, 2]) / 2, edges[:, 3]

    def sharpness(degrees: float) -> float:
        feet = (y - x * math.tan(math.radians(degrees))) * (2 * BINS_PER_GLYPH / marks.glyph_height)
        counts = np.convolve(np.bincount((feet - feet.min()).astype(np.int64)), [1, 2, 1])
        return float(np.square(counts).sum())

    best = float(max(ANGLES, key=sharpness))
    climb = abs(math.tan(math.radians(best))) * float(np.ptp(np.percentile(x, [2, 98])))
    matters = climb > MIN_CLIMB * marks.glyph_height and sharpness(best) > MIN_GAIN * sharpness(0)
    return round(best, 1) if matters else 0


def levelled(image: Image.Image, degrees: float) -> Image.Image:
    return image.rotate(degrees, Image.Resampling.BICUBIC, expand=True, fillcolor=paper_colour(image))


@dataclass(kw_only=True)
class Tilt:
    degrees: float
    given_size: tuple[int, int]
    level_size: tuple[int, int]

    def as_given(self, box: Box) -> Box:
        """From the level image to the box that holds the same print on the given one."""
        return turned_box(box, self.degrees, self.level_size, self.given_size)

    def as_level(self, box: Box) -> Box:
        return turned_box(box, -self.degrees, self.given_size, self.level_size)


def turned_box(box: Box, degrees: float, old_size: tuple[int, int], new_size: tuple[int, int]) -> Box:
    """Clockwise about the middle of its image."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    corners = np.array([(x, y) for x in (box.left, box.right) for y in (box.top, box.bottom)])
    turned = ((corners - 0.5) * old_size) @ [[cos, sin], [-sin, cos]] / new_size + 0.5
    return Box(*turned.min(axis=0).tolist(), *turned.max(axis=0).tolist()).padded(0, 0)
