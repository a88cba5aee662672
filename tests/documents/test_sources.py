"""Which files and pages `mmserve parse` takes."""

import os
import time
from itertools import chain
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from PIL.TiffImagePlugin import AppendingTiffWriter

from mmserve.documents.batch.sources import find_documents
from mmserve.documents.source import tiff
from mmserve.documents.source.document import read_pages
from mmserve.documents.source.ranges import format_pages, parse_page_ranges, select_pages
from mmserve.errors import DocumentError
from tests.documents.pdfs import CASES
from tests.support.scripted import save_pages


def test_skipped_files_are_counted_and_named(parse, tmp_path, capsys):
    save_pages(tmp_path / "a.png", 1)
    (tmp_path / "office").mkdir()
    for name in ("office/报告.py", "b.mp3", ".hidden"):
        (tmp_path / name).touch()
    os.mkfifo(tmp_path / "pipe.pdf")
    for _ in range(2):  # the second run has its own outputs among its inputs
        assert parse(".", "--json") == 0
        said = capsys.readouterr().err
        assert "3 other file(s) skipped" in said
        assert all(f"{name}: skipped" in said for name in ("office/报告.py", "b.mp3", "pipe.pdf"))
    assert parse("office") == 1 and "报告.py" in capsys.readouterr().err


@pytest.mark.parametrize("pattern", ["in", "in/**", "in/**/*.png", "i*/**/**/*", "{root}/in/**/*.png"])
def test_links_are_followed_and_their_loops_end(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    for name in ("in/deep/a.png", "elsewhere/b.png", "outside.png"):
        save_pages(tmp_path / name, 1)
    links = {"in/here": ".", "in/again": ".", "in/deep/up": "..", "in/out": "..", "in/self": "self"}
    for name, target in {**links, "in/far": "../elsewhere", "elsewhere/back": "../in"}.items():
        Path(name).symlink_to(target)
    found = [each.path.name for each in find_documents([Path(pattern.format(root=tmp_path))]).documents]
    # A single * matches a link by name, as the shell's does.
    assert sorted(found) == ["a.png", "b.png", *(["outside.png"] if pattern.endswith("/*") else [])]


def test_a_thumbnail_is_not_a_page(parse, model, tmp_path):
    assert len(list(read_pages(CASES / "thumbnail.tif"))) == 1
    first, thumbnail, last = (Image.new("L", (50, 100), shade) for shade in (1, 2, 3))
    with AppendingTiffWriter(tmp_path / "a.tif", new=True) as file:
        for frame in (first, thumbnail, last):
            frame.save(file, "TIFF", tiffinfo={254: int(frame is thumbnail)})
            file.newFrame()
    assert (parse("a.tif"), model.take_shades()) == (0, [1, 3])


def test_a_long_tiff_takes_linear_work(tmp_path, monkeypatch):
    path = save_pages(tmp_path / "long.tif", *range(100))
    loads = []
    load = tiff.ImageFileDirectory_v2.load
    monkeypatch.setattr(tiff.ImageFileDirectory_v2, "load", lambda *args: loads.append(load(*args)))
    assert [page.image.getpixel((0, 0))[0] for page in read_pages(path)] == list(range(100))
    assert 100 <= len(loads) < 600  # walking from the start for each page takes 5,000


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_max_pixels_holds_for_every_page(parse, tmp_path, capsys, name):
    large = Image.new("1", (9500, 9500))  # past the default, and past where Pillow starts to warn
    if name == "a.png":
        large.save(tmp_path / name)
    else:
        Image.new("1", (50, 50)).save(
            tmp_path / name, save_all=True, append_images=[large], compression="group4"
        )
    assert parse(name, "--no-checks") == 3 and "raise --max-pixels" in capsys.readouterr().err
    if name == "a.tif":  # drawing it takes seconds, so once is enough
        assert parse(name, "--no-checks", "--max-pixels", 100_000_000) == 0


@pytest.mark.parametrize(
    ("pages", "expected"),
    [
        (2, [2]),
        ([3, 1, 3], [1, 3]),
        (range(4, 10**12), [4, 5]),
        (range(1, 6, 2), [1, 3, 5]),
        ("4-", [4, 5]),
        (" 1 \u2013 2\uff0c\uff15", [1, 2, 5]),
        ("\uff11\uff0d\uff12\u3001\u3000\uff14\uff5e", [1, 2, 4, 5]),
        ("1\u2014\u20142\uff1b4\u30fc5", [1, 2, 4, 5]),
    ],
)
def test_pages_as_people_give_them(pages, expected):
    assert select_pages(5, parse_page_ranges(pages)) == expected


@pytest.mark.parametrize("pages", [0, -1, True, 1.0, [], ["1"], range(3), "", "-2", "3-1", "1,,2", "6-", "²"])
def test_other_pages_are_refused(pages):
    with pytest.raises(DocumentError, match="page"):
        select_pages(5, parse_page_ranges(pages))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 10) | st.none()), min_size=1))
def test_ranges_select_what_a_set_does(spans):
    text = ",".join(f"{first}-{'' if more is None else first + more}" for first, more in spans)
    wanted = set(chain(*(range(first, 41 if more is None else first + more + 1) for first, more in spans)))
    numbers = select_pages(40, parse_page_ranges(text))
    assert numbers == sorted(wanted & set(range(41)))
    assert select_pages(40, parse_page_ranges(format_pages(numbers))) == numbers


@given(st.text("0123456789-, \n\u2013\uff0c\uff11²_+.e") | st.text())
def test_any_text_gives_pages_or_a_refusal(text):
    try:
        numbers = select_pages(50, parse_page_ranges(text))
    except DocumentError:
        return
    assert numbers and numbers == sorted(set(numbers) & set(range(1, 51)))


@pytest.mark.parametrize(
    ("start", "unit", "end"), [("", "1-,", "1"), ("", "9", ""), ("1", " ", "x"), ("1-", " ", "x")]
)
def test_long_ranges_take_linear_time(start, unit, end):
    """Quadratic work on this much text would take minutes."""
    began = time.process_time()
    try:
        assert len(select_pages(100_000, parse_page_ranges(start + unit * 100_000 + end))) == 100_000
    except DocumentError as error:
        assert len(str(error)) < 200
    assert time.process_time() - began < 10
