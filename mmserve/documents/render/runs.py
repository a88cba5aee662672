"""A line of text as runs, with its links and styles as tags that nest. Each format spells those in its own way."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, NamedTuple
from urllib.parse import quote

from mmserve.documents.latex import maths_spans
from mmserve.documents.model import Block, Cell, Style, StyleKind
from mmserve.documents.text import CJK_LINE_BREAK, one_line

PUNCTUATION = " .,:;()\u2013\u2014"


class Mark(NamedTuple):
    kind: StyleKind | Literal["link", "unsure"]
    url: str = ""
    confidence: float = 1


class Tag(NamedTuple):
    mark: Mark
    is_end: bool


@dataclass(slots=True)
class Run:
    """Text in one style with no space at its ends, or maths without its delimiters."""

    text: str
    start: int  # in its holder's text
    marks: Collection[Mark] = ()
    follows_space: bool = False
    is_maths: bool = False


def safe_url(url: str) -> str:
    return quote(url, safe="%/:?#@!&'*+,;=~")


def is_worth_showing(style: Style, text: str) -> bool:
    """A comma or a bracket that is bold or italic by itself is a slip of the typist's."""
    return style.kind not in ("bold", "italic") or bool(text[style.start : style.end].strip(PUNCTUATION))


def text_runs(
    holder: Block | Cell, may_hold_latex: bool, cuts: Collection[int] = (), *, marks_unsure: bool = False
) -> list[Run]:
    """A run also starts at each of `cuts`. Nothing cuts into maths."""
    text = holder.text
    maths = {match.start(): match for match in maths_spans(text)} if may_hold_latex else {}
    unsure = holder.unsure if marks_unsure else []
    if not (maths or holder.links or holder.styles or cuts or unsure):
        return [Run(line, 0)] if (line := one_line(text)) else []
    changes: dict[int, list[tuple[Mark, int]]] = defaultdict(list)
    marked = [(link.start, link.end, Mark("link", link.url)) for link in holder.links]
    marked += [
        (each.start, each.end, Mark(each.kind)) for each in holder.styles if is_worth_showing(each, text)
    ]
    for word in unsure:
        # Maths takes the marks of its start, so a doubt about any part of it begins there.
        start = next((at for at, match in maths.items() if at < word.start < match.end()), word.start)
        marked.append((start, word.end, Mark("unsure", confidence=word.confidence)))
    for start, end, mark in marked:
        changes[start].append((mark, 1))
        changes[end].append((mark, -1))
    edges = {0, len(text), *cuts, *changes, *(edge for match in maths.values() for edge in match.span())}
    depths: dict[Mark, int] = {}
    runs: list[Run] = []
    written = 0  # the end of the last run
    for start, end in pairwise(sorted(edge for edge in edges if edge >= 0)):
        for mark, step in changes.get(start, ()):
            if depth := depths.pop(mark, 0) + step:
                depths[mark] = depth
        if start < written or not (core := text[start:end].strip()):
            continue
        is_cut = start in cuts
        start = text.index(core, start)
        follows_space = bool(runs) and start > written and not CJK_LINE_BREAK.match(text, written)
        match = maths.get(start)
        shown = (match[1] or match[2]) if match else one_line(core)
        if runs and runs[-1].marks == set(depths) and not (match or runs[-1].is_maths or is_cut):
            runs[-1].text += " " * follows_space + shown
        else:
            runs.append(Run(shown, start, set(depths), follows_space, bool(match)))
        written = match.end() if match else start + len(core)
    return runs


def nested(runs: list[Run]) -> Iterator[Run | Tag]:
    """The runs, the spaces between them and their tags. No tag has a space just inside it, and no link is split."""
    if len(runs) < 2 and not (runs and runs[0].marks):  # as nearly every cell is
        yield from runs
        return
    # For each run, how far each of its marks goes on.
    reaches: list[dict[Mark, int]] = [{}]
    for index in reversed(range(len(runs))):
        reaches.append({mark: reaches[-1].get(mark, index) for mark in runs[index].marks})
    stack: list[Mark] = []
    for run, reach in zip(runs, reversed(reaches), strict=False):
        # A style that would end within a new link is closed before the link, and opened again inside it.
        link_end = max((reach[mark] for mark in reach if mark.url and mark not in stack), default=0)
        kept = next((at for at, mark in enumerate(stack) if reach.get(mark, -1) < link_end), len(stack))
        while len(stack) > kept:
            yield Tag(stack.pop(), True)
        if run.follows_space:
            yield Run(" ", run.start - 1)
        for _, mark in sorted((-end, mark) for mark, end in reach.items() if mark not in stack):
            stack.append(mark)
            yield Tag(mark, False)
        yield run
    yield from (Tag(mark, True) for mark in reversed(stack))
