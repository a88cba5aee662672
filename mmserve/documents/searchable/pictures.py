"""An image file's pages as those of a PDF, with no pixel changed."""

import io
import struct
from dataclasses import dataclass
from typing import BinaryIO

from PIL import ExifTags, Image, ImageChops
from PIL.TiffImagePlugin import TiffImageFile

from mmserve.documents.source.document import SIDEWAYS_ORIENTATIONS, pixel_aspect
from mmserve.documents.source.drawing import POINTS_PER_INCH
from mmserve_vision import images

USUAL_DPI = 150
MIN_DPI = 50  # a lower figure is only the pixels' shape
MIN_POINTS, MAX_POINTS = 3, 14_400  # PDF's limits on a page's sides
SPACES = {"1": ("Gray", 1), "L": ("Gray", 1), "RGB": ("RGB", 3), "CMYK": ("CMYK", 4)}
# By EXIF's orientation, the matrix that shows an image upright in the unit square.
TURNS = {
    2: "-1 0 0 1 1 0",
    3: "-1 0 0 -1 1 1",
    4: "1 0 0 -1 0 1",
    5: "0 -1 -1 0 1 1",
    6: "0 -1 1 0 0 1",
    7: "0 1 1 0 0 0",
    8: "0 1 -1 0 1 0",
}
UNTURNED = "1 0 0 1 0 0"
PNG_SIGNATURE_BYTES = 8


@dataclass(kw_only=True)
class Picture:
    data: bytes
    coding: str  # the entries of its dictionary that say how to decode it
    mode: str
    size: tuple[int, int]
    orientation: object = 1
    profile: bytes = b""  # ICC
    points: tuple[float, float] = (0, 0)  # of its page


def png_picture(png: bytes, image: Image.Image) -> Picture:
    """PDF can hold a PNG's compressed rows as they are."""
    rows = []
    at = PNG_SIGNATURE_BYTES
    while at + 8 <= len(png):
        length, kind = struct.unpack_from(">I4s", png, at)
        if kind == b"IDAT":
            rows.append(png[at + 8 : at + 8 + length])
        at += length + 12
    depth = f"/BitsPerComponent {1 if image.mode == '1' else 8}"
    layout = f"/Predictor 15 /Columns {image.width} /Colors {SPACES[image.mode][1]} {depth}"
    coding = f"{depth} /Filter /FlateDecode /DecodeParms << {layout} >>"
    return Picture(data=b"".join(rows), coding=coding, mode=image.mode, size=image.size)


def fax_picture(image: Image.Image) -> Picture:
    file = io.BytesIO()
    # This coding is shortest where the paper is 0.
    ImageChops.invert(image).save(file, "TIFF", compression="group4", strip_size=image.width * image.height)
    file.seek(0)
    tags = TiffImageFile(file).tag_v2
    [start], [length] = tags[ExifTags.Base.StripOffsets], tags[ExifTags.Base.StripByteCounts]
    layout = f"/K -1 /Columns {image.width} /Rows {image.height}"
    coding = f"/BitsPerComponent 1 /Filter /CCITTFaxDecode /DecodeParms << {layout} >>"
    return Picture(data=file.getvalue()[start : start + length], coding=coding, mode="1", size=image.size)


def as_stored(image: Image.Image) -> Picture | None:
    """The file's own bytes, if PDF has their coding. An image that was decoded before may have been changed."""
    if not (tiles := getattr(image, "tile", None)) or image.mode not in SPACES or image.has_transparency_data:
        return None
    is_plain_png = image.format == "PNG" and tiles[0].args == image.mode and not image.info.get("interlace")
    if not (is_plain_png or image.format in ("JPEG", "MPO")):
        return None
    file: BinaryIO = image.fp  # type: ignore[attr-defined]
    file.seek(0)
    if is_plain_png:
        picture = png_picture(file.read(), image)
    else:
        negative = "/Decode [1 0 1 0 1 0 1 0]" * (image.mode == "CMYK")  # as Adobe's programs write it
        coding = f"/BitsPerComponent 8 /Filter /DCTDecode {negative}"
        picture = Picture(data=file.read(), coding=coding, mode=image.mode, size=image.size)
    picture.orientation = images.orientation(image)
    return picture


def without_loss(image: Image.Image) -> Picture:
    """The pixels that were read: upright, of 8 bits, and on the ground that shows what is transparent."""
    pixels = images.to_upright_rgb(image)
    if image.mode == "1":
        return fax_picture(pixels.convert("1", dither=Image.Dither.NONE))
    if Image.getmodebase(image.mode) == "L" and image.mode != "P":
        pixels = pixels.convert("L")
    file = io.BytesIO()
    pixels.save(file, "PNG", compress_level=3)
    return png_picture(file.getvalue(), pixels)


def picture_of(image: Image.Image) -> Picture:
    with images.decoding():
        stored = as_stored(image)
        aspect = pixel_aspect(image)
        picture = stored or without_loss(image)
        if picture.mode == image.mode.removesuffix("A") != "1":
            picture.profile = image.info.get("icc_profile") or b""
        dpi = max(map(float, image.info.get("dpi") or [0]))
    width, height = picture.size[:: -1 if picture.orientation in SIDEWAYS_ORIENTATIONS else 1]
    sides = width * max(1 / aspect, 1), height * max(aspect, 1)
    scale = POINTS_PER_INCH / (dpi if dpi >= MIN_DPI else USUAL_DPI)
    scale = min(max(scale, MIN_POINTS / min(sides)), MAX_POINTS / max(sides))
    picture.points = sides[0] * scale, sides[1] * scale
    return picture


class Album:
    """Writes a PDF of pictures a page at a time. A PDF library would hold them all until it saves."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offsets = {1: 0}  # by object; the first is the list of pages, which is written last
        self._pages: list[str] = []
        file.write(b"%PDF-1.5\n")

    def add(self, picture: Picture) -> None:
        name, channels = SPACES[picture.mode]
        space = f"/Device{name}"
        if picture.profile:
            space = f"[/ICCBased {self._write(f'/N {channels} /Alternate {space}', picture.profile)}]"
        size = "/Width {} /Height {}".format(*picture.size)
        image = self._write(f"/Subtype /Image {size} /ColorSpace {space} {picture.coding}", picture.data)
        width, height = (f"{side:.3f}" for side in picture.points)
        turn = TURNS.get(picture.orientation, UNTURNED)  # type: ignore[call-overload]
        content = self._write("", f"q {width} 0 0 {height} 0 0 cm {turn} cm /Scan Do Q".encode())
        entries = f"/MediaBox [0 0 {width} {height}] /Resources << /XObject << /Scan {image} >> >>"
        self._pages.append(self._write(f"/Type /Page /Parent 1 0 R /Contents {content} {entries}"))

    def finish(self) -> None:
        self._write(f"/Type /Pages /Count {len(self._pages)} /Kids [{' '.join(self._pages)}]", number=1)
        root = self._write("/Type /Catalog /Pages 1 0 R")
        size = len(self._offsets) + 1
        table = "".join(f"{offset:010} 00000 n \n" for offset in self._offsets.values())
        trailer = f"trailer << /Size {size} /Root {root} >>\nstartxref\n{self._file.tell()}\n%%EOF\n"
        self._file.write(f"xref\n0 {size}\n0000000000 65535 f \n{table}{trailer}".encode())
        self._file.flush()

    def _write(self, entries: str, stream: bytes | None = None, *, number: int = 0) -> str:
        """Returns a reference to the object."""
        number = number or len(self._offsets) + 1
        self._offsets[number] = self._file.tell()
        if stream is None:
            self._file.write(f"{number} 0 obj << {entries} >> endobj\n".encode())
        else:
            head = f"{number} 0 obj << {entries} /Length {len(stream)} >> stream\n"
            self._file.writelines([head.encode(), stream, b"\nendstream endobj\n"])
        return f"{number} 0 R"
