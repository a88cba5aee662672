"""Blocks as Markdown. A document's own text never turns into HTML, a link or a heading."""

import html
import re
from urllib.parse import quote

from mmserve.documents.blocks import Block, Reading
from mmserve.documents.formats.otsl import html_table, pipe_table

MARGINS = ("header", "footer")
INLINE_MATH = re.compile(r"\\\((.+?)\\\)|\$([^\s$](?:[^$]*[^\s$])?)\$(?!\d)")
TAG_START = re.compile(r"<(?=[A-Za-z/!?])")
EMPHASIS = re.compile(r"(?<!\\)([*`]|(?<![^\W_])_|_(?![^\W_]))")
BLOCK_START = re.compile(r"^(?=#+(\s|$)|>|[-+](\s|$)|[-=~]{3}|\[[^\]]*\]:)")
BULLET = re.compile(r"^([•·▪◦●■]\s*|[-*]\s+)")
NUMBERED = re.compile(r"\d{1,9}[.)]\s")


def safe_math(latex: str) -> str:
    """For viewers that know no maths. LaTeX ignores the added spaces."""
    return TAG_START.sub("< ", " ".join(latex.split())).replace("](", "] (")


def escape(text: str) -> str:
    pieces = INLINE_MATH.split(" ".join(text.split()))
    for index, piece in enumerate(pieces):
        if index % 3:
            pieces[index] = f"${safe_math(piece)}$" if piece else ""
        else:
            plain = TAG_START.sub("&lt;", re.sub(r"&(?=#?\w+;)", "&amp;", piece))
            pieces[index] = EMPHASIS.sub(r"\\\1", plain).replace("](", "]&#40;")
    return "".join(pieces)


def paragraph(text: str) -> str:
    return BLOCK_START.sub(r"\\", escape(text))


def block_markdown(block: Block) -> str:
    if block.type == "figure":
        return f"![]({quote(block.file)})" if block.file else "<!-- figure -->"
    if block.type in MARGINS or not block.text.strip():
        return ""
    match block.type:
        case "heading":
            return f"{'#' * min(block.level, 6)} {escape(block.text)}"
        case "list_item":
            text = paragraph(BULLET.sub("", block.text))
            return text if NUMBERED.match(text) else f"- {text}"
        case "table" if any(cell.row_span * cell.column_span > 1 for cell in block.cells):
            return html_table(block.cells, html.escape)  # pipes cannot merge cells
        case "table":
            return pipe_table(block.cells, escape)
        case "formula":
            return f"$$\n{safe_math(block.text)}\n$$"
        case "code":
            fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
            return f"{fence}{block.language.replace('`', '')}\n{block.text}\n{fence}"
        case "markdown":
            return block.text
    return paragraph(block.text)


def page_markdown(number: int, reading: Reading) -> str:
    pieces = []
    previous = None
    for block in reading.blocks:
        if text := block_markdown(block):
            pieces += ["\n" if previous == block.type == "list_item" else "\n\n", text]
            previous = block.type
    for problem in reading.problems:
        pieces += ["\n\n", f"<!-- mmserve: page {number} {html.escape(problem, quote=False)} -->"]
    return "".join(pieces[1:])
