"""All that is done to a page before any model sees it. The pool's children run this."""

from dataclasses import dataclass

from PIL.Image import Image

from mmserve.documents.boxes import Box
from mmserve.documents.failures import describe_bug
from mmserve.documents.model import BlockType, FileWord
from mmserve.documents.plan.planner import plan_page, plan_regions
from mmserve.documents.plan.regions import Region
from mmserve.documents.source.document import PageSource
from mmserve.documents.source.page import Page, Role
from mmserve.documents.source.upright import turn_upright, words_speak_for


@dataclass(kw_only=True)
class PreparedPage:
    """It leaves out what nobody will use, since sending a page back costs as much as planning it."""

    image: Image | None  # as a viewer shows it
    rotation: int
    regions: list[Region] | None  # None if the model reads the page whole
    page: Page | None  # upright; None if the file has said it all
    words: list[FileWord]
    is_scan: bool


def plan_or_none(page: Page) -> list[Region] | None:
    """A page that the planner fails on can still be read by the model."""
    try:
        return plan_page(page)
    except Exception as error:
        describe_bug(error)
        return None


def prepare_page(
    source: PageSource, *, number: int, turns: bool, plans: bool, finds_scans: bool, keeps_image: bool
) -> PreparedPage:
    shown = source.render(number)
    page, rotation = turn_upright(shown) if turns or (plans and shown.words) else (shown, 0)
    regions = plan_or_none(page) if plans else None
    if regions is None and not turns:
        page, rotation = shown, 0
    needs_model = regions is None or any(region.task for region in regions)
    has_figures = any(block.type == "figure" for region in regions or [] for block in region.blocks)
    return PreparedPage(
        image=shown.image if keeps_image or needs_model or has_figures else None,
        rotation=rotation,
        regions=regions,
        page=page if needs_model else None,
        is_scan=finds_scans and regions is None and not page.is_tiny and not words_speak_for(page),
        words=file_words(page) if keeps_image and regions is not None else [],
    )


def file_words(page: Page) -> list[FileWord]:
    level = (word for word in page.words if word.is_trusted and word.role is Role.TEXT and not word.angle)
    return [FileWord(word.text + "-" * word.is_hyphenated, word.box, word.follows_space) for word in level]


def plan_found_regions(
    source: PageSource, *, page: Page, places: list[tuple[BlockType, Box]]
) -> list[Region]:
    """For a model with a layout step of its own. `page` may be turned or cut, so it is not drawn again."""
    return plan_regions(page, places)
