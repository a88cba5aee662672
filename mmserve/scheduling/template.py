"""A stretch of markup that a model's format fixes but for its numbers, such as a DocTags box."""

from dataclasses import dataclass

NUMBER = -1  # stands for any all-digit token
OUTSIDE = -1  # the place of a reply that is not in the template


@dataclass(frozen=True)
class Template:
    tokens: tuple[int, ...]  # with `NUMBER` for each number
    openers: frozenset[int]  # it follows these

    def advance(self, place: int, token: int) -> int:
        """The index of the token that is due after `token`, given the one that was due before it."""
        if place != OUTSIDE and token == self.tokens[place]:
            return place + 1 if place + 1 < len(self.tokens) else OUTSIDE
        if place > 0 and token == self.tokens[place - 1] == NUMBER:
            return place  # some vocabularies spell a number digit by digit
        return 0 if token in self.openers else OUTSIDE

    def fixed_at(self, place: int) -> int | None:
        return None if place == OUTSIDE or self.tokens[place] == NUMBER else self.tokens[place]

    def may_go_on(self, recent: list[int]) -> bool:
        """A quick guess from a reply's last two tokens, for use without following the whole reply."""
        return any(token in self.openers or token in self.tokens[1:-1] for token in recent)
