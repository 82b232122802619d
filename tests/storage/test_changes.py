"""The summary of what changed, after each kind of night."""

import time
from dataclasses import replace

import pytest

from tests.storage.builders import VERSIONS, champion, finish_run, start_run, task
from tilewright.storage.changes import changes
from tilewright.storage.records import Failure, Regression

MATMUL, DENSE = task(), task("dense")


@pytest.fixture
def night(store):
    """Stores a run with these winners, each a task, a fingerprint, a time and other fields."""

    def run(name, *winners, suite="suite", status="completed", message="", failures=()):
        started = start_run(store, name, {}, suite)
        for of, fingerprint, seconds, fields in winners:
            store.add_champion(champion(of, fingerprint, seconds, name, **fields))
        if status != "running":
            finish_run(store, replace(started, failures=failures), status, message)

    return run


def lines(store, run=None):
    return changes(store, run).text().splitlines()


def test_a_first_run_that_the_default_wins_has_no_new_winner(store, night):
    night("one", (MATMUL, "a", 1e-3, {"default_seconds": 1e-3}), (DENSE, "a", 1e-3, {"default_seconds": 2e-3}))
    assert changes(store, "one").promoted == 1
    assert lines(store) == [
        "1 newly tuned, 1 best as the default",
        "Newly tuned: dense (1 thread): 2 ms → 1 ms, 2.00× as fast, against the default schedule",
        "Best as the default: matmul (1 thread): 1 ms, no program beat it",
    ]


def test_a_gain_is_told_from_what_to_what_until_the_next_night(store, night):
    night("one", (MATMUL, "a", 14e-6, {}), (DENSE, "a", 1.0, {}))
    night("two", (MATMUL, "b", 433e-9, {"previous_seconds": 14.2e-6}), (DENSE, "a", 1.1, {}))
    night("by hand", (DENSE, "a", 1.0, {}), suite="")
    expected = ["1 faster, 1 unchanged", "Faster: matmul (1 thread): 14.2 µs → 433 ns, 33× as fast"]
    assert lines(store) == lines(store, "two") == expected and not changes(store).needs_attention
    night("three", (MATMUL, "b", 440e-9, {}))
    assert lines(store) == ["No kernel changed"] and lines(store, "two") == expected


def test_a_fall_back_to_the_default_is_no_gain_and_a_new_compiler_may_be_one(store, night):
    night("one", (MATMUL, "a", 1.0, {}), (DENSE, "a", 1.0, {}))
    upgraded = {"versions": replace(VERSIONS, llvm_version="99")}
    night("two", (MATMUL, "d", 2.0, {"default_seconds": 2.0, "previous_seconds": 3.0}), (DENSE, "a", 0.5, upgraded))
    assert [(each.kind, each.before, each.after) for each in changes(store).kernels] == [
        ("slower", 1, 2),
        ("faster", 1, 0.5),
    ]


@pytest.mark.parametrize(("verdict", "label"), [("slower", "Slower"), ("doubted", "May be slower")])
def test_a_slowdown_or_a_doubt_stays_until_the_time_is_back(store, night, verdict, label):
    night("one", (MATMUL, "a", 1.0, {}))
    store.add_regression(Regression.of(store.champion(MATMUL), champion(MATMUL, "a", 1.95, "two"), verdict))
    for name, winners in (("two", []), ("three", [(MATMUL, "a", 1.95, {})])):
        night(name, *winners)
        assert lines(store)[1].startswith(f"{label}: matmul (1 thread): 1 s → 1.95 s, 1.95× as long")
    assert changes(store, "two").needs_attention and not changes(store, "three").needs_attention
    night("four", (MATMUL, "a", 1.05, {}))
    assert not changes(store).needs_attention


@pytest.mark.parametrize("status", ["failed", "crashed", "cancelled"])
def test_a_nights_alert_stays_until_its_suite_completes_another(store, night, status):
    night("bad", status=status, message="line 1: a typo")
    night("by hand", suite="")
    night("elsewhere", suite="another")
    night("under way", status="running")
    (alert,) = changes(store).alerts
    assert alert.startswith("The night bad") and status in alert and alert.endswith(": line 1: a typo")
    night("good")
    assert changes(store).alerts == []


def test_a_kernels_failure_stays_until_it_is_tuned_and_its_text_stays_text(store, night):
    night("bad", status="failed", failures=[Failure("matmul", "no <b>luck</b> | [a](b)", MATMUL.workload_key, 1)])
    night("by hand", (DENSE, "a", 1.0, {}), (task(threads=2), "a", 1.0, {}), suite="")
    assert lines(store, "bad") == ["1 failed", "Failed: matmul (1 thread): no <b>luck</b> | [a](b)"]
    assert r"no \<b\>luck\</b\> \| \[a\](b)" in changes(store).markdown()
    time.sleep(0.001)
    night("mended", (MATMUL, "a", 1.0, {}), suite="")
    assert not changes(store).needs_attention
