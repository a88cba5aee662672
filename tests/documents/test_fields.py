"""`--schema`, from the command to its file."""

import json

from tests.documents.pdfs import Text, write_pdf

SCHEMA = {
    "type": "object",
    "properties": {
        "invoice_number": {"type": "string"},
        "total": {"type": "number"},
        "tip": {"type": "number"},
    },
}
INVOICE = [
    Text("Thank you for mooring with us this season. Your account is set out below.", 50, 60),
    Text("Invoice No: H-2291", 50, 100),
    Text("Total", 50, 200),
    Text("1,204.50", 400, 200),
]


def test_the_command_writes_each_value_with_its_place(parse, model, out, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), "utf-16")
    assert parse(write_pdf(tmp_path / "a.pdf", INVOICE), "--read", "auto", "--schema", "schema.json") == 0
    written = json.loads((out / "a.fields.json").read_text())
    assert written["values"] == {"invoice_number": "H-2291", "total": 1204.5, "tip": None}
    total = written["fields"]["total"]
    assert (total["text"], total["label"], total["page"], total["confidence"]) == ("1,204.50", "Total", 1, 1)
    assert all(abs(500 * edge - drawn) < 4 for edge, drawn in zip(total["box"], INVOICE[-1].box, strict=True))
    assert not model.asked
