"""The figures of the main job: matmul against OpenBLAS, a convolution against the FMA peak, the pace of tuning, and
what a call costs.

python benchmarks/main_job.py [--quick]
"""

import argparse
import tempfile
import time

import numpy as np
from tables import markdown

import tilewright as tw
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import machine_class
from tilewright.tasks.bench.compare import compare
from tilewright.tasks.bench.peers import NUMPY
from tilewright.tasks.bench.race import race

MATMULS = {"matmul:m=512,n=512,k=512": 0.9, "matmul:m=384,n=320,k=448": 0.9, "matmul:m=128,n=128,k=128": 1.0}
CONVOLUTION = "conv2d_bn_relu:n=1,c=3,h=224,w=224,f=64,kernel=7,stride=2,pad=3"


def row(what, threads, measured, target, met):
    return [what, threads, measured, target, "yes" if met else "**no**"]


def tuned(spec, threads, trials, store):
    return tw.tune(spec, trials=trials, threads=threads, store=store, direct=True, progress=False, transfer=False)


def pace(store, run):
    """Trials a second from the end of the first round on, which leaves out the start of the workers."""
    rounds = tw.Store(store).rows(
        "SELECT count(*) AS trials, max(elapsed) AS elapsed FROM trials WHERE run = ? GROUP BY round ORDER BY round",
        run,
    )
    if len(rounds) == 1:
        return rounds[0]["trials"] / rounds[0]["elapsed"]
    return sum(each["trials"] for each in rounds[1:]) / (rounds[-1]["elapsed"] - rounds[0]["elapsed"])


def kernel_rows(trials, seconds, store):
    for threads in sorted({1, usable_cores()}):
        for number, (spec, target) in enumerate(MATMULS.items()):
            result = tuned(spec, threads, trials, store)
            raced = compare(result.kernel, seconds, peers=[NUMPY])
            rates = f"{raced.rate(raced.ours):.0f} against {raced.rate(raced.peers[NUMPY]):.0f} {raced.unit}"
            yield row(
                f"`{spec}`", threads, f"{raced.speedup:.2f}× NumPy: {rates}", f"{target}×", raced.speedup >= target
            )
            if number == 0:
                rate = pace(store, result.run)
                yield row("tuning it", threads, f"{rate:.1f} trials/s", "8 trials/s", rate >= 8)
    raced = compare(tuned(CONVOLUTION, 1, trials, store).kernel, seconds, peers=[])
    share = raced.flops / raced.ours.seconds / 1e9 / raced.peak_gflops
    yield row(f"`{CONVOLUTION}`", 1, f"{share:.0%} of {raced.peak_gflops:.0f} GFLOP/s", "60% of FMA peak", share >= 0.6)


def call_rows(seconds):
    """The whole call of a kernel that adds two numbers, less the benchmark's own loop."""
    left, right = (tw.placeholder((1,), "float32", name=name) for name in "AB")
    kernel = tw.build(tw.Workload([left, right], [tw.compute((1,), lambda i: left[i] + right[i])]), threads=1)
    a, b, c = (np.ones(1, np.float32) for _ in range(3))
    calls = {
        "nothing": lambda: None,
        "`kernel(a, b, out=c)`": lambda: kernel(a, b, out=c),
        "`kernel(a, b)`": lambda: kernel(a, b),
        "`np.add(a, b, out=c)`, for scale": lambda: np.add(a, b, out=c),
    }
    timings = race({name: [call] for name, call in calls.items()}, seconds, threads=1)
    loop = timings.pop("nothing").seconds
    for number, (name, timing) in enumerate(timings.items()):
        cost = (timing.seconds - loop) * 1e6
        yield row(name, 1, f"{cost:.2f} µs", "1 µs", cost < 1) if number == 0 else [name, 1, f"{cost:.2f} µs", "", ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--quick", action="store_true", help="a smoke run: four trials")
    args = parser.parse_args()
    trials, seconds = (4, 0.1) if args.quick else (args.trials, 2.0)
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as store:
        rows = [*kernel_rows(trials, seconds, store), *call_rows(seconds / 2)]
    took = time.monotonic() - started
    print(f"{machine_class().cpu}, {usable_cores()} cores; {trials} trials each, no transfer; {took:.0f} s in all.\n")
    print(markdown(["what", "threads", "measured", "target", "met"], rows))


if __name__ == "__main__":
    main()
