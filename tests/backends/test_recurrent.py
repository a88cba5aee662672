"""Each recurrent cache against transformers' layer, which sees only the tokens that were kept."""

import random

import pytest
import torch
from transformers import AutoConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5GatedDeltaNet

from mmserve.backends.cache import AttentionBatch
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cpu.library import usable_libraries
from mmserve.backends.portable import PortableBackend
from mmserve.backends.recurrent import DeltaNetWeights
from mmserve.models.spec import describe_delta_net
from tests.backends.cpu.conftest import FOLDER
from tests.support.checkpoints import randomise
from tests.support.hybrid import HYBRID

WIDTH = 12
NUM_ROWS = 3
MAX_WIDTH = 8
BACKENDS = {"portable": PortableBackend(torch.device("cpu"), torch.float32)} | {
    library.instruction_set: CpuBackend(library) for library in usable_libraries(FOLDER)
}


class Rig:
    """Feeds a cache's second layer, and compares every output with transformers'."""

    def __init__(self, backend):
        config = AutoConfig.for_model("qwen3_5_text", hidden_size=WIDTH, **HYBRID)
        self.layer = layer = randomise(Qwen3_5GatedDeltaNet(config, 0))
        # From a head that forgets nothing to one that forgets at once.
        layer.A_log.copy_(torch.tensor([1e-4, 0.02, 1, 16]).log())
        self.weights = DeltaNetWeights(
            conv=layer.conv1d.weight[:, 0].T.contiguous(),
            decay_rates=-layer.A_log.exp(),
            time_bias=layer.dt_bias,
            gain=layer.norm.weight,
            eps=config.rms_norm_eps,
        )
        self.cache = backend.new_recurrent_cache(describe_delta_net(config, 2), NUM_ROWS, MAX_WIDTH)
        self.kept = {row: torch.zeros(0, WIDTH) for row in range(NUM_ROWS)}

    def step(self, inputs, *, is_decode):
        """inputs: each row's new tokens, which are all added to `kept`."""
        layer = self.layer
        spans = [torch.arange(len(x)) + len(self.kept[row]) for row, x in inputs.items()]
        batch = AttentionBatch(
            slots=None,
            indices=torch.cat(spans).int(),
            block_table=None,
            rows=torch.tensor(list(inputs)),
            last_places=torch.tensor([len(span) for span in spans]).cumsum(0) - 1,
            query_lengths=[len(span) for span in spans],
            kv_lengths=[int(span[-1]) + 1 for span in spans],
            is_decode=is_decode,
        )
        parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
        projected = torch.cat([part(torch.cat(list(inputs.values()))) for part in parts], dim=1)
        outputs = layer.out_proj(self.cache.begin(batch)(1, projected, self.weights))
        for (row, x), ours in zip(inputs.items(), outputs.split(batch.query_lengths), strict=True):
            self.kept[row] = torch.cat([self.kept[row], x])
            if self.kept[row].isfinite().all():
                torch.testing.assert_close(ours, layer(self.kept[row][None])[0, -len(x) :], atol=1e-3, rtol=0)

    def drop(self, row, count):
        self.kept[row] = self.kept[row][: len(self.kept[row]) - count]


@pytest.fixture(params=BACKENDS)
def rig(request):
    torch.manual_seed(0)
    with torch.no_grad():
        yield Rig(BACKENDS[request.param])


def test_prompts_in_chunks_and_drafts_that_are_partly_kept(rig):
    rng = random.Random(0)
    for _ in range(3):  # each time the rows have new owners
        for lengths in ([1, 2, 64], [130, 1, 1], [2, 61, 65]):
            rows = rng.sample(range(NUM_ROWS), NUM_ROWS)
            rig.drop(fresh := rng.choice(rows), len(rig.kept[fresh]))
            rig.step(
                {row: torch.randn(n, WIDTH) for row, n in zip(rows, lengths, strict=True)}, is_decode=False
            )
        for width in (1, 8, 1, 1, 3, 8, 2, 5, 1):
            rows = rng.sample(range(NUM_ROWS), rng.randint(1, NUM_ROWS))
            rig.step({row: torch.randn(width, WIDTH) for row in rows}, is_decode=True)
            for row in rows:
                rig.drop(row, rng.randrange(width))
        rig.kept = {row: torch.zeros(0, WIDTH) for row in rig.kept}


def test_one_token_repeated_as_on_blank_paper(rig):
    rig.step({0: torch.randn(1, WIDTH).repeat(200, 1) * 3}, is_decode=False)


def test_a_nan_reaches_neither_other_rows_nor_the_next_owner(rig):
    prompts = {row: torch.randn(9, WIDTH) for row in range(NUM_ROWS)}
    prompts[1][7] = torch.nan
    rig.step(prompts, is_decode=False)
    for _ in range(2):
        rig.step({0: torch.randn(8, WIDTH), 1: torch.full((8, WIDTH), torch.nan)}, is_decode=True)
    rig.drop(1, len(rig.kept[1]))
    rig.step({1: torch.randn(2, WIDTH)}, is_decode=False)
    for _ in range(2):
        rig.step({row: torch.randn(1, WIDTH) for row in range(NUM_ROWS)}, is_decode=True)
