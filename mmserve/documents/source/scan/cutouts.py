"""A line of print, cut out of its page and made to look like the type that models learn from."""

from dataclasses import dataclass

import numpy as np
import scipy  # which loads ndimage only when it is used
from PIL import Image

from mmserve.documents.boxes import Box
from mmserve.documents.source.scan.lines import (
    MAX_OFFSET,
    MIN_SOLID_GLYPHS,
    InkLine,
    Phrase,
    gaps_in,
    is_glyph,
)
from mmserve.documents.source.scan.marks import Marks

GLYPH_PIXELS = 24  # a cutout is twice as high
SHADES = 0.06, 0.8  # of full ink: what becomes paper, and what becomes black
FRINGE_PIXELS = 2
ODD_HEIGHT = 1.35  # in glyph heights


@dataclass(kw_only=True, eq=False)
class Cutout:
    """Its phrases stand one glyph apart, so that a label is read with its amount."""

    box: Box
    image: Image.Image  # in grey
    spaces: list[int]  # where it may be broken
    glyphs: list[int]  # where each begins
    is_odd: bool  # larger than the rest, as a stamp or a note in pen is
    may_be_dirt: bool


def cut_phrase(marks: Marks, phrase: Phrase, height: float) -> Image.Image:
    """Set level, and without what the lines above and below have there."""
    left, right = max(phrase.left - FRINGE_PIXELS, 0), phrase.right + FRINGE_PIXELS
    ends = phrase.middle_at(left), phrase.middle_at(right)
    top = max(round(min(ends) - height), 0)
    window = np.s_[top : max(round(max(ends) + height), top + 1), left:right]
    darkness, labels = marks.darkness[window].astype(np.float32), marks.labels[window]
    is_level = phrase.distances(marks.centres) <= MAX_OFFSET * height  # as a dot too faint to count is
    is_level[phrase.marks] = True
    is_own = np.concatenate([[False], is_level])[labels]
    darkness[scipy.ndimage.binary_dilation((labels > 0) & ~is_own, iterations=FRINGE_PIXELS) & ~is_own] = 0
    full = np.percentile(darkness[is_own], 80) if is_own.any() else 255
    shear = 1, 0, 0, phrase.slope, 1, round(ends[0] - height) - top
    image = Image.fromarray(darkness / np.float32(max(full, 1))).transform(
        (right - left, round(2 * height)), Image.Transform.AFFINE, shear, Image.Resampling.BICUBIC
    )
    width = max(round(image.width * GLYPH_PIXELS / height), 1)
    ink = np.asarray(image.resize((width, 2 * GLYPH_PIXELS), Image.Resampling.LANCZOS))
    return Image.fromarray(np.interp(ink, SHADES, (255, 0)).astype(np.uint8))


def cut_out(marks: Marks, line: InkLine) -> Cutout:
    """Large type is made as small as the rest."""
    height = max(line.height, marks.glyph_height)
    scale = GLYPH_PIXELS / height
    parts = [cut_phrase(marks, phrase, height) for phrase in line.phrases]
    width = sum(part.width + GLYPH_PIXELS for part in parts) - GLYPH_PIXELS
    image = Image.new("L", (width, 2 * GLYPH_PIXELS), 255)
    cutout = Cutout(
        box=line.box,
        image=image,
        spaces=[],
        glyphs=[],
        may_be_dirt=sum(is_glyph(marks)[each.marks].sum() for each in line.phrases) < MIN_SOLID_GLYPHS,
        is_odd=height > ODD_HEIGHT * marks.glyph_height,
    )
    word_starts = {round(word.left * marks.labels.shape[1]) for word in line.words}
    x = 0
    for phrase, part in zip(line.phrases, parts, strict=True):
        cutout.image.paste(part, (x, 0))
        starts = marks.edges[phrase.marks, 0][np.concatenate([[True], gaps_in(marks, phrase) >= 0])]
        for start in starts.tolist():
            cutout.glyphs.append(x + round((start - phrase.left + FRINGE_PIXELS) * scale))
            if start in word_starts and len(cutout.glyphs) > 1:
                cutout.spaces.append(cutout.glyphs[-1] - FRINGE_PIXELS)
        x += part.width + GLYPH_PIXELS
    return cutout
