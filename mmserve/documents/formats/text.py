"""Plain text and CSV."""

import csv
import io
import re
from collections import Counter
from itertools import islice

from mmserve.documents.formats.content import plain
from mmserve.documents.formats.sheets import sheet_blocks
from mmserve.documents.model import Block, Cell
from mmserve.errors import BadDocument

ITEM = re.compile(r"(\s*)(?:[-*•]\s+|(?=\d{1,3}[.)]\s+\S))")
COLUMN_GAP = re.compile(r"[^\s.:?!](?: {3,}|\t+)\S")
WRAP_WIDTHS = range(50, 121)
DELIMITERS = "\t;|,"  # of two that fit equally, the earlier is less likely to be part of a value
SEPARATOR_LINE = re.compile(r'"?sep=(.)"?\r?\n')  # which Excel obeys
SAMPLE_ROWS = 200
END = "\x00"  # a last row, which a quotation that is never closed would swallow


def paragraph_blocks(lines: list[str]) -> list[Block]:
    """A line goes on from the one before only if that had no room for its first word."""
    if len(lines) > 1 and sum(bool(COLUMN_GAP.search(line)) for line in lines) > len(lines) / 2:
        return [plain("code", "\n".join(lines))]
    width = max(map(len, lines))
    blocks: list[Block] = []
    indents: list[int] = []  # of the open list items
    for before, line in zip(["", *lines], lines, strict=False):
        if item := ITEM.match(line):
            indents = [*(indent for indent in indents if indent < len(item[1])), len(item[1])]
            blocks.append(plain("list_item", line[item.end() :], depth=len(indents) - 1))
        elif (indents and line[0].isspace()) or (
            before and width in WRAP_WIDTHS and len(before) + len(line.split()[0]) >= 0.9 * width
        ):
            blocks[-1].text += "\n" + line.strip()
        else:
            indents = []
            blocks.append(plain("text", line.strip()))
    return blocks


def text_blocks(text: str) -> list[Block]:
    text = "\n".join(line.rstrip() for line in text.splitlines())
    paragraphs = re.findall(r".+(?:\n.+)*", text)
    return [block for each in paragraphs for block in paragraph_blocks(each.split("\n"))]


def find_delimiter(text: str) -> str:
    """The one that gives the most rows the same number of values. `csv.Sniffer` fails on a title or a short row."""

    def regularity(delimiter: str) -> float:
        rows = islice(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter), SAMPLE_ROWS)
        widths = [len(row) for row in rows if row]
        count = max(Counter(width for width in widths if width > 1).values(), default=0)
        return count if count > 1 or len(widths) < 3 else 0

    return best if regularity(best := max(DELIMITERS, key=regularity)) else ","


def csv_blocks(text: str) -> list[Block]:
    """Each value stays as it is written, so no date or number can be misread."""
    csv.field_size_limit(2**31 - 1)
    stated = SEPARATOR_LINE.match(text)
    delimiter = stated[1] if stated else find_delimiter(text)
    lines = io.StringIO(f"{text[stated.end() if stated else 0 :]}\n{END}", newline="")
    *rows, last = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    if last != [END]:
        raise BadDocument(
            f'row {len(rows) + 1} opens a quotation (") that is never closed; close or remove it'
        )
    return sheet_blocks(
        [
            Cell("\n".join(value.strip().replace("\t", " ").splitlines()), row, column)
            for row, values in enumerate(rows)
            for column, value in enumerate(values)
            if value.strip()
        ]
    )
