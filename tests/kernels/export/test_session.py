"""State that stays in place from call to call: in a loaded model, in its export, and in C."""

import copy
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnx.reference import ReferenceEvaluator

import tilewright as tw
from tests.kernels.export.test_export import STRICT, run
from tests.kernels.export.test_whole import export
from tests.kernels.frontends.onnx import test_decoding
from tests.kernels.frontends.onnx.graphs import GraphWriter, loaded
from tests.storage.builders import add_winner
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.frontends.onnx.source import OnnxSource
from tilewright.kernels.graph.steps import examples_for
from tilewright.kernels.target import host_target

pytestmark = pytest.mark.filterwarnings("ignore::tilewright.UntunedWarning")


def named(g, _value, name):
    g.nodes[-1].output[0] = name
    return name


def decoder(batch="batch", attends=False):
    """As PyTorch exports a cache. Each token sees all so far: by attention, or by a mean, which compiles sooner."""
    g = GraphWriter()
    x = g.Unsqueeze(g.Gather(g.weights(11, 8, scale=1), g.input("ids", ["batch", "new"], "int64")), [1])
    cache = g.Concat(g.input("past_key_values.0.key", [batch, 1, "past", 8]), g.Tanh(x), axis=2)
    cache = named(g, cache, "present.0.key")
    if attends:
        mixed = g.MatMul(g.Softmax(g.MatMul(x, g.Transpose(cache, perm=[0, 1, 3, 2]))), cache)
    else:
        mixed = g.Add(x, g.ReduceMean(cache, axes=[2]))
    return g.model(g.MatMul(g.Squeeze(mixed, [1]), g.weights(8, 11)), cache)


def expected(steps, attends=False):
    evaluator, cache = ReferenceEvaluator(decoder(attends=attends)), np.zeros((len(steps[0]), 1, 0, 8), "float32")
    for ids in steps:
        logits, cache = evaluator.run(None, {"ids": ids, "past_key_values.0.key": cache})
        yield logits


def tokens(batch, *counts):
    rng = np.random.default_rng(batch)
    return [rng.integers(0, 11, (batch, count)) for count in counts]


@pytest.fixture(scope="module")
def model():
    return loaded(decoder())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("session")
    assert export(folder, decoder(attends=True), "--threads=1", name="decoder") == 0
    return folder


@pytest.mark.parametrize("origin", ["model", "exported"])
def test_steps_see_all_before_them_and_sessions_keep_apart(origin, request):
    owner, attends = request.getfixturevalue(origin), origin == "exported"
    owner = owner if origin == "model" else tw.load_library(owner).decoder
    first, second = owner.session(), owner.session()
    assert [spec.name for spec in first.inputs] == ["ids"] and len(first.outputs) == 1
    for batch in (2, 1):
        ours, theirs = tokens(batch, 3, *[1] * 20, 5, 1), tokens(3, *[1] * 23)
        for a, b, for_a, for_b in zip(ours, theirs, expected(ours, attends), expected(theirs, attends), strict=True):
            assert_allclose(first(ids=a), for_a, atol=1e-5)
            assert_allclose(second(b, out=np.empty_like(for_b)), for_b, atol=1e-5)
        first.reset()
        second.reset()


def test_a_step_writes_only_its_own_rows_of_the_cache(model):
    session = model.session()
    session(*tokens(1, 8))
    blocks = session._buffers[-2:]
    for ids in tokens(1, *[1] * 20):
        session(ids)
        assert session._buffers[-2:] == blocks


def test_a_step_that_fails_changes_nothing(model):
    session, steps = model.session(), tokens(2, 3, 1)
    for ids, logits in zip(steps, expected(steps), strict=True):
        with pytest.raises(IndexError):
            session(ids + 11)
        assert_allclose(session(ids), logits, atol=1e-5)
        with pytest.raises(tw.InputError, match=r"batch is 1 in ids and 2 in past.* call reset\(\)"):
            session(ids[:1])
    with pytest.raises(TypeError, match="make another"):
        copy.copy(session)


def test_a_cache_whose_batch_has_no_name_takes_that_of_the_other_inputs():
    session, steps = loaded(decoder(batch=None)).session(), tokens(2, 2, 1)
    for ids, logits in zip(steps, expected(steps), strict=True):
        assert_allclose(session(ids), logits, atol=1e-5)


def test_a_refresh_between_steps_keeps_the_state():
    session, steps = loaded(decoder()).session(), tokens(1, 2, 1, 1)
    wanted = list(expected(steps))
    for ids in steps[:2]:
        session(ids)
    _, _, step, *_ = examples_for(OnnxSource(decoder().SerializeToString()), None)  # that of one token
    workload = step.plan.layers[-1].workload_at(step.sizes)
    add_winner(tw.Store(), workload, default_schedule(workload, host_target(), 1))
    assert tw.refresh() >= 1
    assert_allclose(session(steps[2]), wanted[2], atol=1e-5)


def test_c_steps_through_a_session(exported, program):
    source = Path(__file__).with_name("session.c")
    run(exported, program("cc"), *STRICT, source, "decoder.o", "-lm", "-lpthread", "-o", "session")
    counts = [1, *[1] * 6, 4], [5, 1]
    words, steps = [*counts[0], 0, *counts[1]], [tokens(1, *each) for each in counts]
    given = b"".join(ids.tobytes() for each in steps for ids in each)
    result = subprocess.run(
        ["./session", "decoder.weights", *map(str, words)], cwd=exported, input=given, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    wanted = np.concatenate([logits.ravel() for each in steps for logits in expected(each, attends=True)])
    assert_allclose(np.frombuffer(result.stdout, "float32"), wanted, atol=1e-5)


def test_a_recurrent_state_is_named_starts_at_zero_and_may_be_read_in_any_order(tmp_path):
    g = GraphWriter()
    x, h = g.input("x", ["batch", 3, 3]), g.input("h", ["batch", 3, 3])
    following = named(g, g.Add(g.Transpose(h, perm=[0, 2, 1]), x), "next")
    model = loaded(graph := g.model(g.Neg(h), following))
    assert export(tmp_path, graph, "--state=next=h", name="m") == 0
    x = np.arange(18, dtype="float32").reshape(2, 3, 3)
    for session in (model.session(state={"next": "h"}), tw.load_library(tmp_path).m.session()):
        h = np.zeros_like(x)
        for _ in range(4):
            assert_array_equal(session(x), -h)
            h = h.transpose(0, 2, 1) + x
    for state, message in (
        (None, "say which outputs"),
        ({"h": "next"}, "'h' is no output"),
        ({"next": "y"}, "no input"),
    ):
        with pytest.raises(tw.InputError, match=message):
            model.session(state)


@pytest.mark.usefixtures("short_sequences")
def test_rows_that_are_padded_to_different_lengths_get_a_cache_that_is_copied():
    g = GraphWriter()
    lengths = test_decoding.lengths_of(g, g.input("mask", ["batch", "total"], "int64"))
    y, presents = test_decoding.attention(g, [g.input("x", ["batch", "new", 128]), "", ""], lengths)
    session, caches = loaded(graph := g.model(y, *presents)).session(), [np.zeros((2, 2, 0, 16), "float32")] * 2
    rival = pytest.importorskip("onnxruntime").InferenceSession(graph.SerializeToString())
    for count, valid in ((3, [3, 1]), (1, [4, 2]), (1, [5, 3])):
        inputs = {"x": g.weights(2, count, 128), "mask": np.int64(np.arange(max(valid)) < np.c_[valid])}
        pasts = {f"past_key_values.0.{kind}": cache for kind, cache in zip(("key", "value"), caches, strict=True)}
        wanted, *caches = rival.run(None, inputs | pasts)
        assert_allclose(session(**inputs)[:, 0], wanted[:, 0], atol=1e-5)
    assert not session._appends
