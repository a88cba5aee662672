"""What the three kinds of Office file share: an archive of XML parts that refer to each other."""

import io
import re
import zipfile
from collections.abc import Callable
from typing import Any, NamedTuple

from lxml import etree

Element = Any  # lxml's, which has no types
R = "{http://schemas.openxmlformats.org/officeDocument/2006/relationships}"
STRICT = re.compile(rb"http://purl\.oclc\.org/ooxml/(\w+)/(\w+)")
# Office opens a file with a part that leads nowhere. The libraries would look for it in the archive.
DEAD_END = re.compile(rb'(<Relationship(?![^>]*TargetMode)[^>]*) Target="(?:[./]*NULL|#[^"]*)"')


class Target(NamedTuple):
    """What a part refers to: another part, or an address, which is never opened."""

    data: bytes = b""
    url: str = ""


Related = Callable[[str | None], Target]


def related_to(part: Any) -> Related:
    """For a part of python-docx's or python-pptx's."""

    def find(name: str | None) -> Target:
        if (relation := part.rels.get(name)) is None:
            return Target()
        return Target(url=relation.target_ref) if relation.is_external else Target(relation.target_part.blob)

    return find


def parse_xml(data: bytes) -> Element:
    return etree.fromstring(data, etree.XMLParser(resolve_entities=False, remove_comments=True))


def name_of(element: Element) -> str:
    """Without its namespace."""
    return str(element.tag).rpartition("}")[2]


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")


def usual_form(data: bytes) -> io.BytesIO:
    """The libraries do not know the namespaces of a file that was saved as "Strict Open XML"."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    relations = b"".join(archive.read(name) for name in archive.namelist() if name.endswith(".rels"))
    if not (STRICT.search(relations) or DEAD_END.search(relations)):
        return io.BytesIO(data)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name in archive.namelist():
            part = archive.read(name)
            if name.endswith((".xml", ".rels")):
                part = STRICT.sub(rb"http://schemas.openxmlformats.org/\1/2006/\2", part)
            if name.endswith(".rels"):
                part = DEAD_END.sub(rb'\1 Target="#" TargetMode="External"', part)
            copy.writestr(name, part)
    return file
