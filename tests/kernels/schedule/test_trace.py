import json
import pickle
from random import Random

import pytest

import tilewright as tw
from tests.kernels.fuzz.graphs import random_workload
from tests.kernels.fuzz.schedules import random_schedule

MATMUL = tw.workload("matmul:m=32,n=32,k=32")


def tiled(seed=0):
    sch = tw.Schedule(MATMUL, seed)
    i, j, k = sch.get_loops(sch.get_block("matmul"))
    i0, i1, i2, i3 = sch.split(i, sch.sample_perfect_tile(i, n=4))
    j0, j1, j2, j3 = sch.split(j, sch.sample_perfect_tile(j, n=4))
    k0, k1 = sch.split(k, sch.sample_perfect_tile(k, n=2))
    sch.reorder(i0, j0, i1, j1, k0, i2, j2, k1, i3, j3)
    return sch


def replayed(trace, seed=None, remove_postproc=False):
    sch = tw.Schedule(MATMUL, seed)
    trace.apply_to_schedule(sch, remove_postproc)
    return sch


def test_every_call_and_decision_is_logged_and_the_workload_is_left_alone():
    saved = MATMUL.to_json()
    trace = tiled().trace
    assert (len(trace.insts), len(trace.decisions), MATMUL.to_json()) == (9, 3, saved)


def test_draws_follow_the_seed():
    assert str(tiled(1).trace) == str(tiled(1).trace) != str(tiled(2).trace)


def test_a_trace_prints_one_call_a_line_with_handles_in_order_of_creation():
    sch = tw.Schedule(MATMUL)
    i, _, _ = sch.get_loops(sch.get_block("matmul"))
    sch.vectorize(sch.split(i, sch.sample_perfect_tile(i, n=2, decision=[4, 8]))[1])
    assert str(sch.trace).splitlines() == [
        'b0 = sch.get_block("matmul")',
        "l1, l2, l3 = sch.get_loops(b0)",
        "v4, v5 = sch.sample_perfect_tile(l1, n=2, max_innermost_factor=16, decision=[4, 8])",
        "l6, l7 = sch.split(l1, [v4, v5])",
        "sch.vectorize(l7)",
    ]


def test_a_printed_or_simplified_trace_rebuilds_the_program():
    for seed in range(40):
        rng = Random(seed)
        original = random_schedule(rng, random_workload(rng))
        sch = tw.Schedule(original.mod)
        exec(str(original.trace.simplified()), {"sch": sch})
        assert (sch.fingerprint(), str(sch)) == (original.fingerprint(), str(original))


def test_without_decisions_a_replay_keeps_the_structure_and_draws_afresh():
    space = tw.Trace(tiled().trace.insts, {})
    draws = [replayed(space, seed) for seed in range(10)]
    assert {str(tw.Trace(sch.trace.insts, {})) for sch in draws} == {str(space)}
    assert len({sch.fingerprint() for sch in draws}) > 5


def test_with_decision_changes_a_copy():
    trace = tiled().trace
    printed, last = str(trace), list(trace.decisions)[-1]
    changed = replayed(trace.with_decision(last, [1, 32], remove_postproc=False))
    assert list(changed.trace.decisions.values()) == [*list(trace.decisions.values())[:2], [1, 32]]
    assert str(trace) == printed


def test_simplifying_drops_only_pure_calls_whose_results_are_unused():
    sch = tiled()
    wanted = str(sch.trace)
    sch.sample_perfect_tile(sch.get_loops(sch.get_block("matmul"))[0], 2)
    assert str(sch.trace.simplified(remove_postproc=False)) == wanted


def test_remove_postproc_cuts_the_trace_at_the_marker():
    sch = tiled()
    searched = str(sch.trace)
    sch.enter_postproc()
    sch.vectorize(sch.get_loops(sch.get_block("matmul"))[-1])
    assert str(replayed(sch.trace, remove_postproc=True).trace) == str(sch.trace.simplified(True)) == searched
    assert replayed(sch.trace).fingerprint() == sch.fingerprint()


def test_a_schedule_survives_json_and_pickling():
    sch, copy = tiled(), tw.Schedule(MATMUL)
    tw.Trace.apply_json_to_schedule(json.loads(json.dumps(sch.trace.as_json())), copy)
    assert str(copy.trace) == str(pickle.loads(pickle.dumps(sch)).trace) == str(sch.trace)


def test_a_copy_goes_its_own_way():
    sch = tiled()
    innermost, before = sch.get_loops(sch.get_block("matmul"))[-1], sch.fingerprint()
    twin = sch.copy()
    twin.vectorize(innermost)
    assert sch.fingerprint() == before != twin.fingerprint()
    assert len(twin.trace.insts) == len(sch.trace.insts) + 1


def test_a_trace_calls_nothing_but_primitives():
    with pytest.raises(tw.InputError, match="does not know"):
        tw.Trace.from_json({"format": 1, "instructions": [{"kind": "copy"}]})


def test_any_name_stays_text_in_a_printed_trace():
    name = "=1+1\"); <script>'\\\n卷积"
    x = tw.placeholder(8, name=name)
    original = tw.Schedule(tw.Workload([x], [tw.ops.relu(x, name + name)]))
    original.sample_perfect_tile(*original.get_loops(original.get_block(name + name)), 2, name=name)

    exec(str(original.trace), {"sch": (sch := tw.Schedule(original.mod))})

    assert sch.trace.as_json() == original.trace.as_json()


def test_a_keyword_that_would_print_as_code_is_refused():
    with pytest.raises(tw.InputError, match="not a trace"):
        tw.Trace.from_json({"format": 1, "instructions": [{"kind": "fuse", "attrs": {"exit(), a": 1}}]})


@pytest.mark.parametrize(
    "call",
    [
        {"kind": "sample_tile", "inputs": [{"ref": "l1"}], "attrs": {"candidates": [[1], [2]], "default": [1]}},
        {"kind": "sample_categorical", "attrs": {"candidates": [1], "probs": [10**400]}},
    ],
)
def test_a_call_with_unusable_settings_is_refused(call):
    data = tiled().trace.as_json()
    data["instructions"][2:] = [call]
    with pytest.raises(tw.InputError, match="malformed call"):
        tw.Trace.apply_json_to_schedule(data, tw.Schedule(MATMUL))


def test_a_damaged_trace_gives_a_schedule_or_a_clear_error():
    rng, refused = Random(0), 0
    originals = [random_schedule(rng, tw.workload("dense:m=8,n=9,k=10,activation=relu")) for _ in range(12)]
    for _ in range(600):
        original = rng.choice(originals)
        holder = data = json.loads(json.dumps(original.trace.as_json()))
        place = "instructions" if rng.random() < 0.95 else "format"
        while isinstance(holder[place], list | dict) and holder[place] and rng.random() < 0.9:
            holder = holder[place]
            place = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
        holder[place] = rng.choice([None, -1, 0, 10**30, 1.5, "", "b0", "fuse", "rewrite", [], [[]], {}, {"ref": "b0"}])
        try:
            tw.Trace.apply_json_to_schedule(data, sch := tw.Schedule(original.mod))
            str(sch)
        except (tw.InputError, tw.ScheduleError):
            refused += 1
    assert refused > 300
