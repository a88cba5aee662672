"""A parsed document, as the Python API returns it."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from PIL.Image import Image

from mmserve.documents.fields.schema import SchemaSource, schema_text
from mmserve.documents.findings import Finding, Status
from mmserve.documents.model import Block, Reading, whole_blocks
from mmserve.documents.render.limits import DEFAULT_CHUNK_SIZE, TokenizerSource
from mmserve.documents.render.markdown import page_markdown
from mmserve.documents.render.report import STYLE, page_html
from mmserve.documents.render.writers import DocumentWriter, make_writer, write_page
from mmserve.documents.structure.joins import join_pages, join_within_page
from mmserve.documents.tables import Table, find_tables
from mmserve.errors import DocumentError

if TYPE_CHECKING:
    from docling_core.types.doc.document import DoclingDocument

UNNAMED = "document"


@dataclass(repr=False)
class ParsedPage:
    """One page's result, complete only if `problems` is empty. A notebook shows it with its boxes."""

    number: int
    image: Image | None  # None if the page could not be drawn, or has no look of its own, as in Word or Excel
    reading: Reading

    @property
    def blocks(self) -> list[Block]:
        return self.reading.blocks

    @property
    def raw(self) -> list[str]:
        return self.reading.raw

    @property
    def status(self) -> Status:
        return self.reading.status

    @property
    def findings(self) -> list[Finding]:
        return self.reading.findings

    @property
    def problems(self) -> list[str]:
        return self.reading.problems

    @property
    def repairs(self) -> list[str]:
        return self.reading.repairs

    @property
    def rotation(self) -> int:
        return self.reading.rotation

    @property
    def markdown(self) -> str:
        return page_markdown(self.number, join_within_page(self.number, self.reading))

    def __repr__(self) -> str:
        return f"ParsedPage(number={self.number}, status='{self.status}', problems={self.problems})"

    def _repr_html_(self) -> str:
        return STYLE + page_html(self.number, self.image, self.reading)


class ParsedDocument(list[ParsedPage]):
    """A document's pages, in order. Its whole forms join paragraphs and tables across the pages."""

    def __init__(
        self,
        pages: Iterable[ParsedPage] = (),
        *,
        name: str = UNNAMED,
        pdf: bytes | DocumentError | None = None,
    ) -> None:
        super().__init__(pages)
        self.name = name
        self._pdf = pdf

    def write(self, writer: DocumentWriter) -> str:
        joined = join_pages((page.number, page.reading) for page in self)
        pieces = [write_page(writer, *each, page.image) for each, page in zip(joined, self, strict=True)]
        return "".join([*pieces, writer.finish()])

    @property
    def markdown(self) -> str:
        return self.write(make_writer("markdown", source=self.name))

    def pdf(self) -> bytes:
        """What `--pdf` writes. Raises `DocumentError` if it was not asked for, or could not be made."""
        if not isinstance(self._pdf, bytes):
            raise self._pdf or DocumentError("no PDF was made; ask for it with parse(..., pdf=True)")
        return self._pdf

    @property
    def tables(self) -> list[Table]:
        joined = join_pages((page.number, page.reading) for page in self)
        return list(
            find_tables([(number, block) for number, each in joined for block in whole_blocks(each.blocks)])
        )

    def chunks(
        self,
        size: int = DEFAULT_CHUNK_SIZE,
        *,
        tokenizer: TokenizerSource | None = None,
        tokens: int | None = None,
    ) -> list[dict[str, Any]]:
        """The records that `--chunks` writes, each with at most `size` characters of text.

        With a `tokenizer`, the limit is `tokens` of its tokens instead. It is a hub id, a path, or a function that
        counts a text's tokens.
        """
        lines = self.write(
            make_writer("chunks", source=self.name, chunk_size=size, tokenizer=tokenizer, chunk_tokens=tokens)
        )
        return [json.loads(line) for line in lines.splitlines()]

    def fields(self, schema: SchemaSource) -> dict[str, Any]:
        """What `--schema` writes. Takes a JSON Schema, its path or a pydantic model. Raises `DocumentError`."""
        writer = make_writer("fields", source=self.name, schema=schema_text(schema))
        return dict(json.loads(self.write(writer)))

    def docling(self) -> "DoclingDocument":
        """Raises `DocumentError` unless docling-core is installed."""
        text = self.write(make_writer("docling", source=self.name))
        from docling_core.types.doc.document import DoclingDocument

        return DoclingDocument.model_validate_json(text)
