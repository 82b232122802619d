"""Kinds of core, and sockets. A kernel that the system moves between them has two times, and neither holds."""

import os
from collections.abc import Iterator, Set
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tilewright.kernels.platform import host
from tilewright.kernels.platform.cores import allowed_cores, system_text

SAME_KIND = 0.85  # of the highest speed: cores of one design differ a little in their top clock
_SPEEDS = ("cpu_capacity", "cpufreq/cpuinfo_max_freq")  # Arm's; and for AMD's compact cores, whose capacities are equal
_CPUS = "sys/devices/system/cpu"


class TimingCores(NamedTuple):
    cores: frozenset[int]
    description: str  # empty where all cores are alike


def timing_cores(threads: int, allowed: Set[int] | None = None, root: Path = Path("/")) -> TimingCores:
    """Where to time a kernel: on the fastest kind of core if that suffices for `threads`, in as few sockets as do."""
    allowed = frozenset(allowed_cores() if allowed is None else allowed)
    if not allowed:
        return TimingCores(allowed, _without_affinity(threads))
    fastest = fastest_cores(allowed, root)
    if threads > len(fastest) < len(allowed):
        return TimingCores(allowed, f"all {len(allowed)} cores, of which only {len(fastest)} are performance cores")
    sockets, chosen, physical = _sockets(fastest, root), {}, 0
    for socket, (cores, count) in sockets.items():
        if physical < threads:  # a core's second thread does not count: left alone, the system would not use it first
            chosen[socket], physical = cores, physical + count
    cores = frozenset().union(*chosen.values())
    kind = "performance cores" if fastest != allowed else "cores"
    place = f" of socket{'s' * (len(chosen) > 1)} {', '.join(chosen)}" if len(sockets) > 1 else ""
    return TimingCores(cores, f"the {len(cores)} {kind}{place}" if fastest != allowed or place else "")


@contextmanager
def on_timing_cores(threads: int) -> Iterator[None]:
    allowed = allowed_cores()
    move_to(timing_cores(threads, allowed).cores)
    try:
        yield
    finally:
        move_to(allowed)


def move_to(cores: Set[int]) -> None:
    """Moves every thread of this process."""
    if cores != allowed_cores():
        for thread in os.listdir("/proc/self/task"):
            with suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread), cores)


@cache
def fastest_cores(allowed: frozenset[int], root: Path = Path("/")) -> frozenset[int]:
    """The cores of the fastest kind among `allowed`: all, if there is one kind or the system does not say."""
    with suppress(ValueError):  # Intel names them
        return allowed & _parse_list(system_text(root / "sys/devices/cpu_core/cpus")) or allowed
    for name in _SPEEDS:
        with suppress(ValueError):
            speeds = {core: int(system_text(root / _CPUS / f"cpu{core}" / name)) for core in allowed}
            least = SAME_KIND * max(speeds.values())
            if min(speeds.values()) < least:
                return frozenset(core for core in allowed if speeds[core] >= least)
    return allowed


@cache
def _sockets(cores: frozenset[int], root: Path) -> dict[str, tuple[frozenset[int], int]]:
    """Each socket's share of `cores` and how many physical cores that is, the largest first."""
    sockets: dict[str, dict[int, str]] = {}
    for core in sorted(cores):
        folder = root / _CPUS / f"cpu{core}/topology"
        siblings = system_text(folder / "thread_siblings_list") or str(core)
        sockets.setdefault(system_text(folder / "physical_package_id"), {})[core] = siblings
    found = {socket: (frozenset(members), len(set(members.values()))) for socket, members in sockets.items()}
    if all(count == 1 for _, count in found.values()):  # many hypervisors give each core a socket of its own
        return {"": (cores, len(found))}
    return dict(sorted(found.items(), key=lambda item: -item[1][1]))


def _without_affinity(threads: int) -> str:
    """macOS cannot be told where to run a thread. It fills the performance cores first, unless we are in background."""
    if host.sysctl_number("hw.nperflevels") < 2:
        return ""
    fast = host.sysctl_number("hw.perflevel0.logicalcpu")
    if threads > fast:
        return f"all {host.sysctl_number('hw.logicalcpu')} cores, of which only {fast} are performance cores"
    return f"the {fast} performance cores, which the system prefers but does not promise"


def _parse_list(text: str) -> set[int]:
    """Reads `0-3,8`."""
    spans = [span.split("-") for span in text.split(",")]
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
