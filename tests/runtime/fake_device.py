"""The real `Pipeline` and scheduler on a made-up device, whose next token depends on all that it was told."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from functools import cache
from itertools import count
from types import SimpleNamespace

from llguidance import LLMatcher, grammar_from

from mmserve.backends.portable import PortableBackend
from mmserve.frontend.grammars import index_tokenizer
from mmserve.frontend.rules import make_rules
from mmserve.request import Options
from mmserve.runtime.pipeline import Pipeline
from mmserve.runtime.protocol import EngineRequest, Prompt
from mmserve.runtime.timeline import Timeline
from mmserve.scheduling.blocks import SCRATCH_BLOCK, BlockPool
from mmserve.scheduling.drafter import Drafted
from mmserve.scheduling.grammar import Grammar
from mmserve.scheduling.scheduler import LOOKAHEAD, Scheduler
from mmserve.scheduling.sequence import Sequence
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import WidthPolicy
from mmserve.telemetry.metrics import Metrics
from mmserve.telemetry.trace import Trace
from tests.support.checkpoints import tiny_tokenizer

BLOCK = 4
MAX_TOKENS = 60
VOCABULARY = 11
STOP = 7
EOS = 290
# The tiny tokenizer's first ids stand for `!"#$%&'()*`, so the stop token is also text in this pattern.
PATTERN = '(!"#[$%&(]{2}[)*]){2,3}'
CYCLE = [{0}, {1}, {2}, {3, 4, 5, STOP}, {3, 4, 5, STOP}, {8, 9}]
COMPLETE_LENGTHS = (12, 18)


def next_token(history, counts, banned=(), allowed=None):
    """Stands for attention, the penalties, the bans and the mask: a wrong one of any gives another token."""
    token = hash((tuple(history), tuple(sorted(counts.items())))) % VOCABULARY
    if allowed is not None:
        return sorted(allowed)[token % len(allowed)]
    return next(other for other in count(token) if other not in banned)


@cache
def pattern_grammar():
    tokenizer = index_tokenizer(tiny_tokenizer().backend_tokenizer, EOS + 2, frozenset([EOS]))
    return Grammar(LLMatcher(tokenizer, grammar_from("regex", PATTERN)), tokenizer, EOS + 2)


def allowed_by(mask):
    bits = int.from_bytes(mask, "little")
    return {token for token in (*range(VOCABULARY), EOS) if bits >> token & 1}


@dataclass(frozen=True)
class Spec:
    prompt: tuple
    max_tokens: int
    min_tokens: int = 0
    stops: bool = False
    ngram: int = 0
    priority: int = 0
    right_guesses: int | None = None  # in each draft; None for no drafter
    has_pattern: bool = False

    def rules(self):
        options = Options(
            min_tokens=self.min_tokens,
            stop_token_ids=[STOP] if self.stops else [],
            no_repeat_ngram_size=self.ngram,
        )
        return make_rules(options, frozenset([EOS]), pattern_grammar() if self.has_pattern else None)

    def alone(self):
        """The reply, worked out with no scheduler and no llguidance."""
        reply = []
        stop_ids = {EOS, STOP} if self.stops else {EOS}
        while len(reply) < self.max_tokens:
            size = self.ngram
            grams = [reply[start : start + size] for start in range(len(reply) - size + 1)] if size else []
            repeats = {gram[-1] for gram in grams if gram[:-1] == reply[len(reply) - size + 1 :]}
            too_early = stop_ids if len(reply) < self.min_tokens else set()
            may_end = not self.has_pattern or len(reply) in COMPLETE_LENGTHS
            allowed = None
            if self.has_pattern:
                allowed = CYCLE[len(reply) % len(CYCLE)] if len(reply) < COMPLETE_LENGTHS[-1] else set()
                allowed = allowed | stop_ids if may_end else allowed
                for banned in (too_early, repeats):
                    allowed = allowed - banned or allowed
            reply.append(next_token([*self.prompt, *reply], Counter(reply), too_early | repeats, allowed))
            if may_end and reply[-1] in stop_ids:
                break
        return reply


@dataclass
class Guesser:
    """Right for `num_right` tokens of `truth`, then wrong."""

    num_right: int
    chance: float = 0.9
    truth: tuple = ()

    def is_promising(self, tokens):
        return False

    def draft(self, tokens, limit):
        guesses = [*self.truth[len(tokens) :][: self.num_right], *[EOS - 1] * limit]
        return [Drafted(token, self.chance, is_copied=True) for token in guesses[:limit]]


class FakeRunner:
    """It is its own sampler. Like a card, it runs work in the order of launch."""

    replayed = None
    scoring_rows = ranking_rows = frozenset()

    def __init__(self, clock):
        self.sampler = self
        self.plans = []
        self.masked_plans = []
        self.has_resumed_a_pattern = False
        self._clock = clock
        self._cache = {}
        self._counts = {}

    def open_row(self, row, request):
        sequence = request.sequence
        self._counts[row] = Counter(sequence.tokens[sequence.num_prompt :])
        self.has_resumed_a_pattern |= bool(sequence.rules.grammar and sequence.num_generated)

    def anticipate(self, plan):
        assert plan.is_decode

    def launch(self, plan, masks):
        self.plans.append(plan)
        masks = masks() if masks else {}
        if masks:
            self.masked_plans.append(plan)
        self._chosen = []
        for row, token in plan.uncounted:
            self._counts[row][token] += 1
        for entry, (row, start, tokens) in enumerate(zip(plan.rows, plan.starts, plan.tokens, strict=True)):
            padded = tokens + [0] * (plan.width - len(tokens))
            blocks = plan.blocks[entry]
            slots = [(blocks[index // BLOCK], index % BLOCK) for index in range(start + len(padded))]
            self._cache.update(zip(slots[start:], padded, strict=True))
            history = [self._cache[slot] for slot in slots]
            ends = range(start + 1, len(slots) + 1) if plan.is_decode else [len(slots)]
            self._chosen.append([])
            for place, end in enumerate(ends):
                counts = self._counts[row] + Counter(padded[1 : place + 1])
                banned = {token for at, token in plan.bans if at == entry * plan.width + place}
                mask = masks.get(entry * plan.width + place)
                self._chosen[-1].append(next_token(history[:end], counts, banned, mask and allowed_by(mask)))
        return SimpleNamespace(synchronize=self._clock.tick)

    def read_tokens(self, plan):
        return self._chosen


class Clock:
    """Every step takes one second, so that a run does not depend on the machine's speed."""

    now = 0.0

    def tick(self):
        self.now += 1

    def perf_counter(self):
        return self.now


class Rig:
    def __init__(
        self,
        clock,
        *,
        spare_blocks=100,
        rows=4,
        chunk=16,
        overlap=False,
        decode_share=0.1,
        drafting_rows=0,
        prefill_graph=None,
    ):
        self.pool = BlockPool((MAX_TOKENS + LOOKAHEAD) // BLOCK + 1 + spare_blocks, BLOCK)
        budget = TimeBudget(decode_share, prefill_seconds=1.0, max_prefill_tokens=chunk)
        self.scheduler = Scheduler(
            self.pool,
            rows,
            budget,
            WidthPolicy(lambda rows: [4, 8] if rows <= drafting_rows else []),
            prefill_graph,
        )
        self.runner = FakeRunner(clock)
        self.specs = []
        self.replies = defaultdict(list)
        self.finished = []
        self.aborted = set()
        metrics = Metrics(Trace(is_on=False))
        tuning = replace(PortableBackend.tuning, delivery_seconds=0)
        timeline = Timeline(None, metrics.trace)
        self.pipeline = Pipeline(
            self.scheduler, self.runner, None, tuning, metrics, timeline, self._receive, overlap=overlap
        )

    def _receive(self, progress):
        for item in progress:
            assert item.error is None and item.request_id not in self.finished
            self.replies[item.request_id] += item.tokens
            if item.finish_reason:
                self.finished.append(item.request_id)

    @property
    def live(self):
        return sorted(set(range(len(self.specs))) - self.aborted - set(self.finished))

    def add(self, spec):
        truth = (*spec.prompt, *spec.alone())
        sequence = Sequence(
            id=len(self.specs),
            tokens=list(spec.prompt),
            max_new_tokens=spec.max_tokens,
            priority=spec.priority,
            rules=spec.rules(),
            drafter=None if spec.right_guesses is None else Guesser(spec.right_guesses, truth=truth),
        )
        self.specs.append(spec)
        self.pipeline.add(EngineRequest(sequence, Prompt(list(spec.prompt)), Options()))

    def abort(self, request_id):
        self.aborted.add(request_id)
        self.pipeline.abort(request_id)

    def turn(self):
        self.pipeline.turn()
        running = self.scheduler.running
        held = [block for sequence in running for block in sequence.blocks]
        assert len(set(held)) == len(held) == self.pool.capacity - self.pool.num_free
        assert SCRATCH_BLOCK not in held
        assert len({sequence.row for sequence in running}) == len(running)

    def drain(self):
        """Within a bound: some request gains a token after at most one whole prefill, a token a turn."""
        num_tokens = sum(self.specs[index].max_tokens for index in self.live)
        for _ in range(2 + num_tokens * MAX_TOKENS):
            if self.pipeline.has_work:
                self.turn()
        assert not self.pipeline.has_work and not self.live, "a request starved"
        assert self.pool.num_free == self.pool.capacity
        for index, spec in enumerate(self.specs):
            reply = self.replies[index]
            assert reply == spec.alone()[: len(reply) if index in self.aborted else None]
