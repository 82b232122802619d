import os
import subprocess
import sys
import time

import pytest

from tests.kernels.platform.test_cores import system
from tilewright.kernels.platform.noise import noise_sources, seconds_kept_waiting


@pytest.mark.parametrize(
    ("name", "quiet", "noisy", "words"),
    [
        ("proc/loadavg", "0.10 0.2 0.3", "3.00 0.2 0.3", "load 3.0"),
        ("proc/cpuinfo", "flags : avx", "flags : avx hypervisor", "virtual machine"),
        ("sys/devices/system/cpu/cpu0/cpufreq/scaling_governor", "performance", "powersave", "powersave"),
        ("sys/devices/system/cpu/intel_pstate/no_turbo", 1, 0, "turbo"),
        ("sys/devices/system/cpu/smt/active", 0, 1, "SMT"),
        ("sys/class/power_supply/BAT0/status", "Charging", "Discharging", "battery"),
    ],
)
def test_each_source_of_noise_is_named_only_when_present(tmp_path, name, quiet, noisy, words):
    assert noise_sources(system(tmp_path, {name: str(quiet)})) == []
    (finding,) = noise_sources(system(tmp_path, {name: str(noisy)}))
    assert words in finding


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this system keeps no scheduler statistics")
def test_sharing_a_core_shows_as_waiting():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    rival = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        before, until = seconds_kept_waiting(), time.thread_time() + 0.1
        while time.thread_time() < until:
            pass
        assert seconds_kept_waiting() - before > 0.01
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, allowed)
