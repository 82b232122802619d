"""The rules of timing, on a device whose every lap is known."""

import math
from itertools import chain, repeat

import pytest

import tilewright as tw
from tilewright.measure import MeasureTask
from tilewright.tasks.measure.sampling import RECENT, SETTLING, Control, DriftTracker, Lap, Samples, Timing, sample
from tilewright.tasks.measure.timing_process import run_limit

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


def beside_control(kernel, usual, control=None, **options):
    """Samples a kernel as tuning does when the control is also the best so far."""
    return sample(kernel, TUNING, usual, 10, control=Control(control or Scripted(usual), usual), **options)


def with_laps(first, laps):
    kernel, laps = Scripted(first), iter(laps)
    kernel.time = lambda number: Lap(number * next(laps))
    return kernel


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
    assert kernel.log == ["check", *["evict", 1] * (SETTLING if adaptive else 2)]


@pytest.mark.parametrize(
    ("slowdown", "groups"),
    [(0.9, 7), (1.005, 7), (1.03, 4), (1.06, 3), (1.1, 2), (1.2, 2), (1.3, 1), (2.02, 1), (3, 0)],
)
def test_only_contenders_get_every_repeat(slowdown, groups):
    kernel = Scripted(slowdown * 0.01)

    samples = beside_control(kernel, 0.01)

    assert kernel.log == ["check"] + [1] * groups
    assert samples.costs == pytest.approx([slowdown * 0.01] * max(groups, 1))


@pytest.mark.parametrize(("seconds", "limit", "calls"), [(2.0, 100, 1), (0.3, 100, 2), (0.06, 0.1, 1), (0.01, 0.1, 4)])
def test_long_kernels_and_tight_limits_get_few_calls(seconds, limit, calls):
    kernel = Scripted(seconds)
    sample(kernel, TUNING, math.inf, limit)
    assert len(kernel.log) == calls


def test_a_kernel_that_is_slow_only_until_its_arguments_are_cached_is_not_dropped():
    kernel = with_laps(0.005, chain([0.004, 0.0035, 0.003, 0.002], repeat(0.001)))

    assert beside_control(kernel, 0.001, tensor_bytes=1000).costs == [0.005]
    assert beside_control(kernel, 0.001, tensor_bytes=30 << 20).costs[2:] == [0.001] * 5


def test_one_slow_sample_does_not_drop_a_contender():
    samples = beside_control(with_laps(0.002, chain([0.005], repeat(0.002))), 0.002)
    assert samples == (pytest.approx([0.005] + [0.002] * 6), False, pytest.approx(1), 7)


def test_a_sample_during_which_the_kernel_lost_its_core_is_taken_again():
    samples = beside_control(Scripted(0.002, stolen=[0.004, 0, 0.001]), 0.002)
    assert samples == (pytest.approx([0.002] * 7), False, pytest.approx(1), 7)


def test_a_kernel_that_is_always_disturbed_is_flagged():
    samples = beside_control(Scripted(0.002, stolen=repeat(0.004)), 0.002)
    assert samples == (pytest.approx([0.006] * 7), True, pytest.approx(1), 7)


def test_a_delay_that_is_certain_is_taken_off_only_when_tuning():
    kernel = Scripted(0.002)
    kernel.time = lambda number: Lap(0.006, lost=0.004, delay=0.004)

    assert beside_control(kernel, 0.002) == (pytest.approx([0.002] * 7), True, pytest.approx(1), 7)
    assert sample(kernel, Timing(1, 1, 0, cold=False, adaptive=False), 0.002, 10) == ([0.006], True, 1, 0)


def test_a_slow_spell_that_the_control_feels_too_is_corrected_sample_by_sample():
    slowdowns = [1.0, 1.5, 1.5, 1.3, 1.5, 1.0, 1.5]
    kernel, control = (with_laps(seconds, [seconds * each for each in slowdowns]) for seconds in (0.0019, 0.002))

    samples = beside_control(kernel, 0.002, control)

    assert samples == (pytest.approx([0.0019 * each for each in slowdowns]), False, pytest.approx(1.5), 7)


def test_the_first_kernels_usual_time_is_that_of_its_better_moments():
    kernel, tracker = with_laps(0.003, chain([0.002] * 10, repeat(0.003))), DriftTracker()
    tracker.measure(b"first", lambda: sample(kernel, TUNING, math.inf, 10))
    assert (tracker.control, tracker.usual) == (b"first", pytest.approx(0.002))


@pytest.mark.parametrize(
    ("samples", "control"),
    [
        (Samples([0.7], False), b"second"),
        (Samples([0.95], False), b"first"),
        (Samples([0.7], True), b"first"),
        (Samples([1.0], False, drift=1.5), b"first"),
    ],
)
def test_only_a_kernel_that_is_much_faster_beyond_doubt_becomes_the_control(samples, control):
    tracker = DriftTracker()
    tracker.measure(b"first", lambda: Samples([1.0], False))
    tracker.measure(b"second", lambda: samples)
    assert tracker.control == control


def test_a_slow_spell_is_corrected_in_part_and_a_lasting_slowdown_in_full():
    tracker, slow = DriftTracker(), Samples([1.5], False, drift=1.5, readings=7)
    for _ in range(RECENT):
        tracker.measure(b"early", lambda: Samples([1.0], False, readings=7))

    drifts = [tracker.measure(b"late", lambda: slow).drift for _ in range(RECENT)]

    assert 1.25 < drifts[0] < 1.4 and drifts[-1] == 1.5


@pytest.mark.parametrize(("noisy", "readings"), [(True, 7), (False, 1)])
def test_a_control_that_stalled_makes_no_leader(noisy, readings):
    tracker = DriftTracker()
    tracker.measure(b"first", lambda: Samples([1.0], False))
    tracker.measure(b"second", lambda: Samples([1.1], noisy, drift=3.5, readings=readings))
    assert tracker.best == 1


@pytest.mark.parametrize(
    ("second_timing", "best"),
    [
        (Samples([1.1], False), 1.0),  # it was luck
        (Samples([0.8], False), 0.8),  # the spell is over, and the lead is real
        (Samples([1.35], False, drift=1.5), 0.9),
    ],
)
def test_a_lead_that_only_the_correction_gives_is_timed_again(second_timing, best):
    tracker, timings = DriftTracker(), [Samples([1.2], False, drift=1.7), second_timing]
    tracker.measure(b"first", lambda: Samples([1.0], False))

    assert tracker.measure(b"second", lambda: timings.pop(0)) == second_timing
    assert tracker.best == pytest.approx(best)


def test_a_machine_that_has_become_three_times_slower_drops_only_slow_kernels():
    good, slow = (beside_control(Scripted(3 * seconds), 0.002, Scripted(0.006)) for seconds in (0.002, 0.006))
    assert (len(good.costs), len(slow.costs), good.drift, slow.drift) == (7, 1, pytest.approx(3), pytest.approx(3))


@pytest.mark.parametrize("seconds", [0.003, 0.006, 0.012, 0.024])
@pytest.mark.parametrize("usual", [0.003, 0.006, 0.012, 0.044])
def test_the_control_never_takes_a_kernel_over_its_time_limit(seconds, usual):
    kernel, control = Scripted(seconds), Scripted(usual)
    sample(kernel, TUNING, usual, time_limit=0.1, tensor_bytes=1 << 30, control=Control(control, usual))
    assert len(kernel.log) * seconds + len(control.log) * usual < 0.08


def test_the_run_limit_grows_with_the_workload_and_tightens_once_a_good_kernel_is_known():
    tiny, large = (MeasureTask(tw.workload(f"matmul:m={n},n={n},k={n}")) for n in (8, 2780))

    assert run_limit(tiny, TUNING) < 10
    assert run_limit(large, TUNING) > 2 * 43  # two calls of scalar code
    assert 20 * 0.5 < run_limit(large, TUNING, best=0.5) < 43
