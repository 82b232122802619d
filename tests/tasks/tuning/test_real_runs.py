"""The same loop on the real compiler and stopwatch."""

import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw
from tests.tasks.search.spaces import five_programs, matmul, tiled
from tilewright import search
from tilewright.measure import LocalBuilder, LocalRunner
from tilewright.tasks.tuning.result import TuningError


def test_a_run_returns_a_right_kernel_that_is_no_slower_than_the_default(tmp_path):
    workload = tw.workload("dense:m=7,n=37,k=19,activation=relu")
    result = tw.tune(workload, trials=10, threads=1, store=tmp_path)
    x, w, bias = (np.random.default_rng(0).integers(-3, 4, t.shape).astype("float32") for t in workload.inputs)

    np.testing.assert_array_equal(result.kernel(x, w, bias), np.maximum(x @ w.T + bias, 0))
    assert result.seconds <= result.default_seconds and not result.failures
    assert tw.Store(tmp_path).sql("SELECT seconds FROM best").to_pylist() == [{"seconds": result.seconds}]
    assert "GFLOP/s" in repr(result) and workload.name in repr(result)


def test_example_sizes_cold_caches_and_own_inputs(tmp_path):
    n = tw.var("n")
    x = tw.placeholder((n,), "float64", name="X")
    workload = tw.Workload([x], [tw.compute((n,), lambda i: tw.log(x[i] - 50))], name="<b>log</b>", sizes={"n": 300})
    options = {"trials": 2, "threads": 1, "store": tmp_path, "inputs": [np.linspace(51, 99, 300)], "rtol": 1e-12}

    with pytest.raises(TuningError, match="wrong answer"):
        tw.tune(workload, reference=np.log, **options)
    result = tw.tune(workload, reference=lambda x: np.log(x - 50), cold=True, **options)

    np.testing.assert_allclose(result.kernel(np.array([52.0, 53.0, 54.0])), np.log([2, 3, 4]))
    assert tw.Store(tmp_path).sql("SELECT cold FROM best").to_pylist() == [{"cold": True}]
    assert "&lt;b&gt;log" in result._repr_html_()


def test_round_robin_visits_tasks_in_turn_and_calls_back_in_order(capsys):
    class Note(search.MeasureCallback):
        def apply(self, scheduler, task_id, candidates, builder_results, runner_results):
            assert scheduler.tasks[task_id].search_strategy.done == scheduler.standings[task_id].trials
            visits.append((task_id, len(candidates), len(scheduler.database)))

    class Taught(search.RandomModel):
        def update(self, context, candidates, results):
            taught.extend(results)

    def half_invalid(sch):
        if sch.choose("valid", (True, False)):
            return five_programs(sch)
        raise ValueError("no")

    visits, taught, database = [], [], search.MemoryDatabase()
    plans = [(4, tiled, search.ReplayTrace(2, 2)), (8, half_invalid, search.GridSearch(2, 100))]
    tasks = [
        search.TuneContext(matmul(n), space_generator=search.ScheduleFn(space), search_strategy=strategy, num_threads=1)
        for n, space, strategy in plans
    ]
    stock = [search.AddToDatabase(), search.RemoveBuildArtifact(), search.EchoStatistics(), search.UpdateCostModel()]
    with LocalBuilder(n_parallel=1) as builder, LocalRunner(min_repeat_ms=0) as runner:
        search.RoundRobin(tasks, builder, runner, database, Taught(), [*stock, Note()]).tune()

    assert visits == [(0, 2, 2), (1, 2, 4), (1, 2, 6), (1, 1, 7)]
    assert len(database.get_top_k(matmul(8), 10)) == 4 and len(taught) == 6
    assert "trial 4: failed: no" in capsys.readouterr().err


def test_a_short_direct_run_loads_no_heavy_library(tmp_path):
    script = (
        "import sys, tilewright as tw; tw.tune('row_sum:rows=8,cols=40', trials=3, threads=1, direct=True);"
        "print(*{'optuna', 'lightgbm', 'prefect', 'distributed'} & set(sys.modules))"
    )
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert run.stdout.strip() == ""
