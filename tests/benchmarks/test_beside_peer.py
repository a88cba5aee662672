"""The benchmark's report, on a small log."""

import json

from benchmarks.beside_peer import report

OURS = "page: image only"
PEER = "page: peer"


def ratio_lines(runs, tmp_path, capsys):
    log = tmp_path / "log.jsonl"
    entries = [{"label": label, "case": case, "seconds": seconds} for label, case, seconds in runs]
    log.write_text("\n".join(map(json.dumps, entries)))
    report(log)
    return [line for line in capsys.readouterr().out.splitlines() if " / " in line]


def test_each_run_is_divided_by_its_own_pages_run(tmp_path, capsys):
    runs = [
        (OURS, "short", 1),
        (PEER, "short", 4),
        (OURS, "middle", 10),
        (PEER, "middle", 10),
        (OURS, "long", 20),
        (PEER, "long", 60),
        (OURS, "never given to the peer", 500),
    ]
    assert ratio_lines(runs, tmp_path, capsys) == [f"seconds: {PEER} / {OURS} = 3.000  (1.000 to 4.000, n=3)"]


def test_an_interrupted_round_does_not_shift_the_later_pairs(tmp_path, capsys):
    runs = [(OURS, "a", 100), (OURS, "a", 1), (PEER, "a", 2), (OURS, "a", 10), (PEER, "a", 30)]
    assert ratio_lines(runs, tmp_path, capsys) == [f"seconds: {PEER} / {OURS} = 2.500  (2.000 to 3.000, n=2)"]


def test_every_later_pass_is_paired_with_the_first(tmp_path, capsys):
    runs = [("launch: first pass", "a", 10), *[("launch: later pass", "a", s) for s in (8, 9, 11)]]
    [line] = ratio_lines(runs, tmp_path, capsys)
    assert line.endswith("= 0.900  (0.800 to 1.100, n=3)")
