"""PaddleOCR-VL's and GLM-OCR's protocol: PP-DocLayout finds the regions, and the model reads each one's crop."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass

from PIL import ImageOps
from PIL.Image import Image

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.confidence import rate_words
from mmserve.documents.findings import Kind, failure
from mmserve.documents.model import Block
from mmserve.documents.read.client import PageClient, RegionPlanner, task_group
from mmserve.documents.read.grounded import read_labelled_markdown
from mmserve.documents.read.html import read_html
from mmserve.documents.read.labels import LOGOS, formula_block, in_region, type_of, with_level
from mmserve.documents.read.layout.model import RegionFinder
from mmserve.documents.read.layout.outline import crop_within
from mmserve.documents.read.layout.regions import (
    MIN_SIDE_PIXELS,
    PICTURES,
    Region,
    clean_regions,
    without_nested,
    without_overlaps,
)
from mmserve.documents.read.otsl import SQUARE, read_table
from mmserve.documents.read.transcript import ChatReply
from mmserve.documents.source.page import Page
from mmserve.documents.source.words import words_text
from mmserve.documents.text import BULLET, NUMBERED
from mmserve.errors import EngineError, EngineStopped

PROMPTS = {"table": "Table Recognition:", "formula": "Formula Recognition:"}
MAX_ASPECT = 100  # the models' image processors refuse over 200
MAX_INK_LEVEL = 200
REGION_LINE = re.compile(r"^(\w+)((?: -?\d\.\d+){4,})$", re.MULTILINE)
# A line that starts in lower case has only been wrapped.
PARAGRAPH_BREAK = re.compile(r"\n(?![a-z](?![.)] ))")
DISPLAY_MATHS = re.compile(r"(\\\[(?:(?!(?<!\\)\\[\[\]]).)++\\\]|\$\$[^$]++\$\$)", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class CropPipeline:
    """Where the models' own pipelines differ."""

    text_prompt: str
    choose_regions: Callable[[list[Region]], list[Region]]
    read_text: Callable[[str, str], list[Block]]  # from a label and a reply
    reads_seals: bool
    trims_formulas: bool
    uses_outlines: bool


def read_plain_text(label: str, text: str) -> list[Block]:
    return [
        formula_block(piece) if index % 2 else Block("text", None, piece.strip())
        for index, piece in enumerate(DISPLAY_MATHS.split(text))
        if piece.strip()
    ]


def choose_for_paddle(regions: list[Region]) -> list[Region]:
    holders = ("chart", "display_formula", "doc_title", "inline_formula", "paragraph_title")
    return without_overlaps(without_nested(regions, min_share=0.9, holders=holders))


PADDLE_CROPS = CropPipeline(
    text_prompt="OCR:",
    choose_regions=choose_for_paddle,
    read_text=read_plain_text,
    reads_seals=False,
    trims_formulas=True,
    uses_outlines=True,
)
GLM_CROPS = CropPipeline(
    text_prompt="Text Recognition:",
    choose_regions=lambda regions: without_nested(regions, min_share=0.8, spared=PICTURES),
    read_text=read_labelled_markdown,
    reads_seals=True,
    trims_formulas=False,
    uses_outlines=False,
)


def ink_bounds(grey: Image) -> tuple[int, int, int, int] | None:
    return grey.point(lambda level: level <= MAX_INK_LEVEL).getbbox()


def choose_regions(pipeline: CropPipeline, image: Image, found: list[Region]) -> list[Region]:
    regions = pipeline.choose_regions(clean_regions(found, image.size))
    if not regions and (bounds := ink_bounds(image.convert("L"))):
        # The detector knows whole pages, and may find nothing in a snippet.
        box = Box(*(round(edge / side, 4) for edge, side in zip(bounds, image.size * 2, strict=True)))
        margin = (MIN_SIDE_PIXELS / side for side in image.size)
        regions = [Region("text", box.padded(*margin))]
    if not pipeline.reads_seals:
        regions = [Region("image", each.box) if each.label == "seal" else each for each in regions]
    return regions


def crop_region(pipeline: CropPipeline, image: Image, region: Region) -> Image:
    crop = crop_within(image, region.box, region.outline if pipeline.uses_outlines else ())
    if pipeline.trims_formulas and type_of(region.label) == "formula":
        trimmed = crop.crop(ink_bounds(ImageOps.autocontrast(crop.convert("L"))))
        crop = trimmed if min(trimmed.size) > 2 else crop
    across, down = (max(max(crop.size) // MAX_ASPECT - side + 1, 0) // 2 for side in crop.size)
    return ImageOps.expand(crop, (across, down), fill="white")


def read_crop(pipeline: CropPipeline, region: Region, reply: str) -> list[Block]:
    kind = type_of(region.label)
    if region.label in LOGOS:
        return [Block(kind, region.box, "")]
    if kind == "table" and SQUARE.search(reply):
        blocks = [read_table(reply, None)]
    elif kind == "table" and "<table" in reply:
        blocks = read_html(reply)
    elif kind == "formula":
        blocks = read_labelled_markdown(region.label, reply)
    elif kind == "text" and region.label != "reference_content":
        blocks = [part for block in pipeline.read_text(region.label, reply) for part in paragraphs(block)]
    else:
        blocks = pipeline.read_text(region.label, reply)
    return in_region(region.label, region.box, blocks)


def paragraphs(block: Block) -> list[Block]:
    """These models write a paragraph, an item or an entry of the contents on each line."""
    if block.type != "text":
        return [block]
    return [
        Block("list_item" if BULLET.match(text) or NUMBERED.match(text) else "text", None, text)
        for piece in PARAGRAPH_BREAK.split(block.text)
        if (text := piece.strip())
    ]


def attach_formula_numbers(regions: list[Region], contents: list[list[Block]]) -> None:
    """A number beside a formula becomes its tag. `contents` has each region's blocks."""
    for index, (region, blocks) in enumerate(zip(regions, contents, strict=True)):
        if region.label != "formula_number" or len(blocks) != 1:
            continue
        neighbours = [block for each in contents[max(index - 1, 0) : index + 2] for block in each[-1:]]
        for formula in neighbours:
            is_beside = formula.box and formula.box.shared_height(region.box) > 0
            if formula.type == "formula" and formula is not blocks[0] and formula.box and is_beside:
                number = re.sub(r"\\[()]|\$", "", blocks.pop().text).strip(" ()（）")
                formula.text += f" \\tag{{{number}}}"
                formula.box = enclosing([formula.box, region.box])
                break


async def find_regions(
    page: Page, client: PageClient, pipeline: CropPipeline, layout: RegionFinder
) -> list[Region]:
    """The layout model's answer is remembered like any reply, with a line for each region."""

    async def detect() -> ChatReply:
        regions = await asyncio.to_thread(
            choose_regions, pipeline, page.image, await layout.detect(page.image)
        )
        lines = (each.label + "".join(f" {x:.3f}" for x in (*each.box, *each.outline)) for each in regions)
        return ChatReply(text="\n".join(lines), finish_reason="stop")

    reply = await client.transcript.reply(client.name("layout"), detect)
    client.attempt.raw.append(reply.text)
    found = [
        (label, tuple(map(float, numbers.split()))) for label, numbers in REGION_LINE.findall(reply.text)
    ]
    return [Region(label, Box(*numbers[:4]), outline=numbers[4:]) for label, numbers in found]


async def read_crops(
    page: Page, client: PageClient, pipeline: CropPipeline, layout: RegionFinder, plan: RegionPlanner | None
) -> None:
    """Fills in `client.attempt`."""
    attempt = client.attempt
    try:
        regions = await find_regions(page, client, pipeline, layout)
    except EngineStopped:
        raise
    except EngineError as error:
        attempt.failures.append(failure(Kind.REQUEST_FAILED, error))
        return
    written = [
        region for region in regions if type_of(region.label) != "figure" and region.label not in LOGOS
    ]
    from_file: dict[Region, list[Block]] = {}
    if plan:
        planned = await plan([(type_of(region.label), region.box) for region in written])
        from_file = {
            region: with_level(region.label, each.blocks)
            for region, each in zip(written, planned, strict=True)
            if not each.task
        }
        written = [region for region in written if region not in from_file]

    def prepare() -> list[tuple[Image, str]]:
        return [
            (
                crop_region(pipeline, page.image, region),
                words_text(word for word in page.words if region.box.holds_centre_of(word.box)),
            )
            for region in written
        ]

    crops = await asyncio.to_thread(prepare)
    async with task_group() as group:
        replies = {
            region: group.create_task(
                client.request(
                    crop,
                    PROMPTS.get(type_of(region.label), pipeline.text_prompt),
                    place=region.box,
                    prediction=text,
                )
            )
            for region, (crop, text) in zip(written, crops, strict=True)
        }

    def blocks_of(region: Region) -> list[Block]:
        if region not in replies:
            return from_file[region] if region in from_file else read_crop(pipeline, region, "")
        reply = replies[region].result()
        blocks = read_crop(pipeline, region, reply.text)
        rate_words(blocks, reply)
        return blocks

    contents = await asyncio.to_thread(lambda: list(map(blocks_of, regions)))
    attach_formula_numbers(regions, contents)
    for region, blocks in zip(regions, contents, strict=True):
        attempt.blocks += blocks
        if region in replies and not replies[region].result().is_complete:
            attempt.unfinished += blocks
