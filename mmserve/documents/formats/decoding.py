"""Bytes as text."""

import re
import unicodedata

import chardet

from mmserve.documents.findings import Finding, Kind
from mmserve.errors import BadDocument, Fault

# What Windows, Office and mail programs save in. With every encoding allowed, short files are misread more often.
ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "koi8-r"),
    *("gb18030", "big5", "cp932", "euc-jp", "iso-2022-jp", "cp949"),
)
CONTROLS = re.compile(r"\x1b\[[\d;]*[mK]|[\x00-\x08\x0e-\x1f\ufeff]")  # the first are a terminal's colours


def tidy(text: str) -> str:
    """Without what does not show, and with each accent on its letter, so that a search finds the word."""
    return unicodedata.normalize("NFC", CONTROLS.sub("", text))


def decode(data: bytes) -> tuple[str, list[Finding]]:
    """A file does not say which code page it is in, so there the finding tells what was assumed."""
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS, no_match_encoding=None)
    if not (encoding := found["encoding"]):
        raise BadDocument("it is not text in any usual encoding; save it as UTF-8", Fault.UNSUPPORTED)
    is_certain = encoding.lower().startswith(("utf", "ascii"))
    findings = [] if is_certain else [Finding(Kind.ENCODING_ASSUMED, values={"encoding": encoding})]
    return tidy(data.decode(encoding)), findings
