"""The whole decode step in C, against the portable back end, on every instruction set here."""

import asyncio

import pytest
import torch

from mmserve import Engine
from mmserve.backends.cpu.layers import Products
from mmserve.models.decoder import Decoder
from mmserve.scheduling.widths import StepCost
from tests.support.checkpoints import save_text_model
from tests.support.hybrid import HYBRID
from tests.support.samples import random_text, user

ODD = {"hidden_size": 42, "intermediate_size": 67, "num_attention_heads": 6, "head_dim": 10}
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "dtype": torch.bfloat16}),
    "norms on q and k": ("qwen3", {"dtype": torch.float16}),
    "DeltaNet": ("qwen3_5_text", {**HYBRID, "dtype": torch.bfloat16}),
    "float32": ("qwen2", {"tie_word_embeddings": True}),
}
OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": -1.5, "frequency_penalty": 0.3},
    {"temperature": 0, "logit_bias": {7: 9, 8: 9}, "no_repeat_ngram_size": 3},
    {"temperature": 0.8},
    {"temperature": 1.5, "top_k": 5},
    {"temperature": 1, "top_p": 0.6},
    {"temperature": 1, "top_p": 0},
    {"temperature": 2, "top_k": 30, "top_p": 0.8, "min_p": 0.2, "frequency_penalty": 0.5},
]


async def ask_all(folder, **settings):
    """Eight rows that end at different times. The longest prompt's reply crosses into a second block."""
    async with Engine(folder, **settings) as engine:
        calls = [
            engine.chat(
                [user(random_text(15 * index + 1, index))],
                **{"max_tokens": 12 + 3 * index, "ignore_eos": True, "logprobs": True, "seed": index}
                | options,
            )
            for index, options in enumerate(OPTIONS)
        ]
        return await asyncio.gather(*calls)


def logprobs(replies):
    return [item.logprob for reply in replies for item in reply.logprobs]


@pytest.fixture(scope="module", params=MODELS)
async def model(request, tmp_path_factory):
    model_type, overrides = MODELS[request.param]
    folder = save_text_model(tmp_path_factory.mktemp("odd"), model_type, **ODD, **overrides)
    return folder, await ask_all(folder, device="portable", drafts=False)


async def test_tokens_and_logprobs(library, model, monkeypatch):
    folder, expected = model
    monkeypatch.setattr(StepCost, "seconds", lambda self, width: 1 + 0.001 * width)  # so that it drafts
    layer_by_layer = Decoder.__call__

    def prefill_only(decoder, x, positions, batch, cache):
        assert not batch.is_decode
        return layer_by_layer(decoder, x, positions, batch, cache)

    monkeypatch.setattr(Decoder, "__call__", prefill_only)
    replies = await ask_all(folder, device="cpu")
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    # DeltaNet needs this much: C adds a prompt token by token, and torch a chunk at a time.
    assert logprobs(replies) == pytest.approx(logprobs(expected), abs=5e-4)


@pytest.mark.parametrize("model", ["biases"], indirect=True)
@pytest.mark.parametrize(
    ("setting", "value"), [("quantization", "int8"), ("dtype", "bfloat16"), ("dtype", "float16")]
)
async def test_rounded_products_stay_close(library, model, setting, value):
    async def scores(**settings):
        async with Engine(model[0], **settings) as engine:
            # The bias keeps both on one path; log-probabilities are taken before it.
            options = {"max_tokens": 30, "temperature": 0, "logit_bias": {7: 100}, "logprobs": True}
            return logprobs([await engine.chat([user(random_text(40))], **options)])

    pairs = zip(await scores(device="cpu", **{setting: value}), await scores(device="portable"), strict=True)
    error = max(abs(ours - exact) for ours, exact in pairs)
    assert error < 0.25
    assert (error > 1e-3) == Products(value).are_in(library)
