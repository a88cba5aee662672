"""The web page, in Chromium."""

import base64
import io
import json
import os
import re
import shutil
import zipfile

import docx
import pypdf
import pytest
from PIL import Image

from mmserve.documents.read.transcript import ChatReply
from mmserve.engine import LocalModel
from mmserve.errors import EngineError
from tests.documents.pdfs import Text, doctag, prose, write_pdf, write_scan
from tests.server.documents.conftest import KEY
from tests.support.browser import DOWN
from tests.support.samples import image_bytes, noise_image
from tests.support.scripted import element, save_pages
from tests.support.servers import wait_until
from tests.support.uploads import scripted_replies

pytestmark = pytest.mark.browser

PIXELS = """
const image = document.querySelector(".sheet img");
const canvas = document.createElement("canvas");
return image.decode().then(() => (canvas.getContext("2d").drawImage(image, 0, 0), canvas.toDataURL()));
"""


def test_it_asks_for_the_key_and_then_shows_the_model(page, site, tiny_vlm):
    page.visit(site.url)
    page.wait_for("#error", "needs an API key")
    page.press("错\n")
    page.wait_for("#error", "refused this API key")
    page.press(f" {KEY}\n")
    page.wait_for("#model", tiny_vlm.name)
    assert page.find("#device").text == site.client.get("/v1/parse").json()["device"]
    assert not page.find("#error").is_displayed()


def test_boxes_lie_on_the_page_and_light_their_blocks(page, site, report):
    page.parse(report)
    assert page.find("#status").text.startswith("2 of 2 pages")
    assert page.texts("#page-1 td") == ["North", "12"]
    above, below = (part.rect for part in page.find_all("#page-1 mfrac > *"))
    assert above["y"] + above["height"] <= below["y"]
    wait_until(lambda: page.find("#page-1 .block img").get_property("naturalWidth") == 416)
    sheet = page.find("#page-1 .sheet img").rect
    box = page.find(".box[data-type=table]").rect
    shares = [(box["x"] - sheet["x"]) / sheet["width"], (box["y"] - sheet["y"]) / sheet["height"]]
    assert [*shares, box["width"] / sheet["width"]] == pytest.approx([0.1, 0.44, 0.5], abs=0.005)
    for pointed, kind in [(".box", "table"), (".block", "formula")]:
        page.point_at(f"{pointed}[data-type={kind}]")
        assert [lit.get_attribute("data-type") for lit in page.find_all(".is-lit")] == [kind, kind]
    loaded = page.run("return performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert len(loaded) > 5 and all(url.startswith(site.url) for url in loaded)


def test_the_keyboard_reaches_the_blocks(page, report):
    page.press("\t")
    assert page.focused.text == "Choose a file"
    page.parse(report)
    for _ in range(20):
        if page.focused.get_attribute("data-type") != "header":
            page.press("\t")
    page.press(2 * DOWN)
    assert [lit.get_attribute("data-type") for lit in page.find_all(".is-lit")] == ["figure", "figure"]


def test_copies_and_downloads_are_the_routes_output(page, site, report):
    named = shutil.copy(report, report.with_name('年度 "报告".pdf'))
    expected = site.parse(named, json=True).json()
    page.parse(named)
    assert page.find("#source").text == expected["source"] == named.name
    stem = "年度 _报告_"  # as Chromium saves it
    assert page.download("markdown", f"{stem}.md").read_text() == expected["markdown"]
    assert json.loads(page.download("json", f"{stem}.json").read_text()) == expected["json"]
    with zipfile.ZipFile(page.download("zip", f"{stem}.zip")) as archive:
        [(name, png)] = expected["figures"].items()
        assert (
            archive.namelist() == [f"{named.stem}.md", f"{named.stem}.json", name]
            and archive.testzip() is None
        )
        assert archive.read(name) == base64.b64decode(png)
    assert page.copy("markdown") == expected["markdown"]
    page.run("Object.defineProperty(navigator, 'clipboard', { value: undefined })")  # as over plain HTTP
    assert json.loads(page.copy("json")) == expected["json"]


def test_a_searchable_pdf_is_offered_where_one_can_be_made(page, shades, tmp_path):
    page.find("[name=pdf]").click()
    page.parse(save_pages(tmp_path / "scan.png", 7))
    [made] = pypdf.PdfReader(page.download("pdf", "scan.ocr.pdf")).pages
    assert made.extract_text().split() == ["shade", "7"]
    (note := tmp_path / "note.txt").write_text("Paid in full.")
    page.choose(note)
    page.wait_for("#explanation", "note.txt: No searchable PDF")
    page.find("[name=pdf]").click()
    page.find("#again").click()
    page.wait("shownText('#pages').includes('Paid in full.') && shownText('#remove')")
    assert not page.find("#download-pdf").is_displayed()


def test_a_file_can_be_dropped_or_pasted(page, shades, tmp_path):
    page.drop(save_pages(tmp_path / "a.png", 8))
    page.wait_for("#page-1", "shade 8")
    page.paste(png=image_bytes(Image.new("L", (50, 100), 9)))
    page.wait_for("#page-1", "shade 9")


def test_the_keyboard_keeps_the_highlight_until_the_mouse_moves(page, tmp_path):
    def lit():
        return page.run("return document.querySelector('.block.is-lit p').textContent")

    rows = [element("text", f"Row {row}", (50, 20 * row, 400, 20 * row + 15)) for row in range(24)]
    with scripted_replies(lambda asked: doctag(*rows)):
        page.parse(save_pages(tmp_path / "a.png", 1))
    page.find(".block:nth-child(3)").click()
    page.press(20 * DOWN)
    page.wait("scrollY > 300 && !document.querySelector('.block:nth-child(3):hover')")
    assert lit() == "Row 22"
    page.point_at(".block:nth-child(21)")
    assert lit() == "Row 20"


def test_a_sideways_scan_is_shown_upright_with_its_boxes(page, tmp_path):
    upright = Image.open(write_scan(tmp_path / "upright.png", lines := prose()))
    upright.rotate(90, expand=True).save(tmp_path / "sideways.png")
    shown = []
    with scripted_replies(lambda asked: doctag(*lines)):
        for name in ("upright.png", "sideways.png"):
            page.parse(tmp_path / name)
            shown.append([page.run(PIXELS), page.find(".box").rect])
    assert json.loads(page.copy("json"))["pages"][0]["rotation"] == 90
    assert shown[1][0] == shown[0][0] and shown[1][1] == pytest.approx(shown[0][1], abs=1)


def test_failed_and_repaired_pages_stand_out(page, tmp_path):
    lines = prose()

    def read(asked):
        if not asked.body.get("prediction"):
            return doctag()
        if "Second" in asked.body["prediction"]["content"]:
            raise EngineError("no memory")
        return doctag(*lines[:3])

    second = prose()
    second[0].text = "Second page"
    with scripted_replies(read):
        page.parse(write_pdf(tmp_path / "a.pdf", lines, second))
    assert page.texts(".badge") == ["Repaired", "Failed"]
    assert "1 failed · 1 repaired" in page.find("#status").text
    assert "no memory" in page.find("#page-2 .note.problems").text
    assert "text layer" in page.find("#page-1 .block.is-mended small").text
    page.emulate(language="zh-CN")
    page.reload()
    page.wait_for("#page-2 .note", "模型未能处理本页")
    assert re.search(r"有 \d+ 个区块改为取自文本层", page.find("#page-1 .note").text)
    assert not re.search("[a-z]", "".join(page.texts(".verdict")))
    page.find("#page-2 summary").click()
    assert "no memory" in page.find("#page-2 .note").text


def test_the_user_chooses_who_reads_and_each_block_says_who_did(page, shades, tmp_path):
    lines = [*prose(), Text("It costs 85 or 60 euros.", 50, 400)]
    lines[-1].operators = "ET 83 94 m 97 94 l S BT"  # strikes out the first price
    path = write_pdf(tmp_path / "a.pdf", lines)
    assert page.find("#read").get_property("value") == "model"  # as this server's default is
    page.find("#read [value=auto]").click()
    page.parse(path)
    assert not shades and page.texts("#page-1 del") == ["85"] and not page.find_all(".is-mended, .badge")
    assert set(page.texts("#page-1 small")) == {"text · from the PDF\u2019s text layer"}
    assert re.fullmatch(r"\d+ blocks from the file", page.find(".tally").text)
    page.find("#read [value=model]").click()
    with scripted_replies(lambda asked: doctag(*lines)):
        page.find("#again").click()
        page.wait_for("#page-1 small", "read by the model")


def test_words_that_the_model_was_unsure_of_are_marked(page, tmp_path, monkeypatch):
    reply = doctag(
        element("text", "𠮷野 paid 4817 euros"),
        element("otsl", "<fcel>Fee<fcel>4817<nl>", (10, 90, 400, 140)),
    )
    doubted = reply.replace("4817", "????")

    async def complete(*arguments):
        confidences = bytes(30 if character == "?" else 100 for character in doubted)
        return ChatReply(text=reply, finish_reason="stop", confidences=confidences)

    monkeypatch.setattr(LocalModel, "complete", complete)
    page.parse(save_pages(tmp_path / "a.png", 1))
    assert page.texts(".block mark") == ["4817", "4817"]
    assert "unsure of this word: 30%" in page.find("td mark").get_attribute("title")
    assert page.texts(".tally > *") == ["2 blocks read by the model", "2 unsure words"]


def test_a_word_file_has_its_text_and_pictures_and_no_image_of_the_page(page, shades, tmp_path):
    document = docx.Document()
    document.add_heading("Harbour accounts")
    document.add_picture(io.BytesIO(image_bytes(Image.new("RGB", (120, 80), "navy"))))
    document.save(path := tmp_path / "a.docx")
    page.parse(path)
    assert page.texts(".block small") == ["heading · from the file", "figure · from the file"]
    assert not page.find_all(".frame, .box, .badge") and len(page.find_all(".block img")) == 1
    page.wait("document.querySelector('.block img').naturalWidth === 120")
    page.find(".block").click()
    page.press(DOWN)
    assert page.find(".is-lit").get_attribute("data-type") == "figure"


def test_a_documents_text_stays_text(page, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    texts = {tag: f"{tag} {markup}" for tag in ("text", "section_header_level_1", "code", "caption")}
    texts["otsl"] = f"<fcel>{markup}<nl>"
    texts["formula"] = r"\href{javascript:alert(1)}{x} \text{<b>y</b>}"
    rows = enumerate(texts.items())
    reply = doctag(*(element(tag, text, (0, 80 * row, 500, 80 * row + 80)) for row, (tag, text) in rows))
    noise_image(50, 50).save(file := tmp_path / f"{markup}.png")
    with scripted_replies(lambda asked: reply):
        page.parse(file)
    assert page.find("#source").text == f"{markup}.png" and page.find("#page-1").text.count(markup) == 5
    assert not page.find_all(".block :is(img, b, [href]), #source *")


def test_the_policy_refuses_markup_from_a_string(page):
    assert "TrustedHTML" in page.run("try { document.body.innerHTML = '<p>' } catch (e) { return e.message }")
    assert page.script_errors()


def test_errors_are_explained(page, site, report, tmp_path):
    for name, data, words in [
        ("cut.pdf", b"%PDF-1.7 and no more", "This file is damaged"),
        ("cut.png", image_bytes(noise_image(50, 50))[:2000], "This file is damaged"),
        ("program", b"\x7fELF\0\1\2", "This server cannot parse this kind"),
    ]:
        (bad := tmp_path / name).write_bytes(data)
        page.choose(bad)
        page.wait_for("#explanation", f"{name}: {words}")
    assert not page.find("#job").is_displayed()
    with site.limits(max_pages=1):
        page.choose(report)
        page.wait_for("#cause", "--max-pages")
        page.find("[name=pages]").send_keys("\uff12\uff0d\uff12\n")
        page.wait_for("#page-2", "4,817.25")
    assert not page.find("#error").is_displayed()


def test_a_file_that_the_browser_cannot_read_gets_its_true_cause(page, shades, tmp_path):
    page.parse(path := save_pages(tmp_path / "a.png", 1))
    os.utime(save_pages(path, 2), (1, 1))
    page.find("#again").click()
    page.wait_for("#explanation", "a.png: This file has changed")
    path.unlink()
    page.find("#again").click()
    page.wait_for("#explanation", "moved or deleted")
    page.drop(tmp_path)
    page.wait_for("#explanation", "This is a folder")
    assert page.texts(".block p") == ["shade 1"]


def test_a_range_is_shown_against_the_files_length_and_is_for_one_file(page, shades, tmp_path):
    page.find("[name=pages]").send_keys("1-2")
    page.parse(save_pages(tmp_path / "a.tif", 1, 2, 3))
    assert page.find("#status").text.startswith("2 of 2 pages · only 1-2 of the file\u2019s 3")
    page.parse(save_pages(tmp_path / "b.tif", 4, 5, 6))
    assert page.find("#status").text.startswith("3 of 3 pages")


def test_it_goes_by_the_servers_limit_of_the_moment(page, site, shades, tmp_path):
    path = save_pages(tmp_path / "a.png", 1)
    path.write_bytes(path.read_bytes() + bytes(2**20))
    with site.limits(max_body_mb=1):
        page.reload()
        page.choose(path)
        page.wait_for("#explanation", "larger than the server\u2019s 1 MiB")
    page.find("#again").click()
    page.wait_for("#page-1", "shade 1")


def test_it_asks_for_a_files_password(page, report):
    writer = pypdf.PdfWriter(report)
    writer.encrypt("sesame")
    writer.write(locked := io.BytesIO())
    report.write_bytes(locked.getvalue())
    page.choose(report)
    page.wait_for("#explanation", "encrypted")
    page.press("barley\n")
    page.wait_for("#explanation", "password is wrong")
    page.paste(png=image_bytes(noise_image(9, 9)), text="sesame")
    page.press("\n")
    page.wait_for("#page-1", "Harbour accounts")


def test_it_asks_for_a_prompt_if_the_model_has_none(page, site, shades, tmp_path):
    with site.limits(parse_markup="none"):
        page.visit(site.url, KEY)
        page.wait_for("#explanation", "Write a prompt")
        page.find("[name=prompt]").send_keys("Read.")
        page.parse(save_pages(tmp_path / "a.png", 1))
    assert shades[0].prompt == "Read."


def test_a_dark_phone_in_chinese(page, site, report):
    page.emulate(language="zh-CN", width=360, scheme="dark")
    page.visit(site.url, KEY)
    page.parse(report)
    assert page.find("#choose").text == "选择文件" and page.find("html").get_attribute("lang") == "zh-CN"
    assert page.texts("#read option") == ["优先直接读取文件", "每页都由模型识别"]
    assert page.run("return document.documentElement.scrollWidth") <= 360
    page.find("[name=pages]").send_keys("9\n")
    page.wait_for("#explanation", "此文件共 2 页")
    assert not re.search("[a-z]", page.find("#error").text.removeprefix("report.pdf"))
    assert max(Image.open(io.BytesIO(page.screenshot())).convert("RGB").getpixel((2, 2))) < 40


def test_both_languages_have_words_for_everything(page, site):
    def names(words):
        return {name: names(value) if isinstance(value, dict) else None for name, value in words.items()}

    def words_in(language):
        page.emulate(language=language)
        page.visit(site.url, KEY)
        script = "JSON.stringify(module.words, (_, value) => typeof value === 'function' ? '' : value)"
        return json.loads(page.run(f"return import('./web/words.js').then((module) => {script})"))

    english = words_in("de,en-GB,zh")
    chinese = words_in("de,zh-TW,en")
    assert (english["cancel"], chinese["cancel"]) == ("Cancel", "取消")
    assert names(english) == names(chinese)
