"""Captures the model's graphs, compares each with its eager run, and gives up the kinds that fail."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import numpy as np

from mmserve.backends.base import Backend
from mmserve.backends.rungs import Operation, Rung
from mmserve.backends.selfcheck import Finding
from mmserve.errors import LoadError
from mmserve.request import MAX_TOP_LOGPROBS
from mmserve.runtime.limits import Limits
from mmserve.runtime.program import CaptureError
from mmserve.runtime.protocol import TopLogprobs
from mmserve.runtime.runner import Runner
from mmserve.runtime.warmup import sample_request
from mmserve.scheduling.blocks import SCRATCH_BLOCK
from mmserve.scheduling.plan import Plan
from mmserve_vision.vit import Vit
from mmserve_vision.vit_graphs import VitGraphs

logger = logging.getLogger(__name__)

# Both runs use the same kernels, so they should hardly differ. The decoder's error is in a log-probability,
# and the ViT's is relative to its largest output.
MAX_REPLAY_ERROR = 0.2
MAX_VIT_REPLAY_ERROR = 0.02
GRAPH_NAMES = {
    Operation.MASKED_DECODE: "masked decode step",
    Operation.DECODE_ATTENTION: "decode step",
    Operation.PREFILL_GRAPH: "prefill pass",
    Operation.VISION_GRAPH: "ViT",
    None: "sampling",
}


class GraphCheck:
    def __init__(self, backend: Backend, findings: list[Finding], *, compares: bool) -> None:
        """It adds to `findings`. Without `compares`, only a capture that fails is noticed."""
        self._backend = backend
        self._findings = findings
        self._compares = compares

    def capture_vit(self, vit: Vit) -> None:
        backend = self._backend
        if not backend.captures(Operation.VISION_GRAPH):
            return

        def capture(run: Callable[[], None]) -> Callable[[], None]:
            return partial(backend.capture(run, attends=False), [])

        with backend.side_stream():
            try:
                graphs = VitGraphs(vit, backend, backend.tuning.vision_budgets, capture)
            except RuntimeError as error:
                self._give_up(Operation.VISION_GRAPH, f"cannot be captured ({error})")
                return
            errors = {Operation.VISION_GRAPH: graphs.replay_error()} if self._compares else {}
        if self._judge(errors, MAX_VIT_REPLAY_ERROR):
            vit.graphs = graphs

    def allocate_cache(self, runner: Runner, limits: Limits, num_blocks: int) -> None:
        """Starts again without each kind of graph that fails, until the rest agree."""
        while True:
            try:
                runner.allocate_cache(num_blocks)
            except CaptureError as error:
                if self._backend.group.size > 1:  # the ranks may no longer be in step
                    raise LoadError(
                        f"the decode step cannot be captured ({error}); turn graphs off"
                    ) from error
                self._give_up(error.operation, f"cannot be captured ({error})")
                continue
            # The graphs on the smallest cache, from which memory is measured, never serve.
            compares = self._compares and self._backend.uses_graphs and num_blocks > 1
            if not compares or self._judge(replay_errors(runner, limits), MAX_REPLAY_ERROR):
                return

    def _judge(self, errors: dict[Operation, float], limit: float) -> bool:
        """Whether all agree. NaN does not, since it proves nothing."""
        wrong = {operation: error for operation, error in errors.items() if not error <= limit}
        for operation, error in wrong.items():
            self._give_up(operation, f"disagrees with eager (error {error:.2g})")
        if not wrong:
            for operation, error in errors.items():
                detail = f"agrees with eager (error {error:.2g})"
                self._findings.append(Finding(GRAPH_NAMES[operation], Rung.GRAPH, passed=True, detail=detail))
        return not wrong

    def _give_up(self, operation: Operation | None, problem: str) -> None:
        finding = Finding(GRAPH_NAMES[operation], Rung.GRAPH, passed=False, detail=problem)
        logger.warning("%s; going on without it", finding)
        self._findings.append(finding)
        if operation:
            self._backend.stop_capturing(operation)
        # Every decode graph comes with graphs for sampling.
        if not (operation and self._backend.uses_graphs):
            self._backend.stop_using_graphs()


def replay_errors(runner: Runner, limits: Limits) -> dict[Operation, float]:
    """For each kind, the largest difference in a log-probability between a graph and its eager run. NaN on NaN."""
    # Any cache has the blocks for one whole request.
    blocks = [SCRATCH_BLOCK + 1 + index for index in range(limits.max_blocks_per_row)]
    request = sample_request()
    errors: defaultdict[Operation, list[float]] = defaultdict(list)
    for plan in covering_plans(runner, limits, blocks):
        for row in plan.rows:
            runner.open_row(row, request)
        num_places = plan.width * plan.blocks.count(blocks)
        runner.make_repeatable(len(plan.rows))
        runner.launch(plan).synchronize()
        if operation := runner.replayed:
            replayed = runner.sampler.read_top(0, num_places, MAX_TOP_LOGPROBS)
            runner.make_repeatable(len(plan.rows))
            runner.launch(plan, eagerly=True).synchronize()
            expected = runner.sampler.read_top(0, num_places, MAX_TOP_LOGPROBS)
            errors[operation] += map(logprob_error, replayed, expected)
    runner.clear([SCRATCH_BLOCK, *blocks])
    return {operation: float(np.max(found)) for operation, found in errors.items()}


def covering_plans(runner: Runner, limits: Limits, blocks: list[int]) -> Iterator[Plan]:
    """A plan for every graph. Each has new tokens, so that what is left in the cache hides no missed write."""
    rng = np.random.default_rng(0)
    vocab_size = runner.sampler.vocab_size
    longest = limits.kv_capacities[-1]
    for budget in limits.prefill_budgets:
        # A budget beyond the context is filled by more rows, which write their KV nowhere.
        lengths = [min(longest, budget - start) for start in range(0, budget, longest)][: limits.max_rows]
        yield Plan(
            is_decode=False,
            rows=list(range(len(lengths))),
            starts=[0] * len(lengths),
            tokens=[rng.integers(0, vocab_size, length).tolist() for length in lengths],
            blocks=[blocks] + [[SCRATCH_BLOCK]] * (len(lengths) - 1),
        )
    for first, capacity in pairwise([0, *limits.kv_capacities]):
        for num_rows, width in limits.decode_shapes:
            # The rows are consecutive pieces of one sequence. Those that would not fit in it are padding, and
            # so are those that would claim more blocks than the cache has.
            num_claimed = math.ceil(min(capacity, first + num_rows * width) / limits.block_size)
            num_affordable = (runner.num_stored_blocks - num_rows) // max(1, num_claimed - 1)
            num_live = min(num_rows, (capacity - first) // width, max(1, num_affordable))
            num_padding = num_rows - num_live
            yield Plan(
                is_decode=True,
                width=width,
                rows=list(range(num_rows)),
                starts=[first + row * width for row in range(num_live)] + [0] * num_padding,
                tokens=rng.integers(0, vocab_size, (num_rows, width)).tolist(),
                blocks=[blocks] * num_live + [[SCRATCH_BLOCK]] * num_padding,
            )


def logprob_error(actual: TopLogprobs, expected: TopLogprobs) -> float:
    found = dict(zip(actual.tokens, actual.logprobs, strict=True))
    floor = np.min(actual.logprobs)  # a token that is missing from the best is at most this likely
    found_logprobs = [found.get(token, floor) for token in expected.tokens]
    return float(np.abs(np.subtract(found_logprobs, expected.logprobs)).max())
