"""One prepared page, to blocks: from its plan, or through the model whole."""

import asyncio
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial

from mmserve.documents.boxes import Box
from mmserve.documents.confidence import rate_words
from mmserve.documents.findings import Kind, Status
from mmserve.documents.model import Attempt, BlockType, Reading
from mmserve.documents.options import ParseOptions
from mmserve.documents.plan.prepare import PreparedPage, plan_found_regions
from mmserve.documents.plan.regions import Region
from mmserve.documents.read.client import ChatModel, PageClient, RegionPlanner
from mmserve.documents.read.crops import read_crops
from mmserve.documents.read.layout.model import RegionFinder
from mmserve.documents.read.markups import Markup
from mmserve.documents.read.regions import read_regions
from mmserve.documents.read.replies import ends_between_blocks, read_reply
from mmserve.documents.read.transcript import Transcript
from mmserve.documents.scans import read_scan
from mmserve.documents.source.page import Page
from mmserve.documents.source.pooled import Document
from mmserve.documents.source.strips import sections
from mmserve.documents.source.views import crop_page, turn_page
from mmserve.documents.structure.links import add_links
from mmserve.documents.verify.evidence import Evidence
from mmserve.documents.verify.gaps import showing_only
from mmserve.documents.verify.places import place_blocks
from mmserve.documents.verify.repair import read_checked

# Greedy decoding would only repeat its mistake on an image that it has seen.
RETRY_SAMPLING = {"temperature": 0.3, "seed": 0, "no_repeat_ngram_size": 40}


@dataclass
class PageReader:
    model: ChatModel
    markup: Markup
    options: ParseOptions
    _: KW_ONLY
    layout: RegionFinder | None = None  # for a markup that needs one

    async def read(
        self, prepared: PreparedPage, transcript: Transcript, document: Document, *, reads_file: bool
    ) -> Reading:
        """If it `reads_file`, a model that finds a page's regions itself is spared those that the file can say."""
        client = PageClient(
            model=self.model,
            transcript=transcript,
            system=self.markup.system,
            defaults=self.markup.options,
            overrides=self.options.request_options,
            rotation=prepared.rotation,
        )
        if prepared.regions is not None:
            reading = await read_regions(
                prepared.page, prepared.regions, client, self.markup, checks=self.options.checks
            )
            return turned_back(reading, prepared.rotation)
        assert prepared.page
        read_whole = partial(self._read_whole, document=document if reads_file else None)

        async def read_upright(page: Page, client: PageClient) -> Reading:
            if prepared.is_scan:
                return turned_back(
                    await read_scan(page, document, client, self.markup, read_whole), client.rotation
                )
            return turned_back(await read_whole(page, client), client.rotation)

        reading = await read_upright(prepared.page, client)
        if prepared.rotation and reading.status is not Status.FAILED and reads_badly(reading):
            page = await asyncio.to_thread(turn_page, prepared.page, -prepared.rotation % 360)
            unturned = await read_upright(page, replace(client, rotation=0))
            reading.raw = unturned.raw = reading.raw + unturned.raw
            if not reads_badly(unturned):
                return unturned
        return reading

    async def _read_whole(self, page: Page, client: PageClient, document: Document | None) -> Reading:
        height = page.image.height
        spans = await asyncio.to_thread(sections, page.image)
        parts = []
        for top, bottom in spans:
            box = Box(0, top / height, 1, bottom / height)
            is_strip = len(spans) > 1
            section = crop_page(page, box) if is_strip else page
            if is_strip and len(set(section.image.convert("L").getextrema())) == 1:
                continue  # models invent text for a blank image
            part = await self._read_section(
                section, client.looking_at(box), document, has_margins=not is_strip
            )
            part.move_boxes(box.outer)
            parts.append(part)
        reading = Reading.joining(parts)
        await asyncio.to_thread(add_links, page.words, reading.blocks)
        return reading

    async def _read_section(
        self, page: Page, client: PageClient, document: Document | None, *, has_margins: bool
    ) -> Reading:
        plan = partial(plan_in_pool, document, page) if document and page.words else None
        if not self.options.checks:
            return (await self._attempt(page, client, plan, [], False)).as_it_is()
        evidence = await asyncio.to_thread(Evidence, page, has_margins=has_margins)
        return await read_checked(
            evidence,
            partial(self._attempt, page, replace(client, evidence=evidence), plan),
            has_own_prompt=self.options.prompt is not None,
            has_token_limit=self.options.request_options["max_tokens"] is not None,
        )

    async def _attempt(
        self, page: Page, client: PageClient, plan: RegionPlanner | None, shown: list[Box], is_retry: bool
    ) -> Attempt:
        """The model's reading of the page, which is blank outside the boxes `shown`, if there are any."""
        client = client.looking_at(*shown)
        if is_retry:
            client.defaults = {**client.defaults, **RETRY_SAMPLING}
        if shown:
            page = replace(page, image=await asyncio.to_thread(showing_only, page.image, shown))
        prompt = self.markup.prompt if self.options.prompt is None else self.options.prompt
        if prompt is not None:
            await self._read_in_one_reply(page, client, prompt)
        elif self.markup.crops:
            assert self.layout, "this markup needs a layout model"
            await read_crops(page, client, self.markup.crops, self.layout, plan)
        else:
            from mmserve.documents.read.two_steps import read_in_two_steps  # slow to import

            await read_in_two_steps(page, client, plan)
        return client.attempt

    async def _read_in_one_reply(self, page: Page, client: PageClient, prompt: str) -> None:
        attempt = client.attempt
        reply = await client.request(page.image, prompt, prediction=page.text)
        attempt.blocks = await asyncio.to_thread(self.markup.read, reply.text)
        await asyncio.to_thread(rate_words, attempt.blocks, reply)
        if client.evidence and self.markup.read is not read_reply:
            await asyncio.to_thread(place_blocks, attempt.blocks, client.evidence)
        if not reply.is_complete and not ends_between_blocks(reply.text):
            attempt.unfinished = attempt.blocks[-1:]


def reads_badly(reading: Reading) -> bool:
    """As a page does that is not upright: the model loops, leaves print out, or takes it for a picture."""
    has_text = any(block.text.strip() for block in reading.blocks)
    has_stumbled = any(
        each.status is Status.FLAGGED or each.kind is Kind.LOOP_MENDED for each in reading.findings
    )
    return not reading.is_verified and (has_stumbled or not has_text)


async def plan_in_pool(document: Document, page: Page, places: list[tuple[BlockType, Box]]) -> list[Region]:
    # The plan looks only at the backdrop, and the image would take as long to send as the page to plan.
    page = replace(page, image=page.backdrop or page.image)
    return await document.run(partial(plan_found_regions, page=page, places=places))


def turned_back(reading: Reading, rotation: int) -> Reading:
    """Boxes refer to the page as a viewer shows it."""
    reading.rotation = rotation
    reading.move_boxes(lambda box: box.turned(-rotation).rounded())
    return reading
