"""How the CPU time of each stage grows with a document's pages, a table's links and a folder's files. No model runs.

    python -m benchmarks.scaling [--pages 200] [--links 100] [--files 1000]

Each document is also made at ten times that size. `--read auto` pays for draw, plan and an output; `--read model` pays
for draw, links and an output, here on the plan's own text with its links taken off. The folder holds tiny text
files. Its second run, with nothing changed, is timed in this process, so that Python's start does not count.
"""

import argparse
import gc
import io
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace
from PIL import Image
from pypdf import PdfWriter
from pypdf.annotations import Link
from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

from mmserve.cli.main import main as mmserve
from mmserve.documents.batch.inventory import Inventory
from mmserve.documents.batch.job import hash_of
from mmserve.documents.batch.records import DERIVATION_VERSION
from mmserve.documents.batch.sources import find_documents
from mmserve.documents.batch.store import open_store
from mmserve.documents.model import Block, Reading, Source
from mmserve.documents.options import ParseOptions
from mmserve.documents.parsed import ParsedDocument, ParsedPage
from mmserve.documents.plan.planner import plan_page
from mmserve.documents.render.writers import make_writer
from mmserve.documents.source.document import read_pages
from mmserve.documents.structure.links import add_links

OUTPUTS = ("markdown", "json", "html", "chunks", "docling")
FONT = {"/Type": "/Font", "/Subtype": "/Type1", "/BaseFont": "/Helvetica"}
CELL_WIDTH, CELL_HEIGHT, MARGIN = 60, 14, 40
T = TypeVar("T")


def add_table(writer: PdfWriter, rows: int, columns: int) -> None:
    """A page that is one ruled table, with a link in each cell under its header."""
    height = (rows + 1) * CELL_HEIGHT + 2 * MARGIN
    page = writer.add_blank_page(columns * CELL_WIDTH + 2 * MARGIN, height)
    number = len(writer.pages) - 1
    operators = []
    for index in range((rows + 1) * columns):
        row, column = divmod(index, columns)
        x, y = MARGIN + column * CELL_WIDTH, height - MARGIN - (row + 1) * CELL_HEIGHT
        text = f"Item {number * rows * columns + index}" if row else f"Column {chr(65 + column)}"
        operators.append(
            f"{x} {y} {CELL_WIDTH} {CELL_HEIGHT} re S BT /F 9 Tf {x + 3} {y + 4} Td ({text}) Tj ET"
        )
        if row:
            area = (x + 1, y + 1, x + CELL_WIDTH - 1, y + CELL_HEIGHT - 1)
            writer.add_annotation(number, Link(rect=area, url=f"https://example.org/{number}/{index}"))
    font = DictionaryObject({NameObject(key): NameObject(value) for key, value in FONT.items()})
    page[NameObject("/Resources")] = DictionaryObject(
        {NameObject("/Font"): DictionaryObject({NameObject("/F"): font})}
    )
    contents = DecodedStreamObject()
    contents.set_data("\n".join(operators).encode())
    page.replace_contents(contents)


def as_a_model_gives(block: Block) -> Block:
    cells = [replace(cell, links=[], box=None) for cell in block.cells]
    return replace(block, links=[], cells=cells, source=Source.MODEL)


def measure(path: Path, num_links: int) -> Counter[str]:
    """Nanoseconds by stage."""
    spent: Counter[str] = Counter()

    def timed(stage: str, call: Callable[[], T]) -> T:
        start = time.process_time_ns()
        result = call()
        spent[stage] += time.process_time_ns() - start
        return result

    documents = {"auto": ParsedDocument(), "model": ParsedDocument()}
    image = Image.new("RGB", (8, 8))  # drawing is counted once, by itself
    pages = read_pages(path)
    while page := timed("draw", partial(next, pages, None)):
        blocks = [
            block for region in timed("plan", partial(plan_page, page)) or [] for block in region.blocks
        ]
        read = list(map(as_a_model_gives, blocks))
        timed("links", partial(add_links, page.words, read))
        documents["auto"].append(ParsedPage(page.number, image, Reading(blocks)))
        documents["model"].append(ParsedPage(page.number, image, Reading(read)))
    for name, document in documents.items():
        if (found := document.markdown.count("https://")) != num_links:
            raise SystemExit(f"--read {name} gave {found} links of {num_links}")
        for kind in OUTPUTS:
            # Or an output would pay for collections among all the pages that this script holds.
            gc.collect()
            gc.freeze()
            timed(f"{kind}, {name}", partial(document.write, make_writer(kind, source=path.name)))
    return spent


def run(pages: int, rows: int, columns: int) -> Counter[str]:
    writer = PdfWriter()
    for _ in range(pages):
        add_table(writer, rows, columns)
    with tempfile.TemporaryDirectory() as folder:
        writer.write(path := Path(folder, "links.pdf"))
        return measure(path, pages * rows * columns)


def parse_folder(folder: Path) -> str:
    with redirect_stderr(io.StringIO()) as said:
        mmserve(["parse", str(folder / "in"), "-o", str(folder / "out")])
    return said.getvalue()


def make_parsed_folder(folder: Path, num_files: int) -> None:
    """One file is parsed, and its output and its record are copied for the rest, which spares minutes."""
    for number in range(num_files):
        path = folder / "in" / str(number // 100) / f"{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("A note.")
        if not number:
            parse_folder(folder)
    sources = find_documents([folder / "in"])
    with open_store(folder / "out") as store:
        record = store.written("0/0")
        inventory = Inventory(store)
        inputs = inventory.take_in(sources, dict.fromkeys(sources.documents, record.input_digest))
        settings = ["doctags", None, ParseOptions().request_options]
        with store.transaction():
            for known in inputs.values():
                (markdown := folder / "out" / f"{known.name}.md").parent.mkdir(exist_ok=True)
                markdown.write_text("A note.\n")
                recipe = hash_of(known.digest, [settings, "auto", known.source, DERIVATION_VERSION])
                digests = {f"{known.name}.md": record.digests["0/0.md"]}
                store.set_written(known.name, replace(record, recipe=recipe, digests=digests))
        store.mark_reported()


def rerun(num_files: int) -> Counter[str]:
    with tempfile.TemporaryDirectory() as folder:
        make_parsed_folder(Path(folder), num_files)
        gc.collect()
        start = time.process_time_ns()
        said = parse_folder(Path(folder))
        spent = time.process_time_ns() - start
    if f"{num_files} up to date" not in said or "torch" in sys.modules:
        raise SystemExit(f"the second run did more than check its files: {said[-300:]}")
    return Counter({"second run": spent})


def compare(title: str, small: Counter[str], large: Counter[str]) -> None:
    print(f"{title:34}{'CPU ms':>8}{'x 10':>10}{'ratio':>8}")
    for stage, nanoseconds in small.items():
        print(
            f"  {stage:32}{nanoseconds / 1e6:8.1f}{large[stage] / 1e6:10.1f}{large[stage] / nanoseconds:8.1f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--pages", type=int, default=200, help="0 leaves this document out")
    parser.add_argument("--links", type=int, default=100, help="a multiple of ten; 0 leaves this table out")
    parser.add_argument("--files", type=int, default=1000, help="0 leaves the folder out")
    args = parser.parse_args()
    if args.files:
        rerun(2)  # imports and caches
        compare(f"a folder of {args.files} files", rerun(args.files), rerun(10 * args.files))
    if args.links or args.pages:
        run(1, 3, 2)
    if args.links:
        compare(f"a table of {args.links} links", run(1, args.links // 10, 10), run(1, args.links, 10))
    if args.pages:
        compare(f"a table over {args.pages} pages", run(args.pages, 3, 2), run(10 * args.pages, 3, 2))


if __name__ == "__main__":
    main()
