"""A workbook, a page for each visible sheet."""

import io
import re
import warnings
import zipfile
from bisect import bisect_left
from typing import Any

import openpyxl
from openpyxl.packaging.relationship import get_dependents, get_rels_path
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape

from mmserve.documents.formats.content import Content, Line, plain
from mmserve.documents.formats.office.drawings import DrawingReader
from mmserve.documents.formats.office.number_formats import format_value
from mmserve.documents.formats.office.package import Target, parse_xml, usual_form
from mmserve.documents.formats.sheets import sheet_blocks
from mmserve.documents.model import Block, Cell, StyleKind

# A file holds only the number of these formats, and each country's Excel shows them in its own way.
LOCAL_FORMATS = dict.fromkeys([14, *range(27, 32), 36, *range(50, 55), 57, 58], "yyyy-mm-dd")
LOCAL_FORMATS |= dict.fromkeys([32, 33, 34, 35, 55, 56], "h:mm:ss") | {22: "yyyy-mm-dd h:mm"}
LOCAL_FORMATS |= {44: "#,##0.00;(#,##0.00);-"}  # openpyxl's table of them lacks this one's semicolons
UNCOMPUTED = re.compile(rb"</f>(?:<v ?/>|<v></v>)?</c>")


class SheetDrawingReader(DrawingReader):
    with_data = False  # a chart's values are in the cells


def hidden_lines(sheet: Any) -> tuple[set[int], set[int]]:
    rows = {row for row, each in sheet.row_dimensions.items() if each.hidden or each.ht == 0}
    spans = [range(each.min, each.max + 1) for each in sheet.column_dimensions.values() if each.hidden]
    return rows, {column for span in spans for column in span}


def font_styles(font: Any) -> list[StyleKind]:
    found: dict[StyleKind, bool] = {"bold": font.b, "italic": font.i, "struck": font.strike}
    return [kind for kind, is_set in found.items() if is_set]


def shown_cells(sheet: Any, formulas: Any) -> list[Cell]:
    """`formulas` is the same sheet with its formulas in place of their values, if some have none."""
    hidden_rows, hidden_columns = hidden_lines(sheet)
    merged = {(each.min_row, each.min_col): each for each in sheet.merged_cells.ranges}
    styles: dict[int, list[StyleKind]] = {}
    line = Line()
    cells = []
    # `iter_rows` would make a cell for each empty square, and one stray cell can mean billions.
    for (row, column), cell in sheet._cells.items():
        value = cell.value
        if value is None and formulas and cell.data_type == "n":
            value = getattr(formula := formulas.cell(row, column).value, "text", formula)
        if value is None:
            continue
        span = merged.get((row, column))
        rows = [at for at in range(row, (span.max_row if span else row) + 1) if at not in hidden_rows]
        columns = [
            at for at in range(column, (span.max_col if span else column) + 1) if at not in hidden_columns
        ]
        if not (rows and columns):
            continue
        font, number_format = (cell._style.fontId, cell._style.numFmtId) if cell._style else (0, 0)
        if font not in styles:
            styles[font] = font_styles(cell.font)
        text = format_value(value, LOCAL_FORMATS.get(number_format) or cell.number_format)
        if "_x" in text:  # as _x000D_ is; an emoji is two of them
            text = unescape(text).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        text = "\n".join(text.replace("\t", " ").splitlines())
        line.add(text, styles[font], (cell.hyperlink and cell.hyperlink.target) or "")
        for block in line.take():
            place = rows[0], columns[0], len(rows), len(columns)
            cells.append(Cell(block.text, *place, links=block.links, styles=block.styles))
    # Hidden rows and columns leave no gap.
    for axis, hidden in (("row", sorted(hidden_rows)), ("column", sorted(hidden_columns))):
        for each in cells if hidden else ():
            setattr(each, axis, getattr(each, axis) - bisect_left(hidden, getattr(each, axis)))
    return sorted(cells, key=lambda cell: (cell.row, cell.column))


def drawing_blocks(archive: zipfile.ZipFile, sheet_path: str) -> list[Block]:
    """A sheet's pictures, charts and text boxes. openpyxl drops the last."""

    def relations(path: str) -> dict[str, Any]:
        rels = get_rels_path(path)
        return {each.Id: each for each in get_dependents(archive, rels)} if rels in archive.NameToInfo else {}

    def read(path: str) -> list[Block]:
        own = relations(path)

        def related(name: str | None) -> Target:
            if (relation := own.get(name or "")) is None:
                return Target()
            is_inside = relation.TargetMode != "External" and relation.target in archive.NameToInfo
            return Target(archive.read(relation.target)) if is_inside else Target(url=relation.target)

        return SheetDrawingReader(related).shape_blocks(parse_xml(archive.read(path)))

    drawings = [each.target for each in relations(sheet_path).values() if each.Type.endswith("/drawing")]
    return [block for path in drawings if path in archive.NameToInfo for block in read(path)]


def read_excel(data: bytes) -> Content:
    data = usual_form(data).getvalue()
    archive = zipfile.ZipFile(io.BytesIO(data))
    with warnings.catch_warnings(action="ignore"):  # of what openpyxl would lose if it saved the file
        reader = ExcelReader(io.BytesIO(data), data_only=True, keep_links=False)
        reader.read()
        shown = [
            (sheet, relation.target)
            for sheet, relation in reader.parser.find_sheets()
            if sheet.state == "visible"
        ]
        # A program that writes a formula, unlike Excel, does not store its value.
        is_uncomputed = any(UNCOMPUTED.search(archive.read(path)) for _, path in shown)
        formulas = openpyxl.load_workbook(io.BytesIO(data), keep_links=False) if is_uncomputed else None
    pages = []
    for entry, path in shown:
        sheet = reader.wb[entry.name]
        has_cells = sheet in reader.wb.worksheets  # a chart may be a sheet of its own
        cells = shown_cells(sheet, formulas and formulas[entry.name]) if has_cells else []
        blocks = sheet_blocks(cells) + drawing_blocks(archive, path)
        pages.append([plain("heading", entry.name, level=1), *blocks] if blocks else [])
    return Content(pages)
