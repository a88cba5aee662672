"""One page through a model, to blocks."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from msgspec.structs import asdict
from PIL.Image import Image

from mmserve.documents.batch.settings import PAGES_IN_FLIGHT
from mmserve.documents.blocks import Block, Reading
from mmserve.documents.client import Asker, Chat, together
from mmserve.documents.formats import doctags, mineru
from mmserve.documents.formats.markups import Markup
from mmserve.documents.pages.document import (
    Document,
    Page,
    explaining_failures,
    image_page,
    parse_page_ranges,
)
from mmserve.documents.pages.strips import sections
from mmserve.documents.render.report import ParsedPage
from mmserve.errors import DocumentError

# A model that escapes from a loop ends its reply normally, and leaves a run like this behind.
LOOP_BLOCKS = 10
LOOP_MIN_CHARACTERS = 20


def read_reply(text: str) -> list[Block]:
    """The markup is told from the text, since a prompt of the user's may change it."""
    if mineru.BLOCK.search(text):
        return list(mineru.read_mineru2(text))
    if doctags.is_doctags(text):
        return list(doctags.read_doctags(text))
    return [Block("markdown", None, text.strip())] if text.strip() else []


def has_loop(blocks: list[Block]) -> bool:
    runs = groupby(block.text for block in blocks)
    return any(len(text) >= LOOP_MIN_CHARACTERS and len(list(run)) >= LOOP_BLOCKS for text, run in runs)


@dataclass
class Reader:
    chat: Chat
    markup: Markup
    prompt: str | None
    options: Mapping[str, Any]

    async def parse(self, source: Path | Image, pages: str | None, password: str | None) -> list[ParsedPage]:
        """A whole document, kept in memory."""
        if isinstance(source, Image):
            with explaining_failures():
                page = await asyncio.to_thread(image_page, 1, source, self.markup.resolution)
            return [ParsedPage(1, page.image, **asdict(await self.read(page)))]
        ranges = parse_page_ranges(pages)
        slots = asyncio.Semaphore(PAGES_IN_FLIGHT)

        async def parse_page(number: int) -> ParsedPage:
            async with slots:
                image, reading = await self.read_from(document, number)
            return ParsedPage(number, image, **asdict(reading))

        try:
            document = await asyncio.to_thread(
                Document, source.expanduser(), self.markup.resolution, password
            )
            return await together(map(parse_page, document.select(ranges)))
        except DocumentError as error:
            raise DocumentError(f"{source}: {error}") from error

    async def read_from(self, document: Document, number: int) -> tuple[Image | None, Reading]:
        try:
            page = await asyncio.to_thread(document.render, number)
        except DocumentError as error:
            return None, Reading(problems=[f"failed: {error}"])
        return page.image, await self.read(page)

    async def read(self, page: Page) -> Reading:
        asker = Asker(self.chat, self.markup.system, self.markup.options, self.options)
        reading = asker.reading
        (width, height) = page.image.size
        spans = await asyncio.to_thread(sections, page.image)
        for top, bottom in spans:
            image = page.image.crop((0, top, width, bottom)) if len(spans) > 1 else page.image
            if len(spans) > 1 and len(set(image.convert("L").getextrema())) == 1:
                continue  # models invent text for a blank image
            for block in await self._read_section(Page(page.number, image, page.text), asker):
                if block.box:
                    left, upper, right, lower = block.box
                    upper, lower = (round((top + y * (bottom - top)) / height, 6) for y in (upper, lower))
                    block.box = left, upper, right, lower
                reading.blocks.append(block)
        if has_loop(reading.blocks):
            reading.problems.append("repeats itself; the model may have been in a loop")
        reading.problems = list(dict.fromkeys(reading.problems))
        return reading

    async def _read_section(self, page: Page, asker: Asker) -> list[Block]:
        prompt = self.markup.prompt if self.prompt is None else self.prompt
        if prompt is None:
            from mmserve.documents.formats.two_steps import read_in_two_steps  # slow to import

            return await read_in_two_steps(page, asker)
        return read_reply(await asker.ask(page.image, prompt, prediction=page.as_prediction()))
