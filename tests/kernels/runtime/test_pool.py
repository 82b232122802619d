"""The pool and the arenas, under a kernel written in IR that records who ran each job."""

import ctypes
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import pytest

from tilewright.kernels.runtime.loader import load_ir
from tilewright.kernels.runtime.native import KernelRecord
from tilewright.kernels.runtime.source import runtime_ir

# buffers: visits[job], worker[job], the scratch address. sizes: jobs, microseconds per job, scratch bytes.
RECORDER = """
declare i32 @usleep(i32)

define internal void @record(ptr %closure, i64 %begin, i64 %end, i64 %worker) {
entry:
  %buffers = call ptr @word(ptr %closure, i64 0)
  %sizes = call ptr @word(ptr %closure, i64 1)
  %visits = call ptr @word(ptr %buffers, i64 0)
  %workers = call ptr @word(ptr %buffers, i64 1)
  %pause.at = getelementptr i64, ptr %sizes, i64 1
  %pause = load i32, ptr %pause.at
  %quick = icmp eq i32 %pause, 0
  br label %next
next:
  %job = phi i64 [ %begin, %entry ], [ %job.next, %note ]
  br i1 %quick, label %note, label %dawdle
dawdle:
  call i32 @usleep(i32 %pause)
  br label %note
note:
  %visits.at = getelementptr i64, ptr %visits, i64 %job
  %worker.at = getelementptr i64, ptr %workers, i64 %job
  atomicrmw add ptr %visits.at, i64 1 monotonic
  store i64 %worker, ptr %worker.at
  %job.next = add i64 %job, 1
  %more = icmp slt i64 %job.next, %end
  br i1 %more, label %next, label %done
done:
  ret void
}

define internal ptr @word(ptr %words, i64 %index) {
  %at = getelementptr ptr, ptr %words, i64 %index
  %word = load ptr, ptr %at
  ret ptr %word
}

; Whatever the pool reads from its stack before writing it is then a share of jobs that do not exist.
define internal void @dirty_the_stack() noinline {
  %area = alloca [512 x i64]
  br label %next
next:
  %index = phi i64 [ 0, %0 ], [ %index.next, %next ]
  %at = getelementptr i64, ptr %area, i64 %index
  store volatile i64 u0x7000000160000000, ptr %at
  %index.next = add i64 %index, 1
  %more = icmp ult i64 %index.next, 512
  br i1 %more, label %next, label %done
done:
  ret void
}

define i32 @recorder(ptr %buffers, ptr %sizes, ptr %context) {
  %closure = alloca [2 x ptr]
  %second = getelementptr ptr, ptr %closure, i64 1
  store ptr %buffers, ptr %closure
  store ptr %sizes, ptr %second
  %reserve = call ptr @word(ptr %context, i64 0)
  %fork = call ptr @word(ptr %context, i64 1)
  %bytes.at = getelementptr i64, ptr %sizes, i64 2
  %bytes = load i64, ptr %bytes.at
  %scratch = call ptr %reserve(ptr %context, i64 %bytes)
  %address.at = call ptr @word(ptr %buffers, i64 2)
  store ptr %scratch, ptr %address.at
  %jobs = load i64, ptr %sizes
  call void @dirty_the_stack()
  call void %fork(ptr %context, ptr @record, ptr %closure, i64 %jobs)
  ret i32 0
}
"""


class Pool:
    """A copy of the runtime of its own, so that it may have more threads than the machine has cores."""

    def __init__(self):
        names = ["recorder", "tw_call", "tw_limit_threads", "tw_stop_pool", "tw_forget_pool", "tw_trim_scratch"]
        self.code = load_ir(runtime_ir(llvm.get_process_triple()) + RECORDER, names)

    def do(self, name, *words):
        return ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * len(words))(self.code[name])(*words)

    def run(self, jobs, threads, pause=0, scratch=0):
        visits, workers, address = np.zeros(jobs + 1, np.int64), np.full(jobs, -1), np.zeros(1, np.int64)
        buffers = np.array([array.ctypes.data for array in (visits, workers, address)])
        sizes = np.array([jobs, pause, scratch])
        record = KernelRecord(self.code["recorder"], None, threads)
        self.do("tw_call", ctypes.addressof(record), buffers.ctypes.data, sizes.ctypes.data)
        assert visits.tolist() == [1] * jobs + [0]
        assert ((workers >= 0) & (workers < threads)).all()
        return workers, int(address[0])


@pytest.fixture(scope="module")
def runtime():
    return Pool()


@pytest.fixture
def pool(runtime):
    runtime.do("tw_limit_threads", 128)
    yield runtime
    runtime.do("tw_stop_pool")


def thread_ids():
    if not Path("/proc/self/task").exists():
        pytest.skip("needs Linux's /proc")
    return set(os.listdir("/proc/self/task"))


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def asleep(threads):
    return all(Path(f"/proc/self/task/{id}/stat").read_text().rsplit(")")[-1].split()[0] == "S" for id in threads)


@pytest.mark.parametrize("threads", [1, 2, 3, 7, 64, 128])
def test_every_job_runs_exactly_once(pool, threads):
    for jobs in (0, 1, 2, 3, 61, 64, 100, 2049, 10007):
        for _ in range(5):
            pool.run(jobs, threads)


def test_each_member_starts_on_its_own_contiguous_share(pool):
    eventually(lambda: pool.run(8, 4, pause=20_000)[0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3])


def test_idle_workers_sleep_and_are_all_woken_through_the_tree(pool):
    before = thread_ids()
    pool.run(64, 24)
    workers = thread_ids() - before
    assert len(workers) == 23
    eventually(lambda: asleep(workers))
    eventually(lambda: len(set(pool.run(24, 24, pause=50_000)[0])) == 24)


def test_the_limit_caps_the_threads_and_stopping_ends_them(pool):
    before = thread_ids()
    pool.do("tw_limit_threads", 3)
    assert pool.run(64, 64, pause=100)[0].max() < 3
    workers = thread_ids() - before
    assert len(workers) == 2
    pool.do("tw_stop_pool")
    eventually(lambda: workers.isdisjoint(thread_ids()))
    pool.run(64, 64)


def test_many_callers_share_the_workers_while_another_keeps_stopping_them(pool):
    pool.do("tw_limit_threads", 6)

    def call(seed):
        for jobs in np.random.default_rng(seed).integers(1, 300, 200):
            pool.run(int(jobs), 3)

    with ThreadPoolExecutor(4) as executor:
        calls = [executor.submit(call, seed) for seed in range(4)]
        for _ in range(5):
            pool.do("tw_stop_pool")
        for each in calls:
            each.result()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("forget", [False, True])
def test_workers_that_never_answer_do_not_stall_a_call(pool, forget):
    """The child of a fork has the ultimate descheduled workers, until it forgets them and starts its own."""
    before = thread_ids()
    pool.run(64, 4)
    eventually(lambda: asleep(thread_ids() - before))
    if (child := os.fork()) == 0:
        helpers = 0
        try:
            signal.alarm(60)
            if forget:
                pool.do("tw_forget_pool")
            helpers = len(set(pool.run(16, 4, pause=20_000)[0]))
        finally:
            os._exit(helpers)
    helpers = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert helpers > 1 if forget else helpers == 1


def test_scratch_is_aligned_and_reused_and_private_to_each_running_call(pool):
    _, first = pool.run(1, 1, scratch=300_000)
    assert first % 64 == 0
    assert [pool.run(1, 1, scratch=size)[1] for size in (1, 1000, 300_000)] == [first] * 3
    with ThreadPoolExecutor(2) as executor:
        eventually(lambda: len(set(executor.map(lambda _: pool.run(1, 1, 100_000, 64)[1], range(2)))) == 2)


def test_impossible_scratch_is_null_and_the_arena_recovers(pool):
    assert pool.run(1, 1, scratch=2**62)[1] == pool.run(1, 1, scratch=-1)[1] == 0
    assert pool.run(1, 1, scratch=64)[1] != 0
