"""Times candidates on remote devices."""

from functools import partial

from distributed import Security

from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.device import Device
from tilewright.tasks.measure.records import MeasureResult, MeasureTask
from tilewright.tasks.measure.remote import agent
from tilewright.tasks.measure.remote.address import scheduler_address
from tilewright.tasks.measure.remote.fleet import Fleet, Lost
from tilewright.tasks.measure.runner import JobRunner, RunJob
from tilewright.tasks.measure.sampling import Timing


class RPCRunner(JobRunner):
    """Times as `LocalRunner` does, on the workers of `key` at the Dask scheduler that `host` and `port` name.

    `host` may be a whole address, such as `tls://tuning.example:8786`, and `security` is a `distributed.Security`.
    At most `n_parallel` devices are in use at once (None: all). A device serves waiting tuners by higher `priority`,
    then by arrival. Raises `RuntimeError` if no worker turns up within `timeout`. Make tasks for its `device.target`
    and `device.cores`.
    """

    def __init__(
        self,
        key: str,
        host: str | None = None,
        port: int | None = None,
        priority: int = 1,
        n_parallel: int | None = 1,
        timeout: float | None = 10,
        number: int = 3,
        repeat: int = 1,
        min_repeat_ms: float = 100,
        cooldown_interval: float = 0.0,
        enable_cpu_cache_flush: bool = False,
        *,
        adaptive: bool = False,
        security: Security | None = None,
        insecure: bool = False,
    ) -> None:
        timing = Timing(number, repeat, min_repeat_ms, enable_cpu_cache_flush, adaptive)
        super().__init__(timeout, timing, cooldown_interval)
        if n_parallel is not None and n_parallel < 1:
            raise InputError(f"n_parallel must be at least 1, not {n_parallel}")
        self.key, self.priority, self.n_parallel = key, priority, n_parallel
        address = scheduler_address(host, port, insecure=insecure)
        self._fleet = Fleet(key, address, priority, timeout, security, builds=False)

    @property
    def device(self) -> Device:
        return self._fleet.device

    def close(self) -> None:
        self._fleet.close()

    def _run_jobs(self, jobs: list[RunJob]) -> list[MeasureResult]:
        calls = [partial(agent.measure, *job, self.timing, self.timeout, self.cooldown_interval) for job in jobs]
        outcomes = self._fleet.call_all(calls, self.n_parallel)
        return [_failure(outcome) if isinstance(outcome, Lost) else outcome for outcome in outcomes]

    def _compare_kernels(self, task: MeasureTask, kernels: list[bytes]) -> list[MeasureResult]:
        """One call, so one machine. A whole search rests on it, so a lost one is repeated on another."""
        call = partial(agent.compare, task, kernels, self.timing, self.timeout)
        (outcome,) = self._fleet.call_all([call], 1)
        if isinstance(outcome, Lost):
            (outcome,) = self._fleet.call_all([call], 1)
        return [_failure(outcome)] * len(kernels) if isinstance(outcome, Lost) else list(outcome)


def _failure(lost: Lost) -> MeasureResult:
    return MeasureResult.failure(MeasureErrorNo.RUNTIME_DEVICE, lost.message, lost.seconds, lost.device)
