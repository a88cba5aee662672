"""A line of text as Markdown, in which only its own links, styles and maths are markup."""

import re
import string
import unicodedata
from collections.abc import Mapping

from mmserve.documents.latex import MATHS
from mmserve.documents.model import Block, Cell
from mmserve.documents.render.html import tag_html
from mmserve.documents.render.runs import Mark, Run, Tag, nested, safe_url, text_runs

TAG_START = re.compile(r"<(?=[A-Za-z/!?])")
ENTITY = re.compile(r"&(?=#?\w+;)")  # which a viewer reads even in a link's address
MAY_BE_MARKUP = re.compile(r"[*`_\\&<\[\]~$]")
# What a viewer would otherwise take for emphasis, code or an escape.
SPECIAL = re.compile(r"[*`]|(?<![^\W_])_|_(?![^\W_])|\\(?=[!-/:-@\[-`{-~]|$)")
BARE_ADDRESS = re.compile(r"(?i)(?<=[a-z]):(?=//)|(?<=www)\.")
# A viewer ends a bare address before these.
AFTER_ADDRESS = re.compile(r"[*~]*[.,]?(\s|$)")
BLOCK_START = re.compile(
    r"^(\d{1,9}(?=[.)](?:\s|$))|(?=#+(?:\s|$)|>|[-+](?:\s|$)|-[- ]{2}|===|~~~"
    r"|\[(?:(?:\\.|[^\]\\])*\]:|[ xX]\](?!\())))"
)
DELIMITERS = {"bold": "**", "italic": "*", "struck": "~~"}

Piece = str | Tag


def safe_maths(latex: str) -> str:
    """For viewers that know no maths. LaTeX ignores the added spaces."""
    return TAG_START.sub("< ", " ".join(latex.split())).replace("](", "] (")


def inline_maths(latex: str) -> str:
    # Before a space, neither mark can open emphasis.
    spaced = re.sub(r"\*|(?<![A-Za-z0-9])_", r"\g<0> ", latex)
    return f"${safe_maths(spaced)}$"


def break_address(word: str) -> str:
    return BARE_ADDRESS.sub(r"\\\g<0>", word)


def escape_word(word: str, signs: str) -> str:
    """`signs` are those that only the rest of the line makes markup."""
    if not MAY_BE_MARKUP.search(word):
        return word
    escaped = SPECIAL.sub(r"\\\g<0>", word)
    escaped = ENTITY.sub("&amp;", escaped)
    escaped = re.sub(r"<(?=[A-Za-z/!?]|$|[^\s<]*@)", "&lt;", escaped) if word != "<" else escaped
    escaped = escaped.replace("](", "]&#40;")
    for sign in set(signs):
        escaped = escaped.replace(sign, "\\" + sign)
    # A viewer links a bare address, and then shows the escapes in it.
    return escaped if escaped == word else break_address(escaped)


def run_markdown(run: Run, signs: str) -> str:
    if run.is_maths:
        return inline_maths(run.text)
    if not MAY_BE_MARKUP.search(run.text):
        return run.text
    is_link = any(mark.url for mark in run.marks)
    text = " ".join(escape_word(word, signs + "[]" * is_link) for word in run.text.split(" "))
    return text.replace("]:", r"]\:") if is_link else text  # which could define a footnote


def is_apart(outside: Piece, at: int) -> bool:
    """Whether a delimiter beside this piece's character stands between words, for every version of the parser."""
    if isinstance(outside, Tag):
        return outside.mark.kind != "struck"  # GitHub looks through tildes
    char = outside[at]
    return char == " " or char in string.punctuation or unicodedata.category(char).startswith("P")


def delimiter(pieces: list[Piece], start: int, end: int, kind: str) -> str:
    """For the tags at these places. Empty where CommonMark would not read one, as between a colon and a letter."""
    before, first, last, after = (pieces[at] for at in (start - 1, start + 1, end - 1, end + 1))
    if kind == "italic" and any(
        isinstance(each, Tag) and each.mark.kind == "bold" for each in (before, first, last, after)
    ):
        # Stars that touch would be read as one delimiter.
        return "_" if is_apart(before, -1) and is_apart(after, 0) else ""
    opens = is_apart(before, -1) or (isinstance(first, str) and first[0].isalnum())
    closes = is_apart(after, 0) or (isinstance(last, str) and last[-1].isalnum())
    return DELIMITERS.get(kind, "") if opens and closes else ""


def spell_tags(pieces: list[Piece]) -> list[str]:
    """As Markdown where that is read, or else as HTML. The first and last pieces are spaces."""
    spelt = [tag_html(piece) if isinstance(piece, Tag) else piece for piece in pieces]
    starts: dict[Mark, int] = {}
    for index, piece in enumerate(pieces):
        if not isinstance(piece, Tag):
            continue
        start = starts.pop(piece.mark) if piece.is_end else starts.setdefault(piece.mark, index)
        if piece.is_end and piece.mark.url:
            spelt[start - 1] = re.sub(r"!$", r"\\!", spelt[start - 1])
            spelt[start], spelt[index] = "[", f"]({ENTITY.sub('&amp;', safe_url(piece.mark.url))})"
        elif piece.is_end and (text := delimiter(pieces, start, index, piece.mark.kind)):
            spelt[start] = spelt[index] = text
    return spelt


def risky_signs(runs: list[Run], *, is_cell: bool) -> str:
    text = "*".join(run.text for run in runs if not run.is_maths)  # as if with a tag between each two
    has_tags = any(run.marks for run in runs)
    risks = {
        # One alone strikes nothing out, but a cell has more lines.
        "~": is_cell or has_tags or text.count("~") > 1,
        "$": MATHS.search(text),
        "[": has_tags and "^" in text,  # a footnote's label would show the tags in it
    }
    return "".join(sign for sign, is_risky in risks.items() if is_risky)


def inline_markdown(
    holder: Block | Cell, may_hold_latex: bool, comments: Mapping[int, str] | None = None
) -> str:
    """`comments` are put at offsets in the text."""
    pending = dict(comments or {})
    runs = text_runs(holder, may_hold_latex, pending)
    signs = risky_signs(runs, is_cell=isinstance(holder, Cell))
    if len(runs) == 1 and not (runs[0].marks or pending):
        return run_markdown(runs[0], signs)
    pieces: list[Piece] = [" "]
    prose = []  # the places of the pieces that are text outside a link
    for piece in nested(runs):
        if isinstance(piece, Tag):
            pieces.append(piece)
            continue
        pieces += [pending.pop(offset) for offset in sorted(pending) if offset <= piece.start]
        if not (piece.is_maths or any(mark.url for mark in piece.marks)):
            prose.append(len(pieces))
        pieces.append(run_markdown(piece, signs))
    spelt = spell_tags([*pieces, *pending.values(), " "])
    for index in prose:
        # An address that touches what follows would swallow it, as would one in angle brackets.
        if not AFTER_ADDRESS.match("".join(spelt[index + 1 : index + 8])):
            head, space, last = spelt[index].rpartition(" ")
            spelt[index] = head + space + break_address(last).replace("<", "&lt;")
    return "".join(spelt).strip()


def paragraph_markdown(block: Block, comments: Mapping[int, str] | None = None) -> str:
    """Also keeps the line from starting a heading, a list, a quotation or a rule."""
    return BLOCK_START.sub(r"\1\\", inline_markdown(block, block.may_hold_latex, comments))
