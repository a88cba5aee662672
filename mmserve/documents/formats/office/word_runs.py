"""The runs of a Word paragraph, as Word shows them with every revision accepted."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import re
from collections.abc import Callable
from dataclasses import dataclass

from mmserve.documents.formats.content import Line, plain
from mmserve.documents.formats.office.equations import latex
from mmserve.documents.formats.office.package import Element, R, Related, is_true, name_of
from mmserve.documents.formats.office.word_styles import (
    Properties,
    StyleSheet,
    W,
    properties_in,
    styles_of,
    value,
)
from mmserve.documents.model import Block

CHARACTERS = {"tab": " ", "ptab": " ", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
UNSHOWN = ("pPr", "rPr", "sdtPr", "sdtEndPr", "del", "moveFrom", "rt", "rubyPr")
# The commonest signs of two fonts that are not in Unicode, by their codes.
SYMBOLS = {
    "Symbol": str.maketrans(
        "abcdefghiklmnpqrstuwxyzDFGLPQSW£³´¸¹»®·¥Ö", "αβχδεφγηικλμνπθρστυωξψζΔΦΓΛΠΘΣΩ≤≥×÷≠≈→•∞√"
    ),
    "Wingdings": str.maketrans("o¨ûüýþàè", "☐☐✗✓☒☑→→"),
}
LINK_FIELD = re.compile(r'\s*HYPERLINK\s+"([^"]+)"')


@dataclass
class Field:
    """Word computes its text from a code, and keeps the latest result after that."""

    code: str = ""
    has_result: bool = False


def link_in(code: str) -> str:
    return match[1] if (match := LINK_FIELD.match(code)) else ""


def symbol(element: Element) -> str:
    code = int(element.get(f"{W}char", "20"), 16)
    font = element.get(f"{W}font", "")
    return chr(SYMBOLS.get(font, {}).get(code & 0xFF, code & 0xFF if font == "Symbol" else code))


class RunReader:
    def __init__(
        self,
        styles: StyleSheet,
        related: Related,
        draw: Callable[[Element], list[Block]],
        cite: Callable[[Element], str],
    ) -> None:
        """`cite` takes a reference to a note, and gives its number."""
        self.line = Line()
        self.beside: list[Block] = []  # the pictures, text boxes and formulas of the paragraph
        self._styles = styles
        self._related = related
        self._draw = draw
        self._cite = cite
        self._fields: list[Field] = []  # those that are open, which may last many paragraphs

    def add(self, parent: Element, inherited: Properties, url: str = "") -> None:
        for child in parent.iterchildren("*"):
            match name := name_of(child):
                case "r":
                    self._add_run(child, inherited, url)
                case "hyperlink":
                    target, anchor = self._related(child.get(f"{R}id")).url, child.get(f"{W}anchor")
                    self.add(child, inherited, f"{target}#{anchor}" if anchor else target)
                case "fldSimple":
                    self.add(child, inherited, link_in(child.get(f"{W}instr", "")) or url)
                case "oMath":
                    self.line.add_maths(latex(child))
                case "oMathPara":
                    self.beside += [plain("formula", text) for each in child if (text := latex(each).strip())]
                case "AlternateContent":
                    self.add(child[0], inherited, url)
                case _ if name not in UNSHOWN:
                    self.add(child, inherited, url)

    def _add_run(self, run: Element, inherited: Properties, url: str) -> None:
        own = properties_in(run.find(f"{W}rPr"))
        properties = inherited | self._styles.properties(own.get("rStyle", ""), "rPr") | own
        styles = styles_of(properties)
        for child in run.iterchildren("*"):
            name = name_of(child)
            if name == "fldChar":
                self._mark_field(child, is_shown=not is_true(properties.get("vanish")))
            elif name == "instrText" and self._fields:
                self._fields[-1].code += child.text or ""
            elif is_true(properties.get("vanish")) or not all(field.has_result for field in self._fields):
                continue
            elif name in ("t", "sym", *CHARACTERS):
                text = CHARACTERS.get(name) or (symbol(child) if name == "sym" else child.text or "")
                link = next(filter(None, (link_in(field.code) for field in self._fields)), url)
                self.line.add(text.replace("\xad", ""), styles, link)
            elif name in ("footnoteReference", "endnoteReference"):
                self.line.add(self._cite(child), ["raised"])
            elif name in ("drawing", "pict", "object", "AlternateContent"):
                self.beside += self._draw(child)
            elif name == "ruby":
                self.add(child, inherited, url)

    def _mark_field(self, mark: Element, *, is_shown: bool) -> None:
        kind = mark.get(f"{W}fldCharType")
        if kind == "begin":
            self._fields.append(Field())
            for box in mark.iterfind(f"{W}ffData/{W}checkBox") if is_shown else ():
                self.line.add("☒" if is_true(value(box, "checked", value(box, "default"))) else "☐")
            for menu in mark.iterfind(f"{W}ffData/{W}ddList") if is_shown else ():
                chosen = menu.findall(f"{W}listEntry")[int(value(menu, "result", "0")) :]
                self.line.add(chosen[0].get(f"{W}val", "") if chosen else "")
        elif self._fields and kind == "separate":
            self._fields[-1].has_result = True
        elif self._fields:
            self._fields.pop()
