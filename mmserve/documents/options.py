"""How a document is read, and what is written of it.

Each field is a flag of `mmserve parse` and, but for `LOCAL_OPTIONS`, a field of an upload's form. Those of
`ParseOptions` are also keywords of `Engine.parse`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from mmserve.config import broken_rule, setting
from mmserve.documents.fields.schema import parse_schema
from mmserve.documents.read.markups import MARKUPS
from mmserve.documents.render.limits import DEFAULT_CHUNK_SIZE, DEFAULT_CHUNK_TOKENS, MIN_CHUNK_SIZE
from mmserve.documents.source.ranges import Pages, parse_page_ranges
from mmserve.errors import BadOption, DocumentError

SUFFIXES = {
    "markdown": ".md",
    "json": ".json",
    "raw": ".raw.txt",
    "html": ".html",
    "chunks": ".chunks.jsonl",
    "docling": ".docling.json",
    "pdf": ".ocr.pdf",
    "fields": ".fields.json",
}
FIGURES_SUFFIX = "_figures"
# An upload must not make the server read a path or fetch from a hub.
LOCAL_OPTIONS = ("tokenizer", "chunk_tokens")
READERS = ("auto", "model")


def check_options(options: object) -> None:
    if broken := broken_rule(options):
        raise BadOption(*broken)


@dataclass(frozen=True, kw_only=True)
class ParseOptions:
    pages: Pages = setting(None, "such as 1-3,7,9-; default: all")
    password: str | None = setting(None, "opens encrypted PDFs")
    read: str = setting(
        "auto",
        "auto takes from the file what it can; model gives the model every page",
        choices=READERS,
    )
    markup: str = setting(
        "auto", "what the model writes; auto goes by its tokens and name", choices=("auto", *MARKUPS)
    )
    prompt: str | None = setting(None, "text sent with each whole page; default: the markup's own")
    max_tokens: int | None = setting(
        None, "most tokens in a reply; default: the rest of the context", above=0
    )
    extra_body: dict[str, Any] | None = setting(
        None, "JSON object merged into every request; null removes a field"
    )
    checks: bool = setting(True, "turn pages upright, check them against the file, and repair what fails")

    def __post_init__(self) -> None:
        check_options(self)

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Any other keyword goes with every request."""
        extra = dict(keywords)
        own = {item.name: extra.pop(item.name) for item in fields(cls) if item.name in extra}
        own["extra_body"] = (own.get("extra_body") or {}) | extra
        return cls(**own)

    def ranges(self) -> list[range] | None:
        try:
            return parse_page_ranges(self.pages)
        except DocumentError as error:
            raise BadOption(f"pages: {error}", "pages") from None

    @property
    def request_options(self) -> dict[str, Any]:
        return {"max_tokens": self.max_tokens, **(self.extra_body or {})}

    @property
    def reads_file(self) -> bool:
        """A user's own prompt may ask for anything, which the file cannot answer."""
        return self.read == "auto" and self.prompt is None


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    json: bool = setting(False, "also write <stem>.json: blocks with page, type and box")
    raw: bool = setting(False, "also write <stem>.raw.txt: the model's own text")
    html: bool = setting(False, "also write <stem>.html: each page's boxes beside its result")
    pdf: bool = setting(False, "also write <stem>.ocr.pdf: the input, with text that can be searched")
    chunks: bool = setting(False, "also write <stem>.chunks.jsonl: chunks for retrieval, with their places")
    chunk_size: int = setting(DEFAULT_CHUNK_SIZE, "most characters in a chunk", above=MIN_CHUNK_SIZE - 1)
    tokenizer: str | None = setting(None, "limit chunks in this tokenizer's tokens: a hub id or a path")
    chunk_tokens: int | None = setting(
        None, f"most tokens in a chunk, with --tokenizer; default: {DEFAULT_CHUNK_TOKENS}"
    )
    docling: bool = setting(False, "also write <stem>.docling.json: a DoclingDocument; needs docling-core")
    schema: str | None = setting(
        None, "also write <stem>.fields.json: the values that this JSON Schema names"
    )
    page_markers: bool = setting(False, "mark where each page starts in the Markdown, with a comment")

    def __post_init__(self) -> None:
        check_options(self)
        if self.schema is not None:
            parse_schema(self.schema)

    @property
    def fields(self) -> bool:
        return self.schema is not None

    @property
    def chunking(self) -> tuple[int, str | None, int | None]:
        return self.chunk_size, self.tokenizer, self.chunk_tokens

    @property
    def kinds(self) -> list[str]:
        """Keys of `SUFFIXES`."""
        return [kind for kind in SUFFIXES if kind == "markdown" or getattr(self, kind)]
