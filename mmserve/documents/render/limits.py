"""How large a chunk may be, in characters or in a tokenizer's tokens."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from mmserve.errors import DocumentError

DEFAULT_CHUNK_SIZE = 2000  # characters, which are about 500 tokens of English
MIN_CHUNK_SIZE = 100
DEFAULT_CHUNK_TOKENS = 512
MIN_CHUNK_TOKENS = 32
# More than prose has, since a slice starts at this length and can only shrink.
CHARACTERS_PER_TOKEN = 8

TokenCounter = Callable[[str], int]
TokenizerSource = str | os.PathLike[str] | TokenCounter


@dataclass(frozen=True)
class ChunkLimit:
    size: int
    count_tokens: TokenCounter | None = None

    def measure(self, text: str) -> int:
        return self.count_tokens(text) if self.count_tokens else len(text)

    def characters(self, size: int) -> int:
        """About the most that a text of that size has."""
        return size * CHARACTERS_PER_TOKEN if self.count_tokens else size


@lru_cache(maxsize=1)  # each document of a run asks for it
def load_tokenizer(name: str) -> TokenCounter:
    """It counts the special tokens too, as an embedding model's limit does."""
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    try:
        path = os.path.expanduser(name)
        if os.path.isdir(path):
            path = os.path.join(path, "tokenizer.json")
        elif not (os.path.exists(path) or path.endswith(".json")):
            path = hf_hub_download(name, "tokenizer.json")
        tokenizer = Tokenizer.from_file(path)
    except Exception as error:  # tokenizers raises nothing narrower
        reason = str(error).strip().partition("\n")[0]
        raise DocumentError(
            f"the tokenizer {name} cannot be loaded ({reason}); name a hub id or a folder that has "
            "a tokenizer.json, or that file"
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return lambda text: len(tokenizer.encode(text.encode(errors="replace").decode()))


def chunk_limit(size: int, tokenizer: TokenizerSource | None, tokens: int | None) -> ChunkLimit:
    """Raises `DocumentError`."""
    if tokenizer is None:
        if tokens is not None:
            raise DocumentError("a limit in tokens needs a tokenizer; name your embedding model's")
        if not isinstance(size, int) or size < MIN_CHUNK_SIZE:
            raise DocumentError(f"the chunk size is {size!r}; give {MIN_CHUNK_SIZE} characters or more")
        return ChunkLimit(size)
    tokens = DEFAULT_CHUNK_TOKENS if tokens is None else tokens
    if not isinstance(tokens, int) or tokens < MIN_CHUNK_TOKENS:
        raise DocumentError(f"a chunk's limit is {tokens!r}; give {MIN_CHUNK_TOKENS} tokens or more")
    if isinstance(tokenizer, str | os.PathLike):
        return ChunkLimit(tokens, load_tokenizer(os.fspath(tokenizer)))
    if not (callable(tokenizer) and isinstance(tokenizer(""), int)):
        raise DocumentError("give a tokenizer's name, or a function from a text to its number of tokens")
    return ChunkLimit(tokens, tokenizer)
