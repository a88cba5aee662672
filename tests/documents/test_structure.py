"""Joined blocks, heading levels, links, the report, and stores of the last release."""

import json
import re
import sqlite3
from contextlib import closing

import pytest
from pypdf.annotations import Link

from tests.documents.pdfs import CASES, SCALE, SIDE, Text, doctag, gfm, prose, write_pdf
from tests.support.scripted import element, save_pages

OPENING = "The board agreed that the northern pier should stay"
LOW = (50, 400, 240, 450)
HIGH = (50, 50, 240, 100)


@pytest.fixture
def read(replay, tmp_path):
    """The replies as pages of one document, whose images are too small to be checked."""
    return lambda *replies, flags=(): replay(
        save_pages(tmp_path / "a.tif", *range(len(replies))), *replies, flags=flags
    )


@pytest.mark.parametrize(
    ("end", "start", "expected"),
    [
        (OPENING, "closed.", f"{OPENING} closed."),
        ("It is a mat-", "ter of time.", "It is a matter of time."),
        ("A self-locking nut is self-", "locking.", "A self-locking nut is self-locking."),
        ("It was sent to the", "Harbour Board.", "It was sent to the Harbour Board."),
        ("图书馆周一至周五上午九点开门，下午六", "点关门。", "图书馆周一至周五上午九点开门，下午六点关门。"),  # noqa: RUF001
        (f"{OPENING}.", "then it rained.", None),
        (OPENING, "Nobody objected.", None),
        (OPENING, "b) the crane", None),
        ("Signed", "in ink", None),
    ],
)
def test_paragraphs_are_joined_over_pages_and_columns(read, end, start, expected):
    between = element("footnote", "A note.") + element("page_footer", "7")
    outcome = read(
        element("text", end, LOW) + between, element("page_header", "Minutes") + element("text", start, HIGH)
    )
    assert outcome.markdown == (f"{expected}\n\nA note.\n" if expected else f"{end}\n\nA note.\n\n{start}\n")
    assert outcome.blocks[0]["text"] == end and outcome.blocks[0].get("pages") == (expected and [1, 2])
    outcome = read(element("text", end, LOW) + element("text", start, (260, 50, 450, 100)))
    assert outcome.markdown == (expected or f"{end}\n\n{start}") + "\n"


def test_a_join_passes_figures_and_marks_its_pages_but_never_skips_one(read):
    figure = element("picture", element("caption", "The pier."))
    replies = [
        element("text", OPENING, LOW),
        figure + element("text", "closed until the", LOW),
        element("text", "spring."),
    ]
    assert read(*replies, flags=["--page-markers"]).markdown == (
        f"<!-- page 1 -->\n\n{OPENING} <!-- page 2 -->closed until the <!-- page 3 -->spring.\n\n"
        "![](a_figures/page-2-1.png)\n\nThe pier.\n"
    )
    assert read(*replies, flags=["--pages", "1,3"]).markdown == f"{OPENING}\n\nspring.\n"


@pytest.mark.parametrize(
    ("second", "num_tables", "num_rows"),
    [
        ("<ched>Stop<ched>Fee<nl><fcel>East<fcel>3<nl>", 1, 3),
        ("<ched>East<ched>3<nl><fcel>West<fcel>4<nl>", 1, 4),
        ("<ched>Stop<ched>Fee<nl><fcel>East<fcel>3<nl>" + element("caption", "Table 1 (continued)"), 1, 3),
        ("<ched>Stop<ched>Fee<nl><fcel>East<fcel>3<nl>" + element("caption", "Table 2"), 2, 4),
        ("<ched>Name<ched>Age<nl><fcel>Ann<fcel>3<nl>", 2, 4),
        ("<fcel>East<fcel>3<fcel>x<nl>", 2, 3),
    ],
)
def test_a_table_is_joined_only_to_its_own_rest(read, second, num_tables, num_rows):
    first = "<ched>Stop<ched>Fee<nl><fcel>North<fcel>2<nl>" + element("caption", "Table 1")
    rendered = gfm(read(element("otsl", first, LOW), element("otsl", second, HIGH)).markdown)
    assert (rendered.count("<table>"), rendered.count("<tr>")) == (num_tables, num_rows)


@pytest.mark.parametrize(
    "levels",
    [
        {"1 Piers": 2, "1.1 North": 3, "1.1.2 Lamps": 4, "2. Fees": 2, "2024 in review": 2, "A.1 Tables": 3},
        {"I. Piers": 2, "A. North": 3, "1) Lamps": 4, "II. Fees": 2},
        {"第一章 总则": 2, "第一节 范围": 3, "一、码头": 4, "第二章 费用": 2},
    ],
)
def test_headings_get_levels_from_their_numbers(read, levels):
    outcome = read(*(element("section_header_level_1", title) for title in levels))
    assert outcome.markdown.split("\n\n")[1] == f"### {list(levels)[1]}"
    assert {block["text"]: block["level"] for block in outcome.blocks} == levels


def test_headings_get_levels_from_the_outline(replay, tmp_path):
    def add_outline(writer):
        parent = None
        for title in ("Piers", "The north pier", "Lamps"):
            parent = writer.add_outline_item(title=title, page_number=0, parent=parent)
        writer.add_outline_item(title="Fees", page_number=0)

    titles = [
        Text(title, 50, 60 + 40 * n) for n, title in enumerate(["Piers", "The North Pier", "Lamps", "Fees"])
    ]
    reply = doctag(*(title.reply(tag="section_header_level_1") for title in titles))
    outcome = replay(write_pdf(tmp_path / "a.pdf", titles, edit=add_outline), reply)
    assert outcome.markdown == "## Piers\n\n### The North Pier\n\n#### Lamps\n\n## Fees\n"


@pytest.mark.parametrize(
    ("url", "link"),
    [
        ("https://example.org/a b_(c)", "[here](https://example.org/a%20b_%28c%29)"),
        ("mailto:board@example.org", "[here](mailto:board@example.org)"),
        ("javascript:alert(1)", "here"),
        ("file:///minutes.txt", "here"),
    ],
)
def test_a_link_lands_on_its_own_words(replay, tmp_path, url, link):
    line = Text("Sign here or else pay here today", 50, 100)

    def add_link(writer):
        writer.add_annotation(
            0, Link(rect=[SCALE * edge for edge in (146, SIDE - 112, 168, SIDE - 100)], url=url)
        )

    outcome = replay(write_pdf(tmp_path / "a.pdf", [line], edit=add_link), doctag(line))
    assert outcome.markdown == f"Sign here or else pay {link} today\n"


def test_the_report_shows_maths_and_lists_bad_pages_first(replay, tmp_path, out):
    formula = element(
        "formula", r"\frac{a}{b} \text{<script>x</script>} \href{https://example.org}{c}", (50, 400, 99, 420)
    )
    good = doctag(*prose())
    replay(
        write_pdf(tmp_path / "a.pdf", *[prose()] * 3),
        good + formula,
        good.replace("817", "811"),
        400,
        flags=["--html"],
    )
    report = (out / "a.html").read_text()
    assert re.findall(r'href="([^"]*)"', report) == ["#page-3", "#page-2", "#page-1"]
    assert "<mfrac>" in report and "<script" not in report and "“4,811.25” → “4,817.25”" in report


def test_pages_stored_by_the_last_release_get_the_new_rendering(replay, model, out):
    reply = (CASES / "nested-list.txt").read_text()
    expected = replay(CASES / "nested-list.png", reply).markdown
    item = {
        "type": "list_item",
        "box": [0.096, 0.096, 0.44, 0.136],
        "text": "Bread <ordered_list><list_item>",
    }
    with closing(sqlite3.connect(out / ".mmserve/pages.sqlite")) as store, store:
        store.execute(
            "UPDATE pages SET reading = ?",
            [json.dumps({"blocks": [item], "raw": [reply], "problems": []}).encode()],
        )
    (out / "nested-list.md").unlink()
    assert (replay(CASES / "nested-list.png", 500).markdown, model.asked) == (expected, [])
