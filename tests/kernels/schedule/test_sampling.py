from collections import Counter
from math import prod

import pytest

import tilewright as tw
from tilewright.kernels.schedule.choice import following


def one_loop(extent, **settings):
    sch = tw.Schedule(tw.Workload([], [tw.compute(extent, lambda i: i, "C")]), **{"seed": 0, **settings})
    return sch, sch.get_loops(sch.get_block("C"))[0]


def perfect_tiles(extent, draws, **settings):
    sch, loop = one_loop(extent)
    return Counter(tuple(map(sch.get, sch.sample_perfect_tile(loop, name=f"t{n}", **settings))) for n in range(draws))


def test_perfect_tiles_cover_every_factorisation_within_the_limit():
    tiles = perfect_tiles(32, 2000, n=4)
    assert len(tiles) == 55
    assert all(prod(tile) == 32 and tile[-1] <= 16 for tile in tiles)


def test_the_innermost_factor_is_uniform_and_then_the_rest():
    tiles = perfect_tiles(4, 3000, n=3)
    wanted = {(1, 1, 4): 1000, (1, 2, 2): 500, (2, 1, 2): 500, (4, 1, 1): 333, (2, 2, 1): 333, (1, 4, 1): 333}
    assert tiles == pytest.approx(wanted, rel=0.2)


def test_without_a_limit_all_factorisations_are_equally_likely():
    tiles = perfect_tiles(36, 3600, n=3, max_innermost_factor=-1)
    assert tiles == pytest.approx(dict.fromkeys(tiles, 100), rel=0.4)
    assert len(tiles) == 36


@pytest.mark.parametrize(
    ("settings", "tile"),
    [
        ({"n": 1}, (24,)),
        ({"n": 3, "decision": [2, 3, 4]}, (2, 3, 4)),
        ({"n": 3, "decision": [8, 2, 4]}, (3, 2, 4)),
        ({"n": 3, "decision": [2, 4, 4]}, (1, 6, 4)),
        ({"n": 3, "decision": [2, 2, 5]}, (1, 1, 24)),
    ],
)
def test_a_forced_perfect_tile_is_repaired_from_the_innermost_entry(settings, tile):
    assert set(perfect_tiles(24, 1, **settings)) == {tile}


def test_tiles_come_from_each_levels_list_and_are_clamped_to_the_extent():
    sch, loop = one_loop(13)
    tiles = {tuple(map(sch.get, sch.sample_tile(loop, [[2, 3], [8, 16]]))) for _ in range(50)}
    assert tiles == {(2, 8), (2, 13), (3, 8), (3, 13)}
    assert list(map(sch.get, sch.sample_tile(loop, [[2, 3], [8, 16]], decision=[3, 16]))) == [3, 13]


def test_a_categorical_is_drawn_by_weight_and_its_decision_is_the_index():
    sch, _ = one_loop(1)
    drawn = Counter(sch.get(sch.sample_categorical([8, 16, 64], [0.2, 0, 0.8], name=f"c{n}")) for n in range(1000))
    assert drawn == pytest.approx({8: 200, 64: 800}, rel=0.2)
    assert set(sch.trace.decisions.values()) == {0, 2}
    assert sch.get(sch.sample_categorical([8, 16], [0.5, 0.5], decision=1)) == 16


@pytest.mark.parametrize(("probs", "decision"), [([1], None), ([1, 1], 2), ([1, 1], -1), ([0, 0], None)])
def test_a_categorical_refuses_unequal_lengths_and_bad_indices(probs, decision):
    with pytest.raises(ValueError, match=r"candidates|probabilities"):
        one_loop(1)[0].sample_categorical([8, 16], probs, decision)


def location(stage, seed=None, decision=None):
    sch = tw.Schedule(tw.workload("softmax:rows=4,cols=8"), seed)
    sch.vectorize(sch.get_loops(sch.get_block("softmax"))[1])
    sch.sample_compute_location(sch.get_block(stage), decision=decision)
    return next(iter(sch.trace.decisions.values()))


def test_compute_locations_are_the_legal_ones():
    assert {location("softmax_max", seed) for seed in range(30)} == {-1, 0, 1}
    assert {location("softmax_exp", seed) for seed in range(30)} == {-2, -1}


@pytest.mark.parametrize(("forced", "taken"), [(0, 0), (1, 0), (9, 0), (-2, -1)])
def test_an_illegal_forced_location_becomes_the_nearest_lower_one_or_the_root(forced, taken):
    assert location("softmax_sum", decision=forced) == taken


def test_a_chooser_takes_the_given_decision_the_nearest_or_the_default():
    sch, _ = one_loop(1, chooser=following({"given": 4, "near": 14, "unknown": "z"}))
    for name in ("given", "near", "absent"):
        sch.choose(name, [2, 4, 8, 16], default=8, ordered=True)
    sch.choose("unknown", ["a", "b"], default="b")
    assert sch.decisions == {"given": 4, "near": 16, "absent": 8, "unknown": "b"}
