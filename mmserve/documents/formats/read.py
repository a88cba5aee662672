"""Any file that is not drawn, to its pages. A format's library is imported when a file first needs it."""

from pathlib import Path

from mmserve.documents.formats.content import Content
from mmserve.documents.formats.endings import Format, format_by_ending
from mmserve.documents.formats.identify import identify
from mmserve.documents.formats.libreoffice import CONVERSIONS, NeedsFolder, convert
from mmserve.errors import BadDocument, DocumentError

MAX_REASON_CHARS = 120


def read_text(data: bytes, kind: Format) -> Content:
    from mmserve.documents.formats.decoding import decode

    text, findings = decode(data)
    match kind:
        case Format.HTML:
            from mmserve.documents.formats.html import html_blocks

            blocks = html_blocks(text)
        case Format.MARKDOWN:
            from mmserve.documents.formats.markdown import markdown_blocks

            blocks = markdown_blocks(text)
        case _:
            from mmserve.documents.formats.text import csv_blocks, text_blocks

            blocks = csv_blocks(text) if kind is Format.CSV else text_blocks(text)
    return Content([blocks], findings=findings)


def read_as(data: bytes, kind: Format) -> Content:
    match kind:
        case Format.WORD:
            from mmserve.documents.formats.office.word import read_word

            return read_word(data)
        case Format.POWERPOINT:
            from mmserve.documents.formats.office.powerpoint import read_powerpoint

            return read_powerpoint(data)
        case Format.EXCEL:
            from mmserve.documents.formats.office.excel import read_excel

            return read_excel(data)
        case Format.EMAIL | Format.OUTLOOK:
            from mmserve.documents.formats.mail import read_email, read_outlook

            return read_email(data) if kind is Format.EMAIL else read_outlook(data)
    return read_text(data, kind)


def read_content(data: bytes, name: str, scratch: Path | None = None) -> Content:
    """It has at least one page. Raises `BadDocument` or `NeedsFolder`."""
    kind = format_by_ending(name)
    try:
        kind = identify(data, name)
        if kind in CONVERSIONS:
            kind, data = convert(data, kind, scratch)
        content = read_as(data, kind)
    except (DocumentError, MemoryError, NeedsFolder):
        raise
    except ImportError as error:
        raise DocumentError(f"reading it needs the package {error.name}; install mmserve again") from error
    except Exception as error:  # given a damaged file, the libraries raise nearly every kind
        reason = f"{type(error).__name__}: {str(error)[:MAX_REASON_CHARS]}"
        raise BadDocument(
            f"it is a damaged {kind or 'file'} ({reason}); save it or fetch it again"
        ) from error
    content.pages = content.pages or [[]]
    return content
