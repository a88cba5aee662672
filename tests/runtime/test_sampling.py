"""Every sampling option has its effect, row by row, judged against transformers' logits and processors."""

import asyncio
from collections import Counter
from functools import partial

import pytest
import torch
import transformers

from mmserve import Engine
from tests.support.samples import noise_image, user

CHAT = [user(noise_image(40, 20), "the fox")]
GREEDY_OPTIONS = [
    {},
    {"repetition_penalty": 1.7},
    {"repetition_penalty": 0.6},
    {"presence_penalty": -1.5},
    {"frequency_penalty": 0.7, "presence_penalty": -2},
    {"logit_bias": {"7": 3.5, "90": -100, "150": 4}},
    {"logit_bias": {"7": 20, "8": 20, "9": 20}, "no_repeat_ngram_size": 3},
    {"no_repeat_ngram_size": 1},
    {"logit_bias": {"7": 9}, "repetition_penalty": 1.3, "frequency_penalty": 0.05, "no_repeat_ngram_size": 4},
]


def chooser(options):
    def choose(logits, prompt, output):
        for token, bias in options.get("logit_bias", {}).items():
            logits[int(token)] += bias
        repetition = transformers.RepetitionPenaltyLogitsProcessor(options.get("repetition_penalty", 1.0))
        logits = repetition(torch.tensor([prompt + output]), logits[None])
        for token, count in Counter(output).items():
            logits[0, token] -= options.get("presence_penalty", 0) + count * options.get(
                "frequency_penalty", 0
            )
        if (size := options.get("no_repeat_ngram_size")) and output:
            logits = transformers.NoRepeatNGramLogitsProcessor(size)(torch.tensor([output]), logits)
        return int(logits.argmax())

    return choose


@pytest.fixture(scope="module")
def expected(oracle):
    # Long enough for the unigram bans to outgrow their place in the staged step.
    outputs = [oracle.generate(CHAT, 100, chooser(options))[1] for options in GREEDY_OPTIONS]
    assert len(set(map(tuple, outputs))) == len(outputs), "an option has no effect on this model"
    return outputs


@pytest.mark.parametrize(
    "settings",
    [
        {"overlap": False},
        {"overlap": True},
        {"overlap": True, "drafts": False},
        {"overlap": True, "device": "portable", "max_model_len": 200, "kv_cache_tokens": 320},
    ],
    ids=["serial", "overlapped", "launched before the commit", "preempted"],
)
async def test_penalties_bias_and_bans_differ_by_row(tiny_vlm, expected, settings):
    async with Engine(tiny_vlm, **{"device": "cpu", "max_num_seqs": 5, **settings}) as engine:
        calls = [
            engine.chat(CHAT, temperature=0, max_tokens=100, ignore_eos=True, **each)
            for each in GREEDY_OPTIONS
        ]
        assert [reply.token_ids for reply in await asyncio.gather(*calls)] == expected
        preemptions = engine._frontend.metrics.registry.get_sample_value("mmserve_preemptions_total")
        assert bool(preemptions) == ("kv_cache_tokens" in settings)


@pytest.mark.parametrize(
    "options",
    [{"temperature": 0, "top_p": 0.8, "top_k": 20}, {"temperature": 2, "top_k": 1}, {"top_p": 1e-5}],
)
async def test_greedy_whatever_else_is_sent(engine, expected, options):
    assert (await engine.chat(CHAT, max_tokens=20, ignore_eos=True, **options)).token_ids == expected[0][:20]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"temperature": 0.4}, []),
        ({"temperature": 1.5, "top_k": 4}, [transformers.TopKLogitsWarper(4)]),
        ({"temperature": 0.7, "top_p": 0.4}, [transformers.TopPLogitsWarper(0.4)]),
        ({"temperature": 1.0, "min_p": 0.4}, [transformers.MinPLogitsWarper(0.4)]),
        (
            {"temperature": 1.0, "top_k": 10, "top_p": 0.6},
            [transformers.TopKLogitsWarper(10), transformers.TopPLogitsWarper(0.6)],
        ),
    ],
)
async def test_sampled_tokens_follow_the_filtered_distribution(engine, oracle, options, warpers):
    chat = [user("the dog")]
    draws = 600
    scores = oracle.generate(chat, 1)[2] / options["temperature"]
    probabilities = transformers.LogitsProcessorList(warpers)(None, scores).softmax(-1)[0]
    replies = await asyncio.gather(
        *(engine.chat(chat, max_tokens=1, seed=seed, **options) for seed in range(draws))
    )
    counts = torch.bincount(
        torch.tensor([reply.token_ids[0] for reply in replies]), minlength=len(probabilities)
    )
    assert not counts[probabilities == 0].any()
    deviation = (draws * probabilities * (1 - probabilities)).sqrt()
    assert ((counts - draws * probabilities).abs() <= 4 * deviation + 2).all()


async def test_a_seed_gives_the_same_tokens_in_any_company(engine, expected):
    def sample(**options):
        return engine.chat(CHAT, max_tokens=20, ignore_eos=True, **options)

    alone = await sample(seed=-3)
    replies = await asyncio.gather(
        sample(), sample(temperature=0), sample(seed=-3), sample(seed=4, top_k=5), sample()
    )
    unseeded, greedy, again, other, unseeded_too = (reply.token_ids for reply in replies)
    assert again == alone.token_ids != other
    assert greedy == expected[0][:20]
    assert unseeded != unseeded_too


async def test_eos_ignore_eos_and_min_tokens(engine, oracle):
    eos = oracle.tokenizer.eos_token_id
    options = {"temperature": 0, "max_tokens": 9, "logit_bias": {eos: 100}}
    stopped = await engine.chat(CHAT, **options)
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([eos], "", "stop")
    ignored = await engine.chat(CHAT, **options, ignore_eos=True)
    assert (ignored.token_ids, ignored.finish_reason) == ([eos] * 9, "length")
    assert (await engine.chat(CHAT, **options, min_tokens=5)).token_ids.index(eos) == 5


async def test_stop_token_ids(engine, expected):
    stop = expected[0][6]
    reply = await engine.chat(CHAT, temperature=0, stop_token_ids=[stop])
    assert (reply.token_ids, reply.finish_reason) == (expected[0][: expected[0].index(stop) + 1], "stop")


async def test_a_row_that_ran_past_its_end_leaves_no_trace(tiny_vlm, oracle, expected):
    """With no drafts, a step is launched before the one that ends the reply has been read."""
    eos = oracle.tokenizer.eos_token_id
    stop = expected[0][6]
    async with Engine(tiny_vlm, device="cpu", overlap=True, drafts=False, max_num_seqs=1) as engine:
        ask = partial(engine.chat, CHAT, temperature=0, max_tokens=30)
        stopped, next_in_row, held_back = await asyncio.gather(
            ask(stop_token_ids=[stop], presence_penalty=1e-6),
            ask(ignore_eos=True, **GREEDY_OPTIONS[4]),
            ask(logit_bias={eos: 100}, min_tokens=5),
        )
    assert stopped.token_ids == expected[0][: expected[0].index(stop) + 1]
    assert next_in_row.token_ids == expected[4][:30]
    assert held_back.token_ids.index(eos) == 5
