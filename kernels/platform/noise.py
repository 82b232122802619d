"""What about this machine makes timings noisy, as far as Linux tells."""

from collections.abc import Iterator
from pathlib import Path

from tilewright.kernels.platform.core_kinds import allowed_cores, fastest_cores
from tilewright.kernels.platform.cores import system_text, usable_cores


def noise_sources(root: Path = Path("/")) -> list[str]:
    """Each finding with its remedy. `root` is where /proc and /sys are found."""
    return list(_findings(root))


def _findings(root: Path) -> Iterator[str]:
    cpu, cores = root / "sys/devices/system/cpu", allowed_cores()
    if (load := float(system_text(root / "proc/loadavg").partition(" ")[0] or 0)) > 0.5:
        yield f"other processes are running (load {load:.1f}): stop them, or time on a --device"
    if (governor := system_text(cpu / "cpu0/cpufreq/scaling_governor")) not in ("", "performance"):
        yield f"the frequency governor is {governor}: run `cpupower frequency-set -g performance`"
    if system_text(cpu / "intel_pstate/no_turbo") == "0" or system_text(cpu / "cpufreq/boost") == "1":
        yield "turbo boost is on, so the clock follows the temperature: switch it off for the steadiest timings"
    if system_text(cpu / "smt/active") == "1":
        yield "two threads share each core (SMT): try --threads at half the cores too"
    if fastest_cores(cores, root / "sys/devices") != cores:
        yield "there are two kinds of core: kernels stay on the fast ones while --threads is at most their number"
    if usable_cores(root) < len(cores):
        yield "a CPU quota pauses the container whenever it is used up: prefer whole cores (--cpuset-cpus)"
    if "hypervisor" in system_text(root / "proc/cpuinfo").split():
        yield "this is a virtual machine, which shares caches and memory with others: prefer a dedicated host"
    if any(system_text(path) == "Discharging" for path in (root / "sys/class/power_supply").glob("*/status")):
        yield "the machine runs on its battery: plug it in"
