from types import SimpleNamespace

import pytest

from tilewright.template import ConfigEntity, FallbackConfigEntity, OtherOptionEntity, ReorderEntity, SplitEntity


def fallback(extent, outputs=3, **keywords):
    cfg = FallbackConfigEntity()
    cfg.define_split("tile", extent, num_outputs=outputs, **keywords)
    cfg.define_knob("unroll", [1, 2])
    return cfg


def logged(size, unroll=1, **others):
    entities = {"tile": SplitEntity(size), "unroll": OtherOptionEntity(unroll)} | others
    return SimpleNamespace(config=ConfigEntity(0, None, {k: v for k, v in entities.items() if v is not None})), None


def test_any_entity_may_be_assigned():
    cfg = fallback(8)
    cfg["unroll"] = OtherOptionEntity(99)
    cfg["tile"].size = [2, 2, 2]

    assert cfg.is_fallback
    assert (cfg["tile"].size, cfg["unroll"].val, cfg.get(0)["tile"].size) == ([2, 2, 2], 99, [-1, 1, 1])


@pytest.mark.parametrize(
    ("extent", "limits", "expected"),
    [(128, [-1, 8, 4], [4, 8, 4]), (49, [-1, 8, 4], [7, 7, 1]), (90, [1, -1, 7], [1, 15, 6])],
)
def test_sizes_are_the_largest_divisors_within_their_limits(extent, limits, expected):
    cfg = fallback(extent, policy="power2", max_factor=1)

    cfg.fallback_split("tile", limits)

    assert cfg["tile"].size == expected


def test_neither_the_space_nor_the_candidates_are_overwritten():
    listed = [[-1, 2]]
    cfg = fallback(12, 2, policy="candidate", candidate=listed)

    cfg.fallback_split("tile", [-1, 5])

    assert (cfg["tile"].size, cfg.get(0)["tile"].size, listed) == ([3, 4], [-1, 2], [[-1, 2]])


@pytest.mark.parametrize(
    ("name", "limits", "error"),
    [
        ("tile", [-1, 0, 4], RuntimeError),
        ("tile", [2, 2, 2], RuntimeError),
        ("tile", [-1, 2], ValueError),
        ("unroll", [-1], ValueError),
    ],
)
def test_a_failed_split_changes_nothing(name, limits, error):
    cfg = fallback(64)

    with pytest.raises(error, match=name):
        cfg.fallback_split(name, limits)

    assert cfg["tile"].size == [-1, 1, 1]


def test_the_first_of_the_best_matching_references_wins():
    cfg = fallback(40)
    log = [logged([7, 3, 3]), logged([-1, 4, 6], 16, extra=OtherOptionEntity(0)), logged([2, 2, 2], 32)]

    cfg.fallback_with_reference_log(iter(log))

    assert (list(cfg), cfg["tile"].size, cfg["unroll"].val) == (["tile", "unroll"], [2, 4, 5], 16)


def test_references_with_other_knobs_are_skipped():
    cfg = fallback(40)
    misfits = [logged([5, 8]), logged([1, 5, 8], tile=ReorderEntity([1, 5, 8])), logged([1, 5, 8], tile=None)]

    cfg.fallback_with_reference_log(misfits)
    assert cfg["tile"].size == [-1, 1, 1]

    cfg.fallback_with_reference_log([*misfits, logged([-1, 1, 2], [3])])
    assert cfg["tile"].size == [20, 1, 2]


def test_a_reference_shares_no_list():
    cfg, reference = fallback(40), logged([1, 1, 2], [3])

    cfg.fallback_with_reference_log([reference])
    cfg["unroll"].val.clear()

    assert reference[0].config["unroll"].val == [3]


def test_without_a_split_knob_references_change_nothing():
    cfg = FallbackConfigEntity()
    cfg.define_knob("unroll", [1, 2])

    cfg.fallback_with_reference_log([logged([1, 1, 2], 8)])

    assert cfg["unroll"].val == 1
