"""Streams as other servers may frame them, for both of our clients."""

import httpx
import pytest

from mmserve.bench.load import Timing, read_events
from mmserve.documents.read.activity import open_request
from mmserve.documents.read.completions import reply_pieces

TEXT = "表\u2028a\x85b"
STREAM = (
    ": keep-alive\n\nretry: 10\n\n"
    f'id: 1\ndata: {{"choices": [{{"delta": {{"content": "{TEXT}"}}}}]}}\n\n'
    'data:{"choices":\ndata: [{"finish_reason": "stop"}]}\n\n'
    "data: [DONE]\n\n"
)


def byte_by_byte(newline):
    async def body():
        for byte in STREAM.replace("\n", newline).encode():
            yield bytes([byte])

    return httpx.Response(200, headers={"Content-Type": "text/event-stream"}, content=body())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
async def test_lines_end_only_at_cr_and_lf(newline):
    timing = Timing(0)
    await read_events(byte_by_byte(newline), timing)
    with open_request() as activity:
        pieces = [piece.text async for piece in reply_pieces(byte_by_byte(newline), activity)]
    assert timing.text == "".join(pieces) == TEXT
