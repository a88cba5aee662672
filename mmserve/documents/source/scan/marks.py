"""A scan's ink, apart from its paper, as connected marks."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy  # which loads ndimage only when it is used
from numpy.typing import NDArray
from PIL import Image

# The paper's shade is taken over this share of the short side, which is wider than any stroke.
PAPER_WINDOW = 1 / 25
WINDOW_CELLS = 5
MIN_DARKNESS = 24  # of 255; grain and show-through stay under it
# A pixel is ink at this share of the darkest one near it, so that a faint line counts beside a bold one.
NEAR_SHARE = 0.45
FAINTEST_SHARE = 0.3  # of the page's usual ink
MIN_GLYPH_PIXELS = 4
MAX_MARKS = 100_000  # more are noise or a halftone, in which no line is looked for
# In glyph heights.
MIN_RULE_LENGTH = 4
MAX_RULE_THICKNESS = 0.35
EIGHT_WAYS = np.ones((3, 3), bool)

Edges = NDArray[np.int64]  # [marks, 4]: left, top, right and bottom, in pixels
Mask = NDArray[np.bool_]  # [height, width]


@dataclass(kw_only=True)
class Marks:
    darkness: NDArray[np.uint8]  # [height, width], against the paper around
    labels: NDArray[np.int32]  # [height, width]: 0, or one more than a mark's index
    edges: Edges
    areas: NDArray[np.int64]  # [marks], in pixels
    glyph_height: float  # the usual one, in pixels; 0 if there is no print
    contrast: float  # the usual darkness of a stroke, from 0 to 1

    @cached_property
    def centres(self) -> NDArray[np.float64]:
        """[2, marks]: across, and down."""
        return ((self.edges[:, :2] + self.edges[:, 2:]) / 2).T

    @property
    def widths(self) -> NDArray[np.int64]:
        return self.edges[:, 2] - self.edges[:, 0]

    @property
    def heights(self) -> NDArray[np.int64]:
        return self.edges[:, 3] - self.edges[:, 1]


def smoothly(cells: NDArray[np.uint8], size: tuple[int, int]) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(cells).resize(size, Image.Resampling.BILINEAR))


def cell_maxima(values: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    rows = np.maximum.reduceat(values, np.arange(0, len(values), side), axis=0)
    return np.asarray(np.maximum.reduceat(rows, np.arange(0, rows.shape[1], side), axis=1))


def split_point(values: NDArray[np.floating] | NDArray[np.uint8]) -> float:
    """Otsu's threshold: where the values part best into two classes."""
    counts, bounds = np.histogram(values, 64)
    below = np.cumsum(counts) / counts.sum()
    mean_below = np.cumsum(counts * bounds[1:]) / counts.sum()
    between = (mean_below[-1] * below - mean_below) ** 2 / np.maximum(below * (1 - below), 1e-9)
    return float(bounds[1:][between.argmax()])


def label(ink: Mask) -> tuple[NDArray[np.int32], Edges, NDArray[np.int64]]:
    labels, count = scipy.ndimage.label(ink, EIGHT_WAYS)
    if count > MAX_MARKS:
        return label(np.zeros_like(ink))
    edges = [(x.start, y.start, x.stop, y.stop) for y, x in scipy.ndimage.find_objects(labels)]
    return labels, np.array(edges, np.int64).reshape(-1, 4), np.bincount(labels[ink], minlength=count + 1)[1:]


def usual_height(edges: Edges, image_height: int) -> float:
    """Each mark counts by its height, so that specks and dashes are outweighed. A capital or a digit has it."""
    heights = np.sort(edges[:, 3] - edges[:, 1])
    heights = heights[(heights >= MIN_GLYPH_PIXELS) & (heights < max(image_height / 8, 64))]
    if not len(heights):
        return 0
    weights = np.cumsum(heights)
    return float(heights[np.searchsorted(weights, 0.7 * weights[-1])])


def runs(ink: Mask, length: float, axis: int) -> Mask:
    """The ink that lies in a straight run of this length."""
    size = math.ceil(length) | 1
    return np.asarray(
        scipy.ndimage.maximum_filter1d(scipy.ndimage.minimum_filter1d(ink, size, axis), size, axis)
    )


def without_rules(ink: Mask, edges: Edges, glyph_height: float) -> Mask:
    """A rule or a frame would join all the letters that touch it into one mark."""
    length, thickness = MIN_RULE_LENGTH * glyph_height, MAX_RULE_THICKNESS * glyph_height
    ink = ink.copy()
    for left, top, right, bottom in edges[(edges[:, 2:] - edges[:, :2]).max(axis=1) > length].tolist():
        part = ink[max(top - 1, 0) : bottom + 1, max(left - 1, 0) : right + 1]
        rules = [runs(part, length, along) & ~runs(part, thickness, 1 - along) for along in (0, 1)]
        part &= ~(rules[0] | rules[1])
    return ink


def find_marks(image: Image.Image) -> Marks:
    grey = image.convert("L")
    side = max(round(min(grey.size) * PAPER_WINDOW / WINDOW_CELLS), 6)
    paper = smoothly(scipy.ndimage.grey_closing(np.asarray(grey.reduce(side)), WINDOW_CELLS + 2), grey.size)
    lighter = np.minimum(np.asarray(grey), paper).astype(np.uint16)
    darkness = ((paper - lighter) * 255 // np.maximum(paper, 1)).astype(np.uint8)
    darkest = cell_maxima(darkness, side)
    inked = darkest[darkest > max(split_point(darkest), MIN_DARKNESS)]
    contrast = float(np.median(inked)) if inked.size else 0
    near = smoothly(scipy.ndimage.maximum_filter(darkest, 3), grey.size)
    ink = (darkness > max(FAINTEST_SHARE * contrast, MIN_DARKNESS)) & (
        darkness > near * np.float32(NEAR_SHARE)
    )
    labels, edges, areas = label(ink)
    glyph_height = usual_height(edges, grey.height)
    if glyph_height and not np.array_equal(ink, ruleless := without_rules(ink, edges, glyph_height)):
        darkness[ink & ~ruleless] = 0
        labels, edges, areas = label(ruleless)
    return Marks(
        darkness=darkness,
        labels=labels,
        edges=edges,
        areas=areas,
        glyph_height=glyph_height,
        contrast=contrast / 255,
    )
