"""One step's work, as plain data."""

from msgspec import Struct

# A decode row is its last token plus a draft, padded to the step's width.
MAX_WIDTH = 8


class Plan(Struct, kw_only=True):
    """Parallel lists, with an entry for each sequence in the step."""

    is_decode: bool
    width: int = 1
    rows: list[int] = []
    starts: list[int] = []  # cache index of the sequence's first token in this step
    tokens: list[list[int]] = []
    blocks: list[list[int]] = []
    # Generated tokens that the device's penalty counts do not hold yet, as (row, token).
    uncounted: list[tuple[int, int]] = []
    # Tokens that may not be chosen, as (entry * width + place in the row, token).
    bans: list[tuple[int, int]] = []
