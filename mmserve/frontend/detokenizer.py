"""Token ids to text, as they arrive, with stop strings."""

import re
from collections.abc import Callable
from functools import partial
from itertools import repeat
from typing import Any

from transformers.convert_slow_tokenizer import bytes_to_unicode

from mmserve.frontend.repetition import LoopGuard
from mmserve.request import Delta, Logprob, Options, Usage
from mmserve.runtime.protocol import Progress

INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Bounds the work on a run of invalid bytes, of which only the last few can still become a character.
MAX_PENDING_TOKENS = 64
# How vocabularies spell bytes: SentencePiece as <0xE6>, and byte-level BPE as one character each.
FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")
BYTE_OF_CHARACTER = {character: byte for byte, character in bytes_to_unicode().items()}


def token_bytes(tokenizer: Any, token: int) -> bytes:
    spelling = tokenizer.id_to_token(token) or ""  # a model may have more rows than its tokenizer has tokens
    if found := FALLBACK_BYTE.fullmatch(spelling):
        return bytes.fromhex(found[1])
    text = tokenizer.decode([token], skip_special_tokens=False)
    if INCOMPLETE in text and INCOMPLETE not in spelling:
        return bytes(BYTE_OF_CHARACTER[character] for character in spelling)
    # SentencePiece drops the space that starts a text, so the token is read in second place.
    return str(tokenizer.decode([token, token], skip_special_tokens=False))[len(text) :].encode()


class Detokenizer:
    """Decodes new tokens together with the previous ones, since a token's text can depend on its neighbour.

    tokenizers' `DecodeStream` cannot do this job. It has no flush, so a reply that ends inside a character
    loses its end. It also decodes a run of invalid bytes anew at each token, so a request for such a run
    would take quadratic time on the event loop.
    """

    def __init__(self, tokenizer: Any, context: list[int], *, skip_special_tokens: bool) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        self._window = list(context)
        self._num_read = len(context)
        self._read_text = self._decode(context)
        if self._read_text.endswith(INCOMPLETE):
            self._window = []
            self._num_read = 0
            self._read_text = ""

    def _decode(self, tokens: list[int]) -> str:
        return str(self._tokenizer.decode(tokens, skip_special_tokens=self._skip_special_tokens))

    def push(self, tokens: list[int], *, is_last: bool = False) -> str:
        text = self._decode(self._window + tokens)
        is_unfinished = not is_last and text.endswith(INCOMPLETE)
        if is_unfinished and len(tokens) > 1:
            # One by one, so that only the unfinished character is held back.
            return "".join(self.push([token]) for token in tokens)
        self._window += tokens
        may_wait = not is_last and len(self._window) - self._num_read < MAX_PENDING_TOKENS
        if may_wait and (is_unfinished or len(text) <= len(self._read_text)):
            return ""
        end = -1 if is_unfinished else None
        new_text = text[len(self._read_text) : end]
        del self._window[: self._num_read]
        self._num_read = len(self._window)
        self._read_text = self._decode(self._window)[:end]
        return new_text


class StopFinder:
    """Passes text on, holding back any end of it that could be the start of a stop string."""

    def __init__(self, stops: list[str], *, include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.found = False

    def push(self, text: str, *, may_stop: bool) -> str:
        num_old = len(self._held)
        text = self._held + text
        starts = [
            (text.find(stop, max(0, num_old - len(stop) + 1)), stop) for stop in self._stops if may_stop
        ]
        if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            self.found = True
            self._held = ""
            end, start = min(matches)
            return text[: end if self._include_stop else start]
        longest = max(map(len, self._stops))
        candidates = range(max(0, len(text) - longest + 1), len(text))
        cut = next(
            (at for at in candidates if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        text = self._held
        self._held = ""
        return text


class OutputProcessor:
    """Turns one request's progress into deltas."""

    def __init__(
        self,
        tokenizer: Any,
        options: Options,
        num_prompt_tokens: int,
        context: list[int],
        *,
        loop_guard: bool = False,
        spell: Callable[[int], bytes] | None = None,
    ) -> None:
        """`context` is the end of a prompt that the reply continues, so that a leading space is kept.

        `spell` is `token_bytes` with a cache that requests share.
        """
        self._spell = spell or partial(token_bytes, tokenizer)
        self._options = options
        self._num_prompt_tokens = num_prompt_tokens
        self._detokenizer = Detokenizer(
            tokenizer, context, skip_special_tokens=bool(options.skip_special_tokens)
        )
        stops = options.stop_strings
        self._stops = StopFinder(stops, include_stop=options.include_stop_str_in_output) if stops else None
        self._num_tokens = 0
        self._loop_guard = None
        if loop_guard and not options.ignore_eos:
            self._loop_guard = LoopGuard(
                lambda tokens: str(tokenizer.decode(tokens, skip_special_tokens=False)), options.min_tokens
            )

    def process(self, progress: list[Progress]) -> Delta:
        tokens = [token for step in progress for token in step.tokens]
        reason = progress[-1].finish_reason
        if self._loop_guard and (num_kept := self._loop_guard.push(tokens)):
            reason = "length"
            tokens = tokens[:num_kept]
        hides_last = reason == "stop" and not self._options.include_stop_str_in_output
        shown = tokens[:-1] if hides_last else tokens
        if self._stops is None:
            text = self._detokenizer.push(shown, is_last=reason is not None)
        else:
            text, num_used = self._until_stop(self._stops, shown, is_last=reason is not None)
            if self._stops.found:
                reason = "stop"
                tokens = tokens[:num_used]
        self._num_tokens += len(tokens)
        delta = Delta(text, tokens, finish_reason=reason)
        if self._options.logprobs:
            delta.logprobs = self._logprobs(progress)[: len(tokens)]
        if reason:
            predicted = progress[-1].predicted
            delta.usage = Usage(
                prompt_tokens=self._num_prompt_tokens,
                completion_tokens=self._num_tokens,
                accepted_prediction_tokens=predicted.accepted,
                rejected_prediction_tokens=predicted.rejected,
            )
        return delta

    def _until_stop(self, stops: StopFinder, tokens: list[int], *, is_last: bool) -> tuple[str, int]:
        """Token by token, so that the count at a stop does not depend on how steps were grouped."""
        text = ""
        count = 0
        for count, token in enumerate(tokens, 1):
            may_stop = self._num_tokens + count >= self._options.min_tokens
            text += stops.push(self._detokenizer.push([token]), may_stop=may_stop)
            if stops.found:
                return text, count
        if is_last:
            text += stops.push(self._detokenizer.push([], is_last=True), may_stop=True) + stops.flush()
        return text, count

    def _logprobs(self, progress: list[Progress]) -> list[Logprob]:
        def entry(token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
            data = self._spell(token)
            # Rounding can leave a certain token a hair above 0.
            return Logprob(token, data.decode(errors="replace"), min(logprob, 0.0), top, data)

        entries: list[Logprob] = []
        for step in progress:
            tops = [tuple(map(entry, *top)) for top in step.top] or repeat(())
            entries += map(entry, step.tokens, step.logprobs, tops)
        return entries
