"""Random graphs and schedules on the emulated GPU."""

import warnings
from collections import defaultdict
from contextlib import suppress
from math import prod
from random import Random

import tilewright as tw
from tests.kernels.fuzz.graphs import random_operator, random_sizes, random_workload
from tests.kernels.fuzz.schedules import random_schedule
from tests.kernels.gpu.harness import BLACKWELL, HOPPER, TURING, assert_matches_numpy
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.backends.gpu.lower.build import lower_for_gpu
from tilewright.kernels.lower.ir import SERIAL, For, bodies
from tilewright.kernels.schedule.state import THREAD_NAMES

_MOST_STEPS = 1500  # of one thread, since the emulator gains only from having many


def draw_case(seed):
    """By turns the default schedule, a point of the rules' space, and primitives applied at random."""
    rng = Random(seed)
    target = rng.choice([HOPPER, BLACKWELL, TURING])
    while True:
        workload = random_operator(rng) if rng.random() < 0.35 else random_workload(rng, for_gpu=True)
        if seed % 3 == 0:
            return rng, default_schedule(workload, target, 1), target
        with suppress(tw.ScheduleError):
            if seed % 3 == 1:
                return rng, derive(workload, target, 1, seed=rng.getrandbits(32)), target
            schedule = _bound_at_random(rng, random_schedule(rng, workload), target)
            if _steps(lower_for_gpu(schedule, target)) <= _MOST_STEPS:
                return rng, schedule, target


def check_case(seed):
    """Returns the PTX and its target."""
    rng, drawn, target = draw_case(seed)
    workload, schedule = drawn.mod, tw.Schedule(drawn.mod)
    tw.Trace.apply_json_to_schedule(drawn.trace.as_json(), schedule)
    sized = [workload, *(workload.with_sizes(**random_sizes(rng, workload)) for _ in workload.size_vars[:1])]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "on random inputs")  # now and then a random graph is all rounding noise
        return assert_matches_numpy(schedule, target, sized, seed), target


def _bound_at_random(rng, schedule, target):
    for _ in range(16):
        trial = schedule.copy()
        block = trial.get_block(rng.choice([place for place, stage in enumerate(trial.stages) if stage.has_nest]))
        with suppress(tw.ScheduleError):
            if rng.random() < 0.25:
                trial.annotate(block, *rng.choice([("pad", 1), ("pad", 4), ("double_buffer", 1), ("double_buffer", 1)]))
            elif loops := trial.get_loops(block):
                loop = rng.choice(loops)
                if rng.random() < 0.3:
                    loop = trial.split(loop, [None, rng.choice([2, 4, 8, 32])])[1]
                trial.bind(loop, rng.choice([*THREAD_NAMES, "threadIdx.x", "threadIdx.x"]))
            lower_for_gpu(trial, target)
            schedule = trial
    return schedule


def _steps(program):
    sizes = defaultdict(int, dict.fromkeys(program.sizes, 24))  # a loop that another bounds is taken in its first step

    def of(body):
        trips = [s.stop.evaluate(sizes) if isinstance(s, For) and s.kind in (SERIAL, "unrolled") else 1 for s in body]
        return sum(prod([n, max(1, sum(map(of, bodies(s))))]) for s, n in zip(body, trips, strict=True))

    return sum(map(of, program.prepare.steps + program.run.steps))
