"""Compiles candidates on other machines."""

from collections.abc import Sequence
from functools import partial

from distributed import Security

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.builder import JobBuilder
from tilewright.tasks.measure.jobs import BuildJob, Built
from tilewright.tasks.measure.remote import agent
from tilewright.tasks.measure.remote.address import scheduler_address
from tilewright.tasks.measure.remote.fleet import Fleet, Lost


class RPCBuilder(JobBuilder):
    """Builds on all cores of the workers of `key`, whatever their CPUs. The arguments are as for `RPCRunner`."""

    def __init__(
        self,
        key: str,
        host: str | None = None,
        port: int | None = None,
        priority: int = 1,
        timeout: float | None = 15,
        *,
        security: Security | None = None,
        insecure: bool = False,
    ) -> None:
        super().__init__(timeout)
        address = scheduler_address(host, port, insecure=insecure)
        self._fleet = Fleet(key, address, priority, None, security, builds=True)
        self.n_parallel = self._fleet.size * self._fleet.device.cores

    def build_jobs(self, jobs: Sequence[BuildJob]) -> list[Built]:
        size = self._fleet.device.cores
        chunks = [list(jobs[start : start + size]) for start in range(0, len(jobs), size)]
        outcomes = self._fleet.call_all([partial(agent.build, chunk) for chunk in chunks], None)
        results: list[Built] = []
        for chunk, outcome in zip(chunks, outcomes, strict=True):
            if isinstance(outcome, Lost):
                results += [Built(b"", MeasureErrorNo.COMPILE_HOST, outcome.message, outcome.seconds)] * len(chunk)
            else:
                results += outcome
        return results

    def close(self) -> None:
        self._fleet.close()
