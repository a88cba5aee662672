"""`mmserve parse`, mostly against scripted replies."""

import hashlib
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pypdf
import pytest
from PIL import Image, ImageDraw

from mmserve.cli import main as cli
from mmserve.documents.batch.manifest import MANIFEST
from mmserve.documents.source.document import read_pages
from tests.support.checkpoints import tiny_tokenizer
from tests.support.samples import SAMPLE_PDF, noise_image
from tests.support.scripted import element, name_the_shade, save_blank_pdf, save_pages
from tests.support.servers import MMSERVE, free_port, wait_until


def visible(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.glob("[!.]*") if path.name != MANIFEST)


def test_a_pdf_page_goes_at_144_dpi_with_its_text(parse, model):
    assert parse(SAMPLE_PDF, "--no-checks") == 0
    [asked] = model.asked
    [page] = read_pages(SAMPLE_PDF)
    assert asked.image.size == (1190, 1684) and asked.image.tobytes() == page.image.tobytes()
    assert (asked.prompt, asked.body["skip_special_tokens"]) == ("Convert this page to docling.", False)
    assert asked.body["prediction"]["content"].startswith(
        "Reading a Page\nA document parser looks at the picture of a page and writes down what it sees:"
    )


def test_folders_globs_and_page_ranges(parse, tmp_path, out):
    save_pages(tmp_path / "in [1]/deep/fax.tif", 1, 2, 3)
    save_pages(tmp_path / "in [1]/.hidden/no.png", 4)
    save_pages(tmp_path / "more/scan.PNG", 5)
    (tmp_path / "more/notes.py").write_text("not a document")
    assert parse("in [1]", "mo*/*", "more/scan.PNG", "--pages", "1,3-9") == 0
    # The glob starts in the working folder, which so becomes the outermost that was named.
    assert visible(out) == ["in [1]", "more"] and (out / "more/scan.md").is_file()
    assert (out / "in [1]/deep/fax.md").read_text() == "shade 1\n\nshade 3\n"


def test_pages_of_all_documents_are_in_flight_together_and_no_more(parse, model, tmp_path):
    for shade in range(4):
        save_pages(tmp_path / f"in/{shade}.tif", shade, shade + 10)
    seen = []
    meeting = threading.Barrier(4, lambda: seen.append(len(model.asked)), timeout=30)
    model.script = lambda asked: str(meeting.wait())
    assert parse("in", "--concurrency", 4, "--retries", 0) == 0
    assert seen == [4, 8]


def test_every_kind_of_output(parse, model, tmp_path, out):
    noise_image(100, 200).save(tmp_path / "a (1)<i>.png")
    reply = element("title", "<script>alert(1)</script>") + element("picture", "", (50, 100, 300, 200))
    model.script = lambda asked: reply
    assert parse(".", "--json", "--raw", "--html") == 0
    figure = "a (1)<i>_figures/page-1-1.png"
    assert Image.open(out / figure).tobytes() == noise_image(100, 200).crop((10, 40, 60, 80)).tobytes()
    assert (out / "a (1)<i>.md").read_text() == (
        "# &lt;script>alert(1)&lt;/script>\n\n![](a%20%281%29%3Ci%3E_figures/page-1-1.png)\n"
    )
    result = json.loads((out / "a (1)<i>.json").read_text())
    assert (result["version"], result["source"]) == (1, "a (1)<i>.png")
    assert result["pages"][0]["blocks"][1] == {
        "page": 1,
        "type": "figure",
        "box": [0.1, 0.2, 0.6, 0.4],
        "text": "",
        "file": figure,
        "reader": "model",
    }
    assert reply in (out / "a (1)<i>.raw.txt").read_text()
    report = (out / "a (1)<i>.html").read_text()
    assert "&lt;script&gt;alert(1)" in report and "<script" not in report and "<i>" not in report
    assert "left:10.000%;top:20.000%;width:50.000%;height:20.000%" in report

    # The saved figure lies under the input folder, and is not taken for a document.
    model.script = name_the_shade
    assert parse(".", "--prompt", "again") == 0
    assert visible(out) == [f"a (1)<i>.{suffix}" for suffix in ("html", "json", "md", "raw.txt")]
    assert "shade" in (out / "a (1)<i>.json").read_text()


def test_equal_stems_keep_their_own_files_across_runs(parse, tmp_path, out):
    for shade, name in enumerate(["a/x.png", "b/x.png", "c/X-2.tif"]):
        save_pages(tmp_path / name, shade)
    out.mkdir()
    (out / "x.md").write_text("mine")
    assert [parse("a", "b"), parse("c"), parse("b", "a")] == [0, 0, 0]
    (tmp_path / "b").rename(tmp_path / "moved")
    assert parse("moved") == 0
    assert {name: (out / name).read_text() for name in visible(out)} == {
        "x.md": "mine",
        "x-2.md": "shade 0\n",
        "x-3.md": "shade 1\n",
        "X-2-2.md": "shade 2\n",
    }


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_bad_files_are_named_and_the_rest_go_on(parse, tmp_path, out, capsys):
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    (tmp_path / "empty.pdf").touch()
    (tmp_path / "torn.tif").write_bytes(b"II*\0 and no more")
    (tmp_path / "cut.png").write_bytes(save_pages(tmp_path / "cut.png", 1).read_bytes()[:-25])
    locked = pypdf.PdfWriter(save_blank_pdf(tmp_path / "open.pdf", 500, 600))
    locked.encrypt("sesame")
    locked.write(tmp_path / "locked.pdf")
    assert parse(".") == 3
    said = capsys.readouterr().err
    for name, cause in [("broken", "a damaged PDF"), ("empty", "empty"), ("locked", "encrypted")]:
        assert f"{name}.pdf: not parsed: it is {cause}" in said
    assert "cut.png: not parsed: as an image, it is truncated or damaged" in said
    assert "torn.tif: not parsed" in said and "5 document(s) with problems" in said
    assert visible(out) == ["open.md"]
    assert parse("locked.pdf", "open.pdf", "--password", "sesame") == 0
    assert visible(out) == ["locked.md", "open.md"]


def test_a_flagged_page_is_asked_again_only_if_the_request_differs(parse, model, tmp_path, out, capsys):
    save_pages(tmp_path / "fax.tif", 1, 2, 3, 4)
    replies = {
        2: ("<doctag><text><loc_1><loc_2><loc_3><loc_4>half a sent", "length"),
        3: 400,
        4: element("text", "round and round it goes") * 12,
    }
    model.script = lambda asked: replies.get(asked.shade) or name_the_shade(asked)
    assert parse("fax.tif") == 3
    assert "fax.tif: incomplete: page 2, 3, 4" in capsys.readouterr().err
    markdown = (out / "fax.md").read_text()
    assert "half a sent\n\n<!-- mmserve: page 2 was cut off" in markdown
    assert "page 3 failed: HTTP 400" in markdown and "page 4 repeats itself" in markdown
    assert markdown.count("-->") == 3
    assert model.take_shades() == [1, 2, 3, 4]

    replies = {}
    assert (parse("fax.tif"), model.take_shades()) == (3, [3])
    assert "half a sent" in (out / "fax.md").read_text()
    model.listing["max_model_len"] = 16_384  # so the reply that was cut off may now end
    assert (parse("fax.tif"), model.take_shades()) == (3, [2])
    assert (out / "fax.md").read_text().startswith("shade 1\n\nshade 2\n\nshade 3\n\n")


def test_a_busy_server_is_retried_and_a_refusing_one_is_not(parse, model, tmp_path, capsys):
    save_pages(tmp_path / "a.png", 1)
    replies = iter([503, None, 429, "at last"])
    model.script = lambda asked: next(replies)
    assert parse("a.png") == 0
    assert len(model.take_shades()) == 4
    model.script = lambda asked: 500
    assert (parse("a.png", "--prompt", "b", "--retries", 2), len(model.take_shades())) == (3, 3)
    model.script = lambda asked: 401
    assert (parse("a.png", "--prompt", "c"), len(model.take_shades())) == (1, 1)
    assert "--api-key" in capsys.readouterr().err


def test_a_change_of_input_model_or_option_is_noticed(parse, model, tmp_path, out):
    def shades_read(*flags):
        assert parse("fax.tif", *flags) == 0
        return model.take_shades()

    save_pages(tmp_path / "fax.tif", 1, 2)
    assert (shades_read("--pages", 2), shades_read()) == ([2], [1])
    (out / "fax.md").write_text("corrected by hand")
    assert (shades_read(), (out / "fax.md").read_text()) == ([], "corrected by hand")
    (out / "fax.md").unlink()
    assert (shades_read(), (out / "fax.md").read_text()) == ([], "shade 1\n\nshade 2\n")
    assert shades_read("--extra-body", '{"top_k": 1}') == [1, 2]
    model.root = "another/docling"
    assert shades_read() == [1, 2]
    model.listing["fingerprint"] = "first weights"
    assert shades_read() == []
    model.listing["fingerprint"] = "other weights under the same name"
    assert shades_read() == [1, 2]
    save_pages(tmp_path / "fax.tif", 3, 4)
    assert (shades_read(), (out / "fax.md").read_text()) == ([3, 4], "shade 3\n\nshade 4\n")


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_finished_pages_survive(parse, model, tmp_path, out, stop, status):
    save_pages(tmp_path / "fax.tif", 1, 2, 3, 4)
    stopped = threading.Event()
    model.script = lambda asked: (asked.shade < 3 or stopped.wait(60)) and name_the_shade(asked)
    # A shell starts a background job with SIGINT ignored, and its children inherit that.
    program = "import signal; signal.signal(2, signal.default_int_handler); import mmserve.__main__"
    command = [sys.executable, "-c", program, "parse", tmp_path / "fax.tif", "-o", out, "--url", model.url]
    with subprocess.Popen([*command, "--concurrency", "1"], cwd=SAMPLE_PDF.parent.parent) as process:
        wait_until(lambda: len(model.asked) == 3)
        process.send_signal(stop)
    stopped.set()
    assert (process.returncode, visible(out), model.take_shades()) == (status, [], [1, 2, 3])
    assert (parse("fax.tif"), model.take_shades()) == (0, [3, 4])
    assert (out / "fax.md").read_text() == "shade 1\n\nshade 2\n\nshade 3\n\nshade 4\n"


def test_a_store_from_a_later_release_is_left_alone(parse, out, capsys):
    (out / ".mmserve").mkdir(parents=True)
    with closing(sqlite3.connect(out / ".mmserve/pages.sqlite")) as store:
        store.execute("PRAGMA user_version = 99")
    assert parse(SAMPLE_PDF) == 1
    assert "from a newer mmserve" in capsys.readouterr().err


def test_odd_page_sizes(parse, model, tmp_path, capsys):
    assert parse(save_blank_pdf(tmp_path / "small.pdf", 180, 300)) == 0
    assert model.asked.pop().image.size == (1229, 2048)
    assert parse(save_blank_pdf(tmp_path / "wide.pdf", 14_000, 234)) == 3
    assert "too wide to be legible; split it" in capsys.readouterr().err


def test_a_strip_is_cut_between_its_lines(parse, model, tmp_path, out):
    strip = Image.new("RGB", (234, 14_000), "white")
    for top in range(20, 13_950, 50):
        ImageDraw.Draw(strip).rectangle((20, top, 200, top + 30), "black")
    strip.save(tmp_path / "strip.pdf")
    model.script = lambda asked: element("text", "line", (0, 0, 500, 500))
    assert parse("strip.pdf", "--json") == 0
    images = [asked.image.convert("L") for asked in model.asked]
    assert {image.width for image in images} == {468} and sum(image.height for image in images) == 28_000
    assert all(image.height <= 1280 and image.getpixel((234, 0)) > 200 for image in images)
    boxes = [block["box"] for block in json.loads((out / "strip.json").read_text())["pages"][0]["blocks"]]
    assert [box[1] for box in boxes] + [1] == [0] + [box[3] for box in boxes]


def test_mineru_2_5_asks_for_the_layout_and_then_for_crops(parse, model, tmp_path, out, capsys):
    layout = [
        ("0 0 1000 50", "header", "up"),
        ("100 100 900 150", "title", "up"),
        ("100 200 900 300", "list", "up"),
        ("100 200 900 250", "text", "up"),
        ("100 300 900 400", "table", "right"),
        ("100 400 900 500", "equation", "up"),
        ("100 500 500 700", "image", "up"),
    ]
    replies = {
        "\nLayout Detection:": "\n".join(
            f"<|box_start|>{box}<|box_end|><|ref_start|>{name}<|ref_end|><|rotate_{turn}|>"
            for box, name, turn in layout
        ),
        "\nText Recognition:": r"Let \( x \) be<|im_end|>",
        "\nTable Recognition:": "<fcel>a<fcel>b<nl><fcel>1<ecel><nl>",
        "\nFormula Recognition:": ("\\[\nx^2\n\\]", "length"),
    }
    model.root = "opendatalab/MinerU2.5-2509-1.2B"
    model.script = lambda asked: replies[asked.prompt]
    assert parse(save_blank_pdf(tmp_path / "a.pdf", 720, 720), "--no-checks") == 3
    assert (out / "a.md").read_text().split("\n\n") == [
        "## Let $x$ be",
        "- Let $x$ be",
        "| a | b |\n| --- | --- |\n| 1 |  |",
        "$$\nx^2\n$$",
        "![](a_figures/page-1-1.png)",
        "<!-- mmserve: page 1 was cut off, at the token limit or in a loop -->\n",
    ]
    [table] = [asked for asked in model.asked if "Table" in asked.prompt]
    assert (len(model.asked), model.asked[0].image.size, table.image.size) == (6, (1036, 1036), (200, 1600))
    assert (table.body["presence_penalty"], table.body["vllm_xargs"]) == (1, {"no_repeat_ngram_size": 100})

    replies["\nLayout Detection:"] = "100 100 900 150title"  # as when special tokens are dropped
    for _ in range(2):  # such a reply is not kept, since the server may be mended
        model.asked = []
        assert (parse("a.pdf", "--max-tokens", 99, "--no-checks"), len(model.asked)) == (3, 1)
    assert "has no layout" in capsys.readouterr().err and "## Let" in (out / "a.md").read_text()


def test_mineru_2_0_gets_its_own_prompt_and_size(parse, model):
    model.root = "/srv/docling/MinerU2.0-2505-0.9B"
    assert parse(SAMPLE_PDF, "--no-checks") == 0
    [asked] = model.asked
    assert (asked.prompt, asked.image.size) == ("Document Parsing:", (1653, 2339))


def test_another_model_takes_a_prompt(parse, model, tmp_path, out, capsys):
    model.root = "some/ocr"
    model.script = lambda asked: f"# {asked.prompt}"
    assert parse(save_pages(tmp_path / "a.png", 1)) == 1
    assert "--prompt" in capsys.readouterr().err
    assert parse("a.png", "--prompt", "OCR:") == 0
    assert (out / "a.md").read_text() == "# OCR:\n"


def test_in_process_and_over_http_agree(tiny_vlm, server, tmp_path):
    frames = [noise_image(30, 40, seed) for seed in range(2)]
    frames[0].save(tmp_path / "fax.tif", save_all=True, append_images=frames[1:])
    ways = {
        "here": ["--model", tiny_vlm, "--device", "cpu"],
        "there": ["--url", server.url, "--markup", "doctags"],
    }
    for name, flags in ways.items():
        arguments = ["parse", tmp_path / "fax.tif", "-o", tmp_path / name, "--max-tokens", 8, *flags]
        assert cli.main(list(map(str, arguments))) == 3
    markdown = (tmp_path / "here/fax.md").read_text()
    assert markdown == (tmp_path / "there/fax.md").read_text()
    assert 0 < markdown.index("<!-- mmserve: page 1 was cut off") < markdown.index("page 2 was cut off")


def test_changed_weights_are_noticed(tiny_vlm, tmp_path, capsys):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    ends_at_once = json.dumps({"logit_bias": {tiny_tokenizer().eos_token_id: 100}})
    arguments = ["parse", save_pages(tmp_path / "a.png", 1), "-o", tmp_path / "out", "--model", folder]

    def summary():
        assert cli.main([*map(str, arguments), "--device", "cpu", "--extra-body", ends_at_once]) == 0
        return capsys.readouterr().err

    assert "0 kept" in summary()
    (folder / "model.safetensors").touch()  # as a copy or a new download does
    assert "1 kept" in summary()
    with (folder / "model.safetensors").open("r+b") as weights:
        weights.seek(-4, 2)
        weights.write(bytes([1, 0, 0, 0]))
    assert "0 kept" in summary()


def test_the_key_holds_the_resolved_dtype_and_old_pages_are_kept(
    tiny_vlm, tmp_path, out, capsys, monkeypatch
):
    source = save_pages(tmp_path / "a.png", 1)
    options = {"max_tokens": None, "logit_bias": {str(tiny_tokenizer().eos_token_id): 100}}

    def summary(*flags):
        arguments = ["parse", source, "-o", out, "--model", tiny_vlm, "--device", "cpu", *flags]
        assert cli.main([*map(str, arguments), "--extra-body", json.dumps(options)]) == 0
        return capsys.readouterr().err

    assert "0 kept" in summary()
    # The key exactly as version 0.1.0 made it.
    stamps = [
        (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in sorted(tiny_vlm.iterdir())
    ]
    settings = json.dumps([[stamps, "auto", "auto"], "doctags", None, options], sort_keys=True)
    key = hashlib.sha256((hashlib.sha256(source.read_bytes()).hexdigest() + settings).encode()).hexdigest()
    with closing(sqlite3.connect(out / ".mmserve/pages.sqlite")) as store, store:
        store.execute("UPDATE replies SET key = ?", [key])
        store.execute("UPDATE outputs SET written = json_set(CAST(written AS TEXT), '$.pages_key', ?)", [key])
    (out / "a.md").write_text("corrected")
    assert "1 kept" in summary() and "1 kept" in summary("--dtype", "float32")
    assert (out / "a.md").read_text() == "corrected"
    assert "0 kept" in summary("--quantization", "int8")
    monkeypatch.setattr("mmserve.backends.resolve_dtype", lambda config: "bfloat16")
    assert "0 kept" in summary()


def test_a_model_that_never_learnt_doctags_gets_no_docling_prompt(tiny_vlm, parse, model, tmp_path, capsys):
    folder = shutil.copytree(tiny_vlm, tmp_path / "model")
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<doctag>", "<unused>"))
    assert cli.main(["parse", str(SAMPLE_PDF), "-o", "out", "--model", str(folder), "--device", "cpu"]) == 1
    model.root = "/srv/docling/SmolVLM-256M-Instruct"
    assert parse(SAMPLE_PDF) == 1
    assert capsys.readouterr().err.count("there is no built-in prompt") == 2


def test_the_stand_alone_example(model):
    model.script = lambda asked: asked.body["prediction"]["content"][:14]
    command = [MMSERVE[0], SAMPLE_PDF.parent / "parse_document.py", SAMPLE_PDF, model.url]
    assert subprocess.check_output(command, text=True) == "Reading a Page\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.pdf"], "absent.pdf is not a file"),
        ([SAMPLE_PDF, "--pages", "3-1"], "not a page range"),
        ([SAMPLE_PDF, "--model", "."], "no config.json"),
        ([SAMPLE_PDF, "--max-num-seqs", "0"], "max_num_seqs"),
        ([SAMPLE_PDF, "--url", "127.0.0.1:{port}", "--retries", "0"], "cannot be reached"),
        ([SAMPLE_PDF, "--url", "127.0.0.1:{port}", "--device", "cpu"], "engine flags do not reach"),
    ],
)
def test_the_mistake_is_named(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    assert cli.main(["parse", "-o", "out", *(str(each).format(port=free_port()) for each in arguments)]) == 1
    assert cause in capsys.readouterr().err
