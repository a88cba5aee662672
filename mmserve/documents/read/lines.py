"""Reads a scan's lines as listings, again and again while they are in doubt."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace
from rapidfuzz import fuzz

from mmserve.documents.confidence import rate_words
from mmserve.documents.model import Block
from mmserve.documents.read import listings
from mmserve.documents.read.client import PageClient, name_boxes, task_group
from mmserve.documents.read.listings import MAX_SURE_MISFIT, Found, Row, Setting
from mmserve.documents.source.scan.cutouts import Cutout
from mmserve.documents.spans import spaced
from mmserve.documents.verify.votes import least_confidence, mean_confidence, vote

# Each look takes another, since the same pixels would get the same mistakes.
NARROW = Setting(glyph_pixels=16, rows_per_tile=18, columns=1)
NARROW_LARGE = Setting(glyph_pixels=18, rows_per_tile=16, columns=1)
WIDE = Setting(glyph_pixels=16, rows_per_tile=18, columns=2)
WIDE_LARGE = Setting(glyph_pixels=18, rows_per_tile=16, columns=2)
MIN_ROWS = 10  # on a sheet; with fewer the model invents, so neighbours are added


class Look(NamedTuple):
    setting: Setting
    min_confidence: float = 0
    max_rows: int = 100  # on a sheet; among a few, it cannot jump from one repeat to the next


@dataclass(eq=False)
class Line:
    cutout: Cutout
    readings: list[Found] = field(default_factory=list)
    has_tripped: bool = False  # the model went astray here

    def voted(self) -> Block:
        def merit(found: Found) -> float:
            likeness = sum(fuzz.ratio(found.block.text, other.block.text) / 100 for other in self.readings)
            return likeness + mean_confidence(found.block) - found.misfit

        first, *others = (found.block for found in sorted(self.readings, key=merit, reverse=True))
        return replace(vote(first, others), box=self.cutout.box)

    @property
    def is_read(self) -> bool:
        return any(found.misfit <= MAX_SURE_MISFIT for found in self.readings)

    def needs_look(self, min_confidence: float) -> bool:
        if self.cutout.may_be_dirt or self.cutout.is_odd:
            min_confidence = 0
        if self.is_read or len(self.readings) > 1:
            return least_confidence(self.voted()) < min_confidence
        return not self.cutout.may_be_dirt


async def read_sheet(rows: list[Row], setting: Setting, client: PageClient) -> dict[Row, Found]:
    sheet = await asyncio.to_thread(listings.set_sheet, rows, setting)
    reply = await client.request(
        sheet,
        listings.PROMPT,
        opening=listings.OPENING,
        contents=f"{setting} {name_boxes(row.line.box for row in rows)}",
        prediction="\n".join(row.expected for row in rows if row.expected),
        find_end=partial(listings.end_of_listing, rows=rows),
        structured_outputs={"regex": listings.NO_BLANK_ROWS},
        mm_processor_kwargs={"size": {"longest_edge": max(sheet.size)}},
    )
    read = listings.read_listing(reply.text, rows)
    rate_words(read, reply)
    return await asyncio.to_thread(listings.pair_rows, rows, read)


def choose_rows(doubted: list[Line], lines: list[Line], look: Look) -> dict[Line, list[Row]]:
    """In their order on the sheet. A model that stumbles seldom recovers, so what may trip it goes last."""
    setting = look.setting
    scale = listings.scale_across([line.cutout for line in lines], setting)
    places = {at for at, line in enumerate(lines) if line in doubted}
    chosen: dict[int, list[Row]] = {}
    for at in sorted(range(len(lines)), key=lambda at: min(abs(at - place) for place in places)):
        if at in places or sum(map(len, chosen.values())) < min(MIN_ROWS, look.max_rows):
            chosen[at] = rows = listings.set_rows(lines[at].cutout, setting, scale)
            if len(rows) == 1 and lines[at].is_read:
                rows[0].expected = lines[at].voted().text

    def risk(at: int) -> tuple[bool, int]:
        line = lines[at]
        return line.has_tripped or line.cutout.is_odd or line.cutout.may_be_dirt, at

    return {lines[at]: chosen[at] for at in sorted(chosen, key=risk)}


async def look_at(doubted: list[Line], lines: list[Line], look: Look, client: PageClient) -> None:
    chosen = await asyncio.to_thread(choose_rows, doubted, lines, look)
    parts = listings.share_out([row for rows in chosen.values() for row in rows], look.setting, look.max_rows)
    async with task_group() as group:
        sheets = [group.create_task(read_sheet(part, look.setting, client)) for part in parts]
    paired = {row: found for sheet in sheets for row, found in sheet.result().items()}
    for line, rows in chosen.items():
        if all(row in paired for row in rows):
            blocks, misfits = zip(*(paired[row] for row in rows), strict=True)
            line.readings.append(Found(spaced(blocks), max(misfits)))
    if first_lost := next((line for line in chosen if not line.is_read), None):
        first_lost.has_tripped = True


async def read_lines(
    wanted: list[Line], lines: list[Line], client: PageClient, looks: Sequence[Look]
) -> bool:
    """Whether every request went well. `lines` are the wanted ones and their neighbours, in order.

    A line gets a look if no reading fits its ink yet, or if a word has less than the look's confidence.
    """
    for number, look in enumerate(looks):
        if doubted := [line for line in wanted if not number or line.needs_look(look.min_confidence)]:
            await look_at(doubted, lines, look, client)
        if client.attempt.failures or client.attempt.cuts:
            return False
    return True
