"""Inputs of our own making."""

import base64
import io
import random
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

REAL_MODEL = "ibm-granite/granite-docling-258M"
SAMPLE_PDF = Path(__file__).parents[2] / "examples" / "sample.pdf"
CODE_LINE = "total = price * 42"


def code_tile():
    """On a single tile the real model reads code reliably, and prose not."""
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).text((30, 220), CODE_LINE, "black", ImageFont.load_default(44))
    return image


def noise_image(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def image_bytes(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image, kind="PNG"):
    return f"data:image/{kind.lower()};base64," + base64.b64encode(image_bytes(image, kind)).decode()


def random_text(length, seed=0):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz   ", k=length))


def user(*parts):
    """A user turn for `Engine` and for transformers."""
    if len(parts) == 1 and isinstance(parts[0], str):
        return {"role": "user", "content": parts[0]}
    content = [
        {"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts
    ]
    return {"role": "user", "content": content}


def wire_user(url, text):
    """A user turn for HTTP."""
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"role": "user", "content": content}
