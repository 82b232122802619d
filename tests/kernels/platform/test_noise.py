import os
import subprocess
import sys
import time

import pytest

from tilewright.kernels.platform.core_kinds import fastest_cores
from tilewright.kernels.platform.interference import seconds_kept_waiting
from tilewright.kernels.platform.noise import noise_sources


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return root


ARM = {f"system/cpu/cpu{core}/cpu_capacity": size for core, size in enumerate([446, 446, 1000, 1024])}


@pytest.mark.parametrize(
    ("files", "allowed", "fastest"),
    [
        ({"cpu_core/cpus": "0-1,3"}, {0, 1, 2, 3, 4}, {0, 1, 3}),
        ({"cpu_core/cpus": "0-1"}, {4, 5}, {4, 5}),
        (ARM, {0, 1, 2, 3}, {2, 3}),
        (ARM, {0, 1}, {0, 1}),
        ({}, {0, 1}, {0, 1}),
    ],
)
def test_the_fastest_kind_of_core_among_those_allowed(tmp_path, files, allowed, fastest):
    assert fastest_cores(allowed, lay_out(tmp_path, files)) == fastest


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
    assert noise_sources(lay_out(tmp_path, {name: quiet})) == []
    (finding,) = noise_sources(lay_out(tmp_path, {name: noisy}))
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
