"""Turns what production has called into jobs, for the machines that can time them."""

import math
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from tilewright.kernels.backends import backend_of
from tilewright.kernels.errors import InputError
from tilewright.kernels.graph.source import MOST_VARIANTS
from tilewright.kernels.target import resolve_target
from tilewright.storage.store import Store
from tilewright.storage.usage import Demand, demand
from tilewright.storage.wording import count, duration
from tilewright.tasks.measure.device import Device, gpu_of, local_device
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.search.spaces import RuleSpace
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.settings import TuneSettings

_SPACES = {rewrites: RuleSpace(rewrites=rewrites) for rewrites in (False, True)}  # as production loads its winners


@dataclass(frozen=True)
class Production:
    seconds: dict[Job, float]  # a day, for each job, the heaviest first
    unreachable: list[str]  # a line for each kind of machine that nothing here can stand in for

    def why_nothing(self, store: str | None) -> str:
        return "; ".join(self.unreachable) or f"{Store(store).path} has no usage: run with TILEWRIGHT_RECORD=1 first"


def production(settings: TuneSettings) -> Production:
    """A job's weight is its calls a day, so the tuner's gains are in production's time."""
    wanted = _in_ranges(demand(Store(settings.store)))
    devices, trouble = _devices(settings) if wanted else ({}, "")
    seconds: dict[Job, float] = {}
    missed: dict[tuple[str, int], list[Demand]] = defaultdict(list)
    for each in sorted(wanted, key=lambda each: -each.seconds):
        if matches := sorted(_matches(each, devices), key=lambda match: match[0]):
            _, device, target = matches[0]
            job = Job(each.workload, each.calls, threads=each.threads, target=target, cold=each.cold, device=device)
            seconds[replace(job, space=_SPACES[each.rewrites])] = each.seconds
        else:
            missed[each.target.name, each.threads].append(each)
    lines = [
        f"no device can time {count(len(group), 'kernel')} that production runs on {target} with "
        f"{count(threads, 'thread')}, for {duration(sum(each.seconds for each in group))} a day{trouble}"
        for (target, threads), group in missed.items()
    ]
    return Production(seconds, lines)


def _in_ranges(demands: Sequence[Demand]) -> list[Demand]:
    """A kernel's sizes fall into a few bands on a logarithmic scale, and the heaviest in each stands for its band."""
    kernels: dict[tuple[object, ...], list[Demand]] = defaultdict(list)
    for each in demands:
        kernels[each.workload.key, each.target.key, each.machine, each.threads, each.cold, each.rewrites].append(each)
    chosen = []
    for sizes in kernels.values():
        scales = [math.log(max(1, math.prod(each.workload.sizes.values()))) for each in sizes]
        low, width = min(scales), (max(scales) - min(scales)) / MOST_VARIANTS or 1
        bands: dict[int, list[Demand]] = defaultdict(list)
        for place, (each, scale) in enumerate(zip(sizes, scales, strict=True)):
            band = min(int((scale - low) / width), MOST_VARIANTS - 1) if len(sizes) > MOST_VARIANTS else place
            bands[band].append(each)
        for members in bands.values():
            heaviest, seconds = max(members, key=lambda each: each.seconds), sum(each.seconds for each in members)
            if heaviest.calls and heaviest.seconds:
                chosen.append(replace(heaviest, seconds=seconds, calls=heaviest.calls * seconds / heaviest.seconds))
    return chosen


def _devices(settings: TuneSettings) -> tuple[dict[str | None, Device], str]:
    """By key, this machine first; and why there are no others, if the scheduler is to blame."""
    devices: dict[str | None, Device] = {} if settings.device else {None: local_device()}
    if not (settings.scheduler or os.environ.get("TILEWRIGHT_SCHEDULER")):
        return devices, ""
    from tilewright.tasks.measure.remote.address import scheduler_address
    from tilewright.tasks.measure.remote.fleet import devices_at

    try:
        devices.update(devices_at(scheduler_address(settings.scheduler, insecure=settings.insecure)).items())
    except MeasurementError as error:
        return devices, f" ({error})"
    return devices, ""


def _matches(wanted: Demand, devices: dict[str | None, Device]) -> Iterator[tuple[bool, str | None, str]]:
    """Whether it is another class of machine, its key, and the target to ask for, for each device that will do."""
    backend = backend_of(wanted.target)
    for key, machine in devices.items():
        with suppress(InputError):  # it has no GPU, or the target no name
            device = machine if backend_of(machine.target) is backend else gpu_of(machine)
            same_class = device.machine.key == wanted.machine
            if wanted.threads > device.cores:
                continue
            if device.target.key == wanted.target.key:
                yield not same_class, key, backend.native
            elif same_class and resolve_target(wanted.target.name).key == wanted.target.key:
                yield False, key, wanted.target.name
