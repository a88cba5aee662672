"""Joined blocks, heading levels, links, and the report."""

import re
from functools import partial

import pytest
from PIL import Image
from pypdf.annotations import Link

from mmserve import ParsedDocument, ParsedPage
from mmserve.documents.boxes import Box
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Cell, Hyperlink, Reading, Source, Style, table_text
from mmserve.documents.render.report import page_html
from mmserve.documents.render.writers import make_writer
from mmserve.documents.source.page import Font, Word
from mmserve.documents.structure.headings import HeadingLevels
from mmserve.documents.structure.links import add_links
from tests.documents.pdfs import SCALE, SIDE, Text, doctag, gfm, prose, write_pdf
from tests.support.scripted import element, save_pages

OPENING = "The board agreed that the northern pier should stay"
LOW = (50, 400, 240, 450)
HIGH = (50, 50, 240, 100)
TOP = Box(0.1, 0.1, 0.9, 0.3)
BOTTOM = Box(0.1, 0.7, 0.9, 0.9)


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
        ("Dissolve it in n-", "hexane.", "Dissolve it in n-hexane."),
        (
            "They ordered the first-",
            "and second-class seats.",
            "They ordered the first- and second-class seats.",
        ),
        ("It was taken up by the manage-", "ment today.", "It was taken up by the management today."),
        (f"{OPENING} 3-", "metre wide.", f"{OPENING} 3-metre wide."),
        ("The wing type that is", "Boots aircraft nut", None),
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


def test_the_report_shows_a_pages_status_its_findings_and_its_readers():
    blocks = [given("From the file."), Block("text", TOP, "From the model.")]
    reading = Reading(blocks, findings=[Finding(Kind.UNREAD_PRINT, Box(0.1, 0.5, 0.4, 0.75))])
    report = page_html(1, Image.new("RGB", (8, 8)), reading)
    assert '<span class="status problem">flagged</span>' in report
    assert 'class="finding problem" style="left:10.000%;top:50.000%;width:30.000%;height:25.000%"' in report
    assert re.search("from the file&#x27;s text layer.*From the file.*by the model.*From the model", report)


def given(text, kind="text", box=TOP, **fields):
    return Block(kind, box, text, source=Source.TEXT_LAYER, **fields)


def grid(*rows, box=TOP, edges=(0, 0.2, 0.6)):
    """A table from the file."""
    cells = [
        Cell(
            text,
            row,
            column,
            header=None if row else "column",
            box=box._replace(left=box.left + edges[column]),
        )
        for row, texts in enumerate(rows)
        for column, text in enumerate(texts.split("|"))
    ]
    return given(table_text(cells), "table", box, cells=cells)


def document(*pages):
    return ParsedDocument(ParsedPage(number, None, Reading(blocks)) for number, blocks in enumerate(pages, 1))


def test_links_and_styles_stay_on_their_words_through_a_join():
    first = given("It was a long mat-", styles=[Style("bold", 9, 18)])
    second = given("ter of time.", styles=[Style("bold", 0, 3)], links=[Hyperlink("https://a.org", 7, 11)])
    assert document([first], [second]).markdown == "It was a **long matter** of [time](https://a.org).\n"
    assert first.text.endswith("-") and first.joined is None


def test_a_notes_mark_does_not_hide_a_full_stop():
    first = given(f"{OPENING}.12", styles=[Style("raised", len(OPENING) + 1, len(OPENING) + 3)])
    assert "</sup>\n\npH" in document([first], [given("pH was low.")]).markdown


def test_a_readers_word_joins_two_blocks_and_stays_out_of_the_json():
    heading = given("Fees", "heading", level=2, type_size=14)
    parsed = document(
        [heading, Block("text", TOP, "Ask Dr."), Block("text", TOP, "Li.", continues_previous=True)]
    )
    assert parsed.markdown == "## Fees\n\nAsk Dr. Li.\n"
    assert not re.search("continues_previous", parsed.write(make_writer("json", source="a")))


def test_a_join_keeps_the_models_maths_and_finds_none_in_the_files_text():
    maths = Block("text", TOP, "sum $x$.")
    assert document([given("It is the")], [maths]).markdown == "It is the sum $x$.\n"
    assert document([given("US$5/A$ is the")], [maths]).markdown == "US\\$5/A\\$ is the\n\nsum $x$.\n"


HEADER = "Variety|Advice|Trees"
LAST_ROW = "Pippin|Do not prune until the leaves|25"


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (
            [HEADER, "|have fallen.|", "Codlin|Pick.|12"],
            ["Pippin|Do not prune until the leaves have fallen.|25", "Codlin|Pick.|12"],
        ),
        (["|have fallen.|"], ["Pippin|Do not prune until the leaves have fallen.|25"]),
        ([HEADER, "|and thin in June|7"], [LAST_ROW, "|and thin in June|7"]),
        ([HEADER, "Cookers||"], [LAST_ROW, "Cookers||"]),
        ([HEADER, "codlin|pick early|few"], [LAST_ROW, "codlin|pick early|few"]),
    ],
)
def test_a_cell_is_joined_only_to_its_own_rest(rows, expected):
    markdown = document([grid(HEADER, LAST_ROW, box=BOTTOM)], [grid(*rows)]).markdown
    assert ["|".join(map(str.strip, line[1:-1].split("|"))) for line in markdown.splitlines()[2:]] == expected


@pytest.mark.parametrize(
    ("first", "second", "is_one"),
    [
        ("Table 1. Fees", "Table 1 (continued)", True),
        ("Table 1. Fees", "TABLE 1. Fees\u2014Cont'd", True),
        ("Table 1. Fees", "Table 1. Fees", True),
        ("", "Continued from previous page", True),
        ("表1 银行手续费", "续表 1", True),
        ("表1 银行手续费", "表1 银行手续费 (续)", True),
        ("Table 12", "Table 1 (continued)", False),
        ("Table 1. Fees", "Table 1 (continued): in winter", False),
        ("", "Table 2. Lines to be continued", False),
        ("Table 1. Lines", "Continued losses", False),
        ("", "表二 银行手续费", False),
        ("表一 费用", "表二 续费", False),
    ],
)
def test_a_caption_goes_only_if_it_says_nothing_new(first, second, is_one):
    pages = [
        [*[given(caption, "caption")] * bool(caption), grid(HEADER, "Russet|Pick.|4", box=box)]
        for caption, box in [(first, BOTTOM), (second, TOP)]
    ]
    markdown = document(*pages).markdown
    assert markdown.count("Variety") == 2 - is_one and (f"|\n\n{second}\n" in markdown) != is_one


def test_the_files_columns_must_lie_alike_and_a_notice_may_be_plain_text():
    first = [grid(HEADER, "Russet|Pick.|4", box=BOTTOM)]
    second = grid(HEADER, "Codlin|Wait.|2", edges=(0, 0.5, 0.6))
    assert document(first, [second]).markdown.count("Variety") == 2
    markdown = document(first, [given("Table 3 (continued)"), second]).markdown
    assert markdown.count("Variety") == 1 and "continued" not in markdown


@pytest.mark.parametrize(
    "headings",
    [
        # Each with its size, the level that its page gave it, and the right one.
        [
            ("Report", 24, 1, 1),
            ("Piers", 16, 2, 2),
            ("North", 12, 2, 3),
            ("Fees", 16.2, 1, 2),
            ("Boats", 12, 2, 3),
        ],
        [
            ("Lamps", 11, 2, 2),
            ("Fees", 20, 1, 2),
            ("Note", 10, 2, 3),
            ("Boats", 14, 2, 3),
            ("Oars", 10, 2, 4),
        ],
        [("1 Piers", 20, 1, 2), ("1.1 North", 20, 2, 3), ("Lamps", 10, 2, 4), ("References", 20, 2, 2)],
    ],
)
def test_the_files_headings_get_levels_from_their_size(headings):
    levels = HeadingLevels([])
    blocks = [given(text, "heading", level=level, type_size=size) for text, size, level, _ in headings]
    for number, block in enumerate(blocks, 1):
        levels.assign(number, [block])
    assert [block.level for block in blocks] == [level for *_, level in headings]


def test_like_links_in_a_table_each_find_their_cell_though_one_is_misread():
    texts = [text for row in range(200) for text in (f"Item {row}", "Download" if row % 3 else "Download it")]
    urls = [f"https://a.org/{at}" if text == "Download" else "" for at, text in enumerate(texts)]
    texts[2], urls[2] = "Quarterly figures", "https://a.org/figures"
    word = partial(Word, font=Font("", True, 0), angle=0, follows_space=True, is_hyphenated=False)
    words = [
        word(index=at, text=text, url=url, box=Box(0.1, at / 400, 0.2, (at + 1) / 400))
        for at, (text, url) in enumerate(zip(texts, urls, strict=True))
    ]
    cells = [Cell(text.replace("figures", "flgures"), *divmod(at, 2)) for at, text in enumerate(texts)]
    for _ in range(2):  # links that a block has are not added again
        add_links(words, [Block("table", Box(0, 0, 1, 1), "", cells=cells)])
        assert ["".join(link.url for link in cell.links) for cell in cells] == urls
