"""`<stem>.fields.json`: the values in the schema's shape, and the same again with where each came from."""

import json
from typing import Any

from PIL.Image import Image

from mmserve.documents.boxes import enclosing
from mmserve.documents.fields.index import Index
from mmserve.documents.fields.lists import find_list
from mmserve.documents.fields.patterns import Patterns
from mmserve.documents.fields.reader import Found
from mmserve.documents.fields.records import Record, RecordSearch
from mmserve.documents.fields.schema import Field, parse_schema
from mmserve.documents.fields.search import Search
from mmserve.documents.fields.sheet import Sheet
from mmserve.documents.model import Reading

FIELDS_VERSION = 1
NOTHING = dict.fromkeys(("value", "text", "page", "box", "confidence"))


class FieldsWriter:
    """A value may be on any page, so all of the text comes at the end."""

    needs_images = True  # to find where the words of a scan lie

    def __init__(self, source: str, schema: str) -> None:
        """`schema` is JSON. Raises `BadOption`."""
        self._source = source
        self._patterns = Patterns()
        self._schema = parse_schema(schema, self._patterns)
        self._sheets: list[Sheet] = []
        self._problems: dict[int, list[str]] = {}

    def page(self, number: int, reading: Reading, image: Image | None) -> str:
        self._problems[number] = reading.problems
        self._sheets.append(Sheet(number, reading, image))
        return ""

    def finish(self) -> str:
        index = Index(self._sheets, self._schema)
        values, fields = fill(self._schema, find_scalars(self._schema, Search(index)), index)
        problems = [f"page {number}: {each}" for number, listed in self._problems.items() for each in listed]
        if self._patterns.has_run_out:
            problems.append("the schema's patterns took too long, so values may be missing; simplify them")
        result = {"version": FIELDS_VERSION, "source": self._source, "values": values, "fields": fields}
        return json.dumps(result | {"problems": problems}, ensure_ascii=False, indent=2) + "\n"


def find_scalars(schema: Field, search: Search) -> Record:
    found = {leaf: value for leaf in schema.leaves() if not leaf.items and (value := search.find(leaf))}
    # Two objects with the same properties, such as two drivers, cannot both own one labelled value.
    return {
        leaf: value
        for leaf, value in found.items()
        if not any(
            other.path[-1] == leaf.path[-1] and rival.spans == value.spans and rival.score > value.score
            for other, rival in found.items()
        )
    }


def fill(field: Field, record: Record, index: Index) -> tuple[Any, Any]:
    """The field's value, and the same with its evidence."""
    if field.properties:
        filled = {name: fill(each, record, index) for name, each in field.properties.items()}
        return {name: pair[0] for name, pair in filled.items()}, {
            name: pair[1] for name, pair in filled.items()
        }
    if items := field.items:
        records = (
            RecordSearch(field, index).find()
            if items.properties
            else [{items: each} for each in find_list(field, index)]
        )
        pairs = [fill(items, each, index) for each in records[: field.keywords.max_items]]
        return [pair[0] for pair in pairs], [pair[1] for pair in pairs]
    evidence = describe(record[field]) if field in record else NOTHING
    return evidence["value"], evidence


def describe(found: Found) -> dict[str, Any]:
    sheet = found.spans[0].phrase.sheet
    words = [word for span in found.spans for word in span.words]
    boxes = [word.box for word in words if word.box]
    confidences = [word.confidence for word in words if word.confidence is not None]
    is_ambiguous = len(found.readings) > 1
    evidence = {
        "value": found.text if is_ambiguous else found.readings[0],
        "text": found.text,
        "page": sheet.number,
        "box": enclosing(boxes).turned(-sheet.rotation).rounded() if boxes else None,
        "confidence": min(confidences, default=None),
    }
    if found.label:
        evidence["label"] = found.label.text
    return evidence | {"ambiguous": True, "readings": found.readings} if is_ambiguous else evidence
