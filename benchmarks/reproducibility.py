"""Does a winner's stored time hold in a new process, and does running under Prefect change what is measured?

python benchmarks/reproducibility.py [--quick]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.runtime.stopwatch import Stopwatch

SIDES = (36, 112, 384, 1344)  # about 1 µs to 50 ms on one core of 100 GFLOP/s
PROCESSES = 3
SECONDS_PER_PROCESS = 0.4


def matmul(side):
    return f"matmul:m={side},n={side},k={side}"


def time_as_a_user(spec, threads, store):
    """In the new process: the loaded winner on ordinary NumPy arrays, without and with Python's call."""
    workload = tw.workload(spec)
    kernel = tw.load(workload, threads=int(threads), store=store)
    inputs = [np.random.default_rng(0).random(workload.shape_of(tensor), np.float32) for tensor in workload.inputs]
    output = kernel(*inputs)
    stopwatch = Stopwatch(kernel.compiled, [array.ctypes.data for array in (*inputs, output)], [], int(threads))
    number = max(1, round(0.003 / stopwatch.time(2)))
    a, b = inputs
    native, python, until = [], [], time.monotonic() + SECONDS_PER_PROCESS
    while time.monotonic() < until or len(native) < 5:
        native.append(stopwatch.time(number))
        started = time.perf_counter()
        for _ in range(number):
            kernel(a, b, out=output)
        python.append((time.perf_counter() - started) / number)
    print(json.dumps([statistics.median(native), statistics.median(python)]))


def reproduce(cases, trials, processes, store):
    print("| Workload | Threads | Stored | Spread | New process | Difference | Called from Python |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for spec, threads in cases:
        tw.tune(spec, trials=trials, threads=threads, store=store, direct=True, progress=False)
        query = "SELECT seconds, spread FROM best WHERE workload = ? AND threads = ?"
        (best,) = tw.Store(store).rows(query, tw.workload(spec).name, threads)
        command = [sys.executable, __file__, "--as-user", spec, str(threads), store]
        timings = [json.loads(subprocess.check_output(command)) for _ in range(processes)]
        native, python = map(statistics.median, zip(*timings, strict=True))
        cells = spec, threads, duration(best["seconds"]), f"{best['spread']:.1%}", duration(native)
        print(
            "| " + " | ".join(map(str, [*cells, f"{native / best['seconds'] - 1:+.1%}", duration(python)])) + " |",
            flush=True,
        )


def disturbance(trials, folder):
    """Times the same candidates on all cores three times. The second direct run shows the machine's own noise."""
    environment = {name: value for name, value in os.environ.items() if name != "PREFECT_API_URL"}
    environment["PREFECT_HOME"] = str(folder / "prefect")
    runs = {}
    for name, flags in [("baseline", ["--direct"]), ("Prefect flow", []), ("`--direct` again", ["--direct"])]:
        store = folder / f"store{len(runs)}"
        options = ["--trials", str(trials), "--strategy", "replay-trace", "--seed", "1", "--store", store, *flags]
        command = [Path(sys.executable).with_name("tilewright"), "tune", matmul(256), *options]
        subprocess.run(command, env=environment, check=True, capture_output=True)
        rows = tw.Store(store).rows("SELECT trace, seconds, noisy FROM trials WHERE error_no = 0")
        runs[name] = {row["trace"]: row for row in rows}
    baseline = runs.pop("baseline")
    print("\n| Against a `--direct` run | Same candidates | Median change | Over 10% slower | Flagged noisy |")
    print("|---|--:|--:|--:|--:|")
    for name, rows in runs.items():
        changes = np.array(
            [rows[trace]["seconds"] / baseline[trace]["seconds"] - 1 for trace in rows.keys() & baseline]
        )
        noisy = np.mean([row["noisy"] for row in rows.values()])
        print(f"| {name} | {len(changes)} | {np.median(changes):+.1%} | {np.mean(changes > 0.1):.0%} | {noisy:.0%} |")


def duration(seconds):
    return f"{seconds * 1e6:.3g} µs" if seconds < 9.995e-4 else f"{seconds * 1e3:.3g} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    parser.add_argument("--as-user", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_user:
        return time_as_a_user(*args.as_user)
    cases = [(matmul(side), 1) for side in SIDES] + [(matmul(SIDES[2]), usable_cores())]
    print(f"{machine_class().key}\n")
    with tempfile.TemporaryDirectory() as folder:
        reproduce(cases[:2] if args.quick else cases, 4, 1 if args.quick else PROCESSES, f"{folder}/store")
        disturbance(8 if args.quick else 64, Path(folder))


if __name__ == "__main__":
    main()
