"""What every output's writer does, and which one writes each kind."""

from typing import Protocol

import msgspec
from PIL.Image import Image

from mmserve.documents.failures import flag_errors
from mmserve.documents.model import Reading
from mmserve.documents.render.chunks import ChunkWriter
from mmserve.documents.render.json import JsonWriter
from mmserve.documents.render.limits import DEFAULT_CHUNK_SIZE, TokenizerSource, chunk_limit
from mmserve.documents.render.markdown import MarkdownWriter
from mmserve.documents.render.report import ReportWriter
from mmserve.errors import DocumentError


class DocumentWriter(Protocol):
    """Takes a document's pages in order, with their blocks joined, and returns the text to append."""

    needs_images: bool

    def page(self, number: int, reading: Reading, image: Image | None) -> str: ...

    def finish(self) -> str: ...


class RawWriter:
    needs_images = False

    def page(self, number: int, reading: Reading, image: Image | None) -> str:
        return "\n".join([f"===== page {number} =====", *reading.raw, ""])

    def finish(self) -> str:
        return ""


def make_writer(
    kind: str,
    *,
    source: str,
    page_markers: bool = False,
    chunk_size: int = DEFAULT_CHUNK_SIZE,
    tokenizer: TokenizerSource | None = None,
    chunk_tokens: int | None = None,
    schema: str | None = None,
) -> DocumentWriter:
    """`source` is the name of the document's file. Raises `DocumentError`."""
    source = source.encode(errors="replace").decode()
    match kind:
        case "markdown":
            return MarkdownWriter(page_markers=page_markers)
        case "json":
            return JsonWriter(source)
        case "html":
            return ReportWriter(source)
        case "raw":
            return RawWriter()
        case "chunks":
            return ChunkWriter(source, chunk_limit(chunk_size, tokenizer, chunk_tokens))
        case "fields":
            from mmserve.documents.fields.writer import FieldsWriter  # slow to import

            return FieldsWriter(source, schema or "")
        case _:
            try:
                from mmserve.documents.render.docling import DoclingWriter
            except ImportError as error:
                raise DocumentError(
                    f"Docling's format needs docling-core ({error}); "
                    "in a checkout of mmserve, run: pip install '.[docling]'"
                ) from None
            return DoclingWriter(source)


def write_page(writer: DocumentWriter, number: int, reading: Reading, image: Image | None) -> str:
    """A page that the writer fails on is flagged, and written without its blocks."""
    with flag_errors(reading.findings):
        return writer.page(number, reading, image)
    return writer.page(number, msgspec.structs.replace(reading, blocks=[]), image)
