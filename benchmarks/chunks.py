"""Counts the chunks that have no content, or that hold a table's rows without their headers.

    mmserve parse SET -o OUT --chunks --chunk-size 500 && python -m benchmarks.chunks SET OUT

SET holds `NAME.pdf` and its labels, `NAME.json`, whose `tables` are lists of cells with `row`, `col`, `cols` and
`text`. A labelled table's header is its first row, with the second if the first has a cell that spans columns.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path
from typing import Any

from rapidfuzz.fuzz import partial_ratio

from mmserve.documents.text import fold

NOT_CONTENT = re.compile(r"(?m)^#+ .*|!\[.*\]\(.*\)|<!--.*-->|[\W_]")
TAG = re.compile(r"</?\w+[^>]*>")
MIN_MATCH = 90  # percent, since some labels have lost a ligature
MIN_ROW_CELLS = 3  # fewer could be those of another table


def lacks_headers(text: str, tables: list[list[dict[str, Any]]]) -> bool | None:
    """None if no labelled row is in it. A row may be in several tables, so any one's header will do."""
    text = TAG.sub("", text)
    lines = list(map(fold, text.splitlines()))
    verdicts = []
    for cells in tables:
        top = min(cell["row"] for cell in cells)
        start = top + 1 + any(cell["row"] == top and cell["cols"] > 1 and cell["col"] for cell in cells)
        rows: dict[int, list[str]] = {}
        for cell in sorted(cells, key=lambda cell: cell["col"]):
            rows.setdefault(cell["row"], []).append(cell["text"])
        body = (fold("".join(row)) for at, row in rows.items() if at >= start and len(row) >= MIN_ROW_CELLS)
        if any(row in lines for row in body if row):
            words = (word for cell in cells if cell["row"] < start for word in cell["text"].split())
            verdicts.append(
                any(partial_ratio(word, "".join(lines)) < MIN_MATCH for word in map(fold, words) if word)
            )
    return all(verdicts) if verdicts else None


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("set", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    counts: Counter[str] = Counter()
    for pdf in sorted(args.set.glob("*.pdf")):
        tables = json.loads(pdf.with_suffix(".json").read_text()).get("tables", [])
        for chunk in map(json.loads, (args.out / f"{pdf.stem}.chunks.jsonl").read_text().splitlines()):
            lacks = lacks_headers(chunk["text"], list(filter(None, tables)))
            faults = {"no content": not NOT_CONTENT.sub("", chunk["text"]), "without headers": bool(lacks)}
            counts.update({"chunks": 1, "with labelled rows": lacks is not None, **faults})
            if any(faults.values()):
                print(f"{pdf.stem}, chunk {chunk['index']}: {chunk['text'][:200]!r}")
    print(", ".join(f"{int(count)} {name}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
