"""The runs of a page's words that may name a value."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from mmserve.documents.fields.phrases import Phrase, Span
from mmserve.documents.fields.terms import HAN, Terms, is_known, terms_of
from mmserve.documents.fields.values import CHECKBOX, PATTERNS, find_dates

COLONS = (":", "\uff1a", "#")
TOKEN = re.compile(
    rf"[:\uff1a#☐☑☒]|[{HAN}]+|[^\W\d_]+[.°](?=\d)|(?:[^\s:\uff1a#☐☑☒{HAN}]|(?<=\d):(?=\d)|:(?=//))+"
)
UNLIKE_LABELS = (PATTERNS["email"], PATTERNS["url"], CHECKBOX)
OPENING = re.compile(r"\W*(?:\d{1,2}[.)]\W*)?")
MAX_LABEL_WORDS = 7  # a longer run with no colon is prose
PROSE_WORDS = 4  # those just before a value may still name it, as in "cover is effective from 5 May"


@dataclass(eq=False)
class Label:
    span: Span
    terms: Terms
    rest: Span  # what follows it in its phrase, up to the next label with a colon
    has_colon: bool
    is_prose: bool

    @property
    def phrase(self) -> Phrase:
        return self.span.phrase

    @property
    def opens_phrase(self) -> bool:
        """But for a bullet, or an item's number."""
        return bool(OPENING.fullmatch(self.phrase.text, 0, self.span.start))

    @property
    def stands_alone(self) -> bool:
        """Its value, if it has one, is in another phrase."""
        return self.rest.end == len(self.phrase.text) and not re.search(r"[\w☐☑☒✓✔]", self.rest.text)


def find_labels(phrase: Phrase) -> list[Label]:
    labels: list[Label] = []
    if not re.search(r"[^\W\d]", phrase.text):
        return labels
    for run, colon, follows_colon in runs_of_words(phrase):
        if follows_colon and not colon:
            continue  # it is the value
        if follows_colon:
            # A value runs into the next label, as in "Cashier: Ann Order No: 7".
            first = len(run) - 1
            while first > 0 and all(map(is_known, terms_of(run[first - 1][0]) or ["?"])):
                first -= 1
            run = run[first:]
        is_in_sentence = run[0][0].islower() and phrase.text.count(" ") > MAX_LABEL_WORDS
        is_prose = not colon and (len(run) > MAX_LABEL_WORDS or is_in_sentence)
        if is_prose and (run[-1].end() == len(phrase.text) or run[-1][0] in ("and", "or")):
            continue
        span = Span(phrase, run[-PROSE_WORDS if is_prose else 0 :][0].start(), run[-1].end())
        if colon and labels:
            labels[-1].rest = labels[-1].rest._replace(end=span.start)
        rest = Span(phrase, (colon or run[-1]).end(), len(phrase.text))
        if terms := terms_of(span.text + "#" * bool(colon and colon[0] == "#")):
            labels.append(Label(span, terms, rest, bool(colon), is_prose))
    return labels


def runs_of_words(phrase: Phrase) -> Iterator[tuple[list[re.Match[str]], re.Match[str] | None, bool]]:
    """Each with the colon that ends it, if one does, and whether it comes straight after one."""
    text = phrase.text
    values = [*find_dates(text), *(found for each in UNLIKE_LABELS for found in each.finditer(text))]
    in_values = {at for value in values for at in range(*value.span())}
    tokens = list(TOKEN.finditer(text))
    run: list[re.Match[str]] = []
    follows_colon = False
    for at, token in enumerate(tokens):
        following = tokens[at + 1][0] if at + 1 < len(tokens) else "0"
        # A rate or a count is part of a label that goes on, as in "VAT 20% due:" and "Address line 2:".
        is_inner = (
            bool(run)
            and not follows_colon
            and (
                ("%" in token[0] and not re.search(r"\d", following))
                or (len(token[0]) == 1 and following in COLONS)
            )
        )
        if token.start() not in in_values and token[0] in COLONS:
            if run:
                yield run, token, follows_colon
            run, follows_colon = [], follows_colon or bool(run)
        elif (token.start() in in_values or re.search(r"\d", token[0])) and not is_inner:
            if run:
                yield run, None, follows_colon
            run, follows_colon = [], False
        elif run or re.search(r"[\w%]", token[0]):
            run.append(token)
    if run:
        yield run, None, follows_colon
