"""Writes a small store by really tuning: `python -m tests.storage.write_fixture FOLDER`.

`FORMAT_1` was made this way and must never be made again, for it stands for the stores that users hold. A new format
gets a new folder beside it.
"""

import contextlib
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import tilewright as tw
from tests.storage import logs
from tilewright.storage.importing.logs import import_log
from tilewright.storage.maintenance import compact
from tilewright.storage.records import Regression
from tilewright.tasks.bench.baseline import measure_baseline
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.run import tune_jobs
from tilewright.tasks.tuning.settings import TuneSettings

FORMAT_1 = Path(__file__).with_name("format_1")
MATMUL = "matmul:m=16,n=24,k=32"
SPECS = (
    MATMUL,
    "conv2d_bn_relu:n=1,c=3,h=13,w=13,f=8,kernel=3,stride=2,pad=1",
    "softmax:rows=7,cols=61",
    "transpose:rows=19,cols=33",
)
ODD_NAME = '<script>alert("é")</script> =1+1 行列 $x$'


def scaling():
    n = tw.var("n")
    x = tw.placeholder((n, 40), "float64", name="x")
    return tw.Workload([x], [tw.compute((n, 40), lambda i, j: 2 * x[i, j] + 1, name="y")], ODD_NAME, sizes={"n": 9})


def template(sch, cfg):
    block = sch.get_block("y")
    _, j = sch.get_loops(block)
    cfg.define_split("width", j, "candidate", candidate=[[-1, width] for width in (4, 2, 8, 40)])
    if cfg["width"].size[1] == 40:
        cfg.raise_error("the tile is too wide")
    sch.vectorize(cfg["width"].apply(sch, block, j)[1])


def write(folder):
    def tune(run, jobs):
        settings = TuneSettings(store=folder.name, run=run, trials=4, threads=1)  # a run records its store's path
        with contextlib.chdir(folder.parent):
            result = tune_jobs(jobs, settings)
        result.raise_on_failure()
        return result.results

    store = tw.Store(folder)
    dense = tw.workload("dense:m=5,n=40,k=24,activation=gelu").with_constants("W", "bias")
    jobs = [*(Job(tw.workload(spec)) for spec in SPECS), Job(dense), Job(scaling(), space=template)]
    first, *_ = tune("first", [*jobs, Job(tw.workload(MATMUL), threads=2)])
    compact(store)
    (again,) = tune("second", jobs[:1])

    champion = again.champion
    store.pin(champion.task, champion.fingerprint)
    store.add_baseline(measure_baseline(store, champion))
    # No regression comes on demand, so this one row is invented.
    earlier = replace(first.champion, seconds=champion.seconds / 2, spread=0.0, host="another")
    store.add_regression(Regression.between(earlier, replace(champion, noisy=False, spread=0.0)))
    with tempfile.TemporaryDirectory() as scratch:
        (log := Path(scratch, "tuning.log")).write_text(f"{logs.autotvm()}\n{logs.ansor()}\n")
        import_log(store, log, print)


if __name__ == "__main__":
    folder = Path(sys.argv[1]).absolute()
    folder.mkdir()
    write(folder)
