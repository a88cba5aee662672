"""What was found out about a page. Code goes by a finding's kind; sentences are made only for people."""

from enum import StrEnum, auto

import msgspec

from mmserve.documents.boxes import Box


class Status(StrEnum):
    """From the best to the worst."""

    VERIFIED = auto()  # its words were held against evidence that is not their reader's own
    UNVERIFIED = auto()  # nothing was found wrong, and nothing could vouch for its words
    REPAIRED = auto()
    FLAGGED = auto()
    FAILED = auto()


class Kind(StrEnum):
    NOT_DRAWN = auto()
    REQUEST_FAILED = auto()
    CUT_OFF_BY_SERVER = auto()
    NO_LAYOUT = auto()
    INTERNAL_ERROR = auto()
    LACKS_PICTURES = auto()
    MISSING = auto()

    CUT_OFF = auto()
    LOOP = auto()
    UNREAD_PRINT = auto()
    NUMBERS_DIFFER = auto()
    WORDS_DIFFER = auto()
    WRONG_CELL = auto()
    ATTACHMENT_NOT_READ = auto()
    HANDWRITING = auto()
    SMALL_PRINT = auto()
    FAINT_PRINT = auto()
    UNKNOWN_SCRIPT = auto()

    BLANK = auto()
    CUT_OFF_MENDED = auto()
    LOOP_MENDED = auto()
    READ_AGAIN = auto()
    TAKEN_FROM_LAYER = auto()
    DROPPED = auto()
    CORRECTED = auto()
    TABLE_REBUILT = auto()
    REORDERED = auto()
    MISSING_FONT = auto()
    ENCODING_ASSUMED = auto()

    NO_CONFIDENCE = auto()

    # Of a result that was loaded from the JSON of a release that wrote only sentences.
    SAVED_PROBLEM = auto()
    SAVED_REPAIR = auto()


# The status that each kind gives its page, and its sentence, which follows "page 3". A sentence gets the count of
# the page's findings of that kind, and each of their values as a list.
KINDS: dict[Kind, tuple[Status, str]] = {
    Kind.NOT_DRAWN: (Status.FAILED, "failed: {reason}"),
    Kind.REQUEST_FAILED: (Status.FAILED, "failed: {reason}"),
    Kind.CUT_OFF_BY_SERVER: (Status.FAILED, "was cut off by the server ({reason})"),
    Kind.NO_LAYOUT: (
        Status.FAILED,
        "has no layout; check that the model is MinerU2.5 and keeps special tokens",
    ),
    Kind.INTERNAL_ERROR: (Status.FAILED, "failed: {reason}"),
    Kind.LACKS_PICTURES: (Status.FAILED, "lacks its pictures: {reason}"),
    Kind.MISSING: (Status.FAILED, "is missing, since it has not been read"),
    Kind.CUT_OFF: (Status.FLAGGED, "was cut off, at the token limit or in a loop"),
    Kind.LOOP: (Status.FLAGGED, "repeats itself; the model may have been in a loop"),
    Kind.UNREAD_PRINT: (Status.FLAGGED, "has print that the model did not read"),
    Kind.NUMBERS_DIFFER: (Status.FLAGGED, "has numbers that differ from its text layer: {number}"),
    Kind.WORDS_DIFFER: (Status.FLAGGED, "differs from its text layer in {count} place(s)"),
    Kind.WRONG_CELL: (Status.FLAGGED, "has a table with words in the wrong cell: {text}"),
    Kind.ATTACHMENT_NOT_READ: (Status.FLAGGED, "has {count} attachment(s) that were not read: {attachment}"),
    Kind.ENCODING_ASSUMED: (
        Status.REPAIRED,
        "is not in UTF-8, and was read as {encoding}; if any letters are wrong, save it as UTF-8",
    ),
    Kind.HANDWRITING: (
        Status.FLAGGED,
        "looks handwritten, and is probably misread; check it by eye, or use a model that reads handwriting",
    ),
    Kind.SMALL_PRINT: (
        Status.FLAGGED,
        "has print only {pixels} pixels high, and is probably misread; scan it at a higher resolution",
    ),
    Kind.FAINT_PRINT: (Status.FLAGGED, "has faint print, and is probably misread; scan it darker"),
    Kind.UNKNOWN_SCRIPT: (
        Status.FLAGGED,
        "is probably misread: its print is damaged, or in a script that the model does not know; "
        "try a cleaner scan, or a model for its language",
    ),
    Kind.BLANK: (Status.REPAIRED, "is blank, so the text that the model wrote for it was dropped"),
    Kind.CUT_OFF_MENDED: (Status.REPAIRED, "had a reply that was cut off"),
    Kind.LOOP_MENDED: (Status.REPAIRED, "had a reply that looped"),
    Kind.READ_AGAIN: (Status.REPAIRED, "had {count} block(s) read again"),
    Kind.TAKEN_FROM_LAYER: (Status.REPAIRED, "had {count} block(s) taken from the text layer"),
    Kind.DROPPED: (Status.REPAIRED, "had {count} block(s) dropped that the text layer contradicts"),
    Kind.CORRECTED: (Status.REPAIRED, "had {count} misreading(s) corrected from the text layer"),
    Kind.TABLE_REBUILT: (Status.REPAIRED, "had {count} table(s) rebuilt from the text layer"),
    Kind.REORDERED: (Status.REPAIRED, "was put in the order of its numbering"),
    Kind.MISSING_FONT: (
        Status.REPAIRED,
        "uses the font {font}, which is neither embedded nor installed; "
        "to have it drawn, install a CJK font such as fonts-wqy-microhei or fonts-noto-cjk",
    ),
    Kind.NO_CONFIDENCE: (
        Status.UNVERIFIED,
        "has no unsure words marked, since its replies came without logprobs; "
        "to have them marked, read it into a new folder with a model or a server that gives them",
    ),
    Kind.SAVED_PROBLEM: (Status.FLAGGED, "{reason}"),
    Kind.SAVED_REPAIR: (Status.REPAIRED, "{reason}"),
}
MAX_LISTED_VALUES = 10


class Finding(msgspec.Struct):
    kind: Kind
    box: Box | None = None  # None if it is about the whole page
    values: dict[str, str] = {}

    @property
    def status(self) -> Status:
        return KINDS[self.kind][0]


def failure(kind: Kind, reason: object) -> Finding:
    return Finding(kind, values={"reason": str(reason)})


def sentences(findings: list[Finding], *statuses: Status) -> list[str]:
    """One for each kind of finding that has one of these statuses."""
    by_kind: dict[Kind, list[Finding]] = {}
    for finding in findings:
        if finding.status in statuses:
            by_kind.setdefault(finding.kind, []).append(finding)
    return [describe(kind, group) for kind, group in by_kind.items()]


def describe(kind: Kind, findings: list[Finding]) -> str:
    def listed(name: str) -> str:
        distinct = dict.fromkeys(finding.values[name] for finding in findings)
        return ", ".join(list(distinct)[:MAX_LISTED_VALUES])

    return KINDS[kind][1].format(count=len(findings), **{name: listed(name) for name in findings[0].values})
