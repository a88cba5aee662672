"""The multipart form of `/v1/parse`, of a job and of a file."""

import json
import re
from dataclasses import dataclass
from typing import Any, BinaryIO, NamedTuple, TypeVar, get_type_hints
from urllib.parse import unquote

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from mmserve.documents.fields.schema import MAX_SCHEMA_BYTES, decode
from mmserve.documents.options import LOCAL_OPTIONS, OutputOptions, ParseOptions
from mmserve.errors import InvalidRequest
from mmserve.request import parse_as
from mmserve.server.keys import tenant_of, with_own_cache
from mmserve.server.limits import decode_object, read_chunks
from mmserve.server.settings import ServerConfig

MAX_FIELDS = 32
MAX_NAME_CHARACTERS = 255
HOW_TO_SEND = "send one document as multipart/form-data in the field file, as curl -F file=@report.pdf does"
ESCAPED_IN_NAMES = re.compile("%22|%0D|%0A")  # by browsers and curl
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    """The fields that only an upload has."""

    model: str = ""  # any name will do
    figures: bool = True
    stream: bool = False
    preview: bool = False


RECORDS = (ParseOptions, OutputOptions, ReplyOptions)
# A form has only text, where Python has lists and dictionaries.
FIELD_TYPES = {
    name: kind
    for record in RECORDS
    for name, kind in get_type_hints(record).items()
    if name not in LOCAL_OPTIONS
} | {
    "pages": str,
    "extra_body": str,
}


class SentForm(NamedTuple):
    """As it was sent, which is how a job keeps it."""

    file: BinaryIO
    name: str  # of the file, without a folder
    fields: dict[str, str]
    tenant: str

    @property
    def wants_stream(self) -> bool:
        return parse_as(bool, self.fields.get("stream", False), "stream")


class ParseForm(NamedTuple):
    name: str
    options: ParseOptions
    outputs: OutputOptions
    reply: ReplyOptions


class InMemoryParser(MultiPartParser):
    spool_max_size = 0  # never moves the file to disk


async def read_form(request: Request, config: ServerConfig) -> SentForm:
    """Options may be in the query string too. An empty one counts as absent, as a browser's form sends it."""
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise InvalidRequest(f"the body is not a multipart form; {HOW_TO_SEND}", "file")
    parser = InMemoryParser(
        request.headers,
        read_chunks(request, config),
        max_files=2,  # the document and a schema
        max_fields=MAX_FIELDS,
        max_part_size=MAX_SCHEMA_BYTES,
    )
    try:
        form = await parser.parse()
    except (MultiPartException, ValueError) as error:  # older Starlettes let the parser's own errors through
        reason = getattr(error, "message", "it is malformed").rstrip(".")
        raise InvalidRequest(f"the form cannot be read ({reason}); {HOW_TO_SEND}", "file") from None
    fields = {**request.query_params, **form}
    if isinstance(schema := fields.get("schema"), UploadFile):
        data = await schema.read(MAX_SCHEMA_BYTES + 1)
        fields["schema"] = json.dumps(decode(data), ensure_ascii=False) if data else ""
    if not isinstance(file := fields.pop("file", None), UploadFile):
        raise InvalidRequest(f"the form holds no file in the field file; {HOW_TO_SEND}", "file")
    if len(form.getlist("file")) > 1 or any(isinstance(value, UploadFile) for value in fields.values()):
        raise InvalidRequest(f"the form holds a second file; {HOW_TO_SEND}", "file")
    given = {name.replace("-", "_"): str(value) for name, value in fields.items() if value}
    return SentForm(file.file, file_name(file.filename or ""), given, tenant_of(request.scope))


def file_name(sent: str) -> str:
    name = re.split(r"[/\\]", sent)[-1]  # some clients send a whole path
    return ESCAPED_IN_NAMES.sub(lambda found: unquote(found[0]), name)[-MAX_NAME_CHARACTERS:] or "document"


def parse_form(sent: SentForm, config: ServerConfig) -> ParseForm:
    """A large schema takes a while."""
    values = typed_values(sent.fields)
    values["extra_body"] = read_extra_body(values.get("extra_body", "{}"), config)
    reply = record_of(ReplyOptions, values)
    if reply.preview and not reply.stream:
        raise InvalidRequest("preview is only for a stream; add stream=true, or leave it out", "preview")
    options = upload_options(values, sent.tenant, config)
    return ParseForm(sent.name, options, record_of(OutputOptions, values), reply)


def typed_values(fields: dict[str, Any]) -> dict[str, Any]:
    if unknown := next((name[:40] for name in fields if name not in FIELD_TYPES), None):
        raise InvalidRequest(f"{unknown} is not an option; choose from {', '.join(FIELD_TYPES)}", unknown)
    return {name: parse_as(FIELD_TYPES[name], value, name) for name, value in fields.items()}


def record_of(record: type[T], values: dict[str, Any]) -> T:
    return record(**{name: values[name] for name in get_type_hints(record) if name in values})


def upload_options(values: dict[str, Any], tenant: str, config: ServerConfig) -> ParseOptions:
    """With the server's defaults, and the cache of the request's key."""
    defaults = {"read": config.parse_read, "markup": config.parse_markup, "prompt": config.parse_prompt}
    extra_body = with_own_cache(values.get("extra_body", {}), tenant)
    return record_of(ParseOptions, defaults | values | {"extra_body": extra_body})


def read_extra_body(text: str, config: ServerConfig) -> dict[str, Any]:
    try:
        return decode_object(bytearray(text.encode()), config.max_json_depth)
    except InvalidRequest:
        raise InvalidRequest('extra_body must be a JSON object, such as {"top_k": 1}', "extra_body") from None
