"""Office's drawings: the text in shapes, tables, pictures, charts and diagrams."""

import io
import re
from collections.abc import Sequence

from PIL import Image

from mmserve.documents.formats.content import Line, figure, marked, plain
from mmserve.documents.formats.numerals import numeral
from mmserve.documents.formats.office.equations import latex
from mmserve.documents.formats.office.number_formats import format_number
from mmserve.documents.formats.office.package import Element, R, Related, is_true, name_of, parse_xml
from mmserve.documents.formats.tables import FileCell, table
from mmserve.documents.model import Block, StyleKind
from mmserve_vision import images

A = "{http://schemas.openxmlformats.org/drawingml/2006/main}"
BULLETS = [A + name for name in ("buNone", "buChar", "buBlip", "buAutoNum")]
NUMERALS = {
    "alphaLc": "lowerLetter",
    "alphaUc": "upperLetter",
    "romanLc": "lowerRoman",
    "romanUc": "upperRoman",
}
WHOLE = 100_000  # a picture's crop is in these parts of its sides


def run_styles(properties: Element) -> list[StyleKind]:
    shift = float(properties.get("baseline", "0").rstrip("%"))
    found: dict[StyleKind, bool] = {
        "bold": is_true(properties.get("b")),
        "italic": is_true(properties.get("i")),
        "struck": properties.get("strike", "noStrike") != "noStrike",
        "raised": shift > 0,
        "lowered": shift < 0,
    }
    return [kind for kind, is_set in found.items() if is_set]


def add_runs(line: Line, paragraph: Element, related: Related) -> None:
    for run in paragraph:
        match name_of(run):
            case "br":
                line.add("\n")
            case "m":
                line.add_maths(latex(run))
            case "AlternateContent":
                add_runs(line, run[0], related)
            case "r" | "fld" if (properties := run.find(f"{A}rPr")) is not None:
                link = properties.find(f"{A}hlinkClick")
                url = "" if link is None else related(link.get(f"{R}id")).url
                line.add(run.findtext(f"{A}t", ""), run_styles(properties), url)
            case "r" | "fld":
                line.add(run.findtext(f"{A}t", ""))


def body_blocks(body: Element, related: Related, inherited: Sequence[Element] = ()) -> list[Block]:
    """`inherited` are the list styles of a placeholder's layout and master."""
    blocks = []
    counts: dict[int, int] = {}  # of the numbered items so far, by depth
    lists = [*body.iterfind(f"{A}lstStyle"), *inherited]
    line = Line()
    for paragraph in body.iterfind(f"{A}p"):
        own = paragraph.findall(f"{A}pPr")
        depth = int(own[0].get("lvl", 0)) if own else 0
        settings = own + [found for each in lists for found in each.iterfind(f"{A}lvl{depth + 1}pPr")]
        bullet = next((found for each in settings for found in each.iterchildren(*BULLETS)), None)
        kind = "buNone" if bullet is None else name_of(bullet)
        add_runs(line, paragraph, related)
        for block in line.take() if kind == "buNone" else line.take("list_item", depth=depth):
            counts = {at: count for at, count in counts.items() if at < depth + (kind == "buAutoNum")}
            marker = ""
            if bullet is not None and kind == "buAutoNum":
                counts[depth] = counts.get(depth, int(bullet.get("startAt", 1)) - 1) + 1
                scheme = bullet.get("type", "")
                marker = numeral(counts[depth], NUMERALS.get(scheme[:7], "decimal"))
                marker = f"({marker})" if "Both" in scheme else marker + (")" if "Paren" in scheme else ".")
            blocks.append(marked(marker, block))
    return blocks


def table_blocks(element: Element, related: Related) -> list[Block]:
    cells = [
        FileCell(
            [block for body in cell.iterfind(f"{A}txBody") for block in body_blocks(body, related)],
            row,
            column,
            int(cell.get("rowSpan", 1)),
            int(cell.get("gridSpan", 1)),
        )
        for row, line in enumerate(element.iterfind(f"{A}tr"))
        for column, cell in enumerate(line.iterfind(f"{A}tc"))
        if not (is_true(cell.get("hMerge")) or is_true(cell.get("vMerge")))
    ]
    return table(
        cells, has_header=any(is_true(each.get("firstRow")) for each in element.iterfind(f"{A}tblPr"))
    )


def cropped(picture: bytes, crop: Element) -> bytes:
    """A file keeps the parts of a picture that were cut off, which its author may have meant to remove."""
    edges = (crop.get(side, "0") for side in "ltrb")
    left, top, right, bottom = (
        max(float(each[:-1]) / 100 if "%" in each else int(each) / WHOLE, 0) for each in edges
    )
    if not (left or top or right or bottom):
        return picture
    try:
        image = images.open_image(picture)
        with images.decoding():
            width, height = image.size
            box = left * width, top * height, (1 - right) * width, (1 - bottom) * height
            kind = "JPEG" if image.format == "JPEG" else "PNG"
            part: Image.Image = images.to_rgb(image.crop(box))
            part.save(file := io.BytesIO(), kind, quality=95, compress_level=1)
    except images.ImageError:
        return b""
    return file.getvalue()


def points(series: Element, *names: str) -> dict[int, str]:
    """The values that a chart keeps of its data, in their format."""
    for values in (found for name in names for found in series.iterfind(f"{{*}}{name}")):
        code = values.findtext(".//{*}formatCode")
        found: dict[int, str] = {}
        for point in values.iterfind(".//{*}pt"):  # the outer levels of its categories come later
            text = point.findtext("{*}v", "")
            if code and re.fullmatch(r"-?\d+(\.\d+)?([eE][-+]?\d+)?", text):
                text = format_number(float(text), code)
            found.setdefault(int(point.get("idx")), text)
        return found or {0: values.findtext("{*}v", "")}
    return {}


def chart_blocks(chart: Element, description: str, *, with_data: bool) -> list[Block]:
    titles = [
        "".join(each.text or "" for each in title.iter(f"{A}t", "{*}v")) for title in chart.iter("{*}title")
    ]
    caption = "; ".join(dict.fromkeys(filter(None, titles)))  # the chart's, then those of its axes
    blocks = [plain("caption", caption)] if caption else []
    blocks.append(plain("figure", " ".join(description.split()), label="chart"))
    shown = chart.findall("{*}chart/{*}plotArea/*/{*}ser") if with_data else []
    # Each series of a scatter chart has its own x values, so rows go by their label, and by its count if it repeats.
    rows: dict[tuple[str, int], int] = {}
    cells = []
    for column, series in enumerate(shown, 1):
        cells.append((points(series, "tx").get(0, ""), 0, column))
        labels = points(series, "cat", "xVal")
        seen: dict[str, int] = {}
        for index, value in points(series, "val", "yVal").items():
            label = labels.get(index, str(index + 1))
            seen[label] = seen.get(label, 0) + 1
            cells.append((value, rows.setdefault((label, seen[label]), len(rows) + 1), column))
    cells += [(label, row, 0) for (label, _), row in rows.items()]
    given = [FileCell([plain("text", text)], row, column) for text, row, column in cells]
    return blocks + table(given, has_header=True)


def graphic_blocks(
    element: Element, related: Related, description: str, *, with_data: bool = True
) -> list[Block] | None:
    """None if the element is no picture, table, chart or diagram."""
    match name_of(element):
        case "blipFill":
            picture = b"".join(related(each.get(f"{R}embed")).data for each in element.iterfind(f"{A}blip"))
            crop = element.find(f"{A}srcRect")
            return figure(picture if crop is None else cropped(picture, crop), description)
        case "imagedata":
            return figure(related(element.get(f"{R}id")).data, description)
        case "tbl":
            return table_blocks(element, related)
        case "chart" if data := related(element.get(f"{R}id")).data:
            return chart_blocks(parse_xml(data), description, with_data=with_data)
        case "relIds" if data := related(element.get(f"{R}dm")).data:
            bodies = parse_xml(data).iterfind("{*}ptLst/{*}pt/{*}t")
            blocks = [block for body in bodies for block in body_blocks(body, related)]
            for block in blocks:
                block.type = "list_item"
            return blocks
    return None


def own_properties(shape: Element) -> list[Element]:
    """Those that name a shape, describe it and hide it. Each program keeps them in another place."""
    holders = [shape, *(part for part in shape[:1] if name_of(part).startswith("nv"))]
    return [each for holder in holders for each in holder.iterchildren("{*}docPr", "{*}cNvPr")]


class DrawingReader:
    """Finds all that is shown in a shape, or in a group of them."""

    with_data = True  # whether a chart comes with a table of its values

    def __init__(self, related: Related) -> None:
        self.related = related

    def shape_blocks(self, shape: Element, description: str = "") -> list[Block]:
        name = name_of(shape)
        properties = own_properties(shape)
        if any(is_true(each.get("hidden")) for each in properties) or "visibility:hidden" in shape.get(
            "style", ""
        ):
            return []
        if name in ("txBody", "txbxContent"):
            return self.text_blocks(shape)
        description = "".join(each.get("descr", "") for each in properties) or shape.get("alt") or description
        if (blocks := graphic_blocks(shape, self.related, description, with_data=self.with_data)) is not None:
            return blocks
        # The later choices show the same thing to older programs.
        parts = shape[:1] if name == "AlternateContent" else shape.iterchildren("*")
        return [block for part in parts for block in self.shape_blocks(part, description)]

    def text_blocks(self, body: Element) -> list[Block]:
        return body_blocks(body, self.related)
