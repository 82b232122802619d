"""A task's control kernel, which is timed in turns with each candidate, and the scale that it gives their times.

Clocks, heat and a virtual machine's neighbours change how fast everything runs, from one moment to the next and by more
than good schedules differ. A control of the same workload, on the same buffers and threads, feels that as the candidate
does; a fixed loop would miss what happens to memory.
"""

import math
import statistics
from collections import deque
from dataclasses import dataclass, field

from tilewright.tasks.measure.sampling import Samples

OVERTAKEN = 0.85  # times the control's time: a faster candidate takes its place
RECENT = 32  # trials, whose median drift counts as lasting
# Kernels suffer unequally in a slow spell. Correcting one in full would make leaders of those that suffer least.
SPELL_TRUST = 0.8  # the power of any drift beyond the lasting one that is corrected, given many readings


@dataclass(slots=True)
class History:
    """What a machine has seen of one task. Times are corrected for drift."""

    best: float = math.inf
    control: bytes | None = None
    usual: float = math.inf  # the control's time
    drifts: deque[float] = field(default_factory=lambda: deque([1.0], maxlen=RECENT))

    def add(self, kernel: bytes, samples: Samples) -> Samples:
        """Returns the samples with the drift that they should be corrected by."""
        samples = samples._replace(drift=self._believed(samples))
        observed = statistics.median(samples.costs)
        seconds = observed / samples.drift
        self.best = min(self.best, seconds)
        # A lead that only the correction gives may be luck, and each such handover would lower the scale for good.
        if self.control is None or (max(seconds, observed) < OVERTAKEN * self.usual and not samples.noisy):
            self.control, self.usual = kernel, seconds
        return samples

    def _believed(self, samples: Samples) -> float:
        if not samples.readings:
            return samples.drift
        if not samples.noisy:
            self.drifts.append(samples.drift)
        lasting = statistics.median_low(self.drifts)
        trust = 0 if samples.noisy else SPELL_TRUST * (1 - 1 / samples.readings)
        return min(samples.drift, lasting * math.pow(samples.drift / lasting, trust))
