"""Bytes as people send them -> an upright RGB image."""

import binascii
import io
import struct

import numpy as np
import pybase64
from PIL import ExifTags, Image, ImageOps, ImageStat, UnidentifiedImageError

FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "GIF", "BMP", "AVIF")
MAX_PIXELS = 80_000_000  # above an A3 page at 600 dpi
DECODER_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error)


class ImageError(ValueError):
    """The image cannot be used; the message says why, and what to do."""


def decode_base64(text: str) -> bytes:
    """Takes a data URL or bare base64; wrapped, unpadded and URL-safe forms too."""
    payload = text.partition(",")[2] if text[:5].lower() == "data:" else text
    try:
        # Validating is also the fast path.
        return pybase64.b64decode(payload, validate=True)
    except (binascii.Error, ValueError):
        payload = "".join(payload.split()).rstrip("=").replace("-", "+").replace("_", "/")
    try:
        return pybase64.b64decode(payload + "=" * (-len(payload) % 4), validate=True)
    except (binascii.Error, ValueError):
        raise ImageError("it is not valid base64; send data:image/png;base64,<the file in base64>") from None


def open_image(data: bytes) -> Image.Image:
    """The format comes from the bytes, since clients mislabel it. Pixels are not decoded yet."""
    try:
        image = Image.open(io.BytesIO(data), formats=FORMATS)
    except Image.DecompressionBombError:
        raise ImageError(f"it has more than {MAX_PIXELS:,} pixels; scale it down") from None
    except UnidentifiedImageError:
        if data.startswith(b"%PDF"):
            raise ImageError("it is a PDF; send each page as an image, or use `mmserve parse`") from None
        raise ImageError(
            f"it is not in a supported format; convert it to one of {', '.join(FORMATS)}"
        ) from None
    except DECODER_ERRORS as error:
        raise ImageError("its header is damaged; send the whole file") from error
    if image.width * image.height > MAX_PIXELS:
        raise ImageError(f"it has more than {MAX_PIXELS:,} pixels; scale it down")
    return image


def to_upright_rgb(image: Image.Image) -> Image.Image:
    """Decodes the image. The argument is left as it was, and may be what is returned."""
    try:
        image.load()
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    except DECODER_ERRORS as error:
        raise ImageError("it is truncated or damaged; send the whole file") from error
    if not image.width or not image.height:
        raise ImageError("it has no pixels")
    if image.mode.startswith("I") or image.mode == "F":
        image = stretch_to_8_bits(image)
    if image.has_transparency_data:
        return flatten(image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def stretch_to_8_bits(image: Image.Image) -> Image.Image:
    """Scanners use any part of the 16-bit range, so the brightest value becomes white; Pillow would clip."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32)).clip(min=0)
    grey = Image.fromarray((values * (255 / (values.max() or 1))).round().astype(np.uint8))
    if "transparency" in image.info:
        grey.putalpha(Image.fromarray(values != image.info["transparency"]))
    return grey


def flatten(image: Image.Image) -> Image.Image:
    """Composite RGBA on white, or on black when all that is drawn is too light to show on white."""
    alpha = image.getchannel("A")
    histogram = alpha.histogram()
    if histogram[255] == image.width * image.height:
        return image.convert("RGB")
    drawn = ImageStat.Stat(image.convert("L"), alpha)
    only_light = drawn.count[0] > 0 and drawn.extrema[0][0] > 200
    background = Image.new("RGB", image.size, "black" if only_light else "white")
    background.paste(image, mask=alpha)
    return background
