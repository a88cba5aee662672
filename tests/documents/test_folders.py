"""A folder as a project: its mirrored outputs, its copies, its manifest, and outputs among its inputs."""

import hashlib
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import docx
import psutil
import pytest

from mmserve.documents.batch import run, store
from mmserve.documents.batch.manifest import MANIFEST
from tests.documents.pdfs import CASES
from tests.documents.test_migrations import restore  # noqa: F401
from tests.documents.test_outputs import contents, with_figure
from tests.server.documents.test_safety import open_documents
from tests.support.scripted import name_the_shade, save_pages


def manifest(folder="out"):
    entries = list(map(json.loads, Path(folder, MANIFEST).read_text().splitlines()))
    assert len({entry["source"] for entry in entries}) == len(entries)
    return {entry["source"]: entry for entry in entries}


def states(folder="out"):
    return {source: (entry.get("change"), entry["status"]) for source, entry in manifest(folder).items()}


def changes(folder="out"):
    return {
        source: change for source, (change, _) in states(folder).items() if change not in (None, "unchanged")
    }


def sha256(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def stamps(folder):
    return {name: Path(folder, name).stat().st_mtime_ns for name in contents(Path(folder))}


@pytest.fixture
def project(model, tmp_path):
    for shade, name in enumerate(["2018/scan.png", "2019/scan.png", "top.png"], 1):
        save_pages(tmp_path / "in" / name, shade)


def test_outputs_mirror_the_folder(parse, model, project, tmp_path, out):
    model.script = with_figure
    assert parse("in", "--json", "--chunks") == 0
    for source in ("2018/scan.png", "2019/scan.png"):
        stem = (out / source).with_suffix("")
        assert json.loads(stem.with_suffix(".json").read_text())["source"] == source
        assert json.loads(stem.with_suffix(".chunks.jsonl").read_text())["source"] == source
        assert "](scan_figures/page-1-1.png)" in stem.with_suffix(".md").read_text()
        assert (stem.parent / "scan_figures/page-1-1.png").is_file()
    # A part of the folder goes where the whole would put it, and a file in a folder's way stays.
    save_pages(tmp_path / "in/2020/scan.png", 4)
    (out / "2020").write_text("mine")
    assert parse("in/2020/scan.png") == 0
    assert "2020-2/scan.md" in manifest()["2020/scan.png"]["outputs"] and (out / "2020").read_text() == "mine"


def test_no_two_inputs_have_one_source(parse, project, out):
    assert parse("in/2018", "in/2019", "--json") == 0
    assert list(manifest()) == ["2019/scan.png", "scan.png"]
    assert parse("in") == 0
    entry = manifest()["2018/scan.png"]
    assert (entry["was"], entry["change"], list(entry["outputs"])) == (
        "scan.png",
        "changed",
        ["scan.json", "scan.md"],
    )
    assert json.loads((out / "scan.json").read_text())["source"] == "2018/scan.png"


@pytest.mark.parametrize("carry", [shutil.copytree, shutil.move])
@pytest.mark.parametrize(("inputs", "outputs"), [("new/in", "new/out"), ("in 2", "out 2"), ("a/b", "c")])
def test_a_copied_or_moved_project_does_nothing(parse, model, project, monkeypatch, carry, inputs, outputs):
    Path("in/notes.py").touch()
    assert parse("in", "--json") == 0
    for old, new in [("in", inputs), ("out", outputs)]:
        Path(new).parent.mkdir(exist_ok=True)
        carry(old, new)
        for number, path in enumerate(Path(new).rglob("*")):
            os.utime(path, (0, -number % 7))
    before, model.asked = stamps(outputs), []
    monkeypatch.setattr(run, "open_file", None)
    assert parse(inputs, "-o", outputs, "--json") == 0
    assert (stamps(outputs), model.asked, changes(outputs)) == (before, [], {})
    assert [Path(outputs, entry["path"]).resolve() for entry in manifest(outputs).values()] == [
        Path(inputs, name).resolve() for name in ("2018/scan.png", "2019/scan.png", "notes.py", "top.png")
    ]


def test_a_copy_that_was_changed_is_still_the_project(parse, project, tmp_path):
    save_pages(tmp_path / "in/old.png", 4)
    assert parse("in") == 0
    shutil.copytree("in", "in2")
    shutil.copytree("out", "out2")
    save_pages(tmp_path / "in2/top.png", 5)
    Path("in2/old.png").unlink()
    assert parse("in2", "-o", "out2") == 0
    assert changes("out2") == {"old.png": "gone", "top.png": "changed"}
    assert Path("out2/top.md").read_text() == "shade 5\n"


def test_another_folder_with_some_of_the_same_files_is_not_the_project(parse, project, tmp_path, out):
    assert parse("in") == 0
    shutil.copytree("in", "other")
    save_pages(tmp_path / "other/top.png", 5)
    assert parse("other") == 0
    assert [(out / name).read_text() for name in ("top.md", "top-2.md")] == ["shade 3\n", "shade 5\n"]
    assert len(manifest()) == 6


@pytest.mark.parametrize("commit", ["99f312a", "78008c6", "1acbd48"])
def test_a_releases_outputs_stay_where_they_are_in_a_copy(parse, model, restore, commit):  # noqa: F811
    released = restore(commit)
    shutil.copytree("in", "copy/docs/2018")
    shutil.copytree("out", "copy/docs/parsed")
    for name in released:  # as after `cp -r`, the times no longer say which file was written last
        os.utime(Path("copy/docs/parsed", name), (0, 4 if name.endswith(".md") else 5))
    shutil.rmtree("out")
    names = ["chart.png", "link.pdf", "split-table.pdf"]
    flags = ["-o", "copy/docs/parsed", "--read", "auto", "--chunks"]
    assert parse(*(f"copy/docs/2018/{name}" for name in names), *flags) == 0 and not model.asked
    for path in Path("copy/docs/2018").iterdir():
        if path.name not in names:
            path.unlink()
    assert parse("copy/docs", *flags) == 0 and not model.asked
    files = contents(Path("copy/docs/parsed"))
    assert files.keys() - released.keys() == {f"{Path(name).stem}.chunks.jsonl" for name in names}
    assert b'"source":"2018/link.pdf"' in files["link.chunks.jsonl"].replace(b'": "', b'":"')


def test_the_manifest_follows_the_folder(parse, project, tmp_path, out):
    for name in ("notes.py", ".hidden.pdf", "~$open.docx"):
        Path("in", name).write_text("text")
    assert parse("in") == 0
    assert manifest()["top.png"] == {
        "source": "top.png",
        "path": "../in/top.png",
        "sha256": sha256("in/top.png"),
        "change": "new",
        "status": "unverified",
        "pages": 1,
        "outputs": {"top.md": sha256("out/top.md")},
    }
    assert manifest()[".hidden.pdf"]["reason"] == "it is hidden"
    assert states()["notes.py"] == states()["~$open.docx"] == (None, "skipped")

    times = Path("in/top.png").stat()
    save_pages(tmp_path / "in/top.png", 4)
    os.utime("in/top.png", ns=(times.st_atime_ns, times.st_mtime_ns))
    Path("in/2018").rename("in/2017")
    Path("in/notes.py").rename("in/book.epub")
    Path("in/broken.pdf").write_text("%PDF-1.4 and no more")
    assert parse("in") == 3
    expected = {"2017/scan.png": "new", "2018/scan.png": "gone", "broken.pdf": "new", "top.png": "changed"}
    assert changes() == expected and "notes.py" not in manifest() and (out / "2018/scan.md").is_file()
    assert states()["broken.pdf"][1] == "unread" and "damaged" in manifest()["broken.pdf"]["reason"]

    before = manifest()
    assert parse("in/2019") == 0 and manifest() == before
    Path("in/broken.pdf").unlink()
    assert parse("in") == 3  # for the book
    assert changes() == {"2018/scan.png": "gone", "broken.pdf": "gone"}
    shutil.rmtree("in")
    Path("in").mkdir()
    assert parse("in") == 0 and {change for change, _ in states().values()} == {"gone"}
    assert len(contents(out)) == 4


def test_an_interrupted_run_hides_no_change(parse, model, project, tmp_path):
    assert [parse("in"), parse("in")] == [0, 0]
    save_pages(tmp_path / "in/2018/scan.png", 4)
    save_pages(tmp_path / "in/top.png", 5)
    meanwhile = []
    model.script = lambda asked: meanwhile.append(states()) or (401 if asked.shade == 5 else "read")
    assert parse("in", "--concurrency", 1) == 1
    assert meanwhile[0]["2018/scan.png"] == ("changed", "pending")  # which is what `kill -9` would leave
    assert states() == {
        "2018/scan.png": ("changed", "unverified"),
        "2019/scan.png": ("unchanged", "unverified"),
        "top.png": ("changed", "pending"),
    }
    model.script = name_the_shade
    assert parse("in") == 0 and changes() == {"2018/scan.png": "changed", "top.png": "changed"}
    assert parse("in") == 0 and not changes()


def test_outputs_among_the_inputs_are_never_read(parse, model, project, tmp_path, capsys):
    def inputs(folder="in"):
        return {source for source, (change, _) in states(folder).items() if change}

    model.script = with_figure
    flags = ["--html", "--raw", "--json"]
    assert [parse("in", "-o", "in", *flags) for _ in range(2)] == [0, 0]
    assert inputs() == manifest("in").keys() == {"2018/scan.png", "2019/scan.png", "top.png"}
    expected = inputs()
    assert parse(*Path("in").glob("[!.]*"), "-o", "in") == 0 and inputs() == expected
    assert parse(*Path("in").glob("top*"), "-o", "elsewhere") == 0 and inputs("elsewhere") == {"top.png"}
    assert parse("in/top.md", "-o", "in") == 1 and "another -o" in capsys.readouterr().err
    assert parse("in/top_figures/page-1-1.png", "-o", "asked for") == 0

    Path("in/top.md").write_text("edited")
    save_pages(tmp_path / "in/top.png", 4)
    assert [parse("in", "-o", "in") for _ in range(2)] == [0, 0]
    assert "top.md: skipped: it is an output of mmserve that has been edited" in capsys.readouterr().err
    assert inputs() == expected and Path("in/top.md").read_text() == "edited"
    shutil.move("in", "moved")
    shutil.rmtree("moved/.mmserve")
    assert [parse("moved", "-o", "moved") for _ in range(2)] == [0, 0] and inputs("moved") == expected


def test_a_name_that_is_not_utf_8(parse, tmp_path, out):
    save_pages(tmp_path / os.fsdecode(b"in/caf\xe9/men\xfc.png"), 1)
    Path(os.fsdecode(b"in/\xff.py")).touch()
    assert [parse("in", "--json"), parse("in")] == [0, 0]
    assert states() == {"?.py": (None, "skipped"), "caf?/men?.png": ("unchanged", "unverified")}


def test_inputs_of_one_stem_lie_among_their_outputs(parse, model, tmp_path):
    folder = tmp_path / "in"
    folder.mkdir()
    word = docx.Document()
    word.add_paragraph("From Word.")
    word.save(folder / "report.docx")
    shutil.copy(CASES / "link.pdf", folder / "report.pdf")
    (folder / "report.md").write_text("From *Markdown*.")
    (folder / "notes.html").write_text("<p>From HTML.</p>")
    inputs = contents(folder)
    flags = ["--read", "auto", "--html", "--raw", "--pdf"]
    assert parse("in", "-o", "in", *flags) == 0
    written = contents(folder)
    shutil.copytree("in", "copy")
    assert parse(*Path("copy").glob("[!.]*"), "-o", "copy", *flags) == 0
    assert contents(tmp_path / "copy") == written and written.items() > inputs.items() and not changes("copy")
    names = {source: min(entry["outputs"], key=len) for source, entry in manifest("copy").items()}
    assert names == {
        "notes.html": "notes.html.md",
        "report.docx": "report.docx.md",
        "report.md": "report.md.md",
        "report.pdf": "report-2.md",
    }
    assert written["report.docx.md"] == b"From Word.\n" and "report-2.ocr.pdf" in written
    assert parse("copy", "--read", "auto") == 0
    assert sorted(contents(tmp_path / "out")) == ["notes.md", "report.docx.md", "report.md", "report.md.md"]


def test_only_a_few_text_files_are_open_at_a_time(parse, out, monkeypatch):
    def note(path, *arguments):
        counts.append(len(open_documents()))

    counts = []
    monkeypatch.setattr(run, "MAX_OPEN_FLOWS", 2)
    monkeypatch.setattr(run.ProgressReporter, "written", note)
    for number in range(7):
        Path(f"{number}.txt").write_text(f"Berth {number}")
    assert parse(*Path().glob("*.txt"), "--concurrency", 1) == 0
    assert (len(counts), max(counts), (out / "6.md").read_text()) == (7, 1, "Berth 6\n")


def test_a_text_files_output_goes_whole_beside_a_file_in_its_way(parse, out):
    Path("a.txt").write_text("Berth 1")
    assert parse("a.txt") == 0
    (out / "a.md").write_text("mine")
    Path("a.txt").write_text("Berth 2")
    assert parse("a.txt") == 0
    assert sorted(path.read_text() for path in out.glob("*.md")) == ["Berth 2\n", "mine"]


@pytest.mark.parametrize(("system", "journal"), [("ext4", "wal"), ("nfs4", "delete")])
def test_commits_are_logged_on_a_local_disk_alone(out, monkeypatch, system, journal):
    def mode():
        with closing(sqlite3.connect(store.store_path(out))) as db:
            return db.execute("PRAGMA journal_mode").fetchone()[0]

    mounts = [SimpleNamespace(mountpoint="/", fstype="xfs"), SimpleNamespace(mountpoint=out, fstype=system)]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    with store.open_store(out):
        assert mode() == journal
    assert (mode(), os.listdir(out / ".mmserve")) == ("delete", ["pages.sqlite"])
