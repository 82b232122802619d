"""Performance and efficiency cores. A kernel that the system moves between them has two times, and neither holds."""

import contextlib
import os
from pathlib import Path

SAME_KIND = 0.85  # of the highest capacity: cores of one design differ a little in their top clock


def fastest_cores(allowed: set[int], devices: Path = Path("/sys/devices")) -> set[int]:
    """The cores of the fastest kind among `allowed`: all, if there is one kind or the system does not say."""
    with contextlib.suppress(OSError, ValueError):  # Intel
        return allowed & _parse_list((devices / "cpu_core/cpus").read_text()) or allowed
    with contextlib.suppress(OSError, ValueError):  # Arm
        capacity = {core: int((devices / f"system/cpu/cpu{core}/cpu_capacity").read_text()) for core in allowed}
        return {core for core in allowed if capacity[core] >= SAME_KIND * max(capacity.values())}
    return allowed


def allowed_cores() -> set[int]:
    """Empty where the system has no affinity."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()


def stay_on_one_kind(allowed: set[int], threads: int) -> None:
    """Keeps this process on the fastest cores of `allowed` if they suffice for `threads`, else frees it to use all."""
    fastest = fastest_cores(allowed)
    if fastest != allowed:
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(ProcessLookupError):  # it has just ended
                os.sched_setaffinity(int(thread), fastest if threads <= len(fastest) else allowed)


def _parse_list(text: str) -> set[int]:
    """Reads `0-3,8`."""
    spans = [span.split("-") for span in text.strip().split(",")]
    return {core for span in spans for core in range(int(span[0]), int(span[-1]) + 1)}
