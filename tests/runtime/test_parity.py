"""Logits and greedy tokens equal transformers', however the work is batched, chunked or preempted."""

import asyncio

import pytest
import torch

from mmserve import Engine
from tests.support.checkpoints import save_text_model
from tests.support.oracle import Oracle, assert_matches
from tests.support.samples import noise_image, random_text, user

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TEXT_MODELS = {
    "llama with biases": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3_ROPE},
    ),
    "llama in bfloat16": ("llama", {"dtype": torch.bfloat16, "tie_word_embeddings": True}),
    "qwen2 in shards": (
        "qwen2",
        {"shard_size": "40KB", "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
    ),
    "qwen3": ("qwen3", {"head_dim": 16}),
}
CONVERSATIONS = [
    [user("just text")],
    [user(noise_image(50, 90), "a tall page")],
    [user("text first", noise_image(200, 31, seed=1))],
    [user(noise_image(64, 64, seed=2), "against", noise_image(10, 70, seed=3), "which?")],
    [
        {"role": "system", "content": "Be brief."},
        user(noise_image(40, 30, seed=4), "one"),
        {"role": "assistant", "content": "the dog"},
        user(noise_image(33, 47, seed=5), "two"),
    ],
    [user(random_text(150))],
]


@pytest.mark.parametrize("device", ["cpu", "portable"])
@pytest.mark.parametrize("name", TEXT_MODELS)
async def test_text_models(tmp_path, name, device):
    model_type, overrides = TEXT_MODELS[name]
    oracle = Oracle(save_text_model(tmp_path, model_type, **overrides))
    async with Engine(tmp_path, device=device, max_num_batched_tokens=50) as engine:
        chats = [[user(random_text(length, seed=length))] for length in (1, 40, 130)]
        await asyncio.gather(*(assert_matches(engine, oracle, chat) for chat in chats))


@pytest.mark.parametrize("device", ["cpu", "portable"])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("chunk", [7, 512])
async def test_batched_images_and_turns(tiny_vlm, oracle, device, overlap, chunk):
    async with Engine(
        tiny_vlm, device=device, overlap=overlap, max_num_batched_tokens=chunk, max_num_seqs=4
    ) as engine:
        await asyncio.gather(*(assert_matches(engine, oracle, chat) for chat in CONVERSATIONS))


@pytest.mark.parametrize("overlap", [False, True])
async def test_preemption(tiny_vlm, oracle, overlap):
    async with Engine(
        tiny_vlm, device="cpu", overlap=overlap, max_model_len=320, kv_cache_tokens=384
    ) as engine:
        chats = [[user(noise_image(20, 70, seed), "read")] for seed in range(3)]
        await asyncio.gather(*(assert_matches(engine, oracle, chat, count=200) for chat in chats))
        registry = engine._frontend.metrics.registry
        assert registry.get_sample_value("mmserve_preemptions_total") > 0
        assert registry.get_sample_value("mmserve_kv_cache_usage_ratio") == 0


@pytest.mark.parametrize("size", [(1, 1), (500, 2), (5, 400), (96, 96), (97, 65), (31, 33)])
async def test_image_sizes(engine, oracle, size):
    await assert_matches(engine, oracle, [user(noise_image(*size), "read")], count=3)


@pytest.mark.parametrize(
    "options", [{"do_image_splitting": False}, {"size": {"longest_edge": 50}}, {"do_resize": False}]
)
async def test_preprocessing_overrides(engine, oracle, options):
    await assert_matches(engine, oracle, [user(noise_image(60, 45), "read")], count=3, **options)


async def test_bfloat16_stays_close(tiny_vlm, oracle):
    async with Engine(tiny_vlm, device="cpu", dtype="bfloat16") as engine:
        await assert_matches(engine, oracle, CONVERSATIONS[1], count=1, tolerance=0.2)
