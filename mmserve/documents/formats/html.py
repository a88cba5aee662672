"""An HTML page as a browser without scripts or a network shows it."""

import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from urllib.parse import unquote_to_bytes

import pybase64
from msgspec import structs
from selectolax.lexbor import LexborHTMLParser, LexborNode

from mmserve.documents.formats import css
from mmserve.documents.formats.content import Line, Styles, figure, joined, marked, plain
from mmserve.documents.formats.numerals import numeral
from mmserve.documents.formats.tables import FileCell, table
from mmserve.documents.model import Block, BlockType, StyleKind

UNSHOWN = {
    "head",
    "title",
    "script",
    "style",
    "template",
    "iframe",
    "noembed",
    "noframes",
    "datalist",
    "rp",
    "rt",
}
UNSHOWN |= {"desc", "defs", "metadata", "audio", "video", "canvas", "annotation", "annotation-xml"}
BLOCKS = {
    "address",
    "article",
    "aside",
    "blockquote",
    "body",
    "center",
    "dd",
    "details",
    "dialog",
    "div",
    "dl",
}
BLOCKS |= {
    "dt",
    "fieldset",
    "figure",
    "footer",
    "form",
    "header",
    "hgroup",
    "hr",
    "legend",
    "main",
    "nav",
    "p",
}
BLOCKS |= {"section", "summary", "table", "tbody", "td", "text", "tfoot", "th", "thead", "tr"}
KINDS: dict[str, BlockType] = {"caption": "caption", "figcaption": "caption", "pre": "code"}
KINDS |= {f"h{level}": "heading" for level in range(1, 7)}
STYLES: dict[str, StyleKind] = {"b": "bold", "strong": "bold", "dt": "bold", "i": "italic", "em": "italic"}
STYLES |= {"s": "struck", "del": "struck", "strike": "struck", "sup": "raised", "sub": "lowered"}
NUMERALS = {"a": "lowerLetter", "A": "upperLetter", "i": "lowerRoman", "I": "upperRoman"}
PLACING = {"align", "border", "cellpadding", "cellspacing", "width"}
SPACES = re.compile(r"[ \t\r\n\f\xa0]+")
UNSEEN = re.compile("[\xad\u200b\ufeff\u034f]")
LANGUAGE = re.compile(r"\blang(?:uage)?-([\w+#-]+)")
MAX_COLUMN_SPAN = 1000  # as in browsers
MAX_CALL_DEPTH = 20_000  # tags that are never closed nest thousands deep
Attributes = dict[str, str | None]


@dataclass(frozen=True, kw_only=True)
class Context:
    """What an element passes on to those within it."""

    kind: BlockType = "text"
    level: int = 0
    language: str = ""
    styles: Styles = frozenset()
    url: str = ""
    has_no_size: bool = False  # mail sets its font's size to 0 around columns, and again within them


def count(attributes: Attributes, name: str, default: int) -> int:
    digits = re.match(r"\s*(\d{1,9})", attributes.get(name) or "")
    return int(digits[1]) if digits else default


def embedded(url: str) -> bytes:
    head, _, payload = url.partition(",")
    data = unquote_to_bytes(payload)
    try:
        return pybase64.b64decode(data + b"==") if head.endswith(";base64") else data
    except ValueError:
        return b""


def is_layout(attributes: Attributes, cells: list[LexborNode], width: int) -> bool:
    """Mail and old pages place their parts with tables."""
    if attributes.get("role") in ("presentation", "none"):
        return True
    if any(cell.tag == "th" for cell in cells):
        return False
    is_placed = not count(attributes, "border", 0) and bool(attributes.keys() & PLACING)
    return width < 2 or (is_placed and any(cell.css_first("table, h1, h2, h3") for cell in cells))


class HtmlReader:
    def __init__(self, tree: LexborHTMLParser, find_picture: Callable[[str], bytes]) -> None:
        self._hidden = css.hidden_by_sheets(tree)
        self._find_picture = find_picture
        self._blocks: list[Block] = []
        self._line = Line()
        self._figures: list[Block] = []  # which follow the paragraph that they lie in

    def blocks_in(self, node: LexborNode, context: Context) -> list[Block]:
        outer = self._blocks, self._line, self._figures
        blocks: list[Block] = []
        self._blocks, self._line, self._figures = blocks, Line(), []
        self._add_children(node, context)
        self._end_line(context)
        self._blocks, self._line, self._figures = outer
        return blocks

    def _is_shown(self, node: LexborNode, attributes: Attributes) -> bool:
        style = css.inline_style(attributes.get("style") or "")
        is_closed = node.tag == "dialog" and "open" not in attributes
        is_hidden = ("hidden" in attributes or node.mem_id in self._hidden) and "display" not in style
        return not (node.tag in UNSHOWN or is_closed or is_hidden or (style and css.hides(style)))

    def _children(self, node: LexborNode, *tags: str) -> Iterator[LexborNode]:
        return (each for each in node.iter() if each.tag in tags and self._is_shown(each, each.attributes))

    def _end_line(self, context: Context) -> None:
        self._blocks += self._line.take(context.kind, level=context.level, language=context.language)
        self._blocks += self._figures
        self._figures = []

    def _add_text(self, text: str, context: Context) -> None:
        if context.kind == "code":
            self._line.add(text)
        elif not context.has_no_size:
            text = SPACES.sub(" ", UNSEEN.sub("", text))
            self._line.add(text if self._line.wants_space else text.lstrip(" "), context.styles, context.url)

    def _add_children(self, node: LexborNode, context: Context) -> None:
        for child in node.iter(include_text=True):
            if child.is_text_node:
                self._add_text(child.text_content or "", context)
            elif child.is_element_node and self._is_shown(child, attributes := child.attributes):
                self._add_element(child, attributes, context)

    def _add_element(self, node: LexborNode, attributes: Attributes, outer: Context) -> None:
        tag = node.tag or ""
        context = within(outer, tag, attributes)
        if tag == "br":
            self._line.add("\n")
        elif tag == "img":
            url = (attributes.get("src") or "").strip()
            picture = embedded(url) if url.startswith("data:") else self._find_picture(url)
            self._figures += figure(picture, attributes.get("alt") or "")
        elif tag in ("input", "select"):
            self._add_text(f" {control_text(node, attributes)} ", context)
        elif tag == "math" and attributes.get("display") != "block" and (latex := latex_of(node)):
            self._line.add_maths(latex)
        elif (
            tag in BLOCKS
            or tag in KINDS
            or tag in ("ul", "ol", "menu", "li")
            or (tag == "math" and latex_of(node))
        ):
            self._end_line(outer)
            self._blocks += self._block(node, attributes, context)
        else:
            self._add_children(node, context)

    def _block(self, node: LexborNode, attributes: Attributes, context: Context) -> list[Block]:
        tag = node.tag or ""
        if tag == "math":
            return [plain("formula", latex_of(node))]
        if tag == "table":
            return self._table(node, attributes, context)
        if tag in ("ul", "ol", "menu"):
            return self._list(node, attributes, context)
        if tag == "li":
            return as_item("", self.blocks_in(node, context))
        if tag == "pre":
            classes = (each.attrs.sget("class") for each in (node, *self._children(node, "code")))
            language = LANGUAGE.search(" ".join(classes))
            context = replace(context, language=language[1] if language else "")
        blocks = self.blocks_in(node, context)
        if tag == "nav" or attributes.get("role") == "navigation":
            # A site's menus are on every one of its pages, as a running head is.
            menus = [plain("text", each.text, links=each.links) for each in blocks if each.type != "figure"]
            return [structs.replace(joined(menus), type="header")] if menus else []
        if attributes.get("role") == "doc-footnote" and blocks:
            return [structs.replace(joined(blocks[:2], " "), type="footnote"), *blocks[2:]]
        return blocks

    def _list(self, node: LexborNode, attributes: Attributes, context: Context) -> list[Block]:
        items = {each.mem_id for each in self._children(node, "li")}
        step = -1 if "reversed" in attributes else 1
        number = count(attributes, "start", len(items) if step < 0 else 1)
        style = NUMERALS.get(attributes.get("type") or "", "decimal")
        blocks: list[Block] = []
        for child in node.iter(include_text=True):
            if child.mem_id in items:
                number = count(child.attributes, "value", number)
                inner = self.blocks_in(child, within(context, "li", child.attributes))
                blocks += as_item(f"{numeral(number, style)}." if node.tag == "ol" else "", inner)
                number += step
            elif child.is_text_node:
                self._add_text(child.text_content or "", context)
                blocks += self._line.take()
            elif child.is_element_node and self._is_shown(child, child.attributes):
                inner = self._block(
                    child, child.attributes, within(context, child.tag or "", child.attributes)
                )
                # Editors put an inner list beside its item, not within it.
                blocks += map(deeper, inner) if child.tag in ("ul", "ol") else inner
        return blocks

    def _table(self, node: LexborNode, attributes: Attributes, context: Context) -> list[Block]:
        parts = [part for tag in ("thead", "tbody", "tfoot") for part in self._children(node, tag)]
        rows = [
            (part.tag, list(self._children(row, "td", "th")))
            for part in parts
            for row in self._children(part, "tr")
        ]
        width = max((len(cells) for _, cells in rows), default=0)
        if is_layout(attributes, [cell for _, cells in rows for cell in cells], width):
            return self.blocks_in(node, context)
        given = []
        free_from: dict[int, int] = {}  # for each column, the first row that no cell above covers
        for row, (part, cells) in enumerate(rows):
            column = 0
            for cell in cells:
                while free_from.get(column, 0) > row:
                    column += 1
                own = cell.attributes
                down = min(count(own, "rowspan", 1) or len(rows), len(rows) - row)
                across = min(count(own, "colspan", 1) or 1, MAX_COLUMN_SPAN)
                blocks = self.blocks_in(cell, within(context, "td", own))
                given.append(FileCell(blocks, row, column, down, across, cell.tag == "th" or part == "thead"))
                free_from.update(dict.fromkeys(range(column, column + across), row + down))
                column += across
        last = max(cell.column for cell in given)
        for each in given:  # people write a large span for "all the rest"
            each.column_span = min(each.column_span, last + 1 - each.column)
        captions = (
            self.blocks_in(each, replace(context, kind="caption")) for each in self._children(node, "caption")
        )
        return [*(block for blocks in captions for block in blocks), *table(given)]


def within(context: Context, tag: str, attributes: Attributes) -> Context:
    if tag in KINDS:
        context = replace(context, kind=KINDS[tag], level=int(tag[1]) if KINDS[tag] == "heading" else 0)
    elif tag in STYLES:
        context = replace(context, styles=context.styles | {STYLES[tag]})
    elif tag == "a":
        context = replace(context, url=(attributes.get("href") or "").strip())
    if style := css.inline_style(attributes.get("style") or ""):
        # Google Docs wraps all that it exports in a <b> of normal weight.
        undone = {"bold"} if style.get("font-weight") in ("normal", "400") else set()
        has_no_size = bool(css.IS_ZERO(style["font-size"])) if "font-size" in style else context.has_no_size
        context = replace(
            context, styles=(context.styles - undone) | css.styles_of(style), has_no_size=has_no_size
        )
    return context


def latex_of(node: LexborNode) -> str:
    source = node.css_first('annotation[encoding="application/x-tex"]')
    return (source.text() if source else node.attrs.sget("alttext")).strip()


def control_text(node: LexborNode, attributes: Attributes) -> str:
    if node.tag == "select":
        option = node.css_first("option[selected]") or node.css_first("option")
        return option.text() if option else ""
    kind = (attributes.get("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return "☒" if "checked" in attributes else "☐"
    return "" if kind in ("hidden", "password") else attributes.get("value") or ""


def deeper(block: Block) -> Block:
    block.depth += block.type == "list_item"
    return block


def as_item(marker: str, blocks: list[Block]) -> list[Block]:
    """Its first paragraphs are the item. An item that holds only a list adds no depth."""
    num_own = next((index for index, block in enumerate(blocks) if block.type != "text"), len(blocks))
    if not num_own:
        return blocks
    item = structs.replace(joined(blocks[:num_own]), type="list_item")
    return [marked(marker, item), *map(deeper, blocks[num_own:])]


def html_blocks(html: str, find_picture: Callable[[str], bytes] = lambda url: b"") -> list[Block]:
    """`find_picture` looks among the parts of the mail that the page came in."""
    tree = LexborHTMLParser(html)
    usual = sys.getrecursionlimit()
    sys.setrecursionlimit(MAX_CALL_DEPTH)
    try:
        return HtmlReader(tree, find_picture).blocks_in(tree.body, Context()) if tree.body else []
    finally:
        sys.setrecursionlimit(usual)
