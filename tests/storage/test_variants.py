"""A workload that is tuned at several sizes loads and exports as one kernel, which picks a winner for each call."""

import numpy as np
import pytest

import tilewright as tw
from tests.storage.builders import add_winner
from tilewright.cli import main
from tilewright.kernels.backends.compile import compile_schedule, compile_variants
from tilewright.kernels.backends.derive import derive
from tilewright.kernels.schedule.variants import Variant, nearest_point
from tilewright.kernels.target import host_target
from tilewright.loading import choose_schedule
from tilewright.tasks.suite.resolve import absolute, resolve_jobs

SOURCE = """
import tilewright as tw
rows = tw.var("rows")
x, w = tw.placeholder((rows, 8), name="x"), tw.placeholder((8, 40), name="w")
product = tw.Workload([x, w], [x @ w], "product", constants=[w])
"""


@pytest.fixture
def word(tmp_path):
    (tmp_path / "layers.py").write_text(SOURCE)
    return f"{tmp_path / 'layers.py'}:product"


def tiled(workload, **decisions):
    def chooser(choice):
        return decisions.get(choice.name.rpartition(".")[2], choice.default)

    return derive(workload, host_target(), 1, chooser)


def test_the_entry_calls_the_variant_of_the_nearest_sizes():
    m, n = tw.var("m"), tw.var("n")
    x = tw.placeholder((m, n), "int32")
    points = [(1, 1), (8, 8), (64, 4), (64, 512)]
    # Unlike real variants, each of these gives another result: its own number.
    marked = [tw.Workload([x], [tw.compute((m, n), lambda i, j, k=k: x[i, j] + k)]) for k in range(4)]
    variants = [Variant(tw.Schedule(each), point) for each, point in zip(marked, points, strict=True)]
    for factor, (sch, _) in enumerate(variants, 2):
        sch.split(sch.get_loops(sch.get_block(1))[0], [None, factor])
    kernel = tw.Kernel(marked[0], compile_variants(variants, host_target()), 1)
    sizes = [(rows, columns) for rows in (1, 2, 8, 22, 23, 64, 999) for columns in (1, 2, 5, 45, 46, 700)]
    called = [int(kernel(np.zeros(shape, "int32"))[-1, -1]) for shape in sizes]
    assert called == [nearest_point(points, shape) for shape in sizes] and set(called) == {0, 1, 2, 3}
    assert [nearest_point([(1,), (8,), (64,)], (size,)) for size in (1, 2, 22, 23, 10**6)] == [0, 1, 1, 2, 2]


def test_winners_at_several_sizes_load_export_and_refresh_as_one_kernel(store, word, tmp_path):
    (job,) = resolve_jobs([word])
    choices = {1: {"pack": "none"}, 8: {"rows": 4, "vectors": 2}, 64: {"rows": 3, "vectors": 2}}
    schedules = {}
    for rows, decisions in choices.items():
        at = job.workload.with_sizes(rows=rows)
        schedules[rows] = tiled(at if rows == 1 else at.with_sizes(rows=8), **decisions)
        add_winner(store, at, schedules[rows])
    kernel, w = tw.load(job.workload, 1, store), np.arange(320, dtype="float32").reshape(8, 40)
    assert kernel.compiled.prepared == compile_schedule(schedules[8], host_target()).prepared != ()  # one copy
    export = ["export", word, "--shape", "rows=1..64", "--threads", "1", "--store", str(store.path), "-o"]
    assert main([*export, str(tmp_path / "out")]) == 0
    exported, bound = tw.load_library(tmp_path / "out")["product"], kernel.bind(w)

    def check(*counts):
        for rows in counts:
            x = np.arange(8 * rows, dtype="float32").reshape(rows, 8) % 7
            for result in (kernel(x, w), bound(x), exported(x, w), exported.bind(w)(x)):
                np.testing.assert_array_equal(result, x @ w)

    with tw.record():
        check(1, 2, 300)
    used = {row["sizes"]: row["fingerprint"] for row in store.rows("FROM usage")}
    assert used == {called: schedules[rows].fingerprint() for called, rows in (("1", 1), ("2", 8), ("300", 64))}
    assert len(set(used.values())) == 3 and tw.refresh() == 0

    far = job.workload.with_sizes(rows=512)
    add_winner(store, far, tiled(far, vectors=1, pack="whole"))
    assert (tw.refresh(), tw.refresh()) == (1, 0)
    check(1, 3, 64, 700)


def test_example_sizes_far_from_every_winner_get_a_guess_of_their_own(store, word):
    one = resolve_jobs([f"{word}:rows=1"])[0].workload
    add_winner(store, one, tiled(one))
    sizes = [[v.sizes for v in choose_schedule(one.with_sizes(rows=n), 1, store=store).variants] for n in (1, 128)]
    assert sizes == [[(1,)], [(1,), (128,)]]


@pytest.mark.parametrize(
    ("sizes", "tuned"), [("rows=1..512", [1, 8, 64, 512]), ("rows=48,16", [16, 48]), (" rows = 7", [7])]
)
def test_a_range_or_a_list_becomes_a_few_jobs_of_equal_worth(word, tmp_path, sizes, tuned):
    (tmp_path / "suite.toml").write_text(f'workloads = ["layers.py:product:{sizes}"]')
    for given in (absolute(f"{word}:{sizes}"), str(tmp_path / "suite.toml")):
        jobs = resolve_jobs([given])
        assert [job.workload.sizes["rows"] for job in jobs] == tuned
        assert len({round(job.weight * job.workload.flops) for job in jobs}) == 1


def test_mistakes_with_ranges_are_named(word, tmp_path):
    with pytest.raises(tw.InputError, match="no symbolic extent n; it has rows"):
        tw.tune(word, shapes={"n": range(1, 9)})
    with pytest.raises(tw.InputError, match=r"workloads with a tw\.var"):
        tw.tune("matmul:m=8,n=8,k=8", shapes={"m": range(1, 9)})
    (tmp_path / "shapes.csv").write_text(f"spec\n{word}:rows=4\n")
    with pytest.raises(tw.InputError, match="names code"):
        resolve_jobs([str(tmp_path / "shapes.csv")])


@pytest.mark.usefixtures("hurried")
def test_tuning_a_stepped_range_stores_a_winner_for_each_size(store, word):
    workload = resolve_jobs([word])[0].workload
    result = tw.tune(workload, shapes={"rows": range(2, 33, 30)}, trials=1, threads=1, store=store.path, direct=True)
    assert [str(each).splitlines()[0] for each in result.results] == ["product at rows=2", "product at rows=32"]
    assert sorted(each.sizes for each in choose_schedule(workload, 1, store=store).variants) == [(2,), (32,)]


def test_defaults_for_few_and_many_rows_hold_their_weights_once_and_take_every_remainder():
    x, w = tw.placeholder((tw.var("rows"), 300)), tw.placeholder((300, 150))
    workload = tw.Workload([x, w], [x @ w], constants=[w])
    variants = [Variant(tiled(workload.with_sizes(rows=rows)), (rows,)) for rows in (1, 64)]
    compiled, weights = (
        compile_variants(variants, host_target()),
        np.arange(45000, dtype="float32").reshape(300, 150) % 5,
    )
    assert len(compiled.prepared) == 1
    kernel = tw.Kernel(workload, compiled, 1).bind(weights)
    for rows in range(1, 35):
        given = np.arange(rows * 300, dtype="float32").reshape(rows, 300) % 7
        np.testing.assert_array_equal(kernel(given), given @ weights)
