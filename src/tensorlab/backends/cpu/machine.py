"""What this process may use of the machine."""

from __future__ import annotations

import math
import os
import platform
from pathlib import Path

from tensorlab.core.errors import InvalidValueError

_MAX_THREADS = 256  # as in runtime.h


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def processor_name() -> str:
    for line in _read(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine() or "unknown processor"


def quota_cores(root: Path = Path("/")) -> float:
    """The cores' worth of time that this process's control groups allow; inf if any amount."""
    cores = math.inf
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / controllers
        for part in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            # Version 2 has "quota period" in one file, version 1 in two. No limit is max or -1.
            names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = " ".join(_read(mount / part / name) for name in names).split()
            if len(fields) == 2 and all(field.isdigit() for field in fields):
                cores = min(cores, int(fields[0]) / int(fields[1]))
    return cores


def usable_cores() -> int:
    """The cores that affinity and control groups leave to this process."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(round(min(count or 1, quota_cores(), _MAX_THREADS)), 1)


def thread_count() -> int:
    """$TENSORLAB_NUM_THREADS, or else `usable_cores`."""
    setting = os.environ.get("TENSORLAB_NUM_THREADS", "").strip()
    if not setting:
        return usable_cores()
    if not (setting.isascii() and setting.isdigit() and 1 <= int(setting) <= _MAX_THREADS):
        raise InvalidValueError(
            f"TENSORLAB_NUM_THREADS must be a number from 1 to {_MAX_THREADS}, got {setting!r}"
        )
    return int(setting)
