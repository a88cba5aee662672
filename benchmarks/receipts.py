"""Scores `parse --json` on labelled scans: the words that were read, and how well the wrong ones are marked.

    python -m benchmarks.receipts LABELS OUT

LABELS holds NAME.json, with the lines of each scan under `blocks`. OUT holds parse's NAME.json, or NAME.txt from
another reader. A word is a run of letters and digits, in capitals, as the labels are.
"""

import argparse
import json
import re
from collections import Counter
from pathlib import Path

WORD = re.compile(r"[^\W_]+")


def words_of(path: Path) -> list[tuple[str, bool]]:
    """Each with whether it is marked as unsure."""
    if not path.exists():
        return [(word.upper(), False) for word in WORD.findall(path.with_suffix(".txt").read_text())]
    return [
        (
            word[0].upper(),
            any(span["start"] <= word.start() < span["end"] for span in block.get("unsure", [])),
        )
        for page in json.loads(path.read_text())["pages"]
        for block in page["blocks"]
        for word in WORD.finditer(block["text"])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("out", type=Path)
    arguments = parser.parse_args()
    counts: Counter[tuple[bool, bool]] = Counter()  # by whether a word is right, and whether it is marked
    num_printed = 0
    shares = []
    for path in sorted(arguments.labels.glob("*.json")):
        lines = (line["text"].upper() for line in json.loads(path.read_text())["blocks"])
        printed = Counter(word for line in lines for word in WORD.findall(line))
        left = printed.copy()
        for word, is_marked in words_of(arguments.out / path.name):
            counts[left[word] > 0, is_marked] += 1
            left[word] -= 1
        shares.append(1 - (+left).total() / printed.total())
        num_printed += printed.total()
        print(f"{path.stem} {shares[-1]:.3f}")
    right, wrong = (counts[is_right, False] + counts[is_right, True] for is_right in (True, False))
    print(f"read: {right / num_printed:.3f} of {num_printed} words, and {min(shares):.3f} on the worst")
    print(f"marked: {counts[False, True] / wrong:.3f} of {wrong} wrong words")
    print(f"marked: {counts[True, True] / right:.3f} of {right} right words")


if __name__ == "__main__":
    main()
