"""Small files of each format, and what is read of them."""

import io
import zipfile
from email.message import EmailMessage

import docx
import openpyxl
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from PIL import Image, ImageDraw, ImageFont

from mmserve.documents.formats.read import read_content
from mmserve.documents.model import Reading
from mmserve.documents.render.markdown import page_markdown
from tests.support.samples import image_bytes


def pages(data, name):
    return read_content(data, name).pages


def markdown(data, name):
    data = data.encode() if isinstance(data, str) else data
    return (
        page_markdown(1, Reading(blocks=[block for blocks in pages(data, name) for block in blocks])) + "\n"
    )


def saved(document):
    document.save(file := io.BytesIO())
    return file.getvalue()


def edited(data, edit):
    """`edit` takes the archive's members, by name, and changes them."""
    archive = zipfile.ZipFile(io.BytesIO(data))
    members = {name: archive.read(name) for name in archive.namelist()}
    edit(members)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        for name, member in members.items():
            copy.writestr(name, member)
    return file.getvalue()


def add_xml(document, *paragraphs):
    for inner in paragraphs:
        document.element.body.sectPr.addprevious(parse_xml(f"<w:p {nsdecls('w', 'm', 'r')}>{inner}</w:p>"))


def word(*paragraphs):
    """Each is the XML within a paragraph."""
    document = docx.Document()
    add_xml(document, *paragraphs)
    return saved(document)


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def printed(word):
    image = Image.new("RGB", (620, 200), "white")
    for line in range(4):
        text = f"{word} fees were paid in full on the third of May"
        ImageDraw.Draw(image).text((15, 15 + 44 * line), text, "black", ImageFont.load_default(24))
    return image_bytes(image)


def photo():
    return image_bytes(Image.linear_gradient("L").convert("RGB"), "JPEG")


def mail(subject="Fees", body="See the files.", **attachments):
    """An attachment's keyword is its name, with an underscore for the dot."""
    message = EmailMessage()
    message["Subject"], message["From"] = subject, "ann@example.org"
    message.set_content(body)
    for name, data in attachments.items():
        message.add_attachment(data, "application", "octet-stream", filename=name.replace("_", "."))
    return message
