"""SGLang's `/generate`, as far as MinerU 2.1's client uses it."""

from dataclasses import dataclass
from typing import Any

import msgspec

from mmserve.errors import InvalidRequest
from mmserve.frontend.messages import Templated, parse_image
from mmserve.request import Delta, Reply, parse_as
from mmserve.server.replies import Json
from mmserve.server.wire import ApiRequest, make_request

DEFAULT_MAX_NEW_TOKENS = 128
RENAMED = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens", "custom_params": "vllm_xargs"}
UNSUPPORTED = ("json_schema", "regex", "ebnf", "return_logprob", "input_ids", "audio_data", "video_data")


class Generate(msgspec.Struct):
    text: str
    image_data: str | list[str] = []
    sampling_params: dict[str, Any] = {}
    stream: bool = False


def parse_generate(fields: Json) -> ApiRequest:
    body = parse_as(Generate, fields)
    for name in UNSUPPORTED:
        if fields.get(name) or body.sampling_params.get(name):
            raise InvalidRequest(f"{name} is not supported; leave it out", name)
    images = [body.image_data] if isinstance(body.image_data, str) else body.image_data
    parts = [
        parse_image(image, f"image_data[{index}]", allow_paths=False) for index, image in enumerate(images)
    ]
    params = {"max_new_tokens": DEFAULT_MAX_NEW_TOKENS, **body.sampling_params}
    options = {RENAMED.get(name, name): value for name, value in params.items() if value is not None}
    return make_request({**options, "stream": body.stream}, Templated(body.text, parts))


@dataclass
class GenerateFormatter:
    """Each event carries all the text so far."""

    text: str = ""

    def opening_chunks(self) -> list[Json]:
        return []

    def whole(self, piece: Reply | Delta) -> Json:
        self.text += piece.text
        meta: Json = {"finish_reason": piece.finish_reason and {"type": piece.finish_reason}}
        if usage := piece.usage:
            meta |= {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        return {"text": self.text, "meta_info": meta}

    def chunks(self, delta: Delta, *, include_usage: bool) -> list[Json]:
        return [self.whole(delta)]
