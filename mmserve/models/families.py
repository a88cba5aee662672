"""The supported architectures, and the loading of one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from transformers import AutoConfig

from mmserve.backends.portable import Backend
from mmserve.errors import LoadError
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.decoder import Decoder
from mmserve.models.weights import Weights
from mmserve.vision.tower import Tower
from mmserve.vision.towers.idefics3 import Idefics3Tower


@dataclass(frozen=True)
class Family:
    tower: Callable[[Any, Mapping[str, Any], Weights, Backend], Tower] | None = None
    body_prefix: str = "model."
    head_prefix: str = "lm_head."


FAMILIES = {
    "llama": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "idefics3": Family(Idefics3Tower, "model.text_model."),
    "smolvlm": Family(Idefics3Tower, "model.text_model."),
}


@dataclass
class Model:
    decoder: Decoder
    tower: Tower | None
    tokenizer: Any
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]


def find_family(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if model_type not in FAMILIES:
        raise LoadError(f"model type {model_type!r} is not supported; these are: {', '.join(FAMILIES)}")
    if quantization := checkpoint.config.get("quantization_config"):
        raise LoadError(
            f"quantised weights ({quantization.get('quant_method')}) are not supported; "
            "use a float32, bfloat16 or float16 checkpoint"
        )
    return FAMILIES[model_type]


def load_model(checkpoint: Checkpoint, backend: Backend) -> Model:
    family = find_family(checkpoint)
    config = AutoConfig.for_model(**checkpoint.config)
    text_config = config.get_text_config()
    is_tied = any(getattr(part, "tie_word_embeddings", False) for part in (config, text_config))
    tokenizer, weights = checkpoint.load_tokenizer(), Weights(checkpoint)
    decoder = Decoder(
        text_config, weights.under(family.body_prefix), weights.under(family.head_prefix), is_tied, backend
    )
    tower = None
    if family.tower:
        try:
            tower = family.tower(config, checkpoint.image_preprocessor(), weights, backend)
        except (ValueError, KeyError) as error:
            raise LoadError(f"the checkpoint's vision settings are not supported: {error!r}") from error
    weights.check_all_read()
    return Model(decoder, tower, tokenizer, checkpoint.eos_ids(tokenizer), checkpoint.sampling_defaults())
