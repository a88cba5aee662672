"""What each kind of document model expects: its prompt, its options and its page size."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmserve.documents.pages.document import Resolution
from mmserve.errors import DocumentError

DOCTAGS_PROMPT = "Convert this page to docling."


@dataclass(frozen=True)
class Markup:
    prompt: str | None  # None for MinerU2.5's two steps
    resolution: Resolution
    system: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)


# Markup is written in special tokens, which other servers drop unless asked.
KEEP_MARKUP = {"skip_special_tokens": False}
MINERU_OPTIONS = {**KEEP_MARKUP, "repetition_penalty": 1.0, "no_repeat_ngram_size": 100}
MARKUPS = {
    "doctags": Markup(DOCTAGS_PROMPT, Resolution(144, 4096, 2048), options=KEEP_MARKUP),
    "mineru2.5": Markup(None, Resolution(200, 3500, 2048), "You are a helpful assistant.", MINERU_OPTIONS),
    "mineru2.0": Markup(
        "Document Parsing:",
        Resolution(200, 2560, 2048),
        "A conversation between a user and an LLM-based AI assistant. "
        "The assistant gives helpful and honest answers.",
        MINERU_OPTIONS,
    ),
    "none": Markup("", Resolution(144, 2560, 2048)),
}
# Tried in order, on a model's names with all but letters and digits removed.
NAME_HINTS = {"docling": "doctags", "mineru25": "mineru2.5", "mineru20": "mineru2.0"}
TYPE_HINTS = {"idefics3": "doctags", "mineru2_qwen": "mineru2.0"}


def choose_markup(choice: str, prompt: str | None, names: list[str], model_type: str = "") -> str:
    if choice == "auto":
        # The last hint in a path is the model's: /srv/docling/MinerU2.5 is not a DocTags model.
        parts = ["".join(filter(str.isalnum, p.lower())) for name in names for p in name.split("/")[::-1]]
        hinted = (markup for part in parts for hint, markup in NAME_HINTS.items() if hint in part)
        choice = TYPE_HINTS.get(model_type) or next(hinted, "none")
    if choice not in MARKUPS:
        raise DocumentError(f"markup is {choice!r}; choose one of auto, {', '.join(MARKUPS)}")
    if choice == "none" and prompt is None:
        raise DocumentError(
            f"there is no built-in prompt for {names[0]!r}; give one with --prompt, "
            "or name the model's markup with --markup doctags, mineru2.5 or mineru2.0"
        )
    return choice
