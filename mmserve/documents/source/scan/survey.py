"""What kind of scan a page is, and which part of it holds print. The pool's children run this."""

from dataclasses import dataclass, field

import numpy as np
from PIL import Image

from mmserve.documents.boxes import WHOLE_PAGE, Box, enclosing
from mmserve.documents.source.scan.cutouts import Cutout, cut_out
from mmserve.documents.source.scan.lines import MAX_GLYPH, MIN_SOLID_GLYPHS, InkLine, lines_of
from mmserve.documents.source.scan.marks import MIN_DARKNESS, Marks, find_marks
from mmserve.documents.source.scan.tilt import Tilt, find_tilt, levelled

ENOUGH_PIXELS = 800  # on the short side
MIN_GLYPHS = 40  # fewer say nothing of a page
# In glyph heights.
MARGIN = 4
MAX_SLIP_WIDTH = 48
MIN_PICTURE_FILL = 0.2  # of its box, which a pen's stroke does not reach
# A slip is a receipt or the like: one narrow column of short lines, some of which have a label and an amount.
MIN_SLIP_LINES = 8
MIN_SLIP_SHAPE = 0.8  # its height over its width
SPLIT_LINES = 0.08, 0.85  # shares of its lines, as are the next two
MAX_FULL_LINES = 0.3
MAX_GRID_LINES = 0.6
FULL_WIDTH = 0.85
# Type repeats its shapes, and a hand does not.
NUM_COMPARED = 500
THUMBNAIL = 12, 12
MIN_TWIN_LIKENESS = 0.9
MAX_TWIN_STRETCH = 0.12
MIN_TWINS = 0.06  # the share of printed glyphs that have one, even in a worn dot-matrix face
MIN_PAPER = 0.75  # the share of a sheet of notes that is blank, as a photograph's is not


@dataclass(kw_only=True)
class Survey:
    """Boxes are on the level image."""

    tilt: Tilt | None = None
    level: Image.Image | None = None  # None if the page is level as it is
    printed: Box = WHOLE_PAGE  # with a margin
    glyph_pixels: float = 0  # of its smaller print; 0 if it has too little to tell
    contrast: float = 1
    num_glyphs: int = 0
    is_handwritten: bool = False
    slip: list[Cutout] = field(default_factory=list)  # its lines, if it is one
    pictures: list[Box] = field(default_factory=list)


def share_of_twins(marks: Marks, lines: list[InkLine]) -> float:
    members = np.concatenate([phrase.marks for line in lines for phrase in line.phrases])
    # A dot or a bar is like any other.
    members = members[np.minimum(marks.heights, 2 * marks.widths)[members] > 0.6 * marks.glyph_height]
    start = max(len(members) - NUM_COMPARED, 0) // 2
    members = members[start : start + NUM_COMPARED]
    if len(members) < MIN_GLYPHS:
        return 1
    darkness = Image.fromarray(marks.darkness)
    shapes = np.array(
        [
            darkness.resize(THUMBNAIL, Image.Resampling.BILINEAR, edges)
            for edges in marks.edges[members].tolist()
        ],
        np.float32,
    ).reshape(len(members), -1)  # [glyphs, pixels]
    shapes -= shapes.mean(axis=1, keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True) + 1e-6
    sizes = np.stack([marks.widths[members], marks.heights[members]])[:, :, None]  # [2, glyphs, 1]
    is_as_large = (np.abs(sizes - sizes.transpose(0, 2, 1)) <= np.maximum(MAX_TWIN_STRETCH * sizes, 1)).all(
        axis=0
    )
    return float((((shapes @ shapes.T > MIN_TWIN_LIKENESS) & is_as_large).sum(axis=1) > 1).mean())


def large_marks(marks: Marks) -> list[tuple[Box, float]]:
    """Those clear of the image's edge, each with the share of its box that it fills."""
    height, width = marks.labels.shape
    is_large = np.minimum(marks.heights, marks.widths) > MAX_GLYPH * marks.glyph_height
    is_large &= ((marks.edges[:, :2] > 1) & (marks.edges[:, 2:] < (width - 1, height - 1))).all(axis=1)
    boxes = (marks.edges[is_large] / (width, height, width, height)).tolist()
    fills = (marks.areas / (marks.widths * marks.heights))[is_large].tolist()
    return [(Box(*box), fill) for box, fill in zip(boxes, fills, strict=True)]


def is_slip(marks: Marks, lines: list[InkLine]) -> bool:
    if len(lines) < MIN_SLIP_LINES:
        return False
    left = np.percentile([line.phrases[0].left for line in lines], 10)
    width = np.percentile([line.phrases[-1].right for line in lines], 90) - left
    num_phrases = np.array([len(line.phrases) for line in lines])
    is_full = [any(each.right - each.left > FULL_WIDTH * width for each in line.phrases) for line in lines]
    return bool(
        width <= MAX_SLIP_WIDTH * marks.glyph_height
        and lines[-1].phrases[0].centre[1] - lines[0].phrases[0].centre[1] >= MIN_SLIP_SHAPE * width
        and SPLIT_LINES[0] <= (num_phrases > 1).mean() <= SPLIT_LINES[1]
        and np.mean(is_full) <= MAX_FULL_LINES
        and (num_phrases > 2).mean() <= MAX_GRID_LINES
    )


def solid_lines(lines: list[InkLine]) -> list[InkLine]:
    return [line for line in lines if any(len(each.marks) >= MIN_SOLID_GLYPHS for each in line.phrases)]


def survey_scan(image: Image.Image, *, finds_slips: bool = True) -> Survey:
    """Only a slip's cutouts need all the pixels."""
    factor = 1 if finds_slips else max(min(image.size) // ENOUGH_PIXELS, 1)
    marks = find_marks(image.reduce(factor))
    lines = lines_of(marks)
    solid = solid_lines(lines)
    num_glyphs = sum(len(phrase.marks) for line in solid for phrase in line.phrases)
    if num_glyphs < MIN_GLYPHS:
        return Survey()
    if share_of_twins(marks, solid) < MIN_TWINS:
        is_on_paper = (marks.darkness < MIN_DARKNESS).mean() >= MIN_PAPER
        return Survey(is_handwritten=bool(is_on_paper), num_glyphs=num_glyphs)
    survey = Survey(num_glyphs=num_glyphs, contrast=marks.contrast)
    if degrees := find_tilt(marks):
        survey.level = levelled(image, degrees)
        survey.tilt = Tilt(degrees=degrees, given_size=image.size, level_size=survey.level.size)
        marks = find_marks(survey.level.reduce(factor))
        lines = lines_of(marks)
        if not (solid := solid_lines(lines)):
            return Survey()
    height, width = marks.labels.shape
    large = large_marks(marks)
    margin = MARGIN * marks.glyph_height
    content = enclosing([*(line.box for line in lines), *(box for box, _ in large)])
    survey.printed = content.padded(margin / width, margin / height)
    survey.glyph_pixels = factor * min(
        float(np.percentile([line.height for line in solid], 20)), marks.glyph_height
    )
    survey.pictures = [box for box, fill in large if fill >= MIN_PICTURE_FILL]
    if finds_slips and is_slip(marks, solid):
        in_pictures = [
            line for line in lines if any(box.holds_centre_of(line.box) for box in survey.pictures)
        ]
        survey.slip = [cut_out(marks, line) for line in lines if line not in in_pictures]
    return survey
