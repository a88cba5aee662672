"""A real server process, through the `openai` client and as raw HTTP."""

import asyncio
import base64
import io
import json
import socket
import subprocess
import sys
from contextlib import suppress

import httpx
import openai
import pytest
from PIL import Image

from tests.samples import data_url, image_bytes, noise_image, user, wire_user
from tests.servers import MMSERVE, serving, wait_until

IMAGE = noise_image(40, 20)
MESSAGES = [wire_user(data_url(IMAGE), "read")]
GREEDY = {"model": "mineru", "temperature": 0, "max_tokens": 12}
ENDLESS = {"extra_body": {"ignore_eos": True}}
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="None", max_retries=0) as client:
        yield client


def post(server, route=CHAT, **body):
    return httpx.post(server.url + route, content=json.dumps(body), timeout=60)


def content(response):
    return response.raise_for_status().json()["choices"][0]["message"]["content"]


def test_health_is_503_until_warm_and_one_model_is_listed(server, client, tiny_vlm):
    assert server.statuses_before_ready <= {503}
    [model] = client.models.list().data
    assert (model.id, model.root) == ("mineru", str(tiny_vlm))


def test_chat_whole_and_streamed(client, oracle):
    prompt, tokens, logits = oracle.generate([user(IMAGE, "read")], 12)
    whole = client.chat.completions.create(
        messages=MESSAGES, **GREEDY, **ENDLESS, logprobs=True, top_logprobs=2
    )
    [choice] = whole.choices
    assert (choice.message.content, choice.finish_reason) == (oracle.tokenizer.decode(tokens), "length")
    assert (whole.usage.prompt_tokens, whole.usage.total_tokens) == (len(prompt), len(prompt) + 12)
    top = [other.logprob for item in choice.logprobs.content for other in item.top_logprobs]
    assert top == pytest.approx(logits.log_softmax(-1).topk(2).values.flatten().tolist(), abs=1e-4)

    stream = client.chat.completions.create(
        messages=MESSAGES, **GREEDY, **ENDLESS, stream=True, stream_options={"include_usage": True}
    )
    *chunks, last = stream
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content
    assert chunks[-1].choices[0].finish_reason == "length"
    assert (last.choices, last.usage) == ([], whole.usage)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client calls this route legacy
def test_completions_from_text_and_from_ids(client, oracle):
    prompt, tokens, _ = oracle.generate([user("hi")], 16)
    for given in (prompt, oracle.tokenizer.decode(prompt), [prompt]):
        [choice] = client.completions.create(model="mineru", prompt=given, temperature=0, logprobs=1).choices
        assert choice.text == oracle.tokenizer.decode(tokens)
        assert len(choice.logprobs.token_logprobs) == len(choice.logprobs.top_logprobs) == 16


def test_every_stream_line_is_an_ascii_event_with_a_choice(server):
    response = post(
        server,
        COMPLETIONS,
        prompt="hi",
        stream=True,
        best_of=1,
        logprobs=None,
        ignore_eos=True,
        max_tokens=99,
        seed=0,
    )
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    *events, done, end = response.content.decode("ascii").split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    assert not "".join(
        json.loads(event.removeprefix("data: "))["choices"][0]["text"] for event in events
    ).isascii()


def test_the_request_of_the_ascend_report(server, oracle):
    response = post(
        server,
        model="mineru",
        messages=[wire_user(data_url(IMAGE, "JPEG"), "<image>\nDocument Parsing:")],
        add_generation_prompt=True,
        temperature=0,
        top_p=0.8,
        top_k=20,
        repetition_penalty=1.0,
        max_tokens=8192,
        skip_special_tokens=False,
    )
    usage = response.raise_for_status().json()["usage"]
    image = Image.open(io.BytesIO(image_bytes(IMAGE, "JPEG")))
    prompt, tokens, _ = oracle.generate([user(image, "\nDocument Parsing:")], 512 - usage["prompt_tokens"])
    eos = oracle.tokenizer.eos_token_id
    assert usage["prompt_tokens"] == len(prompt)
    assert content(response) == oracle.tokenizer.decode(tokens[: [*tokens, eos].index(eos)])


def test_a_token_limit_past_the_context_is_clamped(server):
    for limit in ({"max_tokens": 8192}, {}):
        assert (
            post(server, messages=MESSAGES, ignore_eos=True, **limit).json()["usage"]["total_tokens"] == 512
        )
    assert (
        post(server, messages=MESSAGES, ignore_eos=True, max_tokens=9, max_completion_tokens=3).json()[
            "usage"
        ]["completion_tokens"]
        == 3
    )


def test_markup_is_kept_unless_the_client_says_otherwise(server, oracle):
    body = {
        "messages": MESSAGES,
        "max_tokens": 2,
        "logit_bias": {oracle.tokenizer.convert_tokens_to_ids("<doctag>"): 100},
    }
    assert (
        content(post(server, **body))
        == content(post(server, **body, skip_special_tokens=False))
        == "<doctag><doctag>"
    )
    assert content(post(server, **body, skip_special_tokens=True)) == ""


def test_ngram_ban_at_the_top_level_or_in_vllm_xargs(server, oracle):
    body = {"messages": MESSAGES, **GREEDY, "logit_bias": {oracle.tokenizer.convert_tokens_to_ids("A"): 100}}
    assert content(post(server, **body)) == "A" * 12
    banned = content(post(server, **body, no_repeat_ngram_size=4))
    assert banned.startswith("AAAA") and banned.count("AAAA") == 1 and "AAAAA" not in banned
    assert content(post(server, **body, vllm_xargs={"no_repeat_ngram_size": 4, "debug": False})) == banned


def test_prediction_in_parts_is_counted_in_usage(client, oracle):
    options = {**GREEDY, "max_tokens": 200, "logit_bias": {oracle.tokenizer.convert_tokens_to_ids("A"): 100}}
    parts = [{"type": "text", "text": "A" * 100}] * 2
    reply = client.chat.completions.create(
        messages=MESSAGES, **options, prediction={"type": "content", "content": parts}
    )
    assert reply.choices[0].message.content == "A" * 200
    assert reply.usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert reply.usage.completion_tokens_details.rejected_prediction_tokens == 0


def with_image(data):
    return {"messages": [wire_user("data:image/png;base64," + base64.b64encode(data).decode(), "read")]}


BAD_REQUESTS = [
    ({"messages": []}, "messages"),
    ({"messages": [{"role": "king", "content": "hi"}]}, "messages[0].role"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0]"),
    ({"messages": [user("x" * 600)]}, "context of 512"),
    ({"messages": [user("\ud800")]}, "not valid JSON"),
    ({"messages": [wire_user("data:image/png;base64,!!!", "")]}, "base64"),
    ({"messages": [wire_user("http://127.0.0.1/page.png", "")]}, "not fetched"),
    ({"messages": [wire_user(__file__, "")]}, "base64"),
    (with_image(image_bytes(noise_image(200, 200), "JPEG")[:9000]), "truncated"),
    (with_image(b"%PDF-1.4"), "mmserve parse"),
    (with_image(b"words"), "supported format"),
    ({"n": 2}, "n is not supported"),
    ({"tools": [{"type": "function"}]}, "tools"),
    ({"response_format": {"type": "json_schema"}}, "response_format"),
    ({"temperature": -1}, "temperature"),
    ({"temperature": "NaN"}, "temperature"),
    ({"top_p": float("nan")}, "not valid JSON"),
    ({"max_tokens": 0}, "max_tokens"),
    ({"seed": 2**70}, "seed"),
    ({"logit_bias": {"99999": 1}}, "logit_bias"),
    ({"stop_token_ids": [-1]}, "stop_token_ids"),
    ({"min_tokens": 5, "max_tokens": 2}, "min_tokens"),
    ({"prediction": {"type": "content"}}, "prediction"),
    ({"mm_processor_kwargs": {"colour": "red"}}, "do_image_splitting"),
]


@pytest.mark.parametrize("stream", [False, True])
async def test_bad_requests_get_a_400_and_cost_others_nothing(server, stream):
    expected = content(post(server, messages=MESSAGES, **GREEDY))
    async with httpx.AsyncClient(base_url=server.url, timeout=60) as http:
        bodies = [{"messages": MESSAGES, "stream": stream, **body} for body, _ in BAD_REQUESTS]
        bodies = [each for body in bodies for each in (body, {"messages": MESSAGES, **GREEDY})]
        responses = await asyncio.gather(*(http.post(CHAT, content=json.dumps(body)) for body in bodies))
    assert {content(response) for response in responses[1::2]} == {expected}
    for response, (_, cause) in zip(responses[::2], BAD_REQUESTS, strict=True):
        assert response.status_code == 400, cause
        error = response.json()["error"]
        assert cause in error["message"]
        assert error.keys() == {"message", "type", "param", "code"}


def test_other_errors_have_the_same_shape(server):
    responses = {
        400: [
            httpx.post(server.url + CHAT, content=body)
            for body in (b"", b"[]", b'{"a":"\xff"}', b"[" * 100000)
        ]
        + [post(server, COMPLETIONS, prompt=prompt) for prompt in ("", [10**6], ["a", "b"], None, [1.5])]
        + [post(server, messages=MESSAGES, stream_options={"include_usage": True})],
        404: [post(server, model="other", messages=MESSAGES), httpx.get(f"{server.url}/nothing")],
        405: [httpx.get(server.url + CHAT)],
        413: [
            httpx.post(server.url + CHAT, content=body)
            for body in (b" " * 2_200_000, iter([b" " * 1_100_000] * 2))
        ],
    }
    for status, group in responses.items():
        assert [response.json()["error"]["code"] for response in group] == [status] * len(group)
        assert {response.status_code for response in group} == {status}


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_aborts(server, stream):
    """More requests than rows, so that some are queued and some decoding."""
    before, count = server.metrics(), 40
    body = json.dumps({"prompt": "hi", "max_tokens": 500, "ignore_eos": True, "stream": stream}).encode()
    connections = [socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) for _ in range(count)]
    for connection in connections:
        connection.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
    wait_until(lambda: server.metrics()["requests_waiting"] > 0)
    for connection in connections:
        connection.close()
    wait_until(
        lambda: (
            not any(map(server.metrics().get, ["requests_running", "requests_waiting", "requests_preparing"]))
        )
    )
    after = server.metrics()
    assert after["kv_cache_usage_ratio"] == 0
    assert after["requests_total:aborted"] > before.get("requests_total:aborted", 0)
    assert after["generation_tokens_total"] - before["generation_tokens_total"] < count * 500


def test_metrics_follow_a_request(server):
    before = server.metrics()
    usage = post(
        server,
        messages=[wire_user(data_url(noise_image(50, 50, seed=9)), "read")],
        max_tokens=30,
        ignore_eos=True,
    ).json()["usage"]
    wait_until(
        lambda: server.metrics()["event_loop_lag_seconds_count"] > before["event_loop_lag_seconds_count"]
    )
    after = server.metrics()
    grown = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (grown["prompt_tokens_total"], grown["generation_tokens_total"]) == (usage["prompt_tokens"], 30)
    assert grown["time_to_first_token_seconds_count"] == grown["requests_total:length"] == 1
    for name in ("preprocess", "encode", "prefill", "decode"):
        assert grown[f"stage_seconds_sum:{name}"] > 0
    assert grown["time_between_tokens_seconds_count"] > 0 and grown["device_busy_seconds"] > 0
    assert 0 < after["device_busy_ratio"] <= 1


def test_a_busy_port_is_reported_before_the_model_loads(server):
    result = subprocess.run(
        [*MMSERVE, "serve", "./absent", "--port", str(httpx.URL(server.url).port)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "cannot listen" in result.stderr


# Loads slowly enough for /health to be seen unready, and dies at the first prompt of seven tokens.
FRAGILE = """
import time
from mmserve import cli
from mmserve.runtime import runner
launch, allocate = runner.Runner.launch, runner.Runner.allocate_cache
runner.Runner.launch = lambda self, plan: 1 / 0 if plan.tokens == [[7] * 7] else launch(self, plan)
runner.Runner.allocate_cache = lambda *args: time.sleep(1) or allocate(*args)
raise SystemExit(cli.main())
"""


def test_key_and_death(tiny_vlm):
    with serving(
        tiny_vlm, "--device", "cpu", "--api-key", "sésame", command=[sys.executable, "-c", FRAGILE]
    ) as server:
        assert server.statuses_before_ready == {503}
        for route in ("/v1/models", "/metrics"):
            assert httpx.get(server.url + route, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert post(server, messages=MESSAGES).status_code == 401
        key = {"Authorization": "Bearer sésame".encode()}
        assert httpx.post(server.url + COMPLETIONS, json={"prompt": "hi"}, headers=key).status_code == 200
        response = httpx.post(server.url + COMPLETIONS, json={"prompt": [7] * 7}, headers=key)
        assert response.status_code == 503 and "died" in response.json()["error"]["message"]
        with suppress(httpx.TransportError):  # it may already have stopped listening
            assert httpx.get(f"{server.url}/health").status_code == 503
        assert server.process.wait(60) == 1
