"""Oracles for the models whose transformers processor needs torchvision, or that transformers lacks."""

import json
import math

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file
from transformers.image_processing_utils import select_best_resolution

from tests.support.oracle import Oracle

IMAGE_PROCESSORS = {
    "qwen2_vl": "Qwen2VLImageProcessorPil",
    "qwen2_5_vl": "Qwen2VLImageProcessorPil",
    "paddleocr_vl": "PaddleOCRVLImageProcessorPil",
    "internvl": "GotOcr2ImageProcessorPil",
}
MINERU2_SYSTEM = (
    "A conversation between a user and an LLM-based AI assistant. "
    "The assistant gives helpful and honest answers."
)


def parts_of(message):
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def images_of(messages):
    return [part["image"] for message in messages for part in parts_of(message) if part["type"] == "image"]


def open_oracle(folder, dtype=torch.float32, load_weights=True):
    is_mineru2 = json.loads((folder / "config.json").read_text())["model_type"] == "mineru2_qwen"
    return (Mineru2Oracle if is_mineru2 else FamilyOracle)(folder, dtype, load_weights)


class FamilyOracle(Oracle):
    """transformers' model and image processor, with the placeholders widened here."""

    def __init__(self, folder, dtype=torch.float32, load_weights=True):
        kind = transformers.AutoModelForImageTextToText
        self.config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if load_weights:
            self.model, report = kind.from_pretrained(
                folder, dtype=dtype, output_loading_info=True, trust_remote_code=False
            )
            assert not report["missing_keys"] and not report["unexpected_keys"], report
        else:
            self.model = kind.from_config(self.config, dtype=dtype).eval()
        self.model.generation_config.eos_token_id = None
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        self.images = getattr(transformers, IMAGE_PROCESSORS[self.config.model_type]).from_pretrained(folder)

    def inputs(self, messages, **image_options):
        text = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if not (images := images_of(messages)):
            return self.tokenizer(text, return_tensors="pt", add_special_tokens=False)
        token = self.tokenizer.convert_ids_to_tokens(self.config.image_token_id)
        if self.config.model_type == "internvl":
            inputs = self.images(images, return_tensors="pt", **{"crop_to_patches": True, **image_options})
            counts = (inputs.pop("num_patches") * self.config.image_seq_length).tolist()
            runs = [f"<img>{token * count}</img>" for count in counts]
        else:
            inputs = self.images(images, return_tensors="pt", **image_options)
            runs = [token * (count // 4) for count in inputs["image_grid_thw"].prod(1).tolist()]
        text = "".join(piece + run for piece, run in zip(text.split(token), [*runs, ""], strict=True))
        inputs.update(self.tokenizer(text, return_tensors="pt", add_special_tokens=False))
        if "image_grid_thw" in inputs:
            inputs["mm_token_type_ids"] = (inputs["input_ids"] == self.config.image_token_id).int()
        return inputs


class Mineru2Model(torch.nn.Module):
    """transformers' SigLIP and Qwen2, joined as MinerU2.0 joins them."""

    def __init__(self, folder):
        super().__init__()
        values = json.loads((folder / "config.json").read_text())
        self.vision = transformers.SiglipVisionConfig.from_pretrained(folder / values["mm_vision_tower"])
        self.vision.num_hidden_layers -= 1
        self.vision.vision_use_head = False
        self.siglip = transformers.AutoModel.from_config(self.vision, dtype=torch.float32)
        config = transformers.AutoConfig.for_model(**values | {"model_type": "qwen2"})
        self.qwen = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        width = config.hidden_size
        self.projector = torch.nn.Sequential(
            torch.nn.Linear(self.vision.hidden_size, width), torch.nn.GELU(), torch.nn.Linear(width, width)
        )
        self.newline = torch.nn.Parameter(torch.zeros(width))

    def published_weights(self):
        return {
            **dict(self.qwen.named_parameters()),
            **dict(self.siglip.named_parameters("model.vision_tower.vision_tower.vision_model")),
            **dict(self.projector.named_parameters("model.mm_projector")),
            "model.image_newline": self.newline,
        }

    def pixels(self, image):
        """The overview and the tiles, [tiles, 3, size, size], and the number of tiles in a row."""
        size = self.vision.image_size
        canvases = [(columns * size, rows * size) for columns in range(1, 5) for rows in range(1, 5)]
        width, height = select_best_resolution(image.size, canvases)
        stretched = image.resize((width, height), Image.BICUBIC)
        tiles = [image.resize((size, size), Image.BICUBIC)] + [
            stretched.crop((x, y, x + size, y + size))
            for y in range(0, height, size)
            for x in range(0, width, size)
        ]
        return (torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2) / 255 - 0.5) / 0.5, width // size

    def features(self, image):
        pixels, columns = self.pixels(image)
        hidden = self.siglip.encoder(self.siglip.embeddings(pixels)).last_hidden_state
        side = math.isqrt(hidden.shape[1])
        overview, *tiles = self.projector(hidden)
        squares = [tile.T.reshape(-1, side, side) for tile in tiles]
        strips = [torch.cat(squares[first : first + columns], 2) for first in range(0, len(tiles), columns)]
        joined = torch.cat(strips, 1)  # [width, H, W]
        _, height, width = joined.shape
        if (times := math.sqrt(height * width / (9 * side**2))) > 1.1:
            size = int(height // times), int(width // times)
            joined = torch.nn.functional.interpolate(joined[None], size, mode="bilinear")[0]
        return torch.cat([overview, *(torch.cat([row.T, self.newline[None]]) for row in joined.unbind(1))])


class Mineru2Oracle(Oracle):
    def __init__(self, folder, dtype=torch.float32, load_weights=True):
        self.whole = Mineru2Model(folder).to(dtype).eval().requires_grad_(False)
        if load_weights:
            stored = load_file(folder / "model.safetensors")
            for name, weight in self.whole.published_weights().items():
                weight.copy_(stored[name])
        self.model = self.whole.qwen
        self.model.generation_config.eos_token_id = None
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)

    def inputs(self, messages):
        """Takes messages in which text follows every image."""
        if messages[0]["role"] != "system":
            messages = [{"role": "system", "content": MINERU2_SYSTEM}, *messages]
        text = ""
        for message in messages:
            content = "\n".join(part.get("text", "<image>") for part in parts_of(message))
            text += f"<|im_start|>{message['role']}\n{content}<|im_end|>"
        pieces = (text + "<|im_start|>assistant\n").split("<image>")
        embeddings = []
        for piece, image in zip(pieces, [*images_of(messages), None], strict=True):
            ids = self.tokenizer.encode(piece, add_special_tokens=False)
            embeddings.append(self.model.get_input_embeddings()(torch.tensor(ids)))
            embeddings += [self.whole.features(image)] if image else []
        embeddings = torch.cat(embeddings)[None]
        # Only the length of the ids counts.
        ids = torch.zeros(embeddings.shape[:2], dtype=torch.long)
        return {"inputs_embeds": embeddings, "input_ids": ids, "attention_mask": torch.ones_like(ids)}
