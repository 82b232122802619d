"""Follows a machine's speed through a run by re-timing a control kernel: the task's first correct candidate.

Clocks, heat and a virtual machine's neighbours change how fast everything runs. A control of the same workload, on the
same buffers and threads, feels that as the candidates do; a fixed loop would miss what happens to memory.
"""

import math
from collections import deque
from dataclasses import dataclass, field

INTERVAL = 0.5  # seconds between readings, at least
SHARE = 0.04  # of the time may go to readings
TOLERATED = 0.05  # correcting less than this would add more noise than it removes
CONTENDER = 1.1  # times the best


@dataclass(slots=True)
class History:
    """What a machine has seen of one task."""

    best: float = math.inf  # corrected for drift
    control: bytes | None = None
    readings: deque[float] = field(default_factory=lambda: deque(maxlen=1024))
    drift: float = 1.0  # by the latest reading
    next_reading: float = 0.0

    def wants_reading(self, seconds: float, now: float) -> bool:
        """Whether to time the control now, after a candidate that took `seconds`."""
        gains_by_correction = self.drift != 1 and seconds / self.drift < CONTENDER * self.best
        return now >= self.next_reading or gains_by_correction

    def add_reading(self, seconds: float | None, cost: float, now: float) -> float:
        """Takes a reading that cost `cost` seconds (None if it was spoilt), and returns the drift since the last one.

        That is the milder of the two: a hiccup during one reading must not flatter the candidates beside it.
        """
        before, self.drift = self.drift, 1.0
        self.next_reading = now + max(INTERVAL, cost / SHARE)
        if seconds is not None:
            self.readings.append(seconds)
            usual = sorted(self.readings)[len(self.readings) // 4]  # a machine is often slower than usual, never faster
            if seconds > (1 + TOLERATED) * usual:
                self.drift = seconds / usual
        return min(before, self.drift)
