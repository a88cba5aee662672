"""`--pdf`. qpdf writes the file, so PDFium, poppler and pypdf judge it."""

import io
import os
import re
import shutil
import subprocess
from collections import Counter
from contextlib import closing
from pathlib import Path

import numpy as np
import pikepdf
import pypdf
import pypdfium2 as pdfium
import pytest
from PIL import ExifTags, Image, ImageCms, ImageDraw, ImageOps

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Reading
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.documents.source.document import Resolution, read_pages
from mmserve.documents.source.nameless import nameless_copy, nameless_file, writing_end
from mmserve.documents.source.pooled import open_document
from mmserve.errors import BadDocument
from tests.documents.flow import files
from tests.documents.pdfs import CASES, PROSE, SIDE, Text, doctag, draw_text, prose, write_pdf, write_scan
from tests.support.scripted import save_pages

WORDS = Counter(" ".join(PROSE).split())
needs_poppler = pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler's pdftotext")


def reading_of(texts, **fields):
    return Reading(
        [Block("text", Box(*(edge / SIDE for edge in each.box)), each.text) for each in texts], **fields
    )


@pytest.fixture
def searchable(pool, tmp_path):
    async def make(source, *readings, password=None):
        target = tmp_path / f"made-{len(list(tmp_path.iterdir()))}.pdf"
        with closing(await open_document(pool, source, Resolution(), password=password)) as document:
            pdf = await SearchablePdf.start(document)
            for number, reading in enumerate(readings, 1):
                pdf.add(number, reading)
            await pdf.save(target)
        return target

    return make


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A born-digital page: its image is the scan, and its words' boxes are the truth."""
    [page] = read_pages(write_pdf(tmp_path_factory.mktemp("original") / "original.pdf", prose()))
    return page


@pytest.fixture
def scan(original, tmp_path):
    original.image.convert("L").save(path := tmp_path / "scan.pdf", resolution=144)
    return path


def pdfium_text(path, index=0, password=None):
    with closing(pdfium.PdfDocument(path, password)) as pdf:
        return pdf[index].get_textpage().get_text_range()


def poppler_text(path):
    text = subprocess.run(["pdftotext", path, "-"], capture_output=True, check=True)
    assert not text.stderr
    return re.sub("[\u202a-\u202e]", "", text.stdout.decode())


def drawn(path, index=0, scale=1):
    with closing(pdfium.PdfDocument(path)) as pdf:
        return pdf[index].render(scale).to_pil().convert("RGB")


def found_boxes(path, word):
    """Where PDFium's search finds it, in fractions of the page as shown."""
    with closing(pdfium.PdfDocument(path)) as pdf:
        page = pdf[0]
        text = page.get_textpage()
        place = pdfium.PdfPosConv(page, (0, 0, 10_000, 10_000, 0))
        for start, count in iter(
            text.search(word, match_case=True, match_whole_word=word.isascii()).get_next, None
        ):
            text.count_rects(start, count)
            left, bottom, right, top = text.get_rect(0)
            xs, ys = np.sort([place.to_bitmap(left, top), place.to_bitmap(right, bottom)], axis=0).T / 10_000
            yield Box(xs[0], ys[0], xs[1], ys[1])


def assert_over_ink(path, original, turn=0):
    for word in original.words:
        true = word.box.turned(turn)
        boxes = list(found_boxes(path, word.text))
        assert any(box.shared_area(true) > 0.6 * max(box.area, 0.7 * true.area) for box in boxes), word.text


def stored_images(path):
    with pikepdf.open(path) as pdf:
        return [
            each.read_raw_bytes()
            for each in pdf.objects
            if isinstance(each, pikepdf.Stream) and "/Width" in each
        ]


@pytest.mark.parametrize(("rotate", "sideways"), [(0, 0), (90, 0), (-90, 180), (180, 90), (0, 270)])
async def test_words_lie_over_their_ink_on_any_page(searchable, original, tmp_path, rotate, sideways):
    """The page as shown must be turned by `sideways` to be upright."""
    original.image.convert("L").rotate(rotate + sideways).save(path := tmp_path / "scan.pdf", resolution=144)
    with pikepdf.open(path, allow_overwriting_input=True) as pdf:
        page = pdf.pages[0]
        page.contents_add(b"1.5 0 0 1.5 30 -70 cm 0 0 520 520 re W n\n", prepend=True)  # and never undone
        page.MediaBox, page.CropBox, page.UserUnit = [0, -100, 900, 900], [810, 710, 30, -70], 2
        pdf.Root.Pages.Rotate = rotate
        pdf.save()
    reading = reading_of(prose(), rotation=sideways)
    reading.move_boxes(lambda box: box.turned(-sideways))
    made = await searchable(path, reading)
    assert_over_ink(made, original, -sideways)
    assert drawn(made) == drawn(path) and stored_images(made) == stored_images(path) != []


@needs_poppler
async def test_three_engines_copy_the_lines_of_a_reading_without_boxes(searchable, scan, original):
    made = await searchable(
        scan, Reading([Block("text", None, " ".join(PROSE[at : at + 3])) for at in (0, 3)])
    )
    for text in (
        pdfium_text(made),
        poppler_text(made),
        pypdf.PdfReader(made, strict=True).pages[0].extract_text(),
    ):
        assert [line.strip() for line in text.splitlines() if line.strip()] == PROSE
    assert_over_ink(made, original)


@needs_poppler
async def test_any_script_is_found_and_copied_in_its_order(searchable, scan):
    lines = [
        "港口委员会于星期二开会 结算本年度的账目 𠮷野家と𩸽の定食",
        "ועדת הנמל התכנסה ביום שלישי כדי לסגור את החשבונות",
        "اجتمع مجلس الميناء يوم الثلاثاء لتسوية حسابات السنة",
        "बंदरगाह बोर्ड की बैठक मंगलवार को हुई \\ 😀 𝔸𝔹 Ελλάδα",  # noqa: RUF001
        "היתרה היא 4,817.25 אחרי כל התיקונים של Halvorsen השנה",
    ]
    reading = reading_of(prose()[:5])
    for block, line in zip(reading.blocks, lines, strict=True):
        block.text = line
    made = await searchable(scan, reading)
    for text in pdfium_text(made), poppler_text(made):
        assert [word for line in lines for word in line.split() if word not in text] == []
    assert lines[1] in poppler_text(made) and all(line in pdfium_text(made) for line in lines)
    [first], [last] = (found_boxes(made, word) for word in ("ועדת", "החשבונות"))
    assert last.right < 0.3 and first.left > 0.5


@pytest.mark.parametrize("is_vertical", [False, True])
async def test_chinese_lies_on_its_characters_in_lines_or_in_columns(searchable, tmp_path, is_vertical):
    lines = ["港口委员会于星期二开幕", "结算本年度的账目并且决", "定冬天关闭北码头"]
    image = Image.new("L", (400, 400), 255)
    boxes = {}
    for number, line in enumerate(lines):
        for at, char in enumerate(line):
            left, top = (
                (300 - 40 * number, 50 + 26 * at) if is_vertical else (50 + 26 * at, 100 + 40 * number)
            )
            boxes[char] = Box(left / 400, top / 400, (left + 23) / 400, (top + 23) / 400)
            ImageDraw.Draw(image).ellipse(boxes[char].in_pixels(400, 400), outline=0, width=2)
    made = await searchable(image, Reading([Block("text", enclosing(boxes.values()), "".join(lines))]))
    assert pdfium_text(made).split() == lines
    assert all(
        box.holds_centre_of(found) for char, box in boxes.items() for [found] in [found_boxes(made, char)]
    )


def with_text(path, texts, *, is_under=False, **keywords):
    writer = pypdf.PdfWriter(clone_from=path)
    draw_text(writer, page := writer.pages[0], texts, **keywords)
    if is_under:
        picture, *lines = page.get_contents().get_data().split(b"\nq 1.04")
        page["/Contents"].set_data(b"\nq 1.04".join([b"", *lines]) + b"\n" + picture)
    writer.write(path)
    return path


def old_ocr(operators="3 Tr"):
    return [Text(each.text.replace("harbour", "barhovr"), each.left, each.top, operators) for each in prose()]


@pytest.mark.parametrize("in_form", [False, True])
async def test_an_old_layer_is_replaced_and_so_is_our_own(searchable, scan, in_form):
    stamp = Text("Received", 300, 450)
    with pikepdf.open(with_text(scan, [*old_ocr(), stamp]), allow_overwriting_input=True) as pdf:
        if in_form:
            form = pdf.pages[0].as_form_xobject()
            form.write(form.read_bytes())
            pdf.pages[0].Resources = pikepdf.Dictionary(XObject=pikepdf.Dictionary(Old=form))
            pdf.pages[0].Contents = pdf.make_stream(b"/Old Do")
        pdf.pages.append(pdf.pages[0])  # it shares all with the first, and is not read
        pdf.save()
    made = scan
    for _ in range(2):
        made = await searchable(made, reading_of([*prose(), stamp]))
        assert Counter(pdfium_text(made).split()) == WORDS + Counter(["Received"])
        assert drawn(made) == drawn(scan) and pdfium_text(made, 1) == pdfium_text(scan, 1)


@pytest.mark.parametrize("why", ["under the scan", "reading is incomplete"])
async def test_an_old_layer_that_stays_gains_only_what_it_lacks(searchable, scan, why):
    if why == "under the scan":
        made = await searchable(with_text(scan, old_ocr(""), is_under=True), reading_of(prose()))
    else:
        made = await searchable(
            with_text(scan, old_ocr()), reading_of(prose()[:3], findings=[Finding(Kind.CUT_OFF)])
        )
    assert Counter(pdfium_text(made).split()) == WORDS + Counter(["barhovr"])


async def test_invisible_text_that_moves_visible_text_stays(searchable, scan):
    with_text(scan, [Text("Received", 100, 450, "/F 10 Tf 3 Tr (a long way) Tj 0 Tr")])
    with pikepdf.open(scan, allow_overwriting_input=True) as pdf:
        pdf.pages[0].contents_add(b"BT /F 10 Tf 50 20 Td 3 Tr (a long way) Tj 0 Tr (Paid) Tj ET")
        pdf.save()
    assert drawn(await searchable(scan, reading_of(prose()))) == drawn(scan)


async def test_junk_text_gains_a_layer_and_trusted_text_does_not(searchable, original, tmp_path):
    junk = write_pdf(tmp_path / "junk.pdf", prose(), unicode_map=lambda char: chr(0xE000 + ord(char)))
    assert_over_ink(await searchable(junk, reading_of(prose())), original)
    digital = write_pdf(tmp_path / "digital.pdf", prose())
    misread = reading_of([*old_ocr(), Text("invented", 50, 400)])
    assert pdfium_text(await searchable(digital, misread)) == pdfium_text(digital)


@pytest.mark.parametrize(("revision", "user"), [(3, "pässword"), (4, ""), (6, "密码")])
async def test_an_encrypted_file_keeps_its_passwords_and_permissions(searchable, scan, revision, user):
    allowed = pikepdf.Permissions(print_highres=False, modify_other=False)
    lock = pikepdf.Encryption("owner", user, revision, allowed, aes=revision > 3, metadata=revision > 3)
    with pikepdf.open(scan) as pdf:
        pdf.save(locked := scan.with_name("locked.pdf"), encryption=lock)
    made = await searchable(locked, reading_of(prose()), password=user or "of another file")
    assert Counter(pdfium_text(made, password=user).split()) == WORDS
    before, after = (pypdf.PdfReader(path, password="owner").trailer["/Encrypt"] for path in (locked, made))
    assert [after[key] for key in ("/P", "/R", "/O", "/U")] == [
        before[key] for key in ("/P", "/R", "/O", "/U")
    ]


def sign(path, *, is_empty=False):
    with pikepdf.open(path, allow_overwriting_input=True) as pdf:
        field = pikepdf.Dictionary(FT=pikepdf.Name.Sig, T="Signature")
        if not is_empty:
            field.V = pikepdf.Dictionary(ByteRange=[0, 1, 2, 3], Contents=b"\0")
        group = pdf.make_indirect(pikepdf.Dictionary(T="Approvals", Kids=[field]))
        group.Kids.append(group)
        pdf.Root.AcroForm = pikepdf.Dictionary(Fields=[group])
        pdf.save()
    return path


def test_a_signed_file_is_refused_first_and_keeps_its_other_outputs(parse, model, scan, out, capsys):
    said = []
    model.script = lambda asked: said.append(capsys.readouterr().err) or doctag(*prose())
    assert parse(sign(scan), "--pdf") == 3
    assert "scan.pdf: no searchable PDF: it is digitally signed" in said[0]
    assert PROSE[0] in (out / "scan.md").read_text() and not (out / "scan.ocr.pdf").exists()
    assert parse(sign(scan, is_empty=True), "--pdf") == 0 and (out / "scan.ocr.pdf").exists()


def test_text_files_need_none_whatever_their_names(parse, scan, out, capsys):
    Path("notes.txt").write_text(PROSE[0])
    Path("letter").write_bytes(files.word(files.run("Paid")))
    assert parse("notes.txt", "letter", scan.rename("scan.txt"), "--pdf", "--no-checks") == 0
    assert capsys.readouterr().err.count("no searchable PDF") == 1
    assert PROSE[0] in (out / "notes.md").read_text()
    assert [path.name for path in out.glob("*.pdf")] == ["scan.ocr.pdf"]


def test_a_child_that_comes_late_writes_into_no_other_upload():
    with nameless_file() as own, nameless_copy([b"another's"]) as other:
        late = writing_end(own)
        os.dup2(other.fileno(), own.fileno())  # as when its number is given out again
        with pytest.raises(FileNotFoundError):
            late()
        assert os.pread(other.fileno(), 9, 0) == b"another's"


async def test_pages_that_two_engines_count_differently_are_refused(searchable):
    with pytest.raises(BadDocument, match="too damaged"):
        await searchable(CASES / "lost-page.pdf")


def test_the_command_makes_it_from_stored_replies_and_never_reads_it(parse, model, tmp_path, out):
    model.script = lambda asked: doctag(*prose())
    out.mkdir()
    write_scan(tmp_path / "scan.png", prose()).rename(out / "scan.png")
    assert parse(out) == 0 and len(model.asked) == 1
    assert parse(out, "--pdf") == 0
    made = (out / "scan.ocr.pdf").read_bytes()
    assert Counter(pdfium_text(made).split()) == WORDS
    assert parse(out, "--json") == 0 and len(model.asked) == 1
    assert [path.name for path in out.glob("*.md")] == ["scan.md"] and (
        out / "scan.ocr.pdf"
    ).read_bytes() == made


def test_pages_that_were_not_asked_for_are_there_without_text(parse, tmp_path, out):
    assert parse(save_pages(tmp_path / "fax.tif", 10, 20, 30), "--pdf", "--pages", 2) == 0
    made = out / "fax.ocr.pdf"
    assert [pdfium_text(made, index).strip() for index in range(3)] == ["", "shade 20", ""]
    assert [drawn(made, index).getpixel((5, 5))[0] for index in range(3)] == [10, 20, 30]


def test_a_damaged_frame_costs_the_pdf_and_nothing_else(parse, tmp_path, out, capsys):
    fax = save_pages(tmp_path / "fax.tif", 10, 20)
    fax.write_bytes(fax.read_bytes()[:-2000])
    assert parse(fax, "--pdf", "--pages", 1) == 3
    assert "no searchable PDF: page 2: as an image, it is truncated" in capsys.readouterr().err
    assert "shade 10" in (out / "fax.md").read_text() and not (out / "fax.ocr.pdf").exists()


def patches(mode):
    """No turn or mirror leaves it the same."""
    colours = np.array(
        [[[250, 250, 250], [200, 30, 30], [0, 0, 0]], [[255, 255, 255], [0, 0, 90], [230, 250, 200]]]
    )
    image = Image.fromarray(colours.astype(np.uint8)).resize((96, 64), Image.Resampling.NEAREST)
    return image.convert(mode, dither=Image.Dither.NONE)


def assert_looks_like(made, image, tolerance):
    shown = drawn(made)
    assert shown.size == image.size
    assert np.abs(np.asarray(shown, int) - np.asarray(image.convert("RGB"))).mean() <= tolerance


@pytest.mark.parametrize("ending", ["jpg", "png", "tif"])
async def test_an_image_is_shown_upright_in_every_orientation(searchable, tmp_path, ending):
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        patches("RGB").save(path := tmp_path / f"photo.{ending}", exif=exif, dpi=(72.01, 72.01))
        made = await searchable(path)
        with path.open("rb") as file:
            assert_looks_like(made, ImageOps.exif_transpose(Image.open(file)), 2 * (ending == "jpg"))
        assert ending == "tif" or stored_images(made)[0] in path.read_bytes()


@pytest.mark.parametrize(
    "name",
    ["1.png", "L.png", "P.png", "RGBA.png", "1.tif", "CMYK.tif", "L.jpg", "CMYK.jpg", "P.gif", "1.bmp"],
)
async def test_every_kind_of_pixel_keeps_its_look(searchable, tmp_path, name):
    mode, ending = name.split(".")
    image = expected = patches(mode)
    if mode == "RGBA":
        image.paste((0, 0, 0, 0), (0, 0, 32, 32))
        expected = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image.save(path := tmp_path / name)
    with closing(pdfium.PdfDocument(await searchable(path))) as pdf:
        [picture] = pdf[0].get_objects()
        shown = np.asarray(picture.get_bitmap().to_pil().convert("RGB"), int)
    tolerance = 25 if name == "CMYK.jpg" else 2 * (ending == "jpg")  # PDFium mixes inks as a press does
    assert np.abs(shown - np.asarray(expected.convert("RGB"))).mean() <= tolerance


async def test_a_page_has_the_images_size_and_colours(searchable, tmp_path):
    Image.new("1", (408, 98), 1).save(fax := tmp_path / "fax.tif", dpi=(204, 98), compression="group4")
    assert pypdf.PdfReader(await searchable(fax)).pages[0].mediabox == pytest.approx([0, 0, 144, 72], abs=0.1)
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    patches("RGB").save(photo := io.BytesIO(), "JPEG", icc_profile=profile)
    (edited := Image.open(photo)).paste("blue", (0, 0, 96, 64))
    for source in (photo.getvalue(), edited):
        made = await searchable(source)
        picture = pypdf.PdfReader(made).pages[0]["/Resources"]["/XObject"]["/Scan"]
        assert picture["/ColorSpace"][1].get_data() == profile
    assert drawn(made).getpixel((5, 5)) == (0, 0, 255)
