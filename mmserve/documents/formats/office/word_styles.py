"""What a Word file's styles and numbering make of a paragraph or a run."""

import re
from collections import defaultdict

from mmserve.documents.formats.content import Styles
from mmserve.documents.formats.numerals import numeral
from mmserve.documents.formats.office.package import Element, is_true, name_of
from mmserve.documents.model import StyleKind

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
VAL = f"{W}val"
TOGGLES: dict[str, StyleKind] = {"b": "bold", "i": "italic", "strike": "struck", "dstrike": "struck"}
SHIFTS: dict[str, StyleKind] = {"superscript": "raised", "subscript": "lowered"}
Properties = dict[str, str]


def value(element: Element | None, path: str, default: str = "") -> str:
    """Each step of the path is in Word's namespace. A property without a value is switched on."""
    found = None if element is None else element.find(W + path.replace("/", f"/{W}"))
    return default if found is None else str(found.get(VAL, "1"))


def properties_in(holder: Element | None) -> Properties:
    """Those of a pPr or an rPr, by name."""
    if holder is None:
        return {}
    return {name_of(each): each.get(VAL, "1") for each in (*holder, *holder.iterfind(f"{W}numPr/*"))}


def styles_of(run: Properties) -> Styles:
    kinds = {kind for name, kind in TOGGLES.items() if is_true(run.get(name))}
    return frozenset(kinds | {SHIFTS[run["vertAlign"]]} if run.get("vertAlign") in SHIFTS else kinds)


class StyleSheet:
    def __init__(self, root: Element | None) -> None:
        self._styles = (
            {} if root is None else {each.get(f"{W}styleId"): each for each in root.iterfind(f"{W}style")}
        )
        self._resolved: dict[tuple[str, str], Properties] = {}

    def name(self, style: str) -> str:
        """Word's own styles have English names in every language."""
        return value(self._styles.get(style), "name", style).lower()

    def properties(self, style: str, holder: str) -> Properties:
        """Those in its pPr or rPr, over those of the styles that it is based on."""
        if (key := (style, holder)) not in self._resolved:
            self._resolved[key] = {}  # styles may be based on each other in a ring
            if (element := self._styles.get(style)) is not None:
                inherited = self.properties(value(element, "basedOn"), holder)
                self._resolved[key] = inherited | properties_in(element.find(W + holder))
        return self._resolved[key]


class Numbering:
    """Counts a document's numbered paragraphs, whose numbers the file does not hold."""

    def __init__(self, root: Element | None, styles: StyleSheet) -> None:
        children = [] if root is None else list(root)
        self._lists = {each.get(f"{W}numId"): each for each in children if each.tag == f"{W}num"}
        self._abstracts = {
            each.get(f"{W}abstractNumId"): each for each in children if each.tag == f"{W}abstractNum"
        }
        self._styles = styles
        self._counts: dict[str, dict[int, int]] = defaultdict(
            dict
        )  # lists of one abstract list count together
        self._started: set[tuple[str, int]] = set()

    def next_marker(self, list_id: str, depth: int) -> str | None:
        """Empty for a bullet, and None if the paragraph shows no marker."""
        if (own := self._lists.get(list_id)) is None:
            return None
        abstract = value(own, "abstractNumId")
        if link := value(self._abstracts.get(abstract), "numStyleLink"):
            abstract = value(
                self._lists.get(self._styles.properties(link, "pPr").get("numId")), "abstractNumId"
            )
        holders = [each for each in (self._abstracts.get(abstract), own) if each is not None]
        levels = {int(level.get(f"{W}ilvl", 0)): level for each in holders for level in each.iter(f"{W}lvl")}
        counts = self._counts[abstract]

        def start(at: int) -> int:
            return int(value(levels.get(at), "start", "0"))

        restart = value(own.find(f"{W}lvlOverride[@{W}ilvl='{depth}']"), "startOverride")
        if restart and (list_id, depth) not in self._started:
            self._started.add((list_id, depth))
            counts[depth] = int(restart) - 1
        counts[depth] = counts.get(depth, start(depth) - 1) + 1
        for at in range(depth):
            counts.setdefault(at, start(at))
        for at in [at for at in counts if at > depth and value(levels.get(at), "lvlRestart") != "0"]:
            del counts[at]
        level = levels.get(depth)
        if level is None or value(level, "numFmt") == "bullet":
            return ""

        def number(match: re.Match[str]) -> str:
            at = int(match[1]) - 1
            style = "decimal" if is_true(value(level, "isLgl")) else value(levels.get(at), "numFmt")
            return "" if style == "none" else numeral(counts.get(at, start(at)), style)

        return re.sub(r"%(\d)", number, value(level, "lvlText")).strip() or None
