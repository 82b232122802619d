from statistics import median

import optuna
import pytest

import tilewright as tw
from tests.tasks.search.spaces import branching, five_programs, matmul, tiled
from tilewright import search
from tilewright.measure import PythonBasedMeasureCallback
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
    assert (result.trials, result.ending) == (4, "exhausted")  # its third is the fallback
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


class Designs(search.SpaceGenerator):
    def initialize_with_tune_context(self, context):
        pass

    def generate_design_space(self, mod):
        first, second = tw.Schedule(mod), tw.Schedule(mod)
        tiled(first), five_programs(second)
        return [first, second]


class Listed(search.Database):
    def __init__(self):
        self.records = []

    def commit_workload(self, mod):
        return mod

    def has_workload(self, mod):
        return any(record.workload.key == mod.key for record in self.records)

    def commit_tuning_record(self, record):
        self.records.append(record)

    def get_top_k(self, workload, k):
        timed = [record for record in self.records if record.run_secs and record.workload.key == workload.key]
        return sorted(timed, key=lambda record: sum(record.run_secs) / len(record.run_secs))[:k]


class Backwards(search.TaskScheduler):
    def next_task_id(self):
        return self.active[-1]


@pytest.mark.parametrize(
    "strategy", [search.AutoSearch, ReplayTrace, lambda *sizes: search.EvolutionarySearch(*sizes, 8, 0.5, 4, 1)]
)
def test_a_space_a_database_and_a_scheduler_written_from_the_manual_work_together(device, strategy):
    tasks = [
        search.TuneContext(matmul(n), space_generator=Designs(), search_strategy=strategy(3, 6), num_threads=1)
        for n in (16, 32)
    ]
    device.formula, database = lambda sch: 1e-6, Listed()

    Backwards(tasks, device, device, database, RandomModel(0), [search.AddToDatabase()]).tune()

    assert [record.workload for record in database.records] == [tasks[1].mod] * 6 + [tasks[0].mod] * 6
    assert len({str(record.trace) for record in database.records}) > 4


def test_a_run_takes_the_users_space_class_task_scheduler_and_callbacks(device):
    def heard(strategy, inputs, results):
        rounds.append((inputs[0].task.workload.key, results[0].error_no, results[0].spread))

    rounds, device.formula = [], lambda sch: 1e-6
    callbacks = [search.AddToDatabase(), PythonBasedMeasureCallback(heard)]
    options = {"space": Designs(), "task_scheduler": Backwards, "measure_callbacks": callbacks, "trials": 3}

    tw.tune([matmul(16), matmul(32)], threads=1, store=device.store, **options)

    assert (rounds[0], rounds[-1]) == ((matmul(32).key, 0, 0), (matmul(16).key, 0, 0))
    assert device.column("space") == ["space:Designs"] * 6


def test_a_store_database_names_its_space_and_its_run(device):
    task = search.TuneContext(matmul(), space_generator=search.ScheduleFn(branching), search_strategy=ReplayTrace(2, 2))
    database = search.StoreDatabase(device.store)
    search.RoundRobin([task], device, device, database, measure_callbacks=[search.AddToDatabase()]).tune()

    query = "SELECT DISTINCT space, strategy, status FROM trials JOIN runs USING (run)"
    assert [*device.store.sql(query).to_pylist()[0].values()] == ["function:branching", "ReplayTrace", "completed"]


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize(
    ("sampler", "space", "trials"),
    [
        (lambda: optuna.samplers.GridSampler({"rows": [2, 9], "split_k": [False, True]}), branching, 1 + 4),
        (optuna.samplers.BruteForceSampler, five_programs, 5),
        (lambda: search.OptunaSearch("cmaes", 1), branching, 12),
    ],
)
def test_any_optuna_sampler_runs_to_its_end(device, sampler, space, trials):
    run = device.tune([Job(matmul(), space=space)], trials=12, hooks={"strategy": sampler()})
    assert (run.status, run.measured) == ("completed", trials)


@pytest.mark.parametrize("strategy", ["cmaes", "nsga2"])
def test_stored_trials_guide_the_generational_samplers(device, strategy):
    device.tune(trials=48, run="before")
    for run in ("guided", "fresh"):
        device.tune(trials=13, strategy=strategy, run=run, fresh=run == "fresh")

    guided, fresh = (median(device.column("seconds", f"run = '{run}'")) - 1e-6 for run in ("guided", "fresh"))
    assert guided < 0.75 * fresh
