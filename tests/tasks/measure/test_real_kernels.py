"""Compiled kernels, at the sizes and sums on which checks and limits tend to go wrong."""

from contextlib import suppress

import numpy as np
import pytest

import tilewright as tw
from tests.tasks.measure.specimens import codes
from tilewright.cli import main
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.platform.cores import available_memory
from tilewright.measure import MeasureErrorNo, MeasureInput, MeasureTask
from tilewright.tasks.measure.setup import open_measurer

E = MeasureErrorNo


@pytest.fixture(scope="module")
def measurer():
    with open_measurer() as measurer:
        yield measurer


def exp_of_sum(terms):
    x, k = tw.placeholder((37, 100), name="X"), tw.reduce_axis(terms, name="k")
    total = tw.compute((37,), lambda i: tw.sum(x[i, k], axis=k), name="total")
    return tw.Workload([x], [tw.compute((37,), lambda i: tw.exp(total[i]), name="Y")])


def candidates(task, draws):
    schedules = [tw.Schedule(task.workload), default_schedule(task.workload, task.target, task.threads)]
    for seed in range(draws):
        with suppress(tw.ScheduleError):
            schedules.append(derive(task.workload, task.target, task.threads, seed=seed))
    return [MeasureInput(task, schedule) for schedule in schedules]


@pytest.mark.parametrize("workload", [exp_of_sum(100), tw.workload("matmul:m=8,n=8,k=65536")], ids=["exp", "deep"])
def test_every_order_of_summing_passes_the_check(measurer, workload):
    task = MeasureTask(workload, threads=1)

    results = measurer.silent_measure(task, candidates(task, draws=5))

    assert {result.error_msg for result in results} == {None}


def test_a_dropped_term_does_not(measurer):
    whole, short = (candidates(MeasureTask(exp_of_sum(terms), threads=1), draws=0) for terms in (100, 99))

    assert codes(measurer.runner.run(whole, measurer.builder.build(short))) == [E.WRONG_ANSWER] * 2


@pytest.mark.usefixtures("hurried")
def test_a_run_limit_that_is_too_tight_is_named_and_raising_it_works(capsys):
    command = ["tune", "matmul:m=1024,n=1024,k=1024", "--trials", "1", "--threads", "1", "--direct", "--run-timeout"]

    assert main([*command, "0.01"]) == 1
    complaint = capsys.readouterr().err
    assert "timeout" in complaint and "run_timeout = 0.01 s" in complaint and "--run-timeout" in complaint
    assert main([*command, "5m"]) == 0


def test_a_product_of_a_trillion_terms_compiles_and_is_counted_exactly():
    task = MeasureTask(tw.workload("matmul:m=8192,n=14336,k=8192"), threads=8)

    assert task.flop_count == 2 * 8192 * 14336 * 8192
    assert compile_schedule(default_schedule(task.workload, task.target, task.threads), task.target).parallel


@pytest.mark.skipif(available_memory() < 4 << 30, reason="needs 4 GiB of memory")
def test_a_copy_longer_than_a_32_bit_index_is_right_to_the_last_element():
    x = tw.placeholder((2**31 + 7,), "uint8", name="X")
    copy = tw.build(tw.Workload([x], [tw.compute(x.shape, lambda i: x[i])]))
    source = np.zeros(x.shape, np.uint8)  # pages that are only read take no memory
    source[:200] = source[-200:] = np.arange(1, 201)

    result = copy(source)

    assert result[:200].tolist() == result[-200:].tolist() == list(range(1, 201))
    assert not result[200:-200].max()
