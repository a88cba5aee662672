"""Scans drawn from text, whose lines and words are therefore known."""

import random

from PIL import Image, ImageDraw, ImageFont

RECEIPT = [
    "HARBOUR STORES LTD",
    "14 Quay Street, Dover",
    "Invoice No: 58213",
    "Date: 12/03/2024",
    "Green tea\t4.50",
    "Brown bread\t3.20",
    "Salted butter\t5.75",
    "Subtotal\t13.45",
    "Tax\t0.81",
    "TOTAL AMOUNT\t14.26",
    "Cash\t20.00",
    "Change\t5.74",
    "Thank you",
]
PROSE = [
    "The harbour master keeps a record of every ship that comes in with the morning tide,",
    "and of the cargo that each one carries, so that the dues can be worked out by noon.",
    "When the wind turns to the east, smaller boats are moved behind the old stone wall,",
    "where they lie in two rows until the fishermen judge that it is safe to go out again.",
    "In winter the office closes early, and the book is locked in a drawer by the window.",
    "Nobody remembers a year in which a single page of it was lost or left unfinished.",
]


def flat(line):
    return line.replace("\t", " ")


def draw_lines(lines, size, *, left=40, top=60, right=480, type_size=24, ink=0):
    """What follows a tab ends at `right`. Also gives each line's box, in fractions of the image."""
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(type_size)
    boxes = []
    for index, line in enumerate(lines):
        y = top + index * 1.5 * type_size
        label, _, amount = line.partition("\t")
        draw.text((left, y), label, (ink,) * 3, font)
        draw.text((right, y), amount, (ink,) * 3, font, anchor="ra")
        box = draw.textbbox((left, y), label, font)
        boxes.append(
            (box[0] / size[0], box[1] / size[1], (right if amount else box[2]) / size[0], box[3] / size[1])
        )
    return image, boxes


def draw_receipt(**options):
    return draw_lines(RECEIPT, (520, 620), **options)


def draw_prose(lines=PROSE, **options):
    return draw_lines(lines, (1200, 1500), left=120, top=300, right=1050, **options)


def draw_scrawl():
    """Rows of pen strokes, of which no two are alike."""
    rng = random.Random(0)
    image = Image.new("RGB", (900, 700), "white")
    draw = ImageDraw.Draw(image)
    for y in range(80, 620, 70):
        for x in range(60, 820, 45):
            draw.line(
                [(x + rng.uniform(0, 34), y + rng.uniform(0, 34)) for _ in range(7)], "navy", 2, "curve"
            )
    return image
