"""A model as one native program."""

import gc
import sys
import threading
import tracemalloc

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.frontends.onnx.graphs import GraphWriter, loaded, planned
from tests.storage.builders import add_winner
from tilewright.kernels.backends.derive import derive
from tilewright.kernels.schedule.choice import following
from tilewright.kernels.target import host_target


def chain(layers, width, rows):
    g = GraphWriter()
    y, weights = g.input("x", [rows, width]), [g.weights(width, width, scale=width**-0.5) for _ in range(layers)]
    for each in weights:
        y = g.MatMul(y, each)
    return g.model(y), weights


def test_a_call_runs_as_much_python_for_many_layers_as_for_one_and_lets_other_threads_run():
    def python_calls(model):
        events = []
        model(x)
        sys.setprofile(lambda *event: events.append(event))
        model(x)
        sys.setprofile(None)
        return len(events)

    x = np.ones((512, 256), "float32")
    short, long = (loaded(chain(layers, 256, 512)[0]) for layers in (1, 12))
    assert python_calls(short) == python_calls(long)

    ticks, interval, stop = [0], sys.getswitchinterval(), threading.Event()

    def tick():
        while not stop.wait(1e-4):
            ticks[0] += 1

    sys.setswitchinterval(100)  # the other thread then runs only where this one lets go
    (thread := threading.Thread(target=tick)).start()
    try:
        assert any(ticks[0] != (long(x), ticks[0])[1] for _ in range(200))
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()


@pytest.mark.parametrize("rows", [64, "rows"])
def test_weights_are_held_once(rows):
    model, weights = chain(3, 512, rows)
    loaded(model)  # so that nothing is imported while memory is traced
    tracemalloc.start()
    kept = loaded(model)
    gc.collect()
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert 1 <= held / sum(each.nbytes for each in weights) < 1.25
    x = np.ones((64, 512), "float32")
    np.testing.assert_allclose(kept(x), np.linalg.multi_dot([x, *weights]), atol=1e-4)


@pytest.mark.parametrize("rows", [24, "rows"])
def test_a_refresh_packs_the_weights_again_for_the_new_winner(rows):
    model, weights = chain(2, 96, rows)
    running, x = loaded(model), np.ones((24, 96), "float32")
    ((workload, _),) = planned(model, {"rows": [23, 24]} if rows == "rows" else None).workloads()
    narrow = derive(workload, host_target(), 1, lambda c: 1 if c.name.endswith("vectors") else following({})(c))
    add_winner(tw.Store(), workload, narrow)
    before = running._kept[0].executable

    assert tw.refresh() >= 1

    assert (after := running._kept[0].executable) is not before
    np.testing.assert_allclose(running(x), np.linalg.multi_dot([x, *weights]), atol=1e-4)
    tw.refresh()
    assert running._kept[0].executable is after and all(after.image.tuned)
