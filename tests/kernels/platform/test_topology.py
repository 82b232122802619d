"""Machines' cores as Linux lays them out in /sys, and as macOS's sysctl names them."""

import os
from dataclasses import replace

import pytest

import tilewright as tw
from tests.kernels.platform.test_cores import system
from tests.storage.builders import add_winner
from tilewright.kernels.platform import host, topology
from tilewright.kernels.platform.machine import MachineClass, cache_sizes, machine_class
from tilewright.kernels.platform.noise import noise_sources
from tilewright.kernels.platform.topology import TimingCores, timing_cores
from tilewright.kernels.target import host_target
from tilewright.tasks.tuning import result


def cores(count, socket=lambda core: 0, siblings=lambda core: core, **speeds):
    files = {}
    for core in range(count):
        own = {"topology/physical_package_id": socket(core), "topology/thread_siblings_list": siblings(core)}
        own |= {"cpu_capacity": speeds["capacity"][core]} if "capacity" in speeds else {}
        own |= {"cpufreq/cpuinfo_max_freq": speeds["khz"][core]} if "khz" in speeds else {}
        files |= {f"sys/devices/system/cpu/cpu{core}/{name}": f"{value}\n" for name, value in own.items()}
    return count, files


def intel_hybrid():
    """8 performance cores of two threads each, then 16 efficiency cores."""
    count, files = cores(32, siblings=lambda core: f"{core & ~1}-{core | 1}" if core < 16 else core)
    return count, files | {"sys/devices/cpu_core/cpus": "0-15\n", "sys/devices/cpu_atom/cpus": "16-31\n"}


MACHINES = {
    "Intel 8+16": intel_hybrid(),
    "AMD 4+8": cores(12, capacity=[1024] * 12, khz=[5_100_000] * 4 + [3_300_000] * 8),
    "favoured cores": cores(8, khz=[5_300_000] * 2 + [4_900_000] * 6),
    "big.LITTLE": cores(8, capacity=[414] * 4 + [1000, 1000, 1024, 1024]),
    "2 x 32 with SMT": cores(128, lambda core: core % 64 // 32, lambda core: f"{core % 64},{core % 64 + 64}"),
    "4 x 32 interleaved": cores(128, lambda core: core % 4),
    "128 alike": cores(128, lambda core: 36, capacity=[1024] * 128),
    "a socket a core": cores(16, lambda core: core),
    "nothing told": (4, {}),
}


@pytest.fixture(scope="module")
def roots(tmp_path_factory):
    return {name: system(tmp_path_factory.mktemp("machine"), files) for name, (_, files) in MACHINES.items()}


@pytest.mark.parametrize(
    ("machine", "allowed", "threads", "expected", "description"),
    [
        ("Intel 8+16", None, 16, range(16), "the 16 performance cores"),
        ("Intel 8+16", None, 17, range(32), "all 32 cores, of which only 16 are performance cores"),
        ("Intel 8+16", range(20, 24), 1, range(20, 24), ""),
        ("AMD 4+8", None, 2, range(4), "the 4 performance cores"),
        ("favoured cores", None, 1, range(8), ""),
        ("big.LITTLE", None, 1, range(4, 8), "the 4 performance cores"),
        ("2 x 32 with SMT", None, 32, [*range(32), *range(64, 96)], "the 64 cores of socket 0"),
        ("2 x 32 with SMT", None, 33, range(128), "the 128 cores of sockets 0, 1"),
        ("2 x 32 with SMT", None, 128, range(128), "the 128 cores of sockets 0, 1"),
        ("2 x 32 with SMT", range(30, 40), 4, range(32, 40), "the 8 cores of socket 1"),
        ("4 x 32 interleaved", None, 40, [*range(0, 128, 4), *range(1, 128, 4)], "the 64 cores of sockets 0, 1"),
        ("128 alike", None, 1, range(128), ""),
        ("a socket a core", None, 1, range(16), ""),
        ("nothing told", None, 8, range(4), ""),
    ],
)
def test_a_kernel_is_timed_on_one_kind_and_one_socket_where_it_fits(
    roots, machine, allowed, threads, expected, description
):
    allowed = set(allowed or range(MACHINES[machine][0]))
    assert timing_cores(threads, allowed, roots[machine]) == (set(expected), description)


def test_the_doctor_says_which(roots, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(32)), raising=False)
    (finding,) = noise_sources(roots["Intel 8+16"])
    assert "timed on the 16 performance cores" in finding


@pytest.mark.skipif(len(topology.allowed_cores()) < 2, reason="needs two cores and affinity")
def test_a_race_moves_to_its_cores_and_back(monkeypatch):
    allowed = os.sched_getaffinity(0)
    monkeypatch.setattr(topology, "fastest_cores", lambda cores, root: frozenset({max(cores)}))
    with topology.on_timing_cores(1):
        assert os.sched_getaffinity(0) == {max(allowed)}
    assert os.sched_getaffinity(0) == allowed


def test_a_run_says_which_cores_timed_it(monkeypatch):
    monkeypatch.setattr(result, "timing_cores", lambda threads: TimingCores(frozenset(), "the 8 performance cores"))
    workload = tw.workload("row_sum:rows=2,cols=3")
    winner = add_winner(tw.Store(), workload, tw.Schedule(workload))
    facts = {"workload": workload, "target": host_target(), "threads": 1, "run": "", "store": None, "ending": "trials"}
    assert "timed on the 8 performance cores" in repr(result.TuneResult(champion=winner, **facts))
    assert "timed on" not in repr(result.TuneResult(champion=replace(winner, host="elsewhere"), **facts))


def mac(monkeypatch, brand, **numbers):
    values = {"hw." + name.replace("_", "."): number.to_bytes(4, "little") for name, number in numbers.items()}
    values["machdep.cpu.brand_string"] = brand.encode() + b"\0"
    monkeypatch.setattr(host, "sysctl", lambda name: values.get(name, b""))


def test_a_mac_is_known_by_its_chip_and_its_performance_cores(tmp_path, monkeypatch):
    fast = {"logicalcpu": 8, "l1dcachesize": 128 << 10, "l2cachesize": 16 << 20, "cpusperl2": 4}
    levels = {f"perflevel0_{name}": number for name, number in fast.items()}
    mac(monkeypatch, "Apple M2 Pro", nperflevels=2, logicalcpu=12, l1dcachesize=64 << 10, **levels)
    assert machine_class(tmp_path) == MachineClass("Apple M2 Pro", os.cpu_count(), 128 << 10, 4 << 20, 16 << 20)
    assert timing_cores(8, set()).description.startswith("the 8 performance cores")
    assert timing_cores(9, set()).description == "all 12 cores, of which only 8 are performance cores"

    mac(monkeypatch, "Intel(R) Core(TM) i9", l1dcachesize=32 << 10, l2cachesize=256 << 10, l3cachesize=16 << 20)
    assert cache_sizes(0, tmp_path) == (32 << 10, 256 << 10, 16 << 20) and not timing_cores(1, set()).description
