import fcntl
import os
import subprocess
import sys
import threading
import time

import pytest

from tilewright import InputError
from tilewright.kernels.platform.timing_lock import between_timings, lock_path, timing_alone


@pytest.fixture(autouse=True)
def fresh_lock(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TIMING_LOCK", str(tmp_path / "lock"))


def is_free(mode, suffix=""):
    with open(lock_path() + suffix) as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def others_may():
    return {name for name, mode in [("work", fcntl.LOCK_SH), ("time", fcntl.LOCK_EX)] if is_free(mode)}


def test_work_is_shared_timing_is_not_and_either_nests_in_the_other():
    with between_timings():
        assert others_may() == {"work"}
        with timing_alone():
            with between_timings(), timing_alone():
                assert others_may() == set()
            assert others_may() == set()
        assert others_may() == {"work"}
    assert others_may() == {"work", "time"}


def test_new_work_queues_behind_a_waiting_timer():
    order = []

    def enter(lock, name):
        with lock():
            order.append(name)

    threads = [
        threading.Thread(target=enter, args=each) for each in [(timing_alone, "time"), (between_timings, "work")]
    ]
    with between_timings():
        threads[0].start()
        while is_free(fcntl.LOCK_EX, ".gate"):
            time.sleep(0.01)
        threads[1].start()
        time.sleep(0.05)
    for thread in threads:
        thread.join()

    assert order == ["time", "work"]


def test_a_killed_holder_releases_it():
    script = "from tilewright.kernels.platform.timing_lock import *\nwith timing_alone(): print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert others_may() == set()
        holder.kill()
    assert others_may() == {"work", "time"}


def test_other_users_can_open_it_whatever_the_umask():
    previous = os.umask(0o077)
    try:
        with timing_alone():
            assert os.stat(lock_path()).st_mode & 0o044 == 0o044
    finally:
        os.umask(previous)


def test_an_unusable_path_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_TIMING_LOCK", str(tmp_path / "absent" / "lock"))
    with pytest.raises(InputError, match="TILEWRIGHT_TIMING_LOCK"), timing_alone():
        pytest.fail("the lock was not held")
