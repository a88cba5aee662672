"""Divides the device's time between decoding and the work for new requests: encoding and prefill."""

MIN_PREFILL_TOKENS = 16


class TimeBudget:
    """Encoding and prefill earn decode a credit of time, and pause until decode has spent it."""

    def __init__(self, decode_share: float, prefill_seconds: float, max_prefill_tokens: int) -> None:
        self._credit_per_second = decode_share / (1 - decode_share)
        self._prefill_seconds = prefill_seconds
        self._credit = 0.0
        self.max_prefill_tokens = max_prefill_tokens
        self.prefill_tokens = min(MIN_PREFILL_TOKENS, max_prefill_tokens)  # what fits in `prefill_seconds`

    @property
    def decode_is_due(self) -> bool:
        return self._credit > 0

    def reset(self) -> None:
        """For when nothing is decoding: no stream was kept waiting, so no time is owed."""
        self._credit = 0.0

    def spent_decoding(self, seconds: float) -> None:
        self._credit = max(0.0, self._credit - seconds)

    def spent_encoding(self, seconds: float) -> None:
        self._credit += seconds * self._credit_per_second

    def spent_prefilling(self, seconds: float, num_tokens: int) -> None:
        self._credit += seconds * self._credit_per_second
        # A short pass that was on time is mostly fixed cost, and says nothing about what fits.
        if num_tokens >= self.prefill_tokens or seconds > self._prefill_seconds:
            fits = int(num_tokens * self._prefill_seconds / max(seconds, 1e-6))
            self.prefill_tokens = min(max(fits, MIN_PREFILL_TOKENS), self.max_prefill_tokens)
