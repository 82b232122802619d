"""Tunes eight everyday programs and races them against Numba loops written by hand, on one thread and on all cores.

Each rival allocates its result, and each result is checked. Numba runs with and without fastmath, and on all cores also
without threads; the fastest counts. The targets: 1.3× Numba in geometric mean, none below 0.9×, and a triangular
product in 60% of the time of the square one.
"""

import argparse
import runpy
import tempfile
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean, median

import numba
import numpy as np
from more_loops import MORE, PARTS, RANDOM, F, floats
from numba import prange
from tables import markdown

import tilewright as tw
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.reference.reference import Reference
from tilewright.tasks.bench.race import race

TAPS = tuple(F(weight / 16) for weight in (1, 4, 6, 4, 1))
COURANT = F(0.25)
BOTH = (False, True)
HEADINGS = ("Program", "Tilewright (ms)", "Numba (ms)", "Speed-up")


def example(name):
    return runpy.run_path(str(Path(__file__).parent.parent / "examples" / f"{name}.py"))[name]()


def histogram():
    image = tw.placeholder((2048, 2048), "uint8", name="image")
    counts = tw.scatter((256,), image, 1, name="counts")

    def loops(image):
        counts = np.zeros((PARTS, 256), np.int64)
        for part in prange(PARTS):
            own = counts[part]
            for i in range(part * len(image) // PARTS, (part + 1) * len(image) // PARTS):
                for value in image[i]:
                    own[value] += 1
        return counts.sum(0)

    return tw.Workload([image], [counts], "histogram"), [RANDOM.integers(256, size=image.shape, dtype="uint8")], [loops]


def integral_image():
    image = tw.placeholder((2048, 2048), "uint8", name="image")
    rows = tw.scan(image.shape, lambda prev, i, j: prev + image[i, j].astype("int32"), axis=1, name="rows")
    table = tw.scan(image.shape, lambda prev, i, j: prev + rows[i, j], axis=0, name="table")

    def one_pass(image):
        table, above = np.empty(image.shape, np.int32), np.zeros(image.shape[1], np.int32)
        for i in range(image.shape[0]):
            total, row, source = np.int32(0), table[i], image[i]
            for j in range(image.shape[1]):
                total += source[j]
                row[j] = total + above[j]
            above = row
        return table

    def two_passes(image):
        table, (height, width) = np.empty(image.shape, np.int32), image.shape
        for i in prange(height):
            total = np.int32(0)
            for j in range(width):
                total += image[i, j]
                table[i, j] = total
        for part in prange(PARTS):
            strip = table[:, part * width // PARTS : (part + 1) * width // PARTS]
            for i in range(1, height):
                row, above = strip[i], strip[i - 1]
                for j in range(len(row)):
                    row[j] += above[j]
        return table

    inputs = [RANDOM.integers(256, size=image.shape, dtype="uint8")]
    return tw.Workload([image], [table], "integral_image"), inputs, [one_pass, two_passes]


def tridiagonal():
    def loops(lower, diagonal, upper, right):
        (systems, size), solution = right.shape, np.empty_like(right)
        for part in prange(PARTS):
            ratio = np.empty(size, F)
            for i in range(part * systems // PARTS, (part + 1) * systems // PARTS):
                before = reduced = after = F(0)
                for j in range(size):
                    pivot = diagonal[i, j] + F(4) - lower[i, j] * before
                    ratio[j] = before = upper[i, j] / pivot
                    solution[i, j] = reduced = (right[i, j] - lower[i, j] * reduced) / pivot
                for j in range(size - 1, -1, -1):
                    solution[i, j] = after = solution[i, j] - ratio[j] * after
        return solution

    workload = example("tridiagonal")
    return workload, [floats(*tensor.shape) for tensor in workload.inputs], [loops]


def sparse_product():
    size = 50_000
    offsets = np.append(0, RANDOM.integers(8, 57, size).cumsum()).astype("int32")
    start = tw.placeholder(size + 1, "int32", name="start")
    column = tw.placeholder(int(offsets[-1]), "int32", name="column")
    value, x = tw.placeholder(column.shape, name="value"), tw.placeholder(size, name="x")

    def row(i):
        k = tw.reduce_axis((start[i], start[i + 1]))
        return tw.sum(value[k] * x[column[k]], k)

    def loops(start, column, value, x):
        y = np.empty(len(start) - 1, F)
        for i in prange(len(y)):
            total = F(0)
            for k in range(np.uint32(start[i]), np.uint32(start[i + 1])):  # unsigned, which spares tests for wrapping
                total += value[k] * x[np.uint32(column[k])]
            y[i] = total
        return y

    inputs = [offsets, RANDOM.integers(size, size=column.shape, dtype="int32"), floats(*value.shape), floats(size)]
    return tw.Workload([start, column, value, x], [tw.compute(size, row, "y")], "sparse_product"), inputs, [loops]


def k_means():
    def by_centre(points, centres):
        nearest = np.empty(len(points), np.int64)
        for i in prange(len(points)):
            best, least = 0, F(np.inf)
            for c in range(len(centres)):
                distance = F(0)
                for d in range(points.shape[1]):
                    gap = points[i, d] - centres[c, d]
                    distance += gap * gap
                if distance < least:
                    best, least = c, distance
            nearest[i] = best
        return nearest

    def by_coordinate(points, centres):
        nearest, columns = np.empty(len(points), np.int64), np.ascontiguousarray(centres.T)
        for part in prange(PARTS):
            distances = np.empty(len(centres), F)
            for i in range(part * len(points) // PARTS, (part + 1) * len(points) // PARTS):
                distances[:] = 0
                for d in range(points.shape[1]):
                    coordinate = points[i, d]
                    for c in range(len(centres)):
                        gap = coordinate - columns[d, c]
                        distances[c] += gap * gap
                nearest[i] = distances.argmin()
        return nearest

    workload = example("k_means")
    return workload, [floats(*tensor.shape) for tensor in workload.inputs], [by_centre, by_coordinate]


def triangular_product():
    def loops(lower, b):
        product = np.zeros(b.shape, F)
        for job in prange(len(b)):
            i = job // 2 if job % 2 else len(b) - 1 - job // 2  # short and long rows in turn, to even the threads out
            row = product[i]
            for k in range(i + 1):
                factor, source = lower[i, k], b[k]
                for j in range(len(row)):
                    row[j] += factor * source[j]
        return product

    workload = example("triangular_product")
    return workload, [floats(*tensor.shape) for tensor in workload.inputs], [loops]


def wave():
    def loops(u, before):
        u, before, (height, width) = u.copy(), before.copy(), u.shape
        for _ in range(100):
            before[0], before[-1] = 0, 0
            for i in prange(1, height - 1):
                above, row, below, new = u[i - 1, 1:], u[i], u[i + 1, 1:], before[i, 1:]
                for j in range(width - 2):
                    around = above[j] + below[j] + row[j] + row[j + 2]
                    new[j] = F(2) * row[j + 1] - new[j] + COURANT * (around - F(4) * row[j + 1])
                before[i, 0] = before[i, -1] = 0
            u, before = before, u
        return u

    workload = example("wave")
    return workload, [floats(*tensor.shape) for tensor in workload.inputs], [loops]


def unsharp_mask():
    def loops(image):
        height, width, _ = image.shape
        flat, sharp, count = image.reshape(height, -1), np.empty((height, width * 3), np.uint8), width * 3
        for part in prange(PARTS):
            padded = np.empty(count + 12, F)
            inner = padded[6:]
            for y in range(part * height // PARTS, (part + 1) * height // PARTS):
                a, b, c = flat[max(y - 2, 0)], flat[max(y - 1, 0)], flat[y]
                d, e, row = flat[min(y + 1, height - 1)], flat[min(y + 2, height - 1)], sharp[y]
                for x in range(count):
                    inner[x] = TAPS[0] * (F(a[x]) + F(e[x])) + TAPS[1] * (F(b[x]) + F(d[x])) + TAPS[2] * F(c[x])
                for x in range(6):
                    padded[x], inner[count + x] = inner[x % 3], inner[count - 3 + x % 3]
                for x in range(count):
                    far, near = padded[x] + padded[x + 12], padded[x + 3] + padded[x + 9]
                    blurred = TAPS[0] * far + TAPS[1] * near + TAPS[2] * padded[x + 6]
                    row[x] = np.uint8(min(max(F(2) * F(c[x]) - blurred, F(0)), F(255)))
        return sharp.reshape(image.shape)

    workload = example("unsharp_mask")
    return workload, [RANDOM.integers(256, size=workload.inputs[0].shape, dtype="uint8")], [loops]


NAMED = (histogram, integral_image, tridiagonal, sparse_product, k_means, triangular_product, wave, unsharp_mask)
PROGRAMS = {program.__name__: program for program in (*NAMED, *MORE)}


@cache
def prepared(name):
    """Numba compiles each way when it is first called, which then serves every number of threads."""
    workload, inputs, loops = PROGRAMS[name]()
    ways = {
        parallel: [numba.njit(f, fastmath=fast, parallel=parallel, error_model="numpy") for f in each for fast in BOTH]
        for parallel, each in ((False, loops), (True, [f for f in loops if "prange" in f.__code__.co_names]))
    }
    return workload, inputs, ways, Reference(workload, inputs)


def measure(name, threads, trials, seconds, store):
    """Milliseconds a call for the kernel, for Numba, and for a triangle also for the whole square."""

    def kernel_for(workload):
        if not trials:
            return tw.build(workload, threads=threads)
        options = {"inputs": inputs, "seed": 0, "store": store, "direct": True, "progress": False}
        return tw.tune(workload, trials=trials, threads=threads, **options).kernel

    workload, inputs, ways, reference = prepared(name)
    teams = {"Tilewright": [kernel := kernel_for(workload)], "Numba": ways[False] + ways[True] * (threads > 1)}
    if mismatch := reference.check(result := kernel(*inputs)):
        raise SystemExit(f"{name}: the kernel's result is wrong: {mismatch}")
    for rival in teams["Numba"]:  # which sums in its own precision, and so may tip a few comparisons
        if np.isclose(rival(*inputs), result, rtol=1e-3, atol=1e-3 * np.abs(result).mean()).mean() < 0.999:
            raise SystemExit(f"{name}: Numba computes something else")
    if name == "triangular_product":
        teams["square"] = [kernel_for(tw.workload("matmul:m={0},n={0},k={0}".format(len(inputs[0]))))]
    calls = {team: [partial(each, *inputs) for each in functions] for team, functions in teams.items()}
    with timing_alone():
        return {team: 1e3 * timing.seconds for team, timing in race(calls, seconds, threads).items()}


def report(names, threads, trials, seconds, store):
    def show(*row):
        print(markdown(HEADINGS, [row]).splitlines()[-1], flush=True)

    print(f"\nthreads={threads}, trials={trials}\n\n{markdown(HEADINGS, [])}")
    times, speedups = {}, []
    for name in names:
        times[name] = each = measure(name, threads, trials, seconds, store)
        speedups.append(each["Numba"] / each["Tilewright"])
        show(name, f"{each['Tilewright']:.3g}", f"{each['Numba']:.3g}", f"{speedups[-1]:.2f}×")
    for label, summary in (("geometric mean", geometric_mean), ("median", median), ("worst", min)):
        show(label, None, None, f"{summary(speedups):.2f}×")
    if triangle := times.get("triangular_product"):
        print(f"\nThe triangle takes {triangle['Tilewright'] / triangle['square']:.0%} of the square's time.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="PROGRAM", help=f"any of {', '.join(PROGRAMS)}")
    parser.add_argument("--more", action="store_true", help="the programs of more_loops.py, in place of the eight")
    parser.add_argument("--threads", type=int, nargs="+", help="default: 1, and all cores")
    parser.add_argument("--trials", type=int, default=64, help="0 races the default schedules")
    parser.add_argument("--seconds", type=float, default=1, help="of each race")
    parser.add_argument("--store", help="keep the trials here (default: a temporary store)")
    args = parser.parse_args()
    if unknown := set(args.names) - set(PROGRAMS):
        parser.error(f"there is no program {unknown.pop()}")
    names = args.names or [program.__name__ for program in (MORE if args.more else NAMED)]
    with tempfile.TemporaryDirectory() as scratch:
        for threads in args.threads or sorted({1, PARTS}):
            numba.set_num_threads(min(threads, PARTS))
            report(names, threads, args.trials, args.seconds, args.store or scratch)


if __name__ == "__main__":
    main()
