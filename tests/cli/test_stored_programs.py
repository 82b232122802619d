"""Reaching any stored program: by a listed name, by its run or trial, in a diff, and to pin it."""

import json
import re

import pytest

import tilewright as tw
from tests.storage.builders import add_winner, trial
from tests.storage.test_loading import scaling, split_by
from tilewright.cli import main
from tilewright.kernels.backends.derive import derive
from tilewright.kernels.target import host_target
from tilewright.loading import choose_schedule
from tilewright.tasks.measure.records import MeasureTask

pytestmark = pytest.mark.usefixtures("hurried")

WORKLOAD = tw.workload("matmul:m=48,n=48,k=48").with_constants("B")
NAME = WORKLOAD.name


@pytest.fixture
def runs():
    """Plain loops won the run `old`, and the default `new`, which also tried a third program."""
    store = tw.Store()
    schedules = {"old": tw.Schedule(WORKLOAD), "new": derive(WORKLOAD, host_target(), 1)}
    for run, sch in schedules.items():
        task = add_winner(store, WORKLOAD, sch, run=run).task
    schedules["trial"] = tried = derive(WORKLOAD, host_target(), 1, seed=3)
    program = {"trace": json.dumps(tried.trace.as_json()), "fingerprint": tried.fingerprint()}
    store.add_trials([trial(task, 7, run="new", **program)])
    return schedules


@pytest.fixture
def command(capsys):
    return lambda *words: (main(list(words)), *capsys.readouterr())


def loaded():
    return choose_schedule(WORKLOAD, 1).schedule.fingerprint()


def test_show_takes_a_listed_name_a_run_and_a_trial(runs, command):
    assert command("show", NAME, "--threads", "1")[1].strip() == str(runs["new"]).strip()
    assert command("show", WORKLOAD.key, "--run", "old")[1].strip() == str(runs["old"]).strip()
    assert command("show", NAME, "--run", "new", "--trial", "7")[1].strip() == str(runs["trial"]).strip()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", NAME, "--run", "nwe"], "its latest runs are new, old"),
        (["show", NAME, "--run", "new", "--trial", "8"], "no trial 8"),
        (["show", NAME, "--trial", "7"], "give --run"),
        (["diff", NAME, "old", "new", "--threads", "2"], "with threads=2"),
        (["best", NAME, "--run", "old"], "goes with --pin"),
    ],
)
def test_a_program_that_is_not_there_is_bad_input(runs, command, words, cause):
    status, _, err = command(*words)
    assert status == 2 and cause in err


def test_diff_compares_decisions_and_loops_and_races(runs, command):
    status, out, _ = command("diff", NAME, "--threads", "1", "old", "new")
    assert status == 0 and all(name in out for name in runs["new"].decisions)
    assert re.search(r"^\+.*vectorized", out, re.MULTILINE) and re.search(r"winner of new is [\d.]+× as fast", out)
    assert "the same winner" in command("diff", NAME, "old", "old")[1]


def test_pinning_goes_back_to_a_runs_winner_or_to_a_trial_and_unpinning_returns(runs, command):
    status, out, err = command("best", NAME, "--pin", "--run", "old")
    assert status == 0 and "pinned" in out and "checked" in err and loaded() == runs["old"].fingerprint()
    assert command("best", NAME, "--pin", "--run", "new", "--trial", "7")[0] == 0
    assert loaded() == runs["trial"].fingerprint()
    command("best", NAME, "--unpin")
    assert loaded() == runs["new"].fingerprint()
    assert command("show", NAME, "--run", "new")[1].strip() == str(runs["new"]).strip()


def test_a_winner_that_fails_its_check_is_not_pinned(runs, command, monkeypatch):
    monkeypatch.setattr(
        "tilewright.cli.winners.MeasureTask", lambda *task: MeasureTask(*task, reference=lambda a, b: a @ b + 1)
    )
    status, _, err = command("best", NAME, "--pin", "--run", "old")
    assert status == 1 and "nothing is pinned" in err and not tw.Store().pinned()


def test_sizes_pick_among_the_winners_of_one_symbolic_workload(command):
    for size, factor in ((8, 2), (4096, 16)):
        workload = scaling(extent=tw.var("n"), sizes={"n": size})
        listed = add_winner(tw.Store(), workload, split_by(workload, factor)).task.workload
    assert "range(16)" in command("show", listed, "--threads", "1")[1]
    assert "range(2)" in command("show", listed, "--run", "first", "--sizes", "8")[1]
    assert command("best", listed, "--sizes", "8", "--pin")[1].count("pinned") == 1
    assert command("show", listed, "--sizes", "8,8")[0] == 2
