"""The README's examples, taken from it and run on the real model. `.ci/run` runs its install and test lines."""

import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.support.servers import free_port, running_server

pytestmark = pytest.mark.readme

ROOT = Path(__file__).parents[1]
README_PORT = "8000"
SENTENCE = "An archive holds millions of pages."


def code_blocks(language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE
    )


@pytest.fixture(autouse=True)
def checkout(tmp_path, monkeypatch):
    """A folder with the files that the examples name. The page is a strip, which makes few tiles."""
    page = Image.new("RGB", (1024, 256), "white")
    ImageDraw.Draw(page).text((60, 100), SENTENCE, "black", ImageFont.load_default(28))
    (tmp_path / "scans").mkdir()
    page.save(tmp_path / "page.png")
    page.save(tmp_path / "scans/page.png")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    monkeypatch.chdir(tmp_path)


def test_the_python_examples_run_as_scripts():
    assert code_blocks("python")
    for block in code_blocks("python"):
        Path("example.py").write_text(block)
        assert SENTENCE in subprocess.check_output([sys.executable, "example.py"], text=True, timeout=600)


def test_the_commands_parse_a_file_and_a_folder():
    port = free_port()  # the one change to the commands, since the README's port may be in use
    script = "".join(code_blocks("sh")).replace(README_PORT, str(port))
    commands = [shlex.split(line, comments=True) for line in re.split(r"&&|\n", script)]
    with ExitStack() as servers:
        for words in commands:
            if words[:2] == [".venv/bin/mmserve", "serve"]:
                servers.enter_context(running_server(words, port))
            elif words[:1] == [".venv/bin/mmserve"]:
                subprocess.run(words, check=True, timeout=600)
    assert "## Reading a Page" in Path("out/sample.md").read_text()
    assert SENTENCE in Path("out/page.md").read_text()
    assert SENTENCE in Path("out/page.html").read_text()
