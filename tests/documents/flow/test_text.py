import unicodedata

import pytest
from markdown_it import MarkdownIt

from mmserve.documents.findings import Kind
from mmserve.documents.formats.read import read_content
from mmserve.errors import BadDocument
from tests.documents.flow.files import mail, markdown, pages, photo

TABLE = "| Name | City |\n| --- | --- |\n| José | München |\n| Zoë | 01/02/2024 |\n"
CSV = "Name,City\nJosé,München\nZoë,01/02/2024\n"


@pytest.mark.parametrize(
    "data",
    [
        CSV.encode("utf-8-sig"),
        unicodedata.normalize("NFD", CSV).replace("Name", "\x1b[32mName\x1b[0m"),
        CSV.replace(",", "\t").encode("utf-16"),
        CSV.replace(",", ";").replace("\n", "\r\n").encode("cp1252"),
        CSV.replace("\n", ",,\r"),
        CSV.replace("\nZ", "\n,\n\nZ"),
        "sep=|\n" + CSV.replace(",", "|"),
        '"Name", "City"\n"José", München \n"Zoë","01/02/2024"\x1a',
    ],
)
def test_a_csv_file_as_people_save_it(data):
    assert markdown(data, "a.csv") == TABLE


def test_a_title_and_decimal_commas_do_not_mislead():
    assert markdown("Fees, net\n\nPier;Fee\nA, B;1,5\n", "a.csv") == (
        "Fees, net\n\n| Pier | Fee |\n| --- | --- |\n| A, B | 1,5 |\n"
    )


def test_a_csv_header_may_have_two_rows():
    [[table]] = pages(b"Pier,Fee,\n,Day,Night\nNorth,1,2", "a.csv")
    assert {cell.row for cell in table.cells if cell.header} == {0, 1}


def test_an_open_quotation_is_named():
    with pytest.raises(BadDocument, match="row 2 opens a quotation"):
        markdown('a,b\n1,"x\n2,y\n', "a.csv")


def test_an_assumed_code_page_is_reported():
    text = "姓名,城市\n张三,北京\n李四,上海"
    assumed, certain = (read_content(text.encode(each), "a.csv") for each in ("gbk", "utf-8"))
    assert assumed.pages == certain.pages
    assert [each.kind for each in assumed.findings] == [Kind.ENCODING_ASSUMED]
    assert not certain.findings


def test_plain_text_is_never_markup():
    wrapped = "The board met on Tuesday to settle the accounts for the year, and\nfound them right."
    text = f"# 1 <b>\n%PDF-1.4 is a version\n\n{wrapped}\n- a\n  - b\n\nPier    Fee\nNorth    12\n"
    assert markdown(text, "a.txt").split("\n\n") == [
        *("\\# 1 &lt;b>", "%PDF-1.4 is a version", wrapped.replace("\n", " "), "- a\n  - b"),
        "```\nPier    Fee\nNorth    12\n```\n",
    ]


def test_markdown_comes_back_as_it_was():
    text = (
        "# Title\n\n#### Deep\n\nSome **bold**, ~~old~~ and [linked](docs/a.md) text, with $x^2$.\n\n"
        f"3. three\n   - inner\n4. four\n\n{TABLE}\n```python\nif a:\n    b\n```\n\n$$\na+b\n$$\n"
    )
    assert markdown(text, "a.md") == text
    assert (
        markdown("Paid[^n] $5 and $6\n\n[^n]: Net.", "a.md")
        == "Paid<sup>1</sup> $5 and $6\n\n<sup>1</sup> Net.\n"
    )


def test_html_shows_what_a_browser_shows():
    html = """<title>SECRET</title><style>.off, #gone {display: none} .off.on {display: block}
        @media print {p {display: none}}</style><script>SECRET</script><nav><a href="/">Home</a></nav>
        <h2>Fees<span hidden>SECRET</span></h2><!-- SECRET --><p class=off>SECRET<p class="off on">one
        <b> two </b> <a href=" javascript:x()">three</a><p style="visibility: hidden">SECRET
        <div style="font-size:0">SECRET<p style="font-size:9px">four</div><input type=hidden value=SECRET>
        <img src="file:///etc/hostname" alt="Logo"><ol type=a start=2><li>five<li id=gone>SECRET</ol>
        <table cellpadding=0><tr><td>six<td><table><caption>Piers</caption>
        <tr><th>Pier<th>Fee<tr><td rowspan=9>North<td>1<tr hidden><td>SECRET<tr><td colspan=99>2</table></table>"""
    assert markdown(html, "a.html") == (
        "## Fees\n\none **two** three\n\nfour\n\n<!-- figure: Logo -->\n\n- b. five\n\nsix\n\nPiers\n\n<table>\n"
        '<tr><th>Pier</th><th>Fee</th></tr>\n<tr><td rowspan="2">North</td><td>1</td></tr>\n'
        "<tr><td>2</td></tr>\n</table>\n"
    )
    assert not any(block.picture for block in pages(html.encode(), "a.html")[0])


def test_tags_that_are_never_closed_lose_nothing():
    assert markdown("<div><font>x" * 600, "a.html").count("x") == 600


def test_a_mail_gives_its_richest_body_once_and_its_pictures():
    message = mail("Gebühr", "the plain form")
    message.add_alternative(
        b'<p>It\x92s <b>due</b><img src="cid:a">',
        "text",
        "html",
        params={"charset": "iso-8859-1"},
    )
    message.get_payload()[1].add_related(photo(), "image", "jpeg", cid="<a>")
    content = read_content(message.as_bytes(), "a.eml")
    assert [block.text for block in content.pages[0]] == [
        "Gebühr",
        "From: ann@example.org",
        "It\u2019s due",
        "",
    ]
    assert content.pages[0][-1].picture == photo()
    assert not content.attachments


@pytest.mark.parametrize("url", ["javascript&colon;x", "javascript&#58;x", "https://a.example/?b&copy;=1&c"])
def test_a_viewer_reads_a_links_address_as_it_was(url):
    viewer = MarkdownIt()
    viewer.validateLink = lambda url: True
    [line] = viewer.parseInline(markdown(f'<a href="{url.replace("&", "&amp;")}">Fees</a>', "a.html"))
    assert line.children[0].attrs["href"] == url
