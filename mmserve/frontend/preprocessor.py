"""Turns a request into token ids and pixels for the device thread, and sets up the decoding of its reply."""

from collections.abc import Mapping
from typing import Any

from mmserve.config import EngineConfig
from mmserve.errors import InvalidRequest
from mmserve.frontend.detokenizer import OutputProcessor
from mmserve.frontend.drafting import DrafterFactory
from mmserve.frontend.messages import Source
from mmserve.frontend.prompt import PromptBuilder
from mmserve.request import Options, parse_options
from mmserve.runtime.protocol import EngineRequest
from mmserve.runtime.startup import EngineInfo
from mmserve.scheduling.ngrams import NgramBan
from mmserve.scheduling.sequence import Sequence
from mmserve_vision.cache import name_tiles

# How much of a prompt the detokenizer sees, when the reply continues it. One character takes up to 4 tokens.
CONTEXT_TOKENS = 4


class Preprocessor:
    def __init__(self, info: EngineInfo, config: EngineConfig) -> None:
        self._model = info.model
        self._max_model_len = info.limits.max_model_len
        self._config = config
        self._vocab_size = info.model.decoder.vocab_size
        self.tokenizer = info.model.tokenizer.backend_tokenizer
        self.prompts = PromptBuilder(info.model, self._max_model_len, config)
        self._drafters = DrafterFactory(self.tokenizer, self._vocab_size, self._max_model_len)

    def parse_options(self, values: Mapping[str, Any]) -> Options:
        # Document models write their markup as special tokens, and clients expect it without asking.
        defaults = {**self._model.sampling_defaults, "skip_special_tokens": self._model.tower is None}
        options = parse_options(values, defaults, self._config)
        for name, tokens in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
            if max(tokens, default=0) >= self._vocab_size:
                raise InvalidRequest(f"{name} has a token outside the vocabulary of {self._vocab_size}", name)
        return options

    def prepare(
        self, request_id: int, source: Source, options: Options
    ) -> tuple[EngineRequest, OutputProcessor]:
        """Runs in the thread pool."""
        prompt = self.prompts.build(source, options)
        name_tiles(prompt.images, options.cache_salt)
        room = self._max_model_len - len(prompt.tokens)
        eos_ids = frozenset() if options.ignore_eos else self._model.eos_ids
        sequence = Sequence(
            id=request_id,
            tokens=list(prompt.tokens),
            max_new_tokens=min(options.max_tokens or room, room),
            priority=options.priority,
            min_new_tokens=options.min_tokens,
            stop_ids=eos_ids.union(options.stop_token_ids),
            ngram_ban=NgramBan(options.no_repeat_ngram_size) if options.no_repeat_ngram_size else None,
            drafter=self._drafters.create(prompt, options),
            awaits_images=bool(prompt.images),
        )
        context = prompt.tokens[-CONTEXT_TOKENS:] if isinstance(source, str | list) else []
        output = OutputProcessor(
            self.tokenizer, options, len(prompt.tokens), context, loop_guard=self._config.loop_guard
        )
        return EngineRequest(sequence, prompt, options), output
