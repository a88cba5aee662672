"""Drafts change the number of steps, and nothing else."""

import asyncio
import math

import pytest

from mmserve import Engine
from mmserve.documents.source.text_layer import predicted_text
from mmserve.frontend.drafting import DrafterFactory
from mmserve.request import Options, PredictedContent
from mmserve.runtime.protocol import Prompt
from mmserve.scheduling.widths import StepCost
from tests.support.checkpoints import tiny_tokenizer
from tests.support.samples import noise_image, random_text, user

CHAT = [user(noise_image(40, 20), "the fox")]


def prediction(text):
    return {"type": "content", "content": text}


@pytest.fixture(autouse=True)
def cheap_width(monkeypatch):
    """Real timings would make the widths differ from run to run."""
    monkeypatch.setattr(StepCost, "seconds", lambda self, width: 1 + 0.01 * width)


@pytest.fixture(scope="module", params=["cpu", "portable"])
async def engines(tiny_vlm, request):
    async with (
        Engine(tiny_vlm, device=request.param, overlap=True) as on,
        Engine(tiny_vlm, device=request.param, drafts=False) as off,
    ):
        yield on, off


@pytest.fixture(scope="module")
def letters(oracle):
    """A bias towards tokens that survive being written out as a prediction and read back."""
    return dict.fromkeys(oracle.tokenizer.convert_tokens_to_ids(list("ABCDEF")), 30)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 0, "presence_penalty": 1.0, "frequency_penalty": 0.2, "repetition_penalty": 1.02},
        {"temperature": 0, "no_repeat_ngram_size": 3},
        {"temperature": 0, "logprobs": True, "top_logprobs": 2},
        {"temperature": 1.5, "seed": 5, "top_p": 0.9, "frequency_penalty": 0.1},
    ],
)
async def test_same_output(engines, letters, options):
    on, off = engines
    options = {**options, "logit_bias": letters, "max_tokens": 70}
    plain = await off.chat(CHAT, **options)
    text = plain.text
    guesses = [text, text[:20] + "XYZ" + text[30:], text[::-1], "A" * 200, "<image><|im_end|>\ud800" * 9, ""]
    replies = await asyncio.gather(
        *(on.chat(CHAT, **options, prediction=prediction(guess)) for guess in guesses)
    )
    for reply in replies:
        assert (reply.token_ids, reply.text) == (plain.token_ids, text)
        values = [item.logprob for item in reply.logprobs or ()]
        assert values == pytest.approx([item.logprob for item in plain.logprobs or ()], abs=1e-4)
    exact, edited, *_, empty = (reply.usage for reply in replies)
    assert exact.accepted_prediction_tokens > 45
    assert edited.rejected_prediction_tokens > 0
    assert exact.prompt_tokens == plain.usage.prompt_tokens
    assert empty.accepted_prediction_tokens == empty.rejected_prediction_tokens == 0


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0, "frequency_penalty": 0.2, "no_repeat_ngram_size": 3},
        {"temperature": 1.5, "seed": 5},
        {"temperature": 0, "guided_regex": "ABCDEFABC[A-F]{9}FED"},
    ],
)
async def test_drafted_and_forced_tokens_have_the_logprobs_of_transformers(engines, letters, oracle, options):
    options = {**options, "logit_bias": letters, "max_tokens": 20}
    plain = await engines[1].chat(CHAT, **options, logprobs=True)
    drafted = await engines[0].chat(CHAT, **options, logprobs=True, prediction=prediction(plain.text))
    tokens = plain.token_ids
    *_, logits = oracle.generate(CHAT, len(tokens), lambda _, __, output: tokens[len(output)])
    expected = [row.log_softmax(-1)[token].item() for row, token in zip(logits, tokens, strict=True)]
    assert drafted.usage.accepted_prediction_tokens > 0
    for reply in (plain, drafted):
        assert [item.logprob for item in reply.logprobs] == pytest.approx(expected, abs=2e-4)


async def test_a_reply_ends_inside_a_draft_where_it_would_without(engines, letters, oracle):
    on, off = engines
    options = {"temperature": 2.0, "seed": 1, "logit_bias": letters}
    whole = await off.chat(CHAT, **options, max_tokens=60)
    stop_id = whole.token_ids[30]
    endings = [
        *({"max_tokens": count} for count in range(20, 29)),
        {"stop": whole.text[33:39]},
        {"stop_token_ids": [stop_id], "min_tokens": 27},
    ]
    for ending in endings:
        drafted = await on.chat(CHAT, **options, **ending, prediction=prediction(whole.text))
        plain = await off.chat(CHAT, **options, **ending)
        assert drafted.usage.accepted_prediction_tokens > 0
        assert (drafted.token_ids, drafted.text, drafted.finish_reason) == (
            plain.token_ids,
            plain.text,
            plain.finish_reason,
        )


def tokens_per_step(output, predicted):
    tokenizer = tiny_tokenizer(["<text>", "</text>"]).backend_tokenizer
    options = Options(prediction=PredictedContent("content", predicted))
    factory = DrafterFactory(tokenizer, 999, 4096)
    drafter = factory.create(Prompt([]), factory.predict(options))
    tokens = tokenizer.encode(output).ids
    done = 0
    steps = 0
    while done < len(tokens):
        draft = [guess.token for guess in drafter.draft(tokens[:done], 7)]
        done += 1 + max(
            count for count in range(len(draft) + 1) if draft[:count] == tokens[done : done + count]
        )
        steps += 1
    return len(tokens) / steps


def test_the_drafter_follows_reordered_paragraphs_and_learns_markup():
    paragraphs = [" ".join(random_text(120, seed).split()) for seed in range(8)]
    page = "".join(f"<text><loc_{n}><loc_{9 - n}>{text}</text>\n" for n, text in enumerate(paragraphs))
    assert tokens_per_step(page, "\n".join(paragraphs[4:] + paragraphs[:4])) > 5
    alone = tokens_per_step(page, "")
    assert 1.1 < alone < 1.5
    assert math.isclose(tokens_per_step(page, random_text(900, seed=99)), alone, rel_tol=0.1)


def test_what_doctags_fixes_of_a_box_is_drafted_from_the_first_box_on():
    tokenizer = tiny_tokenizer(["<doctag>", "<text>", "</text>", "<picture>"]).backend_tokenizer
    drafter = DrafterFactory(tokenizer, 999, 4096).create(Prompt([]), None)

    def drafted(text):
        tokens = tokenizer.encode(text).ids
        draft = drafter.draft(tokens, 7)
        return tokenizer.decode([guess.token for guess in draft if guess.chance > 0.5])

    assert drafted("<doctag>") == ""
    assert drafted(reply := "<doctag><text>") == "<loc_"
    assert drafted(reply := reply + "<loc_123") == "><loc_"
    assert drafted(reply + "><loc_4><loc_5><loc_6>the</text><picture>") == "<loc_"


def test_text_layer_becomes_paragraphs():
    raw = (
        "Results\r\nThe ﬁrst line of this para\ufffegraph runs on to a hyphen-\r\n"
        "ated word, and past the end of the line to meet with\r\nMr Smith.\r\n \r\n• A point\r\n"
    )
    assert predicted_text(raw) == (
        "Results\nThe first line of this paragraph runs on to a hyphenated word, "
        "and past the end of the line to meet with Mr Smith.\n• A point"
    )
    assert predicted_text(" \r\n") == ""
