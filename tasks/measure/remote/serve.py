"""Offers this machine to a Dask scheduler as a device."""

import asyncio
import signal
from collections.abc import Callable
from functools import partial

import dask
from distributed import Security, Worker

from tilewright.kernels.errors import InputError
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.measure.remote.address import security_for
from tilewright.tasks.measure.remote.roster import ENTRY, description, resource

_SETTINGS = {
    "distributed.worker.http.routes": [],
    # Dask's worker otherwise wakes a hundred times a second to watch itself, on cores that a kernel needs.
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "distributed.admin.tick.limit": "60s",
    "distributed.admin.system-monitor.interval": "60s",
    "distributed.admin.system-monitor.gil.enabled": False,
}


def serve(
    address: str,
    key: str,
    security: Security | None,
    wait: float,
    on_join: Callable[[], None],
    *,
    port: int | None = None,
    contact_address: str | None = None,
) -> None:
    """Returns after SIGTERM. Raises `MeasurementError` if the scheduler is not there within `wait` s, or goes away."""
    make_worker = partial(
        Worker,
        address,
        port=port,
        contact_address=contact_address,
        nthreads=1,
        resources={resource(key): 1},
        startup_information={ENTRY: lambda _: description()},
        security=security_for(address, "worker", security),
        death_timeout=wait,
        memory_limit=0,  # kernels run in a child process, which Dask does not see
        dashboard_address="127.0.0.1:0",  # its status server cannot be switched off, and has no TLS
    )
    with dask.config.set(_SETTINGS):
        asyncio.run(_serve(make_worker, address, wait, on_join))


async def _serve(make_worker: Callable[[], Worker], address: str, wait: float, on_join: Callable[[], None]) -> None:
    worker = make_worker()
    try:
        await worker
    except (OSError, RuntimeError) as error:
        if isinstance(error.__cause__, ValueError):  # Dask's word for a port that is taken
            raise InputError(f"the worker cannot listen: {error.__cause__}. Choose another --port") from None
        cause = str(error.__cause__ or error) or f"no answer within {wait:g} s"
        raise MeasurementError(
            f"cannot join a Dask scheduler at {address} ({cause}): start `dask scheduler` there, "
            "or check the address and the certificates"
        ) from None
    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    on_join()
    try:
        endings = [asyncio.ensure_future(ending) for ending in (terminated.wait(), worker.finished())]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await worker.close(executor_wait=False)
    if not terminated.is_set():
        raise MeasurementError(f"lost the Dask scheduler at {address}")
