"""One step's work, as plain data."""

from dataclasses import dataclass, field

# A decode row is its last token plus a draft, padded to the step's width.
MAX_WIDTH = 8


@dataclass(slots=True)
class Plan:
    """Parallel lists, with an entry for each sequence in the step."""

    is_decode: bool
    width: int = 1
    rows: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # cache index of the sequence's first token in this step
    tokens: list[list[int]] = field(default_factory=list)
    blocks: list[list[int]] = field(default_factory=list)
    # Generated tokens that the device's penalty counts do not hold yet, as (row, token).
    uncounted: list[tuple[int, int]] = field(default_factory=list)
    # Tokens that may not be chosen, as (entry * width + place in the row, token).
    bans: list[tuple[int, int]] = field(default_factory=list)
