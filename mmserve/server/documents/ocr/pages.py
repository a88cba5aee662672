"""The pages of an OCR reply, and its annotation."""

import asyncio
import io
from contextlib import aclosing
from dataclasses import dataclass
from itertools import chain

import msgspec
import pybase64
from msgspec.structs import replace

from mmserve.documents.assembler import Assembler
from mmserve.documents.model import Block, Reading, whole_blocks
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.render.figures import crop_figure
from mmserve.documents.render.markdown import block_markdown, cell_html, page_markdown
from mmserve.documents.render.tables import html_table
from mmserve.documents.render.writers import DocumentWriter
from mmserve.documents.structure.joins import join_within_page
from mmserve.server.documents.ocr.request import OcrOptions
from mmserve.server.documents.ocr.scores import summary, word_scores
from mmserve.server.documents.uploads import ReplyBudget, Upload
from mmserve.server.replies import Json

# The other types have the same name in both.
BLOCK_TYPES = {
    "heading": "title",
    "list_item": "list",
    "formula": "equation",
    "figure": "image",
    "footnote": "text",
    "markdown": "text",
}
CORNERS = ("top_left_x", "top_left_y", "bottom_right_x", "bottom_right_y")


@dataclass(kw_only=True)
class OcrPage:
    """What is kept of a page while the others finish."""

    number: int
    reading: Reading
    size: tuple[int, int] | None  # None if it could not be drawn
    dpi: int
    images: list[tuple[Block, str | None]]  # each figure, and its data URL if that is wanted

    def corners(self, block: Block) -> Json:
        width, height = self.size or (0, 0)
        box = block.box.in_pixels(width, height) if block.box else (0, 0, width, height)
        return dict(zip(CORNERS, box, strict=True))


def keep_page(page: ParsedPage, options: OcrOptions, default_dpi: int) -> OcrPage:
    images = []
    for block in page.blocks:
        figure = crop_figure(page.image, block)
        if not figure or min(figure.size) < options.image_min_size:
            continue
        url = None
        if options.include_image_base64:
            png = io.BytesIO()
            figure.save(png, "PNG")
            url = f"data:image/png;base64,{pybase64.b64encode_as_string(png.getvalue())}"
        images.append((block, url))
    dpi = page.image.info.get("drawn_dpi", default_dpi) if page.image else default_dpi
    size = page.image.size if page.image else None
    return OcrPage(number=page.number, reading=page.reading, size=size, dpi=round(dpi), images=images)


class PageFormatter:
    """Takes pages in order, since images and tables are numbered through the document."""

    def __init__(self, options: OcrOptions) -> None:
        self._options = options
        self._num_images = 0
        self._num_tables = 0

    def format(self, page: OcrPage) -> Json:
        options = self._options
        blocks = page.reading.blocks
        images = self._name_images(page)
        entries = [self._block(page, block) for block in blocks]
        tables = self._set_tables_apart(blocks, entries) if options.table_format else []
        shown = self._shown_blocks(join_within_page(page.number, page.reading).blocks)
        markdown = page_markdown(page.number, replace(page.reading, blocks=shown))
        scores = summary(blocks, "page") if options.confidence_scores_granularity else None
        if scores and options.confidence_scores_granularity == "word":
            scores["word_confidence_scores"] = word_scores(shown, markdown)

        def margin(kind: str) -> str | None:
            return "\n".join(block.text for block in blocks if block.type == kind) or None

        links = [
            link for block in blocks for link in chain(block.links, *(cell.links for cell in block.cells))
        ]
        return {
            "index": page.number - 1,
            "markdown": markdown,
            "images": images,
            "tables": tables,
            "hyperlinks": list(dict.fromkeys(link.url for link in links)),
            "header": margin("header") if options.extract_header else None,
            "footer": margin("footer") if options.extract_footer else None,
            "dimensions": page.size and {"dpi": page.dpi, "height": page.size[1], "width": page.size[0]},
            "confidence_scores": scores,
            "blocks": entries if options.include_blocks else None,
            # Not in Mistral's API; its clients ignore them.
            "status": page.reading.status,
            "problems": page.reading.problems,
        }

    def _set_tables_apart(self, blocks: list[Block], entries: list[Json]) -> list[Json]:
        """Each table's block gets the name of its entry in `tables` as its file."""
        table_format = self._options.table_format
        tables = []
        for block, entry in zip(blocks, entries, strict=True):
            if block.type == "table":
                name = f"tbl-{self._num_tables}.{'html' if table_format == 'html' else 'md'}"
                self._num_tables += 1
                block.file = entry["table_id"] = name
                tables.append({"id": name, "content": entry["content"], "format": table_format})
                if self._options.confidence_scores_granularity == "word":
                    tables[-1]["word_confidence_scores"] = word_scores([block], entry["content"])
        return tables

    def _shown_blocks(self, blocks: list[Block]) -> list[Block]:
        """Those of the Markdown. The margins are text there, unless the request extracts them."""

        def margin(kind: str, is_extracted: bool) -> list[Block]:
            return [replace(each, type="text") for each in blocks if each.type == kind and not is_extracted]

        return [
            *margin("header", self._options.extract_header),
            *(shown for block in whole_blocks(blocks) for shown in linked(block)),
            *margin("footer", self._options.extract_footer),
        ]

    def _name_images(self, page: OcrPage) -> list[Json]:
        images = []
        for block, url in page.images:
            if self._num_images == self._options.image_limit:
                break
            block.file = f"img-{self._num_images}.png"
            self._num_images += 1
            images.append({"id": block.file, **page.corners(block), "image_base64": url})
        return images

    def _block(self, page: OcrPage, block: Block) -> Json:
        is_html = block.type == "table" and self._options.table_format == "html"
        content = (
            html_table(block, cell_html)
            if is_html
            else "\n\n".join(block_markdown(each, {}) for each in linked(block))
        )
        entry = {"type": BLOCK_TYPES.get(block.type, block.type), **page.corners(block), "content": content}
        if self._options.confidence_scores_granularity == "block":
            entry["confidence_scores"] = summary([block], "content")
        return {**entry, "image_id": block.file} if block.type == "figure" else entry


def linked(block: Block) -> list[Block]:
    """An image or a table that is listed apart is a link, in the very form that clients search for and replace."""
    if not block.file:
        return [block]
    link = f"[{block.file}]({block.file})"
    if block.type == "table":
        return [Block("markdown", block.box, link)]
    lettering = [replace(block, type="text", file="")] if block.text.strip() else []
    return [Block("markdown", block.box, f"!{link}"), *lettering]


async def ocr_reply(
    upload: Upload, options: OcrOptions, writers: dict[str, DocumentWriter], budget: ReplyBudget
) -> Json:
    kept: dict[int, OcrPage] = {}
    written = ""
    assembler = Assembler(upload.document, upload.numbers, writers)  # it also gives the headings their levels
    async with aclosing(upload.pages()) as pages:
        async for finished in pages:
            page = await asyncio.to_thread(keep_page, finished, options, upload.reader.markup.resolution.dpi)
            budget.spend(sum(len(url or "") for _, url in page.images) + sum(map(len, page.reading.raw)))
            kept[page.number] = page
            async with aclosing(assembler.add(page.number, page.reading, finished.image)) as pieces:
                written += "".join([text async for _, text in pieces])
    formatter = PageFormatter(options)
    formatted = [
        msgspec.Raw(msgspec.json.encode(await asyncio.to_thread(formatter.format, kept.pop(number))))
        for number in upload.numbers
    ]
    if not written:
        return {"pages": formatted, "document_annotation": None}
    found = msgspec.json.decode(written)
    annotation = msgspec.json.encode(found["values"]).decode()
    # `fields` is not in Mistral's API.
    return {"pages": formatted, "document_annotation": annotation, "fields": found["fields"]}
