"""MinerU2.5's protocol: ask for the layout, then for each block's crop.

mineru-vl-utils does the cropping and mends formulas. We send the requests ourselves, so that
they can go to an engine or a URL, and so that a reply that was cut off is noticed.
"""

import asyncio
import math
from typing import Any

from loguru import logger
from mineru_vl_utils.mineru_client import DEFAULT_PROMPTS, DEFAULT_SAMPLING_PARAMS, MinerUClientHelper
from PIL import Image

from mmserve.documents.boxes import Box
from mmserve.documents.confidence import rate_words
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block
from mmserve.documents.read.client import PageClient, RegionPlanner, task_group
from mmserve.documents.read.labels import with_level
from mmserve.documents.read.mineru import make_blocks, type_of
from mmserve.documents.source.page import Page
from mmserve.documents.source.words import words_text
from mmserve_vision.resizing import resize

PICTURES = ("image", "chart", "image_block")
CONTAINERS = ("list", "image_block")
LAYOUT_SIZE = (1036, 1036)
# MinerU's client leaves a crop as large as it is. This cap is reported to halve the tower's time at no loss.
MAX_CROP_PIXELS = 602_112
CELL_PIXELS = 28  # the tower takes sides that are multiples of this


def make_helper() -> Any:
    logger.disable("mineru_vl_utils")  # it would print every reply
    return MinerUClientHelper(
        backend="mmserve",
        prompts=DEFAULT_PROMPTS,
        sampling_params=DEFAULT_SAMPLING_PARAMS,
        layout_image_size=LAYOUT_SIZE,
        min_image_edge=28,
        max_image_edge_ratio=50,
        simple_post_process=False,
        handle_equation_block=True,
        abandon_list=False,
        abandon_paratext=False,
        image_analysis=False,
        debug=False,
    )


def scale_for_layout(image: Image.Image) -> Image.Image:
    """To the same pixels as the helper's `prepare_for_layout`, in less time."""
    return Image.fromarray(resize(image, LAYOUT_SIZE, Image.Resampling.BICUBIC))


def text_within(page: Page, box: Box) -> str:
    return words_text(word for word in page.ocr + page.words if box.holds_centre_of(word.box))


def lies_in(inner: Any, outer: Any) -> bool:
    left, top, right, bottom = outer.bbox
    x = (inner.bbox[0] + inner.bbox[2]) / 2
    y = (inner.bbox[1] + inner.bbox[3]) / 2
    return inner is not outer and bool(left <= x <= right and top <= y <= bottom)


async def read_in_two_steps(page: Page, client: PageClient, plan: RegionPlanner | None) -> None:
    """Fills in `client.attempt`."""
    helper = make_helper()
    overview = await asyncio.to_thread(scale_for_layout, page.image)
    reply = (await client.request(overview, DEFAULT_PROMPTS["[layout]"])).text
    layout = helper.parse_layout_output(reply)
    attempt = client.attempt
    if reply.replace("<|im_end|>", "").strip() and not layout:
        attempt.failures.append(Finding(Kind.NO_LAYOUT))
    lists = [block for block in layout if block.type == "list"]
    for index, block in enumerate(layout):
        is_item = block.type == "text" and any(lies_in(block, each) for each in lists)
        block.update(index=index, name="list_item" if is_item else block.type)
    contents = await from_file(layout, plan) if plan else {}  # by index
    rest = [block for block in layout if block["index"] not in contents]
    # Pictures are left out: the helper would fold one that lies in a table into that table.
    await read_each(page, client, helper, [block for block in rest if block.type not in PICTURES])
    for block in helper.post_process(rest):
        blocks = blocks_of(block, layout)
        sources = [block] if "reply" in block else [each for each in layout if lies_in(each, block)]
        rate_words(blocks, *(each["reply"] for each in sources if "reply" in each))
        attempt.unfinished += blocks if block.get("is_cut") else []
        # The helper makes a new block of formulas that it merges. That goes where their container was.
        first = block if "index" in block else next(each for each in layout if each.bbox == block.bbox)
        contents.setdefault(first["index"], []).extend(blocks)
    for index, blocks in sorted(contents.items()):
        if blocks and layout[index].get("merge_prev"):
            blocks[0].continues_previous = True
        attempt.blocks += blocks


async def from_file(layout: list[Any], plan: RegionPlanner) -> dict[int, list[Block]]:
    """The blocks of the regions that need no crop, by their index in the layout."""
    written = [block for block in layout if block.type not in (*PICTURES, *CONTAINERS, "equation_block")]
    regions = await plan([(type_of(block["name"]), Box(*block.bbox)) for block in written])
    return {
        block["index"]: with_level(block.type, region.blocks)
        for block, region in zip(written, regions, strict=True)
        if not region.task
    }


def blocks_of(block: Any, layout: list[Any]) -> list[Block]:
    name = block.get("name", block.type)
    if name not in CONTAINERS:
        return list(make_blocks(name, Box(*block.bbox), block.get("otsl") or block.content or ""))
    is_bare = name == "image_block" and not any(
        each.type in PICTURES and lies_in(each, block) for each in layout
    )
    return [Block("figure", Box(*block.bbox), "")] if is_bare else []


def capped(crop: Image.Image) -> Image.Image:
    """A large crop is scaled to a size that the tower need not scale again."""
    scale = math.sqrt(MAX_CROP_PIXELS / (crop.width * crop.height))
    if scale >= 1:
        return crop
    width, height = (int(side * scale) // CELL_PIXELS * CELL_PIXELS for side in crop.size)
    return Image.fromarray(resize(crop, (width, height), Image.Resampling.BICUBIC))


async def read_each(page: Page, client: PageClient, helper: Any, blocks: list[Any]) -> None:
    """Fills in the blocks' contents."""
    crops, prompts, samplings, indices = await asyncio.to_thread(
        helper.prepare_for_extract, page.image, blocks
    )
    crops = await asyncio.to_thread(lambda: list(map(capped, crops)))
    places = [Box(*blocks[index].bbox) for index in indices]
    texts = await asyncio.to_thread(lambda: [text_within(page, place) for place in places])
    async with task_group() as group:
        replies = [
            group.create_task(
                client.request(
                    crop,
                    prompt,
                    place=place,
                    prediction=text,
                    presence_penalty=sampling.presence_penalty,
                    frequency_penalty=sampling.frequency_penalty,
                )
            )
            for crop, prompt, sampling, place, text in zip(
                crops, prompts, samplings, places, texts, strict=True
            )
        ]
    for index, task in zip(indices, replies, strict=True):
        # A table is kept from the helper, which would turn it into HTML.
        field = "otsl" if blocks[index].type == "table" else "content"
        blocks[index][field] = task.result().text.removesuffix("<|im_end|>")
        blocks[index]["reply"] = task.result()
        blocks[index]["is_cut"] = not task.result().is_complete
