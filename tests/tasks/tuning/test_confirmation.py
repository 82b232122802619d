"""Who takes part in the final comparison, and what is stored of it."""

import json
import time
from dataclasses import replace

import pytest

import tilewright as tw
from tests.tasks.search.spaces import branching, matmul
from tilewright.loading import choose_schedule
from tilewright.measure import MeasureResult
from tilewright.storage.merging import merge
from tilewright.tasks.tuning.job import Job


def test_a_poor_space_loses_to_the_automatic_default_and_its_best_stays_within_reach(device):
    device.default_factor = 0.1

    (result,) = device.tune(trials=9).results

    assert (result.seconds, result.speedup, result.promoted) == (pytest.approx(1e-7), 1, False)
    assert device.formula(choose_schedule(matmul(), 1, store=device.store).schedule) == result.seconds
    own = result.space_best
    assert own.seconds == device.formula(own.schedule) == min(device.column("seconds")) and own.speedup < 0.1
    assert result.decisions == own.decisions and "rows" in own.decisions and "did not win" in repr(result)
    assert "default" not in device.column("origin")


def test_every_rival_of_the_final_comparison_is_stored_with_its_time(device):
    (result,) = device.tune(trials=9).results

    rows = device.store.sql("SELECT fingerprint, role, seconds FROM retimings").to_pylist()
    assert [row["fingerprint"] for row in rows] == device.compared[-1] and rows[0]["role"] == "default"
    assert min(row["seconds"] for row in rows) == result.seconds
    assert {"rows", "columns"} <= set(device.store.sql("SELECT name FROM choices")[0].to_pylist())


def test_a_program_that_lost_to_noise_is_tried_again(device):
    def unlucky(inputs, builds):
        results = compare(inputs, builds)
        fastest = min(results, key=lambda result: result.seconds)
        return [replace(each, costs=[1.0] * 3) if each is fastest else each for each in results]

    compare, device.compare = device.compare, unlucky
    (first,) = device.tune(trials=12).results
    device.compare = compare
    (second,) = device.tune(trials=1).results

    assert first.seconds > second.seconds == min(device.column("seconds"))


def test_a_winner_that_a_merge_could_not_rank_is_raced(device, tmp_path):
    (good,) = device.tune(trials=30, store=str(tmp_path / "theirs")).results
    device.tune(trials=1)
    theirs = tw.Store(tmp_path / "doubtful")
    theirs.add_champion(replace(good.champion, seconds=1.0, noisy=True, host="another"))
    merge(device.store, theirs)

    (result,) = device.tune(trials=1).results

    assert result.champion.fingerprint == good.champion.fingerprint


def test_a_stored_time_is_as_measured_and_the_next_run_is_not_misled_by_a_correction(device):
    def drifting(inputs, builds, verbose):
        drifts = [5.0 if each.state.decisions["rows"] == 2 else 1.0 for each in inputs]
        times = [[device.formula(each.state)] * 3 for each in inputs]
        return [
            MeasureResult(costs, 0, None, 0, time.time(), drift=by) for costs, by in zip(times, drifts, strict=True)
        ]

    class Looking(tw.search.GridSearch):
        def start(self):
            super().start()
            believed.extend(record.corrected_seconds for record in self.context.history())

    believed, device.run = [], drifting
    device.tune(trials=4, strategy="grid", run="busy")
    device.tune(trials=2, hooks={"strategy": Looking})

    rows = device.rows("seconds, corrected_seconds, run_secs", "run = 'busy' AND trial > 0")
    assert all(row["seconds"] == row["run_secs"][0] == pytest.approx(5 * row["corrected_seconds"]) for row in rows)
    assert min(believed) == min(device.column("seconds"))


def test_parts_and_tolerances_from_python_are_recorded(device):
    options = {"space": branching, "cost_model": tw.search.RandomModel(0), "rtol": 1e-3, "trials": 1, "threads": 1}
    tw.tune(matmul(), store=device.store, run="r", **options)

    settings = device.store.run("r").settings
    assert [settings[name] for name in ("space", "cost_model", "rtol")] == ["function:branching", "RandomModel", 1e-3]


def test_a_split_is_stored_one_way(device):
    def template(sch, cfg):
        cfg.define_split("tile", 32, num_outputs=2)
        if cfg.is_fallback:
            cfg.fallback_split("tile", [-1, 4])
        cfg["tile"].apply(sch, "matmul", sch.get_loops(sch.get_block("matmul"))[0])

    device.tune([Job(matmul(), space=template)], trials=3)

    assert [json.loads(size)[0] for size in device.column("decisions ->> 'tile'")] == [-1] * 3


def test_a_rewrite_from_a_users_space_serves_only_those_who_permit_it(device):
    def winograd(sch):
        sch.rewrite(sch.get_block(conv.outputs[0]), "winograd", 2)

    def served(**options):
        return choose_schedule(conv, 1, store=device.store, **options).champion.seconds

    conv = tw.workload("conv2d:n=1,c=8,h=6,w=6,f=8,kernel=3")
    device.formula = lambda sch: 1.0 if sch.trace.rewrites else 2.0

    (own,) = device.tune([Job(conv, space=winograd)], trials=1).results
    (plain,) = device.tune([Job(conv)], trials=1).results

    assert own.schedule.trace.rewrites and not plain.schedule.trace.rewrites
    assert (served(), served(rewrites=True)) == (2.0, 1.0)
