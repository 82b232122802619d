"""A short run of thousands of workloads, on a store of a million trials: how soon it starts and ends.

The aims are the first trial within 15 s, and the whole command within 10% of `--time`. The store holds copies of one
real run's rows, filed under each of the listed workloads, and is compacted as a night leaves it.
"""

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

import tilewright as tw
from tilewright.kernels.platform.machine import machine_class
from tilewright.storage.files import FULL_ROWS
from tilewright.storage.tables import CHAMPIONS, TRIALS

EACH_NIGHT = 20  # trials of each workload


def specs(count):
    sizes = itertools.product(range(8, 200, 4), range(16, 200, 8), range(8, 200, 8))
    return [f"matmul:m={m},n={n},k={k}" for m, n, k in itertools.islice(sizes, count)]


def fill(store, listed, trials):
    seed = tw.tune("matmul:m=64,n=64,k=64", trials=EACH_NIGHT, threads=1, store=store, direct=True, progress=False)
    real = TRIALS.encode(store.trials(seed.champion.task, run=seed.run))
    workloads = list(map(tw.workload, listed))
    store.register_all((workload, seed.target, machine_class()) for workload in workloads)
    tasks = [replace(seed.champion.task, workload=w.name, workload_key=w.key, flops=float(w.flops)) for w in workloads]
    for night in range(trials // (EACH_NIGHT * len(tasks))):
        per_file = FULL_ROWS // EACH_NIGHT
        for some in (tasks[first : first + per_file] for first in range(0, len(tasks), per_file)):
            rows = pa.concat_tables([real] * len(some))
            columns = {
                "run": [f"night-{night}"] * len(some),
                "workload": [task.workload for task in some],
                "workload_key": [task.workload_key for task in some],
                "batch": [f"{night}-{task.workload_key}" for task in some],
            }
            for name, values in columns.items():
                column = pa.array([value for value in values for _ in range(EACH_NIGHT)])
                rows = rows.set_column(rows.column_names.index(name), name, column)
            store.directory.write_joined(TRIALS, rows)
        winners = (replace(seed.champion, task=task, run=f"night-{night}", measured_at=time.time()) for task in tasks)
        store.directory.write_joined(CHAMPIONS, pa.concat_tables(CHAMPIONS.encode([each], night) for each in winners))


def report(label, store, listed, seconds, flags):
    suite = store.path.parent / "shapes.csv"
    suite.write_text("spec\n" + "".join(f'"{spec}"\n' for spec in listed))
    options = ["--time", f"{seconds}s", "--threads", "1", "--store", str(store.path), "--run", "timed", *flags]
    began = time.time()
    command = [sys.executable, "-P", "-m", "tilewright", "tune", str(suite), *options]
    subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=True)
    took = time.time() - began
    query = "SELECT epoch(min(measured_at)), count(*), count(DISTINCT workload) FROM trials WHERE run = 'timed'"
    first, trials, reached = store.sql(query).to_pylist()[0].values()
    print(f"| {label} | {first - began:.1f} s | {took:.1f} s of {seconds} | {trials} | {reached} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=int, default=5000)
    parser.add_argument("--trials", type=int, default=1_000_000, help="in the store")
    parser.add_argument("--time", type=int, default=60, help="seconds")
    parser.add_argument("--flow", action="store_true", help="run it as a flow, whose server takes seconds to start")
    parser.add_argument("--quick", action="store_true", help="only the large case, for 30 s")
    args = parser.parse_args()
    seconds, flags = 30 if args.quick else args.time, [] if args.flow else ["--direct"]

    print("| Case | First trial | Command | Trials | Workloads reached |\n|---|" + "--:|" * 4)
    with tempfile.TemporaryDirectory() as folder:
        if not args.quick:
            report("500 workloads, empty store", tw.Store(Path(folder, "empty")), specs(500), seconds, flags)
        store, listed = tw.Store(Path(folder, "full")), specs(args.workloads)
        fill(store, listed, args.trials)
        report(f"{len(listed):,} workloads, {args.trials:,} trials stored", store, listed, seconds, flags)


if __name__ == "__main__":
    main()
