"""DocTags, the markup of granite-docling and SmolDocling, as blocks.

docling-core's reader is not used because it loses text: all of a `<paragraph>`, all of a block that
was cut off, and whatever looks like a tag, such as the `<int>` of `vector<int>`.
"""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from mmserve.documents.boxes import Box, enclosing, make_box
from mmserve.documents.model import Block, BlockType
from mmserve.documents.read.otsl import SQUARE, read_table
from mmserve.documents.text import HAS_MARKER

GRID = 500
# Real pages nest three deep. What lies deeper than this keeps only its text.
MAX_DEPTH = 5
MAX_KEYS_PER_VALUE = 4  # each repeats the value's text
TYPES: dict[str, BlockType] = {
    "title": "heading",
    "list_item": "list_item",
    "formula": "formula",
    "code": "code",
    "otsl": "table",
    "picture": "figure",
    "chart": "figure",
    "caption": "caption",
    "footnote": "footnote",
    "page_header": "header",
    "page_footer": "footer",
}
CHECKBOXES = {"checkbox_selected": "☒ ", "checkbox_unselected": "☐ "}
LOCATION = re.compile(r"<loc_(\d{1,4})>" * 4)
PLACED = re.compile(r"<(?!loc_)(\w+)>" + LOCATION.pattern)
END_SLACK = 0.025  # of an image's height, which is under half a line on one tile
# A container holds other elements. Any other tag with a location opens an element that holds only text,
# so one that we do not know still gives its text, and one that is not closed ends at the next.
CONTAINERS = "otsl|picture|chart|code|inline|key_value_region|form|document_index"
ELEMENT = re.compile(
    rf"<(?P<container>{CONTAINERS})>(?P<contents>.*?)(?:</(?P=container)>|\Z)"
    rf"|<(?P<tag>{'|'.join(TYPES)}|text|(?:key|value)_\d+|(?!loc_)\w+(?=><loc_))>"
    r"(?P<body>.*?)(?:</(?P=tag)>|(?=<(?!loc_|link_)\w+><loc_)|\Z)",
    re.DOTALL,
)
ANY_TAG = re.compile(r"</?\w+>")
LIST_TAG = re.compile(r"<(/?(?:un)?ordered_list)>")
ATTACHED = re.compile(r"<(caption|footnote)>.*?(?:</\1>|\Z)", re.DOTALL)
MARKERS = re.compile(
    r"</?(?:doctag|page_break|end_of_utterance|(?:loc|link)_\d+)>|</(?:list_item|form|text)>|<\|end_of_text\|>"
)
LANGUAGE = re.compile(r"\s*<_([^<>\n]+)_>")
FIGURE_CLASS = re.compile(r"\s*<(?!otsl|smiles|[fe]cel|ched)([a-z_]+)>(?!<loc_)")
KEY_LINK = re.compile(r"<link_(\d+)>")


@dataclass
class OpenList:
    is_ordered: bool
    num_items: int = 0


def is_doctags(text: str) -> bool:
    return "<doctag>" in text or bool(LOCATION.search(text))


def end_of_crop(text: str, *, place: Box, is_one_column: bool) -> int | None:
    """Where a reply has said all of a crop that lies at `place`. The model tends to go on inventing."""
    seen: set[Box] = set()
    for match in PLACED.finditer(text):
        box = make_box(match.groups()[1:5], GRID)
        if seen and (box in seen or not place.holds_centre_of(box)):
            return match.start()
        seen.add(box)
        end = text.find(closing := f"</{match[1]}>", match.end())
        if is_one_column and end >= 0 and box.bottom >= place.bottom - END_SLACK:
            return end + len(closing)
    return None


def read_doctags(text: str) -> Iterator[Block]:
    lists: list[OpenList] = []
    first, *rest = LIST_TAG.split(text)
    yield from read_elements(first)
    for tag, piece in zip(rest[::2], rest[1::2], strict=True):
        if tag.startswith("/"):
            del lists[-1:]
        else:
            lists.append(OpenList(is_ordered=tag == "ordered_list"))
        for block in read_elements(piece):
            if lists and block.type == "list_item":
                block.depth = len(lists) - 1
                lists[-1].num_items += 1
                if lists[-1].is_ordered and not HAS_MARKER.match(block.text):
                    block.text = f"{lists[-1].num_items}. {block.text}"
            yield block


def read_elements(text: str, box: Box | None = None, depth: int = 0) -> Iterator[Block]:
    """`box` is for whatever has no location of its own. `depth` counts the elements around the text."""
    if depth > MAX_DEPTH:
        if plain := " ".join(ANY_TAG.sub(" ", text).split()):
            yield Block("text", box, plain)
        return
    position = 0
    for match in ELEMENT.finditer(text):
        yield from read_loose(text[position : match.start()], box, depth)
        yield from read_element(
            match["container"] or match["tag"], match["contents"] or match["body"] or "", box, depth
        )
        position = match.end()
    yield from read_loose(text[position:], box, depth)


def read_loose(text: str, box: Box | None, depth: int) -> Iterator[Block]:
    if plain := MARKERS.sub("", text).strip():
        # Asked to convert code, the model leaves out the opening tag.
        tag = "code" if LANGUAGE.match(plain) else "text"
        yield from read_element(tag, text.replace(f"</{tag}>", ""), box, depth)


def read_element(tag: str, body: str, box: Box | None, depth: int) -> Iterator[Block]:
    if location := LOCATION.match(body):
        box = make_box(location.groups(), GRID)
        body = body[location.end() :]
    kind = "heading" if tag.startswith("section_header") else TYPES.get(tag, "text")
    if tag == "inline":
        runs = list(read_elements(body, None, depth + 1))
        boxes = [run.box for run in runs if run.box]
        text = " ".join(f"${run.text}$" if run.type == "formula" else run.text for run in runs)
        yield Block("text", box or (enclosing(boxes) if boxes else None), text)
    elif tag in ("key_value_region", "form"):
        yield from read_key_values(body, box, depth + 1)
    elif kind in ("table", "figure", "code") or SQUARE.match(body):
        attached = [
            block for match in ATTACHED.finditer(body) for block in read_elements(match[0], None, depth + 1)
        ]
        # The model writes a caption after what it belongs to, wherever the page has it.
        yield from (block for block in attached if lies_above(block.box, box))
        yield from read_floating(kind, ATTACHED.sub("", body), box)
        yield from (block for block in attached if not lies_above(block.box, box))
    elif (text := MARKERS.sub("", body).strip()) or location:  # the item around a nested list has neither
        level = (int(tag[-1]) + 1 if tag[-1].isdecimal() else 1) if kind == "heading" else 0
        yield Block(kind, box, CHECKBOXES.get(tag, "") + text, level=level)


def lies_above(box: Box | None, other: Box | None) -> bool:
    """Boxes are coarse, and a table's may take in its caption."""
    return bool(box and other and box.bottom < (other.top + other.bottom) / 2 and box.shared_width(other) > 0)


def read_key_values(body: str, box: Box | None, depth: int) -> Iterator[Block]:
    """A key and the values that it links to become one block."""
    elements = list(ELEMENT.finditer(body))
    values = {
        match["tag"].removeprefix("value_"): match[0]
        for match in elements
        if match[0].startswith("<value_") and match["tag"]
    }
    linked = {
        target for match in elements if match[0].startswith("<key_") for target in KEY_LINK.findall(match[0])
    }
    num_uses: Counter[str] = Counter()
    position = 0
    for match in elements:
        yield from read_loose(body[position : match.start()], box, depth)
        position = match.end()
        if (match["tag"] or "").removeprefix("value_") in linked:
            continue
        blocks = list(read_elements(match[0], box, depth))
        answers: list[Block] = []
        for target in KEY_LINK.findall(match["body"] or ""):
            num_uses[target] += 1
            if num_uses[target] <= MAX_KEYS_PER_VALUE:
                answers += read_elements(values.get(target, ""), box, depth)
        if blocks and answers:
            boxes = [block.box for block in blocks + answers if block.box]
            text = f"{blocks[0].text.rstrip(':： ')}: {'; '.join(block.text for block in answers)}"
            yield Block("text", enclosing(boxes) if boxes else None, text)
        else:
            yield from blocks + answers
    yield from read_loose(body[position:], box, depth)


def read_floating(kind: BlockType, body: str, box: Box | None) -> Iterator[Block]:
    if kind == "figure":
        yield from read_figure(body, box)
        return
    body = MARKERS.sub("", body)
    if kind == "code":
        language = LANGUAGE.match(body)
        name = language[1].lower().replace("unknown", "") if language else ""
        yield Block("code", box, body[language.end() if language else 0 :].strip("\n"), language=name)
    else:
        yield read_table(body, box)


def read_figure(body: str, box: Box | None) -> Iterator[Block]:
    label = FIGURE_CLASS.match(body)
    values = SQUARE.search(body)  # of a chart
    lettering = ANY_TAG.sub(" ", body[: values.start() if values else None])
    yield Block("figure", box, " ".join(lettering.split()), label=label[1] if label else "")
    if values:
        yield read_table(MARKERS.sub("", body[values.start() :]).removesuffix("</otsl>"), box)
