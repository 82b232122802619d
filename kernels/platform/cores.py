"""The cores and the memory that this process may use, which in a container are less than the machine has."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from numbers import Integral
from pathlib import Path

from tilewright.kernels.errors import InputError


def allowed_cores() -> set[int]:
    """Empty where the system has no affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores that CPU affinity and cgroup quotas leave us. `root` is where /proc and /sys are found."""
    cores = len(allowed_cores()) or os.cpu_count() or 1
    for group in _control_groups(root, "cpu"):
        match _numbers(group / "cpu.max") or _numbers(group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"):
            case [quota, period] if quota > 0:
                # Rounded down: a thread too many spends the quota early, and then every thread is stopped.
                cores = min(cores, max(1, quota // period))
    return cores


def available_memory(root: Path = Path("/")) -> int:
    """The bytes that could be allocated now without swapping or being killed."""
    free = _field(root / "proc/meminfo", "MemAvailable:")
    available = free * 1024 if free is not None else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return int(min(available, *map(_memory_left, _control_groups(root, "memory")), math.inf))


def _memory_left(group: Path) -> float:
    second_version = _numbers(group / "memory.max", group / "memory.current")
    match second_version or _numbers(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"):
        case [limit, used]:
            # Usage includes the page cache, which the system gives up on demand.
            cached = (_field(group / "memory.stat", f"(?:total_)?{age}_file") or 0 for age in ("active", "inactive"))
            return max(0, min(limit, limit - used + sum(cached)))
    return math.inf


def _control_groups(root: Path, controller: str) -> Iterator[Path]:
    """Our group and its ancestors, whose limits bind us too. A container sees its own group as the topmost."""
    for line in system_text(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controllers and controller)
            group = Path(name.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """The integers that the files hold; none if a file says "max"."""
    with suppress(ValueError):
        return [int(word) for path in paths for word in system_text(path).split()]
    return []


def _field(path: Path, name: str) -> int | None:
    found = re.search(rf"^{name}\s+(\d+)", system_text(path), re.MULTILINE)
    return int(found[1]) if found else None


def system_text(path: Path) -> str:
    """A file of /proc or /sys. Empty where the system has none."""
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def thread_count(threads: int | None) -> int:
    """`threads`, checked; by default, the cores that the process may use."""
    if threads is None:
        return usable_cores()
    if isinstance(threads, bool) or not isinstance(threads, Integral) or not 1 <= threads < 2**31:
        raise InputError(f"threads must be a whole number of at least 1, or None for all cores, not {threads!r}")
    return int(threads)
