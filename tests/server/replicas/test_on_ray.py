"""Replicas on a real Ray, in real server processes. This process never starts Ray itself."""

import http.client
import ipaddress
import json
import operator
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import httpx
import openai
import psutil
import pytest

from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.server.replicas.placement import place
from mmserve.server.settings import ServerConfig
from tests.backends.npu.conftest import STAND_IN
from tests.support.checkpoints import save_idefics3, save_text_model
from tests.support.samples import SAMPLE_PDF, data_url, image_bytes, noise_image, random_text, user, wire_user
from tests.support.servers import MMSERVE, START_SECONDS, Server, free_port, serving, wait_until
from tests.support.uploads import SubmittedJob

pytestmark = [pytest.mark.ray, pytest.mark.filterwarnings("ignore::DeprecationWarning:ray")]

EXAMPLE = Path(__file__).parents[3] / "examples" / "serve_cluster.yaml"
KEY = "key-" + secrets.token_hex(8)
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
CONTEXT = 32768
ENDLESS = {"prompt": "hi", "max_tokens": CONTEXT - 100, "ignore_eos": True, "temperature": 0}
SHORT = {"prompt": "hi", "max_tokens": 3, "ignore_eos": True}
CPU = ("--device", "cpu", "--no-drafts")
TWO = (*CPU, "--data-parallel-size", "2")
ROWS = 6  # more than Serve would admit by default
MAX_QUEUE = 28
CLUSTER = f"""
import os, sys
from mmserve.server.replicas import cluster
cluster.set_environment(is_local=True)
os.environ["VLLM_API_KEY"] = "{KEY}"
import ray
with cluster.connected(None):
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
"""
SERVE_CLI = """
from mmserve.server.replicas import cluster
cluster.set_environment(is_local=False)
from ray.serve.scripts import cli
cli()
"""
ENDLESS_READ = """
import os, pathlib, sys, time

def stall(event, args):
    if event == "open" and str(args[0]) == os.environ["ENDLESS_FILE"]:
        pathlib.Path(__file__).with_name("reading").touch()
        while True:
            time.sleep(0.1)

sys.addaudithook(stall)
"""
APPLICATIONS = """
import sys
from mmserve.server.replicas import cluster
cluster.set_environment(is_local=False)
from ray import serve
with cluster.connected(sys.argv[1]):
    print("applications:", *serve.status().applications)
"""


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("vlm"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def text_model(tmp_path_factory):
    return save_text_model(tmp_path_factory.mktemp("text"), "qwen2", max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def scratch():
    """Ray's files and home. Not under pytest's folder, whose path is too long for Ray's sockets."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        (Path(folder) / "home").mkdir()
        yield Path(folder)


@pytest.fixture(scope="module")
def env(scratch):
    return {**os.environ, "RAY_TMPDIR": str(scratch), "HOME": str(scratch / "home")}


@pytest.fixture(scope="class")
def pair(vlm, env, scratch):
    limits = (
        f"--max-num-seqs {ROWS} --max-queue {MAX_QUEUE} --max-body-mb 2 --max-queued-mb 3 --upload-seconds 3"
    )
    with (
        open(scratch / "server.log", "w") as log,
        serving(vlm, *TWO, "--api-key", KEY, *limits.split(), log=log, env=env) as server,
    ):
        server.headers = AUTHORIZED
        yield server


def post(server, body, route="/v1/completions"):
    return httpx.post(server.url + route, json=body, headers=server.headers, timeout=120)


def begin(server, length, data=b""):
    """A POST whose answer is not read yet. Without a length, the body is chunked."""
    framing = "Transfer-Encoding: chunked" if length is None else f"Content-Length: {length}"
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n{framing}\r\n\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.sendall(head.encode() + data)
    return connection


def send(server, body):
    data = json.dumps(body).encode()
    return begin(server, len(data), data)


def status_of(connection):
    with connection:
        return int(connection.recv(1024).split()[1])


def response_of(connection):
    response = http.client.HTTPResponse(connection)
    response.begin()
    return httpx.Response(response.status, headers=response.getheaders(), content=response.read())


def events(text):
    return [event.removeprefix("data: ") for event in text.split("\n\n")[:-1]]


def each(server, series):
    metrics = server.metrics()
    return [metrics.get(f"{series}:{rank}", 0) for rank in (0, 1)]


def is_idle(server):
    series = ("requests_relayed", "requests_running", "requests_waiting", "kv_cache_usage_ratio")
    return not any(value for name, value in server.metrics().items() if name.startswith(series))


def assert_error(response, status, words):
    assert response.status_code == status
    assert words in response.json()["error"]["message"]
    assert ("retry-after" in response.headers) == (status in (429, 503))


def tree(process):
    return [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]


def title(process):
    with suppress(psutil.NoSuchProcess):
        return " ".join(process.cmdline())
    return ""


def replica_processes(process):
    return [child for child in tree(process) if title(child).startswith("ray::ServeReplica")]


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def assert_all_end(processes):
    wait_until(lambda: not any(map(is_alive, processes)), 30)  # by themselves, Ray's agents stay for 60 s


@contextmanager
def leaving_nothing(process):
    processes = tree(process)
    assert any("raylet" in title(member) for member in processes)
    yield
    assert_all_end(processes)


def assert_on_loopback(process):
    sockets = []
    for member in tree(process):
        with suppress(psutil.NoSuchProcess):
            sockets += [(title(member), connection) for connection in member.net_connections("inet")]
    listeners = {owner for owner, connection in sockets if connection.status == psutil.CONN_LISTEN}
    assert any("raylet" in owner for owner in listeners) and any("Replica" in owner for owner in listeners)
    for owner, connection in sockets:
        for end in filter(None, (connection.laddr, connection.raddr)):
            address = ipaddress.ip_address(end.ip.removeprefix("::ffff:"))
            assert address.is_loopback, (owner, connection)


def greedy_replies(server, messages):
    """For each message, its tokens from a whole reply and its text from a stream."""

    def ask(message):
        body = {"messages": [message], "temperature": 0, "max_tokens": 24, "ignore_eos": True}
        whole = post(server, {**body, "logprobs": True}, "/v1/chat/completions").raise_for_status().json()
        *chunks, done = events(post(server, {**body, "stream": True}, "/v1/chat/completions").text)
        assert done == "[DONE]"
        text = "".join(json.loads(chunk)["choices"][0]["delta"]["content"] for chunk in chunks)
        return [entry["token"] for entry in whole["choices"][0]["logprobs"]["content"]], text

    with ThreadPoolExecutor(6) as pool:
        return list(pool.map(ask, messages))


def assert_same_as_one_engine(replicas, model, messages):
    with serving(model, *CPU) as single:
        expected = greedy_replies(single, messages)
    assert len({text for _, text in expected}) > len(messages) // 2
    before = each(replicas, "generation_tokens_total")
    assert greedy_replies(replicas, messages) == expected
    assert all(map(operator.gt, each(replicas, "generation_tokens_total"), before))


class TestTwoReplicas:
    def test_healthy_only_once_both_are_warm(self, pair, scratch):
        assert pair.statuses_before_ready == {503}
        assert pair.metrics()["replicas_running"] == 2
        assert all(f"requests_running:{rank}" in pair.metrics() for rank in (0, 1))
        wait_until(lambda: (scratch / "server.log").read_text().count("is warm") == 2)

    def test_a_vlm_gives_the_single_engines_tokens(self, pair, vlm):
        pages = [data_url(noise_image(40 + 30 * seed, 90, seed)) for seed in range(12)]
        assert_same_as_one_engine(pair, vlm, [wire_user(page, "read") for page in pages])

    def test_the_key_guards_all_but_health(self, pair):
        for route in ("/v1/models", "/metrics", "/-/routes", "/-/healthz"):
            assert_error(httpx.get(pair.url + route), 401, "API key")
        assert_error(httpx.post(f"{pair.url}/v1/completions", json=SHORT), 401, "API key")
        assert httpx.get(f"{pair.url}/health").json() == {"status": "ok"}

    def test_routes_and_errors_are_the_engines(self, pair):
        with httpx.Client(base_url=pair.url, headers=AUTHORIZED) as client:
            assert client.get("/v1/models").json()["data"][0]["max_model_len"] == CONTEXT
            tokens = client.post("/tokenize", json={"prompt": "hello"}).json()["tokens"]
            assert client.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "hello"}
            assert_error(client.post("/v1/completions", content=b"{"), 400, "not valid JSON")
            assert_error(client.post("/v1/completions", json={**SHORT, "stream": True, "n": 0}), 400, "n: ")
            assert_error(client.post("/v1/completions", json={**SHORT, "model": "x"}), 404, "not served")
            assert_error(client.get("/-/routes"), 404, "Not Found")
            assert_error(client.get("/v1/completions"), 405, "Not Allowed")

    def test_uploads_and_the_web_page(self, pair):
        assert "default-src 'none'" in httpx.get(pair.url).headers["content-security-policy"]
        sent = {"file": ("年报.pdf", SAMPLE_PDF.read_bytes())}
        fields = {"max_tokens": 3, "read": "model"}
        with httpx.Client(base_url=pair.url, headers=AUTHORIZED, timeout=120) as client:
            assert client.get("/v1/parse").json()["max_body_mb"] == 2
            whole = client.post("/v1/parse", files=sent, data=fields).json()
            assert whole["source"] == "年报.pdf" and "millions of pages" in whole["markdown"]
            stream = client.post("/v1/parse?stream=true", files=sent, data=fields)
            outputs = [each for each in map(json.loads, events(stream.text)) if each["event"] == "output"]
            assert "".join(each["text"] for each in outputs) == whole["markdown"]
            assert_error(client.post("/v1/parse", files={"file": b"%PDF-1.7"}, data=fields), 400, "damaged")
            document = {"image_url": data_url(noise_image(40, 40))}
            reply = client.post("/v1/ocr", json={"document": document}).json()
            assert reply["pages"][0]["dimensions"]["width"] == 40
            file = client.post("/v1/files", files={"file": image_bytes(noise_image(40, 40))}).json()
            assert client.post("/v1/ocr", json={"document": {"file_id": file["id"]}}).json()["pages"]
            job = SubmittedJob(client, SAMPLE_PDF, "年报.pdf", **fields)
            assert job.result()["markdown"] == whole["markdown"]

    def test_a_body_is_refused_before_it_has_all_come(self, pair):
        assert status_of(begin(pair, 3 << 20)) == 413
        size = (2 << 20) + 1
        assert status_of(begin(pair, None, b"%x\r\n%s\r\n" % (size, b" " * size))) == 413
        assert status_of(begin(pair, 100, b"{")) == 408

    def test_queued_bytes_are_limited_over_all_replicas(self, pair):
        padding = {"user": "x" * 1_800_000}
        with send(pair, ENDLESS | padding):
            wait_until(lambda: sum(each(pair, "requests_running")))
            assert_error(post(pair, SHORT | padding), 429, "--max-queued-mb")
        wait_until(lambda: is_idle(pair))
        assert post(pair, SHORT | padding).status_code == 200

    def test_batches_fill_then_the_queue_does(self, pair):
        with ExitStack() as connections:
            for _ in range(MAX_QUEUE):
                connections.enter_context(send(pair, ENDLESS))
            wait_until(lambda: pair.metrics()["requests_relayed"] == MAX_QUEUE)
            wait_until(lambda: each(pair, "requests_running") == each(pair, "requests_waiting") == [ROWS] * 2)
            assert_error(post(pair, SHORT), 429, "--max-queue")
            assert httpx.get(f"{pair.url}/v1/models", headers=AUTHORIZED).status_code == 200
        wait_until(lambda: is_idle(pair))

    @pytest.mark.parametrize("stream", [True, False])
    def test_a_hang_up_aborts(self, pair, stream):
        before = sum(each(pair, "requests_total:aborted"))
        with send(pair, {**ENDLESS, "stream": stream}):
            wait_until(lambda: sum(each(pair, "requests_running")))
        wait_until(lambda: is_idle(pair))
        assert sum(each(pair, "requests_total:aborted")) == before + 1

    def test_ray_keeps_to_loopback(self, pair, scratch):
        assert_on_loopback(pair.process)
        # This is the process that would call the clouds' metadata addresses.
        assert not [member for member in tree(pair.process) if "dashboard.py" in title(member)]
        assert not list((scratch / "home").iterdir())

    def test_replicas_run_at_the_commands_priority(self, pair):
        own = psutil.Process(pair.process.pid).nice()
        assert [replica.nice() for replica in replica_processes(pair.process)] == [own, own]

    def test_the_key_goes_no_further_than_the_front(self, pair, scratch):
        files = [path for path in scratch.rglob("*") if path.is_file()]
        assert any(path.name == "gcs_server.out" for path in files)
        assert not [path for path in files if KEY.encode() in path.read_bytes()]
        assert not [member for member in tree(pair.process)[1:] if KEY in title(member)]

    def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(self, pair):
        with ExitStack() as stack:
            held = [[], []]
            for stream in (True, True, False, False):
                before = each(pair, "requests_running")
                connection = stack.enter_context(send(pair, {**ENDLESS, "stream": stream}))
                wait_until(lambda: sum(each(pair, "requests_running")) == sum(before) + 1)  # noqa: B023
                held[each(pair, "requests_running")[0] == before[0]].append(connection)
            assert list(map(len, held)) == [2, 2]
            aborted = each(pair, "requests_total:aborted")

            replica_processes(pair.process)[0].kill()
            # Not even the requests that arrive before Serve has noticed may fail.
            assert [post(pair, SHORT).status_code for _ in range(10)] == [200] * 10
            assert httpx.get(f"{pair.url}/health").status_code == 200
            wait_until(lambda: pair.metrics()["requests_relayed"] == 2)
            [survivor] = [rank for rank in (0, 1) if each(pair, "requests_running")[rank] == 2]
            assert each(pair, "requests_total:aborted")[survivor] == aborted[survivor]
            streamed, whole = map(response_of, held[1 - survivor])
        assert_error(whole, 503, "send it again")
        *chunks, last = map(json.loads, events(streamed.text))
        assert last["error"]["code"] == 503
        assert not any(chunk["choices"][0]["finish_reason"] for chunk in chunks)

        def both_serve():
            before = each(pair, "generation_tokens_total")
            with ThreadPoolExecutor() as pool:
                assert {reply.status_code for reply in pool.map(post, [pair] * 4, [SHORT] * 4)} == {200}
            return all(map(operator.gt, each(pair, "generation_tokens_total"), before))

        wait_until(lambda: pair.metrics()["replicas_running"] == 1)
        wait_until(lambda: pair.metrics()["replicas_running"] == 2, START_SECONDS)
        wait_until(both_serve)

    def test_kill_9_leaves_no_process(self, pair):
        with leaving_nothing(pair.process):
            pair.process.kill()


def test_a_text_model_gives_the_single_engines_tokens_and_sigterm_drains(text_model, env, tmp_path):
    flags = ("--drain-seconds", "10", "--trace", str(tmp_path / "trace.json"))
    with serving(text_model, *TWO, *flags, env=env) as server, leaving_nothing(server.process):
        messages = [user(random_text(20 + seed, seed)) for seed in range(12)]
        assert_same_as_one_engine(server, text_model, messages)

        body = json.dumps(SHORT).encode()
        with (
            begin(server, len(body), body[:-1]) as short,
            send(server, ENDLESS) as whole,
            send(server, {**ENDLESS, "stream": True}) as streamed,
        ):
            wait_until(lambda: sum(each(server, "requests_running")) == 2)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: not is_listening(server.port))
            short.sendall(body[-1:])
            assert response_of(short).json()["usage"]["completion_tokens"] == 3
            assert "shutting down" in json.loads(events(response_of(streamed).text)[-1])["error"]["message"]
            assert_error(response_of(whole), 503, "shutting down")
        assert server.process.wait(60) == 0
    assert all("deliver" in (tmp_path / f"trace.{rank}.json").read_text() for rank in (0, 1))


def test_four_cards_become_two_replicas_of_two_ranks(env, tmp_path):
    """On the stand-in. A replica that loses a rank ends, and comes back."""
    model = save_text_model(tmp_path, "qwen2", head_dim=64)
    cache = os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache"))
    env = {**env, "PYTHONPATH": STAND_IN, "XDG_CACHE_HOME": cache}
    flags = "--devices 0,1,2,3 --tp 2 --max-num-seqs 2 --no-drafts --no-self-check --dtype float16"
    with serving(model, *flags.split(), env=env) as server, leaving_nothing(server.process):
        followers = [rank for replica in replica_processes(server.process) for rank in replica.children()]
        cards = {follower.environ()["ASCEND_RT_VISIBLE_DEVICES"] for follower in followers}
        assert sorted(sorted(pair.split(",")) for pair in cards) == [["0", "1"], ["2", "3"]]
        greedy = {**SHORT, "temperature": 0}
        expected = post(server, greedy).raise_for_status().json()["choices"]
        followers[0].kill()
        wait_until(lambda: server.metrics()["replicas_running"] == 1)
        assert post(server, greedy).json()["choices"] == expected
        wait_until(lambda: server.metrics()["replicas_running"] == 2, START_SECONDS)
        server.process.kill()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def failure_of(*arguments, command=MMSERVE, env=None):
    words = [*command, "serve", *map(str, arguments), "--port", str(free_port())]
    result = subprocess.run(words, capture_output=True, text=True, timeout=120, env=env)
    assert result.returncode == 1 and "Traceback" not in result.stderr, result.stderr
    return result.stderr.splitlines()[-1]


def test_a_model_that_cannot_load_ends_the_command(text_model, env, tmp_path):
    broken = shutil.copytree(text_model, tmp_path / "broken")
    (broken / "config.json").unlink()
    words = [*MMSERVE, "serve", str(broken), *TWO, "--port", str(free_port())]
    seen = set()

    def has_ended():
        # Replicas that fail come and go within seconds, so no single look finds them all.
        seen.update((member, title(member)) for member in tree(process))
        return process.poll() is not None

    with open(tmp_path / "log", "w") as file, subprocess.Popen(words, stderr=file, env=env) as process:
        try:
            wait_until(has_ended, START_SECONDS)
        finally:
            process.kill()
    log = (tmp_path / "log").read_text()
    assert process.returncode == 1 and "Traceback" not in log, log
    assert (
        log.splitlines()[-1]
        == f"mmserve: {broken} has no config.json; pass a checkpoint in transformers' format"
    )
    assert any("raylet" in name for _, name in seen)
    assert_all_end({member for member, _ in seen})


def test_sigterm_during_the_load_ends_the_command_quietly(text_model, env, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(ENDLESS_READ)
    env = {**env, "PYTHONPATH": str(tmp_path), "ENDLESS_FILE": str(text_model / "config.json")}
    words = [*MMSERVE, "serve", str(text_model), *TWO, "--port", str(free_port())]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            wait_until((tmp_path / "reading").exists, START_SECONDS)
            with leaving_nothing(process):
                process.terminate()
                _, log = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 0 and "Traceback" not in log, log


def test_without_ray_one_engine_serves_and_replicas_name_the_extra(text_model):
    script = "import sys; sys.modules['ray'] = None; import mmserve.__main__"
    command = [sys.executable, "-c", script]
    assert ".[ray]" in failure_of(text_model, *TWO, command=command)
    with serving(text_model, *CPU, "--data-parallel-size", "1", command=command) as server:
        assert post(server, SHORT).status_code == 200
        assert len(tree(server.process)) == 1


def test_a_cluster_that_is_not_there_is_reported(text_model, env):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        assert "cannot be joined" in failure_of(text_model, "--ray-address", address, env=env)


class TestOnACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster(env, text_model, tmp_path_factory):
        """A cluster that runs the example's application, cut down to one CPU replica on loopback."""
        import yaml

        env = {**env, "RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        config = yaml.safe_load(EXAMPLE.read_text())
        port = free_port()
        config["http_options"].update(host="127.0.0.1", port=port)
        [application] = config["applications"]
        application["args"].update(model=str(text_model), replicas=1)
        application["args"]["engine"].update(device="cpu", max_num_seqs=2)
        application["deployments"][0]["num_replicas"] = 1
        # Leaves the cores free for the replicas of a second application.
        application["deployments"].append({"name": "Replica", "ray_actor_options": {"num_cpus": 0}})
        path = tmp_path_factory.mktemp("config") / "serve.yaml"
        path.write_text(yaml.safe_dump(config))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", CLUSTER], text=True, env=env, **pipes) as head:
            try:
                address = head.stdout.readline().strip()
                assert address.startswith("127.0.0.1:")
                deploy = ["run", str(path), "--address", address, "--non-blocking"]
                subprocess.run(
                    [sys.executable, "-c", SERVE_CLI, *deploy], env=env, check=True, timeout=START_SECONDS
                )
                example = Server(f"http://127.0.0.1:{port}", head, AUTHORIZED)
                wait_until(lambda: is_listening(port))
                health = partial(httpx.get, f"{example.url}/health", timeout=START_SECONDS)
                wait_until(lambda: health().status_code == 200, START_SECONDS)
                yield address, env, example
            finally:
                head.kill()

    def test_the_example_is_valid_and_serves(self, cluster):
        import yaml
        from ray.serve.schema import ServeDeploySchema

        ServeDeploySchema.model_validate(yaml.safe_load(EXAMPLE.read_text()))
        *_, example = cluster
        client = openai.OpenAI(base_url=f"{example.url}/v1", api_key=KEY)
        ask = partial(
            client.chat.completions.create,
            model="granite-docling",
            messages=[user("hi")],
            max_tokens=8,
            temperature=0,
        )
        streamed = "".join(chunk.choices[0].delta.content for chunk in ask(stream=True))
        assert streamed == ask().choices[0].message.content != ""
        assert_error(httpx.get(f"{example.url}/v1/models"), 401, "API key")
        for stream in (True, False):
            with send(example, {**ENDLESS, "stream": stream}):
                wait_until(lambda: example.metrics()["requests_running:0"])
            wait_until(lambda: is_idle(example))
        assert example.metrics()["requests_total:aborted:0"] == 2
        assert_on_loopback(example.process)

    @pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
    def test_a_command_that_joins_removes_only_its_own_application(self, cluster, text_model, ending):
        address, env, example = cluster
        theirs = set(replica_processes(example.process))
        with serving(text_model, *CPU, "--ray-address", address, env=env) as server:
            assert post(server, SHORT).status_code == 200
            assert len(set(replica_processes(example.process)) - theirs) == 1
            assert httpx.get(f"{example.url}/-/routes").json() == {"/": "mmserve"}
            server.process.send_signal(ending)
            assert server.process.wait(60) == (0 if ending == signal.SIGTERM else -ending)
        wait_until(lambda: set(replica_processes(example.process)) == theirs)
        listing = [sys.executable, "-c", APPLICATIONS, address]
        listed = subprocess.check_output(listing, env=env, text=True, timeout=START_SECONDS)
        assert "applications: mmserve\n" in listed
        assert post(example, SHORT).status_code == 200


@pytest.mark.parametrize(
    ("settings", "count", "machines", "options", "memory_share"),
    [
        ({}, 8, [{"NPU": 8}], {"resources": {"NPU": 1}}, 1),
        ({}, 2, [{"NPU": 8}], {"resources": {"NPU": 1}}, 1),
        ({"device": "ascend"}, 32, [{"NPU": 8}] * 2, {"resources": {"NPU": 0.5}}, 0.5),
        ({}, 3, [{"GPU": 1}], {"num_gpus": 0.3333}, 0.3333),
        ({}, 3, [{"GPU": 2}], {"num_gpus": 0.5}, 0.5),
        ({"memory_share": 0.2}, 2, [{"GPU": 1}], {"num_gpus": 0.5}, 0.2),
        ({"tensor_parallel_size": 4}, 2, [{"NPU": 8}], {"resources": {"NPU": 4}}, 1),
        ({"device": "cpu"}, 3, [{"CPU": 8, "GPU": 1}], {"num_cpus": 2}, 1),
        ({}, 3, [{"CPU": 8}, {"CPU": 4}], {"num_cpus": 4}, 1),
        ({}, 3, [{"CPU": 2}], {"num_cpus": 0}, 1),
    ],
)
def test_what_a_replica_asks_for(settings, count, machines, options, memory_share):
    placement = place(EngineConfig(**settings), count, machines)
    assert placement.actor_options == {"num_cpus": 0, **options}
    assert placement.engine_config.memory_share == memory_share


@pytest.mark.parametrize(
    ("settings", "machines", "words"),
    [
        ({"tensor_parallel_size": 2}, [{"NPU": 2}], "whole cards"),
        ({"tensor_parallel_size": 4}, [{"NPU": 6}, {"NPU": 2}], "hold 1, not 2"),
        ({"device": "cuda"}, [{"NPU": 8}], "no GPU"),
        ({"device": "npu:1"}, [{"NPU": 8}], "--devices"),
    ],
)
def test_replicas_that_cannot_be_placed_are_refused(settings, machines, words):
    with pytest.raises(LoadError, match=words):
        place(EngineConfig(**settings), 2, machines)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ({"server": {"api_key": "k"}}, "MMSERVE_API_KEY"),
        ({"allow_no_key": "false"}, "true or false"),
        ({"engine": {"rows": 1}}, "rows"),
        ({"replicas": 0}, "above 0"),
        ({"modle": "x"}, "modle"),
    ],
)
def test_the_builder_refuses_bad_arguments(args, words):
    from mmserve.server.replicas.application import build

    with pytest.raises(LoadError, match=words):
        build({"model": "x", "replicas": 1, **args})


async def test_a_router_on_a_machine_without_the_key_does_not_start(monkeypatch):
    from mmserve.server.replicas import application

    monkeypatch.delenv("MMSERVE_API_KEY", raising=False)
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    monkeypatch.setattr(application, "confine_replica_port", lambda: None)
    router = object.__new__(application.Router)
    with pytest.raises(LoadError, match="no API key"):
        await router.__init__(None, ServerConfig(), allow_no_key=False)
    await router.__init__(None, ServerConfig(), allow_no_key=True)
    router._watching.cancel()
    assert router.__serve_build_asgi_app__().user_middleware == []
