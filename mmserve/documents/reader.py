"""One page through a model, to blocks."""

import asyncio
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from itertools import groupby
from typing import Any

from mmserve.documents.blocks import Block, Reading
from mmserve.documents.client import ChatModel, PageClient
from mmserve.documents.formats import doctags, mineru
from mmserve.documents.formats.markups import Markup
from mmserve.documents.pages.document import Page
from mmserve.documents.pages.strips import sections

# A model that escapes from a loop ends its reply normally, and leaves a run like this behind.
LOOP_BLOCKS = 10
LOOP_MIN_CHARACTERS = 20


def read_reply(text: str) -> list[Block]:
    """Detects the markup in the reply itself, since the user's prompt may change it."""
    if mineru.BLOCK.search(text):
        return list(mineru.read_mineru2(text))
    if doctags.is_doctags(text):
        return list(doctags.read_doctags(text))
    return [Block("markdown", None, text.strip())] if text.strip() else []


def has_loop(blocks: list[Block]) -> bool:
    runs = groupby(block.text for block in blocks)
    return any(len(text) >= LOOP_MIN_CHARACTERS and len(list(run)) >= LOOP_BLOCKS for text, run in runs)


@dataclass
class PageReader:
    model: ChatModel
    markup: Markup
    _: KW_ONLY
    prompt: str | None  # replaces the markup's own
    options: Mapping[str, Any]  # go with every request

    async def read(self, page: Page) -> Reading:
        client = PageClient(
            self.model, system=self.markup.system, defaults=self.markup.options, overrides=self.options
        )
        reading = client.reading
        width, height = page.image.size
        spans = await asyncio.to_thread(sections, page.image)
        for top, bottom in spans:
            image = page.image.crop((0, top, width, bottom)) if len(spans) > 1 else page.image
            if len(spans) > 1 and len(set(image.convert("L").getextrema())) == 1:
                continue  # models invent text for a blank image
            for block in await self._read_section(Page(page.number, image, page.text), client):
                if block.box:
                    left, upper, right, lower = block.box
                    upper, lower = (round((top + y * (bottom - top)) / height, 6) for y in (upper, lower))
                    block.box = left, upper, right, lower
                reading.blocks.append(block)
        if has_loop(reading.blocks):
            reading.problems.append("repeats itself; the model may have been in a loop")
        reading.problems = list(dict.fromkeys(reading.problems))
        return reading

    async def _read_section(self, page: Page, client: PageClient) -> list[Block]:
        prompt = self.markup.prompt if self.prompt is None else self.prompt
        if prompt is None:
            from mmserve.documents.formats.two_steps import read_in_two_steps  # slow to import

            return await read_in_two_steps(page, client)
        return read_reply(await client.request(page.image, prompt, prediction=page.as_prediction()))
