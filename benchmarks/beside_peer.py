"""mmserve beside another OpenAI-style server, interleaved, on real pages. See docs/performance.md.

Each section appends its measurements to a log. `report` pairs each run with its counterpart on the same
page, and prints the median and range of the ratios.
"""

import argparse
import asyncio
import json
import random
import re
import subprocess
import sys
import time
from collections import defaultdict
from difflib import SequenceMatcher
from itertools import pairwise
from pathlib import Path
from statistics import median

from mmserve.bench import inputs, load
from mmserve.documents.read.markups import DOCTAGS_PROMPT
from mmserve.documents.read.remote import connect, png_url
from mmserve.documents.source.document import read_pages
from tests.support.samples import REAL_MODEL
from tests.support.servers import serving

THREE = ["multi_page", "amt_handbook_sample", "mathfuncs"]
FOUR = [*THREE, "code_and_formula"]
SCANS = ["ocr_test", "small_page_size"]
INT8 = ("--quantization", "int8")
# (measure, numerator, denominator)
RATIOS = [
    ("seconds", "page: peer", "page: image only"),
    ("seconds", "page: peer", "page: text layer"),
    ("seconds", "page: peer", "page: int8"),
    ("seconds", "page: peer q8", "page: int8"),
    ("seconds", "image: peer", "image: float32"),
    ("seconds", "image: peer", "image: int8"),
    ("seconds", "image: peer q8", "image: int8"),
    ("seconds", "image: float32", "image: int8"),
    ("seconds", "busy: beside", "busy: alone"),
    ("first_token", "page: image only", "page: peer"),
    ("first_token", "first token: openvino", "first token: int8"),
    ("decode", "page: no drafts", "page: peer"),
    ("decode", "page: image only", "page: peer"),
    ("decode", "page: text layer", "page: peer"),
    ("first_token", "page: second question", "page: image only"),
    ("first_token", "sparse: mmserve", "sparse: peer"),
    ("seconds", "four: peer", "four: image only"),
    ("seconds", "four: peer", "four: text layer"),
    ("decode", "unrelated: drafts", "unrelated: no drafts"),
    ("seconds", "eight: no drafts", "eight: drafts"),
    ("seconds", "launch: later pass", "launch: first pass"),
]


def words_alike(text, reference):
    """From 0 to 1, in order, and without the markup, which holds the boxes."""
    ours, theirs = (re.sub(r"<[^<>]*>", " ", each).split() for each in (text, reference))
    return SequenceMatcher(None, ours, theirs, autojunk=False).ratio()


class Comparison:
    def __init__(self, args):
        self.args = args
        self.rng = random.Random()

    def page(self, name):
        return next(read_pages(self.args.pages / f"{name}.pdf"))

    def body(self, name, *, predict=False, **fields):
        [body] = inputs.page_bodies([self.page(name)], 1, DOCTAGS_PROMPT, predict=predict, rng=self.rng)
        # The reference image exactly, so that both servers write the same text; the salt keeps it fresh.
        body["messages"][0]["content"][0]["image_url"]["url"] = png_url(self.page(name).image)
        return {**body, "temperature": 0, "max_tokens": 4096, "repeat_penalty": 1.0, **fields}

    def record(self, label, case, **figures):
        line = json.dumps({"label": label, "case": case, **figures})
        print(line, flush=True)
        with self.args.log.open("a") as log:
            print(line, file=log)

    def run(self, url, bodies, concurrency=None):
        async def run():
            async with connect(url, None) as client:
                return await load.run_pass(client, bodies, concurrency or len(bodies), None, self.rng)

        timings = asyncio.run(run())
        assert not any(timing.error for timing in timings), [timing.error for timing in timings]
        return timings

    def measure(self, label, case, url, bodies, concurrency=None, names=()):
        """`names` are the pages whose reference text the replies should equal."""
        timings = self.run(url, bodies, concurrency)
        first = timings[0]
        references = [json.loads((self.args.pages / f"reference/{name}.json").read_text()) for name in names]
        figures = {
            "seconds": max(timing.ended for timing in timings) - min(timing.sent for timing in timings),
            "first_token": first.arrivals[0] - first.sent,
            "longest_pause": max((b - a for t in timings for a, b in pairwise(t.arrivals)), default=0),
        }
        if len(timings) == 1 and len(first.arrivals) > 1:
            # The peer reports no usage in a stream, so both are credited with the reference's count.
            count = len(references[0]["token_ids"]) if references else first.num_tokens
            figures["decode"] = (count - 1) / (first.ended - first.arrivals[0])
        if references:
            figures["equals_reference"] = all(
                t.text == r["text"] for t, r in zip(timings, references, strict=True)
            )
            figures["words_alike"] = words_alike(first.text, references[0]["text"])
        self.record(label, case, **figures)

    def pages(self):
        with (
            serving(REAL_MODEL) as ours,
            serving(REAL_MODEL, "--no-drafts") as undrafted,
            serving(REAL_MODEL, *INT8) as quantised,
        ):
            for name in self.args.names or THREE:
                plain = self.body(name)
                self.measure("page: image only", name, ours.url, [plain], names=[name])
                question = [
                    plain["messages"][0]["content"][0],
                    {"type": "text", "text": "What is the title?"},
                ]
                again = {**plain, "messages": [{"role": "user", "content": question}], "max_tokens": 1}
                self.measure("page: second question", name, ours.url, [again])
                self.measure("page: peer", name, self.args.peer, [plain], names=[name])
                self.measure(
                    "page: text layer", name, ours.url, [self.body(name, predict=True)], names=[name]
                )
                self.measure("page: no drafts", name, undrafted.url, [plain], names=[name])
                self.measure("page: int8", name, quantised.url, [self.body(name, predict=True)], names=[name])
                if self.args.peer_q8:
                    self.measure("page: peer q8", name, self.args.peer_q8, [plain], names=[name])

    def images(self):
        """Pages as images alone, in float32 and in int8."""
        with serving(REAL_MODEL) as ours, serving(REAL_MODEL, *INT8) as quantised:
            urls = {
                "float32": ours.url,
                "int8": quantised.url,
                "peer": self.args.peer,
                "peer q8": self.args.peer_q8,
            }
            for name in self.args.names or THREE:
                for who, url in urls.items():
                    if url:
                        self.measure(f"image: {who}", name, url, [self.body(name)], names=[name])

    def busy(self):
        """A page alone, and beside a process that never rests."""
        with serving(REAL_MODEL) as ours:
            for name in self.args.names or THREE:
                self.measure("busy: alone", name, ours.url, [self.body(name)], names=[name])
                with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
                    try:
                        self.measure("busy: beside", name, ours.url, [self.body(name)], names=[name])
                    finally:
                        neighbour.kill()

    def words(self):
        """How far int8 and bfloat16 stray from the exact text, on the scans too."""
        for label, flags in (("int8", INT8), ("bfloat16", ("--dtype", "bfloat16"))):
            with serving(REAL_MODEL, *flags) as ours:
                for name in self.args.names or [*FOUR, *SCANS]:
                    self.measure(
                        f"words: {label}", name, ours.url, [self.body(name, predict=True)], names=[name]
                    )

    def openvino(self):
        """OpenVINO needs its own release of transformers, so it runs in another Python."""
        names = self.args.names or THREE
        command = [
            self.args.openvino,
            Path(__file__).with_name("openvino_peer.py"),
            REAL_MODEL,
            DOCTAGS_PROMPT,
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as peer, serving(REAL_MODEL, *INT8) as ours:

            def time_peer(name):
                print(self.args.pages / f"{name}.png", file=peer.stdin, flush=True)
                return float(peer.stdout.readline())

            time_peer(names[0])  # it compiles on its first request
            for name in names:
                self.record("first token: openvino", name, first_token=time_peer(name))
                self.measure("first token: int8", name, ours.url, [self.body(name, max_tokens=1)])

    def sparse(self):
        with serving(REAL_MODEL) as ours:
            for _ in range(self.args.repeats):
                for who, url in (("mmserve", ours.url), ("peer", self.args.peer)):
                    self.measure(
                        f"sparse: {who}", "ocr_test", url, [self.body("ocr_test")], names=["ocr_test"]
                    )

    def four(self):
        with serving(REAL_MODEL) as ours:
            for mode in ("image only", "text layer"):
                bodies = [self.body(name, predict=mode == "text layer") for name in FOUR]
                self.measure(f"four: {mode}", "four", ours.url, bodies, names=FOUR)
                if mode == "image only":
                    self.measure("four: peer", "four", self.args.peer, bodies, concurrency=1, names=FOUR)
            status = Path(f"/proc/{ours.process.pid}/status").read_text()
            self.record(
                "four: memory", "four", peak_gb=int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e9
            )

    def drafts(self):
        """Images are cached beforehand: the ViT's time would hide a loss in decode."""
        unrelated = self.page("dolma-page-1").as_prediction()
        bodies = [self.body(name, max_tokens=200, cache_salt="") for name in THREE]
        with serving(REAL_MODEL) as on, serving(REAL_MODEL, "--no-drafts") as off:
            urls = {"drafts": on.url, "no drafts": off.url}
            for url in urls.values():
                self.run(url, [{**body, "max_tokens": 1} for body in bodies])
            for name, body in zip(THREE, bodies, strict=True):
                for mode, url in urls.items():
                    self.measure(f"unrelated: {mode}", name, url, [{**body, "prediction": unrelated}])
            for _ in range(self.args.repeats):
                for mode, url in urls.items():
                    self.measure(f"eight: {mode}", "eight", url, (bodies * 3)[:8])

    def launch(self):
        """Passes of two one-tile requests: the shorter the pass, the more a cold start would show."""
        small = {"max_tokens": 48, "ignore_eos": True, "mm_processor_kwargs": {"do_image_splitting": False}}
        for _ in range(self.args.repeats):
            passes = [[self.body(name, **small) for name in THREE[:2]] for _ in range(4)]
            started = time.perf_counter()
            case = self.rng.randbytes(4).hex()
            with serving(REAL_MODEL) as ours:
                self.record("launch: ready", case, seconds=time.perf_counter() - started)
                for number, bodies in enumerate(passes):
                    self.measure(f"launch: {'later' if number else 'first'} pass", case, ours.url, bodies)
            started = time.perf_counter()
            with serving(REAL_MODEL, "--max-num-seqs", "512"):
                self.record("launch: ready for 512", case, seconds=time.perf_counter() - started)


def paired_ratios(entries, measure, above, below):
    """Each run over the other label's run of the same case in the same round.

    Pages differ in length and the machine's speed drifts, so only such neighbours can be compared.
    """
    cases = defaultdict(list)
    for entry in entries:
        if entry["label"] in (above, below) and measure in entry:
            cases[entry["case"]].append(entry)
    ratios = []
    for runs in cases.values():
        # The label that a section measures first opens each of its rounds.
        opener = runs[0]
        for run in runs:
            if run["label"] == opener["label"]:
                opener = run
            else:
                pair = {opener["label"]: opener[measure], run["label"]: run[measure]}
                ratios.append(pair[above] / pair[below])
    return ratios


def summary(values):
    return f"{median(values):.3f}  ({min(values):.3f} to {max(values):.3f}, n={len(values)})"


def report(log):
    entries = [json.loads(line) for line in log.read_text().splitlines()]
    figures = defaultdict(list)
    for entry in entries:
        for measure in entry.keys() - {"label", "case"}:
            figures[entry["label"], measure].append(entry[measure])
    for (label, measure), values in sorted(figures.items()):
        print(f"{label:24} {measure:17} {summary(values)}")
    for measure, above, below in RATIOS:
        if ratios := paired_ratios(entries, measure, above, below):
            print(f"{measure}: {above} / {below} = {summary(ratios)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "sections",
        nargs="+",
        choices=[
            "pages",
            "images",
            "busy",
            "sparse",
            "four",
            "words",
            "openvino",
            "drafts",
            "launch",
            "report",
        ],
    )
    parser.add_argument(
        "--pages", type=Path, required=True, help="folder with NAME.pdf and reference/NAME.json"
    )
    parser.add_argument("--peer", default="http://127.0.0.1:8101")
    parser.add_argument("--peer-q8", help="the same peer with 8-bit weights, for `pages` and `images`")
    parser.add_argument(
        "--openvino", metavar="PYTHON", help="one with optimum-intel, for the `openvino` section"
    )
    parser.add_argument("--log", type=Path, default=Path("beside_peer.jsonl"))
    parser.add_argument("--names", nargs="+", help="for the sections that take a page at a time")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    for section in args.sections:
        if section == "report":
            report(args.log)
        else:
            getattr(Comparison(args), section)()


if __name__ == "__main__":
    main()
