"""A document as chunks for retrieval, in JSON Lines. Each is Markdown from one section, with its place."""

import json
import math
import uuid
from collections import Counter, deque
from typing import Any

import msgspec
from msgspec.structs import replace
from PIL.Image import Image

from mmserve.documents.boxes import Box
from mmserve.documents.findings import Finding, Status
from mmserve.documents.model import Part, Reading, whole_blocks
from mmserve.documents.render.limits import ChunkLimit
from mmserve.documents.render.markdown import comment, problem_notice
from mmserve.documents.render.packing import Chunk, Packer, piece_of
from mmserve.documents.text import one_line

MAX_HEADING_CHARACTERS = 500
# JSON allows these in a string, but Python's `splitlines` would end the record at them.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Place(msgspec.Struct):
    page: int
    box: Box


class Record(msgspec.Struct, kw_only=True):
    id: str
    source: str
    index: int
    kind: str
    text: str
    tokens: int | msgspec.UnsetType
    headings: list[str]
    pages: list[int]
    boxes: list[Place]
    figures: list[str]
    status: Status = Status.VERIFIED  # the worst of its pages'
    problems: list[str] = []
    findings: list[dict[str, Any]] = []

    def is_touched_by(self, page: int, finding: Finding) -> bool:
        """Where either has no place on the page, it may be."""
        boxes = [place.box for place in self.boxes if place.page == page]
        return not (finding.box and boxes) or any(map(finding.box.shared_area, boxes))


def kind_of(chunk: Chunk) -> str:
    """That of a table, or else of most of its text."""
    lengths: Counter[str] = Counter()
    for piece in chunk.pieces:
        lengths[piece.kind] += len(piece.block.text) if piece.is_body else 0
    return "table" if "table" in lengths else max(lengths, key=lambda kind: (lengths[kind], kind == "text"))


class ChunkWriter:
    needs_images = False

    def __init__(self, source: str, limit: ChunkLimit) -> None:
        self._source = source
        self._limit = limit
        self._packer = Packer(limit)
        self._num_chunks = 0
        self._repeats: Counter[uuid.UUID] = Counter()
        self._pages: dict[int, Reading] = {}  # without their blocks
        # A joined block comes with its first page, so its chunks wait to hear how the later ones went.
        self._waiting: deque[Record] = deque()
        self._last_page = 0  # that any body so far lies on

    def page(self, number: int, reading: Reading, image: Image | None) -> str:
        # No chunk runs over a place where text may be missing.
        if number - 1 not in self._pages or (reading.status is Status.FAILED and number > self._last_page):
            self._packer.end_chunk()
        self._pages[number] = replace(reading, blocks=[], raw=[], words=[])
        pieces = [piece_of(block, number) for block in whole_blocks(reading.blocks)]
        self._packer.add_page(pieces)
        self._last_page = max([self._last_page, *(each.parts[-1].page for each in pieces if each.is_body)])
        if not reading.is_complete:
            self._packer.end_chunk()
        self._record_chunks()
        if reading.status is Status.FAILED or (not reading.is_complete and number > self._last_page):
            notices = (
                comment(problem_notice(number, each))
                for each in ("; ".join(reading.problems), reading.status)
            )
            text = min(notices, key=lambda notice: self._limit.measure(notice) > self._limit.size)
            self._record("notice", text, [], [Part(number, None, 0)], [])
        return self._take_lines(number)

    def finish(self) -> str:
        self._packer.finish()
        self._record_chunks()
        return self._take_lines(math.inf)

    def _take_lines(self, last_page: float) -> str:
        lines = []
        while self._waiting and self._waiting[0].pages[-1] <= last_page:
            record = self._waiting.popleft()
            for number in record.pages:
                page = self._pages[number]
                record.status = max(record.status, page.status, key=list(Status).index)
                record.problems += [f"page {number} {problem}" for problem in page.problems]
                record.findings += [
                    {"page": number, **msgspec.to_builtins(finding)}
                    for finding in page.findings
                    if record.is_touched_by(number, finding)
                ]
            lines.append(msgspec.json.encode(record).decode().translate(LINE_BREAKS) + "\n")
        return "".join(lines)

    def _record_chunks(self) -> None:
        chunks, self._packer.finished = self._packer.finished, []
        for chunk in chunks:
            self._record(
                kind_of(chunk),
                chunk.text.strip(),
                [one_line(heading.text[:MAX_HEADING_CHARACTERS]) for heading in chunk.headings],
                [
                    part
                    for piece in chunk.pieces
                    if piece.block.text or piece.block.file
                    for part in piece.parts
                ],
                list(dict.fromkeys(piece.block.file for piece in chunk.pieces if piece.block.file)),
            )

    def _record(
        self, kind: str, text: str, headings: list[str], parts: list[Part], figures: list[str]
    ) -> None:
        # By what it says and not where, so that an edit elsewhere in the document leaves the id as it is.
        content = uuid.uuid5(uuid.NAMESPACE_URL, json.dumps([self._source, headings, text]))
        self._repeats[content] += 1
        places = dict.fromkeys((part.page, part.box) for part in parts if part.box)
        record = Record(
            id=str(uuid.uuid5(content, str(self._repeats[content]))),
            source=self._source,
            index=self._num_chunks,
            kind=kind,
            text=text,
            tokens=self._limit.measure(text) if self._limit.count_tokens else msgspec.UNSET,
            headings=headings,
            pages=sorted({part.page for part in parts}),
            boxes=[Place(page, box) for page, box in places],
            figures=figures,
        )
        self._waiting.append(record)
        self._num_chunks += 1
