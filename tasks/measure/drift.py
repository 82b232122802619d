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

# Every change of control, or of its usual time, shifts later times against earlier ones. So both wait for a wide gap.
OVERTAKEN = 0.85  # times the control's time: a faster candidate takes its place
MISJUDGED = 0.85  # a median drift under this shows that the usual time was taken in a slow spell
READINGS = 32  # of the drift, for that median
# Kernels suffer unequally in a slow spell. Correcting one in full would make leaders of those that suffer least.
SPELL_TRUST = 0.7  # the power of any drift beyond that median which is corrected


@dataclass(slots=True)
class History:
    """What a machine has seen of one task. Times are corrected for drift."""

    best: float = math.inf
    control: bytes | None = None
    usual: float = math.inf  # the control's time
    drifts: deque[float] = field(default_factory=lambda: deque(maxlen=READINGS))

    def add(self, kernel: bytes, samples: Samples) -> Samples:
        """Returns the samples with the drift that they should be corrected by."""
        self.drifts.append(samples.drift)
        lasting = statistics.median(self.drifts)
        drift = min(samples.drift, lasting * (samples.drift / lasting) ** SPELL_TRUST)
        observed = statistics.median(samples.costs)
        seconds = observed / drift
        self.best = min(self.best, seconds)
        # A lead that only the correction gives may be luck, and each such handover would lower the scale for good.
        if self.control is None or (max(seconds, observed) < OVERTAKEN * self.usual and not samples.noisy):
            self.control, self.usual = kernel, seconds
        if len(self.drifts) == READINGS and lasting < MISJUDGED:
            self.best, self.usual = self.best * lasting, self.usual * lasting
            self.drifts.clear()
        return samples._replace(drift=drift)
