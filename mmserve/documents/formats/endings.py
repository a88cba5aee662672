"""Which endings of a file's name mean a document. This is the one list of them."""

from enum import StrEnum
from pathlib import PurePath


class Format(StrEnum):
    """Each value is the format's name in a message."""

    PDF = "PDF"
    IMAGE = "image"
    WORD = "Word file"
    POWERPOINT = "PowerPoint file"
    EXCEL = "Excel file"
    HTML = "HTML file"
    MARKDOWN = "Markdown file"
    TEXT = "text file"
    CSV = "CSV file"
    EMAIL = "e-mail"
    OUTLOOK = "Outlook message"
    # LibreOffice converts these.
    WRITER = "old Word, RTF or OpenDocument text file"
    IMPRESS = "old PowerPoint or OpenDocument presentation file"
    CALC = "binary Excel or OpenDocument spreadsheet file"


ENDINGS = {
    Format.PDF: ".pdf",
    Format.IMAGE: ".jpg .jpeg .jpe .jfif .jif .pjpeg .pjp .mpo .png .apng .webp .tif .tiff .bmp .gif .avif"
    " .heic .heif .hif",
    Format.WORD: ".docx .docm .dotx .dotm",
    Format.POWERPOINT: ".pptx .pptm .ppsx .ppsm .potx .potm",
    Format.EXCEL: ".xlsx .xlsm .xltx .xltm",
    Format.HTML: ".html .htm .xhtml",
    Format.MARKDOWN: ".md .markdown",
    Format.TEXT: ".txt .text",
    Format.CSV: ".csv .tsv",
    Format.EMAIL: ".eml .mht .mhtml",
    Format.OUTLOOK: ".msg",
    Format.WRITER: ".doc .dot .rtf .odt .ott",
    Format.IMPRESS: ".ppt .pps .pot .odp .otp",
    Format.CALC: ".xls .xlt .xlsb .ods .ots",
}
FORMATS = {ending: kind for kind, endings in ENDINGS.items() for ending in endings.split()}
# Documents that are not read. One in a folder shows in the exit code.
UNREAD = (
    ".epub .mobi .azw3 .fb2 .chm .djvu .xps .oxps .ofd .ps .pages .numbers .wpd .wps .et .dps .hwp .hwpx"
    " .one .vsd .vsdx .odg .mbox .pst .jp2 .jxl"
)
UNREAD_ENDINGS = frozenset(UNREAD.split())
# Office keeps a file of this name beside each document that is open. It holds only the user's name.
OWNER_FILE_PREFIX = "~$"


def format_by_ending(name: str) -> Format | None:
    return FORMATS.get(PurePath(name).suffix.lower())


def is_document(name: str) -> bool:
    """Whether a file of this name that lies in a folder is to be read."""
    return format_by_ending(name) is not None and not PurePath(name).name.startswith(OWNER_FILE_PREFIX)
