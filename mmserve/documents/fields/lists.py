"""The items of an array of plain values: a column, a list under its name, or a label's value split at commas."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby, takewhile

from mmserve.documents.fields.index import Index
from mmserve.documents.fields.labelled import MIN_SCORE, LabelSearch
from mmserve.documents.fields.phrases import Span
from mmserve.documents.fields.reader import Found, ValueReader
from mmserve.documents.fields.records import RecordSearch
from mmserve.documents.fields.schema import ANY_TEXT, Field
from mmserve.documents.fields.terms import words_of
from mmserve.documents.fields.wording import Wording, wordings
from mmserve.documents.text import BULLET, HAS_MARKER

PIECE = re.compile(r"(?:[^,;\u3001\uff0c\uff1b\u2022\u00b7]|(?<=\d),(?=\d))+")


def find_list(array: Field, index: Index) -> list[Found]:
    assert array.items
    column = [found for record in RecordSearch(array, index).find() for found in record.values()]
    for wording in wordings(replace(array.items, keywords=array.keywords)) + wordings(array.items):
        kind = next(iter(wordings(array.items)), wording).kind
        reader = ValueReader(array.items, kind, index.conventions)
        if not wording.needed and kind in ("email", "url", "iban", "date"):
            everywhere = [each for phrase in index.phrases for each in reader.typed(phrase.whole)]
            firsts = {each.text: each for each in reversed(everywhere)}
            return [each for each in everywhere if firsts[each.text] is each]
        for label, items in labelled_lists(wording, index):
            # "Ports" names a list, and "Port" heads a column of them.
            if column and not (label and wording.words <= set(words_of(label.text))):
                continue
            read = (
                reader.text(each) if reader.is_text else next(iter(reader.typed(each[0])), None)
                for each in items
            )
            if found := [replace(each, label=label) for each in read if each]:
                return found
    return column


def labelled_lists(wording: Wording, index: Index) -> Iterator[tuple[Span | None, list[list[Span]]]]:
    for label in index.labels_with(wording.terms):
        if label.stands_alone and wording.score(label) >= MIN_SCORE:
            after = (each for row in label.phrase.sheet.rows[label.phrase.row + 1 :] for each in row)
            own = (each for each in after if each.frame.right > label.phrase.frame.left)
            blocks = groupby(takewhile(lambda each: each.type == "list_item", own), lambda each: each.block)
            yield label.span, [without_marker([each.whole for each in lines]) for _, lines in blocks]
    for found in LabelSearch(index, wording, ValueReader(ANY_TEXT, "text", index.conventions)).candidates():
        if found.label and not found.label.phrase.is_column_header:
            pieces = [span.part(*piece.span()) for span in found.spans for piece in PIECE.finditer(span.text)]
            yield found.label, [[piece.stripped(" .")] for piece in pieces]


def without_marker(lines: list[Span]) -> list[Span]:
    opening = lines[0].text + " "
    marker = BULLET.match(opening) or HAS_MARKER.match(opening)
    return [line for line in (lines[0].part(marker.end() if marker else 0), *lines[1:]) if line.text] or lines
