"""Work grows with the size of a definition. It is counted in Python calls, which no other process can disturb."""

import sys
from contextlib import contextmanager
from itertools import count

import numpy as np
import pytest

import tilewright as tw
from tilewright import ops
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.lower.passes import lower
from tilewright.kernels.target import resolve_target

AVX2 = resolve_target("x86-64-v3")
X = tw.placeholder(12, "int32", name="X")
K = tw.reduce_axis(12)
DATA = np.arange(12, dtype="int32") * 7 % 13 - 6


@contextmanager
def counted(limit=sys.maxsize):
    """Fails as soon as the limit is passed, since an exponential walk would never end."""
    calls = count()

    def note(frame, event, argument):
        if event == "call" and next(calls) > limit:
            pytest.fail(f"more than {limit} calls")

    sys.setprofile(note)
    try:
        yield calls
    finally:
        sys.setprofile(None)


def workload_of(element, links):
    return tw.Workload([X], [tw.compute(12, lambda i: element(tw, X, i, links))])


def lowered(workload):
    return lower(default_schedule(tw.Workload.from_json(workload.to_json()), AVX2, 1), AVX2)


def two_way(where, value, x, k):
    return where(x > k % 5, value + 1, value * 2)


def three_way(where, value, x, k):
    return where(x > k % 5, value + 1, where(x <= -k % 3, value - 3, k))


def side_by_side(where, value, x, k):
    return where(x > k % 5, value, 1) + where(x <= k % 3, value, 2)


def chained(link, where, value, x, links):
    for k in range(links):
        value = link(where, value, x, k)
    return value


def guarded_chain(link, on_index, guard=0):
    def element(xp, x, i, links):
        return xp.where(i > guard, chained(link, xp.where, x[i - 1], i if on_index else x[i], links), 0)

    return element


def shared_condition(xp, x, i, links):
    condition = i > 0
    for k in range(links):
        condition = (condition & (x[i] > -k - 3)) | (condition & (x[i] == k - 6) & condition)
    return xp.where(condition, x[i - 1], 0)


def shared_reduction(xp, x, i, links):
    return chained(two_way, xp.where, tw.max(X[K], K) if xp is tw else x.max(), x[i], links)


def hashed_index(xp, x, i, links):
    for k in range(links):
        i = (i * i + i // 3 + k) % 1009
    return x[i % 12]


CHAINS = [(link, on_index) for link in (two_way, three_way, side_by_side) for on_index in (False, True)]
SHARING = {
    f"{link.__name__}-{'index' if on_index else 'data'}": guarded_chain(link, on_index) for link, on_index in CHAINS
}
SHARING |= {element.__name__: element for element in (shared_condition, shared_reduction, hashed_index)}


@pytest.mark.parametrize("element", SHARING.values(), ids=SHARING)
def test_an_expression_that_shares_its_parts_costs_its_size_and_not_its_unfolding(element):
    with counted(limit=1_000_000):
        kernel = tw.build(workload_of(element, links=30))  # unfolded, it would have 2**30 nodes or more

    np.testing.assert_array_equal(kernel(DATA), element(np, DATA, np.arange(12), 30))


@pytest.mark.parametrize(("link", "on_index"), CHAINS)
def test_a_long_chain_of_conditionals_hides_no_read_out_of_bounds(link, on_index):
    with counted(limit=1_000_000), pytest.raises(tw.DefinitionError, match="out of bounds"):
        workload_of(guarded_chain(link, on_index, guard=-1), links=30)


def test_a_reduction_in_both_arms_of_conditionals_is_one_stage():
    assert len(workload_of(shared_reduction, links=8).tensors) == 3


def test_a_reduction_may_stand_in_the_condition_that_guards_it():
    def element(i):
        total = tw.sum(X[K] * X[i - 1], K)
        return tw.where(i > 0, tw.where(tw.where(X[i] > 0, total, 1) > 0, total, 5), 0)

    total = DATA.sum() * np.roll(DATA, 1)
    wanted = np.where(np.where(DATA > 0, total, 1) > 0, total, 5)

    assert tw.build(tw.Workload([X], [tw.compute(12, element)]))(DATA).tolist() == [0, *wanted[1:]]


def deep_expression(size):
    return tw.Workload([X], [tw.compute(12, lambda i: sum(X[i] * k for k in range(10 * size)))])


def layers(operator):
    def workload(size):
        x = y = tw.placeholder((16, 16))
        for _ in range(size):
            y = operator(x, y)
        return tw.Workload([x], [y])

    return workload


@pytest.mark.parametrize(
    "workload",
    [deep_expression, layers(ops.add), layers(lambda x, y: ops.softmax(y)), layers(lambda x, y: ops.matmul(y, x))],
    ids=["depth", "elementwise", "softmax", "matmul"],
)
def test_ten_times_the_size_takes_nowhere_near_a_hundred_times_the_work(workload):
    with counted() as calls:
        lowered(workload(3))

    with counted(limit=30 * next(calls)):
        lowered(workload(30))
