"""From the store to a kernel: the winner if this machine can run and trust it, else the best guess."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from tilewright.kernels.backends import backend_of
from tilewright.kernels.backends.compile import build
from tilewright.kernels.errors import InputError, ScheduleError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.platform.cuda import NoGpuError
from tilewright.kernels.platform.machine import MachineClass, machine_class
from tilewright.kernels.runtime.kernel import Kernel, thread_count
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.trace import Trace
from tilewright.kernels.target import Target, host_target, resolve_target
from tilewright.storage.files import StoreWarning
from tilewright.storage.lookup import scan
from tilewright.storage.records import Champion
from tilewright.storage.replay import replay
from tilewright.storage.store import Store, example_sizes, task_of
from tilewright.storage.tables import MACHINES


class UntunedWarning(StoreWarning):
    """The store has no winner that fits, so the kernel is a guess. Make it an error where only tuned ones will do."""


@dataclass(frozen=True)
class Chosen:
    schedule: Schedule
    target: Target  # the one that the champion was timed on, which may be older than the one asked for
    threads: int
    champion: Champion | None  # None for a guess
    lack: str = ""  # for a guess, the winner that the store lacks
    guess: str = ""  # and what stands in for it

    @property
    def note(self) -> str:
        return f"{self.lack}; using {self.guess}"


def load(
    workload: Workload,
    threads: int | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    *,
    cold: bool = False,
    rewrites: bool = True,
    target: str | None = None,
) -> Kernel:
    """The stored winner, compiled. With none, it warns and follows the nearest tuned shape, or else the default.

    `cold` asks for the winner of tuning with cold caches. `rewrites=False` passes over winners of tuning that was
    permitted algebraic rewrites, such as Winograd's convolution. `target="cuda"` asks for the GPU's.
    """
    chosen = choose_schedule(workload, threads, target, store, cold=cold, rewrites=rewrites)
    kernel = build(chosen.schedule, threads=chosen.threads, target=chosen.target)
    if chosen.champion is None:
        warnings.warn(chosen.note, UntunedWarning, stacklevel=2)
    return kernel


def choose_schedule(
    workload: Workload,
    threads: int | None = None,
    target: Target | str | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    *,
    cold: bool = False,
    rewrites: bool = True,
) -> Chosen:
    """What `load` builds, for any target."""
    if not isinstance(workload, Workload):
        raise InputError(f"expected a Workload, such as tw.workload('matmul:m=64,n=64,k=64'), not {workload!r}")
    threads, store, target = thread_count(threads), Store(store), resolve_target(target)
    threads = threads if backend_of(target).threaded else 1
    runnable = [pair for pair in _runnable(store, workload, target) if rewrites or _is_exact(pair[0])]
    for champion, timed_on in runnable:
        fits = (champion.task.threads, champion.task.cold) == (threads, cold)
        if fits and (schedule := _trusted(store, champion, workload, timed_on)):
            return Chosen(schedule, timed_on, threads, champion)
    schedule, source = _guess(store, workload, target, threads)
    counts = sorted({champion.task.threads for champion, _ in runnable} - {threads})
    hint = f" (it has one for threads={' and '.join(map(str, counts))})" if counts else ""
    lack = f"{store.path} has no winner for {workload.name} on {target} with threads={threads}{hint}"
    return Chosen(schedule, target, threads, None, lack, source)


def _runnable(store: Store, workload: Workload, target: Target) -> Iterator[tuple[Champion, Target]]:
    """The workload's champions that use no instruction that `target` lacks, the most fitting first."""
    described = {row["target"]: row["target_description"] for row in scan(store.directory, MACHINES)}
    targets = {key: Target.from_json(text).for_system_of(target) for key, text in described.items()}
    found = [(each, targets[each.task.target]) for each in store.champions(workload.key) if each.task.target in targets]
    machine, sizes = _here(target)[1].key, example_sizes(workload)

    def remoteness(pair: tuple[Champion, Target]) -> tuple[int, ...]:
        task = pair[0].task
        elsewhere = task.target != target.key, task.machine != machine, -len(pair[1].features), task.sizes != sizes
        return *elsewhere, not task.rewrites

    return (pair for pair in sorted(found, key=remoteness) if pair[1].runs_on(target))


def _here(target: Target) -> tuple[Target, MachineClass]:
    """This machine's CPU or, for the target of a GPU, its GPU if it has one."""
    with suppress(NoGpuError):
        return backend_of(target).here()
    return host_target(), machine_class()


def _is_exact(champion: Champion) -> bool:
    return not champion.task.rewrites and not _is_rewritten(champion)  # a user's own space may rewrite unasked


def _is_rewritten(champion: Champion) -> bool:
    with suppress(InputError):  # `_trusted` reports a trace that cannot be read
        return any(instruction.kind == "rewrite" for instruction in Trace.from_json(champion.trace).insts)
    return False


def _trusted(store: Store, champion: Champion, workload: Workload, target: Target) -> Schedule | None:
    """Nobody has checked what this release makes of a trace that another one timed, so that is done here."""
    try:
        schedule = replay(store, champion, workload)
        checkable = not champion.is_current and target.runs_on(_here(target)[0])
        fault = _mismatch(schedule, champion, target) if checkable else None
    except ValueError as error:
        fault = str(error).splitlines()[0]
    if fault is None:
        return schedule
    message = f"passing over the winner of {workload.name} from run {champion.run}: {fault}. Tune it again"
    warnings.warn(message, StoreWarning, stacklevel=4)
    return None


def _mismatch(schedule: Schedule, champion: Champion, target: Target) -> str | None:
    from tilewright.kernels.reference.reference import Reference

    workload = schedule.mod
    if champion.task.sizes:
        sizes = zip(workload.size_vars, champion.task.sizes.split(","), strict=True)
        workload = workload.with_sizes(**{variable.name: int(size) for variable, size in sizes})
    reference, kernel = Reference(workload), build(schedule, threads=champion.task.threads, target=target)
    return reference.check(kernel(*reference.inputs), kernel.compiled.extra_error)


def _guess(store: Store, workload: Workload, target: Target, threads: int) -> tuple[Schedule, str]:
    from tilewright.kernels.backends.derive import default_schedule, derive
    from tilewright.kernels.schedule.choice import following  # a tuned kernel loads sooner without the rules

    if not workload.missing_sizes:
        for champion in store.nearest(workload, task_of(workload, target, machine_class(), threads)):
            if _is_rewritten(champion):  # nobody has checked a rewrite's error on this shape
                continue
            try:
                schedule = derive(workload, target, threads, following(champion.decisions))
            except ScheduleError:
                continue
            return schedule, f"the decisions of {champion.task.workload} (threads={champion.task.threads})"
    return default_schedule(workload, target, threads), "the default schedule"
