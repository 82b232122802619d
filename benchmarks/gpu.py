"""On a machine with an NVIDIA GPU, within ten minutes: the device tests, then the suite, checked, tuned and raced.

    python benchmarks/gpu.py [--seconds S] [--trials N] [--programs N] [--no-tests] [WORKLOAD...]

It runs from a bare checkout with NumPy, llvmlite and cuda-bindings, and so has a small search of its own. Where PyTorch
is installed, the winners race its fastest way to compute the same, on cuBLAS and cuDNN with TF32 off. Every contender
is replayed as a CUDA graph, so that Python's pace counts for none.
"""

import argparse
import os
import statistics
import sys
import time
import traceback
from functools import partial
from pathlib import Path
from random import Random

from shapes import SUITE

ROOT = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(ROOT / "src"), str(ROOT)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path[:2], os.environ.get("PYTHONPATH")]))  # for workers

import tilewright as tw  # noqa: E402
from tests.kernels.gpu import on_device  # noqa: E402
from tilewright.kernels.backends.derive import default_schedule, derive  # noqa: E402
from tilewright.kernels.ops.specs import parse_spec  # noqa: E402
from tilewright.kernels.platform.cuda import NoGpuError  # noqa: E402
from tilewright.kernels.reference.reference import Reference  # noqa: E402
from tilewright.kernels.schedule.choice import following  # noqa: E402
from tilewright.kernels.target import host_gpu  # noqa: E402
from tilewright.measure import LocalBuilder, LocalRunner, MeasureInput, MeasureTask, ProgramMeasurer  # noqa: E402
from tilewright.tasks.bench.peers import Problem  # noqa: E402

try:
    import torch
except ImportError:
    torch = None

LARGE_PRODUCT = "matmul:m=4096,n=4096,k=4096"
BATCH = 16
LAP_SECONDS = 0.005


def run_tests(programs):
    checks = {check.__name__: check for check in on_device.CHECKS}
    checks["random_programs_match_numpy"] = partial(on_device.random_programs_match_numpy, programs)
    if torch:
        checks["pytorch_tensors_stay_on_the_gpu"] = on_device.pytorch_tensors_stay_on_the_gpu
    failures = 0
    for name, check in checks.items():
        try:
            check()
            print(f"passed  {name}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
    return failures


def search(workload, trials, deadline, measurer):
    """Yields the default, then schedules that differ from the best so far in a few decisions, each with its result."""
    task, rng = MeasureTask(workload, host_gpu()[0], 1), Random(0)
    best = default_schedule(workload, task.target, 1)
    seen, batch, least = {best.fingerprint()}, [best], float("inf")
    while batch:
        results = measurer.silent_measure(task, [MeasureInput(task, schedule) for schedule in batch])
        for schedule, result in zip(batch, results, strict=True):
            yield schedule, result
            if result.ok and result.seconds < least:
                best, least = schedule, result.seconds
        batch = []
        for _ in range(20 * BATCH):
            if len(batch) == BATCH or len(seen) >= trials or time.monotonic() > deadline or not best.choices:
                break
            changes = {c.name: rng.choice(c.options) for c in rng.choices(best.choices, k=rng.randint(1, 3))}
            try:
                schedule = derive(workload, task.target, 1, following(best.decisions | changes))
            except tw.ScheduleError:
                continue
            if schedule.fingerprint() not in seen:
                seen.add(schedule.fingerprint())
                batch.append(schedule)


def race(contenders, rounds=9):
    """The median seconds of a call of each, timed in turns between events."""

    def lap(run):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        run()
        start.record()
        run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    graphs = []
    for contender in contenders:
        calls, graph = max(2, int(LAP_SECONDS / lap(contender))), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(calls):
                contender()
        graphs.append((graph, calls))
    laps = [[lap(graph.replay) / calls for graph, calls in graphs] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*laps, strict=True)]


def against_pytorch(spec, default, tuned):
    """The seconds of our two schedules, and of PyTorch's fastest way."""
    from tilewright.tasks.bench.peers import with_torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    reference = Reference(default.mod)
    inputs = [torch.tensor(array, device="cuda") for array in reference.inputs]
    kernels = [tw.build(schedule, target="cuda") for schedule in (default, tuned)]
    out = kernels[1](*inputs)
    assert (mismatch := reference.check(out.cpu().numpy())) is None, mismatch
    parsed = parse_spec(spec)
    peers = with_torch.eager_calls(Problem(parsed.operator, parsed.parameters, inputs, out, 1))
    first, ours, *theirs = race([*(partial(kernel, *inputs, out=out) for kernel in kernels), *peers])
    return first, ours, min(theirs)


def run_suite(specs, trials, deadline):
    failures, ratios = 0, {}
    with ProgramMeasurer(LocalBuilder(), LocalRunner()) as measurer:
        for place, spec in enumerate(specs):
            workload, share = tw.workload(spec), (deadline - time.monotonic()) / (len(specs) - place)
            tried = list(search(workload, trials, time.monotonic() + 0.7 * share, measurer))
            for schedule, result in tried:
                if not result.ok:
                    failures += 1
                    print(f"FAILED  {spec} with {schedule.decisions}: {result.error_msg}", flush=True)
            if not tried[0][1].ok:
                continue
            tuned, fastest = min((pair for pair in tried if pair[1].ok), key=lambda pair: pair[1].seconds)
            first, ours, rival = tried[0][1].seconds, fastest.seconds, ""
            if torch:
                first, ours, theirs = against_pytorch(spec, tried[0][0], tuned)
                ratios[spec] = theirs / ours
                rival = f", PyTorch {theirs * 1e6:.1f} us: {theirs / ours:.2f}x"
            print(
                f"{spec}\n  default {first * 1e6:.1f} us, after {len(tried)} trials {ours * 1e6:.1f} us "
                f"({workload.flops / ours / 1e12:.1f} TFLOP/s){rival}\n  {tuned.decisions}",
                flush=True,
            )
    if suite := [ratio for spec, ratio in ratios.items() if spec != LARGE_PRODUCT]:
        mean, median = statistics.geometric_mean(suite), statistics.median(suite)
        print(f"Against PyTorch {torch.__version__}: geometric mean {mean:.2f}x (goal 1.2x), ", end="")
        print(f"median {median:.2f}x, worst {min(suite):.2f}x")
    if LARGE_PRODUCT in ratios:
        print(f"The large product: {ratios[LARGE_PRODUCT]:.2f}x cuBLAS (goal 0.9x)")
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("specs", nargs="*", metavar="WORKLOAD", default=[LARGE_PRODUCT, *SUITE])
    parser.add_argument("--seconds", type=float, default=480, help="in all; the searches end early to keep to it")
    parser.add_argument("--trials", type=int, default=64, help="for each workload")
    parser.add_argument("--programs", type=int, default=150, help="how many random ones the tests run")
    parser.add_argument("--no-tests", action="store_true")
    args = parser.parse_args()
    deadline = time.monotonic() + args.seconds
    try:
        target, machine = host_gpu()
    except NoGpuError as error:
        sys.exit(str(error))
    print(f"{machine.cpu}, {machine.cores} multiprocessors, {target.name}", flush=True)
    failures = 0 if args.no_tests else run_tests(args.programs)
    sys.exit(bool(failures + run_suite(args.specs, args.trials, deadline)))


if __name__ == "__main__":
    main()
