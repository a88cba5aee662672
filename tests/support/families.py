"""Tiny random checkpoints of the document models, in their published key layouts and config styles.

Each builder takes a folder, `vision` overrides and decoder overrides, and returns the folder.
"""

import json

import torch
import transformers
from safetensors.torch import save_file

from tests.support.checkpoints import chatml_template, randomise, text_settings, tiny_tokenizer
from tests.support.family_oracles import Mineru2Model

QWEN_TOKENS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
PADDLE_TOKENS = ["<|IMAGE_START|>", "<|IMAGE_PLACEHOLDER|>", "<|IMAGE_END|>", "<|video_pad|>"]
TOKEN_KEYS = ["vision_start_token_id", "image_token_id", "vision_end_token_id", "video_token_id"]
COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.5, 0.4]}
SIGLIP = {"hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2}
# Like PaddleOCR-VL's own, it moves a message's images in front of its text.
IMAGES_FIRST_TEMPLATE = chatml_template("".join(PADDLE_TOKENS[:3])).replace(
    "for p in m.content", "for p in m.content|sort(attribute='type')"
)


def write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def write_checkpoint(folder, config, preprocessor, tokenizer):
    write_json(folder / "config.json", {"torch_dtype": "float32", **config})
    if preprocessor:
        write_json(folder / "preprocessor_config.json", preprocessor)
    tokenizer.save_pretrained(folder)


def write_weights(folder, renames, extras=None):
    """Random weights for the folder's config, renamed from transformers 5's names to the published ones."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config, trust_remote_code=False))
    weights = dict(extras or {})
    for name, weight in model.named_parameters():  # a tied head is not among them
        old = next((prefix for prefix in renames if name.startswith(prefix)), "")
        weights[renames.get(old, "") + name.removeprefix(old)] = weight.detach()
    save_file(weights, folder / "model.safetensors")
    return folder


def mrope_settings(tokenizer, tokens, kind, overrides):
    text = text_settings(tokenizer, **overrides)
    half = text.get("head_dim", text["hidden_size"] // text["num_attention_heads"]) // 2
    sections = [half // 4, half // 3, half - half // 4 - half // 3]
    text = {"rope_theta": 100.0, "rope_scaling": {"type": kind, "mrope_section": sections}, **text}
    return text, dict(zip(TOKEN_KEYS, tokenizer.convert_tokens_to_ids(tokens), strict=True))


def native_preprocessor(kind, **settings):
    """Cells of 8 pixels; 4 to 40 of them."""
    sizes = {"patch_size": 4, "merge_size": 2, "min_pixels": 256, "max_pixels": 2560}
    return {"image_processor_type": kind, **COLOURS, **sizes, **settings}


def save_qwen(folder, make_config, overrides):
    tokenizer = tiny_tokenizer(QWEN_TOKENS, chatml_template("".join(QWEN_TOKENS[:3])))
    text, token_ids = mrope_settings(tokenizer, QWEN_TOKENS, "mrope", overrides)
    preprocessor = native_preprocessor("Qwen2VLImageProcessor", temporal_patch_size=2)
    write_checkpoint(folder, {**make_config(text), **token_ids}, preprocessor, tokenizer)
    return write_weights(folder, {"model.language_model.": "model.", "model.visual.": "visual."})


def save_qwen2_vl(folder, vision=None, **text_overrides):
    """As MinerU2.5: no stored head, and the flag that ties it only in `text_config`."""

    def make_config(text):
        shape = {"depth": 2, "embed_dim": 32, "mlp_ratio": 2, "num_heads": 2, "patch_size": 4, "in_chans": 3}
        return {
            "model_type": "qwen2_vl",
            **text,
            "text_config": {**text, "model_type": "qwen2_vl_text", "tie_word_embeddings": True},
            "vision_config": {**shape, "hidden_size": text["hidden_size"], **(vision or {})},
        }

    return save_qwen(folder, make_config, text_overrides)


def save_qwen2_5_vl(folder, vision=None, **text_overrides):
    """A flat config. Windows are 3 cells a side."""

    def make_config(text):
        shape = {"depth": 3, "hidden_size": 32, "intermediate_size": 40, "num_heads": 2, "patch_size": 4}
        shape |= {"window_size": 24, "fullatt_block_indexes": [1], "out_hidden_size": text["hidden_size"]}
        return {"model_type": "qwen2_5_vl", **text, "vision_config": shape | (vision or {})}

    return save_qwen(folder, make_config, text_overrides)


def save_paddleocr_vl(folder, vision=None, **text_overrides):
    """A flat config that points to remote code, heads wider than width / heads, and weights left unused."""
    tokenizer = tiny_tokenizer(PADDLE_TOKENS, IMAGES_FIRST_TEMPLATE)
    text, token_ids = mrope_settings(tokenizer, PADDLE_TOKENS, "default", {"head_dim": 32, **text_overrides})
    config = {
        "model_type": "paddleocr_vl",
        "auto_map": {"AutoConfig": "configuration_paddleocr_vl.PaddleOCRVLConfig"},
        "tie_word_embeddings": False,
        "vision_config": {"model_type": "paddleocr_vl", **SIGLIP, "image_size": 22, "patch_size": 4},
    }
    config["vision_config"] |= vision or {}
    preprocessor = native_preprocessor("PaddleOCRVLImageProcessor", temporal_patch_size=1)
    write_checkpoint(folder, config | text | token_ids, preprocessor, tokenizer)
    unused = {
        "visual.vision_model.embeddings.packing_position_embedding.weight": torch.ones(2, 2),
        "visual.vision_model.head.probe": torch.ones(2),
    }
    # transformers overlooks the flag in a flat config, and builds the model with a tied head.
    size = text["vocab_size"], text["hidden_size"]
    head = torch.randn(size, generator=torch.Generator().manual_seed(1)) * size[1] ** -0.5
    renames = {"model.language_model.": "model.", "model.visual.": "visual.", "model.projector.": "mlp_AR."}
    return write_weights(folder, renames, {**unused, "lm_head.weight": head})


def save_internvl(folder, vision=None, **text_overrides):
    """Tiles of 16 pixels and 4 tokens."""
    tokenizer = tiny_tokenizer(
        ["<img>", "<IMG_CONTEXT>", "</img>"], chatml_template("{{ '<IMG_CONTEXT>\\n' }}")
    )
    shape = {**SIGLIP, "image_size": [16, 16], "patch_size": [4, 4], "attention_bias": True, **(vision or {})}
    config = {
        "model_type": "internvl",
        "image_token_id": tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        "image_seq_length": (shape["image_size"][0] // shape["patch_size"][0] // 2) ** 2,
        "tie_word_embeddings": False,
        "vision_config": shape,
        "text_config": {
            "model_type": "qwen2",
            "rope_theta": 1000.0,
            "rope_scaling": {"type": "dynamic", "rope_type": "dynamic", "factor": 2.0},
            **text_settings(tokenizer, **text_overrides),
        },
    }
    preprocessor = {
        "image_processor_type": "GotOcr2ImageProcessorFast",
        "crop_to_patches": False,
        "size": dict(zip(["height", "width"], shape["image_size"], strict=True)),
        **COLOURS,
    }
    write_checkpoint(folder, config, preprocessor, tokenizer)
    renames = {
        "model.language_model.": "language_model.model.",
        "model.": "",
        "lm_head.": "language_model.lm_head.",
    }
    return write_weights(folder, renames)


def save_mineru2(folder, vision=None, **text_overrides):
    """Tiles of 14 pixels and 9 tokens. The tokenizer has neither a chat template nor an image token."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = None
    shape = {**SIGLIP, "num_hidden_layers": 3, "image_size": 14, "patch_size": 4, **(vision or {})}
    config = {
        "model_type": "mineru2_qwen",
        "architectures": ["Mineru2QwenForCausalLM"],
        "image_aspect_ratio": "square_anyres_max_9",
        "image_grid_pinpoints": "(1x1),...,(4x4)",
        "mm_vision_tower": "google/siglip-so400m-patch14-384",
        "rope_theta": 1000.0,
        "rope_scaling": None,
        "tie_word_embeddings": False,
        **text_settings(tokenizer, **{"max_position_embeddings": 1024, **text_overrides}),
    }
    write_checkpoint(folder, config, None, tokenizer)
    siglip = {"model_type": "siglip", "vision_config": {"model_type": "siglip_vision_model", **shape}}
    write_json(folder / config["mm_vision_tower"] / "config.json", siglip)
    weights = randomise(Mineru2Model(folder)).published_weights()
    save_file({name: weight.detach() for name, weight in weights.items()}, folder / "model.safetensors")
    return folder


BUILDERS = {
    "mineru2_qwen": save_mineru2,
    "qwen2_vl": save_qwen2_vl,
    "qwen2_5_vl": save_qwen2_5_vl,
    "paddleocr_vl": save_paddleocr_vl,
    "internvl": save_internvl,
}
