"""Cuts and joins the text of a block or a cell, so that its links, styles and confidences stay on their characters."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from operator import attrgetter
from typing import TypeVar

from msgspec.structs import replace

from mmserve.documents.model import Block, Cell, Hyperlink, Part, Style, WordConfidence

Holder = TypeVar("Holder", Block, Cell)
Span = TypeVar("Span", Hyperlink, Style, WordConfidence)


def spans_between(spans: Iterable[Span], start: int, end: int) -> list[Span]:
    return [
        replace(span, start=max(span.start, start) - start, end=min(span.end, end) - start)
        for span in spans
        if span.start < end and start < span.end
    ]


def moved(spans: Iterable[Span], offset: int) -> list[Span]:
    return [replace(span, start=span.start + offset, end=span.end + offset) for span in spans]


def excerpt(holder: Holder, start: int, end: int | None = None) -> Holder:
    """A copy that holds only `text[start:end]`."""
    start, end, _ = slice(start, end).indices(len(holder.text))
    return replace(
        holder,
        text=holder.text[start:end],
        links=spans_between(holder.links, start, end),
        styles=spans_between(holder.styles, start, end),
        confidences=spans_between(holder.confidences, start, end),
    )


def concatenated(holders: Sequence[Holder]) -> Holder:
    """A copy of the first that holds the text of all."""
    placed = list(zip(holders, accumulate((len(each.text) for each in holders), initial=0), strict=False))
    return replace(
        holders[0],
        text="".join(each.text for each in holders),
        links=[link for each, offset in placed for link in moved(each.links, offset)],
        styles=[style for each, offset in placed for style in moved(each.styles, offset)],
        confidences=[word for each, offset in placed for word in moved(each.confidences, offset)],
    )


def spaced(blocks: Sequence[Block]) -> Block:
    """The same, with a space between each two."""
    return concatenated([each for block in blocks for each in (Block("text", None, " "), block)][1:])


def without_plain_bold(holder: Holder) -> Holder:
    """For a heading or a header: that all of it is bold says nothing more."""
    bold = "".join(holder.text[style.start : style.end] for style in holder.styles if style.kind == "bold")
    if not bold or sum(map(str.isalnum, bold)) < sum(map(str.isalnum, holder.text)):
        return holder
    return replace(holder, styles=[style for style in holder.styles if style.kind != "bold"])


def parts_between(parts: list[Part], start: int, end: int) -> list[Part]:
    """Those of a joined block that its characters or rows between these two lie in."""
    first = max(bisect_right(parts, start, key=attrgetter("offset")) - 1, 0)
    return parts[first : max(bisect_left(parts, end, key=attrgetter("offset")), first + 1)]
