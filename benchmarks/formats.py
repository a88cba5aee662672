"""Office and text files through `mmserve parse`, against markitdown: what each reads, and how long each takes.

    python -m benchmarks.formats compare FOLDER --peer PYTHON
    python -m benchmarks.formats time FOLDER --peer PYTHON --count 1000

PYTHON is that of an environment with markitdown[docx,pptx,xlsx,xls,outlook]. No model runs: a stand-in answers
each picture of print with nothing.
"""

import argparse
import json
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter, defaultdict
from itertools import cycle, islice
from pathlib import Path

from markdown_it import MarkdownIt
from selectolax.lexbor import LexborHTMLParser

from mmserve.documents.formats.endings import Format, format_by_ending
from mmserve.documents.formats.libreoffice import CONVERSIONS
from tests.support.scripted import scripted_server

PEER = """
import sys, pathlib, onnxruntime
onnxruntime.disable_telemetry_events()
from markitdown import MarkItDown
converter = MarkItDown()
for path in sorted(pathlib.Path(sys.argv[1]).iterdir()):
    try:
        pathlib.Path(sys.argv[2], path.stem + ".md").write_text(converter.convert_local(path).markdown)
    except Exception:
        pass
"""
NO_TELEMETRY = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}
# What markitdown writes for an empty cell, and around a slide's notes and charts.
FILLERS = re.compile(r"\bNaN\b|\bNaT\b|Unnamed: \d+|### (Notes:|Chart:?)")
WORD = re.compile(r"[^\W_]+")


def timed(command):
    """Its wall time, the CPU time of it and its children, and its messages."""
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    done = subprocess.run(command, env=os.environ | NO_TELEMETRY, capture_output=True, text=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    return time.perf_counter() - start, cpu, done.stderr


def run_ours(inputs, out, *flags):
    with scripted_server() as model:
        model.script = lambda asked: "<doctag></doctag>"
        return timed(
            [sys.executable, "-m", "mmserve", "parse", inputs, "-o", out, "--url", model.url, *flags]
        )


def run_peer(python, inputs, out):
    out.mkdir()
    return timed([python, "-c", PEER, inputs, out])


def gather(files, folder):
    """Copies with stems of their own, by stem."""
    folder.mkdir()
    stems = {f"{index:04}": file for index, file in enumerate(files)}
    for stem, file in stems.items():
        shutil.copy(file, folder / (stem + file.suffix))
    return stems


def shown(path):
    """The words and the table cells that a viewer shows of a Markdown file."""
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tree = LexborHTMLParser(parser.render(FILLERS.sub("", path.read_text())).replace("<br>", " "))
    words = Counter(WORD.findall(tree.body.text(separator=" ").lower()))
    cells = Counter("".join(WORD.findall(cell.text().lower())) for cell in tree.css("td, th"))
    del cells[""]
    return words, cells


def compare(files, peer, work):
    stems = gather(files, work / "in")
    *_, messages = run_ours(work / "in", work / "ours", "--no-checks")
    run_peer(peer, work / "in", work / "peer")
    totals = defaultdict(Counter)
    for stem, file in stems.items():
        total = totals[file.suffix]
        ours, theirs = (work / side / f"{stem}.md" for side in ("ours", "peer"))
        total.update(files=1, ours=ours.exists(), peer=theirs.exists())
        if not ours.exists():
            print(file.name, *(line for line in messages.splitlines() if stem in line))
        elif theirs.exists():
            for name, own, other in zip(("words", "cells"), shown(ours), shown(theirs), strict=True):
                total.update(
                    {f"our {name}": own.total(), name: other.total(), f"same {name}": (own & other).total()}
                )
                if (lacking := other - own).total() > 0.02 * other.total():
                    sample = [each[:24] for each, _ in lacking.most_common(8)]
                    print(
                        f"{file.name}: lacks {lacking.total()} of the peer's {other.total()} {name}: {sample}"
                    )
    print("\nending  files  read: ours, peer   words: ours, peer, in both   cells: ours, peer, in both")
    for ending, total in sorted(totals.items()):
        names = (
            "files",
            "ours",
            "peer",
            "our words",
            "words",
            "same words",
            "our cells",
            "cells",
            "same cells",
        )
        print(f"{ending:6}", *(f"{total[name]:8}" for name in names))


def time_both(files, peer, work, count):
    """Leaves out the files that need LibreOffice, and those with pictures of print, which the peer does not read."""
    stems = gather([file for file in files if format_by_ending(file.name) not in CONVERSIONS], work / "trial")
    run_ours(work / "trial", work / "tried", "--no-checks", "--raw")
    replies = {stem: work / "tried" / f"{stem}.raw.txt" for stem in stems}
    usable = [
        stems[stem] for stem, raw in replies.items() if raw.exists() and "<doctag>" not in raw.read_text()
    ]
    gather(islice(cycle(usable), count), work / "in")
    print(f"{count} files, from {len(usable)}: {json.dumps(Counter(file.suffix for file in usable))}")
    results = {
        "ours": run_ours(work / "in", work / "ours"),
        "peer": run_peer(peer, work / "in", work / "peer"),
    }
    for side, (wall, cpu, _) in results.items():
        print(f"{side}: {wall:.1f} s, {cpu:.1f} s of CPU, {len(list((work / side).glob('*.md')))} written")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("job", choices=("compare", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--peer", required=True)
    parser.add_argument("--count", type=int, default=1000, help="of files to time")
    parser.add_argument("--max-kb", type=int, default=10**9, help="leave out larger files")
    args = parser.parse_args()
    files = [
        file
        for file in sorted(args.folder.rglob("*"))
        if format_by_ending(file.name) not in (None, Format.PDF, Format.IMAGE)
        and file.stat().st_size <= 1000 * args.max_kb
    ]
    with tempfile.TemporaryDirectory() as work:
        if args.job == "compare":
            compare(files, args.peer, Path(work))
        else:
            time_both(files, args.peer, Path(work), args.count)


if __name__ == "__main__":
    main()
