"""Compiles constraints into llguidance's matchers, away from the event loop."""

import logging
from functools import partial
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from mmserve.frontend.admission import Admission
from mmserve.frontend.constraints import Constraint, find_constraint, refusal
from mmserve.frontend.grammar_trial import LIMITS, find_fault
from mmserve.request import Options
from mmserve.scheduling.grammar import Grammar, plain_error

logger = logging.getLogger(__name__)

REMEMBERED_CONSTRAINTS = 32


def index_tokenizer(tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> LLTokenizer | None:
    """None if it cannot be done, since the model can still write free text."""
    # Ids beyond the tokenizer's count as special tokens, which no grammar allows.
    size = max(tokenizer.get_vocab_size(), vocab_size)
    try:
        return LLTokenizer(tokenizer.to_str(), n_vocab=size, eos_token=min(eos_ids))
    except ValueError as error:
        logger.warning("replies cannot be constrained, since llguidance cannot use the tokenizer: %s", error)
        return None


class GrammarCompiler:
    """It has a thread of its own, so that a slow schema holds up no image and no schema that is known."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: frozenset[int]) -> None:
        self._vocab_size = vocab_size
        # This holds the GIL throughout, so it cannot wait for the first request that needs it.
        self._tokenizer = index_tokenizer(tokenizer, vocab_size, eos_ids)
        self._thread = Admission(num_threads=1)
        # Each one's grammar or fault, oldest first. Only that thread writes here.
        # By `cache_salt` too, or a fast reply would tell one key which schemas another has sent.
        self._known: dict[tuple[str, Constraint], Grammar | str] = {}

    async def compile(self, options: Options, request_id: int) -> Grammar | None:
        """The result is shared, so each reply needs a copy."""
        if (constraint := find_constraint(options)) is None:
            return None
        result = self._known.get((options.cache_salt, constraint)) or await self._thread.run(
            partial(self._learn, options.cache_salt, constraint),
            priority=options.priority,
            request_id=request_id,
        )
        if isinstance(result, str):
            raise refusal(constraint.param, result)
        return result

    def close(self, error: Exception) -> None:
        self._thread.close(error)

    def _learn(self, salt: str, constraint: Constraint) -> Grammar | str:
        key = salt, constraint
        if key not in self._known:  # a request that was ahead in the queue may have had the same
            if len(self._known) == REMEMBERED_CONSTRAINTS:
                del self._known[next(iter(self._known))]
            self._known[key] = self._compile(constraint)
        return self._known[key]

    def _compile(self, constraint: Constraint) -> Grammar | str:
        if self._tokenizer is None:
            return "llguidance cannot use this model's tokenizer; leave the option out"
        try:
            text = constraint.to_grammar()
        except ValueError as error:
            return f"it cannot be read ({error}); correct it"
        if not (fault := plain_error(find_fault(text))):
            matcher = LLMatcher(self._tokenizer, text, log_level=0, limits=LIMITS)
            grammar = Grammar(matcher, self._tokenizer, self._vocab_size)
            grammar.restriction()  # the first mask is by far the slowest, and it may fail
            if not (fault := grammar.error):
                return grammar
        return f"{fault}; correct or simplify it"
