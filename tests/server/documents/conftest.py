import pytest

from mmserve.config import EngineConfig
from tests.documents.pdfs import Text, doctag, write_pdf
from tests.support.browser import open_browser
from tests.support.scripted import element, name_the_shade
from tests.support.uploads import scripted_replies, site_in_thread

KEY = "sesame-0123"
HEADING = Text("Harbour accounts", 50, 40)
OPENING = Text("The board met on Tuesday to settle the accounts for the year, and found that the", 50, 440)
CLOSING = Text("balance was 4,817.25 after all repairs.", 50, 40)
MARGIN = Text("Annual report", 50, 5)
CELLS = [Text("Pier", 55, 230), Text("Fee", 250, 230), Text("North", 55, 270), Text("12", 250, 270)]
TABLE = "<ched>Pier<ched>Fee<nl><fcel>North<fcel>12<nl>"
FIRST_PAGE = doctag(
    MARGIN.reply(tag="page_header"),
    HEADING.reply(tag="section_header_level_1"),
    element("picture", "", (50, 100, 250, 200)),
    element("otsl", TABLE, (50, 220, 300, 300)),
    element("formula", r"\frac{a}{b}", (50, 320, 150, 360)),
    OPENING,
)


@pytest.fixture(scope="package")
def site(tiny_vlm):
    engine = EngineConfig(device="cpu", max_pixels=2_000_000)
    with site_in_thread(
        tiny_vlm, engine, api_key=KEY, parse_markup="doctags", parse_read="model", draw_memory_mb=200
    ) as site:
        yield site


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    with open_browser(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture
def page(browser, site):
    browser.emulate()
    browser.visit(site.url, KEY)
    yield browser
    assert not browser.script_errors()


@pytest.fixture
def shades():
    with scripted_replies(name_the_shade) as asked:
        yield asked


def read_report(asked):
    return FIRST_PAGE if HEADING.text in asked.body["prediction"]["content"] else doctag(CLOSING)


@pytest.fixture
def report(tmp_path):
    """Two pages, with a block of each kind, and a paragraph that runs from one to the other."""
    with scripted_replies(read_report):
        yield write_pdf(tmp_path / "report.pdf", [MARGIN, HEADING, *CELLS, OPENING], [CLOSING])
