"""A block as HTML. A document's own text stays text."""

import io
from collections.abc import Callable
from html import escape

import pybase64
from PIL.Image import Image

from mmserve.documents.model import Block, Cell
from mmserve.documents.render.figures import crop_figure
from mmserve.documents.render.mathml import mathml
from mmserve.documents.render.runs import Mark, Run, Tag, nested, safe_url, text_runs
from mmserve.documents.render.tables import html_table
from mmserve.documents.spans import without_plain_bold
from mmserve.documents.text import BULLET, NUMBERED

PREVIEW_SIZE = (1100, 60_000)  # a JPEG's side cannot pass 65,500 pixels
MAX_SHOWN_DEPTH = 5
ELEMENTS = {"bold": "strong", "italic": "em", "struck": "del", "raised": "sup", "lowered": "sub"}


def image_html(image: Image | None) -> str:
    if image is None:
        return ""
    image = image.copy()
    file = io.BytesIO()
    image.thumbnail(PREVIEW_SIZE)
    image.save(file, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{pybase64.b64encode_as_string(file.getvalue())}">'


def tag_html(tag: Tag) -> str:
    if tag.mark.kind == "unsure":
        return "</mark>" if tag.is_end else f'<mark title="unsure: {tag.mark.confidence:.0%} confidence">'
    if tag.mark.kind != "link":
        return f"<{'/' * tag.is_end}{ELEMENTS[tag.mark.kind]}>"
    return "</a>" if tag.is_end else f'<a href="{escape(safe_url(tag.mark.url))}">'


def inline_html(
    holder: Block | Cell, may_hold_latex: bool, write: Callable[[Run], str], *, marks_unsure: bool = False
) -> str:
    pieces = nested(text_runs(holder, may_hold_latex, marks_unsure=marks_unsure))
    return "".join([tag_html(piece) if isinstance(piece, Tag) else write(piece) for piece in pieces])


def run_html(run: Run) -> str:
    return mathml(run.text, is_block=False) if run.is_maths else escape(run.text)


def text_html(holder: Block | Cell, may_hold_latex: bool) -> str:
    return inline_html(holder, may_hold_latex, run_html, marks_unsure=True)


def verbatim_html(block: Block) -> str:
    pieces = []
    written = 0
    for word in block.unsure:
        mark = Mark("unsure", confidence=word.confidence)
        pieces += [escape(block.text[written : word.start]), tag_html(Tag(mark, False))]
        pieces += [escape(block.text[word.start : word.end]), tag_html(Tag(mark, True))]
        written = word.end
    return f"<pre>{''.join(pieces)}{escape(block.text[written:])}</pre>"


def block_html(block: Block, image: Image | None) -> str:
    def text(block: Block) -> str:
        return text_html(block, block.may_hold_latex)

    match block.type:
        case "heading":
            return f"<h{min(block.level, 6)}>{text(without_plain_bold(block))}</h{min(block.level, 6)}>"
        case "table":
            return html_table(block, text_html)
        case "figure":
            return image_html(crop_figure(image, block)) + (f"<p>{text(block)}</p>" if block.text else "")
        case "formula":
            return mathml(block.text, is_block=True)
        case "code" | "markdown":
            return verbatim_html(block)
        case "list_item":
            bullet = "" if NUMBERED.match(block.text) or BULLET.match(block.text) else "• "
            return f'<p class="item depth-{min(block.depth, MAX_SHOWN_DEPTH)}">{bullet}{text(block)}</p>'
    return f"<p>{text(block)}</p>"
