"""Logits to tokens, on the device, with different options in each row.

`choose` is the whole of a greedy step, with the token's log-probability. `constrain`, `sample` and `rank` follow it
only when a row needs them. All four read a staged step and write fixed buffers, so each can be captured.
"""

import math
import secrets

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.backends.step import RowSettings, SamplerBuffers
from mmserve.request import MAX_TOP_LOGPROBS, Options
from mmserve.runtime.protocol import EngineRequest, TopLogprobs
from mmserve.runtime.staging import Fields, Staging
from mmserve.scheduling.masks import mask_size
from mmserve.scheduling.plan import MAX_WIDTH, Plan
from mmserve.scheduling.token_rule import Mask

NOT_A_NUMBER = -1  # stands for the token where the logits are not finite


def uniforms(seeds: NDArray[np.uint64], positions: NDArray[np.int64]) -> NDArray[np.float32]:
    """One number in [0, 1) for each (seed, position), by SplitMix64: the same whatever else is in the batch."""
    state = mix(mix(seeds) + (positions.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15))
    return (state >> np.uint64(40)).astype(np.float32) / np.float32(2**24)


def mix(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))


def row_settings(options: Options, vocab_size: int) -> RowSettings[float]:
    return RowSettings(
        repetition_penalty=options.repetition_penalty,
        presence_penalty=options.presence_penalty,
        frequency_penalty=options.frequency_penalty,
        temperature=0.0 if options.is_greedy else options.temperature,
        top_k=options.top_k if 0 < options.top_k < vocab_size else vocab_size,
        # Well above 1, so that rounding in the running sum cannot drop the last tokens.
        top_p=options.top_p if options.top_p < 1 else 2.0,
        min_p=options.min_p,
    )


class Sampler:
    def __init__(self, backend: Backend, vocab_size: int, max_rows: int, max_places: int) -> None:
        """A place is a position that gets a token: a row times its width. Row `max_rows` is for padding."""
        self._backend = backend
        self.vocab_size = vocab_size
        self._settings = np.tile(
            np.array(row_settings(Options(temperature=0), vocab_size), np.float32), (max_rows + 1, 1)
        )
        self._seeds = np.zeros(max_rows + 1, np.uint64)
        self.adjusting_rows: set[int] = set()
        self.sampling_rows: set[int] = set()
        self.scoring_rows: set[int] = set()  # those that want their tokens' log-probabilities
        self.ranking_rows: set[int] = set()  # those that want the likeliest tokens too
        self._biased_rows: set[int] = set()

        def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return backend.zeros(shape, dtype)

        self._counts = zeros(max_rows + 1, vocab_size)
        self._bias = zeros(max_rows + 1, vocab_size)
        self._count_rows = self._counts.unbind()  # made once, since each torch call releases the GIL
        self._in_prompt = zeros(max_rows + 1, vocab_size, dtype=torch.bool)
        self._logits = zeros(max_places, vocab_size, dtype=backend.dtype)
        self._scores = zeros(max_places * vocab_size + 1)  # the last element takes the padding bans
        self._vocabulary = torch.arange(vocab_size, dtype=torch.int32, device=backend.device)
        self._masks = zeros(max_places, mask_size(vocab_size), dtype=torch.uint8)
        self._host_masks = backend.host_buffer(self._masks.shape, torch.uint8)
        self._mask_bytes = [row.data for row in self._host_masks.numpy()]  # a copy to these keeps the GIL
        self._allow_all = b"\xff" * mask_size(vocab_size)
        self._bit_values = backend.upload(torch.tensor([1 << bit for bit in range(8)], dtype=torch.uint8))
        self._num_top = min(MAX_TOP_LOGPROBS, vocab_size)
        self._log_sums = zeros(max_places)
        # The tokens and then their log-probabilities share a buffer, so that one copy brings both.
        self._results = zeros(max_places + math.ceil(max_places / 2), dtype=torch.int64)
        self._host_results = backend.host_buffer(self._results.shape, torch.int64)
        self._tokens = self._results[:max_places]
        self._logprobs = self._results[max_places:].view(torch.float32)
        self._token_array = self._host_results.numpy()[:max_places]
        self._logprob_array = self._host_results.numpy()[max_places:].view(np.float32)
        self._top = zeros(max_places, 2 * self._num_top)  # ids, then log-probabilities
        self._host_top = backend.host_buffer(self._top.shape, torch.float32)

    @property
    def buffers(self) -> SamplerBuffers:
        return SamplerBuffers(
            counts=self._counts,
            bias=self._bias,
            in_prompt=self._in_prompt,
            logits=self._logits,
            scores=self._scores,
            masks=self._masks,
            tokens=self._tokens,
            log_sums=self._log_sums,
            logprobs=self._logprobs,
        )

    def open_row(self, row: int, request: EngineRequest) -> None:
        """Writes only what the request uses. An earlier request's counts can stay, but its bias must go."""
        options = request.options
        sequence = request.sequence
        upload = self._backend.upload
        self._settings[row] = row_settings(options, self.vocab_size)
        self._seeds[row] = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        if options.logit_bias or row in self._biased_rows:
            bias = np.zeros(self.vocab_size, np.float32)
            bias[list(options.logit_bias)] = list(options.logit_bias.values())
            self._bias[row].copy_(upload(torch.from_numpy(bias)))
        if options.repetition_penalty != 1:
            self._in_prompt[row].copy_(upload(self._histogram(request.prompt.tokens) > 0))
        if options.adjusts_logits and sequence.num_generated:
            self._count_rows[row].copy_(upload(self._histogram(sequence.tokens[sequence.num_prompt :])))
        elif options.adjusts_logits:
            self._count_rows[row].zero_()
        for rows, is_member in (
            (self.adjusting_rows, options.adjusts_logits),
            (self.sampling_rows, not options.is_greedy),
            (self.scoring_rows, options.logprobs),
            (self.ranking_rows, bool(options.top_logprobs)),
            (self._biased_rows, bool(options.logit_bias)),
        ):
            (rows.add if is_member else rows.discard)(row)

    def _histogram(self, tokens: list[int]) -> Tensor:
        return torch.from_numpy(np.bincount(tokens, minlength=self.vocab_size).astype(np.float32))

    @staticmethod
    def fields(num_rows: int, width: int) -> Fields:
        return {
            "rows": ((num_rows,), torch.int64),
            "settings": ((len(RowSettings._fields), num_rows, 1, 1), torch.float32),
            "uniforms": ((num_rows, width, 1), torch.float32),
            "uncounted": ((num_rows * MAX_WIDTH,), torch.int64),  # flat indices into the counts
            "bans": ((32 + 4 * num_rows * width,), torch.int64),  # flat indices into the scores
        }

    def stage_rows(self, staging: Staging, rows: NDArray[np.int64], indices: NDArray[np.int64]) -> None:
        """Stages what does not depend on the tokens. rows: [B], padded; indices: [B, W], of each place's input."""
        host = staging.host
        host["rows"][:] = rows
        host["settings"][:, :, 0, 0] = self._settings[rows].T
        if not self.sampling_rows.isdisjoint(rows.tolist()):
            host["uniforms"][:, :, 0] = uniforms(self._seeds[rows, None], indices)
        host["uncounted"][:] = self._counts.numel() - 1
        host["bans"][:] = self._scores.numel() - 1

    def stage_tokens(self, staging: Staging, plan: Plan) -> list[int]:
        """Stages the rest, once after each `stage_rows`. Returns the bans that do not fit in the buffer."""
        host = staging.host
        vocab_size = self.vocab_size
        host["uncounted"][: len(plan.uncounted)] = [row * vocab_size + token for row, token in plan.uncounted]
        if not plan.bans:
            return []
        bans = [place * vocab_size + token for place, token in plan.bans]
        room = len(host["bans"])
        host["bans"][: len(bans)] = bans[:room]
        return bans[room:]

    def upload_masks(self, masks: dict[int, Mask], staging: Staging) -> None:
        num_places = staging.host["uniforms"].size
        for place in range(num_places):
            self._mask_bytes[place][:] = masks.get(place, self._allow_all)
        self._masks[:num_places].copy_(self._host_masks[:num_places], non_blocking=True)

    def choose(self, logits: Tensor, staging: Staging, *, adjust: bool) -> None:
        """logits: [B * W, vocabulary]. `adjust` may be False if no row has penalties or a bias."""
        self._logits[: len(logits)].copy_(logits)
        # `log_softmax` is one operator, where `logsumexp` is several.
        first_logprobs = logits.log_softmax(-1, dtype=torch.float32)[:, 0]
        torch.sub(logits[:, 0], first_logprobs, out=self._log_sums[: len(logits)])
        scores = self._scores_of(staging)
        scores.copy_(logits.view_as(scores))
        if adjust:
            self._adjust(scores, staging.device)
        self.ban_and_pick(staging.device["bans"], staging)

    def _adjust(self, scores: Tensor, inputs: dict[str, Tensor]) -> None:
        rows = inputs["rows"]
        uncounted = inputs["uncounted"]
        width = scores.shape[1]
        settings = RowSettings(*inputs["settings"])
        self._counts.view(-1).index_add_(0, uncounted, self._counts.new_ones(len(uncounted)))
        counts = self._counts.index_select(0, rows)[:, None]  # [B, 1, vocabulary]
        if width > 1:
            # Each place has also seen the draft tokens before it.
            drafts = inputs["tokens"].view(-1, 1, width)[:, :, 1:]  # [B, 1, W - 1]
            starts = torch.arange(len(rows) * width, device=rows.device).view(-1, width, 1) * self.vocab_size
            is_before = counts.new_ones(width, width - 1).tril(-1).repeat(len(rows), 1)
            counts = counts.repeat(1, width, 1)
            # Not `scatter_add_`: scatters are very slow on Ascend.
            counts.view(-1).index_add_(0, (starts + drafts).flatten(), is_before.flatten())
        present = counts.clamp(max=1)
        factor = torch.where(
            self._in_prompt.index_select(0, rows)[:, None] | (counts > 0), settings.repetition_penalty, 1.0
        )
        scores.add_(self._bias.index_select(0, rows)[:, None])
        torch.where(scores > 0, scores / factor, scores * factor, out=scores)
        scores.addcmul_(present, settings.presence_penalty, value=-1)
        scores.addcmul_(counts, settings.frequency_penalty, value=-1)

    def ban_and_pick(self, bans: Tensor, staging: Staging) -> None:
        self._scores.index_add_(0, bans, self._scores.new_full(bans.shape, -math.inf))
        best = self._backend.argmax(self._scores_of(staging).flatten(0, 1))
        # A sum is NaN or infinite if any term is; whether `max` passes a NaN on varies by device.
        is_finite = self._logits[: len(best)].sum(-1, dtype=torch.float32).abs() < math.inf
        self._pick(torch.where(is_finite, best, NOT_A_NUMBER))

    def _pick(self, tokens: Tensor) -> None:
        """tokens: [B * W]."""
        num_places = len(tokens)
        self._tokens[:num_places].copy_(tokens)
        logits = self._logits[:num_places].gather(1, tokens.clamp(min=0)[:, None])[:, 0]
        torch.sub(logits, self._log_sums[:num_places], out=self._logprobs[:num_places])

    def constrain(self, staging: Staging) -> None:
        """Picks again, among the tokens that the masks allow."""
        scores = self._scores_of(staging).flatten(0, 1)
        bits = self._masks[: len(scores), :, None] & self._bit_values  # [B * W, bytes, 8]
        scores.masked_fill_(bits.flatten(1)[:, : self.vocab_size] == 0, -math.inf)
        tokens = self._tokens[: len(scores)]
        self._pick(torch.where(tokens == NOT_A_NUMBER, tokens, self._backend.argmax(scores)))

    def sample(self, staging: Staging) -> None:
        """Filters by a probability floor and inverts the CDF in vocabulary order, so nothing is scattered."""
        scores = self._scores_of(staging)
        settings = RowSettings(*staging.device["settings"])
        temperature = settings.temperature
        probabilities = (scores / torch.where(temperature > 0, temperature, 1.0)).softmax(-1)
        ranked = self._backend.largest(probabilities, self._num_to_rank(staging))
        running_sum = ranked.cumsum(-1)
        last_of_k = (settings.top_k.long().clamp(max=ranked.shape[-1]) - 1).expand(-1, scores.shape[1], 1)
        within_p = running_sum - ranked < settings.top_p * running_sum.gather(-1, last_of_k)
        last_kept = torch.minimum(within_p.sum(-1, keepdim=True) - 1, last_of_k).clamp(min=0)
        floor = torch.maximum(ranked.gather(-1, last_kept), settings.min_p * ranked[..., :1])
        kept = probabilities * (probabilities >= floor)
        cdf = kept.cumsum(-1)
        is_past = (cdf > staging.device["uniforms"] * cdf[..., -1:]) & (kept > 0)
        sampled = torch.where(is_past, self._vocabulary, self.vocab_size).amin(-1)  # [B, W]
        tokens = self._tokens[: sampled.numel()].view_as(sampled)
        applies = (temperature[:, 0] > 0) & (tokens != NOT_A_NUMBER) & (sampled < self.vocab_size)
        self._pick(torch.where(applies, sampled, tokens).flatten())

    def _num_to_rank(self, staging: Staging) -> int:
        """The largest `top_k` of a row that samples. A graph serves any options, so it ranks every token."""
        if self._backend.uses_graphs:
            return self.vocab_size
        settings = RowSettings(*staging.host["settings"])
        return int(settings.top_k[settings.temperature > 0].max(initial=1))

    def rank(self, staging: Staging) -> None:
        num_places = staging.device["uniforms"].numel()
        top = (self._logits[:num_places] - self._log_sums[:num_places, None]).topk(self._num_top)
        torch.cat([top.indices.float(), top.values], dim=1, out=self._top[:num_places])

    def _scores_of(self, staging: Staging) -> Tensor:
        num_rows, width, _ = staging.device["uniforms"].shape
        return self._scores[: num_rows * width * self.vocab_size].view(num_rows, width, -1)

    def download(self, *, with_top: bool) -> None:
        self._host_results.copy_(self._results, non_blocking=True)
        if with_top:
            self._host_top.copy_(self._top, non_blocking=True)

    def read_tokens(self, plan: Plan) -> list[list[int]]:
        """[entry, place]. Like the two below, valid from the end of a step to the next launch."""
        tokens: list[list[int]] = (
            self._token_array[: len(plan.rows) * plan.width].reshape(-1, plan.width).tolist()
        )
        return tokens

    def read_logprobs(self, plan: Plan) -> list[float]:
        """[place]"""
        logprobs: list[float] = self._logprob_array[: len(plan.rows) * plan.width].tolist()
        return logprobs

    def read_top(self, first_place: int, count: int, num_top: int) -> list[TopLogprobs]:
        values = self._num_top
        num_top = min(num_top, self._num_top)
        return [
            TopLogprobs(tokens=list(map(int, place[:num_top])), logprobs=place[values : values + num_top])
            for place in self._host_top.numpy()[first_place : first_place + count].tolist()
        ]
