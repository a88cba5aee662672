"""Each document model, from its published layout, against transformers."""

import asyncio
from itertools import accumulate
from unittest.mock import Mock, create_autospec

import httpx
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from mmserve import Engine, InvalidRequest
from mmserve.backends import create_backend
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.config import EngineConfig
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.decoder import Decoder
from mmserve.models.families import load_model
from mmserve.models.reference import Reference
from mmserve.runtime.protocol import Prompt
from mmserve.scheduling.widths import StepCost
from mmserve_vision.encoder import Encoder
from tests.backends.npu.parity import assert_close
from tests.support.checkpoints import save_idefics3
from tests.support.families import BUILDERS, save_mineru2
from tests.support.family_oracles import MINERU2_SYSTEM, assert_same_pixels, open_oracle
from tests.support.oracle import assert_matches
from tests.support.prompts import build_prompt
from tests.support.samples import data_url, noise_image, random_text, user, wire_user
from tests.support.servers import serving

MROPE_FAMILIES = ["qwen2_vl", "qwen2_5_vl", "paddleocr_vl", "qwen3_5", "glm_ocr"]
WHOLE_IMAGE_FAMILIES = [*MROPE_FAMILIES, "lighton_ocr"]
PUBLISHED_HEADS = {
    **{name: {"head_dim": 128} for name in ("paddleocr_vl", "glm_ocr", "lighton_ocr")},
    "qwen3_5": {"head_dim": 256, "linear_key_head_dim": 128, "linear_value_head_dim": 128},
}
CONVERSATIONS = [
    [user("just text")],
    [user(noise_image(50, 90), "a tall page")],
    [user("text first", noise_image(200, 31, seed=1), "and after")],
    [user(noise_image(64, 64, seed=2), "against", noise_image(10, 70, seed=3), "which?")],
    [user(noise_image(9, 5, seed=6), noise_image(17, 30, seed=7), "side by side")],
    [
        {"role": "system", "content": "Be brief."},
        user(noise_image(40, 30, seed=4), "one"),
        {"role": "assistant", "content": "the dog"},
        user(noise_image(33, 47, seed=5), "two"),
    ],
    [user(random_text(150))],
]
# As many short sides as long ones.
SIDES = st.floats(0, 11).map(lambda power: int(2**power))


class Bench:
    """A checkpoint's prompt builder and encoder, without the engine around them."""

    def __init__(self, folder):
        self.folder = folder
        self.backend = create_backend(EngineConfig(device="cpu"))
        self.model = load_model(Checkpoint(str(folder)), self.backend)

    def prompt(self, messages):
        return build_prompt(self.model, messages)

    def text(self, messages):
        """The prompt, with a star for each run of embeddings."""
        prompt = self.prompt(messages)
        tokens = np.array(prompt.tokens)
        tokens[prompt.image_indices] = self.model.tokenizer.convert_tokens_to_ids("*")
        repeats = prompt.image_indices[1:][np.diff(prompt.image_indices) == 1]
        return self.model.tokenizer.decode(np.delete(tokens, repeats).tolist())

    @torch.inference_mode()
    def embeddings(self, prompt):
        encoder = Encoder(self.model.tower, self.backend, self.backend.tuning.slices)
        encoder.add(0, prompt.images, rank=(0, 0))
        while encoder.can_launch():
            encoder.launch_slice()
        [(_, result)] = encoder.collect()
        return result


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    builders = {**BUILDERS, "idefics3": save_idefics3}
    return {name: Bench(save(tmp_path_factory.mktemp(name))) for name, save in builders.items()}


@pytest.fixture(scope="module")
def oracles(benches):
    return {name: open_oracle(benches[name].folder) for name in BUILDERS}


@pytest.mark.parametrize(("device", "chunk"), [("cpu", 7), ("portable", 512)])
@pytest.mark.parametrize("name", BUILDERS)
async def test_mixed_batches_and_chunks(benches, oracles, name, device, chunk):
    async with Engine(
        benches[name].folder, device=device, overlap=True, max_num_batched_tokens=chunk, max_num_seqs=4
    ) as engine:
        await asyncio.gather(*(assert_matches(engine, oracles[name], chat, 8) for chat in CONVERSATIONS))


@pytest.mark.parametrize("name", BUILDERS)
async def test_published_head_sizes(tmp_path, name):
    """Also wide enough for the CPU's packed kernels, which tiny matrices do without."""
    width = 4 * {"mineru2_qwen": 72, "paddleocr_vl": 72, "qwen2_vl": 80, "qwen2_5_vl": 80}.get(name, 64)
    vision = {
        "embed_dim" if name == "qwen2_vl" else "hidden_size": width,
        "num_heads" if name.startswith(("qwen", "glm")) else "num_attention_heads": 4,
        "intermediate_size": 300,
    }
    text = PUBLISHED_HEADS.get(name, {"hidden_size": 256})
    oracle = open_oracle(BUILDERS[name](tmp_path, vision, **text))
    async with Engine(tmp_path, device="cpu", max_num_seqs=1) as engine:
        await assert_matches(engine, oracle, CONVERSATIONS[3], count=3)


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.slow
async def test_preemption(benches, oracles, name):
    chats = [
        [{"role": "system", "content": "Hi"}, user(noise_image(12, 28, seed), "read")] for seed in range(3)
    ]
    async with Engine(benches[name].folder, device="cpu", max_model_len=384, kv_cache_tokens=512) as engine:
        await asyncio.gather(*(assert_matches(engine, oracles[name], chat, count=230) for chat in chats))
        assert engine._frontend.metrics.registry.get_sample_value("mmserve_preemptions_total") > 0


@pytest.mark.parametrize("name", BUILDERS)
async def test_bfloat16_and_float16_stay_close(benches, oracles, name):
    for dtype in ("bfloat16", "float16"):
        async with Engine(benches[name].folder, device="cpu", dtype=dtype, max_num_seqs=1) as engine:
            await assert_close(engine, oracles[name], CONVERSATIONS[1], count=1, dtype=dtype)


@pytest.mark.parametrize("name", ["qwen3_5", "glm_ocr", "lighton_ocr"])
async def test_drafts_after_images_in_the_compiled_step(benches, oracles, name, monkeypatch):
    monkeypatch.setattr(StepCost, "seconds", lambda self, width: 1 + 0.001 * width)  # so that it drafts
    layer_by_layer = create_autospec(Decoder.__call__, side_effect=Decoder.__call__)
    monkeypatch.setattr(Decoder, "__call__", layer_by_layer)
    oracle = oracles[name]
    # A bias towards tokens that survive being written out as a prediction and read back.
    letters = torch.tensor(oracle.tokenizer.convert_tokens_to_ids(list("ABCDEF")))

    async def check(chat):
        _, tokens, logits = oracle.generate(chat, 30, lambda row, *_: letters[row[letters].argmax()].item())
        text = oracle.tokenizer.decode(tokens)
        reply = await engine.chat(
            chat,
            max_tokens=30,
            temperature=0,
            logprobs=True,
            logit_bias=dict.fromkeys(letters.tolist(), 30),
            prediction={"type": "content", "content": text[:12] + "XY" + text[14:]},
        )
        assert reply.token_ids == tokens
        expected = logits.log_softmax(-1)[range(30), tokens].tolist()
        assert [step.logprob for step in reply.logprobs] == pytest.approx(expected, abs=2e-4)
        return reply.usage

    async with Engine(benches[name].folder, device="cpu", max_num_seqs=2) as engine:
        usages = await asyncio.gather(*map(check, CONVERSATIONS[1:4]))
    ran_in_torch = any(call.args[3].is_decode for call in layer_by_layer.call_args_list)
    assert ran_in_torch != isinstance(benches[name].backend, CpuBackend)
    assert any(usage.accepted_prediction_tokens and usage.rejected_prediction_tokens for usage in usages)


@pytest.mark.parametrize("name", [*WHOLE_IMAGE_FAMILIES, "internvl", "idefics3"])
def test_the_reference_that_doctor_uses_makes_the_same_prompt(benches, name):
    reference = Reference(Checkpoint(str(benches[name].folder)), chat_template=None)
    chat = CONVERSATIONS[1]
    assert reference.prepare(chat)["input_ids"][0].tolist() == benches[name].prompt(chat).tokens


@pytest.mark.parametrize("name", MROPE_FAMILIES)
def test_tokens_and_positions(benches, oracles, name):
    for chat in CONVERSATIONS[1:-1]:
        prompt = benches[name].prompt(chat)
        inputs = oracles[name].inputs(chat)
        positions, offset = oracles[name].model.model.get_rope_index(
            inputs["input_ids"], inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
        )
        assert prompt.tokens == inputs["input_ids"][0].tolist()
        assert prompt.positions.tolist() == positions[:, 0].tolist()
        assert prompt.position_offset == offset.item()


@pytest.mark.parametrize("name", BUILDERS)
@settings(max_examples=60)
@given(width=SIDES, height=SIDES)
@example(width=1, height=1)
@example(width=200, height=1)
@example(width=20, height=12)  # rounds to even
def test_pixels(benches, oracles, name, width, height):
    width, height = min(width, 180 * height + 20), min(height, 180 * width)  # transformers raises past 200:1
    if name == "lighton_ocr":  # or, for this one, on a side that is left with less than a cell
        width, height = (max(side, 5, max(width, height) // 8) for side in (width, height))
    assert_same_pixels(benches[name].model.tower, oracles[name], noise_image(width, height))


@pytest.mark.parametrize("name", [*BUILDERS, "idefics3"])
@settings(max_examples=60)
@given(width=SIDES, height=SIDES)
@example(width=1, height=1)
@example(width=201, height=1)
@example(width=1, height=201)
@example(width=100_000, height=1)
@example(width=2, height=100_000)
def test_placeholders_equal_features_at_any_size(benches, name, width, height):
    prompt = benches[name].prompt([user(Image.new("RGB", (width, height), "teal"), "read")])
    embeddings = benches[name].embeddings(prompt)
    assert 0 < len(prompt.image_indices) == len(embeddings) <= 200
    assert embeddings.isfinite().all()


@pytest.mark.parametrize(
    ("name", "options", "refused"),
    [
        ("qwen2_vl", {"size": {"shortest_edge": 4000, "longest_edge": 6000}}, {"max_pixels": 10**9}),
        ("paddleocr_vl", {"min_pixels": 64, "max_pixels": 700}, {"min_pixels": 0}),
        ("qwen3_5", {"size": {"shortest_edge": 64, "longest_edge": 700}}, {"max_pixels": 10**9}),
        ("glm_ocr", {"size": {"shortest_edge": 128, "longest_edge": 1400}}, {"max_pixels": 10**9}),
        ("lighton_ocr", {"size": {"longest_edge": 30}}, {"size": {"longest_edge": 2049}}),
        ("lighton_ocr", {"patch_size": 8}, {"patch_size": 5}),
        ("internvl", {"min_patches": 2, "max_patches": 3}, {"min_patches": 13}),
        ("internvl", {"crop_to_patches": False}, {"max_pixels": 700}),
        ("mineru2_qwen", {}, {"max_pixels": 700}),
    ],
)
@pytest.mark.filterwarnings("ignore:Passing `min_pixels`")
async def test_preprocessing_overrides(benches, oracles, name, options, refused):
    async with Engine(benches[name].folder, device="cpu", max_num_seqs=1) as engine:
        await assert_matches(engine, oracles[name], CONVERSATIONS[1], count=2, **options)
        with pytest.raises(InvalidRequest, match=f"mm_processor_kwargs.*{next(iter(refused))}"):
            await engine.chat(CONVERSATIONS[1], mm_processor_kwargs=refused)


@pytest.mark.parametrize("name", WHOLE_IMAGE_FAMILIES)
def test_crops_of_any_shape_share_one_batch(benches, name, monkeypatch):
    bench = benches[name]
    crops = [noise_image(*size) for size in ((90, 10), (16, 16), (30, 70))]
    alone = torch.cat([bench.embeddings(bench.prompt([user(crop)])) for crop in crops])
    monkeypatch.setattr(bench.model.tower, "encode", encode := Mock(wraps=bench.model.tower.encode))
    torch.testing.assert_close(bench.embeddings(bench.prompt([user(*crops)])), alone, atol=1e-4, rtol=0)
    assert encode.call_count == 1


@pytest.mark.parametrize("name", MROPE_FAMILIES)
def test_memory_grows_linearly_with_patches(benches, name):
    def peak_bytes(side):
        tower = benches[name].model.tower
        area = dict.fromkeys(("min_pixels", "max_pixels"), tower.counted_frames * side**2)
        prompt = Prompt([], [tower.prepare(noise_image(side, side), area)])
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
        ) as profile:
            benches[name].embeddings(prompt)
        changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
        return max(
            accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns()))
        )

    # 2,304 and 9,216 patches. At one byte for each pair of patches, a mask alone would take 85 MB.
    small = peak_bytes(192)
    large = peak_bytes(384)
    assert small < large < min(4.2 * small, 9216**2)


def test_a_typed_placeholder_takes_no_embeddings_when_the_template_moves_images(benches):
    text = benches["paddleocr_vl"].text([user("<|IMAGE_PLACEHOLDER|>?", noise_image(16, 16))])
    assert "<|IMAGE_START|>*<|IMAGE_END|><|IMAGE_PLACEHOLDER|>?" in text


async def test_mineru2_at_the_published_tile_size(tmp_path):
    vision = {"image_size": 384, "patch_size": 14, "num_hidden_layers": 2}
    bench = Bench(save_mineru2(tmp_path, vision, max_position_embeddings=16384))
    oracle = open_oracle(tmp_path)
    table = {(1700, 2200): (17, 7371), (1654, 2339): (13, 7332), (800, 600): (7, 5157), (100, 100): (2, 1485)}
    for size, (num_tiles, num_tokens) in table.items():
        image = noise_image(*size)
        prompt = bench.prompt([user(image, "read")])
        expected = oracle.whole.features(image)
        assert len(prompt.images[0].tiles) == num_tiles
        assert len(prompt.image_indices) == len(expected) == num_tokens
        torch.testing.assert_close(bench.embeddings(prompt), expected, atol=5e-4, rtol=0)
    async with Engine(tmp_path, device="cpu", max_num_seqs=1) as engine:
        await assert_matches(engine, oracle, [user(noise_image(1654, 2339), "Document Parsing:")], count=4)


@pytest.mark.parametrize(
    "parts",
    [
        (0, "Document Parsing:"),
        ("Document Parsing:", 0),
        (0, "<image>\nDocument Parsing:"),
        (0, "\nDocument Parsing:"),
    ],
)
def test_mineru2_prompt(benches, parts):
    text = benches["mineru2_qwen"].text([user(*(part or noise_image(9, 9) for part in parts))])
    assert text == (
        f"<|im_start|>system\n{MINERU2_SYSTEM}<|im_end|>"
        "<|im_start|>user\n*\nDocument Parsing:<|im_end|><|im_start|>assistant\n"
    )


def test_mineru2_answers_the_request_written_for_vllm(benches, oracles):
    """A PNG labelled as a JPEG, a literal <image> beside it, no system turn, and no template in the files."""
    image = noise_image(85, 110)
    oracle = oracles["mineru2_qwen"]
    body = {
        "model": "mineru",
        "messages": [wire_user(data_url(image).replace("png", "jpeg", 1), "<image>\nDocument Parsing:")],
        "temperature": 0,
        "top_p": 0.8,
        "top_k": 20,
        "repetition_penalty": 1.0,
        "max_tokens": 8192,
        "add_generation_prompt": True,
        "skip_special_tokens": False,
        "logprobs": True,
    }
    with serving(
        benches["mineru2_qwen"].folder, "--device", "cpu", "--served-model-name", "mineru"
    ) as server:
        reply = (
            httpx.post(f"{server.url}/v1/chat/completions", json=body, timeout=60).raise_for_status().json()
        )
    prompt, _, logits = oracle.generate([user(image, "Document Parsing:")], 12)
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    logprobs = [step["logprob"] for step in reply["choices"][0]["logprobs"]["content"][:12]]
    assert logprobs == pytest.approx(logits.log_softmax(-1).amax(-1).tolist(), abs=2e-4)
