"""Whatever arrives, the answer is a reply or a refusal: never a 500."""

import json
from contextlib import suppress

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmserve.request import Options
from mmserve_vision import images
from tests.support.samples import data_url, image_bytes, noise_image

# No URL can be spelt with these.
words = st.text("ab <>|_\x00\ud800文", max_size=6) | st.sampled_from(
    [
        "<image>",
        "<ima",
        "ge>",
        "<|im_end|>",
        "user",
        "text",
        "image_url",
        "content",
        "1",
        "nan",
        data_url(noise_image(3, 2)),
    ]
)
keys = st.sampled_from(
    ["role", "content", "type", "text", "image_url", "url", "size", "longest_edge", "include_usage", "7"]
)
scalars = st.none() | st.booleans() | st.integers() | st.integers(-2, 30) | st.floats() | words
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)
parts = st.builds(
    lambda kind, value: {"type": kind, kind: value}, st.sampled_from(["text", "image_url"]), words | values
)
messages = st.lists(
    st.fixed_dictionaries(
        {"role": st.just("user") | values, "content": st.lists(parts, max_size=3) | values}
    ),
    max_size=2,
)
FIELDS = [
    *Options.__struct_fields__,
    "model",
    "stream",
    "stream_options",
    "vllm_xargs",
    "n",
    "tools",
    "prompt",
    "tokens",
    "text",
    "image_data",
]
ROUTES = ["/v1/chat/completions", "/v1/completions", "/tokenize", "/detokenize", "/generate"]
# About a third succeed. Without a floor, a server that refused everything would pass.
MIN_SUCCESS_RATE = 0.2


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=30) as client:
        yield client


def test_requests(http):
    statuses = {route: [] for route in ROUTES}

    @settings(max_examples=600)
    @given(
        st.sampled_from(ROUTES),
        st.dictionaries(st.sampled_from(FIELDS), values, max_size=2)
        | st.fixed_dictionaries({"messages": messages}),
    )
    def send(route, fields):
        body = {
            "messages": [{"role": "user", "content": "hi"}],
            "prompt": "hi",
            "text": "hi",
            "tokens": [7],
            "max_completion_tokens": 2,
            **fields,
        }
        response = http.post(
            route, content=json.dumps({**body, "sampling_params": {**fields, "max_new_tokens": 2}})
        )
        assert response.status_code in (200, 400, 404), response.text
        assert "server_error" not in response.text
        statuses[route].append(response.status_code)

    send()
    assert all(200 in seen for seen in statuses.values())
    assert sum(seen.count(200) for seen in statuses.values()) >= MIN_SUCCESS_RATE * sum(
        map(len, statuses.values())
    )


FILES = [image_bytes(noise_image(24, 16), kind) for kind in images.FORMATS]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=700)
@given(
    st.sampled_from(FILES),
    st.lists(st.tuples(st.integers(0, 300), st.binary(min_size=1, max_size=4)), max_size=4),
)
def test_damaged_images(file, damage):
    data = bytearray(file)
    for place, noise in damage:
        data[place : place + len(noise)] = noise
    with suppress(images.ImageError):
        assert images.to_upright_rgb(images.open_picture(bytes(data), max_pixels=10**6)).mode == "RGB"
