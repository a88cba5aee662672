"""The notebooks in examples/, and interrupts, in a real Jupyter kernel."""

import os

import pytest

from tests.support.samples import SAMPLE_PDF
from tests.support.scripted import scripted_server

pytestmark = pytest.mark.clients

EXAMPLES = SAMPLE_PDF.parent


@pytest.fixture(autouse=True)
def kernels_import_this_checkout(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLES.parent), prepend=os.pathsep)


def execute(name):
    """Each cell's outputs, as a mapping from media type to content."""
    import nbclient
    import nbformat

    notebook = nbformat.read(EXAMPLES / name, as_version=4)
    nbclient.execute(notebook, cwd=str(EXAMPLES), timeout=600)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [output.get("data") or {output.name: output.text} for output in outputs]


def test_folder_to_index(monkeypatch):
    with scripted_server() as server:
        monkeypatch.setenv("MMSERVE_URL", server.url)
        outputs = execute("folder_to_index.ipynb")
    frame, page = [output["text/html"] for output in outputs if "text/html" in output]
    assert "Euros / a week" in frame and 'class="box"' in page and "looks at the picture of a page" in page
    said = "".join(output.get("stdout") or output.get("text/plain", "") for output in outputs)
    assert "South,9,'=7*9" in said and "[('harbour/fees.html', 'Fees')]" in said
    assert (
        "rules.md is changed: 1 added, 0 dropped" in said
        and "[('harbour/rules.md', 'Rules > Speed')]" in said
    )


def test_where_the_time_goes():
    assert sum("image/png" in output for output in execute("where_the_time_goes.ipynb")) == 2


# The device is kept from hearing of the request, so that it cannot finish before the interrupt.
HOLD_REQUESTS = "frontend._worker.submit = lambda request: print('asked', flush=True)"
CHECK = """
del frontend._worker.submit
reply = {wait} engine.chat(question, max_tokens=3, ignore_eos=True)
aborted = frontend.metrics.registry.get_sample_value("mmserve_requests_total", {{"outcome": "aborted"}})
assert (reply.usage.completion_tokens, aborted) == (3, 1)
_ = {wait} engine.close()
"""


def test_interrupting_a_cell_aborts_its_request_and_keeps_the_engine(tiny_vlm):
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()

    def run(code):
        def interrupt_once_asked(message):
            if "asked" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        content = client.execute_interactive(
            code, timeout=300, output_hook=interrupt_once_asked, stop_on_error=False
        )
        return content["content"].get("ename"), content["content"].get("evalue")

    try:
        run("import asyncio, mmserve; question = [{'role': 'user', 'content': 'fox'}]")
        for kind, wait, inner in [("Engine", "await", ""), ("BlockingEngine", "", "._engine")]:
            start = f"engine = {wait} mmserve.{kind}({str(tiny_vlm)!r}, device='cpu').start()"
            assert run(f"{start}; frontend = engine{inner}._frontend; {HOLD_REQUESTS}") == (None, None)
            assert run(f"_ = {wait} engine.chat(question)")[0] in ("KeyboardInterrupt", "CancelledError")
            assert run(CHECK.format(wait=wait)) == (None, None)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
