"""The count of cores, on made-up cgroup trees."""

import os

import pytest

from mmserve.host import cores

V1 = "5:cpuset:/other\n4:cpu,cpuacct:/docker/abc\n0::/\n"


def v1_quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        pytest.param(None, {}, 8, id="no cgroups"),
        pytest.param("0::/\n", {"cpu.max": "max 100000"}, 8, id="no quota"),
        pytest.param("0::/\n", {"cpu.max": "250000 100000"}, 2, id="rounded down"),
        pytest.param("0::/\n", {"cpu.max": "5000 10000"}, 1, id="under one core"),
        pytest.param("0::/\n", {"cpu.max": "6400000 100000"}, 8, id="affinity is tighter"),
        pytest.param(
            "0::/pod/app\n",
            {"pod/cpu.max": "300000 100000", "pod/app/cpu.max": "400000 100000", "x/cpu.max": "1 1"},
            3,
            id="a parent is tighter",
        ),
        pytest.param(V1, v1_quota("cpu,cpuacct/docker/abc", 400000), 4, id="version 1 on the host"),
        pytest.param(V1, v1_quota("cpu,cpuacct", 400000), 4, id="version 1 in a container"),
        pytest.param(V1, v1_quota("cpu,cpuacct", -1), 8, id="version 1 without a quota"),
    ],
)
def test_the_tighter_of_affinity_and_quota(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    monkeypatch.setattr(cores, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cores, "CGROUP_MOUNT", tmp_path)
    if membership:
        (tmp_path / "cgroup").write_text(membership)
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert cores.count_cores() == expected
