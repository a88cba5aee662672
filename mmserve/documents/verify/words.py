"""The checks on a block's words."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import product

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.confidence import vouch_for_words
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Cell, Correction, Hyperlink, Style, WordConfidence, table_text
from mmserve.documents.plan.text import written
from mmserve.documents.verify.account import Account, holders_of, holds
from mmserve.documents.verify.differences import VERBATIM_TYPES, Difference, Verdict, differences, is_mostly
from mmserve.documents.verify.tokens import CURRENCIES, has_maths, tokenise

SYMBOL = re.compile(r"\s*[•·▪◦●■☐☑☒✓✔]\s*")
LONE_CHARACTER = re.compile(r"\s*\S\s+")
SPACINGS = ((re.compile(r"\b(\w+)( )([.,;:)])(?=\s|$)"), ""), (re.compile(r"\b([^\W\d]{3,})()(\d+)\b"), " "))


def splice(holder: Block | Cell, place: slice, text: str, styles: list[Style]) -> None:
    """Keeps the holder's own styles, links and confidences on their characters."""
    end = place.start + len(text)
    spans: list[Style | Hyperlink | WordConfidence] = [*holder.styles, *holder.links, *holder.confidences]
    for span in spans:
        span.start, span.end = (
            edge + end - place.stop if edge >= place.stop else min(edge, end)
            for edge in (span.start, span.end)
        )
    added = [Style(style.kind, place.start + style.start, place.start + style.end) for style in styles]
    holder.styles = sorted([*holder.styles, *added], key=lambda style: style.start)
    holder.text = holder.text[: place.start] + text + holder.text[place.stop :]


def places_of(difference: Difference) -> tuple[slice, slice]:
    """What to replace in the holder's text, and with what of the layer's."""
    text, layer = difference.holder.text, difference.passage.layer.text
    read, printed = difference.read, difference.layer
    if read and printed and (difference.is_swap_only or len(read) == len(printed) == 1):
        ours, theirs = slice(read[0].start, read[-1].end), slice(printed[0].start, printed[-1].end)
        # A column's currency sign often stands apart from its numbers.
        keeps_sign = text[ours.start] in CURRENCIES and text[ours.start] not in layer[theirs]
        return slice(ours.start + keeps_sign, ours.stop), theirs
    ours, theirs = difference.surroundings()
    # The model sees a bullet or a tick box for what it is, where the layer has a letter or nothing.
    if symbol := SYMBOL.match(text, ours.start, ours.stop):
        glyph = LONE_CHARACTER.match(layer, theirs.start, theirs.stop)
        return slice(symbol.end(), ours.stop), slice(glyph.end() if glyph else theirs.start, theirs.stop)
    return ours, theirs


def box_of(difference: Difference) -> Box | None:
    boxes = [difference.passage.layer.word_of(token).box for token in difference.layer]
    return enclosing(boxes).padded(0, 0) if boxes else difference.passage.block.box


def invented_blocks(account: Account) -> list[Block]:
    """Those that read no line and have no other print under them: what they say, the page says nowhere."""
    unbacked = [each.block for each in account.compared() if not (each.lines or each.has_other_ink)]
    balance = account.balance(account.passages) if unbacked else Counter()
    return [
        block
        for block in unbacked
        if (is_mostly(tokenise(block.text), balance, 1) and not has_maths(block.text))
        or (not block.text.strip() and any(holds(block, line) for line in account.lost))
    ]


def correct_words(account: Account) -> Iterator[Finding]:
    findings = []
    # From the end, so that the places of the others stay as they are.
    for difference in reversed(list(differences(account, Verdict.MISREAD))):
        holder, block, layer = difference.holder, difference.passage.block, difference.passage.layer
        ours, theirs = places_of(difference)
        now = layer.shown[theirs].strip()
        is_struck = bool(difference.layer) and all(token.is_struck for token in difference.layer)
        correction = Correction(holder.text[ours].strip(), f"~~{now}~~" if is_struck else now)
        splice(holder, ours, layer.text[theirs], layer.styles_in(theirs))
        block.corrections = [correction, *block.corrections]
        if block.cells:
            block.text = table_text(block.cells)
        findings.append(
            Finding(Kind.CORRECTED, box_of(difference), {"was": correction.was, "now": correction.now})
        )
    return reversed(findings)


def flag_words(account: Account) -> Iterator[Finding]:
    for difference in differences(account, Verdict.DISPUTED, Verdict.MISREAD):
        read, layer = difference.read_text, difference.layer_text
        values = {"read": read, "layer": layer}
        if all(token.is_number for token in difference.read or difference.layer):
            yield Finding(Kind.NUMBERS_DIFFER, box_of(difference), {"number": read or layer, **values})
        else:
            yield Finding(Kind.WORDS_DIFFER, box_of(difference), values)


def confirm_words(account: Account) -> None:
    """A word that the text layer has too is no longer unsure."""
    doubted: dict[int, list[range]] = defaultdict(list)  # by the holder's id
    for difference in differences(account, Verdict.UNKNOWN, Verdict.DISPUTED, Verdict.MISREAD):
        for holder, token in (difference.tokens[index] for index in difference.read_range):
            doubted[id(holder)].append(range(token.start, token.end))
    for passage in account.compared():
        for holder in holders_of(passage.block):
            if passage.lines and holder.confidences:
                vouch_for_words(holder, doubted[id(holder)])


def is_vouched_for(account: Account) -> bool:
    """Whether trusted words stand behind all that the blocks say, but for figures."""
    return (
        any(line.is_legible for line in account.evidence.lines)
        and not any(block.type == "formula" for block in account.blocks)
        and len(account.passages) == len(account.blocks)
        and not any(difference.read for difference in differences(account, Verdict.UNKNOWN))
    )


def respace(account: Account) -> None:
    """Drops a space that the model put before punctuation, and restores one between a word and a number."""
    for passage, (pattern, space) in product(account.compared(), SPACINGS):
        block, layer = passage.block, passage.layer.shown
        for match in reversed([] if block.type in VERBATIM_TYPES else list(pattern.finditer(block.text))):
            if match[1] + space + match[3] in layer and match[0] not in layer:
                splice(block, slice(*match.span(2)), space, [])


def letter_figures(account: Account) -> None:
    """The words in a figure become its text."""
    for passage in account.passages:
        words = [word for line in passage.lines if line.is_legible for word in line.trusted]
        if passage.block.type == "figure" and words:
            passage.block.text = written(words).text
            passage.block.confidences = []
