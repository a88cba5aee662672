"""`mmserve parse` and `mmserve bench`, on the tiny model."""

import json
import random
import shutil

import pytest

from mmserve import cli
from mmserve.bench import inputs, report
from mmserve.bench.load import Timing
from mmserve.documents.markdown import page_markdown
from mmserve.documents.pages import read_pages
from tests.samples import SAMPLE_PDF, noise_image


def test_pdf_pages_render_at_144_dpi_with_their_text():
    [page] = read_pages(SAMPLE_PDF)
    assert page.image.size == (1190, 1684)
    assert page.text.startswith(
        "Reading a Page\nA document parser looks at the picture of a page and writes down what it sees:"
    )


def test_doctags_become_markdown():
    box = "<loc_1><loc_2><loc_300><loc_40>"
    output = (
        f"<doctag><section_header_level_1>{box}Prices</section_header_level_1><text>{box}In euros.</text>"
        f"<otsl>{box}<ched>Item<ched>Price<nl><fcel>Tea<fcel>3<nl></otsl></doctag>"
    )
    heading, text, table = page_markdown(output, noise_image(50, 50)).split("\n\n")
    assert (heading, text) == ("## Prices", "In euros.")
    assert table.splitlines()[-1].replace(" ", "") == "|Tea|3|"


def test_parse_goes_on_past_a_broken_file_and_flags_cut_pages(tiny_vlm, tmp_path, caplog):
    (tmp_path / "broken.pdf").write_bytes(b"%PDF-1.4 and no more")
    frames = [noise_image(30, 40, seed) for seed in range(3)]
    frames[0].save(tmp_path / "fax.tif", save_all=True, append_images=frames[1:])
    files = [tmp_path / "broken.pdf", tmp_path / "fax.tif", SAMPLE_PDF]
    flags = ["--model", tiny_vlm, "--device", "cpu", "--max-model-len", "110", "--pages", "1,3"]
    assert cli.main(list(map(str, ["parse", *files, "-o", tmp_path / "out", *flags]))) == 1
    assert "broken.pdf: it was not parsed" in caplog.text
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["fax.md", "sample.md"]
    fax = (tmp_path / "out/fax.md").read_text()
    assert "page 2" not in fax and fax.index("page 1 was cut off") < fax.index("page 3 was cut off")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.pdf"], "absent.pdf is not a file"),
        (["sample.pdf", "--pages", "3-1"], "not a page range"),
        (["sample.pdf", SAMPLE_PDF], "would both be written"),
        (["sample.pdf", "--model", "."], "no config.json"),
        (["sample.pdf", "--max-num-seqs", "0"], "max_num_seqs"),
    ],
)
def test_parse_names_the_mistake(tmp_path, monkeypatch, capsys, arguments, cause):
    monkeypatch.chdir(tmp_path)
    shutil.copy(SAMPLE_PDF, tmp_path)
    assert cli.main(["parse", "-o", "out", *map(str, arguments)]) == 1
    assert cause in capsys.readouterr().err


def bench(server, tmp_path, *flags):
    status = cli.main(
        ["bench", "--url", f"{server.url}/v1", "--json", str(tmp_path / "report.json"), *map(str, flags)]
    )
    return status, json.loads((tmp_path / "report.json").read_text())


def test_bench_with_random_text_at_a_rate(server, tmp_path, capsys):
    status, figures = bench(
        server, tmp_path, "--rate", 200, "--num-requests", 6, "--input-len", 5, "--max-tokens", 20
    )
    assert status == 0
    assert [each["output_tokens"] for each in figures["passes"]] == [120] * 3
    assert f"first pass / later ones: {figures['first_pass_ratio']:.3f}" in " ".join(
        capsys.readouterr().out.split()
    )


def test_bench_with_pages_gets_nothing_from_the_cache(server, tmp_path):
    encodes = []
    for _ in range(2):
        status, figures = bench(
            server, tmp_path, SAMPLE_PDF.parent, "--passes", 1, "--num-requests", 1, "--max-tokens", 5
        )
        assert (status, figures["passes"][0]["completed"]) == (0, 1)
        encodes.append(server.metrics()["stage_seconds_count:encode"])
    assert encodes[1] > encodes[0]
    first, second = inputs.page_bodies(
        inputs.load_pages([SAMPLE_PDF], None), 2, "read", True, random.Random(0)
    )
    assert first["messages"] != second["messages"] and first["cache_salt"] != second["cache_salt"]
    assert first["prediction"]["content"].startswith("Reading a Page")


def test_bench_reports_failures(server, tmp_path):
    status, figures = bench(
        server, tmp_path, "--passes", 1, "--num-requests", 2, "--input-len", 2, "--extra-body", '{"n": 2}'
    )
    [only] = figures["passes"]
    assert (status, only["failed"], only["tokens_per_s"]) == (1, 2, 0)
    assert "HTTP 400" in only["errors"][0]


def test_bench_arithmetic():
    timings = [
        Timing(0, [1, 2, 5], ended=5, reported_tokens=7),
        Timing(1, [4], ended=10),
        Timing(0, [1], 2, error="lost"),
    ]
    figures = report.summarise_pass(timings, of_pages=True)
    assert (figures["pages_per_s"], figures["tokens_per_s"]) == (0.2, 0.8)
    assert (figures["first_token_s"]["p50"], figures["token_gap_s"]["max"]) == (2, 3)
    assert report.summarise([{"tokens_per_s": speed} for speed in (3, 2, 4, 9)])["first_pass_ratio"] == 0.75
