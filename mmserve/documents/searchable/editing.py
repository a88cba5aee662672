"""Opens a PDF with qpdf, adds the layers, and saves all else as it was. The pool's children run this."""

import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import pikepdf
from pikepdf import Array, Dictionary, Matrix, Name, Object, Page, Pdf, Rectangle, Stream

from mmserve.documents.searchable import font
from mmserve.documents.searchable.layer import FONT_KEY, Layer
from mmserve.documents.searchable.unseen import deflated, own_resources, without_unseen
from mmserve.errors import BadDocument, DocumentError, Fault

DAMAGED = "it is too damaged to be added to; repair it, or print it to a new PDF"
LETTER = 0, 0, 612, 792  # what viewers show of a page without a size
# From an upright unit square to that of a page which is upright once it is turned clockwise by so much.
TURNS = {
    0: Matrix(),
    90: Matrix(0, 1, -1, 0, 1, 0),
    180: Matrix(-1, 0, 0, -1, 1, 1),
    270: Matrix(0, -1, 1, 0, 0, 1),
}
SYMBOLIC = 4  # a font's flag


def is_signed(pdf: Pdf) -> bool:
    """An empty field for a signature is none."""
    waiting = [pdf.Root.get("/AcroForm")]
    seen = set()
    while waiting:
        if not isinstance(field := waiting.pop(), Dictionary) or (field.is_indirect and field.objgen in seen):
            continue
        seen.add(field.objgen)
        if isinstance(value := field.get("/V"), Dictionary) and "/ByteRange" in value:
            return True
        waiting += [
            each for key in ("/Fields", "/Kids") if isinstance(kids := field.get(key), Array) for each in kids
        ]
    return bool(pdf.Root.get("/Perms"))  # certified, or signed to enable features in Adobe's reader


def unlocked(file: BinaryIO, password: str | None) -> Pdf:
    """As PDFium does. A file that needs no password refuses one meant for others, and old ciphers take Latin-1."""
    given = password or ""
    for attempt in (b"", given.encode(errors="surrogateescape")):
        with suppress(pikepdf.PasswordError):
            return pikepdf.open(file, password=attempt)
    return pikepdf.open(file, password=given.encode("latin-1", "replace"))


@contextmanager
def editing(path: Path, password: str | None, num_pages: int) -> Iterator[Pdf]:
    try:
        with path.open("rb") as file, unlocked(file, password) as pdf:
            if is_signed(pdf):
                raise BadDocument(
                    "it is digitally signed, and adding text would void the signature; print it to a new PDF first",
                    Fault.UNSUPPORTED,
                )
            if len(pdf.pages) != num_pages:  # layers would go on other pages than were read
                raise BadDocument(DAMAGED)
            yield pdf
    except (pikepdf.PdfError, pikepdf.PasswordError) as error:
        raise BadDocument(DAMAGED) from error
    except OSError as error:
        raise DocumentError(f"it cannot be copied ({error.strerror or error})") from error


def check_pdf(path: Path, password: str | None, num_pages: int) -> None:
    with editing(path, password, num_pages):
        pass


def make_glyphs(pdf: Pdf, num_codes: int) -> Object:
    program = font.true_type()
    descriptor = Dictionary(
        Type=Name.FontDescriptor,
        FontName=Name(f"/{font.NAME}"),
        Flags=SYMBOLIC,
        FontBBox=font.BOX,
        ItalicAngle=0,
        Ascent=font.ASCENT,
        Descent=font.DESCENT,
        CapHeight=font.ASCENT,
        StemV=0,
        FontFile2=Stream(pdf, program, Length1=len(program)),
    )
    glyphs = Dictionary(
        Type=Name.Font,
        Subtype=Name.CIDFontType2,
        BaseFont=descriptor.FontName,
        CIDSystemInfo=Dictionary(Registry="Adobe", Ordering="Identity", Supplement=0),
        FontDescriptor=pdf.make_indirect(descriptor),
        DW=font.WIDTH,
        W=[1, [font.SPACE_WIDTH]],
        CIDToGIDMap=deflated(pdf, struct.pack(">2H", 0, 0) + struct.pack(">H", 1) * num_codes),
    )
    return pdf.make_indirect(glyphs)


def page_box(page: Page, key: str) -> Rectangle | None:
    try:
        box = Rectangle(page.obj.get(key))  # type: ignore[call-overload]
    except TypeError:
        return None
    return box if box.width and box.height else None


def layer_matrix(page: Page, layer: Layer) -> Matrix:
    media = page_box(page, "/MediaBox") or Rectangle(*LETTER)
    box = media & (page_box(page, "/CropBox") or media)
    turn = TURNS[(int(float(page.obj.get("/Rotate", 0)) / 90) * 90 + layer.rotation) % 360]
    width, height = layer.size
    return (
        Matrix(1 / width, 0, 0, 1 / height, 0, 0)
        @ turn
        @ Matrix(box.width, 0, 0, box.height, box.llx, box.lly)
    )


def add_layer(pdf: Pdf, page: Page, layer: Layer, glyphs: Object) -> None:
    if layer.replaces_unseen and (content := without_unseen(pdf, page.obj)) is not None:
        page.obj.Contents = content
    fonts = own_resources(page.obj, "/Font")
    key = FONT_KEY
    while key in fonts:  # an earlier layer of ours has it
        key += "_"
    own_font = Dictionary(
        Type=Name.Font,
        Subtype=Name.Type0,
        BaseFont=glyphs.BaseFont,
        Encoding=Name("/Identity-H"),
        DescendantFonts=[glyphs],
        ToUnicode=deflated(pdf, font.unicode_map(layer.characters)),
    )
    fonts[key] = pdf.make_indirect(own_font)
    operators = zlib.decompress(layer.operators).replace(FONT_KEY.encode(), key.encode())
    matrix = layer_matrix(page, layer).encode()
    # Before the page's own content, which may leave any matrix or clip behind.
    page.contents_add(deflated(pdf, b"q %b cm\n%b Q\n" % (matrix, operators)), prepend=True)


def write_pdf(
    path: Path, password: str | None, num_pages: int, layers: dict[int, Layer], target: Callable[[], BinaryIO]
) -> None:
    with editing(path, password, num_pages) as pdf, target() as file:
        glyphs = make_glyphs(pdf, max((len(layer.characters) for layer in layers.values()), default=0))
        for number, page in enumerate(pdf.pages, 1):
            if number in layers:
                add_layer(pdf, page, layers[number], glyphs)
        if pdf.is_encrypted:  # pikepdf then insists on its usual filters, which lose nothing
            pdf.save(file, fix_metadata_version=False, encryption=True)
        else:
            pdf.save(
                file,
                fix_metadata_version=False,
                compress_streams=False,
                stream_decode_level=pikepdf.StreamDecodeLevel.none,
                deterministic_id=True,
            )
