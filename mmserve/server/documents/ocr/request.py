"""What an OCR request asks for."""

import re
from typing import Annotated, Literal
from urllib.parse import unquote, urlsplit

import msgspec

from mmserve.documents.formats.endings import format_by_ending
from mmserve.documents.render.writers import DocumentWriter, make_writer
from mmserve.documents.source.ranges import Pages, parse_page_ranges
from mmserve.errors import BadOption, DocumentError, InvalidRequest
from mmserve.frontend.messages import URL_SCHEME
from mmserve.request import parse_as
from mmserve.server.documents.form import file_name
from mmserve.server.replies import Json

ANNOTATION = "document_annotation_format"
UNSUPPORTED = {
    "bbox_annotation_format": "leave it out",
    "document_annotation_prompt": "values are found by the schema's names and descriptions, so say it there",
}
MEDIA_TYPE = re.compile(r"data:([^;,]{0,100})")
# No other media type is believed: Open WebUI calls every file a PDF.
TEXT_ENDINGS = {
    "text/plain": ".txt",
    "text/markdown": ".md",
    "text/csv": ".csv",
    "text/tab-separated-values": ".tsv",
    "text/html": ".html",
    "message/rfc822": ".eml",
}
NOT_TOO_LONG = msgspec.Meta(max_length=16_384)

Count = Annotated[int, msgspec.Meta(ge=0)]


class OcrOptions(msgspec.Struct, kw_only=True):
    pages: Annotated[str, NOT_TOO_LONG] | Annotated[list[Count], NOT_TOO_LONG] = []
    include_image_base64: bool = False
    image_limit: Count | None = None
    image_min_size: Count = 0
    table_format: Literal["markdown", "html"] | None = None
    extract_header: bool = False
    extract_footer: bool = False
    include_blocks: bool = True
    confidence_scores_granularity: Literal["page", "block", "word"] | None = None
    document_annotation_format: Json | None = None
    read: str | None = None  # not in Mistral's API

    @property
    def pages_from_one(self) -> Pages:
        if isinstance(self.pages, list):
            return [index + 1 for index in self.pages] or None
        pages = re.sub(r"\d{1,17}", lambda index: str(int(index[0]) + 1), self.pages) or None
        try:
            parse_page_ranges(pages)
        except DocumentError:
            raise InvalidRequest("pages must be a list, or like 0-2,6; they count from 0", "pages") from None
        return pages


def parse_ocr_options(fields: Json) -> OcrOptions:
    for name, remedy in UNSUPPORTED.items():
        if fields.get(name):
            raise InvalidRequest(f"{name} is not supported; {remedy}", name)
    return parse_as(OcrOptions, fields)


def document_url(document: object) -> tuple[str, str]:
    """The URL, and the field that holds it."""
    match document:
        case {"document_url": str(url)}:
            return url, "document.document_url"
        case {"image_url": str(url) | {"url": str(url)}}:
            return url, "document.image_url"
    raise InvalidRequest(
        'document must be like {"type": "document_url", "document_url": "data:application/pdf;base64,..."}',
        "document",
    )


def document_name(document: Json, url: str) -> str:
    """Only its ending counts, and only for text, whose bytes do not tell its format."""
    if isinstance(name := document.get("document_name"), str) and format_by_ending(file_name(name)):
        return file_name(name)
    if found := MEDIA_TYPE.match(url):
        return "document" + TEXT_ENDINGS.get(found[1].lower(), "")
    return file_name(unquote(urlsplit(url).path)) if URL_SCHEME.match(url) else ""


def annotation_writers(options: OcrOptions) -> dict[str, DocumentWriter]:
    """The writer of `--schema`, if the request has a schema. A large one takes a while."""
    if (wanted := options.document_annotation_format) is None:
        return {}
    match wanted:
        case {"json_schema": {"schema": dict(schema)}}:
            try:
                return {
                    "fields": make_writer("fields", source="", schema=msgspec.json.encode(schema).decode())
                }
            except BadOption as error:
                raise InvalidRequest(f"{ANNOTATION}.json_schema.{error}", ANNOTATION) from None
    raise InvalidRequest(f"{ANNOTATION} has no schema; put one in its json_schema.schema", ANNOTATION)
