"""How quickly does search find the best kernel?

    python benchmarks/search.py [--quick] [--work DIR] [PART...]

The parts are `reference`, `strategies`, `transfer`, `throughput` and `report`; by default all run, in that order. With
--work they can run one at a time. The best of many noisy timings flatters a long search, so `report` rebuilds every
program that was ever a run's best and times them all side by side, and uses only those times.
"""

import argparse
import json
import shutil
import statistics
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.stats import spearmanr

import tilewright as tw
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.target import host_target
from tilewright.measure import MeasureInput, MeasureTask
from tilewright.search import BoostedModel, MeasureCandidate, RunnerResult, TuneContext
from tilewright.tasks.measure.setup import open_measurer
from tilewright.tasks.tuning.events import JobFinished, RunStarted
from tilewright.tasks.tuning.run import tune_jobs
from tilewright.tasks.tuning.settings import Job, TuneSettings

NEIGHBOURS = {  # each workload, and the shape that a warm store already holds
    "matmul:m=160,n=224,k=192": "matmul:m=128,n=256,k=160",
    "dense:m=24,n=384,k=256,activation=gelu": "dense:m=32,n=320,k=320,activation=gelu",
    "conv2d:n=1,c=32,h=28,w=28,f=32,kernel=3,pad=1": "conv2d:n=1,c=24,h=28,w=28,f=48,kernel=3,pad=1",
    "conv2d:n=1,c=32,h=56,w=56,f=32,kernel=3,pad=1,groups=32": (
        "conv2d:n=1,c=48,h=48,w=48,f=48,kernel=3,pad=1,groups=48"
    ),
    "softmax:rows=128,cols=500": "softmax:rows=96,cols=640",
    "transpose:rows=300,cols=500": "transpose:rows=360,cols=440",
}
STRATEGIES = ("auto", "evolutionary", "replay-func")
MILLISECOND = "matmul:m=336,n=336,k=336"
CLOSE = 1.02  # a time within this of another has reached it
CHART = Path(__file__).parent.parent / "docs" / "images" / "search.svg"


@dataclass
class Plan:
    work: Path
    specs: list[str]
    seeds: range
    trials: int
    reference_trials: int


def run(plan, name, specs, warm=None, **settings):
    """Tunes into a store of that name. Notes when each workload's search began, and its winner."""
    store, began = plan.work / name, []
    shutil.rmtree(store, ignore_errors=True)
    if warm:
        shutil.copytree(plan.work / warm, store)

    def note(event):
        if isinstance(event, RunStarted | JobFinished):
            began.append(time.time() - start)

    start = time.time()
    settings = TuneSettings(store=str(store), run=name, threads=1, transfer=bool(warm), **settings)
    outcome = tune_jobs([Job(tw.workload(spec)) for spec in specs], settings, listener=note, started_at=start)
    outcome.raise_on_failure()
    notes = {spec: (began[i], outcome.results[i].champion.fingerprint) for i, spec in enumerate(specs)}
    (plan.work / f"{name}.json").write_text(json.dumps(notes))


def reference(plan):
    run(plan, "reference", plan.specs, trials=plan.reference_trials, seed=100)


def strategies(plan):
    for seed in plan.seeds:
        for strategy in STRATEGIES:
            run(plan, f"{strategy}-{seed}", plan.specs, trials=plan.trials, strategy=strategy, seed=seed)


def transfer(plan):
    run(plan, "neighbours", [NEIGHBOURS[spec] for spec in plan.specs], trials=plan.trials, seed=100)
    for seed in plan.seeds:
        run(plan, f"warm-{seed}", plan.specs, warm="neighbours", trials=plan.trials // 2, seed=seed)


def throughput(plan):
    """From the first stage to the last round: whatever is not building or timing is search, recording or Prefect."""
    from prefect import flow

    from tilewright.flows.server import prefect_server
    from tilewright.flows.stages import StageTasks

    def measured(name, wrapper):
        spent, marks = Counter(), []

        def stage(stage, work):
            def clocked():
                began = time.perf_counter()
                result = work()
                spent[stage.name] += time.perf_counter() - began
                return result

            marks.append((stage.name, time.perf_counter()))
            return wrapper(stage, clocked)

        store = tempfile.mkdtemp(dir=plan.work)
        settings = TuneSettings(store=store, threads=1, trials=3 * plan.trials)
        (result,) = tune_jobs([Job(tw.workload(MILLISECOND))], settings, stage=stage).results
        wall = dict(marks)["confirm"] - marks[0][1]
        rest = 1 - (spent["build"] + spent["run"]) / wall
        shares = f"{spent['build'] / wall:.0%} | {spent['run'] / wall:.0%} | {spent['sample'] / wall:.0%} | {rest:.0%}"
        print(f"| {name} | {result.seconds * 1e3:.2f} ms | {result.trials / wall:.1f} | {shares} |", flush=True)

    print(f"\n`{MILLISECOND}`, start-up aside:\n")
    print("| Run | Kernel | Trials a second | Build | Timing | Search | All but build and timing |\n|---|" + "--:|" * 6)
    measured("direct", lambda stage, work: work())
    with prefect_server():
        flow(lambda: measured("flow", StageTasks()), name="search-benchmark")()


@dataclass
class Curve:
    """A run's leader after each trial that changed it: (trials, seconds since its start, fingerprint)."""

    steps: list[tuple[int, float, str]]
    trials: int
    elapsed: float
    winner: str


def read_curve(plan, name, spec, traces):
    began, winner = json.loads((plan.work / f"{name}.json").read_text())[spec]
    rows = trials_of(plan, name, spec)
    steps, best = [], np.inf
    for count, row in enumerate(rows, 1):
        if row["seconds"] and row["seconds"] < best:
            best = row["seconds"]
            steps.append((count, row["elapsed"] - began, row["fingerprint"]))
    wanted = {winner, *(mark for _, _, mark in steps)}
    traces.update((row["fingerprint"], row["trace"]) for row in rows if row["fingerprint"] in wanted)
    return Curve(steps, len(rows), rows[-1]["elapsed"] - began, winner)


def trials_of(plan, name, spec):
    query = "SELECT fingerprint, trace, seconds, elapsed FROM trials WHERE run = ? AND workload_key = ? ORDER BY trial"
    return tw.Store(plan.work / name).rows(query, name, tw.workload(spec).key)


class Outcomes:
    """One workload's runs, with each program's speed as a share of the long search's winner."""

    def __init__(self, plan, spec, measurer):
        traces = {}
        self.long = read_curve(plan, "reference", spec, traces)
        self.runs = {
            kind: [read_curve(plan, f"{kind}-{seed}", spec, traces) for seed in plan.seeds]
            for kind in (*STRATEGIES, "warm")
        }
        task = MeasureTask(tw.workload(spec), host_target(), 1)
        rivals = [MeasureInput(task, tw.Trace.from_json(trace)) for trace in traces.values()]
        results = measurer.runner.compare(rivals, measurer.builder.build(rivals, 0))
        seconds = {mark: result.seconds for mark, result in zip(traces, results, strict=True)}
        self.speed = {mark: seconds[self.long.winner] / time for mark, time in seconds.items()}
        self.default = self.speed[self.long.steps[0][2]]
        self.equal_time = min(curve.elapsed for kind in STRATEGIES for curve in self.runs[kind])

    def at(self, curve, axis, limit):
        """The leader's speed at that many trials (axis 0) or seconds (axis 1); the default's before any."""
        return self.speed[next((step[2] for step in reversed(curve.steps) if step[axis] <= limit), curve.steps[0][2])]

    def mean_at(self, kind, axis, limit):
        return statistics.geometric_mean(self.at(curve, axis, limit) for curve in self.runs[kind])

    def trials_needed(self, kind, most):
        """To reach what a cold `auto` run typically ends with. A run that never does counts as `most`."""
        goal = statistics.median(self.speed[curve.winner] for curve in self.runs["auto"]) / CLOSE
        reached = (
            next((n for n, _, mark in curve.steps if self.speed[mark] >= goal), most) for curve in self.runs[kind]
        )
        return statistics.geometric_mean(reached)


def rank_correlations(plan):
    """Spearman's, for each workload's random trials, of a model that has learnt only from the other workloads."""
    taught = {}
    for spec in plan.specs:
        context = TuneContext(tw.workload(spec), num_threads=1)
        rows = [row for seed in plan.seeds for row in trials_of(plan, f"replay-func-{seed}", spec) if row["seconds"]]
        rows = list({row["fingerprint"]: row for row in rows}.values())
        candidates = [MeasureCandidate(tw.Schedule(context.mod)) for _ in rows]
        for row, candidate in zip(rows, candidates, strict=True):
            tw.Trace.apply_json_to_schedule(row["trace"], candidate.sch)
        taught[spec] = context, candidates, [RunnerResult([row["seconds"]], None) for row in rows]
    for spec, (context, candidates, results) in taught.items():
        model = BoostedModel()
        for other in taught.keys() - {spec}:
            model.update(*taught[other])
        yield spearmanr(model.predict(context, candidates), [-result.seconds for result in results]).statistic


def report(plan):
    with open_measurer() as measurer:
        outcomes = [Outcomes(plan, spec, measurer) for spec in plan.specs]
    rows = [
        [
            each.default,
            statistics.geometric_mean(each.speed[curve.winner] for curve in each.runs["auto"]),
            *(each.mean_at(kind, 1, each.equal_time) for kind in STRATEGIES),
            each.trials_needed("auto", plan.trials),
            each.trials_needed("warm", plan.trials),
        ]
        for each in outcomes
    ]
    correlations = list(rank_correlations(plan))
    conditions = f"one thread, {len(plan.seeds)} seeds"
    print(f"\nSpeed as a share of `auto`'s after {plan.reference_trials:,} trials; {conditions}:\n")
    equal_time = " | ".join(f"Equal time: {kind}" for kind in STRATEGIES)
    needed = "Trials needed: cold | warm"
    print(f"| Workload | Default | {plan.trials} trials | {equal_time} | {needed} | Rank correlation |")
    print("|---|" + "--:|" * 8)
    names = [
        f"`{spec}`" + f" ({o.long.trials} programs)" * (o.long.trials < plan.reference_trials)
        for spec, o in zip(plan.specs, outcomes, strict=True)
    ]
    means = [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]
    for name, row, rho in zip([*names, "Mean"], [*rows, means], [*correlations, np.mean(correlations)], strict=True):
        shares = " | ".join(f"{share:.1%}" for share in row[:5])
        print(f"| {name} | {shares} | {row[5]:.1f} | {row[6]:.1f} | {rho:.2f} |")
    print(f"\nMeans are geometric, except the correlation's. {machine_class().cpu}.")
    plot(plan, outcomes)


def plot(plan, outcomes):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    limits = (plan.trials, statistics.median(each.equal_time for each in outcomes))
    labels = {"replay-func": "random replay", "warm": "auto, warm store"}
    for axis, chart in enumerate(figure.subplots(1, 2, sharey=True)):
        for kind in (*STRATEGIES, "warm"):
            ends = [(curve.trials, curve.elapsed)[axis] for each in outcomes for curve in each.runs[kind]]
            grid = np.linspace(1 - axis, min(limits[axis], statistics.median(ends)), 128)
            times = [100 / statistics.geometric_mean(each.mean_at(kind, axis, x) for each in outcomes) for x in grid]
            chart.plot(grid, times, label=labels.get(kind, kind))
        chart.axhline(100, color="grey", linestyle=":", label=f"{plan.reference_trials:,} trials")
        chart.set_xlabel(("trials", "seconds")[axis])
        chart.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("best time, % of the long search's")
    figure.axes[1].legend(frameon=False)
    path = CHART if len(plan.specs) == len(NEIGHBOURS) else plan.work / CHART.name
    path.parent.mkdir(exist_ok=True)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "search"}):
        figure.savefig(path, metadata={"Date": None})
    print(f"The curves are in {path}.")


def main():
    parts = {part.__name__: part for part in (reference, strategies, transfer, throughput, report)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--work", type=Path, help="keeps the stores here, for later parts")
    parser.add_argument("--quick", action="store_true", help="a smoke test")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch:
        work, specs = args.work or Path(scratch), list(NEIGHBOURS)
        work.mkdir(parents=True, exist_ok=True)
        plan = Plan(work, specs[:2], range(1), 36, 48) if args.quick else Plan(work, specs, range(5), 64, 1000)
        for name in args.parts or parts:
            parts[name](plan)


if __name__ == "__main__":
    main()
