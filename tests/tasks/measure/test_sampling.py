"""The rules of timing, on a device whose every lap is known."""

import math
from itertools import chain, repeat

import pytest

from tilewright.tasks.measure.drift import INTERVAL, History
from tilewright.tasks.measure.jobs import Assignment
from tilewright.tasks.measure.sampling import Lap, Timing, sample
from tilewright.tasks.measure.station import run_limit

TUNING = Timing(number=1, repeat=7, min_repeat_ms=1, cold=False, adaptive=True)


class Scripted:
    """A call takes `seconds`; the first groups also lose `stolen` seconds each to other processes."""

    def __init__(self, seconds, stolen=()):
        self.seconds, self.stolen, self.log = seconds, chain(stolen, repeat(0)), []

    def check(self):
        self.log.append("check")
        return Lap(self.seconds)

    def time(self, number):
        self.log.append(number)
        lost = next(self.stolen)
        return Lap(number * self.seconds + lost, lost)

    def evict(self):
        self.log.append("evict")


@pytest.mark.parametrize(("milliseconds", "groups"), [(3, [3, 34, 34]), (30, [3, 4, 4]), (40, [3, 3])])
def test_a_short_group_is_discarded_and_the_larger_number_stays(milliseconds, groups):
    kernel = Scripted(milliseconds / 1e3)

    samples = sample(kernel, Timing(3, 2, 100, cold=False, adaptive=False), math.inf, 10)

    assert kernel.log == ["check", *groups]
    assert samples.costs == pytest.approx([milliseconds / 1e3] * 2)


def test_number_grows_by_at_least_the_golden_ratio():
    kernel = Scripted(0.00099)
    sample(kernel, Timing(100, 1, 100, cold=False, adaptive=False), math.inf, 10)
    assert kernel.log == ["check", 100, 161]


def test_a_kernel_of_100_nanoseconds_is_timed_in_groups_that_the_clock_resolves():
    kernel = Scripted(1e-7)
    assert sample(kernel, TUNING, math.inf, 10).costs == pytest.approx([1e-7] * 7)
    assert kernel.log[-1] >= 10_000


@pytest.mark.parametrize("adaptive", [False, True])
def test_cold_timing_evicts_before_every_single_call(adaptive):
    kernel = Scripted(1e-6)
    sample(kernel, Timing(50, 2, 100, cold=True, adaptive=adaptive), math.inf, 10)
    assert kernel.log == ["check", "evict", 1, "evict", 1]


@pytest.mark.parametrize(("slowdown", "groups"), [(0.9, 7), (1.05, 7), (1.2, 4), (1.6, 2), (2.02, 1), (3, 0)])
def test_only_contenders_get_every_repeat(slowdown, groups):
    kernel = Scripted(slowdown * 0.01)

    samples = sample(kernel, TUNING, best=0.01, time_limit=10)

    assert kernel.log == ["check"] + [1] * groups
    assert samples.costs == pytest.approx([slowdown * 0.01] * max(groups, 1))


@pytest.mark.parametrize(("seconds", "limit", "calls"), [(2.0, 100, 1), (0.3, 100, 2), (0.06, 0.1, 1), (0.01, 0.1, 4)])
def test_long_kernels_and_tight_limits_get_few_calls(seconds, limit, calls):
    kernel = Scripted(seconds)
    sample(kernel, TUNING, math.inf, limit)
    assert len(kernel.log) == calls


def test_a_kernel_that_is_slow_only_until_its_arguments_are_cached_is_not_dropped():
    kernel, laps = Scripted(0.005), chain([0.0035, 0.002], repeat(0.001))
    kernel.time = lambda number: Lap(number * next(laps))

    assert sample(kernel, TUNING, best=0.001, time_limit=10, tensor_bytes=1000).costs == [0.005]
    assert sample(kernel, TUNING, best=0.001, time_limit=10, tensor_bytes=30 << 20).costs[2:] == [0.001] * 5


def test_a_sample_during_which_the_kernel_lost_its_core_is_taken_again():
    samples = sample(Scripted(0.002, stolen=[0.004, 0, 0.001]), TUNING, best=0.002, time_limit=10)
    assert samples == (pytest.approx([0.002] * 7), False)


def test_a_kernel_that_is_always_disturbed_is_flagged():
    samples = sample(Scripted(0.002, stolen=repeat(0.004)), TUNING, best=0.002, time_limit=10)
    assert samples == (pytest.approx([0.006] * 7), True)


def test_a_delay_that_is_certain_is_taken_off_only_when_tuning():
    kernel = Scripted(0.002)
    kernel.time = lambda number: Lap(0.006, lost=0.004, delay=0.004)

    assert sample(kernel, TUNING, best=0.002, time_limit=10) == (pytest.approx([0.002] * 7), True)
    assert sample(kernel, Timing(1, 1, 0, cold=False, adaptive=False), 0.002, 10) == ([0.006], True)


def readings(history, *seconds):
    return [history.add_reading(each, cost=0.001, now=0.0) for each in seconds]


def test_a_lasting_slowdown_of_the_control_is_corrected_and_jitter_is_not():
    assert readings(History(), 1.0, 1.03, 1.0, 1.3, 1.3, 1.4, 1.0) == [1, 1, 1, 1, 1.3, 1.3, 1]


def test_one_slow_or_spoilt_reading_corrects_nothing():
    assert readings(History(), 1.0, 1.0, 2.0, 1.0, 2.0, None, 2.0) == [1] * 7


def test_a_candidate_that_would_lead_only_by_correction_has_the_control_read_again():
    history = History(best=1.0)
    readings(history, 1.0, 1.0, 1.5, 1.5)

    assert history.wants_reading(1.4, now=0.0)
    assert not history.wants_reading(3.0, now=0.0)
    assert history.wants_reading(3.0, now=INTERVAL)


def test_the_run_limit_grows_with_the_workload_and_tightens_once_a_good_kernel_is_known():
    tiny, large = (Assignment("", "", "", 1, flops, size, None) for flops, size in [(1e3, 1e3), (43e9, 3e8)])

    assert run_limit(tiny, TUNING) < 10
    assert run_limit(large, TUNING) > 2 * 43  # two calls of scalar code
    assert 20 * 0.5 < run_limit(large, TUNING, best=0.5) < 43
