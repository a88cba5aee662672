"""Messages to token ids and pixels. Everything here runs in the thread pool."""

from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import TemplateError
from numpy.typing import NDArray

from mmserve.config import EngineConfig
from mmserve.errors import InvalidRequest
from mmserve.frontend.messages import Chat, ImagePart, Link, Message, Source, image_parts
from mmserve.models.families import Model
from mmserve.request import Options
from mmserve.runtime.protocol import Prompt
from mmserve_vision import images
from mmserve_vision.tower import OptionError, PreparedImage

# No token of a real vocabulary averages this long, so longer text is refused without being tokenised.
MAX_CHARACTERS_PER_TOKEN = 128
# Hides a placeholder that a user typed while the template runs, so that it never takes an image's place.
# It is a lone surrogate, which no valid message can contain.
TYPED_PLACEHOLDER = "\ud800"


def grid_positions(
    num_tokens: int, indices: NDArray[np.int64], grids: list[tuple[int, int]]
) -> NDArray[np.int64]:
    """M-RoPE, [3, num_tokens]: an image spreads over the last two axes, and text goes on after its far edge."""
    positions = np.tile(np.arange(num_tokens), (3, 1))
    done = 0
    for rows, columns in grids:
        start = indices[done]
        count = rows * columns
        offsets = np.indices((1, rows, columns)).reshape(3, count)
        positions[:, start : start + count] = positions[0, start] + offsets
        positions[:, start + count :] += max(rows, columns) - count
        done += count
    return positions


class PromptBuilder:
    def __init__(self, model: Model, max_model_len: int, config: EngineConfig) -> None:
        self._tokenizer = model.tokenizer
        self._tower = model.tower
        self._max_model_len = max_model_len
        self._vocab_size = model.decoder.vocab_size
        self._config = config
        if self._tower:
            self._tower.max_tiles = config.max_tiles

    def build(self, source: Source, options: Options) -> Prompt:
        if isinstance(source, list):
            return self.from_tokens(source)
        if isinstance(source, str):
            return self.from_tokens(
                self._encode(source, add_special_tokens=options.add_special_tokens is not False)
            )
        parts = image_parts(source)
        self.check_images(parts)
        if options.add_special_tokens:
            raise InvalidRequest(
                "the chat template adds its own special tokens; leave this out", "add_special_tokens"
            )
        text = self._apply_template(source.messages, options) if isinstance(source, Chat) else source.text
        return (
            self._with_images(text, parts, options) if self._tower else self.from_tokens(self._encode(text))
        )

    def check_images(self, parts: list[ImagePart]) -> None:
        if parts and not self._tower:
            raise InvalidRequest("this model reads text only; remove the images", parts[0].field)
        if len(parts) > (limit := self._config.max_images):
            raise InvalidRequest(f"the request has over {limit} images; send fewer, or raise --max-images")

    def from_tokens(self, tokens: list[int]) -> Prompt:
        if not tokens:
            raise InvalidRequest("the prompt is empty; send at least one token", "prompt")
        if min(tokens) < 0 or max(tokens) >= self._vocab_size:
            raise InvalidRequest(
                f"the prompt has a token outside the vocabulary of {self._vocab_size}", "prompt"
            )
        self._check_length(len(tokens))
        return Prompt(tokens)

    def _with_images(self, text: str, parts: list[ImagePart], options: Options) -> Prompt:
        assert self._tower
        placeholder = self._tower.placeholder
        first, *texts_after = text.split(placeholder)
        if len(texts_after) != len(parts):
            raise InvalidRequest(
                f"the prompt has {len(texts_after)} places for {len(parts)} image(s); put each image in a user turn"
            )
        # A run of embeddings is tokenised as one placeholder, which is repeated afterwards.
        # `runs` has each placeholder's number of embeddings: 0 for one that the user typed.
        pieces = [first]
        runs = [0] * first.count(TYPED_PLACEHOLDER)
        prepared = []
        for part, text_after in zip(parts, texts_after, strict=True):
            prepared.append(self._prepare_image(part, options))
            for item in prepared[-1].layout:
                pieces.append(item if isinstance(item, str) else placeholder)
                runs += [item] if isinstance(item, int) else []
            pieces.append(text_after)
            runs += [0] * text_after.count(TYPED_PLACEHOLDER)
            self._check_length(sum(runs))
        ids = self._encode("".join(pieces).replace(TYPED_PLACEHOLDER, placeholder))
        if not parts:
            return self.from_tokens(ids)
        tokens = np.array(ids)
        embeddings_at = np.zeros(len(tokens), np.int64)
        embeddings_at[tokens == self._tokenizer.backend_tokenizer.token_to_id(placeholder)] = runs
        repeats = np.maximum(embeddings_at, 1)
        prompt = self.from_tokens(tokens.repeat(repeats).tolist())
        prompt.images = prepared
        prompt.image_indices = embeddings_at.repeat(repeats).nonzero()[0]
        if grids := [image.token_grid for image in prepared if image.token_grid]:
            prompt.positions = grid_positions(len(prompt.tokens), prompt.image_indices, grids)
        return prompt

    def _prepare_image(self, part: ImagePart, options: Options) -> PreparedImage:
        assert self._tower
        source = part.source
        try:
            if isinstance(source, Link):
                raise images.ImageError("only the server fetches URLs; pass the image, its path or its bytes")
            if isinstance(source, Path):
                source = source.read_bytes()
            elif isinstance(source, str):
                source = images.decode_base64(source)
            image = (
                images.open_picture(source, self._config.max_pixels) if isinstance(source, bytes) else source
            )
            return self._tower.prepare(images.to_upright_rgb(image), options.mm_processor_kwargs)
        except OptionError as error:
            raise InvalidRequest(f"mm_processor_kwargs: {error}", "mm_processor_kwargs") from None
        except (images.ImageError, OSError) as error:
            raise InvalidRequest(f"the image in {part.field} cannot be read: {error}", part.field) from None

    def _apply_template(self, messages: list[Message], options: Options) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest("this checkpoint has no chat template; use /v1/completions", "messages")
        turns = [{"role": message.role, "content": self._content(message)} for message in messages]
        try:
            return str(
                self._tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=options.add_generation_prompt
                )
            )
        except TemplateError as error:
            raise InvalidRequest(
                f"the model's chat template refused the messages: {error!s:.200}", "messages"
            ) from None

    def _content(self, message: Message) -> Any:
        """Vision templates take a list of parts; text templates take a string."""
        if not self._tower:
            return "\n".join(part for part in message.parts if isinstance(part, str))
        return [
            {"type": "text", "text": part.replace(self._tower.placeholder, TYPED_PLACEHOLDER)}
            if isinstance(part, str)
            else {"type": "image"}
            for part in message.parts
        ]

    def _encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        self._check_length(len(text) // MAX_CHARACTERS_PER_TOKEN)
        # The batch call releases the GIL, and unlike transformers' wrapper it never mutates the shared tokenizer.
        [encoding] = self._tokenizer.backend_tokenizer.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def _check_length(self, num_tokens: int) -> None:
        if num_tokens >= self._max_model_len:
            raise InvalidRequest(
                f"the prompt has at least {num_tokens} tokens, and the context of {self._max_model_len} must also "
                "hold the reply; send less text, or fewer or smaller images (see --max-model-len)"
            )
