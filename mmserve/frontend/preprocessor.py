"""Turns a request into token ids and pixels for the device thread, and sets up the decoding of its reply."""

from collections.abc import Callable, Mapping
from copy import copy
from functools import cache, partial
from typing import Any, NamedTuple

import msgspec
from PIL import Image

from mmserve.config import EngineConfig
from mmserve.errors import InvalidRequest, LoadError
from mmserve.frontend.detokenizer import OutputProcessor, token_bytes
from mmserve.frontend.drafting import DrafterFactory
from mmserve.frontend.grammars import GrammarCompiler
from mmserve.frontend.messages import Source
from mmserve.frontend.prompt import PromptBuilder
from mmserve.frontend.rules import make_rules
from mmserve.request import Options, parse_options
from mmserve.runtime.protocol import EngineRequest, Prompt
from mmserve.runtime.startup import EngineInfo
from mmserve.scheduling.drafter import Prediction
from mmserve.scheduling.grammar import Grammar
from mmserve.scheduling.sequence import Sequence
from mmserve_vision.cache import name_tiles
from mmserve_vision.tower import OptionError

# How much of a prompt the detokenizer sees, when the reply continues it. One character takes up to 4 tokens.
CONTEXT_TOKENS = 4
PROBE_IMAGE_SIZE = (64, 64)


class PreparedChoice(NamedTuple):
    request: EngineRequest
    output: OutputProcessor


class Preprocessor:
    def __init__(self, info: EngineInfo, config: EngineConfig) -> None:
        self._model = info.model
        self._max_model_len = info.limits.max_model_len
        self._config = config
        self._vocab_size = info.model.decoder.vocab_size
        self.tokenizer = info.model.tokenizer.backend_tokenizer
        self._spell = cache(partial(token_bytes, self.tokenizer))
        self.prompts = PromptBuilder(info.model, self._max_model_len, config)
        self._drafters = DrafterFactory(self.tokenizer, self._vocab_size, self._max_model_len)
        self._eos_ids = frozenset(token for token in info.model.eos_ids if token < self._vocab_size)
        self.grammars = GrammarCompiler(self.tokenizer, self._vocab_size, self._eos_ids)
        self._defaults = {
            **(self._model.sampling_defaults if config.generation_config == "auto" else {}),
            # Document models write their markup as special tokens, and clients expect it without asking.
            "skip_special_tokens": self._model.tower is None,
            **(config.request_defaults or {}),
        }
        if config.request_defaults:
            self._check_defaults()

    def _check_defaults(self) -> None:
        """A bad default would otherwise fail every request."""
        try:
            options = self.parse_options({})
            if self._model.tower:
                self._model.tower.prepare(Image.new("RGB", PROBE_IMAGE_SIZE), options.mm_processor_kwargs)
        except (InvalidRequest, OptionError) as error:
            raise LoadError(f"request_defaults does not suit this model: {error}") from None

    def parse_options(self, values: Mapping[str, Any]) -> Options:
        options = parse_options(values, self._defaults, self._config)
        for name, tokens in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
            if max(tokens, default=0) >= self._vocab_size:
                raise InvalidRequest(f"{name} has a token outside the vocabulary of {self._vocab_size}", name)
        return options

    def prepare(
        self,
        request_ids: list[int],
        sources: list[Source],
        options: Options,
        grammar: Grammar | None,
        check_wanted: Callable[[], None],
    ) -> list[list[PreparedChoice]]:
        """One choice for each id, by prompt. Those of a prompt share its tiles, which are encoded once."""
        n = len(request_ids) // len(sources)
        prediction = self._drafters.predict(options)
        by_prompt = []
        for index, source in enumerate(sources):
            prompt = self.prompts.build(source, options, check_wanted)
            name_tiles(prompt.images, options.cache_salt)
            is_continued = isinstance(source, str | list) or options.continue_final_message
            context = prompt.tokens[-CONTEXT_TOKENS:] if is_continued else []
            choices = []
            for number, request_id in enumerate(request_ids[index * n : (index + 1) * n]):
                seeded = self._seeded(options, number, request_id)
                # A copy, since the device thread lets go of a prompt's images.
                choices.append(
                    self._prepare_choice(request_id, copy(prompt), seeded, context, grammar, prediction)
                )
            by_prompt.append(choices)
        return by_prompt

    def _seeded(self, options: Options, number: int, request_id: int) -> Options:
        """The sampler hashes a seed, so neighbouring ones give unrelated replies."""
        if options.seed is not None:
            return msgspec.structs.replace(options, seed=options.seed + number)
        if self._config.seed is not None:
            return msgspec.structs.replace(options, seed=(self._config.seed << 32) + request_id)
        return options

    def _prepare_choice(
        self,
        request_id: int,
        prompt: Prompt,
        options: Options,
        context: list[int],
        grammar: Grammar | None,
        prediction: Prediction | None,
    ) -> PreparedChoice:
        room = self._max_model_len - len(prompt.tokens)
        sequence = Sequence(
            id=request_id,
            tokens=list(prompt.tokens),
            max_new_tokens=min(options.max_tokens or room, room),
            priority=options.priority,
            is_in_task=options.started_at is not None,
            rules=make_rules(options, self._eos_ids, grammar),
            drafter=self._drafters.create(prompt, prediction),
            awaits_images=bool(prompt.images),
        )
        output = OutputProcessor(
            self.tokenizer,
            options,
            len(prompt.tokens),
            context,
            loop_guard=self._config.loop_guard,
            spell=self._spell,
        )
        return PreparedChoice(EngineRequest(sequence, prompt, options), output)
