"""`--schema`, from the command to its file."""

import json

import pytest

from mmserve import ParsedDocument, ParsedPage
from mmserve.documents.boxes import Box
from mmserve.documents.model import Block, Reading
from mmserve.documents.source.document import read_pages
from tests.documents.pdfs import SIDE, Text, write_pdf

SCHEMA = {"invoice_number": "string", "total": "number", "tip": "number"}
INVOICE = [
    Text("Thank you for mooring with us this season. Your account is set out below.", 50, 60),
    Text("Invoice No", 50, 100),
    Text("Berth", 250, 100),
    Text("H-2291", 50, 113),
    Text("North 4", 250, 113),
    Text("Total", 50, 200),
    Text("1,204.50", 400, 200),
]


def lies_at(box, drawn):
    return all(abs(SIDE * edge - other) < 5 for edge, other in zip(box, drawn, strict=True))


@pytest.fixture
def extract(parse, out, tmp_path):
    def run(path, schema):
        (tmp_path / "schema.json").write_text(json.dumps(schema), "utf-16")
        assert parse(path, "--read", "auto", *["--schema", "schema.json"] * bool(schema)) == 0
        return json.loads((out / f"{path.stem}.fields.json").read_text())

    return run


def test_the_file_has_each_value_with_its_place_and_follows_the_schema_and_the_input(
    extract, model, tmp_path
):
    path = write_pdf(tmp_path / "a.pdf", INVOICE)
    written = extract(path, SCHEMA)
    assert written["values"] == {"invoice_number": "H-2291", "total": 1204.5, "tip": None}
    total = written["fields"]["total"]
    assert (total["text"], total["label"], total["page"], total["confidence"]) == ("1,204.50", "Total", 1, 1)
    assert lies_at(total["box"], INVOICE[-1].box)
    assert extract(path, {"berth": "string"})["values"] == {"berth": "North 4"}
    write_pdf(path, [*INVOICE[:4], Text("South 9", 250, 113)])
    assert extract(path, None)["values"] == {"berth": "South 9"}
    assert not model.asked


def test_a_file_without_pages_has_values_without_boxes(extract, tmp_path):
    path = tmp_path / "fees.csv"
    path.write_text("Boat,Fee\nTern,40.50\nPetrel,12.00\n")
    rows = extract(path, {"fees": [{"boat": "string", "fee": "number"}]})["fields"]["fees"]
    assert [(row["boat"]["value"], row["fee"]["value"], row["fee"]["box"]) for row in rows] == [
        ("Tern", 40.5, None),
        ("Petrel", 12, None),
    ]


def test_a_bad_schema_is_refused_before_anything_is_read(parse, model, out, tmp_path, capsys):
    (tmp_path / "schema.json").write_text('{"total": {"type": "money"}}')
    assert parse(write_pdf(tmp_path / "a.pdf", INVOICE), "--schema", "schema.json") == 1
    assert "total has the type money" in capsys.readouterr().err
    assert not model.asked and not out.exists()


def test_a_value_of_a_turned_scan_has_the_box_of_its_own_ink(tmp_path):
    line = Text("Mooring fee for the season: 420.50", 50, 100)
    [drawn] = read_pages(write_pdf(tmp_path / "a.pdf", [line]))
    image = drawn.image.rotate(90, expand=True)
    block = Block("text", Box(*(edge / SIDE for edge in line.box)).turned(-90), line.text)
    page = ParsedPage(1, image, Reading(blocks=[block], rotation=90))
    found = ParsedDocument([page]).fields({"season_mooring_fee": "number"})["fields"]["season_mooring_fee"]
    assert found["value"] == 420.5
    assert lies_at(Box(*found["box"]).turned(90), [SIDE * edge for edge in drawn.words[-1].box])
