"""Chunks that can be embedded as they are, and the heading levels and captions that they rest on."""

import json
import re
import uuid

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from mmserve import DocumentError, ParsedDocument
from mmserve.documents.boxes import Box
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block
from mmserve.documents.read.doctags import read_doctags
from mmserve.documents.read.otsl import read_table
from mmserve.documents.structure.headings import HeadingLevels
from tests.documents.test_rag import BOTTOM, MIDDLE, TOP, chunks, heading, pages, table
from tests.support.scripted import element, save_pages


def text(words, box=MIDDLE):
    return Block("text", box, words)


def test_no_chunk_is_only_a_heading_a_link_or_a_rule():
    figure = Block("figure", TOP, "", file="a_figures/page-1-1.png")
    found = chunks(
        [heading(2, "Cover"), figure, heading(2, "Form"), text("_" * 300), text("─" * 9), heading(2, "Name")],
        [text("Signed: " + "_" * 60), heading(2, "Notes"), text("* * *"), Block("figure", TOP, "")],
        size=100,
    )
    assert [(each["text"], each["headings"], each["figures"]) for each in found] == [
        ("## Cover\n\n## Form\n\n## Name\n\nSigned: \\_\\_\\_\n\n## Notes", ["Name"], [figure.file])
    ]
    assert chunks([figure], size=100) == []
    [wide] = chunks([heading(2, "H" * 90), table([1])], size=100)
    assert wide["headings"] == ["H" * 90] and wide["text"].startswith("| Item")


@pytest.mark.parametrize(
    "header",
    [
        "<ched>Place<ched>Years<lcel><nl><ucel><ched>one<ched>two<nl>",
        "<ched>Place<ched>Years<lcel><nl><ecel><fcel>one<fcel>two<nl>",
        "<ecel><ched>Years<lcel><nl><fcel>Place<fcel>one<fcel>two<nl>",
    ],
)
def test_each_part_has_the_caption_every_header_and_its_rows_title(header):
    rows = "".join(
        f"<srow>{group}<lcel><lcel><nl>" + f"<fcel>{group[0]}<fcel>1<fcel>2<nl>" * 9
        for group in ("Women", "Men")
    )
    above = [Block("caption", TOP, "Table 2. Errors"), text("(in thousands)", TOP)]
    found = chunks([*above, read_table(header + rows, MIDDLE)], size=170)
    for each in found:
        caption, aside, grid = each["text"].split("\n\n")
        first, _, title, row, *_ = grid.splitlines()
        assert (caption, aside, each["kind"]) == ("Table 2. Errors", "(in thousands)", "table")
        assert first == "| Place | Years / one | Years / two |" and title[2] == row[2]
        assert title in ("| Women |  |  |", "| Men |  |  |")
    assert len(found) > 2 and sum(each["text"].count("| 1 | 2 |") for each in found) == 18


def test_rows_with_only_a_label_are_no_titles_of_each_other():
    blank_form = read_table("<ched>a<ched>b<ched>c<nl>" + "<fcel>x<ecel><ecel><nl>" * 30, TOP)
    counts = [each["text"].count("| x |") for each in chunks([blank_form], size=200)]
    assert sum(counts) == 30 and len(counts) <= 3


def test_a_caption_goes_with_its_own_table_wherever_it_lies():
    def caption(words, top):
        return Block("caption", Box(0.1, top, 0.9, top + 0.02), words)

    first = [
        table(range(9), TOP),
        caption("Table 1", 0.31),
        table(range(9), BOTTOM),
        caption("Table 2", 0.91),
    ]
    found = chunks(
        first, [text("More."), caption("Table 3", 0.9)], [table(range(9), Box(0, 0, 0.5, 0.2))], size=150
    )
    texts = [re.sub(r"(\|.*\n?)+", "rows\n", each["text"]) for each in found if each["kind"] == "table"]
    assert [" ".join(each.removesuffix("More.").split()) for each in texts] == [
        *["rows Table 1"] * 2,
        *["rows Table 2"] * 2,
        *["Table 3 rows"] * 2,
    ]
    assert all(
        each["text"].startswith("## Fees\n\n| Item")
        for each in chunks([heading(2, "Fees"), table(range(20))], size=150)
    )


@pytest.mark.parametrize(("top", "order"), [(80, ["caption", "table"]), (310, ["table", "caption"])])
def test_the_models_caption_is_where_the_page_has_it(top, order):
    caption = element("caption", "Table 1", (50, top, 400, top + 10))
    reply = element("otsl", f"<ched>a<nl><fcel>1<nl>{caption}", (50, 100, 450, 300))
    assert [block.type for block in read_doctags(reply)] == order


def test_a_scans_headings_get_levels_from_their_boxes():
    def line(kind, words, size):
        return Block(
            kind, Box(0, 0, len(words) * size / 2000, size / 1000), words, level=2 * (kind == "heading")
        )

    blocks = []
    for words, size in [("Harbour report", 24), ("Piers", 16), ("North", 11), ("South", 10), ("Fees", 15)]:
        blocks += [line("heading", words, size), line("text", "word " * 20, 10)]
    HeadingLevels([]).assign(1, blocks)
    assert [block.level for block in blocks[::2]] == [1, 2, 3, 3, 2]


def test_numbers_that_start_under_a_larger_heading_lie_under_it():
    sized = [
        ("Section A", 14),
        ("1. Name", 9),
        ("1.1 Short", 9),
        ("2. Place", 9),
        ("Section B", 14),
        ("1. Aims", 14),
    ]
    blocks = [Block("heading", TOP, words, level=2, type_size=size) for words, size in sized]
    HeadingLevels([]).assign(1, blocks)
    assert [block.level for block in blocks] == [2, 3, 4, 3, 2, 2]


def test_an_id_outlasts_edits_elsewhere_and_is_never_shared():
    sections = [
        heading(2, "A"),
        text("Same."),
        heading(2, "A"),
        text("Same."),
        heading(2, "B"),
        text("Other."),
    ]
    ids = [each["id"] for each in ParsedDocument(pages(sections), name="a").chunks()]
    edited = [each["id"] for each in ParsedDocument(pages([text("New.")], sections), name="a").chunks()]
    elsewhere = [each["id"] for each in ParsedDocument(pages(sections), name="b").chunks()]
    assert edited[1:] == ids and len(set(map(uuid.UUID, ids + elsewhere))) == 6


def test_a_chunk_has_its_kind_and_the_findings_that_touch_it():
    code = Block("code", BOTTOM, "print('a longer listing')")
    [page] = pages([Block("list_item", MIDDLE, "one"), heading(2, "Code"), code])
    page.findings.extend([Finding(Kind.UNREAD_PRINT, BOTTOM), Finding(Kind.REORDERED)])
    found = ParsedDocument([page]).chunks()
    assert [(each["kind"], [finding["kind"] for finding in each["findings"]]) for each in found] == [
        ("list", ["reordered"]),
        ("code", ["unread_print", "reordered"]),
    ]


@pytest.fixture
def tokenizer(tmp_path):
    """Like an embedding model's, it adds special tokens, and is saved with truncation on."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0, "[CLS]": 1, "[SEP]": 2}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_truncation(16)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    tokenizer.no_truncation()
    return tokenizer


def test_no_chunk_passes_a_limit_in_tokens(tokenizer, tmp_path):
    long_row = read_table("<ched>Name<ched>Notes<nl><fcel>q<fcel>" + "q " * 99, TOP)
    blocks = [text("q q. " * 99), Block("formula", TOP, "q + " * 99), long_row, table(range(30))]
    found = ParsedDocument(pages(blocks)).chunks(tokenizer=tmp_path, tokens=64)
    assert all(each["tokens"] == len(tokenizer.encode(each["text"])) <= 64 for each in found)
    whole = " ".join(each["text"] for each in found)
    assert (whole.count("q"), len(re.findall(r"item \d", whole))) == (397, 30) and "Notes: q" in whole
    assert sum(each["tokens"] for each in found) > 40 * len(found)
    for options, cause in [
        ({"tokens": 64}, "needs a tokenizer"),
        ({"tokenizer": "absent.json"}, "cannot be loaded"),
    ]:
        with pytest.raises(DocumentError, match=cause):
            ParsedDocument().chunks(**options)


def test_the_command_keeps_its_limit_in_tokens(parse, model, tokenizer, tmp_path, out):
    def sizes(*flags):
        assert parse("a.png", "--no-checks", *flags) == 0
        return [json.loads(line).get("tokens") for line in (out / "a.chunks.jsonl").read_text().splitlines()]

    save_pages(tmp_path / "a.png", 1)
    model.script = lambda asked: element("text", " ".join(f"word{number}" for number in range(60)))
    assert sizes("--chunks") == [None]
    assert sizes("--chunks", "--tokenizer", "tokenizer.json") == [62]
    limited = sizes("--chunks", "--tokenizer", ".", "--chunk-tokens", 40)
    assert len(limited) == 2 and max(limited) <= 40 and sizes("--json") == limited
