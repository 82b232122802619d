import json
import shutil
import threading
import time
from dataclasses import replace
from unittest import mock

import pytest

import tilewright as tw
from tests.storage.builders import trial
from tilewright.cli import main
from tilewright.storage.records import Versions
from tilewright.tasks.nightly import checkup
from tilewright.tasks.nightly.agenda import agenda
from tilewright.tasks.nightly.checkup import for_each_job, judge
from tilewright.tasks.nightly.night import Night
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.settings import TuneSettings

FIRST, SECOND, UNTUNED = "matmul:m=24,n=40,k=16", "row_sum:rows=8,cols=48", "transpose:rows=5,cols=9"
NO_TIME, AGES = 1e-15, 1e3  # stored times that every real timing exceeds, and beats


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuned") / "store"
    tw.tune([FIRST, SECOND], trials=2, threads=1, store=path, direct=True)
    return path


@pytest.fixture
def store(tuned, tmp_path):
    return tw.Store(shutil.copytree(tuned, tmp_path / "store"))


def champion_of(store, spec):
    return store.champions(tw.workload(spec).key)[0]


def restate(store, spec, **changes):
    """Stores the champion again, with other facts."""
    store.add_champion(replace(champion_of(store, spec), spread=0.0, **changes))


def night_of(store, run="team-2"):
    settings = TuneSettings(store=str(store.path), run=run, time=3600, threads=1)
    return Night("team", settings, 0.1, lambda name, label, work: work(), time.time())


def check(store, spec, capsys, *flags):
    status = main(["check", spec, "--threads", "1", "--store", str(store.path), "--json", *flags])
    return status, json.loads(capsys.readouterr().out)[0]


def test_check_passes_a_winner_that_is_as_fast_as_it_was(store, capsys):
    restate(store, FIRST, seconds=AGES)

    status, found = check(store, FIRST, capsys)

    assert (status, found["verdict"]) == (0, "ok")


def test_check_fails_a_slower_winner_and_does_so_again(store, capsys):
    restate(store, FIRST, seconds=NO_TIME)

    assert [check(store, FIRST, capsys, "--strict")[0] for _ in range(2)] == [1, 1]


def test_check_fails_a_missing_winner(store, capsys):
    status, found = check(store, UNTUNED, capsys)

    assert (status, found["verdict"]) == (1, "missing")


def test_check_fails_a_winner_that_no_longer_builds(store, capsys):
    restate(store, FIRST, trace='[[["an instruction of the future"]], []]')

    status, found = check(store, FIRST, capsys)

    assert (status, found["verdict"]) == (1, "broken")


@pytest.mark.parametrize(
    ("timings", "verdict"),
    [
        ([(1.05, 0.01, False)], "ok"),
        ([(2.0, 0.01, False), (1.02, 0.01, True)], "ok"),
        ([(1.3, 0.01, False), (1.5, 0.01, True), (1.4, 0.01, False)], "regression"),
        ([(1.3, 0.01, True)] * 3, "cannot tell"),
        ([(1.3, 0.2, False)] * 3, "cannot tell"),
    ],
)
def test_only_a_slowdown_beyond_the_noise_is_a_regression(store, timings, verdict):
    stored = replace(champion_of(store, FIRST), seconds=1.0, spread=0.01)
    retimed = [replace(stored, seconds=seconds, spread=spread, noisy=noisy) for seconds, spread, noisy in timings]

    assert judge(stored, retimed, 0.1).verdict == verdict


def prepared_on_a_quiet_machine(store, spec):
    """The timings are real, but count as quiet: beside other tests the verdict would be that it cannot tell."""
    night, retimed = night_of(store), checkup._retimed
    with mock.patch.object(checkup, "_retimed", lambda *arguments: replace(retimed(*arguments), noisy=False)):
        night.prepare([Job(tw.workload(spec))])
    return night


def test_a_regression_is_stored_once_with_what_changed(store):
    restate(store, FIRST, seconds=NO_TIME, versions=Versions("0.0.1", "0", "9.0.0"))

    prepared_on_a_quiet_machine(store, FIRST)
    prepared_on_a_quiet_machine(store, FIRST)  # a retry

    (row,) = store.sql("FROM regressions").to_pylist()
    assert (row["workload"], row["run"]) == (FIRST, "team-2")
    assert "LLVM 9.0.0 →" in row["changed"] and "Tilewright 0.0.1 →" in row["changed"]


def test_a_new_cpu_is_held_against_the_winner_on_the_old_one(store, tmp_path):
    champion, moved = champion_of(store, FIRST), tw.Store(tmp_path / "moved")
    old_task = replace(champion.task, machine="an older CPU")
    moved.add_champion(replace(champion, task=old_task, seconds=NO_TIME, spread=0.0))

    night = prepared_on_a_quiet_machine(moved, FIRST)

    assert "CPU an older CPU →" in night.checkups[0].note


def test_a_workload_that_cannot_run_is_named_and_left_out(store):
    foreign = "neoverse-n1" if "x86" in tw.build(tw.workload(SECOND)).target.triple else "znver3"
    night = night_of(store)

    jobs = night.prepare([Job(tw.workload(FIRST), target=foreign), Job(tw.workload(UNTUNED))])

    assert [job.workload.name for job in jobs] == [UNTUNED]
    assert len(night.failures) == 1 and night.failures[0].startswith(f"retime of {FIRST}: ")


def test_devices_are_visited_at_the_same_time_and_each_ones_jobs_in_order():
    jobs = [Job(tw.workload(spec), device=device) for spec in (FIRST, SECOND) for device in ("arm", "zen")]
    both = threading.Barrier(2, timeout=60)

    def visit(job, workers):
        both.wait()
        return job.device, job.workload.name

    visited = for_each_job(jobs, TuneSettings(), visit)

    assert visited == [("arm", FIRST), ("zen", FIRST), ("arm", SECOND), ("zen", SECOND)]


def test_what_has_waited_longest_goes_first(store):
    store.add_trials([trial(champion_of(store, SECOND).task, 0, run="later", measured_at=time.time() + AGES)])

    jobs = night_of(store).prepare([Job(tw.workload(spec)) for spec in (SECOND, FIRST, UNTUNED)])

    assert [job.workload.name for job in jobs] == [UNTUNED, FIRST, SECOND]


def test_fruitless_nights_lower_a_weight_until_something_changes(store):
    for night in range(3):
        restate(store, FIRST, run=f"night-{night}")
    tasks = {Job(tw.workload(spec), weight=2): champion_of(store, spec).task for spec in (FIRST, SECOND)}

    assert [job.weight for job in agenda(tasks, [], store, "tonight")] == [0.5, 2]
    assert [job.weight for job in agenda(tasks, list(tasks.values()), store, "tonight")] == [2, 2]


def test_a_pinned_winner_gets_no_trials(store):
    champion = champion_of(store, FIRST)
    store.pin(champion.task, champion.fingerprint)

    (job,) = agenda({Job(tw.workload(FIRST), trials=50): champion.task}, [], store, "tonight")

    assert job.trials == 0
