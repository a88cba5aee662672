"""Scores `--schema` against public sets that people labelled. docs/fields.md says where they are.

python -m benchmarks.fields schema receipts > schema.json
mmserve parse SET -o out --schema schema.json
python -m benchmarks.fields score receipts SET out
"""

import argparse
import json
import re
from collections import Counter
from functools import partial
from pathlib import Path

from rapidfuzz import fuzz

from mmserve.documents.text import fold

NEAR = 90  # of 100: the same span, but for a misread letter or a slip in the label
TEXT, NUMBER, DATE = {"type": "string"}, {"type": "number"}, {"type": "string", "format": "date"}


def record(**properties):
    return {"type": "object", "properties": properties}


def rows(**properties):
    return {"type": "array", "items": record(**properties)}


def sroie(labels):
    return labels["fields"]


def invoice2data(labels):
    """Its labels name what each template finds, so a field that they lack is not scored."""
    own = labels[0]
    names = {"amount": "total", "amount_untaxed": "subtotal", "amount_tax": "tax", "date_due": "due_date"}
    expected = {names.get(name, name): value for name, value in own.items()}
    lines = [line for line in own.get("lines", []) if line.keys() & {"price", "price_unit"}]
    names = {"name": "description", "desc": "description", "qty": "quantity", "price_unit": "unit_price"}
    lines = [{names.get(name, name): value for name, value in line.items()} for line in lines]
    return {name: value for name, value in expected.items() if name != "lines"} | (
        {"lines": lines} if lines else {}
    )


def azure(labels):
    return labels.get("expected") or labels["0_expected"]


def shaped_like(value, name=""):
    """A schema with the labels' own names, and no descriptions."""
    if isinstance(value, dict):
        return record(**{key: shaped_like(each, key) for key, each in value.items()})
    if isinstance(value, list):
        return {"type": "array", "items": shaped_like(value[0])}
    if isinstance(value, bool):
        return {"type": "boolean"}
    if isinstance(value, int | float):
        return NUMBER
    return DATE if "date" in name or re.fullmatch(r"\d{4}-\d\d-\d\d", value or "") else TEXT


RECEIPT = record(company=TEXT, date=TEXT, address=TEXT, total=TEXT)
INVOICE = record(
    issuer=TEXT,
    invoice_number=TEXT,
    date=DATE,
    due_date=DATE,
    currency=TEXT,
    subtotal=NUMBER,
    tax=NUMBER,
    total=NUMBER,
    lines=rows(description=TEXT, quantity=NUMBER, unit_price=NUMBER),
)
# No receipt has these, so anything but null is wrong.
ABSENT = record(
    due_date=DATE,
    date_of_birth=DATE,
    iban=TEXT,
    policy_number=TEXT,
    purchase_order_number=TEXT,
    shipping_address=TEXT,
    patient_name=TEXT,
    interest_rate=NUMBER,
    shipping_cost=NUMBER,
    is_signed={"type": "boolean"},
)
SETS = {
    "receipts": (sroie, RECEIPT),
    "absent": (lambda labels: dict.fromkeys(ABSENT["properties"]), ABSENT),
    "invoice2data": (invoice2data, INVOICE),
    "azure": (azure, None),
}


def schema_of(kind, labels):
    expected, schema = SETS[kind]
    return schema or shaped_like(expected(json.loads(labels.read_bytes())))


def pairs(expected, got, path=""):
    """Each expected value with the evidence for it, which is None in a row that was not found."""
    if isinstance(expected, dict):
        for name, each in expected.items():
            if got is None or name in got:
                yield from pairs(each, got and got[name], f"{path}.{name}".lstrip("."))
    elif isinstance(expected, list):
        free = list(got or [])
        for each in expected:
            own = {name: value for name, value in each.items() if not got or name in got[0]}
            best = max(free, key=partial(num_right, own), default=None)
            free = [row for row in free if row is not best]
            yield from pairs(own, best, path + "[]")
        yield from ((path + "[]", None, {"value": "a row too many"}) for _ in free)
    elif got is None or "value" in got:
        yield path, expected, got


def num_right(expected, row):
    return sum(verdict(wanted, got) == "right" for _, wanted, got in pairs(expected, row))


def verdict(expected, got):
    value = got and got["value"]
    if value is None:
        return "right null" if expected is None else "missed"
    if expected is None:
        return "not null"
    if got.get("ambiguous"):
        return "ambiguous" if expected in got["readings"] else "wrong"
    if isinstance(value, int | float):
        return "right" if re.fullmatch(r"[-\d.]+", str(expected)) and value == float(expected) else "wrong"
    wanted, own = (fold(re.sub(r"^(RM|\$)", "", str(each))) for each in (expected, value))
    return (
        "right"
        if wanted == own
        else "near"
        if len(wanted) > 12 and fuzz.ratio(wanted, own) >= NEAR
        else "wrong"
    )


def leaves(fields):
    if isinstance(fields, dict) and "confidence" in fields and "text" in fields:
        yield fields
    else:
        for each in fields.values() if isinstance(fields, dict) else fields:
            yield from leaves(each)


def score(kind, labelled, out, *, verbose=False):
    counts = Counter()
    for path in sorted(out.glob("*.fields.json")):
        stem = path.name.removesuffix(".fields.json")
        fields = json.loads(path.read_bytes())["fields"]
        expected = SETS[kind][0](json.loads((labelled / f"{stem}.json").read_bytes()))
        for name, wanted, got in pairs(expected, fields):
            counts[said := verdict(wanted, got)] += 1
            if verbose and not said.startswith("right"):
                print(f"{stem} {name}: {said}: {got and got['value']!r} for {wanted!r}")
        markdown = fold((out / f"{stem}.md").read_text())
        words = [word for leaf in leaves(fields) for word in (leaf["text"] or "").split()]
        counts["invented words"] += sum(fold(word) not in markdown for word in words)
    return dict(sorted(counts.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("command", choices=("schema", "score"))
    parser.add_argument("kind", choices=SETS)
    parser.add_argument(
        "labels", type=Path, nargs="?", help="the set's folder; for azure's schema, one file of labels"
    )
    parser.add_argument("out", type=Path, nargs="?")
    parser.add_argument("-v", "--verbose", action="store_true", help="list what is not right")
    args = parser.parse_args()
    if args.command == "schema":
        print(json.dumps(schema_of(args.kind, args.labels), indent=2))
    else:
        print(score(args.kind, args.labels, args.out, verbose=args.verbose))


if __name__ == "__main__":
    main()
