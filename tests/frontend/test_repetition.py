import random

import pytest

from mmserve.frontend.repetition import LoopGuard

CELL = 1
ROW_END = 2


def end_of(tokens, step=5, min_tokens=0):
    guard = LoopGuard(lambda ids: "".join("<nl>" if token == ROW_END else "x" for token in ids), min_tokens)
    for start in range(0, len(tokens), step):
        if kept := guard.push(tokens[start : start + step]):
            return start + kept
    return None


def prose(length, seed=0):
    return random.Random(seed).choices(range(10, 150_000), k=length)


@pytest.mark.parametrize(("period", "end"), [(1, 640), (7, 640), (100, 1344), (400, 4928)])
def test_a_loop_ends_at_the_same_token_however_it_arrives(period, end):
    tokens = prose(100) + prose(period, seed=1) * (6000 // period)
    assert {end_of(tokens, step) for step in (1, 8, 1000)} == {end}


def test_what_repeats_for_a_reason_survives():
    empty_table = ([CELL] * 19 + [ROW_END]) * 200
    assert end_of(prose(50) + empty_table + prose(50)) is None
    assert end_of(prose(150) * 10 + prose(50, seed=1)) is None
    assert end_of([CELL] * 1000, min_tokens=1001) is None


def test_a_table_without_end_does_not():
    assert end_of([CELL, CELL, ROW_END] * 2000) == 4096
