import time
from types import SimpleNamespace

import pytest

import tilewright as tw
from tests.tasks.search.spaces import branching, five_programs, matmul
from tilewright.measure import MeasureResult
from tilewright.tasks.tuning import budget, campaign, confirmation
from tilewright.tasks.tuning.budget import Budget
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.plan import PlannedJob
from tilewright.tasks.tuning.settings import STRATEGIES, TuneSettings


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_gets_exactly_its_trials_and_no_program_twice(device, strategy):
    (result,) = device.tune(trials=21, strategy=strategy).results

    assert (result.trials, result.ending) == (21, "trials")
    assert len(device.timed) == len(set(device.timed)) == 21
    rows = device.rows("trial, origin, strategy")
    assert rows == [{"trial": n, "origin": "search" if n else "default", "strategy": strategy} for n in range(21)]


@pytest.mark.parametrize("trials", [0, 1])
def test_without_a_search_the_default_wins(device, trials):
    (result,) = device.tune(trials=trials).results
    assert len(device.timed) == len(device.rows()) == trials
    assert result.decisions == {"rows": 4, "columns": 4, "split_k": False}
    assert result.seconds == result.default_seconds


@pytest.mark.parametrize("trials", [1, 4, 16])
def test_lucky_timings_never_unseat_a_faster_default(device, trials):
    def is_default(sch):
        return sch.fingerprint() == device.timed[0]

    def compare(inputs, builds):
        return [MeasureResult([1.0 if is_default(each.state) else 1.1] * 3, 0, "", 0.0, 0.0) for each in inputs]

    device.compare = compare
    (result,) = device.tune(trials=trials).results
    assert is_default(result.schedule) and result.seconds == result.default_seconds == 1.0
    assert (len(result.curve) > 1) == (trials > 1)


def test_a_run_that_is_behind_its_time_compares_fewer_finalists(device, monkeypatch):
    def run_late(stage, work):
        if stage.name == "confirm":
            monkeypatch.setattr(Budget, "seconds_left", -4.0)
        return work()

    device.tune(trials=16, time=30, hooks={"stage": run_late})
    assert len(device.compared[-1]) == 2


@pytest.mark.parametrize(("ending", "late", "races"), [("trials", 0, 3), ("trials", 1.5, 1), ("interrupted", 0, 1)])
def test_heats_are_left_out_when_there_is_no_time_for_them(device, monkeypatch, ending, late, races):
    def confirm(job, measurer, _, real=PlannedJob.confirm):
        job.campaign.first_trial_seconds = 0
        monkeypatch.setattr(Budget, "seconds_to_search", -late)
        return real(job, measurer, ending)

    device.formula = lambda sch: 1e-6
    monkeypatch.setattr(confirmation, "_TRIALS_PER_HEAT", 10)
    monkeypatch.setattr(PlannedJob, "confirm", confirm)

    device.tune(trials=20, strategy="replay-func")

    assert len(device.compared) == races and len(device.compared[-1]) >= 5


def test_a_long_search_looks_past_its_luckiest_trials(device, monkeypatch):
    def seconds(sch):
        """The first twelve programs after the default are slow, but lucky in their trials. The next is the best."""
        position = order.setdefault(sch.fingerprint(), len(order))
        lucky = 1 <= position <= 12 and sch.fingerprint() not in device.timed
        return 0.85e-3 if lucky else 0.9e-3 if position == 13 else 1e-3

    order, device.formula = {}, seconds
    monkeypatch.setattr(confirmation, "_TRIALS_PER_HEAT", 10)

    (result,) = device.tune(trials=20, strategy="replay-func").results

    assert (order[result.champion.fingerprint], result.seconds) == (13, 0.9e-3)
    assert [len(rivals) for rivals in device.compared[:2]] == [8, 8]


@pytest.mark.parametrize("strategy", ["auto", "replay-trace", "tpe", "grid", "evolutionary"])
def test_a_small_space_ends_as_exhausted(device, strategy):
    (result,) = device.tune([Job(matmul(), space=five_programs)], trials=100, strategy=strategy).results
    assert (result.trials, result.ending) == (5, "exhausted")


def test_early_stopping_counts_the_trials_since_the_last_gain(device):
    (result,) = device.tune(trials=500, early_stopping=20).results
    assert result.ending == "early stopping"
    assert result.trials - 20 in [trials for trials, _, _ in result.curve]


def test_the_time_is_kept_with_a_winner_for_every_workload(device, monkeypatch):
    def a_second_passes(sch):
        clock.now += 1

    clock = SimpleNamespace(now=(began := time.time()), time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(budget, "time", clock)
    monkeypatch.setattr(campaign, "time", clock)
    device.fault = a_second_passes
    monkeypatch.setattr(device, "compare", lambda inputs, builds: [MeasureResult([1e-6], 0, "", 0, 0) for _ in inputs])
    jobs = [Job(matmul(n), space=branching) for n in (16, 32, 48)]

    run = device.tune(jobs, time=60, strategy="replay-func", hooks={"started_at": began})

    assert clock.now - began == pytest.approx(60, rel=0.1)
    assert [(result.ending, result.seconds is not None) for result in run.results] == [("time", True)] * 3


def test_a_workload_that_the_time_never_reached_keeps_its_default(device):
    (result,) = device.tune(time=1, hooks={"started_at": time.time() - 60}).results
    assert (result.ending, result.seconds, device.timed) == ("unreached", None, [])
    assert result.schedule.decisions["rows"] == 4


@pytest.mark.parametrize(("allocation", "least", "most"), [("gradient", 2, 10), ("round-robin", 0.8, 1.25)])
def test_shared_trials_go_where_the_weighted_time_is(device, allocation, least, most):
    jobs = [Job(matmul(64), space=branching), Job(matmul(32), space=branching, weight=1000)]
    light, heavy = device.tune(jobs, total_trials=120, allocation=allocation, strategy="replay-func").results
    assert light.trials + heavy.trials == 120
    assert least <= heavy.trials / light.trials <= most


def test_a_workload_listed_twice_is_tuned_once(device):
    first, second = device.tune([Job(matmul(), space=branching)] * 2, trials=5).results
    assert len(device.timed) == 5 and first.seconds == second.seconds


@pytest.mark.parametrize(
    "wrong",
    [
        {"trials": -1},
        {"trials": 2.5},
        {"time": 0},
        {"time": float("nan")},
        {"threads": 0},
        {"strategy": "best"},
        {"run": " "},
    ],
)
def test_bad_settings_are_refused_by_name(wrong):
    with pytest.raises(tw.InputError, match=next(iter(wrong))):
        TuneSettings(**wrong)
