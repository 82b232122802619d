"""The measurer's tally, over a builder and a runner that answer from a script."""

from types import SimpleNamespace

import pytest

from tilewright.measure import (
    BuildResult,
    MeasureCallback,
    MeasureErrorNo,
    MeasureInput,
    MeasureResult,
    ProgramBuilder,
    ProgramMeasurer,
    ProgramRunner,
    PythonBasedMeasureCallback,
)

TASK = SimpleNamespace(workload_key="key", flop_count=2e9)


class Builder(ProgramBuilder):
    def build(self, inputs, verbose=1):
        return [BuildResult("", (), 0, "", 0.0) for _ in inputs]


class Runner(ProgramRunner):
    """A candidate's state is its costs, or its error code."""

    def run(self, inputs, build_results, verbose=1):
        return [
            MeasureResult.failure(state, "scripted", 0.0)
            if isinstance(state, int)
            else MeasureResult(state, 0, "", 0, 0)
            for state in (candidate.state for candidate in inputs)
        ]


def measure(measurer, *states, task=TASK, **options):
    return measurer.measure(task, "policy", [MeasureInput(task, state) for state in states], **options)


def test_the_error_codes_are_tvms():
    names = "NO_ERROR INSTANTIATION_ERROR COMPILE_HOST COMPILE_DEVICE RUNTIME_DEVICE WRONG_ANSWER BUILD_TIMEOUT"
    assert [MeasureErrorNo(code).name for code in range(9)] == [*names.split(), "RUN_TIMEOUT", "UNKNOWN_ERROR"]


def test_copies_are_shallow():
    candidate, result = MeasureInput(TASK, [1.0]), MeasureResult([1.0], 0, "", 2.0, 3.0)

    for record, part in [(candidate, "state"), (result, "costs")]:
        assert record.copy() == record
        assert record.copy() is not record
        assert getattr(record.copy(), part) is getattr(record, part)


def test_the_tally_counts_from_zero_and_ties_keep_the_earlier():
    measurer, earlier = ProgramMeasurer(Builder(), Runner()), [0.5]

    results = measure(measurer, [0.5, 1.5], 7, earlier, [0.5], 2)

    assert [result.error_no for result in results] == [0, 7, 0, 0, 2]
    assert (measurer.ct, measurer.error_ct, measurer.has_valid) == (5, 1, {"key"})
    assert (measurer.best_flops, measurer.best_ct) == ({"key": 4e9}, {"key": 2})
    assert measurer.best_state["key"] is earlier

    measurer.reset()
    assert (measurer.ct, measurer.error_ct) == (0, 0)
    assert not (measurer.best_flops or measurer.best_state or measurer.best_ct or measurer.has_valid)


@pytest.mark.parametrize("flop_count", [0, -1, None])
def test_without_an_operation_count_the_lowest_mean_cost_is_best(flop_count):
    measurer = ProgramMeasurer(Builder(), Runner())

    measure(measurer, [3.0], [1.0, 2.0], [2.0], task=SimpleNamespace(workload_key="copy", flop_count=flop_count))

    assert (measurer.best_ct, measurer.best_flops) == ({"copy": 1}, {"copy": 0})


def test_callbacks_see_each_batch_in_list_order():
    seen = []

    class First(MeasureCallback):
        def callback(self, policy, inputs, results):
            seen.append(("first", policy, len(inputs)))

    second = PythonBasedMeasureCallback(lambda policy, inputs, results: seen.append(("second", policy, len(results))))
    measurer = ProgramMeasurer(Builder(), Runner(), [First(), second])

    measure(measurer, [1.0], [1.0], [1.0])
    measure(measurer, [1.0], [1.0], [1.0], batch_size=3)

    assert seen == [(name, "policy", size) for size in (2, 1, 3) for name in ("first", "second")]


def test_silent_measuring_only_builds_and_runs(capsys):
    measurer = ProgramMeasurer(Builder(), Runner(), [PythonBasedMeasureCallback(pytest.fail)])

    (result,) = measurer.silent_measure(TASK, [MeasureInput(TASK, [1.0])])

    assert (result.costs, measurer.ct, capsys.readouterr().err) == ([1.0], 0, "")


@pytest.mark.parametrize(("given", "limit"), [(-1, 150), (None, 150), (0, 0), (3, 3)])
def test_the_limit_on_failures_in_a_row(given, limit):
    assert ProgramMeasurer(Builder(), Runner(), max_continuous_error=given).max_continuous_error == limit


@pytest.mark.filterwarnings("error")
def test_a_long_run_of_failures_warns_and_turns_verbose_until_it_ends_in_a_later_call(capsys):
    measurer = ProgramMeasurer(Builder(), Runner(), verbose=0, max_continuous_error=2)
    measure(measurer, 4, 4)
    assert (measurer.verbose, capsys.readouterr().err) == (0, "")

    with pytest.warns(UserWarning, match="in a row"):
        measure(measurer, 4, 4, 4)
    assert (measurer.verbose, measurer.error_ct) == (2, 5)
    assert "scripted" in capsys.readouterr().err

    measure(measurer, [1.0], 4)
    assert (measurer.verbose, measurer.error_ct, capsys.readouterr().err) == (0, 1, "")


def test_a_batch_size_of_zero_is_refused():
    with pytest.raises(ValueError, match="batch_size"):
        measure(ProgramMeasurer(Builder(), Runner()), [1.0], batch_size=0)
