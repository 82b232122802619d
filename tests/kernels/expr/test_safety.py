import operator
from random import Random

import numpy as np
import pytest

import tilewright as tw

A = tw.placeholder(10, name="A")
N, M = tw.var("n"), tw.var("m")
V, GRID = tw.placeholder(N, name="V"), tw.placeholder((N, M), name="grid")


def test_the_refusal_names_the_stage_the_index_and_its_range():
    with pytest.raises(tw.DefinitionError) as refused:
        tw.compute(10, lambda i: A[i + 1], "shifted")
    assert "stage shifted reads A[i + 1] out of bounds" in str(refused.value)
    assert "ranges from 1 to 10, but A allows 0 to 9" in str(refused.value)


@pytest.mark.parametrize(
    ("extent", "safe", "unsafe"),
    [
        (10, lambda i: tw.where(i > 0, A[i - 1], 0), lambda i: tw.where(i > 0, 0, A[i - 1])),
        (10, lambda i: tw.where((i == 0) | (i == 9), 0, A[i - 1] + A[i + 1]), lambda i: tw.where(i == 0, 0, A[i + 1])),
        (10, lambda i: A[tw.minimum(i + 3, 9)], lambda i: A[tw.maximum(i + 3, 9)]),
        (10, lambda i: tw.where((A[i] > 0) & (i < 9), A[i + 1], 0), lambda i: tw.where(A[i] > 0, A[i + 1], 0)),
        (N, lambda i: tw.where(i < N - 1, V[i + 1], 0), lambda i: tw.where(i < N, V[i + 1], 0)),
        (N, lambda i: tw.where(i != 0, V[i - 1], 0), lambda i: V[i - 1]),
        (N, lambda i: V[(i + 5) % N] + V[N - 1 - i], lambda i: V[N - i]),
        (N, lambda i: V[tw.maximum(i - 2, 0)], lambda i: V[1]),
        (N // 2, lambda i: V[2 * i + 1], lambda i: V[2 * i + 2]),
        (N * M, lambda i: GRID[i // M, i % M], lambda i: GRID[i % M, i // M]),
    ],
)
def test_guards_and_clamps_are_understood(extent, safe, unsafe):
    assert tw.compute(extent, safe).ndim == 1
    with pytest.raises(tw.DefinitionError, match="out of bounds"):
        tw.compute(extent, unsafe)


def random_index(rng, library, i, j, depth):
    if depth == 0:
        return rng.choice([i, j])
    left, right = (random_index(rng, library, i, j, rng.randrange(depth)) for _ in range(2))
    if rng.random() < 0.5:
        return rng.choice([operator.add, operator.sub, library.minimum, library.maximum])(left, right)
    return rng.choice([operator.add, operator.mul, operator.floordiv, operator.mod])(left, rng.choice([-2, 2, 3, 5]))


def random_access(seed, library, i, j):
    """The same index and guard as expressions or as arrays, for `library` is Tilewright or NumPy."""
    rng = Random(seed)
    index, other = random_index(rng, library, i, j, 3), random_index(rng, library, i, j, 1)
    compare = [operator.lt, operator.ge, operator.ne, operator.eq]
    first, second = (rng.choice(compare)(rng.choice([index, other]), rng.choice([0, 3, 6])) for _ in range(2))
    return index, rng.choice([first, first & second, first | second, ~(first & second), (index >= 0) & first])


def test_a_read_is_refused_exactly_when_brute_force_finds_it_out_of_bounds():
    six, verdicts = tw.placeholder(6), []
    for seed in range(500):
        index, guard = np.broadcast_arrays(*random_access(seed, np, *np.ix_(range(7), range(4))))

        def element(i, j, seed=seed):
            index, guard = random_access(seed, tw, i, j)
            return tw.where(guard, six[index], 0)

        try:
            verdicts.append(bool(tw.compute((7, 4), element)))
        except tw.DefinitionError:
            verdicts.append(False)
        assert verdicts[-1] == ((index[guard] >= 0) & (index[guard] < 6)).all(), seed
    assert 100 < sum(verdicts) < 400


def test_a_symbolic_read_that_is_accepted_is_safe_at_every_size():
    accepted = 0
    for seed in range(300):

        def element(i, j, seed=seed):
            index, guard = random_access(seed, tw, i, j)
            return tw.where(guard, V[index], 0)

        try:
            tw.compute((N, N), element)
        except tw.DefinitionError:
            continue
        accepted += 1
        for n in range(1, 14):
            index, guard = np.broadcast_arrays(*random_access(seed, np, *np.ix_(range(n), range(n))))
            assert ((index[guard] >= 0) & (index[guard] < n)).all(), (seed, n)
    assert accepted > 40


def test_a_read_that_many_conditions_share_is_judged_under_each():
    def cases(first):
        return tw.compute(N, lambda i: sum(tw.where(i == k, 2 * V[i - 1], 0) for k in range(40, first - 1, -1)))

    assert cases(1).ndim == 1
    with pytest.raises(tw.DefinitionError, match="out of bounds"):
        cases(0)
