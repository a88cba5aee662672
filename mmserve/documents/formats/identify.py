"""Which format a file is in. Its bytes decide where they can, since files are often misnamed."""

import io
import re
import struct
import zipfile
from typing import Any

from mmserve.documents.formats.endings import Format, format_by_ending
from mmserve.errors import BadDocument, Fault

MAX_UNPACKED_BYTES = 512 * 2**20
ZIP = b"PK\x03\x04"
OLE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # the container of the old Office formats, Outlook and encrypted files
RTF = b"{\\rtf"
DRAWN_SIGNATURE = re.compile(
    rb"\s*%PDF-|\x89PNG|\xff\xd8\xff|II[*+]\0|MM\0[*+]|GIF8[79]a|RIFF....WEBP|\0\0\0.ftyp", re.DOTALL
)
HTML_START = re.compile(
    rb"(?is)\W*?(?:<\?xml[^>]*>\s*)?(?:<!--.*?-->\s*)*+<(?:!doctype html|html|head|body|meta|table)\b"
)
TEXT_FORMATS = (Format.HTML, Format.MARKDOWN, Format.TEXT, Format.CSV, Format.EMAIL)
# By the type of the archive's main part, or of the archive.
ARCHIVE_TYPES = {
    rb"(wordprocessingml|ms-word)[\w.]*\.main\+xml": Format.WORD,
    rb"(presentationml|ms-powerpoint)[\w.]*\.main\+xml": Format.POWERPOINT,
    rb"(spreadsheetml|ms-excel)[\w.]*\.main\+xml": Format.EXCEL,
    rb"ms-excel\.sheet\.binary|opendocument\.spreadsheet": Format.CALC,
    rb"opendocument\.text": Format.WRITER,
    rb"opendocument\.presentation": Format.IMPRESS,
}
STREAMS = {
    "WordDocument": Format.WRITER,
    "PowerPoint Document": Format.IMPRESS,
    "Workbook": Format.CALC,
    "Book": Format.CALC,
    "__properties_version1.0": Format.OUTLOOK,
}
WORD_IS_ENCRYPTED = 0x100  # among the flags at the start of its stream
EXCEL_PASSWORD_RECORD = 0x2F  # which follows the first record


def encrypted() -> BadDocument:
    # Not `Fault.ENCRYPTED`, which asks for a password: that opens only PDFs.
    return BadDocument("it is an encrypted Office file; save a copy without its password", Fault.UNSUPPORTED)


def is_drawn(head: bytes, name: str) -> bool:
    """Whether to try it as a PDF or an image. A web page named .pdf is a download that failed, and is refused there."""
    if head.startswith((ZIP, OLE, RTF)):
        return False
    if not head or DRAWN_SIGNATURE.match(head):
        return bool(head) or format_by_ending(name) not in TEXT_FORMATS
    named = format_by_ending(name)
    return named in (Format.PDF, Format.IMAGE) or not (named or HTML_START.match(head))


def archive_format(data: bytes) -> Format:
    archive = zipfile.ZipFile(io.BytesIO(data))
    # `zipfile` never gives more of a member than the size that it states.
    if sum(each.file_size for each in archive.infolist()) > MAX_UNPACKED_BYTES:
        raise BadDocument(
            f"it unpacks to more than {MAX_UNPACKED_BYTES // 2**20} MiB; split it, or take out its videos",
            Fault.TOO_LARGE,
        )

    def read(name: str) -> bytes:
        return archive.read(name) if name in archive.NameToInfo else b""

    if any(each.flag_bits & 1 for each in archive.infolist()) or b"encryption-data" in read(
        "META-INF/manifest.xml"
    ):
        raise encrypted()
    types = read("mimetype") + read("[Content_Types].xml")
    for pattern, kind in ARCHIVE_TYPES.items():
        if re.search(pattern, types):
            return kind
    raise BadDocument("it is a ZIP archive, but no Office or OpenDocument file; unpack it", Fault.UNSUPPORTED)


def container_format(data: bytes) -> Format:
    import olefile

    file: Any = olefile.OleFileIO(io.BytesIO(data))
    if file.exists("EncryptedPackage") or file.exists("EncryptedSummary"):
        raise encrypted()
    for stream, kind in STREAMS.items():
        if file.exists(stream):
            head = file.openstream(stream).read(64).ljust(64, b"\0")
            if kind is Format.WRITER and struct.unpack_from("<H", head, 10)[0] & WORD_IS_ENCRYPTED:
                raise encrypted()
            if kind is Format.CALC and head[20:22] == struct.pack("<H", EXCEL_PASSWORD_RECORD):
                raise encrypted()
            return kind
    raise BadDocument(
        "it is a Microsoft file, but not Word's, PowerPoint's, Excel's or Outlook's; export it as PDF",
        Fault.UNSUPPORTED,
    )


def identify(data: bytes, name: str) -> Format:
    """For a file that is not drawn."""
    if data.startswith(ZIP):
        return archive_format(data)
    if data.startswith(OLE):
        return container_format(data)
    if data.startswith(RTF):
        return Format.WRITER
    named = format_by_ending(name)
    if named and named in TEXT_FORMATS:
        return named
    # Web applications export pages and tabbed text under the names of Word and Excel.
    head = data[:1024]
    if HTML_START.match(head):
        return Format.HTML
    if re.match(rb"(?im)(?:^[\w-]+:.*\n)*?mime-version:", head):
        return Format.EMAIL
    if b"<?mso-application" in head and named in (Format.WRITER, Format.CALC):
        return named
    if named is Format.CALC and b"\t" in head and (b"\0" not in head or head.startswith(b"\xff\xfe")):
        return Format.CSV
    raise BadDocument(f"it is no {named}, despite its name; fetch it again, or give it its true ending")
