"""Blocks as Markdown. A document's own text never turns into HTML, a link or a heading."""

import html
import re
from dataclasses import dataclass
from urllib.parse import quote

from PIL.Image import Image

from mmserve.documents.latex import MATHS
from mmserve.documents.model import MAX_LIST_DEPTH, Block, Cell, Reading, whole_blocks
from mmserve.documents.render.html import inline_html
from mmserve.documents.render.inline import inline_markdown, paragraph_markdown, safe_maths
from mmserve.documents.render.runs import Run
from mmserve.documents.render.tables import html_table, needs_html, pipe_table
from mmserve.documents.spans import excerpt, without_plain_bold
from mmserve.documents.text import BULLET, NUMBERED, one_line

# Ends a list, so that the next one starts at its own number.
LIST_BREAK = "<!-- -->"


def page_marker(number: int) -> str:
    return f"<!-- page {number} -->"


def comment(text: str) -> str:
    return f"<!-- {html.escape(one_line(text), quote=False)} -->"


def problem_notice(number: int, problem: str) -> str:
    return f"mmserve: page {number} {problem}"


def figure_description(block: Block) -> str:
    label = "" if block.label == "other" else block.label.replace("_", " ")
    return ": ".join(filter(None, [label, block.text]))


def figure_markdown(block: Block) -> str:
    description = figure_description(block)
    if not block.file:
        return comment(f"figure: {description}" if description else "figure")
    text = inline_markdown(Block("text", None, description), block.may_hold_latex)
    alt = re.sub(r"[\[\]]", r"\\\g<0>", text)
    return f"![{alt}]({quote(block.file)})"


def run_in_html_table(run: Run) -> str:
    """Markdown is not read inside an HTML table, but viewers that know maths look for it there."""
    if run.is_maths:
        return html.escape(f"${one_line(run.text)}$")
    text = html.escape(run.text)
    return text.replace("$", "<span>$</span>") if MATHS.search(run.text) else text


def cell_html(cell: Cell, may_hold_latex: bool) -> str:
    return inline_html(cell, may_hold_latex, run_in_html_table)


def block_markdown(block: Block, marks: dict[int, str]) -> str:
    match block.type:
        case "figure":
            return figure_markdown(block)
        case "heading":
            text = inline_markdown(without_plain_bold(block), block.may_hold_latex)
            # Hashes at the end would close the heading, and vanish.
            return "#" * min(block.level, 6) + " " + re.sub(r"(?<!\S)(?=#+$)", r"\\", text)
        case "table" if needs_html(block.cells):
            return html_table(block, cell_html, marks)
        case "table":
            return pipe_table(block, inline_markdown, marks)
        case "formula":
            return f"$$\n{safe_maths(block.text)}\n$$"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}{block.language.replace('`', '')}\n{block.text}\n{fence}"
        case "markdown":
            return block.text
    return paragraph_markdown(block, marks)


@dataclass(frozen=True)
class ListLevel:
    indent: int  # of what lies under its latest item
    next_marker: str  # that a viewer would show for the next item


class MarkdownFlow:
    """Takes blocks in order, and returns the text to append for each. A shallow copy is independent."""

    def __init__(self) -> None:
        self._lists: tuple[ListLevel, ...] = ()
        self.is_empty = True

    def add(self, block: Block, marks: dict[int, str] | None = None) -> str:
        if block.type == "list_item":
            return self._add_item(block, marks or {})
        return self.add_text(block_markdown(block, marks or {}))

    def add_text(self, text: str) -> str:
        self._lists = ()
        return self._after("\n\n", text)

    def _after(self, separator: str, text: str) -> str:
        text = text if self.is_empty else separator + text
        self.is_empty = False
        return text

    def _add_item(self, block: Block, marks: dict[int, str]) -> str:
        numbered = NUMBERED.match(block.text)
        lead = numbered or BULLET.match(block.text)
        skipped = lead.end() if lead else 0
        marker = numbered[1] + numbered[2] if numbered else "-"
        text = paragraph_markdown(
            excerpt(block, skipped),
            {at - skipped: mark for at, mark in marks.items()},
        )
        depth = min(block.depth, len(self._lists), MAX_LIST_DEPTH)
        indent = " " * (self._lists[depth - 1].indent if depth else 0)
        separator = "\n" if self._lists else "\n\n"
        if depth == len(self._lists):
            # Only a list that starts at 1, with some text, may follow its parent item without a blank line.
            if (numbered and int(numbered[1]) != 1) or not text:
                separator = "\n\n"
        elif numbered and self._lists[depth].next_marker not in (marker, "-"):
            separator = f"\n\n{indent}{LIST_BREAK}\n\n"
        next_marker = f"{int(numbered[1]) + 1}{numbered[2]}" if numbered else "-"
        self._lists = (*self._lists[:depth], ListLevel(len(indent) + len(marker) + 1, next_marker))
        return self._after(separator, f"{indent}{marker} {text}")


class MarkdownWriter:
    needs_images = False

    def __init__(self, *, page_markers: bool = False) -> None:
        self._page_markers = page_markers
        self._marked_pages: set[int] = set()
        self._flow = MarkdownFlow()

    def page(self, number: int, reading: Reading, image: Image | None = None) -> str:
        pieces = []
        if self._page_markers and number not in self._marked_pages:
            pieces.append(self._flow.add_text(page_marker(number)))
        for block in whole_blocks(reading.blocks):
            if block.text.strip() or block.type == "figure":
                starts = block.page_starts if self._page_markers else []
                self._marked_pages.update(start.page for start in starts)
                pieces.append(
                    self._flow.add(block, {start.offset: page_marker(start.page) for start in starts})
                )
        pieces += [self._flow.add_text(comment(problem_notice(number, text))) for text in reading.problems]
        return "".join(pieces)

    def finish(self) -> str:
        return "" if self._flow.is_empty else "\n"


def page_markdown(number: int, reading: Reading) -> str:
    return MarkdownWriter().page(number, reading)
