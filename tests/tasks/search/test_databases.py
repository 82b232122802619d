import pytest

import tilewright as tw
from tests.tasks.search.spaces import five_programs, matmul, proposals, started
from tilewright.search import GridSearch, MemoryDatabase, StoreDatabase, TuningRecord


@pytest.fixture(params=["memory", "store"])
def database(request, tmp_path):
    return MemoryDatabase() if request.param == "memory" else StoreDatabase(tmp_path, target="x86-64-v3", threads=1)


@pytest.fixture(scope="module")
def traces():
    return [candidate.sch.trace for candidate in proposals(started(GridSearch(), five_programs))]


def test_equal_programs_are_one_workload(database):
    assert not database.has_workload(matmul())
    assert database.commit_workload(matmul()) is database.commit_workload(tw.workload("matmul:m=32,n=32,k=32"))
    assert database.has_workload(matmul()) and not database.has_workload(matmul(16))


def test_records_are_kept_apart_by_example_sizes_and_not_by_their_names(database):
    def total(name, size):
        return tw.einsum("i->", (tw.var(name),), sizes={name: size})

    for size in (8, 64):
        workload = database.commit_workload(total("n", size))
        database.commit_tuning_record(TuningRecord(tw.Trace(), [float(size)], workload, "x86-64-v3"))
    for size in (8, 64):
        assert [record.run_secs for record in database.get_top_k(total("length", size), 5)] == [[size]]


def test_top_records_rise_by_mean_time_with_ties_in_commit_order(database, traces):
    workload = database.commit_workload(matmul())
    for trace, times in zip(traces, ([1.0, 1.0, 10.0], [3.0], None, [1.0, 5.0], [2.0]), strict=True):
        database.commit_tuning_record(TuningRecord(trace, times, workload, "x86-64-v3", ()))

    top = database.get_top_k(workload, 10)
    assert len(database) == 5
    assert [record.run_secs for record in top] == [[2.0], [3.0], [1.0, 5.0], [1.0, 1.0, 10.0]]
    assert str(top[0].trace) == str(traces[4])
    assert len(database.get_top_k(workload, 2)) == 2
    assert database.get_top_k(workload, 0) == database.get_top_k(matmul(16), 3) == []
    with pytest.raises(ValueError, match="k must be"):
        database.get_top_k(workload, -1)


def test_a_look_up_returns_only_its_own_target_and_thread_count(database, traces):
    places = [("x86-64-v3", 1), ("x86-64-v3", 8), ("neoverse-n1", 1)]
    for seconds, (target, threads) in enumerate(places, 1):
        database.commit_tuning_record(TuningRecord(traces[0], [seconds], matmul(), target, threads=threads))
    for seconds, (target, threads) in enumerate(places, 1):
        assert [record.run_secs for record in database.get_top_k(matmul(), 5, target, threads)] == [[seconds]]


def test_stored_records_outlast_the_database_object(tmp_path, traces):
    StoreDatabase(tmp_path).commit_tuning_record(TuningRecord(traces[0], [0.5], matmul()))
    assert [record.run_secs for record in StoreDatabase(tmp_path).get_top_k(matmul(), 5)] == [[0.5]]
    assert tw.Store(tmp_path).sql("SELECT seconds FROM trials").to_pylist() == [{"seconds": 0.5}]
