from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.storage.builders import add_winner, usage
from tilewright.cli import main
from tilewright.kernels.target import resolve_target
from tilewright.storage.tables import USAGE
from tilewright.storage.usage import Demand
from tilewright.tasks.measure.device import local_device
from tilewright.tasks.suite import production
from tilewright.tasks.tuning.settings import TuneSettings

HERE = local_device()
FOREIGN = resolve_target("neoverse-n1" if HERE.target.architecture == "x86_64" else "znver3")


def called(workload, seconds, **changes):
    return replace(
        Demand(workload, HERE.target, HERE.machine.key, 1, False, False, 10 * seconds, seconds, False), **changes
    )


def jobs_for(monkeypatch, *demands):
    monkeypatch.setattr(production, "demand", lambda store: list(demands))
    return production.production(TuneSettings())


def test_sizes_that_vary_are_tuned_at_the_heaviest_of_each_band_and_lose_no_weight(monkeypatch):
    x = tw.placeholder((tw.var("n"),), name="x")
    workload = tw.Workload([x], [tw.ops.relu(x)])
    heavy = {3: 50, 100: 70}

    found = jobs_for(monkeypatch, *(called(workload.with_sizes(n=n), heavy.get(n, 1)) for n in range(1, 257)))

    sizes = [size for job in found.seconds for size in job.workload.sizes.values()]
    assert len(sizes) == 4 and sizes[:2] == [100, 3]
    assert sum(job.weight for job in found.seconds) == pytest.approx(10 * (254 + 120))


@pytest.mark.parametrize(("tuned", "stays"), [(150, True), (65, False)])
def test_a_band_goes_on_at_the_size_that_has_a_winner_unless_that_is_at_its_edge(tuned, stays):
    store, x = tw.Store(), tw.placeholder((tw.var("n"),), name="x")
    workload = tw.Workload([x], [tw.ops.relu(x)]).with_sizes(n=tuned)
    task = add_winner(store, workload, tw.Schedule(workload)).task
    records = [usage(replace(task, sizes=str(n)), 1, 10, 1 + n % 7 / 10) for n in range(1, 257)]
    store.directory.write_joined(USAGE, USAGE.encode(records))

    jobs = production.production(TuneSettings()).seconds

    assert len(jobs) == 4 and any(tuned in job.workload.sizes.values() for job in jobs) == stays


def test_another_cpu_goes_to_its_device_and_what_none_can_time_is_named(monkeypatch):
    workload, arm = tw.workload("row_sum:rows=4,cols=9"), replace(HERE, target=FOREIGN, cores=4)
    monkeypatch.setattr(production, "_devices", lambda settings: ({None: HERE, "other": arm}, ""))

    found = jobs_for(
        monkeypatch,
        called(workload, 1, rewrites=True),
        called(workload, 2, target=FOREIGN, machine="theirs", threads=4),
        called(workload, 90, target=FOREIGN, machine="theirs", threads=8),
    )

    assert [(job.device, job.threads, job.space.rewrites) for job in found.seconds] == [
        ("other", 4, False),
        (None, 1, True),
    ]
    (line,) = found.unreachable
    assert f"1 kernel that production runs on {FOREIGN.name} with 8 threads" in line


def test_tune_takes_the_recorded_kernels_and_says_when_there_are_none(capsys, hurried):
    words = ["tune", "--usage", "--trials", "1", "--direct"]
    assert main(words) == 2 and "TILEWRIGHT_RECORD" in capsys.readouterr().err
    with pytest.warns(tw.UntunedWarning):
        kernel = tw.load(tw.workload("row_sum:rows=4,cols=9"), threads=1)
    with tw.record():
        kernel(np.ones((4, 9), np.float32))

    assert main(words) == 0
    assert tw.Store().rows("SELECT workload, threads FROM best") == [
        {"workload": "row_sum:rows=4,cols=9", "threads": 1}
    ]
