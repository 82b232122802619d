"""Does a C program get NumPy's answer from an exported kernel, at the speed that the kernel has in the tuner?

python benchmarks/export.py [--quick]
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from tables import markdown

import tilewright as tw
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.runtime.arrays import address_of, aligned_copy
from tilewright.kernels.runtime.stopwatch import Stopwatch

# Reads A and B from a file. For each number on stdin, makes that many calls and prints the seconds of one.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "product.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
    size_t bytes = sizeof(float) * SIDE * SIDE;
    float *a = aligned_alloc(64, bytes), *b = aligned_alloc(64, bytes), *c = aligned_alloc(64, bytes);
    FILE *inputs = fopen("inputs", "rb"), *output = fopen("output", "wb");
    if (!fread(a, bytes, 1, inputs) || !fread(b, bytes, 1, inputs)) return 1;
    for (int calls; scanf("%d", &calls) == 1; fflush(stdout)) {
        double start = now();
        for (int call = 0; call < calls; call++)
            if (product(a, b, c) != TILEWRIGHT_OK) return 1;
        printf("%g\n", (now() - start) / calls);
    }
    return !fwrite(c, bytes, 1, output) || fclose(output);
}
"""


def measure(side, threads, trials, rounds, folder):
    spec = f"matmul:m={side},n={side},k={side}"
    result = tw.tune(spec, trials=trials, threads=threads, store=folder / "store", direct=True, progress=False)
    export = ["export", spec, "-o", ".", "--name", "product", "--threads", str(threads), "--store", "store"]
    subprocess.run([Path(sys.executable).with_name("tilewright"), *export], cwd=folder, check=True, capture_output=True)
    (folder / "main.c").write_text(PROGRAM)
    subprocess.run(["cc", "-O2", f"-DSIDE={side}", "main.c", "product.o", "-lm", "-lpthread"], cwd=folder, check=True)
    a, b, c = map(aligned_copy, np.random.default_rng(0).random((3, side, side), np.float32))
    (folder / "inputs").write_bytes(a.tobytes() + b.tobytes())

    stopwatch = Stopwatch(result.kernel.compiled, [address_of(array) for array in (a, b, c)], [], threads)
    calls, pipe = max(1, round(0.02 / result.seconds)), subprocess.PIPE
    with subprocess.Popen(["./a.out"], cwd=folder, stdin=pipe, stdout=pipe, text=True) as program:

        def in_c(calls):
            print(calls, file=program.stdin, flush=True)
            return float(program.stdout.readline())

        # In turns, and each after a run that warms its caches and threads.
        samples = [[(timer(calls), timer(calls))[1] for timer in (stopwatch.time, in_c)] for _ in range(rounds)]
    np.testing.assert_allclose(np.fromfile(folder / "output", np.float32).reshape(a.shape), a @ b, rtol=1e-4)
    times = [result.seconds, *map(statistics.median, zip(*samples, strict=True))]
    ratio = statistics.median(theirs / ours for ours, theirs in samples)
    return [f"`{spec}`", threads, *(f"{seconds * 1e6:.4g}" for seconds in times), f"{ratio - 1:+.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    sides, trials, rounds = ((64,), 2, 3) if parser.parse_args().quick else ((64, 512), 16, 31)
    with tempfile.TemporaryDirectory() as folder:
        counts = sorted({1, usable_cores()})
        rows = [measure(side, threads, trials, rounds, Path(folder)) for side in sides for threads in counts]
    print(f"{machine_class().cpu}, {usable_cores()} cores. Every C output matched NumPy's.\n")
    print(markdown(["workload", "threads", "stored, µs", "in the tuner, µs", "in C, µs", "C against the tuner"], rows))


if __name__ == "__main__":
    main()
