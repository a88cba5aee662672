"""Which words a field gets, and what they are converted to. No page here needs drawing."""

import json
import random
from datetime import date
from decimal import Decimal
from enum import StrEnum

import jsonschema
import pydantic
import pytest
from babel.dates import format_date
from babel.numbers import format_decimal

import mmserve
from mmserve.documents.boxes import Box
from mmserve.documents.fields import patterns
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Cell, Reading, Source, WordConfidence, table_text

DATE = {"type": "string", "format": "date"}
RECEIPT = {"company": "string", "date": "string", "address": "string", "total": "string"}
LINES = {
    "items": [{"description": "string", "quantity": "integer", "unit_price": "number", "amount": "number"}]
}


def block(text):
    """As an Office file gives it. `|` parts a table's cells, and `# ` and `- ` start a heading and an item."""
    if "|" in text:
        rows = [line.split("|") for line in text.splitlines()]
        cells = [Cell(cell, at, column) for at, row in enumerate(rows) for column, cell in enumerate(row)]
        return Block("table", None, table_text(cells), cells=cells, source=Source.FILE)
    kind = {"# ": "heading", "- ": "list_item"}.get(text[:2], "text")
    return Block(kind, None, text if kind == "text" else text[2:], source=Source.FILE)


def document(*pages):
    readings = (
        Reading(blocks=[block(each) if isinstance(each, str) else each for each in page]) for page in pages
    )
    return mmserve.ParsedDocument(mmserve.ParsedPage(at + 1, None, each) for at, each in enumerate(readings))


def values(schema, *blocks):
    return document(blocks).fields(schema)["values"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (
            "Tern & Petrel Ltd (04471920)\n12 Quay Street,\nOban PA34 4LW\nTel: 01631 555 210\n07/03/24 14:02\n"
            "Total qty 3\nSubtotal 10.00\nVAT 20% 2.00\nTotal 12.00\nCash 20.00\nChange 8.00\nTotal VAT 2.00",
            ["Tern & Petrel Ltd", "07/03/24", "12 Quay Street, Oban PA34 4LW", "12.00"],
        ),
        (
            "Welcome to Harbour Street Cafe\n410 Alder Ave\nDenver, CO 80202\nGUEST CHECK 41\nExpires: 1/1/2026\n"
            "Date: Mar 3, 2024\nTotal $14.66\nRounding -0.01\nTotal $14.65\nTotal savings $30.00",
            ["Harbour Street Cafe", "Mar 3, 2024", "410 Alder Ave Denver, CO 80202", "14.65"],
        ),
        (
            "KEDAI BUKU\nCO. (M) SDN.BHD.\nCo. No: 12345-X\nNO: 5, JALAN LAUT 2, 41000 KLANG TEL 03-5550 1234\n"
            "T0TAL\nCASH\nCHANGE\n7.40\n10.00\n2.60",
            ["KEDAI BUKU CO. (M) SDN.BHD.", None, "NO: 5, JALAN LAUT 2, 41000 KLANG", "7.40"],
        ),
        (
            "Nordlicht Bäckerei\nHafenstraße 9, 24103 Kiel\nDatum 14. März 2024\nSumme EUR 1.204,50",
            ["Nordlicht Bäckerei", "14. März 2024", "Hafenstraße 9, 24103 Kiel", "1.204,50"],
        ),
        (
            "海港贸易有限公司\n上海市浦东新区港城路88号\n开票日期\uff1a2024年3月5日\n价税合计\uff1a¥113.00",
            ["海港贸易有限公司", "2024年3月5日", "上海市浦东新区港城路88号", "113.00"],
        ),
        (
            "Minutes\nThe board met in the harbour office at 9 on 3 May 2021, and a total of 12 members came to it.\n"
            "2021 Harbour Report\nA Year Afloat\nTotal berths 40\n"
            "Due date: 4 June 2021\nCompany No: 4471920\nEmail address: clerk@example.org",
            [None, None, None, None],
        ),
    ],
)
def test_a_receipt_needs_no_labels_and_other_pages_give_nothing(lines, expected):
    assert list(values(RECEIPT, lines).values()) == expected


@pytest.mark.parametrize(
    ("name", "schema", "text", "expected"),
    [
        ("invoiceNumber", "string", "Rechnungsnr.|R-2291/b\nKundennr.|88", "R-2291/b"),
        ("invoice_number", "string", "Order No: 7 Tax No: 99", None),
        ("invoice_number", "string", "Customer|Invoice No|Due date\nAnn Lee|A-17|1 May 2024", "A-17"),
        ("cashier", "string", "Cashier: Ann Lee Order No: 7", "Ann Lee"),
        ("cashier", "string", "Cashier:|Table:\n|4", None),
        ("due_date", DATE, "Date: 1 May 2024", None),
        ("due_date", DATE, "Due date: on receipt", None),
        ("due_date", "string", "Due date: on receipt", "on receipt"),
        ("date", DATE, ("5 May 2024", "Date|Fee\n1 May 2024|4\n2 May 2024|5"), "2024-05-05"),
        ("amount", "number", "Tax amount 2.00\nTotal 12.00", 12),
        ("sales", "number", "Sales tax 2.00\nSales 12.00", 12),
        ("seller", "string", "To: Ann Lee\nFrom: Bo Berg", "Bo Berg"),
        (
            "effective_date",
            DATE,
            "This lease of the north pier is effective from 5th April 2023 on.",
            "2023-04-05",
        ),
        ("order_date", DATE, ("# Purchase Order", "Date: 1 May 2024"), "2024-05-01"),
        (
            "issued",
            {"type": "string", "format": "date-time"},
            "Issued: 1 May 2024 2:05 PM",
            "2024-05-01T14:05:00",
        ),
        ("tax", "number", "VAT No 123456\nTotal excl. VAT 10.00\nVAT 20% 2.00", 2),
        ("tax", "number", "VAT 20%", None),
        ("tax_rate", "number", "VAT (20%) 2.00", 20),
        ("net_income", "number", "Gross income|9,000.00\nNet income|(1,204.50)", -1204.5),
        ("revenue", "number", "Revenue: $1.2 million", 1_200_000),
        ("rooms", "integer", "Room charges: 120", None),
        ("nights", "integer", "Nights: 2.5", None),
        ("nights", {"type": "integer", "maximum": 30}, "Nights: 45", None),
        ("f1", {"type": "string", "description": 'The box marked "Berth".'}, "Berth: North 4", "North 4"),
        ("name", {"type": "string", "description": "The store's name"}, "Tern Ltd\nTotal 3.00", "Tern Ltd"),
        ("code", {"type": "string", "pattern": r"^[A-Z]\d{3}$"}, "Code: see B204 below", "B204"),
        ("phone", "string", "Fax: 01631 555 211 Tel: +44 1631 555 210", "+44 1631 555 210"),
        ("currency", "string", "Total 12,00 €", "EUR"),
        (
            "iban",
            "string",
            "Ref OR18032202170428\nPay to GB82 WEST 1234 5698 7654 32",
            "GB82 WEST 1234 5698 7654 32",
        ),
        ("is_homeowner", "boolean", "Homeowner|No", False),
        ("has_dog", "boolean", "☐ Cat ☒ Dog", True),
        ("has_cat", "boolean", "☐ Cat ☒ Dog", False),
        ("is_paid", "boolean", "Total 12.00", None),
        ("payment_method", {"enum": ["cash", "card", "credit_card"]}, "Paid by Credit Card", "credit_card"),
        ("payment_method", {"enum": ["cash", "card"]}, "Payment method: ☐ Cash ☒ Card", "card"),
        ("payment_method", {"enum": ["cash", "card"]}, "Payment method: Cheque\nNo cash refunds", None),
        ("payment_method", {"enum": ["cash", "card"]}, "We take cash\nand card", None),
        ("title", "string", ("# Tides of 2024", "Some prose."), "Tides of 2024"),
        ("skills", ["string"], "Skills: knots, charts; radio", ["knots", "charts", "radio"]),
        (
            "skills",
            ["string"],
            ("# Skills", "- Knots, all kinds", "- Charts", "# Jobs", "- Pilot"),
            ["Knots, all kinds", "Charts"],
        ),
        ("ports", ["string"], "Port|Fee\nOban|4\nMull|5", ["Oban", "Mull"]),
        (
            "emails",
            ["string"],
            "Write to a@example.org or b@example.org.",
            ["a@example.org", "b@example.org"],
        ),
        ("skills", ["string"], "Total 12.00", []),
    ],
)
def test_a_field_gets_its_own_value_or_none(name, schema, text, expected):
    assert values({name: schema}, *([text] if isinstance(text, str) else text)) == {name: expected}


def test_numbers_and_dates_are_read_as_their_countries_write_them():
    chance = random.Random(0)
    for locale in "en_US", "en_GB", "en_IN", "de_DE", "de_CH", "fr_FR", "es_ES", "nl_NL", "zh_CN":
        for form in "short", "medium", "long":
            amount = Decimal(chance.randrange(-(10**9), 10**9)) / 100
            day = date(chance.randrange(2000, 2030), chance.randrange(1, 13), chance.randrange(1, 13))
            known = format_date(date(2031, 12, 31), form, locale)
            printed = format_decimal(amount, "#,##,##0.00" if locale == "en_IN" else "#,##0.00", locale)
            text = f"Fee: {printed}\nStart: {format_date(day, form, locale)}\nEnd: {known}"
            assert values({"fee": "number", "start": DATE}, text) == {
                "fee": float(amount),
                "start": str(day),
            }, text


@pytest.mark.parametrize(
    ("schema", "words", "readings", "evidence", "settled"),
    [
        (DATE, "03/04/2024", ["2024-03-04", "2024-04-03"], "Due: 25/04/2024", "2024-04-03"),
        (DATE, "03/04/2024", ["2024-03-04", "2024-04-03"], "Due: 04/25/2024", "2024-03-04"),
        ("number", "1,250", [1.25, 1250], "Fee: 9,95", 1.25),
        ("number", "1.250", [1.25, 1250], "Fee: 9,95", 1250),
    ],
)
def test_an_ambiguous_value_keeps_its_words_unless_others_settle_it(
    schema, words, readings, evidence, settled
):
    found = document([f"Weighed: {words}"]).fields({"weighed": schema})["fields"]["weighed"]
    assert (found["value"], found["ambiguous"], found["readings"]) == (words, True, readings)
    assert values({"weighed": schema}, f"Weighed: {words}", evidence) == {"weighed": settled}


ROPE = {"description": "Rope, 10 mm", "quantity": 2, "unit_price": 1.5, "amount": 3}
BUOY = {"description": "Buoy", "quantity": 1, "unit_price": 20, "amount": 20}


@pytest.mark.parametrize(
    "text",
    [
        "Pos|Bezeichnung|Menge|Einzelpreis|Gesamt\n1|Rope, 10 mm|2 Stk|1,50|3,00\n2|Buoy|1|20,00|20,00\n|Summe|||23,00",
        "Item Qty Price Amount\nRope, 10 mm 2 1.50 3.00 S\nBuoy\n1 x 20.00 20.00\nSubtotal 23.00\nCash 30.00",
        "Qty Description Unit price Total\n2 Rope, 10 mm $1.50 $3.00\n1 Buoy $20.00 $20.00\nTotal $23.00",
    ],
)
def test_an_array_is_the_rows_under_its_header(text):
    assert values(LINES, "Code|Meaning\nS|standard", text) == {"items": [ROPE, BUOY]}


def test_lines_without_a_header_count_only_if_they_add_up():
    schema = {"items": [{"name": "string", "price": "number"}]}
    lines = "Points 9.00\nRope 3.00\nBuoy 20.00\nTotal {}"
    assert values(schema, lines.format("23.00"))["items"] == [
        {"name": "Rope", "price": 3},
        {"name": "Buoy", "price": 20},
    ]
    assert values(schema, lines.format("24.00"))["items"] == []


def test_a_table_goes_on_over_pages_and_each_value_has_its_own():
    header = "Description|Qty|Unit price|Amount\n"
    result = document([header + "Rope, 10 mm|2|1.50|3.00"], [header + "Buoy|1|20.00|20.00"]).fields(LINES)
    assert result["values"] == {"items": [ROPE, BUOY]}
    assert [(row["amount"]["page"], row["amount"]["box"]) for row in result["fields"]["items"]] == [
        (1, None),
        (2, None),
    ]


def test_a_statement_has_dates_and_empty_cells():
    table = "Date|Details|Debit|Credit|Balance\n13/01/2024|Fuel|40.00||60.00\n02/02/2024|Fares||15.50|75.50"
    schema = {
        "transactions": [{"date": DATE, "description": "string", "debit": "number", "credit": "number"}]
    }
    assert values(schema, table)["transactions"] == [
        {"date": "2024-01-13", "description": "Fuel", "debit": 40, "credit": None},
        {"date": "2024-02-02", "description": "Fares", "debit": None, "credit": 15.5},
    ]


class Status(StrEnum):
    PAID = "paid"
    OVERDUE = "overdue"


class Address(pydantic.BaseModel):
    street: str
    city: str
    postal_code: str


class Party(pydantic.BaseModel):
    name: str
    address: Address
    email: str | None = "nobody@example.org"


class Money(pydantic.BaseModel):
    amount: Decimal
    currency: str


class Invoice(pydantic.BaseModel):
    vendor: Party
    customer: Party
    issued_on: date
    status: Status
    total: Money


def test_a_pydantic_model_is_filled_with_values_that_it_accepts():
    page = [
        "Tern & Petrel Ltd\n12 Quay Street\nOban PA34 4LW",
        "Bill to:\nAnn Lee\n4 Alder Ave\nDenver, CO 80202\nann@example.org",
        "Issue date|1 May 2024\nStatus|Overdue\nSubtotal|£10.00\nTotal|£12.00",
    ]
    found = values(Invoice, *page)
    jsonschema.validate(found, Invoice.model_json_schema())
    assert found == {
        "vendor": {
            "name": "Tern & Petrel Ltd",
            "address": {"street": "12 Quay Street", "city": "Oban", "postal_code": "PA34 4LW"},
            "email": None,
        },
        "customer": {
            "name": "Ann Lee",
            "address": {"street": "4 Alder Ave", "city": "Denver", "postal_code": "80202"},
            "email": "ann@example.org",
        },
        "issued_on": "2024-05-01",
        "status": "overdue",
        "total": {"amount": 12, "currency": "GBP"},
    }


def test_objects_with_the_same_properties_keep_to_their_own_headings():
    person = {"type": "object", "properties": {"name": {}, "age": {"type": "integer"}}}
    schema = {"properties": dict.fromkeys(("skipper", "mate", "cook"), person)}
    assert values(schema, "# Mate", "Name: Bo\nAge: 31", "# Skipper", "Name: Ann\nAge: 54") == {
        "skipper": {"name": "Ann", "age": 54},
        "mate": {"name": "Bo", "age": 31},
        "cook": {"name": None, "age": None},
    }


def test_a_value_is_as_sure_as_its_least_sure_word_and_a_failed_page_is_named():
    rated = [WordConfidence(0, 6, 0.1), WordConfidence(7, 10, 0.9), WordConfidence(11, 14, 0.4)]
    box = Box(0.1, 0.1, 0.5, 0.2)
    parsed = document(
        [Block("text", box, "Guest: Ann Lee", confidences=rated)], [Block("text", box, "Room: 4")], []
    )
    parsed[2].reading.findings.append(Finding(Kind.NOT_DRAWN, values={"reason": "it is torn", "fault": ""}))
    result = parsed.fields({"guest": "string", "room": "integer"})
    assert [each["confidence"] for each in result["fields"].values()] == [0.4, None]
    assert [problem[:7] for problem in result["problems"]] == ["page 3:"]


WORDS = [
    "Total",
    "Date:",
    "Bill to",
    "12.50",
    "1,000",
    "(3.00)",
    "03/04/05",
    "Ltd",
    "Street",
    "80202",
    "Qty",
    "Item",
    "Price",
    ":",
    "#",
    "(",
    "☒",
    "€",
    "20%",
    "合计",
    "No.",
    "Change",
    "&",
    ",",
    "-",
]


def test_every_value_is_words_of_the_document_whatever_they_are():
    chance = random.Random(0)
    schema = Invoice.model_json_schema()
    schema["properties"] |= (
        RECEIPT | LINES | {"tax_rate": "number", "is_paid": "boolean", "prices": ["number"], "title": {}}
    )

    def texts(fields):
        if "confidence" in fields:
            return [fields["text"] or ""]
        return [
            text for each in (fields.values() if isinstance(fields, dict) else fields) for text in texts(each)
        ]

    found = []
    for _ in range(20):
        page = [
            "".join(chance.choice(WORDS) + chance.choice(gaps) for _ in range(25))
            for gaps in ("   \n", "  |\n")
        ]
        found += (
            own := [word for text in texts(document(page).fields(schema)["fields"]) for word in text.split()]
        )
        assert all(word in "".join("".join(page).replace("|", "").split()) for word in own)
    assert len(found) > 50


@pytest.mark.parametrize(
    "schema",
    [
        {
            "type": "json_schema",
            "json_schema": {"name": "x", "schema": {"properties": {"fee": {"type": "number"}}}},
        },
        {"type": "object", "properties": {"fee": {"type": ["string", "number", "null"]}}},
        {"allOf": [{"$ref": "#/definitions/a~1b"}], "definitions": {"a/b": {"properties": {"fee": "float"}}}},
        json.dumps({"fee": {"type": "number", "minimum": 0, "exclusiveMinimum": True}}),
    ],
)
def test_schemas_as_people_write_them(schema):
    assert values(schema, "Fee: 4.50") == {"fee": 4.5}


DOUBLING = {f"a{n}": {"allOf": [{"$ref": f"#/$defs/a{n + 1}"}] * 2} for n in range(15)} | {"a15": {}}


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        ('{"fee": }', "not JSON"),
        ("missing.json", "cannot be read"),
        (7, "give a dictionary"),
        ({"type": "object"}, "names no properties"),
        ({"type": "string"} | {"$schema": ""}, "names no fields"),
        ({"fee": {"type": "money"}}, "fee has the type money"),
        ({"fee": {"minimum": "low"}}, "fee has a keyword of the wrong type"),
        ({"fee": {"pattern": "("}}, "not a regular expression"),
        ({"fee": {"pattern": "((a{999}){999}){999}"}}, "repeats too much"),
        ({"fee": {"pattern": "(a{0000000000000999}){99999}"}}, "repeats too much"),
        ({"fee": {"pattern": "(?x)a{9 999}"}}, "the flag x"),
        ({"fee": {"$ref": "other.json"}}, "points outside the schema"),
        ({"fee": {"$ref": "#/$defs/Fee"}}, "where there is no schema"),
        ({"properties": {"child": {"$ref": "#"}}}, "holds itself"),
        ({"$defs": DOUBLING, "$ref": "#/$defs/a0"}, "holds itself"),
        ({"fee": {"anyOf": [{"type": "number"}, {"type": "array"}]}}, "several shapes"),
        ({"fee": {"not": {}}}, "uses `not`"),
        ({"rows": [{"tags": ["string"]}]}, "rows.tags is an array within an array"),
        ({f"f{n}": "string" for n in range(501)}, "more than 500 fields"),
    ],
)
def test_a_schema_that_cannot_work_is_refused_with_the_reason(schema, reason):
    with pytest.raises(mmserve.DocumentError, match=reason):
        values(schema, "Fee: 4.50")


def test_all_patterns_share_their_limits(monkeypatch):
    monkeypatch.setattr(patterns, "MAX_SECONDS", 0.05)
    monkeypatch.setattr(patterns, "MAX_SIZE", 100)
    schema = {"code": {"type": "string", "pattern": "^(a|aa)+$"}}
    found = document(["Code: " + "a" * 60 + "b", "Code: aa"]).fields(schema)
    assert found["values"] == {"code": None} and "patterns took too long" in found["problems"][0]
    assert values(schema, "Code: aa") == {"code": "aa"}
    with pytest.raises(mmserve.DocumentError, match="pattern of b repeats too much"):
        values({name: {"type": "string", "pattern": name + "{15}"} for name in "ab"})
