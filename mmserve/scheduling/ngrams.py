"""The `no_repeat_ngram_size` ban, kept incrementally over generated tokens."""


class NgramBan:
    def __init__(self, size: int) -> None:
        self._context = size - 1
        self._tokens: list[int] = []
        # Hashes stand for contexts: at MinerU's size of 100 the tuples would cost 800 bytes a token.
        self._followers: dict[int | None, list[int]] = {}
        self._keys = [self._current_key()]

    def _current_key(self) -> int | None:
        start = len(self._tokens) - self._context
        return hash(tuple(self._tokens[start:])) if start >= 0 else None

    def push(self, token: int) -> None:
        self._followers.setdefault(self._keys[-1], []).append(token)
        self._tokens.append(token)
        self._keys.append(self._current_key())

    def pop(self) -> None:
        self._keys.pop()
        self._tokens.pop()
        followers = self._followers[self._keys[-1]]
        followers.pop()
        if not followers:
            del self._followers[self._keys[-1]]

    def banned(self) -> list[int]:
        """The tokens that would complete an n-gram already generated."""
        key = self._keys[-1]
        return [] if key is None else self._followers.get(key, [])
