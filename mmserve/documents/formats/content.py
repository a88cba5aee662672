"""What the reader of every format builds: styled text, figures, and a file's pages."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from mmserve.documents.findings import Finding
from mmserve.documents.model import Block, BlockType, Hyperlink, Source, Style, StyleKind
from mmserve.documents.spans import concatenated, excerpt

# An address without a scheme is relative. Any other scheme could run a script or open a file.
SAFE_URL = re.compile(r"(?i:https?|ftp|mailto|tel):|[^#:][^:/?#]*(?:[/?#]|$)")
Styles = frozenset[StyleKind]


class Attachment(NamedTuple):
    name: str
    data: bytes


@dataclass
class Content:
    pages: list[list[Block]]
    attachments: list[Attachment] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # of the first page


def plain(kind: BlockType, text: str, **fields: Any) -> Block:
    return Block(kind, None, text, source=Source.FILE, **fields)


def figure(picture: bytes, description: str) -> list[Block]:
    """`picture` is as the file holds it, and empty if the file only links to it."""
    description = " ".join(description.split())
    return [plain("figure", description, picture=picture)] if picture or description else []


def joined(blocks: Sequence[Block], separator: str = "\n") -> Block:
    """Their text in one block, of the first one's kind."""
    if len(blocks) < 2:
        return blocks[0] if blocks else plain("text", "")
    between = plain("text", separator)
    whole = concatenated([each for block in blocks for each in (between, block)][1:])
    return replace(whole, has_maths=any(block.has_maths for block in blocks))


def marked(marker: str, block: Block) -> Block:
    """The block, after its number or its bullet."""
    if not marker:
        return block
    return joined([replace(block, text=marker, links=[], styles=[], confidences=[]), block], " ")


class Line:
    """A paragraph's text, as it is gathered from runs."""

    def __init__(self) -> None:
        self._clear()

    def _clear(self) -> None:
        self._pieces: list[str] = []
        self._length = 0
        self._styles: list[Style] = []
        self._latest: dict[StyleKind, Style] = {}
        self._links: list[Hyperlink] = []
        self._has_maths = False

    @property
    def wants_space(self) -> bool:
        return bool(self._pieces) and self._pieces[-1][-1] not in " \n"

    def add(self, text: str, styles: Iterable[StyleKind] = (), url: str = "") -> None:
        if not text:
            return
        text = unicodedata.normalize("NFC", text)
        start = self._length
        self._pieces.append(text)
        end = start + len(text)
        self._length = end
        for kind in sorted(styles):
            if (style := self._latest.get(kind)) and style.end == start:
                style.end = end
            else:
                self._latest[kind] = Style(kind, start, end)
                self._styles.append(self._latest[kind])
        if self._links and (self._links[-1].url, self._links[-1].end) == (url, start):
            self._links[-1].end = end
        elif url and SAFE_URL.match(url):
            self._links.append(Hyperlink(url, start, end))

    def add_maths(self, latex: str) -> None:
        if latex := latex.strip():
            self.add(f"${latex}$")
            self._has_maths = True

    def take(self, kind: BlockType = "text", **fields: Any) -> list[Block]:
        """The block, unless it is blank. The line is then empty again."""
        text = "".join(self._pieces)
        block = plain(kind, text, styles=self._styles, links=self._links, has_maths=self._has_maths, **fields)
        self._clear()
        if not (core := text.strip()):
            return []
        start = len(text) - len(text.lstrip("\n" if kind == "code" else None))
        return [block if core == text else excerpt(block, start, len(text.rstrip()))]
