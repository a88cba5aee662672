"""A planned page: the file's blocks as they are, and a crop through the model for each region that needs one."""

import asyncio
from dataclasses import replace
from functools import partial
from typing import Any

from mmserve.documents.boxes import WHOLE_PAGE
from mmserve.documents.confidence import rate_words
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import MARGIN_TYPES, Attempt, Block, Reading
from mmserve.documents.plan.crops import USUAL_TYPE_POINTS
from mmserve.documents.plan.regions import Region, Task
from mmserve.documents.read.client import PageClient, task_group
from mmserve.documents.read.doctags import end_of_crop
from mmserve.documents.read.labels import formula_block
from mmserve.documents.read.markups import Markup
from mmserve.documents.read.sheets import on_tiles, with_margin
from mmserve.documents.source.page import Page
from mmserve.documents.source.views import crop_page
from mmserve.documents.structure.links import add_links
from mmserve.documents.verify.evidence import Evidence
from mmserve.documents.verify.repair import check_crop

PADDING_POINTS = 1.5


def as_planned(blocks: list[Block], region: Region) -> list[Block]:
    """A crop lacks its surroundings, so the plan knows better than the model what kind of block it is."""
    written = [block for block in blocks if block.text.strip()]
    text = " ".join(f"${block.text}$" if block.type == "formula" else block.text for block in written)
    if region.task is Task.FORMULA and written:
        latex = " \\\\ ".join(formula_block(block.text).text for block in written)
        return [Block("formula", WHOLE_PAGE, latex)]
    if region.task is Task.TEXT and len(region.blocks) == 1 and written:
        [planned] = region.blocks
        return [
            Block(
                planned.type,
                WHOLE_PAGE,
                text,
                level=planned.level,
                depth=planned.depth,
                type_size=planned.type_size,
            )
        ]
    for block in blocks:
        block.box = block.box if len(blocks) > 1 and block.box else WHOLE_PAGE
        if block.type in MARGIN_TYPES:
            block.type = "text"
    return blocks


async def ask(crop: Page, region: Region, client: PageClient, markup: Markup) -> Attempt:
    assert region.task and markup.prompt is not None
    type_pixels = (region.type_size or USUAL_TYPE_POINTS) * crop.scale
    options: dict[str, Any] = {}
    if markup.has_tiles:
        sheet = await asyncio.to_thread(on_tiles, crop.image, region.task, type_pixels)
        # Or the tower would enlarge the sheet to the size of a page.
        options["mm_processor_kwargs"] = {"size": {"longest_edge": max(sheet.image.size)}}
    else:
        sheet = with_margin(crop.image)
    reply = await client.request(
        sheet.image,
        markup.crop_prompts.get(region.task, markup.prompt),
        prediction=crop.text,
        find_end=partial(end_of_crop, place=sheet.place, is_one_column=region.task is not Task.PICTURE),
        **options,
    )
    blocks = await asyncio.to_thread(markup.read, reply.text)
    for block in blocks:
        block.box = block.box and sheet.place.inner(block.box).padded(0, 0)
    client.attempt.blocks = as_planned(blocks, region)
    await asyncio.to_thread(rate_words, client.attempt.blocks, reply)
    client.attempt.unfinished = [] if reply.is_complete else client.attempt.blocks[-1:]
    return client.attempt


async def read_region(
    page: Page | None, region: Region, client: PageClient, markup: Markup, *, checks: bool
) -> Reading:
    if not (page and region.task):
        return Reading(blocks=region.blocks, is_verified=True)
    width, height = page.image.size
    box = region.box.padded(PADDING_POINTS * page.scale / width, PADDING_POINTS * page.scale / height)
    crop = await asyncio.to_thread(crop_page, page, box)
    evidence = await asyncio.to_thread(Evidence, crop, has_margins=False) if checks else None
    client = replace(client, evidence=evidence).looking_at(box)
    attempt = await ask(crop, region, client, markup)
    reading = await check_crop(evidence, attempt) if evidence else attempt.as_it_is()
    await asyncio.to_thread(add_links, crop.words, reading.blocks)
    reading.move_boxes(box.outer)
    is_rebuilt = any(finding.kind is Kind.TABLE_REBUILT for finding in reading.findings)
    if not (is_rebuilt or any(block.text.strip() and block.reader == "model" for block in reading.blocks)):
        # The planner saw print here. What the file has is better than nothing, but it is not enough.
        reading.blocks = region.blocks
        if reading.is_complete and region.task is not Task.PICTURE:
            reading.findings = [Finding(Kind.UNREAD_PRINT, region.box)]
    for finding in reading.findings:
        finding.box = finding.box or region.box
    return reading


async def read_regions(
    page: Page | None, regions: list[Region], client: PageClient, markup: Markup, *, checks: bool
) -> Reading:
    """`page` is None if no region needs the model."""
    async with task_group() as group:
        parts = [
            group.create_task(read_region(page, each, client, markup, checks=checks)) for each in regions
        ]
    return Reading.joining([part.result() for part in parts])
