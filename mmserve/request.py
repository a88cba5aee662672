"""What a caller may ask for, and what comes back."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from msgspec import Meta

from mmserve.config import EngineConfig
from mmserve.errors import InvalidRequest

MAX_TOP_LOGPROBS = 20
# Below this, dividing by the temperature overflows float32 and the result is greedy anyway.
MIN_TEMPERATURE = 1e-5

FinishReason = Literal["stop", "length"]
Int64 = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
Count = Annotated[int, Meta(ge=0, le=2**31 - 1)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
StopString = Annotated[str, Meta(max_length=1024)]
T = TypeVar("T")


class TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class PredictedContent(msgspec.Struct):
    """What the caller expects the reply to say. It feeds the drafter, never the prompt."""

    type: Literal["content"]
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Options(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One request's options, spelt as in the OpenAI and vLLM APIs."""

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Count = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Probability = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = 0
    min_p: Probability = 0.0
    seed: Int64 | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    no_repeat_ngram_size: Count = 0
    logit_bias: dict[Count, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: StopString | list[StopString] = []
    stop_token_ids: Annotated[list[Count], Meta(max_length=64)] = []
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)] = 0
    priority: Int64 = 0
    started_at: Annotated[float, Meta(gt=0)] | None = None  # when the task that it is a part of began
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    add_special_tokens: bool | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] = {}
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_whitespace_pattern: str | None = None
    prediction: PredictedContent | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE or self.top_k == 1

    @property
    def adjusts_logits(self) -> bool:
        penalties = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalties or self.logit_bias)

    @property
    def starts_new_turn(self) -> bool:
        return self.add_generation_prompt is not False and not self.continue_final_message

    @property
    def stop_strings(self) -> list[str]:
        return [text for text in ([self.stop] if isinstance(self.stop, str) else self.stop) if text]


def parse_as(kind: type[T], values: Any, field: str | None = None) -> T:
    """Validate plain values, turning a failure into an error that names the field."""
    try:
        # Lax, because JSON keys and some clients' numbers arrive as strings.
        return msgspec.convert(values, kind, strict=False)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at ")
        # These are msgspec's only messages that quote a value, or that may be long.
        reason = "not an allowed value" if reason.startswith("Invalid enum value") else reason[:100]
        found = re.search(r"\$\.([\w.]+)", place)
        param = ".".join(part for part in (field, found and found[1]) if part) or None
        raise InvalidRequest(f"{param or 'request'}: {reason}", param) from None


def parse_options(values: Mapping[str, Any], defaults: Mapping[str, Any], config: EngineConfig) -> Options:
    """None stands for an absent option. Keyword arguments take their defaults key by key."""
    given = {name: value for name, value in values.items() if value is not None}
    for name in ("mm_processor_kwargs", "chat_template_kwargs"):
        if name in defaults and isinstance(given.get(name), dict):
            given[name] = defaults[name] | given[name]
    options = parse_as(Options, {**defaults, **given})
    if options.max_tokens is not None and options.min_tokens > options.max_tokens:
        raise InvalidRequest("min_tokens is above max_tokens; lower it", "min_tokens")
    if len(options.stop_strings) > config.max_stop_strings:
        raise InvalidRequest(
            f"stop has over {config.max_stop_strings} strings; send fewer, or raise --max-stop-strings",
            "stop",
        )
    if options.prediction and len(options.prediction.text) > (limit := config.max_prediction_chars):
        raise InvalidRequest(
            f"prediction has over {limit} characters; shorten it, or raise --max-prediction-chars",
            "prediction",
        )
    if options.top_logprobs and not options.logprobs:
        raise InvalidRequest("top_logprobs needs logprobs to be true", "top_logprobs")
    if options.continue_final_message and options.add_generation_prompt:
        raise InvalidRequest(
            "continue_final_message and add_generation_prompt are both true; leave one out",
            "continue_final_message",
        )
    return options


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's log-probability before penalties and temperature, with the likeliest tokens in `top`."""

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()
    token_bytes: bytes = b""  # these may be part of a character, which `token` cannot show


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(slots=True)
class Delta:
    """The next piece of a reply. Only the last one has a `finish_reason` and `usage`."""

    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None = None
    finish_reason: FinishReason | None = None
    usage: Usage | None = None


@dataclass(slots=True)
class Reply:
    text: str
    token_ids: list[int]
    logprobs: list[Logprob] | None
    finish_reason: FinishReason
    usage: Usage
