"""Request bodies, as OpenAI and vLLM clients write them."""

from dataclasses import dataclass
from typing import Annotated, Any

import msgspec

from mmserve.errors import InvalidRequest
from mmserve.frontend.messages import Source, parse_messages
from mmserve.request import MAX_TOP_LOGPROBS, Count, Options, parse_as

# Other servers' options that mmserve lacks, each with the values that change nothing and so are accepted.
# Fields that are neither here nor in `Options` are ignored.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"},),
    "structured_outputs": ({},),
    "guided_json": (),
    "guided_regex": (),
    "guided_choice": (),
    "guided_grammar": (),
    "modalities": (["text"],),
    "audio": (),
    "reasoning_effort": ("none",),
    "web_search_options": (),
    "echo": (False,),
    "suffix": ("",),
    "use_beam_search": (False,),
    "length_penalty": (1,),
    "prompt_logprobs": (),
    "prompt_embeds": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "logits_processors": ([],),
    "repetition_detection": (),
    "truncate_prompt_tokens": (),
    "continue_final_message": (False,),
    "chat_template": (),
    "chat_template_kwargs": ({},),
    "documents": ([],),
    "return_token_ids": (False,),
    "return_tokens_as_token_ids": (False,),
}
DEFAULT_COMPLETION_TOKENS = 16


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class VllmExtras(msgspec.Struct):
    no_repeat_ngram_size: Count | None = None


class CommonFields(msgspec.Struct):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    vllm_xargs: VllmExtras | None = None


@dataclass(kw_only=True)
class ApiRequest:
    model: str
    source: Source
    options: dict[str, Any]
    stream: bool
    include_usage: bool


def parse_chat(fields: dict[str, Any]) -> ApiRequest:
    return make_request(fields, parse_messages(fields.get("messages"), allow_paths=False))


def parse_completion(fields: dict[str, Any]) -> ApiRequest:
    fields = {"max_tokens": DEFAULT_COMPLETION_TOKENS, **fields}
    prompt = fields.get("prompt")
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise InvalidRequest("a batch of prompts is not supported; send one request for each", "prompt")
        prompt = prompt[0]
    # On this route `logprobs` is the number of alternatives.
    if (count := fields.pop("logprobs", False)) is not False:
        if not isinstance(count, int) or not 0 <= count <= MAX_TOP_LOGPROBS:
            raise InvalidRequest(f"logprobs must be a number from 0 to {MAX_TOP_LOGPROBS}", "logprobs")
        fields |= {"logprobs": True, "top_logprobs": int(count)}
    if not isinstance(prompt, str | list):
        raise InvalidRequest("prompt must be a string or a list of token ids", "prompt")
    return make_request(fields, prompt if isinstance(prompt, str) else parse_as(list[int], prompt, "prompt"))


def parse_tokenize(fields: dict[str, Any]) -> ApiRequest:
    return parse_chat(fields) if "messages" in fields else parse_completion(fields)


def parse_detokenize(fields: dict[str, Any]) -> ApiRequest:
    return make_request(fields, parse_as(list[int], fields.get("tokens"), "tokens"))


def make_request(fields: dict[str, Any], source: Source) -> ApiRequest:
    for name, harmless in UNSUPPORTED.items():
        if name in fields and fields[name] not in harmless:
            raise InvalidRequest(f"{name} is not supported with that value; leave it out", name)
    common = parse_as(CommonFields, fields)
    if common.stream_options and not common.stream:
        raise InvalidRequest("stream_options needs stream to be true", "stream_options")
    options = {name: fields[name] for name in Options.__struct_fields__ if name in fields}
    if common.max_completion_tokens:
        options["max_tokens"] = common.max_completion_tokens
    if common.vllm_xargs:
        options.setdefault("no_repeat_ngram_size", common.vllm_xargs.no_repeat_ngram_size)
    include_usage = bool(common.stream_options and common.stream_options.include_usage)
    return ApiRequest(
        model=common.model, source=source, options=options, stream=common.stream, include_usage=include_usage
    )
