"""An e-mail: its subject, its chief headers and its body. Its attachments are documents of their own."""

import codecs
import email.policy
import io
import mimetypes
from collections.abc import Iterator
from email.message import EmailMessage
from typing import Any
from urllib.parse import unquote

import webencodings
from oxmsg import Message

from mmserve.documents.formats.content import Attachment, Content, plain
from mmserve.documents.formats.decoding import decode, tidy
from mmserve.documents.formats.html import html_blocks
from mmserve.documents.formats.text import text_blocks
from mmserve.documents.model import Block
from mmserve.errors import BadDocument, Fault

HEADERS = ("From", "To", "Cc", "Date")
ENCRYPTED_TYPES = ("multipart/encrypted", "application/pkcs7-mime", "application/x-pkcs7-mime")
SEALED = "it is an encrypted or sealed e-mail; save an open copy from the mail program"
# Outlook's numbers for these properties.
DISPLAY_CC, DISPLAY_TO, DISPLAY_NAME, CONTENT_ID, RECIPIENT_TYPE = 0x0E03, 0x0E04, 0x3001, 0x3712, 0x0C15


class Parts:
    """The files in a mail. Those that its body shows are figures, and the rest are attachments."""

    def __init__(self) -> None:
        self._files: list[Attachment] = []
        self._by_url: dict[str, Attachment] = {}
        self._shown: list[Attachment] = []

    def add(self, file: Attachment, content_id: str, location: str = "") -> None:
        self._by_url[f"cid:{content_id.strip('<> ')}"] = self._by_url[unquote(location)] = file
        if not location:  # a saved web page's styles and fonts have one
            self._files.append(file)

    def find_picture(self, url: str) -> bytes:
        if not (url and (file := self._by_url.get(unquote(url)))):
            return b""
        self._shown.append(file)
        return file.data

    @property
    def attachments(self) -> list[Attachment]:
        return [file for file in self._files if file not in self._shown]


def head_blocks(subject: str, headers: dict[str, str], attachments: list[Attachment]) -> list[Block]:
    headers = {**headers, "Attachments": ", ".join(each.name for each in attachments)}
    lines = [plain("text", f"{name}: {value}") for name, value in headers.items() if value]
    return [plain("heading", subject, level=1), *lines] if subject else lines


def leaves(part: EmailMessage) -> Iterator[EmailMessage]:
    """Of a body in several forms, only the richest."""
    if part.get_content_type() in ENCRYPTED_TYPES:
        raise BadDocument(SEALED, Fault.ENCRYPTED)
    if part.get_content_maintype() != "multipart":
        yield part
        return
    if not part.is_multipart():
        raise BadDocument("it is a damaged e-mail, whose parts are missing; save it again")
    children: list[Any] = list(part.iter_parts())
    if part.get_content_subtype() == "alternative":
        bodies = [each for each in children if each.get_body(("html", "plain")) is not None]
        children = bodies[-1:] or children
    for child in children:
        yield from leaves(child)


def payload(part: EmailMessage) -> bytes:
    inner: Any = part.get_payload() if part.is_multipart() else part.get_payload(decode=True)
    return b"\n".join(each.as_bytes() for each in inner) if part.is_multipart() else bytes(inner or b"")


def header(message: EmailMessage, name: str) -> str:
    return " ".join(str(message.get(name, "")).encode(errors="replace").decode().split())


def read_email(data: bytes) -> Content:
    message = email.message_from_bytes(
        data.removeprefix(codecs.BOM_UTF8).lstrip(), policy=email.policy.default
    )
    if not any(name in message for name in (*HEADERS, "Subject", "Content-Type")):
        raise BadDocument("it has none of an e-mail's headers; if it is plain text, name it .txt")
    parts = Parts()
    bodies = []
    for part in leaves(message):
        kind, name = part.get_content_type(), part.get_filename()
        if kind in ("text/plain", "text/html") and not (name or part.is_attachment()):
            bodies.append(part)
            continue
        ending = mimetypes.guess_extension(kind) or ""
        name = name or "attachment"
        # A forwarded mail is named after its subject, which may hold dots.
        if "." not in name or (kind == "message/rfc822" and not name.endswith(ending)):
            name += ending
        file = Attachment(name.encode(errors="replace").decode(), payload(part))
        parts.add(
            file, header(part, "Content-ID"), "" if part.is_attachment() else header(part, "Content-Location")
        )
    blocks = []
    findings = []
    for part in bodies:
        # By the web's table of names, since mail that says Latin-1 or GB2312 uses what Windows added to those.
        if encoding := webencodings.lookup(part.get_content_charset("")):
            text = tidy(webencodings.decode(payload(part), encoding)[0])
        else:
            text, assumed = decode(payload(part))
            findings += assumed
        is_html = part.get_content_subtype() == "html"
        blocks += html_blocks(text, parts.find_picture) if is_html else text_blocks(text)
    head = head_blocks(
        header(message, "Subject"), {name: header(message, name) for name in HEADERS}, parts.attachments
    )
    return Content([head + blocks], parts.attachments, findings)


def read_outlook(data: bytes) -> Content:
    message = Message.load(io.BytesIO(data))
    if message.message_class.upper().endswith(".SMIME"):
        raise BadDocument(SEALED, Fault.ENCRYPTED)
    parts = Parts()
    for each in message.attachments:
        # An attached Outlook item has no bytes of its own, and so is reported as not read.
        name = each.file_name or f"{each.properties.str_prop_value(DISPLAY_NAME) or 'attachment'}.msg"
        held = each.file_bytes if each.attached_by_value else None
        parts.add(Attachment(name, held or b""), each.properties.str_prop_value(CONTENT_ID) or "")
    html = message.html_body
    blocks = html_blocks(html, parts.find_picture) if html else text_blocks(tidy(message.body or ""))

    def recipients(kind: int) -> str:
        chosen = (
            each for each in message.recipients if each.properties.int_prop_value(RECIPIENT_TYPE) == kind
        )
        return ", ".join(
            " ".join(dict.fromkeys(filter(None, (each.name, each.email_address)))) for each in chosen
        )

    headers = {
        "From": str(email.policy.default.header_fetch_parse("From", message.sender or "")),
        "To": recipients(1) or message.properties.str_prop_value(DISPLAY_TO) or "",
        "Cc": recipients(2) or message.properties.str_prop_value(DISPLAY_CC) or "",
        "Date": str(message.sent_date or ""),
    }
    return Content([head_blocks(message.subject, headers, parts.attachments) + blocks], parts.attachments)
