import os

import pytest

from tilewright.kernels.platform.cores import available_memory, usable_cores
from tilewright.kernels.platform.machine import MachineClass, machine_class


def system(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/", {}, 16),
        ("0::/", {"cpu.max": "max 100000"}, 16),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "6400000 100000"}, 16),
        ("0::/pod/box", {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000"}, 3),
        ("3:cpu,cpuacct:/docker/1", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cores_follow_affinity_and_the_tightest_quota(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    groups = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    assert usable_cores(system(tmp_path, {"proc/self/cgroup": membership, **groups})) == cores


def test_memory_is_what_the_container_has_left_counting_its_page_cache(tmp_path):
    system(tmp_path, {"proc/self/cgroup": "0::/", "proc/meminfo": "MemFree: 1 kB\nMemAvailable:   64 kB\n"})
    assert available_memory(tmp_path) == 65536
    limits = {"max": "10000", "current": "9000", "stat": "inactive_file 500\nactive_file 250\n"}
    system(tmp_path, {f"sys/fs/cgroup/memory.{name}": text for name, text in limits.items()})
    assert available_memory(tmp_path) == 1750


def test_the_machine_class_tells_generations_of_one_name_apart_and_reads_data_caches(tmp_path):
    files = {"proc/cpuinfo": "cpu family\t: 25\nmodel\t\t: 17\nmodel name\t: AMD EPYC\n\nmodel name\t: other\n"}
    for index, cache in enumerate([("Data", "1", "32K"), ("Instruction", "1", "64K"), ("Unified", "2", "1M")]):
        folder = f"sys/devices/system/cpu/cpu0/cache/index{index}"
        files |= {f"{folder}/{name}": text for name, text in zip(("type", "level", "size"), cache, strict=True)}
    assert machine_class(system(tmp_path, files)) == MachineClass("AMD EPYC (25/17)", os.cpu_count(), 32768, 2**20, 0)


def test_the_machine_key_is_pinned():
    machine = MachineClass("AMD EPYC (25/1)", 2, 32768, 524288, 33554432)
    assert machine.key == MachineClass.from_json(machine.to_json()).key == "amd-epyc-25-1-2c-cee58684"
