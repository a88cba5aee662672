"""What a page's own styles say of its text. Style sheets that it links to are not fetched."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

import tinycss2
from selectolax.lexbor import LexborHTMLParser, SelectolaxError

from mmserve.documents.formats.content import Styles
from mmserve.documents.model import StyleKind

HIDING = {"display": "none", "visibility": "hidden|collapse", "opacity": r"0(\.0*)?%?"}
STYLES: dict[StyleKind, tuple[str, str]] = {
    "bold": ("font-weight", "bold(er)?|[6-9]00"),
    "italic": ("font-style", "italic|oblique"),
    "struck": ("text-decoration", ".*line-through.*"),
    "raised": ("vertical-align", "super"),
    "lowered": ("vertical-align", "sub"),
}
IS_ZERO = re.compile(r"0(\.0*)?([a-z]*|%)").fullmatch
IS_FAR_OFF = re.compile(r"-\d{4,}.*").fullmatch


def declared(source: Any) -> dict[str, str]:
    return {
        each.lower_name: tinycss2.serialize(each.value).strip().lower()
        for each in tinycss2.parse_blocks_contents(source)
        if each.type == "declaration"
    }


@lru_cache(1024)
def inline_style(style: str) -> dict[str, str]:
    return declared(style)


def hides(values: dict[str, str]) -> bool:
    is_flat = any(IS_ZERO(values.get(name, "")) for name in ("height", "max-height", "width", "max-width"))
    return (
        any(re.fullmatch(pattern, values.get(name, "")) for name, pattern in HIDING.items())
        or (is_flat and values.get("overflow") == "hidden")
        or any(IS_FAR_OFF(values.get(name, "")) for name in ("left", "top", "text-indent"))
    )


def styles_of(values: dict[str, str]) -> Styles:
    return frozenset(
        kind for kind, (name, value) in STYLES.items() if re.fullmatch(value, values.get(name, ""))
    )


def style_rules(rules: list[Any], is_conditional: bool = False) -> Iterator[tuple[str, dict[str, str], bool]]:
    for rule in rules:
        if rule.type == "qualified-rule":
            yield tinycss2.serialize(rule.prelude), declared(rule.content), is_conditional
        elif (
            rule.type == "at-rule"
            and rule.lower_at_keyword in ("media", "supports", "layer")
            and rule.content
        ):
            yield from style_rules(tinycss2.parse_rule_list(rule.content), True)


def hidden_by_sheets(tree: LexborHTMLParser) -> set[int]:
    """The nodes that one rule hides and no rule shows. What any screen or printer shows is kept."""
    hidden: set[tuple[int, str]] = set()
    shown: set[tuple[int, str]] = set()
    for sheet in tree.css("style"):
        has_media = sheet.attrs.sget("media").strip() not in ("", "all", "screen")
        for selector, values, is_conditional in style_rules(
            tinycss2.parse_stylesheet(sheet.text()), has_media
        ):
            # Pages fade their text in from no opacity, by animations and scripts.
            for name in values.keys() & {"display", "visibility"}:
                is_hiding = hides({name: values[name]})
                if not (is_hiding and is_conditional):
                    with suppress(SelectolaxError):  # a browser also skips a selector that it does not know
                        (hidden if is_hiding else shown).update(
                            (each.mem_id, name) for each in tree.css(selector)
                        )
    return {node for node, _ in hidden - shown}
