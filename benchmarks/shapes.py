"""Writes a published model's shapes to a folder, without weights, to be run with `--load-format dummy`.

python -m benchmarks.shapes mineru2.5 DIR
"""

import argparse
import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
FIRST_SPECIAL_ID = 151643
TOKEN_IDS = {token: FIRST_SPECIAL_ID + index for index, token in enumerate(SPECIAL_TOKENS)}
CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content if m.content is string }}"
    "{% for p in m.content if m.content is not string %}"
    "{{ p.text if p.type == 'text' else '<|vision_start|><|image_pad|><|vision_end|>' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
QWEN2_05B = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "eos_token_id": TOKEN_IDS["<|im_end|>"],
    "torch_dtype": "bfloat16",
}
SIGLIP_FOLDER = "google/siglip-so400m-patch14-384"
DOCUMENT_MODELS = ("mineru2.0", "mineru2.5")
# For each model, its JSON files.
SHAPES: dict[str, dict[str, dict[str, Any]]] = {
    "mineru2.0": {
        "config.json": {
            **QWEN2_05B,
            "model_type": "mineru2_qwen",
            "mm_vision_tower": SIGLIP_FOLDER,
            "tie_word_embeddings": False,
        },
        f"{SIGLIP_FOLDER}/config.json": {
            "model_type": "siglip_vision_model",
            "hidden_size": 1152,
            "intermediate_size": 4304,
            "num_hidden_layers": 27,
            "num_attention_heads": 16,
            "image_size": 384,
            "patch_size": 14,
        },
    },
    "qwen2-0.5b": {"config.json": {**QWEN2_05B, "model_type": "qwen2", "tie_word_embeddings": True}},
    "qwen2.5-7b": {
        "config.json": {
            **QWEN2_05B,
            "model_type": "qwen2",
            "vocab_size": 152064,
            "hidden_size": 3584,
            "intermediate_size": 18944,
            "num_hidden_layers": 28,
            "num_attention_heads": 28,
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "tie_word_embeddings": False,
        },
    },
    "mineru2.5": {
        "config.json": {
            "model_type": "qwen2_vl",
            "torch_dtype": "bfloat16",
            "image_token_id": TOKEN_IDS["<|image_pad|>"],
            "video_token_id": TOKEN_IDS["<|video_pad|>"],
            "vision_start_token_id": TOKEN_IDS["<|vision_start|>"],
            "vision_end_token_id": TOKEN_IDS["<|vision_end|>"],
            "text_config": {
                **QWEN2_05B,
                "rope_scaling": {"type": "mrope", "mrope_section": [8, 12, 12]},
                "tie_word_embeddings": True,
            },
            "vision_config": {"depth": 32, "embed_dim": 1280, "num_heads": 16, "hidden_size": 896},
        },
        "preprocessor_config.json": {
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
            "min_pixels": 4 * 28**2,
            "max_pixels": 2048 * 28**2,
        },
    },
}


def byte_tokenizer() -> Tokenizer:
    """One token for each byte of a prompt. The other ids decode to short words, so that replies have text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    words = alphabet + [f"Ġ{index:x}" for index in range(len(alphabet), FIRST_SPECIAL_ID)]
    tokenizer = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    return tokenizer


def write_shapes(name: str, folder: Path) -> Path:
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "chat_template": CHAT_TEMPLATE,
    }
    for file, values in {**SHAPES[name], "tokenizer_config.json": settings}.items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).write_text(json.dumps(values, indent=2))
    byte_tokenizer().save(str(folder / "tokenizer.json"))
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    write_shapes(**vars(parser.parse_args()))
