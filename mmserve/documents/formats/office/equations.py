"""Office's equations as LaTeX."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import re
import unicodedata

from mmserve.documents.formats.office.package import Element, name_of

M = "{http://schemas.openxmlformats.org/officeDocument/2006/math}"
# Each <name> is the child of that name.
TEMPLATES = {
    "f": r"\frac{<num>}{<den>}",
    "sSup": "{<e>}^{<sup>}",
    "sSub": "{<e>}_{<sub>}",
    "sSubSup": "{<e>}_{<sub>}^{<sup>}",
    "sPre": "{}_{<sub>}^{<sup>}{<e>}",
    "rad": r"\sqrt[<deg>]{<e>}",
    "func": "<fName>{<e>}",
    "limLow": r"\underset{<lim>}{<e>}",
    "limUpp": r"\overset{<lim>}{<e>}",
    "borderBox": r"\boxed{<e>}",
}
OPERATORS = {"∑": "sum", "∏": "prod", "∐": "coprod", "∫": "int", "∬": "iint", "∭": "iiint", "∮": "oint"}
OPERATORS |= {"⋃": "bigcup", "⋂": "bigcap", "⋁": "bigvee", "⋀": "bigwedge"}
ACCENTS = {
    "\u0303": "tilde",
    "\u0304": "bar",
    "\u0305": "bar",
    "\u0307": "dot",
    "\u0308": "ddot",
    "\u20d7": "vec",
}
FENCES = {"": ".", "{": r"\{", "}": r"\}", "⟨": r"\langle ", "⟩": r"\rangle ", "‖": r"\|"}
ESCAPES = str.maketrans(
    {sign: "\\" + sign for sign in "{}%&#_"}
    | {"$": r"\text{\textdollar}", "\\": r"\backslash ", "^": r"\wedge "}
)
FUNCTION = re.compile(r"(?:arc)?(?:sin|cos|tan)|sinh|cosh|tanh|cot|sec|csc|log|ln|exp|lim|min|max|det")


def setting(element: Element, name: str, default: str) -> str:
    found = element.find(f"{element.tag}Pr/{M}{name}")
    return default if found is None else str(found.get(f"{M}val", ""))


def run_latex(run: Element) -> str:
    if run.find("{*}rPr/{*}vanish") is not None:
        return ""
    text = "".join(each.text or "" for each in run.iter(f"{M}t"))
    # PowerPoint writes its variables in Unicode's italic letters.
    text = "".join(unicodedata.normalize("NFKC", char) if char > "\uffff" else char for char in text)
    if FUNCTION.fullmatch(text):
        return f"\\{text} "
    text = text.translate(ESCAPES)
    return rf"\text{{{text}}}" if run.find(f"{M}rPr/{M}nor") is not None else text


def latex(element: Element | None) -> str:
    if element is None:
        return ""

    def child(name: str) -> str:
        return latex(element.find(M + name))

    def each(name: str) -> list[str]:
        return [latex(found) for found in element.iterfind(M + name)]

    match name := name_of(element):
        case "r":
            return run_latex(element)
        case "del" | "moveFrom":
            return ""
        case "f" if setting(element, "type", "") == "noBar":
            return rf"{{{child('num')} \atop {child('den')}}}"
        case "d":
            left, right = setting(element, "begChr", "("), setting(element, "endChr", ")")
            inner = setting(element, "sepChr", "|").join(each("e"))
            return rf"\left{FENCES.get(left, left)}{inner}\right{FENCES.get(right, right)}"
        case "nary":
            sign = setting(element, "chr", "∫")
            limits = (
                f"{mark}{{{text}}}" for mark, text in (("_", child("sub")), ("^", child("sup"))) if text
            )
            return (
                ("\\" + OPERATORS[sign] if sign in OPERATORS else sign) + "".join(limits) + " " + child("e")
            )
        case "acc":
            return f"\\{ACCENTS.get(setting(element, 'chr', ''), 'hat')}{{{child('e')}}}"
        case "bar" | "groupChr":
            side = "over" if setting(element, "pos", "bot") == "top" else "under"
            return f"\\{side}{'line' if name == 'bar' else 'brace'}{{{child('e')}}}"
        case "m" | "eqArr" if name == "m" or len(element.findall(f"{M}e")) > 1:
            return r"\begin{matrix}" + r" \\ ".join(each("mr") or each("e")) + r"\end{matrix}"
        case "mr":
            return " & ".join(each("e"))
        case _ if name in TEMPLATES:
            text = re.sub(r"<(\w+)>", lambda match: child(match[1]), TEMPLATES[name])
            return re.sub(r"^\{(\w)\}", r"\1", text).replace("sqrt[]", "sqrt")
    return "".join(map(latex, element))
