"""An OpenAI-style server on loopback whose replies the test writes, and documents to send to it."""

import base64
import io
import json
import math
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pypdfium2 as pdfium
from PIL import Image


@dataclass
class Asked:
    body: dict
    image: Image.Image
    prompt: str | None

    @property
    def shade(self):
        """Which page of `save_pages` this is."""
        return self.image.getpixel((0, 0))[0]


def element(tag, text, box=(10, 20, 400, 60)):
    return f"<{tag}>{''.join(f'<loc_{edge}>' for edge in box)}{text}</{tag}>"


def name_the_shade(asked):
    return f"<doctag>{element('text', f'shade {asked.shade}')}</doctag>"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200, {"data": [{"id": "served", "root": self.server.root, **self.server.listing}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.wants_logprobs = body.get("logprobs")
        image, *texts = next(each for each in body["messages"] if each["role"] == "user")["content"]
        prompt = texts[0]["text"] if texts else None
        pixels = base64.b64decode(image["image_url"]["url"].partition(",")[2])
        self.server.asked.append(asked := Asked(body, Image.open(io.BytesIO(pixels)), prompt))
        match self.server.script(asked):
            case int(status):
                self.answer(status, {"error": {"message": "scripted --> <b>failure</b>"}})
            case None:
                pass  # hang up
            case Iterator() as pieces:
                self.stream(pieces)
            case reply:
                content, reason = (reply, "stop") if isinstance(reply, str) else reply
                choice = {"message": {"content": content}, "finish_reason": reason}
                self.answer(200, {"choices": [choice | self.logprobs(content)]})

    def logprobs(self, text):
        if not (self.wants_logprobs and self.server.doubts is not None):
            return {}
        tokens = [
            {"token": token, "logprob": math.log(self.server.doubts.get(token, 1))}
            for token in re.findall(r"\w+|\W", text or "")
        ]
        return {"logprobs": {"content": tokens}}

    def answer(self, status, body):
        with suppress(ConnectionError):  # a test may have killed the client
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def stream(self, pieces):
        def send(text, reason):
            event = {
                "choices": [{"delta": {"content": text}, "finish_reason": reason, **self.logprobs(text)}]
            }
            self.wfile.write(f"data: {json.dumps(event, ensure_ascii=False)}\n\n".encode())

        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        try:
            for piece in pieces:
                send(piece, None)
            send("", "stop")
        except ConnectionError:
            pieces.close()

    def log_message(self, *args):
        pass


class ScriptedServer(ThreadingHTTPServer):
    """`script` maps an `Asked` to text, to (text, finish reason), to pieces to stream, to a status, or to None."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.root = "ibm-granite/granite-docling-258M"
        self.listing = {}  # further fields of its model
        self.script = name_the_shade
        self.doubts = {}  # the probabilities of words that are not certain; None for a server without logprobs
        self.asked = []

    def take_shades(self):
        asked = self.asked
        self.asked = []
        return sorted(each.shade for each in asked)


@contextmanager
def scripted_server():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def save_pages(path, *shades):
    """An image file with one plain grey page for each shade."""
    path.parent.mkdir(parents=True, exist_ok=True)
    first, *rest = (Image.new("L", (50, 100), shade) for shade in shades)
    first.save(path, **({"save_all": True, "append_images": rest} if rest else {}))
    return path


def save_blank_pdf(path, width, height, num_pages=1):
    pdf = pdfium.PdfDocument.new()
    for _ in range(num_pages):
        pdf.new_page(width, height).close()
    pdf.save(path)
    pdf.close()
    return path
