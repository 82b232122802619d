"""The product as users meet it: in processes of its own, and through Prefect's REST interface."""

import ctypes
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx

import tilewright as tw

PATIENCE = 420  # seconds; only a failing test, or a very busy machine, waits that long

_COMMAND = """
import signal, sys
from tilewright.cli import main
from tilewright.flows import progress, server

pending = list(filter(None, [int(sys.argv.pop(1))]))


def show(self, event, really=progress.Lines.__call__):
    really(self, event)
    if isinstance(event, progress.Progress) and event.trials and pending:
        if events := sys.modules.get("prefect.events.worker"):  # a run is missed only after its first heartbeat
            events.EventsWorker.instance().wait_until_empty()
        signal.raise_signal(pending.pop())


progress.Lines.__call__ = show
signal.signal(signal.SIGINT, signal.default_int_handler)  # a runner in the background hands on that it ignores it
server._NICENESS = 0  # beside the other tests, a server that gives way would hardly get a turn
raise SystemExit(main())
"""


@contextmanager
def started(*arguments, **options):
    """A Python process, which does not outlive the block."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    with subprocess.Popen([sys.executable, "-P", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def tilewright(*arguments, sends_itself=0, **options):
    """The command. It may send itself a signal after its first round, which no test could time from outside."""
    return started("-c", _COMMAND, int(sends_itself), *arguments, **options)


def heed_permissions():
    """A `preexec_fn` after which file permissions bind even root."""
    if os.geteuid() == 0:
        drop_capability, override_permissions = 24, 1
        assert ctypes.CDLL(None).prctl(drop_capability, override_permissions, 0, 0, 0) == 0


def finished(process, status=0):
    out, err = process.communicate(timeout=PATIENCE)
    assert process.returncode == status, err
    return out, err


def eventually(probe, pause=0.5):
    """What `probe` returns, once that is something."""
    deadline = time.monotonic() + PATIENCE
    while not (found := probe()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause)
    return found


def rows(store, query):
    return tw.Store(store).sql(query).to_pylist()


def trials_of(store, run):
    return rows(store, f"SELECT workload, trial, fingerprint, measured_at FROM trials WHERE run = '{run}' ORDER BY ALL")


class Api:
    def __init__(self, url):
        self.url = url

    def __call__(self, method, path, **body):
        def answer():
            response = httpx.request(method, self.url + path, json=body, timeout=PATIENCE, trust_env=False)
            return response.status_code != 503 and [response.raise_for_status()]  # 503: SQLite is busy

        (response,) = eventually(answer)
        return response.json() if response.content else None

    def flow_runs(self, **filters):
        return self("POST", "/flow_runs/filter", sort="EXPECTED_START_TIME_ASC", **filters)

    def run_named(self, name):
        return eventually(lambda: self.flow_runs(flow_runs={"name": {"any_": [name]}}))[0]

    def outcome(self, run, attempt=1):
        """The run, once that attempt at it has ended."""

        def ended():
            now = self("GET", f"/flow_runs/{run['id']}")
            return now["run_count"] >= attempt and now["state_type"] in ("COMPLETED", "FAILED", "CRASHED") and now

        return eventually(ended)

    def task_runs(self, run):
        return self("POST", "/task_runs/filter", flow_runs={"id": {"any_": [run["id"]]}})

    def events(self, run, name):
        wanted = {"event": {"name": [name]}, "resource": {"id": [f"prefect.flow-run.{run['id']}"]}}
        return self("POST", "/events/filter", filter=wanted)["events"]

    def artifacts(self, run):
        found = self("POST", "/artifacts/filter", sort="CREATED_DESC", flow_runs={"id": {"any_": [run["id"]]}})
        return {artifact["key"]: artifact for artifact in reversed(found)}
