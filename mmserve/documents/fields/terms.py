"""The terms of a label or of a field's name: its words, in the form in which they are compared."""

import re
import unicodedata
from functools import cache, lru_cache

from babel.core import get_global
from babel.numbers import get_currency_symbol, get_territory_currencies
from rapidfuzz.distance import Levenshtein

from mmserve.documents.fields.vocabulary import FILLERS, LOCAL_SIGNS, SYNONYMS
from mmserve.documents.text import without_accents

HAN = "\u3040-\u30ff\u3400-\u9fff"
WORD = re.compile(rf"[{HAN}]|n°|[^\W\d_{HAN}]+|#|(?<!\d)(?<!\d )%|(?<![\w.,])\d+(?![\w.,%])")
CAMEL_HUMP = re.compile(r"(?<=[a-z]{2})(?=[A-Z][a-z]|[A-Z]{2})|(?<=[A-Z]{2})(?=[A-Z][a-z]{2})")
MAX_PHRASE_WORDS = 4
MAX_STEM_LETTERS = 20
MIN_LETTERS_TO_MISSPELL = 6  # shorter words that differ by one letter are other words

Terms = tuple[str, ...]


def words_of(text: str) -> Terms:
    plain = unicodedata.normalize("NFKC", without_accents(CAMEL_HUMP.sub(" ", text)))
    return tuple(WORD.findall(plain.casefold().replace("_", " ")))


def read_synonyms() -> dict[Terms, Terms]:
    concepts: dict[Terms, Terms] = {}
    for name, listed in SYNONYMS.items():
        for words in map(words_of, (name, *listed.split())):
            concepts[words] = (*concepts.get(words, ()), name)
    return concepts


CONCEPTS = read_synonyms()
IGNORED = frozenset(FILLERS.split())


@cache
def currencies() -> dict[str, frozenset[str]]:
    """The codes of today's currencies, by each code and symbol that stands for them."""
    found: dict[str, set[str]] = {sign: set(codes.split()) for sign, codes in LOCAL_SIGNS.items()}
    for territory in get_global("territory_currencies"):
        for code in get_territory_currencies(territory):
            found.setdefault(code, set()).add(code)
            found.setdefault(get_currency_symbol(code, "en"), set()).add(code)
    # These codes are also words, as a receipt in capitals prints them.
    return {
        sign: frozenset(codes)
        for sign, codes in found.items()
        if sign not in ("ALL", "TOP", "CUP", "PEN", "TRY")
    }


@lru_cache(maxsize=4096)
def terms_of(text: str) -> Terms:
    words = words_of(text)
    terms: list[str] = []
    at = 0
    while at < len(words):
        size = next((n for n in range(MAX_PHRASE_WORDS, 0, -1) if words[at : at + n] in CONCEPTS), 0)
        terms += CONCEPTS[words[at : at + size]] if size else terms_of_word(words[at])
        at += size or 1
    if {"gross", "untaxed"} & set(terms) and terms[0] != "tax":
        terms = [
            term for term in terms if term not in ("tax", "percent")
        ]  # "total including 6% tax" is no tax
    for kind, part in ("email", "address"), ("url", "address"), ("phone", "number"), ("currency", "code"):
        if kind in terms:
            terms = [term for term in terms if term != part]
    return tuple(dict.fromkeys(terms))


def terms_of_word(word: str) -> Terms:
    if word in IGNORED or word.upper() in currencies() or word.title() in currencies():
        return ()
    singular = re.sub(r"(?<=...)(?<!s)s$", "", re.sub(r"(?<=..)ies$", "y", word))
    if (singular,) in CONCEPTS:
        return CONCEPTS[singular,]
    # A compound, as German and Dutch write them, or two words whose space was lost.
    for cut in range(3, min(len(word) - 1, MAX_STEM_LETTERS)):
        head, tail = word[:cut], (word[cut:],)
        for stem in (head,), (head.removesuffix("s"),):
            if stem in CONCEPTS and tail in CONCEPTS:
                return CONCEPTS[stem] + CONCEPTS[tail]
    return (singular,)


def is_known(term: str) -> bool:
    return term in SYNONYMS


def is_same(term: str, other: str) -> bool:
    """Allows for one misread letter, and for "licence" beside "license"."""
    if term == other or min(len(term), len(other)) < MIN_LETTERS_TO_MISSPELL:
        return term == other
    return term[0] == other[0] and Levenshtein.distance(term, other, score_cutoff=1) <= 1
