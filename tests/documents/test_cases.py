"""Small files, each after a kind of fault that users of other parsers report."""

import html

import numpy as np
import pytest
from pypdf import PdfWriter

from tests.documents.pdfs import CASES, doctag, gfm
from tests.support.scripted import element


@pytest.fixture
def case(replay):
    def run(replies, name, *flags):
        texts = (CASES / f"{replies}.txt").read_text().removesuffix("\n").split("\n====\n")
        return replay(CASES / name, *texts, flags=flags)

    return run


def test_text_in_a_font_that_is_not_embedded_is_kept(case, model, capsys):
    outcome = case("empty", "cjk-font.pdf")
    assert (
        outcome.status == 0
        and "图书馆开放时间\n\n周一至周五" in outcome.markdown
        and "借期三十天" in outcome.markdown
    )
    is_font_missing = model.asked[0].image.convert("L").getextrema() == (255, 255)
    assert ("install a CJK font such as fonts-wqy-microhei" in capsys.readouterr().err) == is_font_missing


def test_an_empty_reply_for_a_page_with_ink_is_tried_again_and_flagged(case, model):
    outcome = case("empty", "notice.png")
    assert (outcome.status, len(model.asked)) == (3, 2)
    assert outcome.markdown == "<!-- mmserve: page 1 has print that the model did not read -->\n"


def test_text_for_a_blank_page_is_dropped(case, model):
    outcome = case("blank-back", "blank-back.png")
    assert (outcome.status, outcome.markdown, len(model.asked)) == (0, "", 1)
    assert "The committee" in outcome.raw and "is blank" in outcome.pages[0]["repairs"][0]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("notice.png", "<p>The reading room closes"),
        ("marks.png", r"Sow 2~3 seeds at 18~22 °C"),
        ("marks.png", r"E:\seeds\_new\(draft) on \\shed\share"),
        ("marks.png", r"^\d+\.\d\d and a star with \*."),
        ("link.pdf", """are on <a href="https://example.org/visit">the visitors' page</a>."""),
        (
            "nested-list.png",
            "<ul><li>Bread<ol><li>Mix the dough</li><li>Let it rise</li></ol></li>"
            "<li>Soup<ol><li>Chop the leeks</li></ol></li></ul>",
        ),
    ],
)
def test_a_viewer_shows_what_was_read(case, model, name, shown):
    outcome = case(name.partition(".")[0], name)
    assert (outcome.status, len(model.asked)) == (0, 1)
    assert shown in html.unescape(gfm(outcome.markdown)).replace("\n", "")


@pytest.mark.parametrize(
    ("name", "cell"), [("table-maths", r"<td>$\pi r^{2}$</td>"), ("cell-lines", "<td>120<br>150</td>")]
)
def test_cells_keep_their_maths_and_lines(case, model, name, cell):
    outcome = case(name, f"{name}.png", "--markup", "mineru2.5")
    assert (outcome.status, len(model.asked)) == (0, 2) and cell in gfm(outcome.markdown)


def test_a_table_goes_on_over_a_page(case):
    outcome = case("split-table", "split-table.pdf")
    rendered = gfm(outcome.markdown)
    assert (outcome.status, rendered.count("<table>"), rendered.count("<tr>")) == (0, 1, 5)
    first, second = (block for block in outcome.blocks if block["type"] == "table")
    assert first["joined"]["pages"] == second["pages"] == [1, 2] and second["continuation"]
    assert (len(first["cells"]), len(first["joined"]["cells"])) == (9, 15)
    assert "| <!-- page 2 -->College |" in case("split-table", "split-table.pdf", "--page-markers").markdown


def test_a_fax_keeps_its_shape(case, model):
    assert case("fax", "fax.tif").status == 0
    assert [asked.image.size for asked in model.asked] == [(1728, 2244)]


def test_a_merged_form_shows_its_values(replay, model, tmp_path):
    bare = PdfWriter(clone_from=CASES / "merged-form.pdf")
    del bare.pages[0]["/Annots"][0].get_object()["/AP"]
    bare.write(tmp_path / "no-appearance.pdf")
    images = []
    for path in (CASES / "whole-form.pdf", CASES / "merged-form.pdf", tmp_path / "no-appearance.pdf"):
        outcome = replay(path, doctag(element("text", "Amount due:", (50, 40, 130, 52))))
        assert outcome.status == 0 and "4,817.25" in outcome.markdown
        images.append(model.asked[0].image)
        assert np.asarray(images[-1])[128:176, 400:800].min() < 50
    assert images[0].tobytes() == images[1].tobytes()
