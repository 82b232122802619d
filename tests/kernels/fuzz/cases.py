"""One seed is one case: a workload and a schedule, whose kernel must match NumPy and stay within its buffers."""

import json
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from random import Random
from unittest.mock import patch

import numpy as np

import tilewright as tw
from tests.kernels.fuzz.data import awkward
from tests.kernels.fuzz.graphs import random_operator, random_sizes, random_workload
from tests.kernels.fuzz.harness import guarded_call
from tests.kernels.fuzz.schedules import random_schedule
from tilewright.analysis import ComputeDAG
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.lower import reduction, summation
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.target import host_target, resolve_target

RUNNABLE = [t for t in map(resolve_target, ("native", "native", "x86-64-v3", "x86-64")) if t.runs_on(host_target())]


def draw_case(seed):
    """Three cases in five have a hand-made schedule; the others come from the automatic space."""
    rng = Random(seed)
    workload = random_operator(rng) if rng.random() < 0.2 else random_workload(rng)
    if seed % 5 < 3:
        return rng, random_schedule(rng, workload)
    # Other machines' registers and tiny caches, so that small shapes meet every level of tiling.
    target = rng.choice([host_target(), replace(host_target(), registers=32, l1=1 << 10, l2=1 << 13)])
    threads = rng.choice([1, 2, 64])
    if rng.random() < 0.25:
        return rng, default_schedule(workload, target, threads)
    return rng, derive(workload, target, threads, seed=seed, rewrites=True)


def show_case(seed):
    _, schedule = draw_case(seed)
    print(ComputeDAG(schedule.mod), schedule.trace.simplified(), schedule, sep="\n\n", flush=True)


@contextmanager
def small_blocks():
    """So that short sums take the way of long ones."""
    skipping = patch.object(reduction, "_WORTH_SKIPPING", 0)
    with skipping, patch.multiple(summation, REGISTER_BLOCK=3, MEMORY_BLOCK=2, _SHORT_SUM=4):
        yield


def check_case(seed):
    rng, drawn = draw_case(seed)
    workload = tw.Workload.from_json(drawn.mod.to_json())
    assert workload.key == drawn.mod.key, "the workload's key changed on its way through JSON"
    schedule = tw.Schedule(workload)
    tw.Trace.apply_json_to_schedule(json.loads(json.dumps(drawn.trace.as_json())), schedule)
    assert schedule.fingerprint() == drawn.fingerprint(), "the replayed trace made another program"
    assert str(schedule.trace) == str(drawn.trace), "the replayed trace prints differently"

    with small_blocks() if seed % 3 == 0 else nullcontext():
        compiled = compile_schedule(schedule, rng.choice(RUNNABLE))
    for sized in [workload, *(workload.with_sizes(**random_sizes(rng, workload)) for _ in workload.size_vars)]:
        reference = Reference(sized, seed=seed)
        for guard_the_start in (False, True):
            mismatch = reference.check(
                guarded_call(compiled, sized, reference.inputs, guard_the_start), compiled.extra_error
            )
            assert mismatch is None, f"at sizes {sized.sizes}, {mismatch}"
        mismatch = reference.check(tw.Kernel(workload, compiled, threads=2)(*reference.inputs), compiled.extra_error)
        assert mismatch is None, f"on real threads, {mismatch}"
        if seed % 2 and not compiled.extra_error:
            _check_on_awkward_data(compiled, sized, reference.inputs, seed)


def _check_on_awkward_data(compiled, workload, suitable, seed):
    numbers = np.random.default_rng(seed)
    inputs = [
        array if tensor.name.startswith("at") else awkward(numbers, array.shape, array.dtype)
        for tensor, array in zip(workload.inputs, suitable, strict=True)
    ]
    mismatch = Reference(workload, inputs).check(guarded_call(compiled, workload, inputs, False))
    assert mismatch is None, f"on awkward data at sizes {workload.sizes}, {mismatch}"
