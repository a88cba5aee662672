"""A presentation, a page for each slide. A hidden slide is an empty page, so that the rest keep their numbers."""

from itertools import accumulate
from typing import Any, NamedTuple

from msgspec.structs import replace
from pptx.package import Package

from mmserve.documents.formats.content import Content, joined, marked
from mmserve.documents.formats.office.drawings import A, DrawingReader, body_blocks, own_properties
from mmserve.documents.formats.office.package import Element, is_true, name_of, related_to, usual_form
from mmserve.documents.model import Block

P = "{http://schemas.openxmlformats.org/presentationml/2006/main}"
PLACEHOLDER = f"*/{P}nvPr/{P}ph"
SHAPES = ("{*}sp", "{*}pic", "{*}graphicFrame", "{*}grpSp", "{*}cxnSp", "{*}AlternateContent")
TITLE_LEVELS = {"ctrTitle": 1, "title": 2}
FOOTERS = ("ftr", "dt", "sldNum")


class Placed(NamedTuple):
    start: tuple[float, float]
    end: tuple[float, float]
    blocks: list[Block]


def in_reading_order(shapes: list[Placed]) -> list[Block]:
    """Cuts at the widest gap, across or down, and orders each side likewise."""
    best: tuple[float, list[Placed], list[Placed]] = (-1, [], [])
    for axis in (1, 0):
        ordered = sorted(shapes, key=lambda shape: shape.start[axis])
        ends = accumulate((shape.end[axis] for shape in ordered[:-1]), max)
        gap, cut = max(
            ((ordered[at].start[axis] - end, at) for at, end in enumerate(ends, 1)), default=(-1, 0)
        )
        if gap > best[0]:
            best = gap, ordered[:cut], ordered[cut:]
    if best[1]:
        return in_reading_order(best[1]) + in_reading_order(best[2])
    return [block for shape in sorted(shapes, key=lambda shape: shape.start[::-1]) for block in shape.blocks]


def role_of(shape: Element) -> str:
    """Empty unless it is a placeholder."""
    found = shape.find(PLACEHOLDER)
    return "" if found is None else str(found.get("type", "body"))


def corners(shapes: list[Element]) -> tuple[tuple[float, float], tuple[float, float]]:
    """From the first that has a place of its own."""
    for shape in shapes:
        for frame in (*shape.iterfind(f"*/{A}xfrm"), *shape.iterfind(f"{P}xfrm")):
            if (offset := frame.find(f"{A}off")) is not None and (size := frame.find(f"{A}ext")) is not None:
                x, y = float(offset.get("x")), float(offset.get("y"))
                return (x, y), (x + float(size.get("cx")), y + float(size.get("cy")))
    return (0, 0), (0, 0)


class SlideReader(DrawingReader):
    def __init__(self, slide: Any, size: tuple[int, int]) -> None:
        super().__init__(related_to(slide.part))
        self._slide = slide
        self._size = size
        self._layout = slide.slide_layout.element
        self._master = slide.slide_layout.slide_master.element

    def blocks(self) -> list[Block]:
        blocks = self._group_blocks(self._slide.element.find(f"{P}cSld/{P}spTree"), is_slide=True)
        blocks.sort(key=lambda block: (block.type != "heading") + (block.type == "footer"))
        notes = self._slide.notes_slide if self._slide.has_notes_slide else None
        for shape in notes.element.iter(f"{P}sp") if notes else ():
            if notes and role_of(shape) == "body" and (body := shape.find(f"{P}txBody")) is not None:
                said = [
                    replace(each, type="footnote", depth=0)
                    for each in body_blocks(body, related_to(notes.part))
                ]
                blocks += [marked("Notes:", each) for each in said[:1]] + said[1:]
        return blocks

    def text_blocks(self, body: Element) -> list[Block]:
        shape = body.getparent()
        role = role_of(shape)
        lists = [each for base in self._bases(shape) for each in base.iterfind(f"{P}txBody/{A}lstStyle")]
        if role in ("body", "obj"):
            lists += self._master.iterfind(f"{P}txStyles/{P}bodyStyle")
        blocks = body_blocks(body, self.related, lists)
        if blocks and role in TITLE_LEVELS:
            return [replace(joined(blocks, " "), type="heading", level=TITLE_LEVELS[role], depth=0)]
        return [replace(each, type="footer") for each in blocks] if role in FOOTERS else blocks

    def _bases(self, shape: Element) -> list[Element]:
        """The placeholders of the layout and the master that a shape takes its place and its bullets from."""
        if (own := shape.find(PLACEHOLDER)) is None:
            return []
        index = own.get("idx", "0")
        in_layout = [each for each in self._layout.iter(f"{P}ph") if each.get("idx", "0") == index]
        in_master = [each for each in self._master.iter(f"{P}ph") if each.get("type") == role_of(shape)]
        return [next(each.iterancestors(*SHAPES)) for each in in_layout[:1] + in_master[:1]]

    def _group_blocks(self, group: Element, *, is_slide: bool = False) -> list[Block]:
        placed = []
        for child in group.iterchildren(*SHAPES):
            for shape in child[0].iterchildren(*SHAPES) if name_of(child) == "AlternateContent" else [child]:
                start, end = corners([shape, *self._bases(shape)])
                is_off = is_slide and (min(end) < 0 or start[0] > self._size[0] or start[1] > self._size[1])
                if not (is_off or any(is_true(each.get("hidden")) for each in own_properties(shape))):
                    is_group = name_of(shape) == "grpSp"
                    placed.append(
                        Placed(
                            start, end, self._group_blocks(shape) if is_group else self.shape_blocks(shape)
                        )
                    )
        return in_reading_order([each for each in placed if each.blocks])


def read_powerpoint(data: bytes) -> Content:
    # Not by `pptx.Presentation`, which refuses templates and slide shows.
    deck: Any = Package.open(usual_form(data)).presentation_part.presentation
    size = deck.slide_width or 2**40, deck.slide_height or 2**40
    return Content(
        [
            SlideReader(each, size).blocks() if is_true(each.element.get("show", "1")) else []
            for each in deck.slides
        ]
    )
