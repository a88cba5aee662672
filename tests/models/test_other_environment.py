"""The engine in the environment of MMSERVE_TEST_PYTHON, against this environment's transformers.

The engine takes only configs and tokenizers from transformers, so it works on releases whose own models and
image processors are no use as an oracle. Both environments need the same release of Pillow.
"""

import json
import subprocess
import sys

import pytest

from tests.support.checkpoints import save_idefics3, save_text_model
from tests.support.families import BUILDERS
from tests.support.family_oracles import open_oracle
from tests.support.oracle import Oracle
from tests.support.samples import CODE_LINE, REAL_MODEL, code_tile, data_url, noise_image, user, wire_user
from tests.support.servers import PYTHON

pytestmark = pytest.mark.skipif(sys.executable == PYTHON, reason="MMSERVE_TEST_PYTHON names no other Python")

NUM_TOKENS = 32
ANSWER_ALL = f"""
import json, sys, mmserve

for line in sys.stdin:
    model, message, image_options = json.loads(line)
    with mmserve.BlockingEngine(model, device="cpu") as engine:
        options = dict(temperature=0, ignore_eos=True, mm_processor_kwargs=image_options)
        print(engine.chat([message], max_tokens={NUM_TOKENS}, **options).token_ids, flush=True)
"""


@pytest.fixture(scope="module")
def answer():
    """One process answers every test, since importing torch takes longer than any of them."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([PYTHON, "-c", ANSWER_ALL], text=True, **pipes) as process:

        def answer(model, message, **image_options):
            print(json.dumps([str(model), message, image_options]), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield answer


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_text_models(answer, tmp_path, name):
    oracle = Oracle(save_text_model(tmp_path, name))
    _, expected, _ = oracle.generate([user("the quick brown fox")], NUM_TOKENS)
    assert answer(tmp_path, user("the quick brown fox")) == expected


@pytest.mark.parametrize("name", ["idefics3", *BUILDERS])
def test_vision_models(answer, tmp_path, name):
    oracle = open_oracle(BUILDERS[name](tmp_path)) if name in BUILDERS else Oracle(save_idefics3(tmp_path))
    image = noise_image(50, 90)
    _, expected, _ = oracle.generate([user(image, "a tall page")], NUM_TOKENS)
    assert answer(tmp_path, wire_user(data_url(image), "a tall page")) == expected


def test_one_tile_of_the_real_model(answer):
    oracle = Oracle(REAL_MODEL)
    prompt = "Convert code to text."
    _, expected, _ = oracle.generate([user(code_tile(), prompt)], NUM_TOKENS, do_image_splitting=False)
    assert CODE_LINE in oracle.tokenizer.decode(expected)
    tokens = answer(REAL_MODEL, wire_user(data_url(code_tile()), prompt), do_image_splitting=False)
    assert tokens == expected
