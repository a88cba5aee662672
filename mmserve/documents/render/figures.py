"""Figures, cropped from their pages."""

import io
import posixpath

from PIL.Image import Image
from PIL.Image import open as open_image

from mmserve.documents.model import Block, Reading
from mmserve_vision.images import to_rgb


def crop_figure(image: Image | None, block: Block) -> Image | None:
    """A figure of a page without an image has its own picture."""
    if block.picture:
        return to_rgb(open_image(io.BytesIO(block.picture), formats=("PNG", "JPEG")))
    if not (image and block.type == "figure" and block.box):
        return None
    left, top, right, bottom = block.box.in_pixels(*image.size)
    return image.crop((left, top, right, bottom)) if left < right and top < bottom else None


def extract_figures(number: int, image: Image | None, reading: Reading, folder: str) -> dict[str, bytes]:
    """The page's figures as PNG files, or as the JPEGs that a file holds, by name. Each block gets its file's name."""
    files = {}
    for index, block in enumerate((block for block in reading.blocks if block.type == "figure"), 1):
        if block.picture:
            ending = "png" if block.picture.startswith(b"\x89PNG") else "jpg"
            block.file = posixpath.join(folder, f"page-{number}-{index}.{ending}")
            files[block.file] = block.picture
        elif figure := crop_figure(image, block):
            block.file = posixpath.join(folder, f"page-{number}-{index}.png")
            png = io.BytesIO()
            figure.save(png, "PNG")
            files[block.file] = png.getvalue()
    return files
