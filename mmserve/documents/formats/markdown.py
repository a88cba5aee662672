"""Markdown as GitHub shows it, by way of HTML."""

from collections.abc import Callable, Sequence
from functools import cache
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from mmserve.documents.formats.html import html_blocks
from mmserve.documents.model import Block

MAX_NESTING = 200


def display_maths(token: Token) -> str:
    return f'<math display="block" alttext="{escape(token.content)}"></math>'


# The tokens whose usual HTML is made for a browser's scripts and links.
RULES: dict[str, Callable[[Token], str]] = {
    "front_matter": lambda token: f'<pre class="language-yaml">{escape(token.content)}</pre>',
    "math_inline": lambda token: f'<math alttext="{escape(token.content)}"></math>',
    "math_block": display_maths,
    "math_block_label": display_maths,
    "footnote_ref": lambda token: f"<sup>{token.meta['id'] + 1}</sup>",
    "footnote_open": lambda token: f'<div role="doc-footnote"><sup>{token.meta["id"] + 1}</sup>',
    "footnote_close": lambda token: "</div>",
    "footnote_anchor": lambda token: "",
}


def render_token(renderer: object, tokens: Sequence[Token], index: int, *_: Any) -> str:
    return RULES[tokens[index].type](tokens[index])


@cache
def parser() -> MarkdownIt:
    made = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
    made.use(front_matter_plugin).use(footnote_plugin)
    made.use(dollarmath_plugin, allow_space=False, allow_digits=False)  # or two prices would be maths
    for name in RULES:
        made.add_render_rule(name, render_token)
    return made


def markdown_blocks(text: str) -> list[Block]:
    return html_blocks(parser().render(text))
