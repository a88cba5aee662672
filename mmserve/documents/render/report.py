"""A page as HTML: its image with numbered boxes, beside what was read in them."""

from collections.abc import Iterable
from html import escape

from PIL.Image import Image

from mmserve.documents.boxes import Box
from mmserve.documents.findings import Status, describe, sentences
from mmserve.documents.model import Block, Reading, Source
from mmserve.documents.render.html import block_html, image_html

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
MAX_LISTED_WORDS = 8
TEXT_COLOUR = "#1d4ed8"
SOURCE_NAMES = {
    Source.MODEL: "read by the model",
    Source.REREAD: "read again by the model",
    Source.TEXT_LAYER: "from the file's text layer",
    Source.FILE: "from the file",
}
STATUS_CLASSES = {Status.FAILED: "problem", Status.FLAGGED: "problem", Status.REPAIRED: "repair"}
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
.mmserve .block > .depth-1 { margin-left: 1.5em; }
.mmserve .block > .depth-2 { margin-left: 3em; }
.mmserve .block > .depth-3 { margin-left: 4.5em; }
.mmserve .block > .depth-4 { margin-left: 6em; }
.mmserve .block > .depth-5 { margin-left: 7.5em; }
.mmserve small { display: block; color: var(--colour); }
.mmserve pre { white-space: pre-wrap; background: #f4f4f5; color: #111; padding: .4em; }
.mmserve mark { background: #fde68a; color: #111; text-decoration: underline dotted; text-underline-offset: .2em; }
.mmserve table { border-collapse: collapse; }
.mmserve :is(td, th) { border: 1px solid #bbb; padding: .15em .5em; text-align: left; overflow-wrap: normal; }
.mmserve .problem { background: #fee2e2; color: #991b1b; padding: .5em; }
.mmserve .repair { background: #fef3c7; color: #78350f; padding: .5em; }
.mmserve .finding { position: absolute; padding: 0; outline: 2px dashed; opacity: .7; mix-blend-mode: multiply; }
.mmserve .status { padding: .1em .5em; border: 1px solid; border-radius: 1em; font-size: 13px; }
.mmserve math[display=block] { margin: .3em 0; }
body:has(> nav.mmserve) { display: flex; flex-direction: column; }
nav.mmserve { display: block; order: -1; }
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
        if not reading.is_complete:
            flagged.append(f'<p class="problem">{link} {escape("; ".join(reading.problems))}</p>')
        elif reading.status is Status.REPAIRED:
            repaired.append(f'<p class="repair">{link} {escape("; ".join(reading.repairs))}</p>')
        else:
            rest.append(link)
    return f'<nav class="mmserve">{"".join(flagged + repaired)}<p>{" · ".join(rest)}</p></nav>\n'


def provenance(block: Block) -> str:
    notes = [block.type.replace("_", " "), block.label.replace("_", " "), SOURCE_NAMES[block.source]]
    if pages := block.pages:
        span = f"pages {pages[0]} to {pages[-1]}" if pages[1:] else f"page {pages[0]}"
        notes.append(f"part of one block on {span}")
    notes += [f"“{correction.was}” → “{correction.now}”" for correction in block.corrections]
    # In words too, since a screen reader may pass over a mark, and a formula has none.
    if unsure := [f"“{block.text[word.start : word.end]}”" for word in block.unsure]:
        more = len(unsure) - MAX_LISTED_WORDS
        notes.append(f"unsure of {', '.join(unsure[:MAX_LISTED_WORDS])}" + f" and {more} more" * (more > 0))
    return escape(" · ".join(filter(None, notes)))


def place(box: Box) -> str:
    return f"left:{box.left:.3%};top:{box.top:.3%};width:{box.width:.3%};height:{box.height:.3%}"


def finding_boxes(reading: Reading) -> list[str]:
    return [
        f'<div class="finding {STATUS_CLASSES.get(finding.status, "")}" style="{place(finding.box)}" '
        f'title="This page {escape(describe(finding.kind, [finding]))}"></div>'
        for finding in reading.findings
        if finding.box
    ]


def page_html(number: int, image: Image | None, reading: Reading) -> str:
    boxes = []
    status = f'<span class="status {STATUS_CLASSES.get(reading.status, "")}">{reading.status}</span>'
    results = [f"<p><b>Page {number}</b> {status}</p>"]
    results += [f'<p class="problem">This page {escape(problem)}</p>' for problem in reading.problems]
    results += [f'<p class="repair">This page {escape(repair)}</p>' for repair in reading.repairs]
    results += [f"<p>This page {escape(note)}</p>" for note in sentences(reading.findings, Status.UNVERIFIED)]
    for index, block in enumerate(reading.blocks, 1):
        colour = f"--colour:{COLOURS.get(block.type, TEXT_COLOUR)}"
        label = f"<small>{index} {provenance(block)}</small>"
        results.append(f'<div class="block" style="{colour}">{label}{block_html(block, image)}</div>')
        if block.box and image:
            boxes.append(f'<div class="box" style="{colour};{place(block.box)}"><b>{index}</b></div>')
    boxes += finding_boxes(reading) if image else []
    # The two "ignore" classes keep Jupyter from reading dollar signs as maths.
    return (
        f'<section id="page-{number}" class="mmserve tex2jax_ignore mathjax_ignore">'
        f'<div class="sheet">{image_html(image)}{"".join(boxes)}</div><div>{"".join(results)}</div></section>\n'
    )


class ReportWriter:
    needs_images = True

    def __init__(self, source: str) -> None:
        self._head = report_head(source)
        self._pages: list[tuple[int, Reading]] = []

    def page(self, number: int, reading: Reading, image: Image | None) -> str:
        text = self._head + page_html(number, image, reading)
        self._head = ""
        self._pages.append((number, Reading(findings=reading.findings)))
        return text

    def finish(self) -> str:
        """The index can be written only at the end. The style sheet shows it first."""
        return report_index(self._pages)
