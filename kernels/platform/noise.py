"""What about this machine makes timings noisy, as far as Linux tells."""

import contextlib
from pathlib import Path

from tilewright.kernels.platform.core_kinds import allowed_cores, fastest_cores
from tilewright.kernels.platform.cores import usable_cores


def noise_sources(root: Path = Path("/")) -> list[str]:
    """Each finding with its remedy. `root` is where /proc and /sys are found."""
    cpu, cores = root / "sys/devices/system/cpu", allowed_cores()
    governor = _read(cpu / "cpu0/cpufreq/scaling_governor")
    load = float(_read(root / "proc/loadavg").partition(" ")[0] or 0)
    supplies = (root / "sys/class/power_supply").glob("*/status")
    findings = {
        f"other processes are running (load {load:.1f}): stop them, or time on a --device": load > 0.5,
        f"the frequency governor is {governor}: run `cpupower frequency-set -g performance`": governor
        not in ("", "performance"),
        "turbo boost is on, so the clock follows the temperature: switch it off for the steadiest timings": (
            _read(cpu / "intel_pstate/no_turbo") == "0" or _read(cpu / "cpufreq/boost") == "1"
        ),
        "two threads share each core (SMT): try --threads at half the cores too": _read(cpu / "smt/active") == "1",
        "there are two kinds of core: kernels stay on the fast ones while --threads is at most their number": (
            fastest_cores(cores, root / "sys/devices") != cores
        ),
        "a CPU quota pauses the container whenever it is used up: prefer whole cores (--cpuset-cpus)": (
            usable_cores(root) < len(cores)
        ),
        "this is a virtual machine, which shares caches and memory with others: prefer a dedicated host": (
            "hypervisor" in _read(root / "proc/cpuinfo").split()
        ),
        "the machine runs on its battery: plug it in": any(_read(path) == "Discharging" for path in supplies),
    }
    return [finding for finding, applies in findings.items() if applies]


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
