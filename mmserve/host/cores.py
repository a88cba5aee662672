"""How many cores this process can keep busy."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")


def count_cores() -> int:
    """The cores in the affinity mask, or fewer under a CPU quota such as `docker run --cpus` sets.

    A quota is rounded down: one busy thread too many gets every thread paused until the next period.
    """
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, int(min([allowed, *cpu_quotas()])))


def cpu_quotas() -> Iterator[float]:
    """In cores, for each cgroup that has one."""
    for folder in cpu_cgroups():
        with suppress(OSError):  # version 2
            quota, period = (folder / "cpu.max").read_text().split()
            if quota != "max":
                yield int(quota) / int(period)
        with suppress(OSError):  # version 1, where -1 means no quota
            microseconds = int((folder / "cpu.cfs_quota_us").read_text())
            if microseconds > 0:
                yield microseconds / int((folder / "cpu.cfs_period_us").read_text())


def cpu_cgroups() -> Iterator[Path]:
    """This process's cgroup and all above it, since their quotas apply too.

    Some may not exist: a container can be told the host's path, and have its own cgroup mounted as the root.
    """
    if not OWN_CGROUPS.exists():
        return
    for line in OWN_CGROUPS.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):  # version 2 names no controllers
            group = PurePosixPath(name.lstrip("/"))
            for level in (group, *group.parents):
                yield CGROUP_MOUNT / controllers / level
