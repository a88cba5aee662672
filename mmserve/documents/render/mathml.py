"""LaTeX as MathML, which browsers draw with no script and no network."""

from contextlib import suppress
from html import escape, unescape
from xml.etree.ElementTree import Element

from latex2mathml.converter import convert_to_element

# The LaTeX comes from a document, so only these get through: no links, styles or events.
ELEMENTS = {
    *("math", "mrow", "mi", "mn", "mo", "mtext", "mspace", "mstyle", "mpadded", "mphantom", "menclose"),
    *("mfrac", "msqrt", "mroot", "msub", "msup", "msubsup", "munder", "mover", "munderover"),
    *("mtable", "mtr", "mtd"),
}
ATTRIBUTES = {
    *("display", "displaystyle", "scriptlevel", "mathvariant", "linethickness", "columnalign", "width"),
    *("accent", "fence", "form", "stretchy", "movablelimits", "minsize", "maxsize", "lspace", "rspace"),
}
MAX_LATEX_CHARACTERS = 5000


def serialise(element: Element) -> str:
    tag = element.tag if element.tag in ELEMENTS else "mrow"
    attributes = "".join(
        f' {name}="{escape(value)}"' for name, value in element.items() if name in ATTRIBUTES
    )
    # The converter writes symbols as character references, and the document's own text as it is.
    text = escape(unescape(element.text or ""))
    return f"<{tag}{attributes}>{text}{''.join(map(serialise, element))}</{tag}>"


def mathml(latex: str, *, is_block: bool) -> str:
    """LaTeX that cannot be converted is shown as it is."""
    if len(latex) <= MAX_LATEX_CHARACTERS:
        # Models write aligned lines without the environment around them.
        is_aligned = is_block and ("&" in latex or "\\\\" in latex) and "\\begin" not in latex
        source = f"\\begin{{align*}}{latex}\\end{{align*}}" if is_aligned else latex
        with suppress(Exception):  # the converter's errors share no base class
            return serialise(convert_to_element(source, display="block" if is_block else "inline"))
    return f"<code>{escape(latex)}</code>"
