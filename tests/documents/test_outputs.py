"""`mmserve parse` never costs its user a file."""

import json
import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from operator import attrgetter
from pathlib import Path

import pytest
from docling_core.types.doc.document import DoclingDocument

from mmserve.cli import main as cli
from mmserve.documents.batch.manifest import MANIFEST
from tests.documents.pdfs import CASES
from tests.support.samples import noise_image
from tests.support.scripted import element, name_the_shade, save_pages
from tests.support.servers import MMSERVE

FIGURE = element("picture", "", (50, 100, 300, 200))


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and ".mmserve" not in path.parts)
    return {str(path.relative_to(folder)): path.read_bytes() for path in files if path.name != MANIFEST}


def with_figure(asked):
    return element("text", f"{asked.prompt} {asked.shade}") + FIGURE


@pytest.fixture
def fax(tmp_path, model):
    return save_pages(tmp_path / "fax.tif", 1, 2, 3)


def test_an_edited_output_and_a_strangers_file_both_survive(parse, fax, out, capsys):
    assert parse(fax) == 0
    (out / "fax.md").write_text("edited")
    (out / "fax.json").write_text("mine")
    assert [parse(fax, "--json"), parse(fax, "--json")] == [0, 0]
    files = contents(out)
    assert (files.pop("fax.md"), files.pop("fax.json")) == (b"edited", b"mine")
    assert sorted(files) == ["fax-2.json", "fax-2.md"]
    assert (
        "fax.json is not as mmserve wrote it" in (said := capsys.readouterr().err)
        and "-> out/fax-2.md" in said
    )


def test_a_new_kind_goes_beside_an_edited_output(parse, fax, out):
    assert parse(fax) == 0
    (out / "fax.md").write_text("edited")
    assert parse(fax, "--json") == 0
    assert sorted(contents(out)) == ["fax.json", "fax.md"] and (out / "fax.md").read_text() == "edited"
    assert parse(fax, "--page-markers") == 0
    assert (out / "fax.md").read_text() == "edited" and "page 2" in (out / "fax-2.md").read_text()


@pytest.mark.parametrize("name", ["a.md", "a.json", "a.html", "a_figures/page-1-1.png"])
def test_no_edited_file_is_replaced_or_deleted(parse, model, tmp_path, out, name):
    model.script = with_figure
    assert parse(save_pages(tmp_path / "a.png", 1), "--json", "--html") == 0
    (out / name).write_text("edited")
    before = contents(out)
    assert parse(save_pages(tmp_path / "a.png", 2)) == 0
    assert contents(out).items() > before.items()
    assert "](a-2_figures/page-1-1.png)" in (out / "a-2.md").read_text() and (out / "a-2.html").exists()

    (out / "a-2_figures/page-1-1.png").write_text("edited")
    model.script = name_the_shade
    assert parse(save_pages(tmp_path / "a.png", 3)) == 0
    assert (out / "a-2.md").read_text() == "shade 3\n"
    assert (out / "a-2_figures/page-1-1.png").read_text() == "edited"


@pytest.mark.parametrize("make", [Path.mkdir, lambda path: path.symlink_to("nowhere"), os.mkfifo])
def test_whatever_is_in_the_way_stays(parse, fax, out, make):
    # The access time is left out, since following a link moves it.
    state = attrgetter("st_ino", "st_mode", "st_size", "st_mtime_ns", "st_ctime_ns")
    assert parse(fax) == 0
    make(out / "fax.json")
    before = state((out / "fax.json").lstat())
    assert parse(fax, "--json") == 0
    assert state((out / "fax.json").lstat()) == before and (out / "fax-2.json").is_file()


def test_a_run_that_dies_among_its_files_still_knows_them(parse, fax, out, monkeypatch):
    def replace_all_but_markdown(path, target):
        if target.suffix == ".md":
            raise OSError("the disk is full")
        os.replace(path, target)

    assert parse(fax, "--json") == 0
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_all_but_markdown)
        assert parse(fax, "--pages", 1) == 1
    assert len(json.loads((out / "fax.json").read_text())["pages"]) == 1
    assert parse(fax, "--pages", 2) == 0
    assert sorted(contents(out)) == ["fax.json", "fax.md"] and (out / "fax.md").read_text() == "shade 2\n"
    assert os.listdir(out / ".mmserve") == ["pages.sqlite"]


@pytest.mark.parametrize(
    ("reply", "flags", "status"),
    [(400, [], 3), (("cut", "length"), [], 3), (400, ["--pages", 2], 3), (401, [], 1)],
)
def test_a_rerun_that_fails_leaves_the_earlier_output(parse, model, fax, out, capsys, reply, flags, status):
    model.script = with_figure
    assert parse(fax, "--json") == 0
    before = contents(out)
    model.script = lambda asked: reply if asked.shade == 2 else name_the_shade(asked)
    assert parse(fax, "--prompt", "again", *flags) == status
    assert contents(out) == before
    assert ("The earlier output is better" in capsys.readouterr().err) == (status == 3)
    model.script = name_the_shade
    model.listing["max_model_len"] = 16_384
    assert parse(fax, "--prompt", "again") == 0
    assert sorted(contents(out)) == ["fax.json", "fax.md"] and "shade 2" in (out / "fax.md").read_text()


def test_a_changed_file_replaces_its_output_unless_a_page_fails(parse, model, fax, out):
    assert parse(fax) == 0
    save_pages(fax, 4, 5)
    model.script = lambda asked: 400
    assert parse(fax) == 3 and "shade 1" in (out / "fax.md").read_text()
    model.script = lambda asked: (f"new {asked.shade}", "length")
    assert parse(fax) == 3 and "new 4" in (out / "fax.md").read_text()


def test_fewer_pages_come_with_the_way_back(parse, model, fax, out, capsys):
    assert parse(fax) == 0
    whole = contents(out)
    assert parse(fax, "--pages", "2-") == 0
    assert "lacks page 1; " in (said := capsys.readouterr().err) and "without --pages" in said
    assert parse(fax, "--pages", 1) == 0
    assert "lacks page 2-3; " in (said := capsys.readouterr().err) and "with --pages 2-3" in said
    assert (parse(fax), model.take_shades(), contents(out)) == (0, [1, 2, 3], whole)
    assert "fuller" not in capsys.readouterr().err


def test_chunks_and_docling(parse, model, fax, out):
    def chunks():
        return [json.loads(line) for line in (out / "fax.chunks.jsonl").read_text().splitlines()]

    model.script = lambda asked: element("text", f"Page {asked.shade} has {'many ' * 12}words.") + FIGURE
    assert parse(fax, "--chunks", "--docling") == 0
    assert [(chunk["source"], chunk["pages"]) for chunk in chunks()] == [("fax.tif", [1, 2, 3])]
    assert "fax_figures/page-2-1.png" in chunks()[0]["figures"]
    document = DoclingDocument.load_from_json(out / "fax.docling.json")
    assert (len(document.pages), len(document.pictures), document.pages[1].size.height) == (3, 3, 100)
    assert parse(fax, "--chunks", "--chunk-size", 100) == 0
    assert [chunk["pages"] for chunk in chunks()] == [[1], [2], [3]]
    assert (parse(fax, "--json"), len(chunks()), model.take_shades()) == (0, 3, [1, 2, 3])


def overwrite(offset):
    def damage(path):
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(b"\xff" * 4096)

    return damage


def execute(statement):
    def damage(path):
        with closing(sqlite3.connect(path)) as store, store:
            store.execute(statement)

    return damage


@pytest.mark.parametrize(
    "damage",
    [
        overwrite(0),
        overwrite(4096),
        execute("DROP TABLE outputs"),
        execute("UPDATE replies SET page = '{'"),
        execute("UPDATE outputs SET written = NULL"),
    ],
)
def test_a_damaged_store_gets_a_way_on(parse, fax, out, capsys, damage):
    assert parse(fax) == 0
    before = contents(out)
    damage(out / ".mmserve/pages.sqlite")
    assert parse(fax, "--json") == 1
    assert "pages.sqlite is damaged" in capsys.readouterr().err and contents(out) == before
    (out / ".mmserve/pages.sqlite").rename(out / ".mmserve/damaged")
    assert parse(fax) == 0 and contents(out) == {**before, "fax-2.md": before["fax.md"]}


def test_pruning_keeps_only_the_pages_of_outputs(parse, model, fax, tmp_path, out, capsys):
    model.script = lambda asked: f"{asked.prompt} {asked.shade}"
    assert parse(fax, save_pages(tmp_path / "secret.png", 77), "--prompt", "first") == 0
    assert parse(fax, "--prompt", "second") == 0
    assert parse(fax, "--prompt", "second", "--pages", 1, "--prune") == 0
    assert "3 stored page(s) pruned" in capsys.readouterr().err
    (out / "secret.md").unlink()
    assert cli.main(["parse", "--prune", "-o", "out"]) == 0
    stored = (out / ".mmserve/pages.sqlite").read_bytes()
    assert b"first" not in stored and b"secret" not in stored
    model.take_shades()
    assert (parse(fax, "--prompt", "second"), model.take_shades()) == (0, [])
    assert cli.main(["parse", "--prune", "-o", "typo"]) == 1 and not (tmp_path / "typo").exists()


def test_a_users_own_file_among_the_figures_is_parsed(parse, model, out):
    model.script = with_figure
    save_pages(out / "sales.png", 1)
    assert parse("out") == 0
    save_pages(out / "sales_figures/q1.png", 2)
    assert (parse("out"), model.take_shades()) == (0, [1, 2])
    assert sorted(path.name for path in out.rglob("*.md")) == ["q1.md", "sales.md"]


def test_pruning_keeps_the_pages_of_an_unfinished_document(parse, model, fax):
    model.script = lambda asked: 401 if asked.shade == 3 else name_the_shade(asked)
    assert (parse(fax, "--concurrency", 1), model.take_shades()) == (1, [1, 2, 3])
    assert cli.main(["parse", "--prune", "-o", "out"]) == 0
    model.script = name_the_shade
    assert (parse(fax), model.take_shades()) == (0, [3])


def test_two_runs_at_once_give_an_input_one_name(parse, model, fax, out):
    def run_another_meanwhile(asked):
        model.script = lambda asked: "the other run"
        command = [*MMSERVE, "parse", fax, "-o", out, "--url", model.url, "--prompt", "other", "--json"]
        subprocess.run(command, check=True)
        model.script = name_the_shade
        return name_the_shade(asked)

    model.script = run_another_meanwhile
    assert parse(fax, "--concurrency", 1) == 0
    assert sorted(contents(out)) == ["fax.json", "fax.md"]
    assert all(b"shade 3" in data for data in contents(out).values())


@pytest.mark.parametrize("disturb", [Path.touch, lambda path: path.rename("moved.pdf")])
def test_a_file_that_is_touched_or_moved_during_its_last_page_loses_nothing(
    parse, model, tmp_path, out, disturb
):
    path = Path(shutil.copy(CASES / "link.pdf", tmp_path))
    model.script = lambda asked: (disturb(path), (CASES / "link.txt").read_text())[1]
    assert parse(path, "--html") == 0
    assert "](https://" in (out / "link.md").read_text() and "<img" in (out / "link.html").read_text()


def test_a_write_that_the_disk_refuses_names_the_file(model, tmp_path, out):
    noise_image(400, 400).save(tmp_path / "a.png")
    model.script = lambda asked: element("picture", "", (0, 0, 500, 500))
    command = ["prlimit", "--fsize=100000", *MMSERVE, "parse", "a.png", "-o", "out", "--url", model.url]
    run = subprocess.run([*command, "--no-checks"], capture_output=True, text=True)
    assert (
        run.returncode == 1 and "out/a_figures/page-1-1.png cannot be written (File too large)" in run.stderr
    )
