"""How many calls a kernel gets, and which of them count. Nothing here depends on the kind of device."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tilewright.kernels.errors import InputError

HOPELESS = 2.0  # times the best: dropped after its first call
FIRST_CALL_SLACK = 5e-4  # seconds that cold code and sleeping threads may add to a first call
COLD_BANDWIDTH = 4e9  # bytes a second at which a first call may have to fetch arguments that later ones find in cache
WARMING = 0.8  # a sample under this share of the one before shows that the caches are still filling
BEHIND = {1: 2.0, 2: 1.3, 4: 1.1}  # after so many repeats, a kernel so many times slower than the best gets no more
SAMPLING_SECONDS = 0.25  # for all of a candidate's repeats
LONG_CALL = 1.0  # seconds; a first call this long is as good as a later one
MAX_LOST = 0.03  # the share of a sample that other processes may have taken


@dataclass(frozen=True, slots=True)
class Timing:
    """`repeat` samples, each the mean of `number` calls, or of as many more as it takes to fill `min_repeat_ms`.

    With `adaptive`, `repeat` is only the most that a kernel gets, and disturbed samples are taken again.
    """

    number: int
    repeat: int
    min_repeat_ms: float
    cold: bool
    adaptive: bool

    def __post_init__(self) -> None:
        if self.number < 1 or self.repeat < 1 or not 0 <= self.min_repeat_ms < math.inf:
            raise InputError("number and repeat must be at least 1, and min_repeat_ms at least 0")
        if self.cold:  # only the first call of a group would be cold
            object.__setattr__(self, "number", 1)
            object.__setattr__(self, "min_repeat_ms", 0)


class Lap(NamedTuple):
    seconds: float
    lost: float = 0.0  # how long the kernel's threads waited for a core meanwhile
    delay: float = 0.0  # how much of that certainly went into `seconds`

    @property
    def disturbed(self) -> bool:
        return self.lost > MAX_LOST * self.seconds

    @property
    def net(self) -> float:
        """What it would have taken with its cores to itself, at most."""
        return max(self.seconds - self.delay, 1e-9)


class Loaded(Protocol):
    """A kernel on its device, with its arguments. This is all that timing asks of a kind of device."""

    def check(self) -> Lap:
        """Calls it once and raises `CandidateError` unless the outputs are right."""

    def time(self, number: int) -> Lap:
        """Calls it `number` times in a row and waits for the device."""

    def evict(self) -> None:
        """Takes every argument but the first out of the caches."""


class Samples(NamedTuple):
    costs: list[float]
    noisy: bool


class Sampler:
    """Takes samples of one kernel. Once `number` has grown, it stays."""

    def __init__(self, kernel: Loaded, timing: Timing) -> None:
        self.kernel, self.timing, self.number = kernel, timing, timing.number

    def take(self) -> Lap:
        """One call's share of a group that lasted long enough."""
        wanted = self.timing.min_repeat_ms / 1e3
        while True:
            if self.timing.cold:
                self.kernel.evict()
            lap = self.kernel.time(self.number)
            seconds = max(lap.seconds, 1e-9)  # a clock may not tick during one short call
            if seconds >= wanted:
                return Lap(seconds / self.number, lap.lost / self.number, lap.delay / self.number)
            self.number = math.floor(max(wanted / (seconds / self.number) + 1, 1.618 * self.number))


def sample(kernel: Loaded, timing: Timing, best: float, time_limit: float, tensor_bytes: int = 0) -> Samples:
    """Checks and times a kernel. Adaptive timing holds it against the task's `best` and keeps within `time_limit`."""
    first = kernel.check()
    sampler = Sampler(kernel, timing)
    if not timing.adaptive:
        laps = [sampler.take() for _ in range(timing.repeat)]
        return Samples([lap.seconds for lap in laps], mostly_disturbed(laps))
    hopeless = first.seconds - first.lost > HOPELESS * best + FIRST_CALL_SLACK + tensor_bytes / COLD_BANDWIDTH
    if not timing.cold and (hopeless or first.seconds > min(LONG_CALL, time_limit / 4)):
        return Samples([first.net], first.disturbed)
    return _sample_contender(sampler, first.net, best, min(SAMPLING_SECONDS, time_limit / 4))


def mostly_disturbed(laps: list[Lap]) -> bool:
    return 2 * sum(lap.disturbed for lap in laps) > len(laps)


def _sample_contender(sampler: Sampler, previous: float, best: float, budget: float) -> Samples:
    clean: list[float] = []
    disturbed: list[Lap] = []
    while budget > 0 and max(len(clean), len(disturbed)) < sampler.timing.repeat:
        lap = sampler.take()
        budget -= lap.seconds * sampler.number
        if lap.disturbed:
            disturbed.append(lap)
            if not clean and lap.seconds - lap.lost > HOPELESS * best:
                break
        else:
            clean.append(lap.net)
            if lap.net > WARMING * previous and min(clean) > BEHIND.get(len(clean), math.inf) * best:
                break
        previous = lap.net
    return Samples(clean or [lap.net for lap in disturbed], not clean)
