"""Packs a document's blocks into chunks. Each has something to say, and a table's has its caption and headers."""

import re
import unicodedata
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace

from mmserve.documents.model import Block, Part, Source, is_sparse, table_rows
from mmserve.documents.render.limits import ChunkLimit
from mmserve.documents.render.markdown import MarkdownFlow, figure_description
from mmserve.documents.render.slices import Slicer, make_slicer
from mmserve.documents.spans import parts_between
from mmserve.documents.structure.captions import caption_spans
from mmserve.documents.structure.headings import lies_under

KINDS = {"table": "table", "figure": "figure", "code": "code", "formula": "formula", "list_item": "list"}
# Lines to write on, and the dots that lead to a page's number, as the Markdown has them.
FILLER = re.compile(r"((?:\\_){3}|(?:\. ?){3})(?:\\_|\. ?){3,}")


def is_symbol(char: str) -> bool:
    """Such as a tick, but not the lines and shapes that rules are drawn with."""
    return unicodedata.category(char) == "So" and not "\u2500" <= char <= "\u25ff"


def has_content(block: Block) -> bool:
    """A rule of underscores or stars has none."""
    if block.type in ("code", "formula"):
        return bool(block.text.strip())
    return any(char.isalnum() or is_symbol(char) for char in block.text)


@dataclass(kw_only=True)
class Piece:
    """A block, or a slice of one."""

    block: Block
    parts: list[Part]
    kind: str

    @property
    def is_body(self) -> bool:
        return self.block.type != "heading" and has_content(self.block)


def piece_of(block: Block, page: int) -> Piece:
    """A link means nothing to an embedding, so of a figure only its lettering is text."""
    kind = KINDS.get(block.type, "text")
    parts = block.parts or [Part(page, block.box, 0)]
    if block.type == "figure":
        text = figure_description(block) if has_content(block) else ""
        block = Block("figure", block.box, text, file=block.file, source=block.source)
    return Piece(block=block, parts=parts, kind=kind)


def as_plain_text(block: Block) -> Block:
    """So that it can be cut anywhere. Each value of a table follows its header."""
    text = block.text
    if len(rows := table_rows(block.cells)) > 1 and not is_sparse(block.cells):
        pairs = (zip(rows[0], row, strict=False) for row in rows[1:])
        text = "\n\n".join(
            f"{header.text}: {cell.text}".removeprefix(": ") + ";"
            for row in pairs
            for header, cell in row
            if cell.text
        )
    return Block("text", block.box, text, source=Source.TEXT_LAYER)


class Chunk:
    def __init__(self, limit: ChunkLimit) -> None:
        self.pieces: list[Piece] = []
        self.headings: list[Block] = []  # over its body
        self.text = ""
        self.size = 0
        self.has_body = False
        self._limit = limit
        self._flow = MarkdownFlow()

    def add(self, pieces: Sequence[Piece], *, may_pass: bool = False) -> int:
        """By how much the chunk would pass its limit. If it would, it stays as it is."""
        flow = copy(self._flow)
        text = self.text
        for block in (piece.block for piece in pieces if has_content(piece.block)):
            if block.type == "figure":
                block = Block("text", None, block.text, source=block.source)
            written = flow.add(block)
            text += written if block.type in ("code", "formula", "markdown") else FILLER.sub(r"\1", written)
        size = self._limit.measure(text.strip())
        if size > self._limit.size and text != self.text and not may_pass:
            return size - self._limit.size
        self.pieces += pieces
        self.has_body |= any(piece.is_body for piece in pieces)
        self.text, self.size, self._flow = text, size, flow
        return 0


class Packer:
    """Give it the pages in order. `finished` fills with chunks, for the caller to take."""

    def __init__(self, limit: ChunkLimit) -> None:
        self.finished: list[Chunk] = []
        self._limit = limit
        self._chunk = Chunk(limit)
        self._headings: list[Block] = []
        self._leading: list[Piece] = []  # headings and bare figures, which wait for something to lead
        self._last_caption: list[Piece] = []  # its table may start the next page

    def add_page(self, page: list[Piece]) -> None:
        pieces = self._last_caption + [
            each for each in page if has_content(each.block) or each.kind == "figure"
        ]
        self._last_caption = []
        spans = {
            span.start: (owner, span)
            for owner, span in caption_spans([each.block for each in pieces]).items()
        }
        index = 0
        while index < len(pieces):
            owner, span = spans.get(index, (index, range(index, index + 1)))
            piece = pieces[owner]
            index = span.stop
            if len(span) > 1:
                group = [replace(each, kind=piece.kind) for each in pieces[span.start : span.stop]]
                self._add_body(piece, group[: owner - span.start], group[owner - span.start + 1 :])
            elif piece.block.type == "caption" and index == len(pieces):
                self._last_caption = [piece]
            elif piece.is_body:
                self._add_body(piece, [], [])
            elif piece.block.type == "heading":
                self._headings = [
                    *(each for each in self._headings if lies_under(piece.block, each)),
                    piece.block,
                ]
                self._leading.append(piece)
            elif self._leading or not self._chunk.has_body:
                self._leading.append(piece)
            else:
                self._chunk.add([piece])

    def end_chunk(self) -> None:
        """Headings that have led to nothing go with the chunk before them, or else wait for the next."""
        for caption in self._last_caption:
            self._add_body(caption, [], [])
        self._last_caption = []
        if self._chunk.has_body and self._fits(self._leading):
            self._leading = []
        self._flush()

    def finish(self) -> None:
        self.end_chunk()
        self._start_section()  # so that a document of nothing but headings can still be found
        self._flush()

    def _flush(self) -> None:
        if self._chunk.text.strip():
            self.finished.append(self._chunk)
        self._chunk = Chunk(self._limit)

    def _put(self, pieces: Sequence[Piece], *, may_pass: bool = False) -> int:
        if not self._chunk.has_body:
            self._chunk.headings = self._headings
        return self._chunk.add(pieces, may_pass=may_pass)

    def _fits(self, pieces: Sequence[Piece]) -> bool:
        """Adds them if so. Text that is too long by itself is not written out to find that."""
        length = sum(len(each.block.text) + len(each.block.cells) for each in pieces)
        if length > self._limit.characters(self._limit.size - self._chunk.size):
            return False
        return not self._put([whole(each) for each in pieces])

    def _start_section(self) -> None:
        leading, self._leading = self._leading, []
        if any(each.block.type == "heading" for each in leading):
            self._flush()
        for piece in leading:
            if not self._fits([piece]):
                self._flush()
                self._add_slices(piece, [], [])

    def _add_body(self, piece: Piece, above: list[Piece], below: list[Piece]) -> None:
        title = [each for each in self._leading[-1:] if each.block.type == "heading"]
        self._start_section()
        if self._fits(group := [*above, piece, *below]):
            return
        if self._chunk.has_body:
            self._flush()
            if self._fits(group):
                return
        if piece.kind != "table" or any(each.block.type == "caption" for each in group):
            title = []  # only a table without a caption goes by its heading
        if piece.kind == "table" and self._can_repeat([*title, *above, *below]):
            self._add_slices(piece, above, below, title)
        elif len(group) > 1:
            for each in group:
                self._add_body(each, [], [])
        else:
            self._add_slices(piece, [], [])

    def _can_repeat(self, pieces: list[Piece]) -> bool:
        return not Chunk(replace(self._limit, size=self._limit.size // 2)).add(pieces)

    def _add_slices(
        self, piece: Piece, above: list[Piece], below: list[Piece], title: Sequence[Piece] = ()
    ) -> None:
        """Each has the captions, and each later one the `title` too."""
        slicer = make_slicer(piece.block)
        start = slicer.start
        lead = above
        while (start := self._add_slice(piece, slicer, start, lead, below)) < slicer.end:
            if not self._chunk.has_body and start == slicer.start:
                self._drop_open_headings()
            self._flush()
            if start > slicer.start:
                lead = [replace(each, parts=[]) for each in (*title, *above)]  # its pages are its rows'

    def _drop_open_headings(self) -> None:
        """They leave no room for the body, whose chunk names them in its path."""
        rest = [
            each for each in self._chunk.pieces if not any(each.block is open_ for open_ in self._headings)
        ]
        self._chunk = Chunk(self._limit)
        self._put(rest)

    def _add_slice(
        self, piece: Piece, slicer: Slicer, start: int, above: list[Piece], below: list[Piece]
    ) -> int:
        """Returns its end, which is `start` if it needs a new chunk.

        Markup makes a slice longer than its text, so it is shortened until it fits or cannot be.
        """
        room = max(self._limit.size - self._chunk.size, 1)
        end = slicer.cut(start, slicer.reach(start, self._limit.characters(room)))
        while True:
            part = replace(
                piece, block=slicer.slice(start, end), parts=parts_between(piece.parts, start, end)
            )
            if not (excess := self._put([*above, part, *below])):
                return end
            shorter = slicer.cut(start, start + (end - start) * room // (room + excess))
            if shorter < end:
                end = shorter
            elif self._chunk.has_body or (
                self._chunk.text and not Chunk(self._limit).add([*above, part, *below])
            ):
                return start
            elif self._limit.count_tokens and len(part.block.text) > 1:
                # An embedding model would cut off what passes its limit, so here even a row is cut.
                self._add_slices(replace(part, block=as_plain_text(part.block)), above, below)
                return end
            else:
                self._put([*above, part, *below], may_pass=True)
                return end


def whole(piece: Piece) -> Piece:
    """A table in the form that its slices have."""
    if not piece.block.cells:
        return piece
    slicer = make_slicer(piece.block)
    return replace(piece, block=slicer.slice(slicer.start, slicer.end))
