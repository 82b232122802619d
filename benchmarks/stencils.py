"""Races stencil pipelines against Halide's two autoschedulers for CPUs, on one thread. `pip install halide` first.

Each pipeline is written once, for both. `examples.py` has the race against Numba.
"""

import os

os.environ["HL_NUM_THREADS"] = "1"

import argparse
import tempfile
from functools import partial
from pathlib import Path

import halide as hl
from tables import markdown

import tilewright as tw
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.runtime.arrays import aligned_copy, aligned_empty
from tilewright.tasks.bench.race import race

AUTOSCHEDULERS = ("Adams2019", "Mullapudi2016")


def harris(stage, image):
    """`stage(rim, function)` defines a plane that is `rim` larger than the result. A plane is called with y and x."""

    def smoothed(slope):
        return stage(2, lambda y, x: slope(y, x, 0) + 2 * slope(y, x, 1) + slope(y, x, 2))

    def box(first, second):
        product = stage(2, lambda y, x: first(y, x) * second(y, x))
        return stage(0, lambda y, x: sum(product(y + dy, x + dx) for dy in range(3) for dx in range(3)))

    gx = smoothed(lambda y, x, step: image(y + step, x + 2) - image(y + step, x))
    gy = smoothed(lambda y, x, step: image(y + 2, x + step) - image(y, x + step))
    planes = box(gx, gx), box(gy, gy), box(gx, gy)

    def score(y, x):
        xx, yy, xy = (plane(y, x) for plane in planes)
        return xx * yy - xy * xy - (xx + yy) * (xx + yy) * (1 / 32)

    return stage(0, score)


def blurs(stage, image, taps, times):
    def along(plane, dy, dx):
        return lambda y, x: sum(plane(y + n * dy, x + n * dx) * tap for n, tap in enumerate(taps))

    plane = image
    for left in reversed(range(times)):
        rim = left * (len(taps) - 1)
        plane = stage(rim, along(stage((rim + len(taps) - 1, rim), along(plane, 0, 1)), 1, 0))
    return plane


GAUSSIAN = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
PIPELINES = {  # with the rim of the input
    "harris": (harris, 4),
    "gaussian": (partial(blurs, taps=GAUSSIAN, times=1), 4),
    "gaussian twice": (partial(blurs, taps=GAUSSIAN, times=2), 8),
    "four blurs": (partial(blurs, taps=(0.25, 0.5, 0.25), times=4), 8),
}


def as_workload(name, height, width):
    pipeline, rim = PIPELINES[name]
    planes = [tw.placeholder((height + rim, width + rim))]

    def reader(tensor):
        return lambda y, x: tensor[y, x]

    def stage(rim, function):
        above, beside = rim if isinstance(rim, tuple) else (rim, rim)
        planes.append(tw.compute((height + above, width + beside), function))
        return reader(planes[-1])

    pipeline(stage, reader(planes[0]))
    return tw.Workload(planes[:1], planes[-1:], name)


def with_halide(name, autoscheduler, image, out):
    x, y, given, functions = hl.Var(), hl.Var(), hl.ImageParam(hl.Float(32), 2), []

    def stage(_, function):
        functions.append(plane := hl.Func())
        plane[x, y] = function(y, x)
        return lambda y, x: plane[x, y]

    PIPELINES[name][0](stage, lambda y, x: given[x, y])
    for each, array in ((given, image), (functions[-1], out)):
        each.set_estimates([(0, extent) for extent in array.shape[::-1]])
    pipeline, target = hl.Pipeline(functions[-1]), hl.get_host_target()
    pipeline.apply_autoscheduler(target, hl.AutoschedulerParams(autoscheduler, {"parallelism": "1"}))
    return partial(pipeline.compile_to_callable([given], target), hl.Buffer(image), hl.Buffer(out))


def measure(name, args, store):
    """Milliseconds a call."""
    workload = as_workload(name, *args.size)
    reference = Reference(workload)
    image, out = aligned_copy(reference.inputs[0]), aligned_empty(tuple(args.size), "float32")
    tuned = tw.tune(workload, trials=args.trials, threads=1, seed=0, store=store, direct=True, progress=False).kernel
    teams = {"tuned": [partial(tuned, image, out=out)], "default": [partial(tw.build(workload, 1), image, out=out)]}
    teams |= {each: [with_halide(name, each, image, out)] for each in AUTOSCHEDULERS}
    for team, (call,) in teams.items():
        out[:] = 0
        call()
        if mismatch := reference.check(out):
            raise SystemExit(f"{name}: the result of {team} is wrong: {mismatch}")
    with timing_alone():
        return [1e3 * timing.seconds for timing in race(teams, args.seconds, threads=1).values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PIPELINES, default=list(PIPELINES))
    parser.add_argument("--size", type=int, nargs=2, default=(1080, 1920), metavar=("HEIGHT", "WIDTH"))
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--seconds", type=float, default=1.5, help="of each race")
    args = parser.parse_args()
    for each in AUTOSCHEDULERS:
        hl.load_plugin(str(next(Path(hl.__file__).parent.rglob(f"*autoschedule_{each.lower()}*"))))
    print(markdown(["Pipeline", "Tuned (ms)", "Default (ms)", *AUTOSCHEDULERS, "Against Halide"], []))
    with tempfile.TemporaryDirectory() as store:
        for name in args.only:
            times = measure(name, args, store)
            cells = [name, *(f"{time:.3g}" for time in times), f"{min(times[2:]) / times[0]:.2f}×"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
