"""Workers and built files never outlast the process that made them."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.tasks.measure.specimens import PATIENCE, children, codes, has_ended, kernel, run, wait_until
from tilewright.measure import LocalRunner

STUCK_TUNER = """
import sys
from pathlib import Path
from tests.tasks.measure.specimens import FOR_EVER, candidate, counting, run
from tilewright.measure import LocalBuilder, LocalRunner

builder, runner = LocalBuilder(None, 1), LocalRunner(1000)
builder.build([candidate()])
assert not {"prefect", "optuna", "distributed", "duckdb", "pyarrow", "tilewright.storage"} & set(sys.modules)
run(runner, counting(Path(sys.argv[1]), FOR_EVER))
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_workers_end_with_their_parent_and_leave_no_files(ending, tmp_path):
    calls, temporary = tmp_path / "calls", tmp_path / "tmp [1]"
    temporary.mkdir()
    calls.touch()
    tuner = subprocess.Popen(
        [sys.executable, "-c", STUCK_TUNER, calls],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TMPDIR": str(temporary)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits it ignored
    )
    try:
        wait_until(lambda: calls.stat().st_size or tuner.poll() is not None)
        assert tuner.poll() is None, tuner.stderr.read().decode()
        workers = children(tuner.pid)
        assert (len(workers), len(list(temporary.iterdir()))) == (2, 1)
    finally:
        tuner.send_signal(ending)
        tuner.communicate(timeout=PATIENCE)

    wait_until(lambda: all(map(has_ended, workers)))
    assert list(temporary.iterdir()) == []


def test_a_worker_outlives_the_thread_that_started_it_but_not_its_runner():
    before = set(children(os.getpid()))
    with ThreadPoolExecutor() as pool:
        runner = pool.submit(LocalRunner, PATIENCE, min_repeat_ms=0).result()
    (worker,) = set(children(os.getpid())) - before

    assert codes(run(runner, kernel())) == [0]
    assert not has_ended(worker)

    del runner
    assert has_ended(worker)
