"""Templates go through the same strategies, store and commands as everything else."""

import json
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tilewright.cli import main
from tilewright.kernels.schedule.choice import following
from tilewright.search import ReplayFunc, TuneContext
from tilewright.template import InstantiationError, TemplateSpace, config_space, instantiate

pytestmark = pytest.mark.usefixtures("hurried")

EXAMPLE = Path(__file__).parents[3] / "examples/templates/matmul.py"
WORKLOAD = tw.workload("matmul:m=6,n=12,k=5")


def tiled(sch, cfg):
    block = sch.get_block(sch.mod.outputs[0])
    _, j, k = sch.get_loops(block)
    cfg.define_split("tile", j, "power2", num_outputs=2)
    cfg.define_annotate("lanes", [j], "try_vec")
    if cfg.is_fallback:
        cfg.fallback_split("tile", [-1, 6])  # 6 is no power of two, so the search cannot reach it
    _, inner = cfg["tile"].apply(sch, block, j)
    sch.reorder(k, inner)
    cfg["lanes"].apply(sch, block, [inner], vec_size=[4, 8], cfg=cfg)


def at(template, decisions):
    (sch,) = TemplateSpace(template).schedules(WORKLOAD, following(decisions), 0)
    return sch


def test_an_untuned_template_builds_from_its_fallback():
    a, b = np.arange(30, dtype="float32").reshape(6, 5), np.arange(60, dtype="float32").reshape(5, 12)

    sch = instantiate(tiled, WORKLOAD)

    assert "j.inner in range(6)" in str(sch)
    np.testing.assert_array_equal(tw.build(sch)(a, b), a @ b)


def test_an_index_and_named_decisions_give_the_same_program():
    space = config_space(tiled, WORKLOAD)

    sch = at(tiled, {"tile[1]": 8, "lanes[0]": "vec"})

    assert sch.fingerprint() == instantiate(tiled, WORKLOAD, space.get(7)).fingerprint()
    assert sch.decisions == {"tile[1]": 8, "tile": "[-1,8]", "lanes[0]": "vec", "lanes": '["vec"]'}
    with pytest.raises(InstantiationError, match="cannot vectorize 1 iterations"):
        instantiate(tiled, WORKLOAD, space.get(4))


def test_undecided_knobs_take_what_is_nearest_to_the_fallback():
    assert at(tiled, {}).decisions["tile"] == "[-1,8]"


def test_a_knob_may_exist_only_under_another_and_hold_any_value():
    def branching(sch, cfg):
        cfg.define_knob("action", [None, sch.unroll])
        if cfg["action"].val:
            cfg.define_knob("loop", [2, 0, 1])
            cfg["action"].val(sch.get_loops(sch.get_block(sch.mod.outputs[0]))[cfg["loop"].val])

    sch = at(branching, {"action": "#1"})

    assert at(branching, {}).decisions == {"action": None}
    assert "for k in unrolled(5)" in str(sch)
    assert (sch.choices[1].options, sch.choices[1].ordered) == ((0, 1, 2), True)


def test_a_space_beyond_counting_is_sampled():
    def vast(sch, cfg):
        cfg.define_reorder("order", [2] * 29, "all")

    context = TuneContext(WORKLOAD, space_generator=TemplateSpace(vast), search_strategy=ReplayFunc(5, 5), rand_state=0)
    context.initialize()
    context.search_strategy.pre_tuning([])

    orders = {candidate.decisions["order"] for candidate in context.search_strategy.generate_measure_candidates()}

    assert config_space(vast, WORKLOAD).length > 10**30
    assert [sorted(json.loads(order)) for order in orders] == [list(range(29))] * 5


def test_grid_search_records_every_configuration_and_the_winner_loads_without_the_template(tmp_path):
    result = tw.tune(WORKLOAD, space=tiled, strategy="grid", trials=50, threads=1, store=tmp_path, direct=True)

    rows = tw.Store(tmp_path).sql(
        "SELECT decisions ->> 'tile' AS tile, decisions ->> 'lanes[0]' AS lanes, error_no FROM trials ORDER BY trial"
    )
    fallback, *searched = (tuple(row.values()) for row in rows.to_pylist())
    assert fallback == ("[-1,6]", "none", 0)
    assert sorted(searched) == [
        (f"[-1,{size}]", lanes, int(lanes == "vec" and size < 4)) for size in (1, 2, 4, 8) for lanes in ("none", "vec")
    ]
    a, b = np.ones((6, 5), "float32"), np.ones((5, 12), "float32")
    np.testing.assert_array_equal(tw.load(WORKLOAD, threads=1, store=tmp_path)(a, b), result.kernel(a, b))


@pytest.mark.parametrize("strategy", ["auto", "evolutionary", "tpe"])
def test_the_worked_example_is_tuned_from_its_file_by_any_strategy(strategy, tmp_path):
    source = tmp_path / "small.py"
    source.write_text(EXAMPLE.read_text().replace("m=512, n=512, k=512", "m=13, n=70, k=70"))
    flags = ["--strategy", strategy, "--trials", "4", "--threads", "1", "--direct", "--store", str(tmp_path / "store")]

    assert main(["tune", f"{source}:workload", "--space", f"{source}:template", *flags]) == 0

    trials = tw.Store(tmp_path / "store").sql("FROM trials").to_pylist()
    assert len({trial["fingerprint"] for trial in trials}) == 4
    assert {trial["space"] for trial in trials} == {"template:template"}
    assert {trial["error_no"] for trial in trials} <= {0, 1}
