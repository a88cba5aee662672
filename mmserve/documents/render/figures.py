"""Figures, cropped from their pages."""

import io
import posixpath

from PIL.Image import Image
from PIL.Image import open as open_image

from mmserve.documents.model import Block, Reading


def crop_figure(image: Image | None, block: Block) -> Image | None:
    """A figure of a page without an image has its own picture."""
    if block.picture:
        return open_image(io.BytesIO(block.picture), formats=("PNG", "JPEG"))
    if not (image and block.type == "figure" and block.box):
        return None
    left, top, right, bottom = block.box.in_pixels(*image.size)
    return image.crop((left, top, right, bottom)) if left < right and top < bottom else None


def extract_figures(number: int, image: Image | None, reading: Reading, folder: str) -> dict[str, bytes]:
    """The page's figures as PNG files, by name. Each block gets its file's name."""
    files = {}
    for index, block in enumerate((block for block in reading.blocks if block.type == "figure"), 1):
        if figure := crop_figure(image, block):
            block.file = posixpath.join(folder, f"page-{number}-{index}.png")
            png = io.BytesIO()
            figure.save(png, "PNG")
            files[block.file] = png.getvalue()
    return files
