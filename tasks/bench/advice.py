"""What to try on a kernel. Advice that can be tried here is: a kernel that follows it races the one at hand."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from tilewright.kernels.backends.compile import build
from tilewright.kernels.backends.derive import derive
from tilewright.kernels.errors import ScheduleError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.platform.timing_lock import between_timings, timing_alone
from tilewright.kernels.platform.topology import on_timing_cores
from tilewright.kernels.runtime.arrays import Array
from tilewright.kernels.runtime.kernel import Kernel
from tilewright.kernels.schedule.choice import Choice, following
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import initial_stages
from tilewright.kernels.space.rewrites import possible_rewrites
from tilewright.kernels.target import Target
from tilewright.storage.explanation import Advice
from tilewright.storage.records import AUTOMATIC_SPACE, IS_TASK_SQL, Task
from tilewright.storage.store import Store
from tilewright.storage.tables import CHOICES
from tilewright.tasks.bench.compare import OURS, kernel_call
from tilewright.tasks.bench.race import race

WORTHWHILE = 1.05  # times as fast, beyond the race's own spread
_MOST_WEIGHTS = 3  # that are tried one by one


class AdviceTrial(NamedTuple):
    """Kernels that follow a piece of advice. The fastest counts."""

    advice: Advice
    schedules: list[Schedule]
    threads: int


def variants(
    schedule: Schedule, target: Target, threads: int, decisions: Mapping[str, Any], permitted: bool
) -> Iterator[AdviceTrial]:
    """`permitted` says whether the search has had rewrites to choose from."""
    workload, rewritten = schedule.mod, bool(schedule.trace.rewrites)

    def drawn(workload: Workload, threads: int, wishes: Sequence[Mapping[str, Any]], rewrites: bool) -> list[Schedule]:
        found = {}
        for wish in wishes:
            with suppress(ScheduleError):
                each = derive(workload, target, threads, following(wish), rewrites=rewrites)
                found[each.fingerprint()] = each
        return list(found.values())

    for position in _weights(workload)[:_MOST_WEIGHTS]:
        name, marked = workload.inputs[position].name, workload.with_constants(*workload.constants, position)
        text = f"If {name} stays the same from call to call, mark it constant, bind it and tune again"
        yield AdviceTrial(Advice("constants", text), drawn(marked, threads, [decisions, {}], rewritten), threads)
    if not permitted and not rewritten and (names := possible_rewrites(workload)):
        offered = derive(workload, target, threads, following({}), rewrites=True).choices
        wishes = [{each.name: option} for each in offered if _is_rewrite(each, names) for option in each.options[1:]]
        text = f"If the inputs have no NaN or outlier and more rounding is fine, permit {names[0]} with --rewrites"
        yield AdviceTrial(Advice("rewrites", text), drawn(workload, threads, wishes, True), threads)
    if threads > 1:
        text = "The work is too little to share: tune and load it with one thread"
        yield AdviceTrial(Advice("threads", text), drawn(workload, 1, [decisions, {}], rewritten), 1)


def tried(kernel: Kernel, offers: Sequence[AdviceTrial], arrays: Sequence[Array], seconds: float) -> list[Advice]:
    """The advice that proves worthwhile in one race, the best first. `arrays` are the inputs, then the outputs."""
    inputs, outputs = arrays[: len(kernel.workload.inputs)], arrays[len(kernel.workload.inputs) :]
    teams = {}
    with between_timings():
        for number, (advice, schedules, threads) in enumerate(offers):
            kernels = [build(schedule, threads, kernel.target) for schedule in schedules]
            if advice.kind == "constants":  # or else the gain is only that of another schedule
                kernels = [each for each in kernels if sum(each.compiled.prepared) > sum(kernel.compiled.prepared)]
            if kernels:
                teams[str(number)] = [kernel_call(each, inputs, outputs) for each in kernels]
    if not teams:
        return []
    with timing_alone(), on_timing_cores(kernel.threads):
        times = race({OURS: [kernel_call(kernel, inputs, outputs)], **teams}, seconds, kernel.threads)
    ours, found = times.pop(OURS), []
    for name, time in times.items():
        if (speedup := ours.seconds / time.seconds) > WORTHWHILE + ours.spread + time.spread:
            advice = offers[int(name)].advice
            found.append(Advice(advice.kind, f"{advice.text}. Untuned, that ran {speedup:.2f}× as fast.", speedup))
    return sorted(found, key=lambda advice: -(advice.speedup or 0))


def ranges_to_widen(store: Store, task: Task, workload: Workload) -> Iterator[Advice]:
    """Knobs of the user's own spaces whose first or last option clearly did best. The rules' ranges are fixed."""
    query = f"""
        SELECT space, name, value, min(seconds) AS seconds FROM decisions
        WHERE space <> ? AND {IS_TASK_SQL} AND seconds IS NOT NULL GROUP BY ALL
    """
    best: dict[tuple[str, str], dict[float | None, float]] = defaultdict(dict)
    for row in store.rows(query, AUTOMATIC_SPACE, *task.identity):
        best[row["space"], row["name"]][_size(row["value"])] = row["seconds"]
    offered: dict[tuple[str, str], set[float | None]] = defaultdict(set)
    for row in store.rows(f"FROM stored_choices WHERE {IS_TASK_SQL}", *task.identity) if best else ():
        offered[row["space"], row["name"]].update(map(_size, CHOICES.decode(row).options))
    axes = (axis for tensor in workload.tensors for axis in (*tensor.axes, *tensor.reduce_axes))
    fixed_ends = {0, 1, *(workload.value_of(axis.extent) for axis in axes if axis.extent)}
    for (space, name), seconds in sorted(best.items()):
        sizes = sorted(size for size in offered[space, name] if size is not None)
        if len(seconds) < 2 or not sizes or None in offered[space, name]:
            continue
        winner, runner_up, *_ = sorted(seconds, key=seconds.__getitem__)
        lead, ends = seconds[runner_up] / seconds[winner], {sizes[0]: "smallest", sizes[-1]: "largest"}
        if winner in ends and winner not in fixed_ends and lead > WORTHWHILE:
            found = f"In {space}, {name} did best at its {ends[winner]} option, {lead:.2f}× as fast as at any other"
            yield Advice("range", f"{found}: offer {'larger' if winner == sizes[-1] else 'smaller'} ones.")


def _weights(workload: Workload) -> list[int]:
    """Inputs that a reduction reads more than once. The first input is the data, by every convention."""
    reused = set[object]()
    for stage in initial_stages(workload):
        if stage.reducer and len(stage.sources) > 1:
            reused.update(source for source in stage.sources if len(source.extents) > 1)
    return [
        place for place, t in enumerate(workload.inputs) if place and t in reused and place not in workload.constants
    ]


def _is_rewrite(choice: Choice, names: Sequence[str]) -> bool:
    return choice.name.rpartition(".")[2] in names


def _size(option: object) -> float | None:
    """Of a number, or of a split such as `[-1,8]`: what lies inside its outermost loop."""
    with suppress(TypeError, ValueError):
        value = json.loads(option) if isinstance(option, str) else option
        if not isinstance(value, bool):
            return float(math.prod(value[1:]) if isinstance(value, list) else value)  # type: ignore[arg-type]
    return None
