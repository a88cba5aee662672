"""How well words are placed on their ink, judged by boxes that others made.

    python -m benchmarks.placement FOLDER [--every N] [--tilt DEGREES] [--lose SHARE]

NAME.pdf is born digital. It is drawn, its blocks are given without their words' places, and the file's own boxes judge.
NAME.jpg has labelled lines in NAME.json. Each eight of them are given as one paragraph, and their boxes judge.
"""

import argparse
import json
import random
import time
from collections import Counter, defaultdict
from pathlib import Path

from msgspec.structs import replace
from PIL import Image

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.model import Block
from mmserve.documents.placement import place_words
from mmserve.documents.plan.planner import plan_page
from mmserve.documents.source.document import read_pages
from mmserve.documents.source.scan.tilt import Tilt
from mmserve.documents.source.upright import turn_upright

LINES_PER_BLOCK = 8


def digital_blocks(path):
    """Each with the true boxes of a word of its text. A word that the file has in several pieces is not judged."""
    page, _ = turn_upright(next(read_pages(path)))
    for region in plan_page(page) or []:
        for block in region.blocks:
            if block.type == "figure" or not block.box:
                continue
            own = [word for word in page.words if block.box.holds_centre_of(word.box)]
            cells = [cell for cell in block.cells if cell.box]
            block.cells = [replace(cell, box=None) for cell in block.cells]

            def truth(text, start, own=own, cells=cells, block=block):
                boxes = [word.box for word in own if word.text == text]
                if cells and len(cells) == len(block.cells):
                    cell = cells[min(sum(map(block.text[:start].count, "\t\n")), len(cells) - 1)]
                    boxes = [box for box in boxes if cell.box.holds_centre_of(box)]
                return boxes

            yield page.image, block, truth


def labelled_blocks(path):
    image = Image.open(path).convert("RGB")
    lines = json.loads(path.with_suffix(".json").read_text())["blocks"]
    rows = []
    for line in sorted(lines, key=lambda line: line["box"][1] + line["box"][3]):
        box = Box(0, 0, *image.size).inner(Box(*line["box"]))
        if not (rows and rows[-1][0][0].shared_height(box) > box.height / 2):
            rows.append([])
        rows[-1].append((box, line["text"]))
    for at in range(0, len(rows), LINES_PER_BLOCK):
        own = [line for row in rows[at : at + LINES_PER_BLOCK] for line in sorted(row)]
        boxes = [box for box, text in own for _ in f"{text} "]
        block = Block("text", enclosing(boxes), " ".join(text for _, text in own))
        yield image, block, lambda text, start, boxes=boxes: [boxes[start]]


def judge(image, block, truth, args, counts):
    tilted = image.rotate(-args.tilt, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    move = Tilt(degrees=args.tilt, given_size=tilted.size, level_size=image.size).as_given
    block.box = move(block.box)
    if args.lose and not block.cells:
        draw = random.Random(block.text).random
        block.text = " ".join(
            " " * len(word) if draw() < args.lose else word for word in block.text.split(" ")
        )
    started = time.process_time()
    placed = place_words(tilted, block)
    counts["seconds"] += time.process_time() - started
    for word in placed:
        if boxes := [move(box) for box in truth(block.text[word.start : word.end], word.start)]:
            counts["words"] += 1
            counts["centred"] += any(box.holds_centre_of(word.box) for box in boxes)
            counts["close"] += any(
                box.holds_centre_of(word.box)
                and box.shared_width(word.box) > 0.7 * max(box.width, word.box.width)
                for box in boxes
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--every", type=int, default=1)
    parser.add_argument("--tilt", type=float, default=0)
    parser.add_argument("--lose", type=float, default=0, help="share of words left out of the reading")
    args = parser.parse_args()
    totals = defaultdict(Counter)
    for path in sorted([*args.folder.glob("*.pdf"), *args.folder.glob("*.jpg")])[:: args.every]:
        for image, block, truth in (digital_blocks if path.suffix == ".pdf" else labelled_blocks)(path):
            kind = "labelled lines" if path.suffix == ".jpg" else "tables" if block.cells else "text"
            judge(image, block, truth, args, totals[kind])
    for kind, counts in totals.items():
        words = counts["words"]
        close = "" if kind == "labelled lines" else f", {counts['close'] / words:.1%} share 70% of its width"
        print(
            f"{kind}: of {words:,} words, {counts['centred'] / words:.1%} have their centre in the true box{close}; "
            f"{1000 * counts['seconds'] / words:.2f} ms of CPU a word"
        )


if __name__ == "__main__":
    main()
