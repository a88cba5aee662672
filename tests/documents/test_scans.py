"""Scans: their lines, their second looks and their flags."""

import json
import random
import subprocess
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from mmserve.documents import scans
from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.confidence import WORD
from mmserve.documents.model import Block, WordConfidence
from mmserve.documents.source.scan.lines import lines_of
from mmserve.documents.source.scan.marks import find_marks
from mmserve.documents.source.scan.survey import survey_scan
from mmserve.documents.verify.votes import vote
from mmserve.errors import BadDocument
from tests.support.scans import PROSE, RECEIPT, draw_lines, draw_prose, draw_receipt, draw_scrawl, flat
from tests.support.scripted import element
from tests.support.servers import MMSERVE

LINES = [flat(line) for line in RECEIPT]


def saved(image):
    image.save("scan.png", compress_level=1)
    return Path("scan.png")


def listing(lines):
    return "".join(f"{line}\n" for line in lines)


def page(*blocks):
    """Of texts, each with the boxes of its lines."""
    placed = (
        element("text", text, [round(500 * edge) for edge in enclosing(boxes)]) for text, boxes in blocks
    )
    return f"<doctag>{''.join(placed)}</doctag>"


def texts(outcome):
    return [block["text"] for block in outcome.blocks]


def unsure(outcome):
    return [
        block["text"][span["start"] : span["end"]]
        for block in outcome.blocks
        for span in block.get("unsure", [])
    ]


def kinds(outcome):
    return [finding["kind"] for finding in outcome.pages[0]["findings"]]


@pytest.mark.parametrize("type_size", [14, 24])
@pytest.mark.parametrize("ink", [0, 170])
def test_lines_and_words_are_found_where_they_were_drawn(type_size, ink):
    image, boxes = draw_prose(type_size=type_size, ink=ink)
    lines = lines_of(find_marks(image))
    assert [len(line.words) for line in lines] == [len(line.split()) for line in PROSE]
    assert [line.box for line in lines] == [pytest.approx(box, abs=0.004) for box in boxes]


def test_rules_dust_and_the_sheets_edge_are_no_lines():
    image, _ = draw_receipt()
    image.paste("black", (20, 198, 500, 200))
    image.paste("black", (0, 0, 4, 40))
    rng = random.Random(0)
    for _ in range(30):
        image.putpixel((rng.randrange(520), rng.randrange(620)), (0, 0, 0))
    assert len(lines_of(find_marks(image))) == len(RECEIPT)


def test_a_receipt_takes_three_tiles_and_keeps_each_label_with_its_amount(replay, model):
    image, boxes = draw_receipt()
    outcome = replay(saved(image), listing(LINES))
    assert (outcome.status, texts(outcome), unsure(outcome)) == (0, LINES, [])
    assert [block["box"] for block in outcome.blocks] == [pytest.approx(box, abs=0.01) for box in boxes]
    [asked] = model.asked
    assert asked.image.size == (512, 1024)
    assert asked.body["mm_processor_kwargs"] == {"size": {"longest_edge": 1024}}


@pytest.mark.parametrize("degrees", [-4, 2.5])
def test_boxes_lie_on_a_tilted_scan_as_it_was_given(replay, degrees):
    sheet = Image.new("RGB", (1000, 1200), "white")
    sheet.paste(draw_receipt()[0], (100, 400))
    image = sheet.rotate(degrees, Image.Resampling.BICUBIC, fillcolor="white")
    assert survey_scan(image).tilt.degrees == pytest.approx(-degrees, abs=0.3)
    outcome = replay(saved(image), listing(LINES))
    assert texts(outcome) == LINES
    for block in outcome.blocks:
        image.paste("white", Box(*block["box"]).padded(0.002, 0.002).in_pixels(*image.size))
    assert image.convert("L").getextrema()[0] > 150


def test_a_line_that_the_model_skips_is_read_again(replay):
    image, _ = draw_receipt()
    first = [line for line in LINES if line != "TOTAL AMOUNT 14.26"]
    outcome = replay(saved(image), listing(first), listing([*LINES[3:9], *LINES[10:], LINES[9]]))
    assert (outcome.status, texts(outcome)) == (0, LINES)


def test_a_line_that_the_model_says_twice_does_not_stand_for_another(replay):
    image, _ = draw_receipt()
    outcome = replay(saved(image), listing([*LINES[:-1], "Cash 20.00"]), "")
    assert (outcome.status, texts(outcome), kinds(outcome)) == (3, LINES[:-1], ["unread_print"])


def test_a_second_look_clears_a_doubt_or_marks_the_word(replay, model):
    model.doubts = {"Quay": 0.55, "Dovar": 0.45, "Dover": 0.5, "Involce": 0.3}
    first = listing(LINES).replace("Dover", "Dovar").replace("Invoice", "Involce")
    second = listing(LINES[:10])
    outcome = replay(saved(draw_receipt()[0]), first, second, "")
    assert texts(outcome) == LINES
    assert unsure(outcome) == ["Dover", "Invoice"]
    assert model.asked[1].image.width == 1024


@pytest.mark.parametrize("answer", [400, "nothing that was printed\n"])
def test_a_receipt_is_read_as_a_page_where_listings_fail(parse, model, out, answer):
    image, boxes = draw_receipt()
    whole = page(*((line, [box]) for line, box in zip(LINES, boxes, strict=True)))
    model.script = lambda asked: answer if "code" in asked.prompt else whole
    assert parse(saved(image)) == 0
    assert (out / "scan.md").read_text().split() == " ".join(LINES).split()


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_line_lost_inside_a_paragraph_is_found_and_read(replay, separator):
    image, boxes = draw_prose()
    first = page((" ".join(PROSE[:2] + PROSE[3:]), boxes))
    outcome = replay(saved(image), first, separator.join(PROSE))
    assert (texts(outcome), kinds(outcome)) == ([" ".join(PROSE)], ["read_again"])


@pytest.mark.parametrize("again", ["", " ".join(PROSE[:2] * 3)])
def test_a_loss_that_cannot_be_read_again_is_flagged(replay, again):
    image, boxes = draw_prose()
    outcome = replay(saved(image), page((" ".join(PROSE[:4]), boxes)), again)
    assert (outcome.status, kinds(outcome)) == (3, ["unread_print"])


def test_a_box_that_is_a_line_off_is_no_loss(replay, model):
    image, boxes = draw_prose()
    outcome = replay(saved(image), page((" ".join(PROSE[:3]), boxes[:4]), (" ".join(PROSE[3:]), boxes[4:])))
    assert (len(model.asked), kinds(outcome)) == (1, [])


def test_a_clean_page_is_read_once(replay, model):
    image, boxes = draw_prose()
    outcome = replay(saved(image), page((" ".join(PROSE), boxes)))
    assert (outcome.pages[0]["status"], len(model.asked), kinds(outcome)) == ("unverified", 1, [])


def test_labels_and_amounts_that_were_read_as_columns_become_lines(replay):
    image, boxes = draw_prose([*PROSE, "", *RECEIPT[7:10]])
    labels = [(0.1, top, 0.26, bottom) for _, top, _, bottom in boxes[7:]]
    amounts = [(0.82, top, right, bottom) for _, top, right, bottom in boxes[7:]]
    reply = page(
        (" ".join(PROSE), boxes[:6]), ("Subtotal Tax TOTAL AMOUNT", labels), ("13.45 0.81 14.26", amounts)
    )
    assert texts(replay(saved(image), reply))[1:] == LINES[7:10]


def test_wide_margins_are_trimmed_and_large_print_takes_fewer_tiles(parse, model, out):
    image, boxes = draw_lines(PROSE, (2200, 2400), left=700, top=1200)

    def read(asked):
        left, top, right, bottom = ImageOps.invert(asked.image).getbbox()
        width, height = asked.image.size
        return page((" ".join(PROSE), [(left / width, top / height, right / width, bottom / height)]))

    model.script = read
    assert parse(saved(image), "--json") == 0
    [asked] = model.asked
    assert asked.image.width < 1600 and asked.body["mm_processor_kwargs"]["size"]["longest_edge"] == 1536
    [block] = json.loads((out / "scan.json").read_text())["pages"][0]["blocks"]
    assert block["box"] == pytest.approx(enclosing(boxes), abs=0.005)


@pytest.mark.parametrize(
    ("options", "kind"),
    [({"type_size": 8}, "small_print"), ({"ink": 175}, "faint_print"), ({}, "unknown_script")],
)
def test_a_page_of_doubts_is_flagged_with_its_cause(replay, model, options, kind):
    image, _ = draw_prose(**options)
    model.doubts = dict.fromkeys(" ".join(PROSE[:3]).split(), 0.3)
    outcome = replay(saved(image), page((" ".join(PROSE), [(0, 0, 1, 1)])))
    assert outcome.status == 3 and kind in kinds(outcome)


def test_handwriting_that_is_taken_for_a_picture_is_flagged(replay):
    outcome = replay(saved(draw_scrawl()), f"<doctag>{element('picture', '', (0, 0, 500, 500))}</doctag>")
    assert outcome.status == 3 and "handwriting" in kinds(outcome)


@pytest.mark.parametrize("dot", [1, 5])
def test_noise_has_no_lines(dot):
    dots = np.random.default_rng(0).random((1500 // dot, 1500 // dot)) > 0.15
    survey = survey_scan(Image.fromarray(dots).convert("RGB").resize((1500, 1500), Image.Resampling.NEAREST))
    assert not (survey.slip or survey.tilt or survey.is_handwritten)


def test_a_page_is_read_though_its_survey_fails(replay, monkeypatch):
    async def fail(document, call):
        raise BadDocument("it took too long")

    monkeypatch.setattr(scans, "run_apart", fail)
    image, boxes = draw_prose()
    outcome = replay(saved(image), page((" ".join(PROSE), boxes)))
    assert (outcome.status, texts(outcome)) == (0, [" ".join(PROSE)])


def rated(text, confidence):
    return Block(
        "text",
        None,
        text,
        confidences=[WordConfidence(*word.span(), confidence) for word in WORD.finditer(text)],
    )


@pytest.mark.parametrize(
    ("others", "text", "marked"),
    [
        ([("Total RM9.50 SR", 0.5)], "Total RM 9.50 SR", []),
        ([("Total RM 9.80 SR", 0.9)], "Total RM 9.80 SR", ["9.80"]),
        ([("Total RM 9.80 SR", 0.55)], "Total RM 9.50 SR", ["9.50"]),
        ([("Totals RM 9.50 SR", 0.5)] * 2, "Totals RM 9.50 SR", ["Totals"]),
        (
            [("Total RM 9.50 SR and much that is invented", 0.9)],
            "Total RM 9.50 SR",
            ["Total", "RM", "9.50", "SR"],
        ),
    ],
)
def test_votes(others, text, marked):
    voted = vote(rated("Total RM 9.50 SR", 0.6), [rated(*other) for other in others])
    assert (voted.text, [voted.text[word.start : word.end] for word in voted.unsure]) == (text, marked)


@pytest.mark.slow
def test_the_real_model_reads_a_receipt_line_for_line(tmp_path):
    draw_receipt()[0].rotate(3, Image.Resampling.BICUBIC, expand=True, fillcolor="white").save(
        tmp_path / "a.png"
    )
    subprocess.run(
        [*MMSERVE, "parse", tmp_path / "a.png", "-o", tmp_path, "--json", "--device", "cpu"], check=True
    )
    [read] = json.loads((tmp_path / "a.json").read_text())["pages"]
    assert [block["text"] for block in read["blocks"]] == LINES
