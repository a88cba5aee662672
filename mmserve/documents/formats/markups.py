"""What each kind of document model expects: its prompt, its options and its page size."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmserve.documents.pages.document import Resolution
from mmserve.errors import DocumentError

DOCTAGS_PROMPT = "Convert this page to docling."


@dataclass(frozen=True, kw_only=True)
class Markup:
    name: str
    prompt: str | None  # None for MinerU2.5's two steps
    resolution: Resolution
    system: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelHints:
    """What is known of a model that may tell its markup. A server gives only names."""

    names: list[str]  # the most reliable first
    model_type: str = ""
    has_doctags_tokens: bool = False


# Markup is written in special tokens, which other servers drop unless asked.
KEEP_MARKUP = {"skip_special_tokens": False}
MINERU_OPTIONS = {**KEEP_MARKUP, "repetition_penalty": 1.0, "no_repeat_ngram_size": 100}
DOCTAGS = Markup(
    name="doctags",
    prompt=DOCTAGS_PROMPT,
    resolution=Resolution(dpi=144, max_side=4096, enlarged_side=2048),
    options=KEEP_MARKUP,
)
MINERU_2_5 = Markup(
    name="mineru2.5",
    prompt=None,
    resolution=Resolution(dpi=200, max_side=3500, enlarged_side=2048),
    system="You are a helpful assistant.",
    options=MINERU_OPTIONS,
)
MINERU_2_0 = Markup(
    name="mineru2.0",
    prompt="Document Parsing:",
    resolution=Resolution(dpi=200, max_side=2560, enlarged_side=2048),
    system="A conversation between a user and an LLM-based AI assistant. "
    "The assistant gives helpful and honest answers.",
    options=MINERU_OPTIONS,
)
NO_MARKUP = Markup(name="none", prompt="", resolution=Resolution(dpi=144, max_side=2560, enlarged_side=2048))
MARKUPS = {markup.name: markup for markup in (DOCTAGS, MINERU_2_5, MINERU_2_0, NO_MARKUP)}
# Looked for in a model's names, with all but letters and digits removed.
NAME_HINTS = {"docling": DOCTAGS, "mineru25": MINERU_2_5, "mineru20": MINERU_2_0, "smolvlm": NO_MARKUP}


def guess_markup(hints: ModelHints) -> Markup:
    # The architecture does not tell: SmolVLM shares granite-docling's, but never learnt DocTags.
    if hints.has_doctags_tokens:
        return DOCTAGS
    if hints.model_type == "mineru2_qwen":
        return MINERU_2_0
    for name in hints.names:
        # The last hint in a path is the model's: /srv/docling/MinerU2.5 is not a DocTags model.
        for part in reversed(name.lower().split("/")):
            for hint, markup in NAME_HINTS.items():
                if hint in "".join(filter(str.isalnum, part)):
                    return markup
    return NO_MARKUP


def choose_markup(choice: str, prompt: str | None, hints: ModelHints) -> Markup:
    markup = guess_markup(hints) if choice == "auto" else MARKUPS.get(choice)
    if markup is None:
        raise DocumentError(f"markup is {choice!r}; choose one of auto, {', '.join(MARKUPS)}")
    if markup is NO_MARKUP and prompt is None:
        raise DocumentError(
            f"there is no built-in prompt for {hints.names[0]!r}; give one with --prompt, "
            "or name the model's markup with --markup doctags, mineru2.5 or mineru2.0"
        )
    return markup
