"""granite-docling-258M itself, downloaded from the hub."""

import asyncio
import json
import re
import subprocess

import openai
import pytest
from PIL import Image

from mmserve.documents.read.markups import DOCTAGS_PROMPT
from mmserve.documents.source.document import read_pages
from tests.support.samples import CODE_LINE, REAL_MODEL, SAMPLE_PDF, code_tile, data_url, wire_user
from tests.support.servers import MMSERVE, serving


@pytest.fixture(scope="module")
async def client():
    with serving(REAL_MODEL, "--device", "cpu", "--served-model-name", "mineru") as server:
        async with openai.AsyncOpenAI(
            base_url=f"{server.url}/v1", api_key="-", max_retries=0, timeout=1500
        ) as client:
            yield client


def test_parse_turns_a_pdf_into_markdown(tmp_path):
    subprocess.run([*MMSERVE, "parse", SAMPLE_PDF, "-o", tmp_path, "--device", "cpu"], check=True)
    markdown = (tmp_path / "sample.md").read_text()
    assert markdown.startswith("# Reading a Page\n\nA document parser looks at the picture of a page")
    assert "## Why speed matters\n\nAn archive holds millions of pages." in markdown
    assert r"T=\frac{n+k}{60r}" in re.sub(r"\\?[ ,]", "", markdown)  # the one region that the model reads


async def test_the_openai_client_streams_one_tile(client):
    image = code_tile()
    stream = await client.chat.completions.create(
        model="mineru",
        messages=[wire_user(data_url(image, "JPEG"), "<image>Convert code to text.")],
        temperature=0,
        max_tokens=40,
        stream=True,
        extra_body={"mm_processor_kwargs": {"do_image_splitting": False}},
    )
    text = "".join([chunk.choices[0].delta.content async for chunk in stream])
    assert CODE_LINE in text


async def assert_equals_reference(client, pages, name, **fields):
    reference = json.loads((pages / f"reference/{name}.json").read_text())
    messages = [wire_user(data_url(Image.open(pages / f"{name}.png")), DOCTAGS_PROMPT)]
    reply = await client.chat.completions.create(model="mineru", messages=messages, temperature=0, **fields)
    assert reply.choices[0].message.content == reference["text"]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        reference["prompt_tokens"],
        len(reference["token_ids"]),
    )
    return reply


async def test_reference_pages_at_once(pages, client):
    names = ["mathfuncs", "code_and_formula", "ocr_test"]
    await asyncio.gather(*(assert_equals_reference(client, pages, name) for name in names))


async def test_a_reference_page_alone_with_its_text_layer(pages, client):
    name = "multi_page"
    prediction = next(read_pages(pages / f"{name}.pdf")).as_prediction()
    usage = (await assert_equals_reference(client, pages, name, prediction=prediction)).usage
    assert usage.completion_tokens_details.accepted_prediction_tokens > usage.completion_tokens / 4
