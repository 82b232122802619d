"""What a compiled function takes from its arguments and its surroundings, and what it refuses."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.frontends.numpy.comparing import check
from tilewright.kernels.frontends.numpy import function as compiled_functions

X = np.arange(6.0)
SCALE, TABLE, SETTINGS = 2.0, np.ones(6), {"shift": 1}


@tw.jit(threads=1)
def scaled(x, factor=2.0, *, shift=0):
    return x * factor + shift


def programs_of(compiled):
    return len(compiled._programs)


def test_a_changed_number_compiles_nothing_unless_it_is_a_size():
    compiled = tw.jit(lambda x, a, k, n: x[:n] * a + k, threads=1)
    for a, k in ((0.5, 1), (-0.0, 7), (np.nan, -3)):
        check(compiled, X, a, k, 3)
    assert programs_of(compiled) == 1
    check(compiled, X, 0.5, 1, 4)
    assert programs_of(compiled) == 2


def test_keywords_types_and_layouts_are_served():
    for x in (X, X.astype("float32"), X[::-2], X.astype(int), X + 1j, X[:0], X.astype(">f8"), np.float64(2)):
        np.testing.assert_array_equal(scaled(x, shift=1), x * 2.0 + 1)
    check(scaled, X, factor=3)


def test_new_shapes_push_out_the_oldest_program(monkeypatch):
    monkeypatch.setattr(compiled_functions, "MOST_PROGRAMS", 2)
    compiled = check(lambda x: x + 1, X)
    first = weakref.ref(compiled._programs[0].executable)
    for n in (2, 3):
        check(compiled, X[:n])
    gc.collect()
    assert (programs_of(compiled), first()) == (2, None)


def helper(x):
    return x * SCALE + TABLE + SETTINGS["shift"]


def test_changed_globals_are_never_stale(monkeypatch):
    compiled = check(lambda x: helper(x), X)
    for name, value in (("SCALE", 3.0), ("SCALE", 4.0), ("TABLE", X.copy())):
        monkeypatch.setitem(globals(), name, value)
        check(compiled, X)
    TABLE[2] = 9
    check(compiled, X)
    assert programs_of(compiled) == 2
    monkeypatch.setitem(SETTINGS, "shift", 5)
    check(compiled, X)
    monkeypatch.setitem(globals(), "helper", np.negative)
    check(compiled, X)


def test_changed_closures_and_objects_are_never_stale():
    @dataclass
    class Field:
        u: np.ndarray
        rate: float

        @tw.jit(threads=1)
        def step(self):
            self.u += self.rate * count

    field, count = Field(np.zeros(3), 0.5), 1
    field.step()
    field.rate, count = 2.0, 10
    field.step()
    assert field.u.tolist() == [20.5] * 3


def test_arguments_that_share_memory_behave_as_in_numpy():
    def shifted(a, b):
        a += 1
        a[1:] += b[:-1]
        return a

    compiled = tw.jit(shifted, threads=1)
    for split in (lambda x: (x[:3], x[3:]), lambda x: (x, x), lambda x: (x[1:], x[:-1]), lambda x: (x[:3], x[3:])):
        ours, theirs = X.copy(), X.copy()
        arguments = split(ours)
        assert compiled(*arguments) is arguments[0]
        shifted(*split(theirs))
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(ValueError, match="read-only"):
        compiled(np.broadcast_to(X[:3], 3), X[3:])


def test_threads_share_a_function_and_pickles_name_it():
    compiled = tw.jit(lambda x, a: (x * a).sum(), threads=1)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda a: compiled(X, float(a)), range(40))) == [15.0 * a for a in range(40)]
    assert programs_of(compiled) == 1
    assert pickle.loads(pickle.dumps(scaled)) is scaled


def branches(x):
    if x.sum() > 0:  # refused
        return x
    return -x


def converges(x):
    while abs(x).max() > 1:  # refused
        x = x / 2
    return x


def draws(x):
    return x + np.random.normal()  # refused


def prints(x):
    print(x)  # refused


def transforms(x):
    return np.fft.fft(x)  # refused


def counts(x):  # refused
    SETTINGS["calls"] = 1
    return x


@pytest.mark.parametrize(
    ("function", "advice"),
    [
        (branches, "np.where"),
        (converges, "np.where"),
        (draws, "call it outside"),
        (prints, "call it outside"),
        (transforms, "outside"),
        (counts, "return the new value"),
    ],
)
def test_what_cannot_be_traced_shows_the_line_and_what_to_write(function, advice):
    with pytest.raises(tw.DefinitionError, match=rf"(?s){advice}.*test_calls.py.*{function.__name__}\n.*# refused"):
        tw.jit(function)(X)
    assert SETTINGS == {"shift": 1}
