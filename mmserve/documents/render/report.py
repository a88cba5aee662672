"""A page as HTML: its image with numbered boxes, beside what was read in them."""

import io
from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from typing import Self

import pybase64
from PIL.Image import Image

from mmserve.documents.blocks import READING_VERSION, Block, Cell, Reading, Source
from mmserve.documents.render.inline import safe_url, text_runs
from mmserve.documents.render.markdown import page_markdown
from mmserve.documents.render.mathml import mathml
from mmserve.documents.render.tables import html_table
from mmserve.documents.structure.joins import join_within_page
from mmserve.documents.text import BULLET, NUMBERED

PREVIEW_SIZE = (1100, 60_000)  # a JPEG's side cannot pass 65,500 pixels
COLOURS = {
    "heading": "#c2410c",
    "table": "#047857",
    "formula": "#7e22ce",
    "code": "#0e7490",
    "figure": "#be185d",
    "caption": "#a16207",
    "header": "#6b7280",
    "footer": "#6b7280",
}
TEXT_COLOUR = "#1d4ed8"
SOURCE_NAMES = {Source.MODEL: "", Source.REREAD: "read again", Source.TEXT_LAYER: "from the text layer"}
STYLE = """<style>
.mmserve { display: flex; flex-wrap: wrap; gap: 1.5em; align-items: flex-start; padding: 1em; }
.mmserve { font: 15px/1.45 system-ui, sans-serif; background: #fff; color: #111; }
.mmserve > div { flex: 1 1 20em; min-width: 0; overflow-wrap: anywhere; }
.mmserve .sheet { position: relative; outline: 1px solid #ccc; }
.mmserve img { display: block; max-width: 100%; margin: 0; }
.mmserve .sheet > img { width: 100%; }
.mmserve .box { position: absolute; outline: 1.5px solid var(--colour); }
.mmserve .box b { position: absolute; right: 100%; padding: 0 3px; font-size: 10px; color: #fff; }
.mmserve .box b { background: var(--colour); white-space: nowrap; }
.mmserve .block { border-left: 3px solid var(--colour); padding-left: .7em; margin-bottom: .7em; overflow-x: auto; }
.mmserve .block > * { margin: 0; }
.mmserve small { display: block; color: var(--colour); }
.mmserve pre { white-space: pre-wrap; background: #f4f4f5; color: #111; padding: .4em; }
.mmserve table { border-collapse: collapse; }
.mmserve :is(td, th) { border: 1px solid #bbb; padding: .15em .5em; text-align: left; overflow-wrap: normal; }
.mmserve .problem { background: #fee2e2; color: #991b1b; padding: .5em; }
.mmserve .repair { background: #fef3c7; color: #78350f; padding: .5em; }
.mmserve math[display=block] { margin: .3em 0; }
nav.mmserve { display: block; }
nav.mmserve p { margin: 0 0 .3em; }
</style>"""


def report_head(title: str) -> str:
    return (
        '<!doctype html>\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n"
        f"<title>{escape(title)}</title>\n{STYLE}\n"
    )


def report_index(pages: Iterable[tuple[int, Reading]]) -> str:
    """Flagged pages come first, then repaired ones, then the rest."""
    flagged = []
    repaired = []
    rest = []
    for number, reading in pages:
        link = f'<a href="#page-{number}">Page {number}</a>'
        if reading.problems:
            flagged.append(f'<p class="problem">{link} {escape("; ".join(reading.problems))}</p>')
        elif reading.repairs:
            repaired.append(f'<p class="repair">{link} {escape("; ".join(reading.repairs))}</p>')
        else:
            rest.append(link)
    return f'<nav class="mmserve">{"".join(flagged + repaired)}<p>{" · ".join(rest)}</p></nav>\n'


def crop_figure(image: Image, block: Block) -> Image | None:
    if block.type != "figure" or not block.box:
        return None
    left, top, right, bottom = block.box.in_pixels(*image.size)
    return image.crop((left, top, right, bottom)) if left < right and top < bottom else None


def image_html(image: Image | None) -> str:
    if image is None:
        return ""
    image = image.copy()
    file = io.BytesIO()
    image.thumbnail(PREVIEW_SIZE)
    image.save(file, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{pybase64.b64encode_as_string(file.getvalue())}">'


def text_html(holder: Block | Cell) -> str:
    pieces = []
    for run in text_runs(holder.text, holder.links):
        text = mathml(run.text, is_block=False) if run.is_maths else escape(run.text)
        pieces.append(f'<a href="{escape(safe_url(run.url))}">{text}</a>' if run.url else text)
    return "".join(pieces)


def block_html(block: Block, image: Image | None) -> str:
    match block.type:
        case "heading":
            return f"<h{min(block.level, 6)}>{text_html(block)}</h{min(block.level, 6)}>"
        case "table":
            return html_table(block.cells, text_html)
        case "figure":
            return image_html(image and crop_figure(image, block)) + (
                f"<p>{text_html(block)}</p>" if block.text else ""
            )
        case "formula":
            return mathml(block.text, is_block=True)
        case "code" | "markdown":
            return f"<pre>{escape(block.text)}</pre>"
        case "list_item":
            bullet = "" if NUMBERED.match(block.text) or BULLET.match(block.text) else "• "
            return f'<p style="margin-left:{1.5 * block.depth}em">{bullet}{text_html(block)}</p>'
    return f"<p>{text_html(block)}</p>"


def provenance(block: Block) -> str:
    notes = [block.type.replace("_", " "), block.label.replace("_", " "), SOURCE_NAMES[block.source]]
    if block.pages:
        notes.append(f"part of one block on page {', '.join(map(str, block.pages))}")
    notes += [f"“{correction.was}” → “{correction.now}”" for correction in block.corrections]
    return escape(" · ".join(filter(None, notes)))


def page_html(number: int, image: Image | None, reading: Reading) -> str:
    boxes = []
    results = [f"<p><b>Page {number}</b></p>"]
    results += [f'<p class="problem">This page {escape(problem)}</p>' for problem in reading.problems]
    results += [f'<p class="repair">This page {escape(repair)}</p>' for repair in reading.repairs]
    for index, block in enumerate(reading.blocks, 1):
        colour = f"--colour:{COLOURS.get(block.type, TEXT_COLOUR)}"
        label = f"<small>{index} {provenance(block)}</small>"
        results.append(f'<div class="block" style="{colour}">{label}{block_html(block, image)}</div>')
        if block.box and image:
            left, top, right, bottom = block.box
            place = f"left:{left:.3%};top:{top:.3%};width:{right - left:.3%};height:{bottom - top:.3%}"
            boxes.append(f'<div class="box" style="{colour};{place}"><b>{index}</b></div>')
    # The two "ignore" classes keep Jupyter from reading dollar signs as maths.
    return (
        f'<section id="page-{number}" class="mmserve tex2jax_ignore mathjax_ignore">'
        f'<div class="sheet">{image_html(image)}{"".join(boxes)}</div><div>{"".join(results)}</div></section>\n'
    )


@dataclass
class ParsedPage:
    """One page's result, whole only if `problems` is empty. A notebook shows it with its boxes."""

    number: int
    image: Image | None = field(repr=False)  # None if the page could not be drawn
    blocks: list[Block] = field(repr=False)
    raw: list[str] = field(repr=False)
    problems: list[str]
    repairs: list[str] = field(default_factory=list)
    rotation: int = 0

    @classmethod
    def from_reading(cls, number: int, image: Image | None, reading: Reading) -> Self:
        return cls(
            number=number,
            image=image,
            blocks=reading.blocks,
            raw=reading.raw,
            problems=reading.problems,
            repairs=reading.repairs,
            rotation=reading.rotation,
        )

    @property
    def reading(self) -> Reading:
        return Reading(
            blocks=self.blocks,
            raw=self.raw,
            problems=self.problems,
            repairs=self.repairs,
            rotation=self.rotation,
            version=READING_VERSION,
        )

    @property
    def markdown(self) -> str:
        return page_markdown(self.number, join_within_page(self.number, self.reading))

    def _repr_html_(self) -> str:
        return STYLE + page_html(self.number, self.image, self.reading)
