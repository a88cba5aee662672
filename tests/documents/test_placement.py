"""Words on their ink. Born-digital pages are drawn, and their own words' boxes are the truth."""

import random

import pytest
from PIL import Image, ImageOps

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.confidence import WORD
from mmserve.documents.model import Block, Cell, table_text
from mmserve.documents.placement import place_words
from mmserve.documents.source.document import read_pages
from mmserve.documents.source.scan.tilt import Tilt
from tests.documents.pdfs import PROSE, Text, write_pdf


def typeset(folder, texts):
    [page] = read_pages(write_pdf(folder / "page.pdf", texts))
    return page


@pytest.fixture(scope="module")
def paragraph(tmp_path_factory):
    lines = [Text(line, 50, 60 + 13 * index) for index, line in enumerate(PROSE)]
    return typeset(tmp_path_factory.mktemp("paragraph"), lines)


def misplaced(image, block, boxes):
    placed = zip(place_words(image, block), boxes, strict=True)
    return [
        block.text[word.start : word.end] for word, box in placed if box and not box.holds_centre_of(word.box)
    ]


@pytest.mark.parametrize(
    "change", ["none", "light on dark", "tilted", "lost line", "invented words", "mirrored"]
)
def test_a_paragraphs_words_lie_on_their_ink(paragraph, change):
    image = paragraph.image
    words = [(word.text, word.box) for word in paragraph.words]
    if change == "light on dark":
        image = ImageOps.invert(image)
    elif change == "tilted":
        image = image.rotate(-3, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
        tilt = Tilt(degrees=3, given_size=image.size, level_size=paragraph.image.size)
        words = [(text, tilt.as_given(box)) for text, box in words]
    elif change == "lost line":
        del words[13:23]
    elif change == "invented words":
        words[30:30] = [("notwithstanding", None), ("everything", None)]
    elif change == "mirrored":
        image = ImageOps.mirror(image)
        words = [
            ("ש" * len(text), Box(1 - box.right, box.top, 1 - box.left, box.bottom)) for text, box in words
        ]
    texts, boxes = zip(*words, strict=True)
    wrong = misplaced(image, Block("text", enclosing(filter(None, boxes)), " ".join(texts)), boxes)
    assert len(wrong) <= 2 * (change in ("lost line", "invented words")), wrong


@pytest.mark.parametrize("has_boxes", [False, True])
def test_a_table_with_wrapped_cells_and_a_dark_head(tmp_path, has_boxes):
    rows = [
        [["Article"], ["Remarks"], ["Sum"]],
        [["Mooring rope of", "twenty metres"], ["Delivered late and", "partly wet"], ["48.20"]],
        [["Paint"], ["Two tins were dented", "on the way to the pier"], ["1,317.00"]],
    ]
    texts, cells = [], []
    for row, contents in enumerate(rows):
        for column, lines in enumerate(contents):
            left, top = 50 + 140 * column, 60 + 36 * row
            texts += [Text(line, left, top + 13 * at) for at, line in enumerate(lines)]
            box = Box(left / 500, top / 500, (left + 130) / 500, (top + 30) / 500)
            cells.append(Cell(" ".join(lines), row, column, box=box if has_boxes else None))
    page = typeset(tmp_path, texts)
    head = Box(0.09, 0.11, 0.85, 0.155).in_pixels(*page.image.size)
    page.image.paste(ImageOps.invert(page.image.crop(head)), head)
    block = Block("table", Box(0.09, 0.11, 0.85, 0.33), table_text(cells), cells=cells)
    assert misplaced(page.image, block, [word.box for word in page.words]) == []


def test_every_word_gets_a_box_whatever_the_text_and_the_ink(paragraph):
    draw = random.Random(0)
    pieces = ["a", "Word", "漢字", "שלום", "\u0301", "😀", "x" * 900, " ", " ", " ", "\n", "\t", "\u2028"]
    images = [paragraph.image, Image.new("RGB", (1, 1)), Image.effect_noise((90, 60), 80).convert("RGB")]
    for _ in range(40):
        texts = ["".join(draw.choices(pieces, k=draw.choice([0, 1, 9]))) for _ in range(4)]
        (left, right), (top, bottom) = (sorted(draw.choices([0, 0.11, 0.2, 0.6, 1], k=2)) for _ in "xy")
        cells = [Cell(text, at // 2 * 2, at % 2) for at, text in enumerate(texts)]
        block = Block(
            "table", Box(left, top, right, bottom), table_text(cells), cells=draw.choice([cells, []])
        )
        placed = place_words(draw.choice(images), block)
        assert [word[:2] for word in placed] == [word.span() for word in WORD.finditer(block.text)]
        assert all(
            0 <= box.left <= box.right <= 1 and 0 <= box.top <= box.bottom <= 1 for _, _, box, *_ in placed
        )
