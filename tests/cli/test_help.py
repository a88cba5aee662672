"""What `mmserve parse` says when it is asked for help, or given too little."""

import re

import pytest

from mmserve.cli.main import main


def said(capsys, *words):
    with pytest.raises(SystemExit) as stop:
        main(["parse", *words])
    return stop.value.code, "".join(capsys.readouterr())


def test_help_leads_with_examples_and_leaves_the_engine_to_help_all(capsys):
    status, short = said(capsys, "--help")
    assert status == 0 and len(short.splitlines()) <= 35
    assert short.index("mmserve parse report.pdf") < short.index("\n  --json")
    status, whole = said(capsys, "--help-all")
    assert status == 0 and "--max-num-seqs" in whole and "--max-num-seqs" not in short
    assert set(re.findall(r"\n  (--[\w-]+)", short)) < set(re.findall(r"--[\w-]+", whole))


@pytest.mark.parametrize(
    ("words", "cause"),
    [([], "INPUT"), (["-o", "out"], "INPUT"), (["a.pdf"], "-o DIR"), (["a.pdf", "--pages"], "--pages")],
)
def test_a_missing_argument_gets_one_line_and_a_hint(capsys, words, cause):
    status, text = said(capsys, *words)
    error, hint = text.splitlines()
    assert status == 2 and cause in error and "mmserve parse report.pdf -o out" in hint
