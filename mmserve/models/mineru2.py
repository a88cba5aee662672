"""What MinerU2.0 needs because transformers does not know it: its config, preprocessing and chat format."""

from pathlib import PurePosixPath
from typing import Any

from transformers import AutoConfig

from mmserve.errors import LoadError
from mmserve.models.checkpoint import Checkpoint

DEFAULTS: dict[str, Any] = {
    "image_aspect_ratio": "square_anyres_max_9",
    "image_grid_pinpoints": "(1x1),...,(4x4)",
    "mm_patch_merge_type": "spatial_unpad",
    "mm_projector_type": "mlp2x_gelu",
    "mm_vision_select_feature": "full",
    "mm_vision_select_layer": -2,
    "mm_vision_tower": "google/siglip-so400m-patch14-384",
}
PREPROCESSOR = {"image_mean": 0.5, "image_std": 0.5}

# ChatML with no newline between turns, and the system turn that the model expects. An image stands on a
# line of its own, and images that end a message move to its front, which is where the model has seen them.
CHAT_TEMPLATE = r"""
{%- if messages[0].role != 'system' -%}
    {{- '<|im_start|>system\nA conversation between a user and an LLM-based AI assistant. ' -}}
    {{- 'The assistant gives helpful and honest answers.<|im_end|>' -}}
{%- endif -%}
{%- for message in messages -%}
    {{- '<|im_start|>' + message.role + '\n' -}}
    {%- set ends_with_image = message.content[-1].type == 'image' -%}
    {%- for part in (message.content | sort(attribute='type') if ends_with_image else message.content) -%}
        {%- set text = part.text if part.type == 'text' else '<image>' -%}
        {%- if not (loop.first or text[:1] == '\n' or loop.previtem.get('text', '')[-1:] == '\n') -%}
            {{- '\n' -}}
        {%- endif -%}
        {{- text -}}
    {%- endfor -%}
    {{- '<|im_end|>' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|im_start|>assistant\n' -}}
{%- endif -%}
"""


def read_config(checkpoint: Checkpoint) -> Any:
    """A Qwen2 config, given the `vision_config` that the checkpoint keeps in a subfolder."""
    values = DEFAULTS | checkpoint.config | {"model_type": "qwen2"}
    values.pop("rope_scaling", None)  # the model's own code ignores it
    name = str(PurePosixPath(values["mm_vision_tower"], "config.json"))
    if not (siglip := checkpoint.read_json(name)):
        raise LoadError(f"{checkpoint.folder} has no {name}; copy it from the original model")
    config = AutoConfig.for_model(**values)
    config.vision_config = AutoConfig.for_model(
        **siglip.get("vision_config", siglip) | {"model_type": "siglip_vision_model"}
    )
    return config
