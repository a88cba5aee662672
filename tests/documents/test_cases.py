"""Small files, each after a kind of fault that users of other parsers report."""

import html
import re
import unicodedata

import numpy as np
import pytest
from PIL import Image
from pypdf import PdfWriter
from rapidfuzz import fuzz

from tests.documents.conftest import Outcome
from tests.documents.pdfs import CASES, doctag, gfm
from tests.support.scripted import element

ORCHARD = (
    "The orchard opens at nine and closes at dusk. Visitors may pick from any row that carries a green flag, "
    "and should leave the ladders where they stand."
)


def replies_of(name):
    return (CASES / f"{name}.txt").read_text().removesuffix("\n").split("\n====\n")


@pytest.fixture
def case(replay):
    def run(replies, name, *flags):
        return replay(CASES / name, *replies_of(replies), flags=flags)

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
    assert (outcome.status, len(model.asked)) == (3, 3)  # twice as a page, and once as a listing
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


@pytest.fixture(params=["model", "auto"])
def either_way(request, parse, model, out):
    """A whole page gets the next reply, and a crop the part of the replies that is most like its draft."""

    def run(replies, name, *flags):
        texts = replies_of(replies)
        elements = [match[0] for match in re.finditer(r"<(\w+)><loc_.*?</\1>", "".join(texts))]

        def script(asked):
            if "mm_processor_kwargs" in asked.body and (draft := asked.body.get("prediction")):
                return doctag(
                    max(elements, key=lambda each: fuzz.ratio(re.sub("<.*?>", " ", each), draft["content"]))
                )
            return texts[min(len(model.asked), len(texts)) - 1]

        model.asked, model.script = [], script
        flags = ("--read", request.param, "--json", "--raw", "--concurrency", 1, *flags)
        return Outcome(parse(CASES / name, *flags), out / name)

    return run


def as_shown(markdown):
    """What GitHub shows: a line for each block or row, with bars between cells and carets before what is raised."""
    shown = re.sub(r"<!--.*?-->|\n", "", gfm(markdown))
    shown = re.sub(r"</t[dh]><t[dh]\b[^>]*>", " | ", shown).replace("<sup>", "^").replace("⁴", "^4")
    shown = re.sub(r"</(p|tr|li|h\d)>", "\n", re.sub("</?del>", "~~", shown))
    text = unicodedata.normalize("NFKC", html.unescape(re.sub("<.*?>", "", shown)))
    return [line.strip() for line in text.splitlines() if line.strip()]


RULES = [
    "Picking rules",
    "Baskets are weighed at the gate, and fruit is paid for by the kilogram. "
    "Children under twelve must stay with an adult at all times.",
    ORCHARD,
]
TREES = ["Variety | Trees", "Russet | 40", "Pippin | 25"]
RIGHT_VALUES = {
    "watermark": RULES,
    "watermark-steep": RULES,
    "line-numbers": [
        "The grower shall deliver the fruit to the press within two days of picking, and the press shall pay for "
        "it within 30 days of delivery at the price that was agreed in spring, less the cost of any crates that "
        "are not returned by the end of the season."
    ],
    "signs": [
        "Item | This year | Last year",
        "Cider sales | 8,410 | 7,905",
        "Frost damage | (1,240) | 310",
        "Refunds | -$320 | $115",
        "Rounding | 96.20- | 14.75",
        ORCHARD,
    ],
    "superscript": ["The juice held about 10^4 yeast cells in each millilitre after one day.", ORCHARD],
    "faux-bold": [
        "Never spray within fourteen days of the harvest.",
        *["Wear gloves.", "Rinse the tank.", "Lock the store."],
        ORCHARD,
    ],
    "real-hyphen": [
        ORCHARD,
        "The wax on the peel was weighed, and a second sample of it was then dried overnight at room temperature "
        "and dissolved in 5 ml of n-hexane before it was put through the column.",
    ],
    "split-cell": [
        ORCHARD,
        "Variety | Advice | Trees",
        "Russet | Pick in October and store in trays. | 40",
        "Pippin | Thin the fruit in June, and do not prune the trees until the last of the leaves have fallen. | 25",
        "Codlin | Pick early for cooking. | 12",
    ],
    "clipped-cell": [
        "Field | Note | Crates",
        "North | Picked twice | 310",
        "South | Hail in May | 145",
        "West | Not yet ripe | 20",
        ORCHARD,
    ],
    "wrong-digit": ["The press handled 4,380 litres of juice in its first week.", ORCHARD],
    "ligature-table": [
        "Room | Use | Seats",
        "Loft | Site office | 6",
        "Barn | Coffee and first aid | 40",
        "Shed | Flower stall | 8",
        ORCHARD,
    ],
    "checkbox-x": ["☒ Send the newsletter by post", "☐ Share my address with other growers", ORCHARD],
    "two-tables": [
        ORCHARD,
        *["Variety | Trees | Rows", "Russet | 40 | 2", "Pippin | 25 | 1"],
        "Table 2. Lines to be continued next season",
        *["Product | Last price | Stock", "Perry | 3.10 | 64", "Vinegar | 2.45 | 18"],
    ],
    "two-tables-chinese": [
        ORCHARD,
        *TREES,
        "表二 银行手续费",
        "Bank | Fee",
        "Transfer | 1.50",
        "Cheque | 4.00",
    ],
    "inherited-scan": ["Received twelve crates in good order."],
}


@pytest.mark.parametrize("name", RIGHT_VALUES)
def test_a_page_says_what_a_person_reads_on_it(either_way, name):
    outcome = either_way(name.removesuffix("-steep"), f"{name}.pdf")
    assert (outcome.status, as_shown(outcome.markdown)) == (0, RIGHT_VALUES[name])
    assert not any(page["rotation"] for page in outcome.pages)


COVERS = ["black", "grey", "outlined", "white-rule", "annotation", "image", "white", "white-text"]
PRIZE = "The prize was judged by on the last day of the fair."
HIDDEN = {
    **{f"covered-{cover}": ("covered", [PRIZE], "Quillon|Farthingale") for cover in COVERS},
    "whited-out": ("whited-out", ["Each crate weighs 22.0 kilograms when it is full."], r"\b18\.5\b"),
    "layer-off": ("layer-off", ["Dogs must be kept on a lead between the rows of trees."], "Hunde|Leine"),
    "clipped-figure": ("clipped-figure", [], "Draft notes|wet year"),
}


@pytest.mark.parametrize("name", HIDDEN)
def test_hidden_text_is_in_no_output_message_request_or_store(either_way, model, out, capsys, name):
    replies, shown, secret = HIDDEN[name]
    outcome = either_way(replies, f"{name}.pdf", "--chunks")
    assert (outcome.status, as_shown(outcome.markdown)) == (0, [*shown, ORCHARD])
    traces = [*capsys.readouterr(), *(str(asked.body.get("prediction")) for asked in model.asked)]
    traces += [path.read_text("latin-1") for path in out.rglob("*") if path.is_file()]
    assert not re.search(secret, " ".join(traces))


def test_a_struck_price_is_left_out_or_stays_struck(either_way):
    outcome = either_way("struck", "struck.pdf")
    shown = [line.replace("~~85~~ ", "") for line in as_shown(outcome.markdown)]
    assert (outcome.status, shown) == (0, ["A season ticket costs 60 euros for each household.", ORCHARD])


def test_nothing_is_a_header_for_its_place_alone(either_way):
    outcome = either_way("page-edge", "page-edge.pdf", "--markup", "markdown")
    assert (outcome.status, as_shown(outcome.markdown)) == (
        0,
        ["Harvest account", ORCHARD, "Balance owed: 87.15"],
    )


def test_a_form_keeps_the_size_that_it_inherits(either_way, model):
    outcome = either_way("inherited-form", "inherited-form.pdf")
    assert outcome.status == 0 and all(asked.image.size == (1684, 1190) for asked in model.asked)
    assert sorted(as_shown(outcome.markdown)) == [
        *["Checked by the foreman", "Picking sheet", "Row 14"],
        ORCHARD[: ORCHARD.index(" that")],
    ]


def test_the_chunks_tell_of_a_lost_page(either_way, out):
    assert either_way("lost-page", "lost-page.pdf", "--chunks").status == 3
    assert re.search("page 2 failed", (out / "lost-page.chunks.jsonl").read_text())


def test_a_run_that_gets_nothing_leaves_the_earlier_output(either_way):
    first = either_way("rerun-part", "rerun.png")
    second = either_way("rerun", "rerun.png", "--markup", "mineru2.5")
    assert (first.status, second.status) == (3, 3)
    assert second.markdown == first.markdown and "The cold store is kept at three degrees." in first.markdown


def test_an_upright_screenshot_is_not_turned(either_way, model):
    outcome = either_way("empty", "upright.png")
    with Image.open(CASES / "upright.png") as image:
        assert model.asked[0].image.tobytes() == image.convert("RGB").tobytes()
    assert outcome.pages[0]["rotation"] == 0
