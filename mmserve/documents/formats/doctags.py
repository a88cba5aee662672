"""DocTags, the markup of granite-docling and SmolDocling, as blocks.

docling-core's reader is not used because it loses text: all of a `<paragraph>`, all of a block that
was cut off, and whatever looks like a tag, such as the `<int>` of `vector<int>`.
"""

import re
from collections.abc import Iterator

from mmserve.documents.blocks import Block, BlockType, Box, make_box
from mmserve.documents.formats.otsl import SQUARE, read_table

GRID = 500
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
# Any tag with a location opens an element, so one that we do not know still gives its text.
ELEMENT = re.compile(
    rf"<({'|'.join(TYPES)}|text|inline|(?:un)?ordered_list|(?!loc_)\w+(?=><loc_))>(.*?)(?:</\1>|\Z)",
    re.DOTALL,
)
ATTACHED = re.compile(r"<(caption|footnote)>.*?(?:</\1>|\Z)", re.DOTALL)
MARKERS = re.compile(r"</?(?:doctag|page_break|end_of_utterance|(?:loc|link)_\d+)>|<\|end_of_text\|>")
LANGUAGE = re.compile(r"\s*<_([^<>\n]+)_>")


def is_doctags(text: str) -> bool:
    return "<doctag>" in text or bool(LOCATION.search(text))


def read_doctags(text: str, box: Box | None = None) -> Iterator[Block]:
    """`box` is for text that lies outside any element."""
    pieces = ELEMENT.split(text)
    for index in range(0, len(pieces), 3):
        if loose := MARKERS.sub("", pieces[index]).strip():
            # Asked to convert code, the model leaves out the opening tag.
            tag = "code" if LANGUAGE.match(loose) else "text"
            yield from read_element(tag, pieces[index].replace(f"</{tag}>", ""), box)
        if index + 1 < len(pieces):
            yield from read_element(pieces[index + 1], pieces[index + 2], box)


def read_element(tag: str, body: str, box: Box | None) -> Iterator[Block]:
    if location := LOCATION.match(body):
        box = make_box(location.groups(), GRID)
        body = body[location.end() :]
    kind = "heading" if tag.startswith("section_header") else TYPES.get(tag, "text")
    if tag == "inline":
        runs = [f"${run.text}$" if run.type == "formula" else run.text for run in read_doctags(body)]
        yield Block("text", box, " ".join(runs))
    elif tag in ("ordered_list", "unordered_list", "key_value_region", "form"):
        for number, item in enumerate(read_doctags(body, box), 1):
            if tag == "ordered_list" and not re.match(r"\(?\w{1,3}[.)]\s", item.text):
                item.text = f"{number}. {item.text}"
            yield item
    elif kind in ("table", "figure", "code") or SQUARE.match(body):
        attached = [block for match in ATTACHED.finditer(body) for block in read_doctags(match[0])]
        yield from read_floating(kind, MARKERS.sub("", ATTACHED.sub("", body)), box)
        yield from attached
    else:
        level = (int(tag[-1]) + 1 if tag[-1].isdecimal() else 1) if kind == "heading" else 0
        yield Block(kind, box, CHECKBOXES.get(tag, "") + MARKERS.sub("", body).strip(), level)


def read_floating(kind: BlockType, body: str, box: Box | None) -> Iterator[Block]:
    if kind == "code":
        language = LANGUAGE.match(body)
        name = language[1].lower().replace("unknown", "") if language else ""
        yield Block("code", box, body[language.end() if language else 0 :].strip("\n"), language=name)
    elif kind == "figure":
        yield Block("figure", box, "")
        if data := SQUARE.search(body):  # a chart's values
            yield read_table(body[data.start() :].removesuffix("</otsl>"), box)
    else:
        yield read_table(body, box)
