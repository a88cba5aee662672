"""Chunks, and Docling's format as docling-core reads it."""

import json
import re
import sys

import cmarkgfm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mmserve import DocumentError, ParsedDocument, ParsedPage
from mmserve.documents.boxes import Box
from mmserve.documents.findings import Finding, Kind, failure
from mmserve.documents.model import Block, Cell, Hyperlink, Reading, Source, Style
from mmserve.documents.read.otsl import read_table
from mmserve.documents.render.figures import extract_figures
from mmserve.documents.render.writers import make_writer
from mmserve.documents.text import one_line

TOP = Box(0.1, 0.1, 0.9, 0.3)
MIDDLE = Box(0.1, 0.4, 0.9, 0.6)
BOTTOM = Box(0.1, 0.7, 0.9, 0.9)


def pages(*contents):
    return [
        ParsedPage(number, Image.new("RGB", (200 * number, 100), "red"), Reading(blocks))
        for number, blocks in enumerate(contents, 1)
    ]


def written(kind, *contents, **options):
    return ParsedDocument(pages(*contents)).write(make_writer(kind, source="报告.pdf", **options))


def chunks(*contents, size):
    return [json.loads(line) for line in written("chunks", *contents, chunk_size=size).splitlines()]


def heading(level, text):
    return Block("heading", TOP, text, level=level)


def table(rows, box=MIDDLE, header="<ched>Item<ched>Price<nl>"):
    return read_table(header + "".join(f"<fcel>item {row}<fcel>{row}.50<nl>" for row in rows), box)


def test_chunks_follow_the_headings():
    found = chunks(
        [Block("header", TOP, "Draft"), heading(1, "Title"), heading(2, "A"), Block("text", MIDDLE, "One.")],
        [Block("text", TOP, "Two."), heading(3, "A1"), Block("text", None, "Three."), heading(2, "B")],
        [heading(2, "C"), Block("code", MIDDLE, "a\u2028b")],
        size=500,
    )
    assert [(chunk["headings"], chunk["text"], chunk["pages"]) for chunk in found] == [
        (["Title", "A"], "# Title\n\n## A\n\nOne.\n\nTwo.", [1, 2]),
        (["Title", "A", "A1"], "### A1\n\nThree.", [2]),
        (["Title", "C"], "## B\n\n## C\n\n```\na\u2028b\n```", [2, 3]),
    ]
    assert [(chunk["source"], chunk["index"]) for chunk in found] == [("报告.pdf", n) for n in range(3)]
    assert found[0]["boxes"] == [
        {"page": page, "box": list(box)} for page, box in [(1, TOP), (1, MIDDLE), (2, TOP)]
    ]


def test_a_table_is_cut_between_rows_under_its_header_and_each_slice_has_its_own_pages():
    first = [
        Block("text", TOP, "Filler. " * 20),
        Block("caption", MIDDLE, "Table 1"),
        table(range(20), BOTTOM),
    ]
    filler, *found = chunks(first, [table(range(20, 40), TOP)], size=200)
    assert "Table 1" not in filler["text"] and all(
        each["text"].startswith("Table 1\n\n| Item") for each in found
    )
    rows = []
    for chunk in found:
        shown = cmarkgfm.github_flavored_markdown_to_html(chunk["text"])
        assert re.findall("<th>(.*)</th>", shown) == ["Item", "Price"] and len(chunk["text"]) <= 200
        numbers = [int(row) for row in re.findall(r"<td>item (\d+)</td>\n<td>\1.50</td>", shown)]
        assert chunk["pages"] == sorted({1 + row // 20 for row in numbers})
        assert ({"page": 2, "box": list(TOP)} in chunk["boxes"]) == (2 in chunk["pages"])
        rows += numbers
    assert rows == list(range(40)) and len(found) <= 6


def test_merged_cells_are_repeated_where_a_table_is_cut():
    header = "<fcel>Kind<fcel>Price<lcel><nl><ucel><fcel>net<fcel>gross<nl>"
    body = "<fcel>fruit<fcel>1<fcel>2<nl>" + "<ucel><fcel>1<fcel>2<nl>" * 19
    texts = [chunk["text"] for chunk in chunks([read_table(header + body, TOP)], size=200)]
    assert len(texts) > 2 and sum(text.count("\n| fruit | 1 | 2 |") for text in texts) == 20
    assert all(text.startswith("| Kind | Price / net | Price / gross |\n") for text in texts)


@pytest.mark.parametrize(
    ("block", "pattern"),
    [
        (Block("text", TOP, "This is a sentence. " * 30), r"(This is a sentence\. ?)+"),
        (Block("text", TOP, "这是一个很长的句子。" * 50), "(这是一个很长的句子。)+"),
        (Block("text", TOP, "so $a + b = c$ " * 40), r"(so ?|\$a \+ b = c\$ ?)+"),
        (Block("code", TOP, "    x = f(1, 2)\n" * 30, language="c"), r"```c\n(    x = f\(1, 2\)\n)+```"),
    ],
)
def test_long_text_is_cut_where_it_does_least_harm(block, pattern):
    first, *rest = [chunk["text"] for chunk in chunks([heading(2, "H"), block], size=120)]
    assert len(rest) > 3 and first.startswith("## H\n\n")
    assert all(re.fullmatch(pattern, text.removeprefix("## H\n\n")) for text in [first, *rest])


def test_only_a_row_or_a_formula_passes_the_size():
    blocks = [Block("formula", TOP, "x + " * 50 + "y"), read_table("<ched>h<nl><fcel>" + "word " * 50, TOP)]
    assert [chunk["text"].count(" ") > 50 for chunk in chunks(blocks, size=100)] == [True, True]


TEXTS = st.lists(st.sampled_from(["q", "q. ", " ", "*", "<b>", "\n", "字", "q" * 70]), max_size=60).map(
    "".join
)
KINDS = st.sampled_from(["text", "heading", "list_item", "caption", "code", "figure", "markdown"])
BLOCKS = st.builds(Block, KINDS, st.just(TOP), TEXTS, level=st.integers(1, 3), depth=st.integers(0, 2))


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(BLOCKS, max_size=8), st.integers(100, 300))
def test_chunks_keep_their_size_and_lose_nothing(blocks, size):
    found = chunks(blocks, size=size)
    assert all(0 < len(chunk["text"]) <= size for chunk in found)
    # A heading that leaves its body no room is only in the path.
    paths = {text for chunk in found for text in chunk["headings"]}
    counts = [
        (block.text.count("q"), block.type == "heading" and one_line(block.text) in paths) for block in blocks
    ]
    least = sum(count for count, is_in_path in counts if not is_in_path)
    assert least <= sum(chunk["text"].count("q") for chunk in found) <= sum(count for count, _ in counts)


def test_a_chunk_leaves_with_the_page_that_ends_it():
    writer = make_writer("chunks", source="a.pdf")
    lines = [writer.page(n, Reading([heading(2, "H"), Block("text", TOP, "x")]), None) for n in (1, 2, 3)]
    assert [line.count("\n") for line in [*lines, writer.finish()]] == [0, 1, 1, 1]


def with_problems():
    """Page 2 has failed, and page 4, where a table ends, is flagged."""
    parsed = pages(
        [Block("text", TOP, "One.")],
        [],
        [table([1], BOTTOM)],
        [table([2], TOP)],
        [Block("text", TOP, "Five.")],
    )
    parsed[1].findings.append(failure(Kind.NOT_DRAWN, "it is torn"))
    parsed[3].findings.append(Finding(Kind.UNREAD_PRINT))
    return ParsedDocument(parsed)


def test_chunks_tell_of_bad_pages_and_run_over_no_gap():
    parsed = with_problems()
    found = parsed.chunks()
    assert [(chunk["pages"], chunk["status"], chunk["problems"]) for chunk in found] == [
        ([1], "unverified", []),
        ([2], "failed", ["page 2 failed: it is torn"]),
        ([3, 4], "flagged", ["page 4 has print that the model did not read"]),
        ([5], "unverified", []),
    ]
    assert found[1]["text"] == "<!-- mmserve: page 2 failed: it is torn -->"
    assert [chunk["pages"] for chunk in ParsedDocument([parsed[0], parsed[4]]).chunks()] == [[1], [5]]


def test_styles_stay_on_their_words_in_each_slice():
    styles = [Style("bold", at + 5, at + 7) for at in range(0, 600, 20)]
    found = chunks([Block("text", TOP, "This is a sentence. " * 30, styles=styles)], size=120)
    assert " ".join(chunk["text"] for chunk in found) == " ".join(["This **is** a sentence."] * 30)


def test_a_first_sections_heading_is_no_title_over_the_others():
    aims, means = (
        Block("heading", TOP, text, level=n, type_size=20) for text, n in [("Aims", 1), ("Means", 2)]
    )
    sized = [aims, Block("text", TOP, "One."), means, Block("text", TOP, "Two.")]
    assert [chunk["headings"] for chunk in chunks(sized, size=100)] == [["Aims"], ["Means"]]


def test_bad_settings_name_their_remedy(monkeypatch):
    with pytest.raises(DocumentError, match="100 characters or more"):
        make_writer("chunks", source="a.pdf", chunk_size=0)
    monkeypatch.delitem(sys.modules, "mmserve.documents.render.docling", raising=False)
    monkeypatch.setitem(sys.modules, "docling_core.types.doc", None)
    with pytest.raises(DocumentError, match=r"pip install .*\[docling\]"):
        make_writer("docling", source="a.pdf")


def test_a_document_in_memory_is_joined_and_names_its_figures():
    start = Block("text", BOTTOM, "A paragraph that runs over the end of the")
    parsed = pages([Block("figure", TOP, ""), start], [Block("text", TOP, "page.")])
    files = extract_figures(1, parsed[0].image, parsed[0].reading, "figures")
    assert list(files) == ["figures/page-1-1.png"] and files["figures/page-1-1.png"].startswith(b"\x89PNG")
    markdown = ParsedDocument(parsed).write(make_writer("markdown", source="a.pdf"))
    assert markdown == f"![](figures/page-1-1.png)\n\n{start.text} page.\n" and start.joined is None
    first, _ = json.loads(ParsedDocument(parsed).write(make_writer("json", source="a.pdf")))["pages"]
    assert set(first["blocks"][1]["joined"]) == {"type", "box", "text", "pages", "page_starts"}
    assert json.loads(written("json")) == {"version": 1, "source": "报告.pdf", "pages": []}


@pytest.fixture(scope="module")
def docling():
    from docling_core.types.doc import DoclingDocument

    first = [
        Block("header", TOP, "Draft"),
        heading(1, "Title"),
        heading(2, "Prices"),
        Block("caption", TOP, "Table 1"),
        table([1]),
        Block("list_item", MIDDLE, "1. one"),
        Block("list_item", MIDDLE, "• inner", depth=1),
        Block("list_item", MIDDLE, "2. two"),
        Block("text", BOTTOM, "It goes on to the"),
    ]
    second = [
        Block("text", TOP, "next page."),
        heading(3, "More"),
        Block("figure", MIDDLE, "", label="logo"),
        Block("caption", BOTTOM, "Figure 1"),
        Block("formula", None, "e = mc^2"),
        Block("code", BOTTOM, "pass", language="python"),
    ]
    return DoclingDocument.model_validate_json(written("docling", first, second))


def test_docling_exports_the_document(docling):
    lines = [" ".join(line.split()) for line in docling.export_to_markdown().splitlines() if line]
    assert [line for line in lines if not line.startswith("|-")] == [
        *("# Title", "## Prices", "Table 1", "| Item | Price |", "| item 1 | 1.50 |"),
        *("1. one", "- inner", "2. two", "It goes on to the next page.", "### More"),
        *("Figure 1", "<!-- image -->", "Logo", "$$e = mc^2$$", "```", "pass", "```"),
    ]
    assert "<caption>" in docling.export_to_html() and "<page_header>" in docling.export_to_doctags()
    assert docling.name == "报告" and docling.texts[-1].code_language == "Python"


def test_docling_finds_places_pictures_and_chunks(docling):
    from docling_core.transforms.chunker.hierarchical_chunker import HierarchicalChunker

    [joined] = [item for item in docling.texts if item.text.startswith("It goes")]
    assert [(at.page_no, at.bbox.as_tuple(), joined.text[slice(*at.charspan)]) for at in joined.prov] == [
        (1, (20, 70, 180, 90), "It goes on to the "),
        (2, (40, 10, 360, 30), "next page."),
    ]
    [picture] = docling.pictures
    assert picture.get_image(docling).size == (320, 20) and picture.caption_text(docling) == "Figure 1"
    headings = {chunk.text: chunk.meta.headings for chunk in HierarchicalChunker().chunk(docling)}
    assert headings[joined.text] == ["Title", "Prices"] and headings["$$e = mc^2$$"][-1] == "More"
    assert any("Table 1" in text and "item 1" in text for text in headings)


def test_docling_tells_of_bad_pages():
    notices = [item for item in with_problems().docling().texts if item.meta]
    assert [(item.prov[0].page_no, item.meta.get_custom_part()) for item in notices] == [
        (2, {"mmserve__status": "failed"}),
        (4, {"mmserve__status": "flagged"}),
    ]
    assert "page 2 failed: it is torn" in with_problems().docling().export_to_markdown()


def test_docling_has_styles_links_and_the_cells_boxes():
    from docling_core.transforms.chunker.hierarchical_chunker import HierarchicalChunker

    def fees(box, text):
        cells = [
            Cell("Fee", 0, 0, header="column", styles=[Style("bold", 0, 3)], box=box),
            Cell(text, 1, 0, styles=[Style("struck", 0, 2)], box=box),
        ]
        return Block("table", box, text, cells=cells, source=Source.TEXT_LAYER)

    link = Hyperlink("https://a.org/b", 9, 13)
    first = [
        Block("text", TOP, "Pay now, here", styles=[Style("bold", 4, 7)], links=[link]),
        Block("list_item", TOP, "1. Bring oars", styles=[Style("italic", 9, 13)]),
        Block("caption", TOP, "Fees", styles=[Style("italic", 0, 4)]),
        fees(BOTTOM, "85 60"),
    ]
    document = ParsedDocument(pages(first, [fees(TOP, "30 20")])).docling()
    lines = [" ".join(line.split()) for line in document.export_to_markdown().splitlines() if line]
    assert [line for line in lines if not line.startswith("|-")] == [
        *("Pay **now**, [here](https://a.org/b)", "1. Bring *oars*", "Fees"),
        *("| Fee |", "| ~~85~~ 60 |", "| ~~30~~ 20 |"),
    ]
    cells = document.tables[0].data.table_cells
    assert [(cell.text, cell.bbox.as_tuple()) for cell in cells[1:]] == [
        ("85 60", (20, 70, 180, 90)),
        ("30 20", (40, 10, 360, 30)),
    ]
    texts = [chunk.text for chunk in HierarchicalChunker().chunk(document)]
    assert texts[0].startswith("Pay **now**") and "".join(texts).count("60") == 1
