"""On a machine with an NVIDIA GPU: the device tests, and then tuned kernels beside PyTorch's cuBLAS and cuDNN.

    python benchmarks/gpu.py [--trials N] [--programs N] [--no-tests] [--no-benchmark] [WORKLOAD...]

It runs from a bare checkout with numpy, llvmlite, cuda-bindings and PyTorch, and so has a small search of its own.
"""

import argparse
import os
import statistics
import sys
import traceback
from functools import partial
from pathlib import Path
from random import Random

ROOT = Path(__file__).resolve().parent.parent
sys.path[:1] = [str(ROOT / "src"), str(ROOT)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*sys.path[:2], os.environ.get("PYTHONPATH")]))  # for workers

import tilewright as tw  # noqa: E402
from tests.kernels.gpu import on_device  # noqa: E402
from tilewright.kernels.backends.derive import derive  # noqa: E402
from tilewright.kernels.platform.cuda import NoGpuError  # noqa: E402
from tilewright.kernels.reference.reference import Reference  # noqa: E402
from tilewright.kernels.schedule.choice import following  # noqa: E402
from tilewright.kernels.target import host_gpu  # noqa: E402
from tilewright.measure import MeasureInput, MeasureTask  # noqa: E402
from tilewright.tasks.measure.setup import open_measurer  # noqa: E402

# Each takes the GPU longer than Python takes to launch it. The goal is a share of PyTorch's speed, or of the bandwidth.
GOALS = {
    "matmul:m=4096,n=4096,k=4096": ("peer", 0.85),
    "conv2d:n=32,c=128,h=56,w=56,f=128,kernel=3,pad=1": None,
    "softmax:rows=16384,cols=4096": ("bandwidth", 0.8),
    "layer_norm:rows=16384,cols=4096": ("bandwidth", 0.8),
    "dense:m=8192,n=4096,k=512,activation=gelu": ("peer", 1.0),
    "conv2d_bn_relu:n=32,c=64,h=56,w=56,f=64,kernel=3,pad=1": ("peer", 1.0),
    "attention:heads=16,seq=2048,dim=64": ("peer", 1.0),
}
BATCH = 16


def run_tests(programs, with_pytorch):
    checks = {check.__name__: check for check in on_device.CHECKS}
    checks["random_programs_match_numpy"] = partial(on_device.random_programs_match_numpy, programs)
    if with_pytorch:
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


def tuned(workload, trials, measurer):
    """The best of the default and of schedules that differ from the best so far in a few decisions."""
    task, rng = MeasureTask(workload, host_gpu()[0], 1), Random(0)
    best = derive(workload, task.target, 1, following({}))
    seen, batch, least = {best.fingerprint()}, [best], float("inf")
    while batch:
        results = measurer.silent_measure(task, [MeasureInput(task, schedule) for schedule in batch])
        for schedule, result in zip(batch, results, strict=True):
            if not result.ok:
                print(f"  a candidate failed: {result.error_msg}\n  {schedule.decisions}", flush=True)
            elif result.seconds < least:
                best, least = schedule, result.seconds
        batch = []
        for _ in range(20 * BATCH):
            if len(batch) == BATCH or len(seen) >= trials or not best.choices:
                break
            changes = {c.name: rng.choice(c.options) for c in rng.choices(best.choices, k=rng.randint(1, 3))}
            try:
                schedule = derive(workload, task.target, 1, following(best.decisions | changes))
            except tw.ScheduleError:
                continue
            if schedule.fingerprint() not in seen:
                seen.add(schedule.fingerprint())
                batch.append(schedule)
    return best


def eager(spec):
    """The workload as a PyTorch user would write it."""
    import torch
    from torch.nn import functional

    name, _, listed = spec.partition(":")
    settings = dict(pair.split("=") for pair in listed.split(","))
    window = [
        int(settings.get(key, usual)) for key, usual in (("stride", 1), ("pad", 0), ("dilation", 1), ("groups", 1))
    ]
    activation = {"none": lambda x: x, "relu": functional.relu, "gelu": functional.gelu}[
        settings.get("activation", "none")
    ]

    def conv2d_bn_relu(x, w, bias, scale, offset):
        y = functional.conv2d(x, w, bias, *window)
        return torch.addcmul(offset[:, None, None], y, scale[:, None, None]).relu_()

    return {
        "matmul": torch.matmul,
        "batch_matmul": torch.matmul,
        "conv2d": lambda x, w: functional.conv2d(x, w, None, *window),
        "conv2d_bn_relu": conv2d_bn_relu,
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x, g, b: functional.layer_norm(x, g.shape, g, b, float(settings.get("eps", 1e-5))),
        "dense": lambda x, w, bias: activation(functional.linear(x, w, bias)),
        "attention": lambda q, k, v: ((q * q.shape[-1] ** -0.5) @ k.mT).softmax(-1) @ v,
    }[name]


def race(*contenders, rounds=9, calls=20):
    """The median seconds of each, timed in turns between events."""
    import torch

    def lap(contender):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        contender()
        start.record()
        for _ in range(calls):
            contender()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls

    laps = [[lap(contender) for contender in contenders] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*laps, strict=True)]


def run_benchmark(specs, trials):
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    source, copy = (torch.zeros(1 << 26, device="cuda") for _ in range(2))
    bandwidth = 2 * source.nbytes / race(partial(copy.copy_, source))[0]
    print(f"PyTorch {torch.__version__}, TF32 off. Bandwidth of a copy: {bandwidth / 1e9:.0f} GB/s", flush=True)
    failures = 0
    for spec in specs:
        workload = tw.workload(spec)
        with open_measurer() as measurer:
            schedule = tuned(workload, trials, measurer)
        reference, peer = Reference(workload), eager(spec)
        inputs = [torch.tensor(array, device="cuda") for array in reference.inputs]
        default, kernel = tw.build(workload, target="cuda"), tw.build(schedule, target="cuda")
        out = kernel(*inputs)
        if mismatch := reference.check(out.cpu().numpy()):
            failures += 1
            print(f"FAILED  {spec}: {mismatch}", flush=True)
            continue
        first, ours, theirs = race(*(partial(k, *inputs, out=out) for k in (default, kernel)), partial(peer, *inputs))
        shares = {"peer": theirs / ours, "bandwidth": sum(t.nbytes for t in (*inputs, out)) / ours / bandwidth}
        goal = GOALS.get(spec)
        verdict = f"  goal of {goal[1]:.2f} {'met' if shares[goal[0]] >= goal[1] else 'MISSED'}" if goal else ""
        print(
            f"{spec}\n  default {first * 1e6:.0f} us  tuned {ours * 1e6:.0f} us  PyTorch {theirs * 1e6:.0f} us  "
            f"{shares['peer']:.2f}x PyTorch  {shares['bandwidth']:.2f} of the bandwidth  "
            f"{workload.flops / ours / 1e12:.1f} TFLOP/s{verdict}\n  {schedule.decisions}",
            flush=True,
        )
    return failures


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("specs", nargs="*", metavar="WORKLOAD", default=list(GOALS))
    parser.add_argument("--trials", type=int, default=48, help="for each workload")
    parser.add_argument("--programs", type=int, default=150, help="how many random ones the tests run")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--no-benchmark", action="store_true", help="which also leaves PyTorch out of the tests")
    args = parser.parse_args()
    try:
        target, machine = host_gpu()
    except NoGpuError as error:
        sys.exit(str(error))
    print(f"{machine.cpu}, {machine.cores} multiprocessors, {target.name}", flush=True)
    failures = 0 if args.no_tests else run_tests(args.programs, not args.no_benchmark)
    failures += 0 if args.no_benchmark else run_benchmark(args.specs, args.trials)
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
