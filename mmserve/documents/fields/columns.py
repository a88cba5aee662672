"""Which column holds which property, and the columns of lines that have no grid."""

import re
from collections.abc import Collection, Iterable, Iterator
from functools import lru_cache

from mmserve.documents.fields.phrases import Phrase, Span
from mmserve.documents.fields.terms import is_known, is_same, terms_of
from mmserve.documents.fields.values import find_figures

# In a header, these mean the same.
SAME_COLUMN = {
    "item": "description",
    "name": "description",
    "title": "description",
    "detail": "description",
    "total": "amount",
    "subtotal": "amount",
    "code": "number",
    "percent": "price",
}
QUALIFIERS = frozenset({"untaxed", "gross", "net", "unit"})
GENERIC = frozenset({"amount", "number"})
FIGURES = frozenset({"quantity", "price", "amount", "total", "discount"})
# A row whose words are all among these sums others up.
SUMMARY = FIGURES | QUALIFIERS | {"subtotal", "tax", "rounding", "due", "paid", "cash", "change", "final"}
MAX_HEADER_WORDS = 6
MAX_LINE_CHARACTERS = 200  # a longer one is a paragraph
MAX_ROW_GAP = 4  # in heights of a line; more ends a table

Row = dict[int, list[Span]]  # by column


def column_terms(terms: Collection[str]) -> frozenset[str]:
    # "Rate" alone is a price, "Total price" an amount, and "Item code" a code.
    own = {SAME_COLUMN.get(term, term) for term in terms if term != "percent" or len(terms) == 1}
    if "amount" in own and "total" in terms:
        own.discard("price")
    return frozenset(own - {"description"} or own)


@lru_cache(maxsize=4096)
def header_score(wanted: frozenset[str], header: str) -> float:
    """From 0 to 1. `wanted` are a property's `column_terms`."""
    if len(header.split()) > MAX_HEADER_WORDS:
        return 0
    terms = column_terms(terms_of(header))
    offered = {next((own for own in wanted if is_same(own, term)), term) for term in terms}
    needed = (wanted - QUALIFIERS - GENERIC) or (wanted - QUALIFIERS) or wanted
    if needed <= offered:
        is_other = needed <= GENERIC and any(map(is_known, offered - wanted - QUALIFIERS - GENERIC))
        return 0 if is_other else len(wanted & offered) / len(wanted | offered)
    # A list of things with one figure each calls it by either name.
    return 0.2 * ({*wanted, *offered} - {"untaxed", "gross", "net"} == {"price", "amount"} and bool(offered))


def words_in(spans: Iterable[Span]) -> set[str]:
    terms = terms_of(re.sub(r"\S*[\d%]\S*", " ", " ".join(span.text[:MAX_LINE_CHARACTERS] for span in spans)))
    return {term for term in terms if len(term) > 1 or not term.isascii()}


def is_total(spans: list[Span]) -> bool:
    terms = words_in(spans)
    has_figure = any(re.search(r"\d", span.text) for span in spans)
    return (
        has_figure
        and bool(terms & {"total", "subtotal"})
        and len(terms - SUMMARY - {"item", "document", "sale"}) <= 1
    )


def is_summary(spans: list[Span]) -> bool:
    terms = words_in(spans)
    return is_total(spans) or (terms <= SUMMARY and bool(terms - {"unit", "quantity"}))


def header_spans(row: list[Phrase]) -> list[Span]:
    """Narrow paper leaves only a space between two headers, as in "Item Qty Price"."""
    spans = []
    for phrase in row:
        start = 0
        for word in phrase.words[1:] if len(phrase.words) <= 2 * MAX_HEADER_WORDS else []:
            before, rest = terms_of(phrase.text[start : word.start]), terms_of(phrase.text[word.start :])
            own = (
                rest[: 1 + (rest[:2] == ("unit", "price"))]
                if terms_of(phrase.text[word.start : word.end])
                else ()
            )
            is_whole = (FIGURES | {"item", "description"}).intersection(before) and before[-1] != "total"
            opens = (FIGURES | {"item", "description"}).intersection(own)
            if is_whole and opens and column_terms(before) != column_terms(own) and before[-1] != "unit":
                spans.append(Span(phrase, start, word.start).stripped())
                start = word.start
        spans.append(Span(phrase, start, len(phrase.text)))
    return spans


def rows_under(header: list[Span], lines: Iterable[list[Phrase]]) -> Iterator[Row]:
    """Up to a total, a wide gap, or the same header again."""
    above = header[0].phrase.frame
    are_apart = len({span.frame for span in header}) == len(header)
    for line in lines:
        frame = line[0].frame
        is_again = [span.text for span in header_spans(line)] == [span.text for span in header]
        if (
            frame.top - above.bottom > MAX_ROW_GAP * frame.height
            or is_again
            or is_total([each.whole for each in line])
        ):
            return
        is_one_run = len(line) == 1 and len(split_figures(line)[1]) > line[0].is_exact
        yield by_place(line, header) if are_apart and not is_one_run else by_order(line, header)
        above = frame


def by_place(line: list[Phrase], header: list[Span]) -> Row:
    row: Row = {}
    for phrase in line:
        shared = [span.frame.shared_width(phrase.frame) for span in header]
        row.setdefault(shared.index(max(shared)), []).append(phrase.whole)
    return row


def by_order(line: list[Phrase], header: list[Span]) -> Row:
    """Where places say nothing, a line's last figures are those of the last columns."""
    words, figures = split_figures(line)
    terms = [terms_of(span.text) for span in header]
    worded = next((at for at, own in enumerate(terms) if column_terms(own) == {"description"}), 0)
    counted = [at for at, own in enumerate(terms) if at > worded and FIGURES.intersection(own)]
    row = {column: [figure] for column, figure in zip(reversed(counted), reversed(figures), strict=False)}
    if worded and words and (count := re.match(r"\d+\b ?", words[0].text)):
        row[worded - 1] = [words[0].part(0, count.end()).stripped()]
        words[0] = words[0].part(count.end())
    if words := [span for span in words if span.text]:
        row[worded] = words
    return row


def split_figures(line: list[Phrase]) -> tuple[list[Span], list[Span]]:
    """Its words, and the figures that end it. A tax's letters may follow them."""
    words = [phrase.whole for phrase in line]
    figures: list[Span] = []
    while words:
        last = words.pop()
        if len(last.text) > MAX_LINE_CHARACTERS:
            return [*words, last], figures
        for figure in reversed(list(find_figures(last.text))):
            if not re.fullmatch(r"\W*" if figures else r"\W*(?: ?[A-Z]{1,2})?", last.text[figure.end :]):
                break
            figures.insert(0, last.part(figure.start, figure.end))
            signs = re.search(
                rf"(?:(?<!\S)[xX@*] ?)?(?:{re.escape(figure.currency)}\.?)? *$", last.text[: figure.start]
            )
            last = last.part(0, signs.start() if signs else figure.start)
        if len(last.text.strip()) > 2 and terms_of(last.text):
            return [*words, last.stripped()], figures
    return words, figures
