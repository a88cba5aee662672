"""The web page has words for all that the server can tell it. These need no browser."""

import re
from pathlib import Path
from typing import get_args

from mmserve.documents.findings import KINDS, Kind, Status
from mmserve.documents.model import BlockType, Source
from mmserve.documents.read.activity import Stage
from mmserve.errors import Fault
from mmserve.server.documents.page import web_files

GROUPS = {Status.FAILED: "problems", Status.FLAGGED: "problems", Status.REPAIRED: "repairs"}
UPLOAD_DOC = Path(__file__).parents[3] / "docs/upload.md"
NEVER_SHOWN = {"bad_url", "keeps_nothing", "unfinished"}


def table(file, name):
    """The strings of an object in one of the page's files."""
    found = re.search(rf"^  {name}: \{{(.*?)\}},$", web_files()[file].decode(), re.MULTILINE | re.DOTALL)
    return dict(re.findall(r'(\w+): "(.*?)"', found[1]))


def placeholders(sentence):
    return set(re.findall(r"\{(\w+)\}", sentence))


def test_every_kind_of_finding_has_its_chinese():
    for kind in Kind:
        status, english = KINDS[kind]
        group = GROUPS.get(status, "remarks")
        chinese = table("chinese.js", group).get(kind, "")
        assert re.search("[\u4e00-\u9fff]", chinese), f"add {kind} to {group} in web/chinese.js"
        assert placeholders(chinese) == placeholders(english) - {"reason"}, kind


def test_every_documented_reason_for_an_error_is_explained_in_both_languages():
    rows = re.findall(r"^\| \d{3}.*?\|(.*?)\|(.*?)\|", UPLOAD_DOC.read_text(), re.MULTILINE)
    values = {reason: named for reasons, named in rows for reason in re.findall(r"`(\w+)`", reasons)}
    assert set(Fault) < set(values)
    for file in ("english.js", "chinese.js"):
        errors = table(file, "errors")
        for reason in values.keys() - NEVER_SHOWN:
            assert placeholders(errors[reason]) == set(re.findall(r"`(\w+)`", values[reason])), reason


def test_every_stage_source_and_type_has_a_name():
    for file in ("english.js", "chinese.js"):
        for name, members in [("stages", Stage), ("sources", Source), ("types", get_args(BlockType))]:
            assert set(table(file, name)) == set(members)
