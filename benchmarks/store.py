"""How quickly the store answers, when it is new and when it holds a million trials, and what a long import costs.

Every figure is the wall time of a whole new process, interpreter included: the median of several, or one import.
The big store is a real tuning run's, plus copies of its rows under 200 other workloads and 100 nights.
"""

import argparse
import compileall
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

import tilewright as tw
from tilewright.storage.files import FULL_ROWS
from tilewright.storage.tables import CHAMPIONS, TRIALS, digest

SPECS = ("matmul:m=512,n=512,k=512", "conv2d_bn_relu:n=1,c=3,h=224,w=224,f=64,kernel=7,stride=2,pad=3")
WORKLOADS = 200
LOOSE_FILES = 60  # `tune` compacts at 64
LOAD = "import sys, tilewright as tw; tw.load(tw.workload(sys.argv[1]), threads=1, store=sys.argv[2])"


def run(*words: object) -> tuple[float, float]:
    """Seconds and peak megabytes of a Python process. A warning, such as that of an untuned kernel, fails it."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-P", "-W", "error", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        raise SystemExit(f"failed: {words}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def grow(store: tw.Store, trials: int) -> None:
    """Adds nights of 50 trials and one confirmation for each other workload, compacted, and then some loose rounds."""
    (champion,) = store.champions(tw.workload(SPECS[0]).key)
    real = store.trials(champion.task, run=champion.run)
    tasks = [replace(champion.task, workload=f"other-{n}", workload_key=digest(n)) for n in range(WORKLOADS)]
    rounds = [[replace(real[n % len(real)], task=task, trial=n) for n in range(50)] for task in tasks]
    one_night = {
        TRIALS: pa.concat_tables(map(TRIALS.encode, rounds)),
        CHAMPIONS: pa.concat_tables(CHAMPIONS.encode([replace(champion, task=task)], 0) for task in tasks),
    }
    nights = range(trials // len(one_night[TRIALS]))
    for table, rows in one_night.items():
        per_file = FULL_ROWS // len(rows)
        for first in nights[::per_file]:
            copies = [on_night(rows, night) for night in nights[first : first + per_file]]
            store.directory.write_joined(table, pa.concat_tables(copies))
    for task, round_ in zip(tasks[:LOOSE_FILES], rounds, strict=False):
        store.add_trials(round_)
        store.directory.write(CHAMPIONS, CHAMPIONS.encode([replace(champion, task=task)], len(nights)))


def on_night(rows: pa.Table, night: int) -> pa.Table:
    columns = dict(zip(rows.column_names, rows.columns, strict=True))
    columns["run"] = pa.repeat(f"night-{night}", len(rows))
    columns["batch"] = pa.array([f"{batch}{night}" for batch in rows["batch"].to_pylist()])
    if "revision" in columns:
        columns["revision"] = pa.repeat(night, len(rows))
    return pa.table(columns)


def write_log(path: Path, lines: int) -> None:
    shapes = [["TENSOR", [1, 64, 56, 56], "float32"], ["TENSOR", [64, 64, 3, 3], "float32"]]
    knobs = [
        ["tile_ic", "sp", [-1, 16]],
        ["tile_oc", "sp", [-1, 32]],
        ["tile_ow", "sp", [-1, 7]],
        ["unroll_kw", "ot", True],
    ]
    record = {
        "input": ["llvm", "conv2d_NCHWc.x86", [*shapes, [1, 1], [1, 1, 1, 1], [1, 1], "NCHW", "NCHW", "float32"], {}],
        "config": {"index": 188, "code_hash": None, "entity": knobs},
        "result": [[0.00107], 0, 1.8, "WHEN"],
        "version": 0.2,
    }
    head, tail = json.dumps(record).split('"WHEN"')
    with path.open("w") as log:
        log.writelines(f"{head}{1_600_000_000 + line}{tail}\n" for line in range(lines))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run, on a fiftieth of the data")
    quick = parser.parse_args().quick
    size, repeats = (20_000, 1) if quick else (1_000_000, 3)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ordinary, big = folder / "ordinary", folder / "big"
        for spec in SPECS:
            tw.tune(tw.workload(spec), trials=4 if quick else 12, threads=1, store=ordinary, direct=True)
        grow(tw.Store(shutil.copytree(ordinary, big)), size)
        for package in ("tilewright", "tilewright.kernels", "tilewright.storage"):  # as an installer does
            compileall.compile_dir(sys.modules[package].__path__[0], quiet=1)
        commands = {
            "`tw.load` of matmul 512³": ("-c", LOAD, SPECS[0]),
            "`tw.load` of the 7×7 convolution": ("-c", LOAD, SPECS[1]),
            "`tilewright best`": ("-m", "tilewright", "best", "--store"),
            "`tilewright sql`, grouping all trials": (
                *("-m", "tilewright", "sql", "SELECT workload, max(gflops) FROM trials GROUP BY ALL", "--store"),
            ),
        }
        trials = len(tw.Store(big).sql("SELECT run FROM trials"))
        print(f"| New process | Ordinary store | {trials:,} trials |\n|---|---|---|")
        for name, words in commands.items():
            times = (statistics.median(run(*words, store)[0] for _ in range(repeats)) for store in (ordinary, big))
            print(f"| {name} | {' | '.join(f'{seconds:.2f} s' for seconds in times)} |")
        print("\n| `tilewright import` | Time | Peak memory |\n|---|---|---|")
        for lines in (size // 10, size):
            write_log(folder / "log", lines)
            seconds, megabytes = run("-m", "tilewright", "import", folder / "log", "--store", folder / f"import{lines}")
            print(f"| {lines:,} AutoTVM lines | {seconds:.1f} s | {megabytes:.0f} MB |")


if __name__ == "__main__":
    main()
