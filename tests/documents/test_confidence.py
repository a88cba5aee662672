"""From tokens' probabilities to the unsure words of each output."""

import json
import math
import sqlite3
from contextlib import closing

import pytest

from mmserve.documents.confidence import rate_characters, rate_words
from mmserve.documents.read.grounded import read_lighton, read_markdown_page, read_surya
from mmserve.documents.read.replies import read_reply
from mmserve.documents.read.transcript import ChatReply
from mmserve.documents.spans import concatenated, excerpt
from mmserve.request import Logprob
from tests.documents.pdfs import PROSE, doctag, prose, write_pdf, write_scan
from tests.support.scripted import element, name_the_shade, save_pages


def tokens(*pairs):
    return [Logprob(0, "", math.log(probability), token_bytes=data) for data, probability in pairs]


def unsure_words(block):
    return [block.text[word.start : word.end] for word in block.unsure]


def doubting(marked, read=read_reply):
    """The blocks of a reply in which the model doubts what stands between braces."""
    pieces = marked.replace("}", "{").split("{")
    text = "".join(pieces)
    scored = tokens(*((piece.encode(), 0.2 if index % 2 else 0.9) for index, piece in enumerate(pieces)))
    blocks = read(text)
    rate_words(blocks, ChatReply(text=text, finish_reason="stop", confidences=rate_characters(text, scored)))
    return blocks


def test_a_character_has_the_least_probability_of_its_tokens():
    split = tokens((b"a\xe4", 0.9), (b"\xb8", 0.3), (b"\xadb", 0.8), (b"<eos>", 0.1))
    assert list(rate_characters("a中b", split)) == [90, 30, 80]
    with_special = tokens((b"<s>", 0.1), (b"one", 0.7), (b"<loc_1>", 0.1), (b" two", 0.4))
    assert list(rate_characters("one two", with_special)) == [70, 70, 70, 100, 40, 40, 40]
    assert rate_characters("one two", []) is None
    assert rate_characters("Kuala Lumpur", tokens((b"#17", 0.5), (b"#4", 0.5))) is None


@pytest.mark.parametrize(
    "read, marked, expected",
    [
        (read_reply, "<{text}><loc_{12}><loc_1><loc_9><loc_9>text 12 and 1{2}.50</text>", ["12.50"]),
        (read_reply, element("text", "the the {the} the"), ["the"]),
        (read_reply, element("text", "合计{金}额 RM{5}"), ["金", "RM5"]),
        (read_reply, f"<ordered_list>{element('list_item', '{Tea} 1.')}</ordered_list>", ["Tea"]),
        (
            read_reply,
            element(
                "otsl",
                element("caption", "A {long} caption")
                + "<fcel>a<lcel><nl><ucel><xcel><nl><fcel>{7}<fcel>7<nl>",
            ),
            ["7", "long"],
        ),
        (
            read_reply,
            "<|box_start|>{1 2} 3 4<|box_end|><|ref_start|>{text}<|ref_end|><|md_start|>text 1 {x}<|md_end|>",
            ["x"],
        ),
        (read_markdown_page, "{#} Title\n\n| a | b |\n|---|---|\n| 1 | {2} |\n\nlast {word}", ["2", "word"]),
        (read_lighton, "![text]({10},20,30,40) 10 {20}", ["20"]),
        (read_surya, '<div data-label="Text" data-bbox="{1} 2 3 4"><p>1 A&amp;{B} C</p></div>', ["A&B"]),
    ],
)
def test_words_are_rated_in_any_markup(read, marked, expected):
    assert [word for block in doubting(marked, read) for word in unsure_words(block)] == expected


def test_cuts_and_joins_keep_confidences_on_their_words():
    first, second = doubting(element("text", "one {two} three") + element("text", "{four} five"))
    assert unsure_words(concatenated([excerpt(first, 4, 8), second])) == ["two", "four"]


def test_outputs_show_unsure_words_and_the_store_keeps_them(parse, model, tmp_path, out):
    table = element("otsl", "<fcel>Tea<fcel>4 RN<nl>", (10, 100, 400, 200))
    model.script = lambda _: iter(
        [element("text", "Totel <b>due"), table, element("code", "x = Totel", (10, 300, 400, 400))]
    )
    model.doubts = {"Totel": 0.31, "RN": 0.5, "due": 0.95}
    save_pages(tmp_path / "a.png", 1)
    assert parse("a.png", "--no-checks") == 0
    assert parse("a.png", "--no-checks", "--json", "--html") == 0 and len(model.asked) == 1
    [page] = json.loads(written := (out / "a.json").read_text())["pages"]
    text, table, _ = page["blocks"]
    assert text["unsure"] == [{"start": 0, "end": 5, "confidence": 0.31}]
    assert table["unsure"] == [{"start": 6, "end": 8, "confidence": 0.5}] and table["text"][6:8] == "RN"
    assert table["cells"][1]["unsure"] == [{"start": 2, "end": 4, "confidence": 0.5}]
    assert "confidences" not in written and not page["findings"]
    report = (out / "a.html").read_text()
    assert report.count('<mark title="unsure: 31% confidence">Totel</mark>') == 2
    assert '50% confidence">RN</mark>' in report and "unsure of “RN”" in report
    assert (out / "a.md").read_text().startswith("Totel &lt;b>due\n\n| Tea | 4 RN |")


def test_replies_that_were_stored_without_confidences_are_not_asked_for_again(parse, model, tmp_path, out):
    assert parse(save_pages(tmp_path / "a.png", 1), "--no-checks") == 0
    with closing(sqlite3.connect(out / ".mmserve/pages.sqlite")) as db, db:
        page = json.loads(db.execute("SELECT page FROM replies").fetchone()[0])
        [reply] = page["replies"].values()
        del reply["confidences"]
        db.execute("UPDATE replies SET page = ?", [json.dumps(page).encode()])
    assert parse("a.png", "--no-checks", "--json") == 0 and len(model.asked) == 1
    [page] = json.loads((out / "a.json").read_text())["pages"]
    assert page["blocks"][0]["text"] == "shade 1" and page["findings"][0]["kind"] == "no_confidence"


@pytest.mark.parametrize("refusal", [None, 400])
def test_a_server_without_logprobs_is_read_and_the_page_says_so(parse, model, tmp_path, out, caplog, refusal):
    model.doubts = None
    model.script = lambda asked: refusal if refusal and "logprobs" in asked.body else name_the_shade(asked)
    save_pages(tmp_path / "a.tif", 1, 2, 3)
    assert parse("a.tif", "--json", "--html", "--no-checks", "--concurrency", 1) == 0
    assert len(model.asked) == 3 + bool(refusal) and "shade 3" in (out / "a.md").read_text()
    for page in json.loads((out / "a.json").read_text())["pages"]:
        assert page["status"] == "unverified" and [each["kind"] for each in page["findings"]] == [
            "no_confidence"
        ]
    assert "without logprobs" in (out / "a.html").read_text() and caplog.text.count("gives no logprobs") == 1


def test_a_trusted_text_layer_clears_the_words_that_it_confirms_or_corrects(replay, model, tmp_path):
    first, second = PROSE[0].split()[1:3]
    reply = doctag(*prose()).replace(f"{first} {second}", f"{first}qq {second} $x$", 1)
    model.doubts = {f"{first}qq": 0.1, PROSE[1].split()[2]: 0.2, "x": 0.3}
    scan = replay(write_scan(tmp_path / "scan.png", prose()), reply)
    assert [word["confidence"] for word in scan.blocks[0]["unsure"]][:2] == [0.1, 0.3] and scan.blocks[1][
        "unsure"
    ]
    first, *rest = replay(write_pdf(tmp_path / "a.pdf", prose()), reply).blocks
    assert first["corrections"] and not any("unsure" in block for block in rest)
    assert [first["text"][word["start"] : word["end"]] for word in first["unsure"]] == ["$x$"]
