"""A Word file, as one page: where its pages end is known only to the program that lays it out."""

import posixpath
import re
from collections.abc import Iterator
from typing import Any

from docx.opc.package import OpcPackage
from msgspec.structs import replace

from mmserve.documents.formats.content import Attachment, Content, joined, marked, plain
from mmserve.documents.formats.numerals import numeral
from mmserve.documents.formats.office.drawings import DrawingReader
from mmserve.documents.formats.office.package import (
    Element,
    R,
    is_true,
    name_of,
    parse_xml,
    related_to,
    usual_form,
)
from mmserve.documents.formats.office.word_runs import RunReader
from mmserve.documents.formats.office.word_styles import (
    Numbering,
    Properties,
    StyleSheet,
    W,
    properties_in,
    value,
)
from mmserve.documents.formats.tables import FileCell, as_lines, table
from mmserve.documents.model import Block, BlockType, Style

WRAPPERS = ("sdt", "sdtContent", "customXml", "ins", "moveTo")
CODE_STYLE = re.compile(r"preformatted|\b(source ?)?code(block)?$|code block|verbatim")
BODY_OUTLINE = 9  # the outline level of a paragraph that is no heading
FIRST_ROW_LOOK = 0x20


def shown_children(parent: Element, *names: str) -> Iterator[Element]:
    for child in parent.iterchildren("*"):
        if (name := name_of(child)) in names:
            yield child
        elif name in WRAPPERS:
            yield from shown_children(child, *names)


def related_part(part: Any, kind: str) -> Any:
    found = (
        each for each in part.rels.values() if each.reltype.endswith(f"/{kind}") and not each.is_external
    )
    return next((each.target_part for each in found), None)


def root_of(part: Any) -> Element:
    if part is None:
        return None
    return part.element if hasattr(part, "element") else parse_xml(part.blob)


class WordFile:
    """What the body shares with its notes, headers and text boxes."""

    def __init__(self, main: Any) -> None:
        self.main = main
        self.styles = StyleSheet(root_of(related_part(main, "styles")))
        self.numbering = Numbering(root_of(related_part(main, "numbering")), self.styles)
        self.cited: list[Block] = []  # notes that wait for the end of their section
        self.titles: list[Block] = []
        self.inserted: list[Attachment] = []
        self._notes: dict[str, dict[str, Element]] = {}
        self._counts = {"footnote": 0, "endnote": 0}

    def cite(self, reference: Element) -> str:
        kind = name_of(reference).removesuffix("Reference")
        part = related_part(self.main, f"{kind}s")
        if kind not in self._notes:
            root = root_of(part)
            self._notes[kind] = {} if root is None else {each.get(f"{W}id"): each for each in root}
        number = ""
        if not is_true(reference.get(f"{W}customMarkFollows")):
            self._counts[kind] += 1
            number = numeral(self._counts[kind], "decimal" if kind == "footnote" else "lowerRoman")
        if (note := self._notes[kind].pop(reference.get(f"{W}id"), None)) is not None:
            blocks = StoryReader(self, part).blocks(note)
            lines = [plain("text", number, styles=[Style("raised", 0, len(number))])] if number else []
            lines += [line for block in blocks for line in as_lines(block)]
            self.cited.append(replace(joined(lines, " "), type="footnote"))
            self.cited += [block for block in blocks if block.type == "figure"]
        return number

    def margins(self, body: Element, kind: BlockType) -> list[Block]:
        """Each of its headers or its footers once."""
        has_even = is_true(value(root_of(related_part(self.main, "settings")), "evenAndOddHeaders"))
        found: dict[str, Block] = {}
        for reference in body.iter(f"{W}{kind}Reference"):
            is_used = {"first": is_true(value(reference.getparent(), "titlePg")), "even": has_even}
            relation = self.main.rels.get(reference.get(f"{R}id"))
            if relation and is_used.get(reference.get(f"{W}type"), True):
                blocks = StoryReader(self, relation.target_part).blocks(root_of(relation.target_part))
                whole = joined([line for block in blocks for line in as_lines(block)])
                found[whole.text] = replace(whole, type=kind, level=0, depth=0)
        return [block for text, block in found.items() if text]


class StoryReader(DrawingReader):
    """Reads one flow of text: the body, a note, a header or a text box."""

    def __init__(self, file: WordFile, part: Any) -> None:
        super().__init__(related_to(part))
        self._file = file
        self._part = part
        self._runs = RunReader(file.styles, self.related, self.shape_blocks, file.cite)

    def text_blocks(self, body: Element) -> list[Block]:
        if name_of(body) == "txBody":
            return super().text_blocks(body)
        return StoryReader(self._file, self._part).blocks(body)

    def blocks(self, parent: Element, *, takes_notes: bool = False) -> list[Block]:
        blocks: list[Block] = []
        for child in shown_children(parent, "p", "tbl", "altChunk"):
            num_cited = len(self._file.cited)
            if child.tag == f"{W}altChunk":  # a whole file, which Word merges in when it opens this one
                part = self._part.rels[child.get(f"{R}id")].target_part
                self._file.inserted.append(Attachment(posixpath.basename(part.partname), part.blob))
                continue
            new = self._paragraph(child) if child.tag == f"{W}p" else self._table(child)
            if takes_notes and new and new[0].type == "heading":
                blocks += self._file.cited[:num_cited]
                del self._file.cited[:num_cited]
            if new and blocks and new[0].type == blocks[-1].type == "code":
                blocks[-1].text += "\n" + new.pop(0).text
            blocks += new
        return blocks + self._runs.line.take()

    def _paragraph(self, paragraph: Element) -> list[Block]:
        styles, runs = self._file.styles, self._runs
        holder = paragraph.find(f"{W}pPr")
        own = properties_in(holder)
        style = own.get("pStyle", "")
        name = styles.name(style)
        properties = styles.properties(style, "pPr") | own
        level = heading_level(name, properties)
        inherited = styles.properties(style, "rPr")
        kind: BlockType = "heading" if level else "code" if CODE_STYLE.search(name) else "text"
        kind = "caption" if name == "caption" else kind
        # That a heading's style is bold or italic says only that it is a heading.
        runs.add(paragraph, inherited if kind == "text" else {"vanish": inherited.get("vanish", "")})
        beside, runs.beside = runs.beside, []
        mark = inherited | properties_in(None if holder is None else holder.find(f"{W}rPr"))
        if "del" in mark or "moveFrom" in mark:
            return beside  # without its mark, it runs on into the next paragraph
        blocks = runs.line.take(kind, level=level)
        if is_true(mark.get("vanish")) and not blocks:
            return beside
        depth = int(properties.get("ilvl", 0))
        marker = self._file.numbering.next_marker(properties.get("numId", ""), depth)
        for block in blocks:
            if marker is not None and kind == "text":
                # "List Bullet 2" is a list of its own, further in.
                block.type = "list_item"
                block.depth = depth or (int(name[-1]) - 1 if re.fullmatch(r"list \w+ [1-9]", name) else 0)
        blocks = [marked(marker or "", block) for block in blocks]
        if name == "title":
            self._file.titles += blocks
        return blocks + beside

    def _table(self, element: Element) -> list[Block]:
        cells: list[FileCell] = []
        above: dict[int, FileCell] = {}
        row = 0
        for line in shown_children(element, "tr"):
            settings = properties_in(line.find(f"{W}trPr"))
            if "del" in settings:
                continue
            column = int(settings.get("gridBefore", 0))
            new: list[FileCell] = []
            merged: list[FileCell] = []
            for cell in shown_children(line, "tc"):
                own = properties_in(cell.find(f"{W}tcPr"))
                span = int(own.get("gridSpan", 1))
                if own.get("vMerge", "restart") != "restart" and column in above:
                    merged.append(above[column])
                elif own.get("hMerge", "restart") != "restart" and new:
                    new[-1].column_span += span
                else:
                    blocks = [] if "cellDel" in own else self.blocks(cell)
                    new.append(FileCell(blocks, row, column, 1, span, is_true(settings.get("tblHeader"))))
                column += span
            if is_true(settings.get("hidden")) and not any(each.blocks for each in new):
                continue
            for each in merged:
                each.row_span += 1
            above = {each.column: each for each in merged + new}
            cells += new
            row += 1
        if len(cells) == 1:  # a frame
            return cells[0].blocks
        look = element.find(f"{W}tblPr/{W}tblLook")
        has_header = look is not None and (
            is_true(look.get(f"{W}firstRow")) or bool(int(look.get(f"{W}val", "0"), 16) & FIRST_ROW_LOOK)
        )
        return table(cells, has_header=has_header)


def heading_level(style_name: str, properties: Properties) -> int:
    """0 if it is no heading."""
    if named := re.fullmatch(r"heading ?([1-9])|title", style_name):
        return int(named[1] or 1)
    outline = int(properties.get("outlineLvl", BODY_OUTLINE))
    return 0 if outline >= BODY_OUTLINE else outline + 1


def read_word(data: bytes) -> Content:
    # Not by `docx.Document`, which refuses templates and files with macros.
    main = OpcPackage.open(usual_form(data)).main_document_part
    file = WordFile(main)
    body = root_of(main).find(f"{W}body")
    blocks = StoryReader(file, main).blocks(body, takes_notes=True) + file.cited
    titles = set(map(id, file.titles))
    if any(id(block) in titles for block in blocks):
        for block in blocks:
            block.level += block.type == "heading" and id(block) not in titles
    return Content([file.margins(body, "header") + blocks + file.margins(body, "footer")], file.inserted)
