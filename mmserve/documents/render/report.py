"""A page as HTML: its image with numbered boxes, beside what was read in them."""

import io
from dataclasses import dataclass, field
from html import escape
from typing import Self

import pybase64
from msgspec.structs import asdict
from PIL.Image import Image

from mmserve.documents.blocks import Block, Reading
from mmserve.documents.formats.otsl import html_table
from mmserve.documents.render.markdown import BULLET, NUMBERED, page_markdown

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
.mmserve td { border: 1px solid #bbb; padding: .15em .5em; text-align: left; overflow-wrap: normal; }
.mmserve .problem { background: #fee2e2; color: #991b1b; padding: .5em; }
</style>"""


def report_head(title: str) -> str:
    return (
        '<!doctype html>\n<meta charset="utf-8">\n<meta name="viewport" content="width=device-width">\n'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n"
        f"<title>{escape(title)}</title>\n{STYLE}\n"
    )


def crop_figure(image: Image, block: Block) -> Image | None:
    if block.type != "figure" or not block.box:
        return None
    left, top, right, bottom = (
        round(edge * side) for edge, side in zip(block.box, image.size * 2, strict=True)
    )
    return image.crop((left, top, right, bottom)) if left < right and top < bottom else None


def image_html(image: Image | None) -> str:
    if image is None:
        return ""
    image = image.copy()
    file = io.BytesIO()
    image.thumbnail(PREVIEW_SIZE)
    image.save(file, "JPEG", quality=80)
    return f'<img alt="" src="data:image/jpeg;base64,{pybase64.b64encode_as_string(file.getvalue())}">'


def block_html(block: Block, image: Image | None) -> str:
    match block.type:
        case "heading":
            return f"<h{min(block.level, 6)}>{escape(block.text)}</h{min(block.level, 6)}>"
        case "table":
            return html_table(block.cells, escape)
        case "figure":
            return image_html(image and crop_figure(image, block))
        case "code" | "formula" | "markdown":
            return f"<pre>{escape(block.text)}</pre>"
        case "list_item" if not NUMBERED.match(block.text):
            return f"<p>• {escape(BULLET.sub('', block.text))}</p>"
    return f"<p>{escape(block.text)}</p>"


def page_html(number: int, image: Image | None, reading: Reading) -> str:
    boxes = []
    results = [f"<p><b>Page {number}</b></p>"]
    results += [f'<p class="problem">This page {escape(problem)}</p>' for problem in reading.problems]
    for index, block in enumerate(reading.blocks, 1):
        colour = f"--colour:{COLOURS.get(block.type, TEXT_COLOUR)}"
        label = f"<small>{index} {block.type.replace('_', ' ')}</small>"
        results.append(f'<div class="block" style="{colour}">{label}{block_html(block, image)}</div>')
        if block.box and image:
            left, top, right, bottom = block.box
            place = f"left:{left:.3%};top:{top:.3%};width:{right - left:.3%};height:{bottom - top:.3%}"
            boxes.append(f'<div class="box" style="{colour};{place}"><b>{index}</b></div>')
    # The two "ignore" classes keep Jupyter from reading dollar signs as maths.
    return (
        '<section class="mmserve tex2jax_ignore mathjax_ignore">'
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

    @classmethod
    def from_reading(cls, number: int, image: Image | None, reading: Reading) -> Self:
        return cls(number=number, image=image, **asdict(reading))

    @property
    def reading(self) -> Reading:
        return Reading(blocks=self.blocks, raw=self.raw, problems=self.problems)

    @property
    def markdown(self) -> str:
        return page_markdown(self.number, self.reading)

    def _repr_html_(self) -> str:
        return STYLE + page_html(self.number, self.image, self.reading)
