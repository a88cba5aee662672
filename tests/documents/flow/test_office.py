import datetime
import io
import re

import docx
import pptx
import pytest
from openpyxl.styles import Font
from PIL import Image
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Inches

from mmserve.documents.formats.office.number_formats import format_value
from tests.documents.flow.files import add_xml, edited, markdown, pages, photo, run, saved, word, workbook


def test_word_keeps_its_structure():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Running head"
    document.add_heading("Harbour", 0)
    document.add_heading("9. Fees", 1)
    document.add_heading("Piers", 3)
    for text, style in ("one", "Number"), ("inner", "Bullet 2"), ("two", "Number"):
        document.add_paragraph(text, f"List {style}")
    paragraph = document.add_paragraph("It costs $5 or $x$, ")
    paragraph.add_run("not").bold = True
    link = document.part.relate_to(
        "https://example.org/a", docx.opc.constants.RELATIONSHIP_TYPE.HYPERLINK, True
    )
    add_xml(document, f'<w:hyperlink r:id="{link}">{run("rates")}</w:hyperlink>')
    table = document.add_table(3, 3)
    table.cell(0, 0).merge(table.cell(1, 0)).text = "Pier"
    table.cell(0, 1).merge(table.cell(0, 2)).text = "Fee"
    for (row, column), text in {(1, 1): "Day", (1, 2): "Night", (2, 0): "North", (2, 2): "12"}.items():
        table.cell(row, column).text = text
    assert markdown(saved(document), "a.docx") == (
        "# Harbour\n\n## 9. Fees\n\n#### Piers\n\n1. one\n   - inner\n2. two\n\n"
        "It costs \\$5 or \\$x\\$, **not**\n\n[rates](https://example.org/a)\n\n<table>\n"
        '<tr><th rowspan="2">Pier</th><th colspan="2">Fee</th></tr>\n<tr><th>Day</th><th>Night</th></tr>\n'
        "<tr><td>North</td><td></td><td>12</td></tr>\n</table>\n"
    )
    [[head, *_]] = pages(saved(document), "a.docx")
    assert (head.type, head.text) == ("header", "Running head")


def field(code, result):
    begin, separate, end = (
        f'<w:r><w:fldChar w:fldCharType="{kind}"/></w:r>' for kind in ("begin", "separate", "end")
    )
    return f"{begin}<w:r><w:instrText>{code}</w:instrText></w:r>{separate}{run(result)}{end}"


def test_word_shows_what_word_shows():
    box = f"<w:pict><w:txbxContent><w:p>{run('boxed')}</w:p></w:txbxContent></w:pict>"
    choices = 'AlternateContent xmlns="http://schemas.openxmlformats.org/markup-compatibility/2006"'
    part = "<m:{0}><m:r><m:t>{1}</m:t></m:r></m:{0}>".format
    data = word(
        run("kept ")
        + run("SECRET", "<w:vanish/>")
        + f"<w:del>{run('SECRET')}</w:del><w:ins>{run('new')}</w:ins>",
        f"<w:moveFrom>{run('SECRET')}</w:moveFrom>" + run("shown", '<w:vanish w:val="0"/>'),
        "<w:pPr><w:rPr><w:del/></w:rPr></w:pPr>" + run("runs "),
        run("on"),
        field('HYPERLINK "https://example.org"', "site")
        + field('HYPERLINK "javascript:alert(1)"', " script"),
        f"<w:r><{choices}><Choice>{box}</Choice><Fallback>{box}</Fallback></AlternateContent></w:r>",
        run("half is ") + f"<m:oMath><m:f>{part('num', 1)}{part('den', 2)}</m:f></m:oMath>",
    )
    assert markdown(data, "a.docx").split("\n\n") == [
        *("kept new", "shown", "runs on", "[site](https://example.org) script", "boxed"),
        "half is $\\frac{1}{2}$\n",
    ]


def test_a_footnote_ends_its_section():
    def add_notes(members):
        notes = "".join(
            f'<w:footnote w:id="{id}"><w:p>{run(text)}</w:p></w:footnote>'
            for id, text in ((7, "Net."), (8, "SECRET"))
        )
        members["word/footnotes.xml"] = f"<w:footnotes {docx.oxml.ns.nsdecls('w')}>{notes}</w:footnotes>"
        kind = docx.opc.constants.RELATIONSHIP_TYPE.FOOTNOTES
        relation = f'<Relationship Id="n" Type="{kind}" Target="footnotes.xml"/></Relationships>'
        name = "word/_rels/document.xml.rels"
        members[name] = members[name].replace(b"</Relationships>", relation.encode())

    cite = '<w:r><w:footnoteReference w:id="{}"/></w:r>'.format
    data = word(
        run("Paid") + cite(7) + f"<w:del>{cite(8)}</w:del>",
        '<w:pPr><w:outlineLvl w:val="1"/></w:pPr>' + run("Next"),
    )
    assert markdown(edited(data, add_notes), "a.docx") == "Paid<sup>1</sup>\n\n<sup>1</sup> Net.\n\n## Next\n"


def test_strict_files_templates_and_lost_pictures_are_read():
    def make_odd(members):
        lost = b'<Relationship Id="lost" Type="image" Target="../NULL"/></Relationships>'
        for name, member in members.items():
            if name.endswith("document.xml.rels"):
                member = member.replace(b"</Relationships>", lost)
            member = member.replace(b"document.main+xml", b"template.main+xml")
            usual = rb"http://schemas.openxmlformats.org/(wordprocessingml|officeDocument)/2006/"
            members[name] = re.sub(usual, rb"http://purl.oclc.org/ooxml/\1/", member)

    assert markdown(edited(word(run("text")), make_odd), "named-wrongly.xls") == "text\n"


def test_slides():
    deck = pptx.Presentation()
    first, hidden, last = (deck.slides.add_slide(deck.slide_layouts[index]) for index in (1, 1, 5))
    first.shapes.title.text = "Fees"
    first.placeholders[1].text = "Day\nNight"
    first.placeholders[1].text_frame.paragraphs[1].level = 1
    first.notes_slide.notes_text_frame.text = "Speak slowly."
    hidden.shapes.title.text = "SECRET"
    hidden.element.set("show", "0")

    def box(text, left, top):
        shape = last.shapes.add_textbox(Inches(left), Inches(top), Inches(2), Inches(0.4))
        shape.text = text
        return shape

    for place in ("right", 6, 2), ("below left", 1, 2.5), ("left", 1, 2), ("SECRET", 30, 2):
        box(*place)
    box("SECRET", 1, 1).element.nvSpPr.cNvPr.set("hidden", "1")
    values = CategoryChartData(number_format="0%")
    values.categories = ["May", "June"]
    values.add_series("Share", [0.25, 0.5])
    last.shapes.add_chart(XL_CHART_TYPE.LINE, Inches(1), Inches(7), Inches(7), Inches(1), values)
    picture = first.shapes.add_picture(io.BytesIO(photo()), 0, Inches(7))
    picture.crop_left = 0.75
    assert markdown(saved(deck), "a.pptx") == (
        "## Fees\n\n- Day\n  - Night\n\n<!-- figure: image.jpg -->\n\nNotes: Speak slowly.\n\n"
        "left\n\nbelow left\n\nright\n\n<!-- figure: chart -->\n\n"
        "|  | Share |\n| --- | --- |\n| May | 25% |\n| June | 50% |\n"
    )
    read = pages(saved(deck), "a.pptx")
    assert len(read) == 3
    assert Image.open(io.BytesIO(read[0][3].picture)).size == (64, 256)


def test_sheets():
    book = workbook(
        ["Fees in 2024"],
        [],
        ["Pier", "SECRET", "SECRET", "Due", "Fee"],
        ["North", 1, 1, datetime.date(2024, 2, 1), 1234.5],
        ["SECRET", 2, 2, 2, 2],
        [],
        ["South", 3, 3, "=D4+1", 0.1 + 0.2],
        [],
        ["Name", None, None, "Age"],
        ["Ann", None, None, 40],
        [],
        ["Unaudited."],
    )
    sheet = book.active
    sheet.merge_cells("A1:E1")
    sheet["A1"].font = Font(bold=True)
    sheet["D4"].number_format = "mm-dd-yy"  # which stands for the reader's own short date
    sheet["E4"].number_format = '"$"#,##0.00'
    sheet["A10"].hyperlink = "https://example.org"
    sheet["XFD1048576"].font = Font(bold=True)
    sheet.row_dimensions[5].hidden = True
    sheet.column_dimensions.group("B", "C", hidden=True)
    book.create_sheet("SECRET").sheet_state = "hidden"
    assert len(pages(saved(book), "a.xlsx")) == 1
    assert markdown(saved(book), "a.xlsx") == (
        "# Sheet\n\n**Fees in 2024**\n\n| Pier | Due | Fee |\n| --- | --- | --- |\n"
        "| North | 2024-02-01 | $1,234.50 |\n| South | =D4+1 | 0.3 |\n\n"
        "| Name | Age |\n| --- | --- |\n| [Ann](https://example.org) | 40 |\n\nUnaudited.\n"
    )


NOON = datetime.datetime(2024, 3, 5, 14, 7, 9)
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'
SHOWN = [
    (2.675, "0.00", "2.68"),
    (-0.001, "0.00", "0.00"),
    (0.5, "#.##", ".5"),
    (1234567, "#,##0", "1,234,567"),
    (1234567, '0.0,,"M"', "1.2M"),
    (0.1234, "0.0%", "12.3%"),
    (42, "00000", "00042"),
    (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
    (-1234.5, "#,##0.00;[Red](#,##0.00)", "(1,234.50)"),
    (-5, "[$€-407] #,##0.00", "-€ 5.00"),
    (-5, ACCOUNTING, "$ (5.00)"),
    (0, ACCOUNTING, "$ -"),
    (12345, "0.00E+00", "1.23E+04"),
    (0.00012, "##0.0E+0", "120.0E-6"),
    (1.75, "# ?/?", "1 3/4"),
    (7, 'General" kg"', "7 kg"),
    (7, "@", "7"),
    (7, ";;;", ""),
    ("SECRET", ";;;", ""),
    (True, "General", "TRUE"),
    (NOON, "d-mmm-yy", "5-Mar-24"),
    (NOON, "dddd, mmmm d, yyyy", "Tuesday, March 5, 2024"),
    (NOON, "dd/mm/yyyy hh:mm:ss", "05/03/2024 14:07:09"),
    (NOON, "h:mm AM/PM", "2:07 PM"),
    (NOON, 'yyyy"年"m"月"d"日"', "2024年3月5日"),
    (datetime.timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
    (datetime.time(0, 1, 2, 300_000), "mm:ss.0", "01:02.3"),
]


@pytest.mark.parametrize(("value", "code", "shown"), SHOWN)
def test_a_value_is_as_the_sheet_shows_it(value, code, shown):
    assert format_value(value, code) == shown
