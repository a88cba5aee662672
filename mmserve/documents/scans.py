"""A scan's way through the model: set level and trimmed, read as a slip or a page, and looked at again."""

import asyncio
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import TypeVar

from mmserve.documents.boxes import WHOLE_PAGE, Box
from mmserve.documents.findings import Status
from mmserve.documents.model import MARGIN_TYPES, Reading
from mmserve.documents.plan.crops import TILE_PIXELS
from mmserve.documents.read.client import PageClient
from mmserve.documents.read.markups import Markup
from mmserve.documents.read.second_look import look_again
from mmserve.documents.read.slips import read_slip
from mmserve.documents.source.document import is_strip
from mmserve.documents.source.page import Graphics, Page
from mmserve.documents.source.pooled import Document, run_apart
from mmserve.documents.source.scan.survey import Survey, survey_scan
from mmserve.documents.source.scan.tilt import levelled
from mmserve.documents.source.views import crop_page
from mmserve.documents.verify.amounts import may_have_pairs, pair_amounts
from mmserve.documents.verify.audit import audit_scan
from mmserve.documents.verify.evidence import BODY
from mmserve.documents.verify.legibility import MIN_GLYPH_PIXELS, judge_legibility
from mmserve.errors import DocumentError

logger = logging.getLogger(__name__)

# A model learnt from whole pages, so margins go only if the print takes under this share of the page's long side.
MAX_TRIMMED_SIDE = 0.7
GLYPH_PIXELS = 18  # as on an ordinary page of four tiles' height
TILES_ALONG = 3, 4  # on a page of fewer, the model invents

T = TypeVar("T")
ReadPage = Callable[[Page, PageClient], Awaitable[Reading]]


def level_page(page: Page, survey: Survey) -> Page:
    if not (survey.tilt and survey.level):
        return page
    words, ocr = (
        [replace(word, box=survey.tilt.as_level(word.box)) for word in each]
        for each in (page.words, page.ocr)
    )
    backdrop = page.backdrop and levelled(page.backdrop.convert("RGB"), survey.tilt.degrees).convert("L")
    return replace(page, image=survey.level, words=words, ocr=ocr, graphics=Graphics(), backdrop=backdrop)


def trim_of(page: Page, survey: Survey) -> Box:
    """The print, and enough paper that it is not enlarged past the usual size."""
    width, height = page.image.size
    printed = survey.printed
    least = TILES_ALONG[0] * TILE_PIXELS * survey.glyph_pixels / GLYPH_PIXELS
    across, down = printed.width * width, printed.height * height
    long = max(across, down, least)
    if long >= MAX_TRIMMED_SIDE * max(width, height):
        return WHOLE_PAGE
    wanted = (long, long / 2) if across > down else (long / 2, long)
    return printed.padded(
        max(wanted[0] - across, 0) / width / 2, max(wanted[1] - down, 0) / height / 2
    ).rounded()


def with_tiles_for(page: Page, survey: Survey, client: PageClient) -> PageClient:
    """Large print takes fewer tiles."""
    if not survey.glyph_pixels or is_strip(*page.image.size):
        return client
    along = math.ceil(max(page.image.size) * GLYPH_PIXELS / survey.glyph_pixels / TILE_PIXELS)
    if along >= TILES_ALONG[1]:
        return client
    size = {"size": {"longest_edge": max(along, TILES_ALONG[0]) * TILE_PIXELS}}
    return replace(client, defaults={**client.defaults, "mm_processor_kwargs": size})


async def read_as_page(
    page: Page, survey: Survey, client: PageClient, markup: Markup, read: ReadPage
) -> Reading:
    trim = trim_of(page, survey)
    if trim != WHOLE_PAGE:
        page, client = await asyncio.to_thread(crop_page, page, trim), client.looking_at(trim)
    reading = await read(page, with_tiles_for(page, survey, client) if markup.has_tiles else client)
    if trim != WHOLE_PAGE:
        reading.move_boxes(trim.outer)
        for block in reading.blocks:
            if block.type in MARGIN_TYPES and block.box and BODY.holds_centre_of(block.box):
                block.type = "text"
    return reading


async def optional(document: Document, call: Callable[[], T]) -> T | None:
    """A page whose ink is too much for a child can still be read."""
    try:
        return await run_apart(document, call)
    except DocumentError as error:
        logger.warning("a scan's lines were not checked: %s", error)
        return None


async def check_lines(
    reading: Reading, page: Page, document: Document, client: PageClient | None, markup: Markup
) -> None:
    # A model with a layout step gives each block a reply of its own, too short to skip a line in.
    if not markup.has_own_layout:
        if audit := await optional(document, partial(audit_scan, page.image, reading.blocks)):
            await look_again(reading, audit, client)
    elif await asyncio.to_thread(may_have_pairs, reading.blocks):
        reading.blocks = (
            await optional(document, partial(pair_amounts, page.image, reading.blocks)) or reading.blocks
        )


async def read_scan(
    page: Page, document: Document, client: PageClient, markup: Markup, read: ReadPage
) -> Reading:
    # Only a DocTags model is known to read listings, and only on the tiles that they are set for.
    reads_listings = markup.has_tiles and "mm_processor_kwargs" not in client.overrides
    survey = (
        await optional(document, partial(survey_scan, page.image, finds_slips=reads_listings)) or Survey()
    )
    if survey.tilt:
        page = await asyncio.to_thread(level_page, page, survey)
        client = replace(client, view=(*client.view, f"{survey.tilt.degrees} degrees"))
    slip_client, look_client = replace(client), replace(client)  # each with an attempt of its own
    reading = await read_slip(survey, slip_client) if survey.slip else None
    if not reading:
        reading = await read_as_page(page, survey, client, markup, read)
        is_legible = survey.glyph_pixels >= MIN_GLYPH_PIXELS and not judge_legibility(survey, reading.blocks)
        if is_legible and reading.status is not Status.FAILED:
            await check_lines(reading, page, document, look_client if reads_listings else None, markup)
    reading.raw = slip_client.attempt.raw + reading.raw + look_client.attempt.raw
    if reading.status is not Status.FAILED:
        reading.findings += judge_legibility(survey, reading.blocks)
    if survey.tilt:
        reading.move_boxes(survey.tilt.as_given)
    return reading
