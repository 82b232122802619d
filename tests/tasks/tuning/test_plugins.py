import optuna
import pytest

import tilewright as tw
from tests.tasks.search.spaces import branching, matmul
from tilewright.search import MeasureCandidate, RandomModel, ReplayTrace
from tilewright.tasks.tuning.job import Job


class Rows:
    """Knows only the protocol. Proposes each row count twice."""

    def __init__(self):
        self.calls, self.told = [], []

    def initialize_with_tune_context(self, context):
        self.context = context

    def pre_tuning(self, design_spaces):
        self.calls.append(f"pre {len(design_spaces)}")
        self.rows = iter(range(2, 6))

    def generate_measure_candidates(self):
        for rows in self.rows:
            sch = tw.Schedule(self.context.mod, chooser=tw.search.following({"rows": rows}))
            branching(sch)
            return [MeasureCandidate(sch, []), MeasureCandidate(sch.copy(), [])]
        return None

    def notify_runner_results(self, context, candidates, results):
        self.told += [result.run_secs[0] for result in results]

    def post_tuning(self):
        self.calls.append("post")


def test_a_users_strategy_is_told_of_repeats_without_their_being_measured(device):
    strategy = Rows()
    (result,) = device.tune(trials=50, hooks={"strategy": strategy}).results
    assert (result.trials, result.ending) == (4, "exhausted")  # its third is the default
    assert strategy.calls == ["pre 1", "post"]
    assert len(strategy.told) == 8 and strategy.told == sorted(strategy.told, reverse=True)
    assert set(device.column("strategy")) == {"Rows"}


@pytest.mark.parametrize("strategy", [optuna.samplers.RandomSampler(seed=0), ReplayTrace(7, 100), ReplayTrace])
def test_one_strategy_object_serves_several_workloads(device, strategy):
    run = device.tune([Job(matmul(n), space=branching) for n in (16, 32)], trials=10, hooks={"strategy": strategy})
    assert [result.trials for result in run.results] == [10, 10]


def test_a_users_cost_model_learns_and_is_asked(device):
    class Counting(RandomModel):
        learnt = asked = 0

        def update(self, context, candidates, results):
            self.learnt += len(candidates)

        def predict(self, context, candidates):
            self.asked += len(candidates)
            return super().predict(context, candidates)

    model = Counting(0)
    device.tune(trials=17, hooks={"cost_model": model})
    assert model.learnt == 17 and model.asked > 16


def test_parts_load_from_files(device, tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tilewright.search import GridSearch as Mine, RandomModel\n"
        "from tests.tasks.search.spaces import five_programs\n"
        "number = 3\n"
    )
    parts = {"strategy": "Mine", "space": "five_programs", "cost_model": "RandomModel"}
    named = {part: f"{tmp_path}/mine.py:{name}" for part, name in parts.items()}
    assert device.tune([Job(matmul())], **named).results[0].trials == 5
    for part in parts:
        with pytest.raises(tw.InputError, match=r"^3 "):
            device.tune([Job(matmul())], **named | {part: f"{tmp_path}/mine.py:number"})
