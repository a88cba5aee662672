"""Sends a PDF's pages to a server all at once, and prints what the model wrote for each.

pip install openai pypdfium2 pillow
python parse_document.py sample.pdf [http://127.0.0.1:8000/v1]
"""

import asyncio
import base64
import io
import os
import sys

import openai
import pypdfium2

PROMPT = "Convert this page to docling."
PAGES_IN_FLIGHT = 16


async def parse_page(client, model, pdf, index, slots):
    async with slots:
        page = pdf[index]
        file = io.BytesIO()
        page.render(scale=2).to_pil().save(file, "PNG")
        url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": PROMPT}]
        reply = await client.chat.completions.create(
            model=model,
            messages=[{"role": "user", "content": content}],
            temperature=0,
            # The PDF's own text makes decoding faster. It is not part of the prompt.
            prediction={"type": "content", "content": page.get_textpage().get_text_range()},
            extra_body={"skip_special_tokens": False},
        )
    return reply.choices[0]


async def main(path, url="http://127.0.0.1:8000/v1"):
    pdf = pypdfium2.PdfDocument(path)
    slots = asyncio.Semaphore(PAGES_IN_FLIGHT)
    async with openai.AsyncOpenAI(base_url=url, api_key=os.environ.get("MMSERVE_API_KEY", "none")) as client:
        model = (await client.models.list()).data[0].id
        pages = await asyncio.gather(*(parse_page(client, model, pdf, i, slots) for i in range(len(pdf))))
    for page in pages:
        print(page.message.content)
    cut = [number for number, page in enumerate(pages, 1) if page.finish_reason != "stop"]
    return f"these pages were cut off: {cut}" if cut else 0


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])) if len(sys.argv) in (2, 3) else __doc__)
