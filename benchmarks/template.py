"""Tunes the matmul template in examples/ and races it against NumPy's BLAS, on one thread."""

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")

import argparse
import runpy
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.reference.reference import Reference
from tilewright.tasks.bench.race import race

EXAMPLE = runpy.run_path(str(Path(__file__).parent.parent / "examples/templates/matmul.py"))


def measure(size, trials, seconds, store):
    """GFLOP/s of the fallback configuration, the tuned one and NumPy."""
    workload, template = EXAMPLE["workload"](size, size, size), EXAMPLE["template"]
    functions = {
        "fallback": tw.build(tw.template.instantiate(template, workload), threads=1),
        "tuned": tw.tune(workload, space=template, trials=trials, threads=1, store=store, direct=True).kernel,
        "NumPy": np.matmul,
    }
    reference, out = Reference(workload), np.empty((size, size), np.float32)
    calls = {name: [partial(function, *reference.inputs, out=out)] for name, function in functions.items()}
    for name, (call,) in calls.items():
        out.fill(np.nan)
        if mismatch := reference.check(call()):
            raise SystemExit(f"the {name} result is wrong: {mismatch}")
    with timing_alone():
        return {name: workload.flops / timing.seconds / 1e9 for name, timing in race(calls, seconds, threads=1).items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run: one size, 4 trials")
    args = parser.parse_args()
    blas = np.show_config("dicts")["Build Dependencies"]["blas"]
    print(f"| Size | Fallback (GFLOP/s) | Tuned (GFLOP/s) | NumPy, {blas['name']} (GFLOP/s) | Tuned against NumPy |")
    print("|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as store:
        for size in (256,) if args.quick else (512, 1024):
            rates = measure(size, 4 if args.quick else 48, 0 if args.quick else 1.5, store)
            cells = " | ".join(f"{rate:.1f}" for rate in rates.values())
            print(f"| {size}³ | {cells} | {rates['tuned'] / rates['NumPy']:.2f}× |", flush=True)


if __name__ == "__main__":
    main()
