"""One seed is one case: a workload and a schedule, whose kernel must match NumPy and stay within its buffers."""

import json
import multiprocessing
import signal
import traceback
import warnings
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from dataclasses import replace
from random import Random
from unittest.mock import patch

import tilewright as tw
from tests.kernels.fuzz.graphs import random_operator, random_sizes, random_workload
from tests.kernels.fuzz.harness import guarded_call
from tests.kernels.fuzz.schedules import random_schedule
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.lower import summation
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.target import host_target, resolve_target

_SECONDS_PER_CASE = 120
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


def small_blocks():
    """So that short sums take the way of long ones."""
    return patch.multiple(summation, REGISTER_BLOCK=3, MEMORY_BLOCK=2, _SHORT_SUM=4)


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


def failures(seeds, prepare=None):
    """Each failing seed with its cause. Cases run in another process, which calls `prepare` first, and may die."""
    pool = None
    try:
        for seed in seeds:
            pool = pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), prepare)
            try:
                cause = pool.submit(_cause_of_failure, seed).result()
            except BrokenProcessPool:
                pool.shutdown()
                cause, pool = "the process crashed or hung", None
            if cause:
                yield seed, cause
    finally:
        if pool:
            pool.shutdown()


def _cause_of_failure(seed):
    signal.alarm(_SECONDS_PER_CASE)
    warnings.filterwarnings("ignore", "on random inputs")  # now and then a random graph is all rounding noise
    try:
        check_case(seed)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"{type(error).__name__} in {place.name}: {str(error).partition(chr(10))[0]}"
    finally:
        signal.alarm(0)
    return None
