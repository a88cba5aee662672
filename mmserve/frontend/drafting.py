"""Gives each request its drafter. Runs in the thread pool."""

import re
from typing import Any

from mmserve.frontend.prompt import SLICE_CHARACTERS
from mmserve.request import Options
from mmserve.runtime.protocol import Prompt
from mmserve.scheduling.drafter import Drafter, Prediction, Vocabulary
from mmserve.scheduling.template import NUMBER, Template

SPACE_MARKS = ("Ġ", "▁")  # how byte-level and SentencePiece vocabularies spell a leading space
LINE_BREAKS = ("Ċ", "<0x0A>", "\n")
CHARACTERS_PER_TOKEN = 8  # more than any ordinary text averages
# The elements of DocTags that start with their box.
PLACED_TAG = re.compile(
    r"<(text|title|paragraph|section_header_level_\d|list_item|caption|footnote|formula|code|otsl|picture|chart"
    r"|page_header|page_footer|checkbox_(un)?selected|form|key_value_region)>"
)


def doctags_box(tokenizer: Any, numbers: frozenset[int]) -> Template | None:
    """None for a model that does not write DocTags, or that has a token for each location."""
    added = {each.content: token for token, each in tokenizer.get_added_tokens_decoder().items()}
    box = tokenizer.encode("<loc_1>" * 4, add_special_tokens=False).ids
    if "<doctag>" not in added or numbers.isdisjoint(box):
        return None
    return Template(
        tokens=tuple(NUMBER if token in numbers else token for token in box),
        openers=frozenset(token for text, token in added.items() if PLACED_TAG.fullmatch(text)),
    )


class DrafterFactory:
    def __init__(self, tokenizer: Any, vocab_size: int, max_model_len: int) -> None:
        ids = {text: token for text, token in tokenizer.get_vocab().items() if token < vocab_size}
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        numbers = frozenset(token for text, token in ids.items() if text.isascii() and text.isdigit())
        self._vocabulary = Vocabulary(
            numbers=numbers,
            bare={
                token: ids[text[1:]]
                for text, token in ids.items()
                if text.startswith(SPACE_MARKS) and text[1:] in ids
            },
            line_breaks=frozenset(ids[text] for text in LINE_BREAKS if text in ids),
            template=doctags_box(tokenizer, numbers),
        )

    def predict(self, options: Options) -> Prediction | None:
        """Nothing changes a prediction, so a request's choices share one."""
        if not options.prediction:
            return None
        # No reply is longer than the context, so the prediction is cut there to bound its cost.
        text = options.prediction.text[: CHARACTERS_PER_TOKEN * self._max_model_len]
        text = text.encode(errors="replace").decode()  # the tokenizer refuses lone surrogates
        tokens: list[int] = []
        for start in range(0, len(text), SLICE_CHARACTERS):
            piece = text[start : start + SLICE_CHARACTERS]
            [encoding] = self._tokenizer.encode_batch_fast([piece], add_special_tokens=False)
            tokens += [token for token in encoding.ids if token < self._vocab_size]
            if len(tokens) >= self._max_model_len:
                break
        return Prediction(tokens[: self._max_model_len], self._vocabulary)

    def create(self, prompt: Prompt, prediction: Prediction | None) -> Drafter:
        after_images = int(prompt.image_indices.max(initial=-1)) + 1
        return Drafter(self._vocabulary, prediction, start=after_images)
