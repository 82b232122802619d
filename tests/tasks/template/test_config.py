import json
import math
import pickle
import tracemalloc
import zlib

import numpy as np
import pytest

from tilewright.template import ConfigEntity, ConfigSpace, OtherOptionEntity, ReorderEntity, SplitEntity


def define(cfg):
    outer, inner = cfg.define_split("tile", 6, num_outputs=2)
    cfg.define_reorder("order", [outer, inner], "all")
    cfg.define_annotate("mark", [inner], "try_vec")
    cfg.define_knob("layout", ["rows", 2.5, None])
    return cfg


def test_a_space_shows_the_first_entity_of_each_knob():
    space = define(ConfigSpace())

    assert list(space) == list(space.space_map) == ["tile", "order", "mark", "layout"]
    assert [space["tile"].size, space["order"].perm, space["mark"].anns] == [[-1, 1], [0, 1], ["none"]]
    assert space["layout"].val == "rows"
    assert (space.flop, space.code_hash, space.cost, space.is_fallback, space.valid()) == (0, None, None, False, True)


def test_the_first_knob_changes_fastest():
    space = define(ConfigSpace())
    space.code_hash = "abc"
    space.raise_error("of the space, not of its entities")
    config = space.get(2 + 4 * (1 + 2 * (0 + 2 * 1)))

    assert len(space) == 4 * 2 * 2 * 3
    assert config.valid()
    assert config.to_json_dict() == {
        "index": 22,
        "code_hash": "abc",
        "entity": [["tile", "sp", [-1, 3]], ["order", "re", [1, 0]], ["mark", "an", ["none"]], ["layout", "ot", 2.5]],
    }


@pytest.mark.parametrize("index", [-1, 48])
def test_an_index_outside_the_space_does_not_wrap(index):
    with pytest.raises(IndexError):
        define(ConfigSpace()).get(index)


def test_defining_on_an_entity_changes_nothing_but_still_gives_handles():
    config = define(ConfigSpace()).get(47)
    before = config.to_json_dict()

    assert len(config.define_split("tile", 64, num_outputs=3)) == 3
    assert config.define_knob("new", [1]) == []
    assert define(config).to_json_dict() == before


def test_a_knob_defined_again_keeps_its_place_and_the_length_follows():
    space = define(ConfigSpace())
    assert space.length == 48

    space.define_knob("tile", [7, 7, 8])

    assert (next(iter(space)), space["tile"].val, space.length) == ("tile", 7, 36)


def test_a_knob_without_entities_leaves_the_space_alone():
    space = define(ConfigSpace())

    with pytest.raises(ValueError, match="'tile' has no entities"):
        space.define_split("tile", 8, num_outputs=2, filter=lambda entity: False)
    with pytest.raises(ValueError, match="'both' has no entities"):
        space.define_annotate("both", [2, 3], "vec")

    assert (len(space), len(space.space_map), space["tile"].size) == (48, 4, [-1, 1])


def test_errors_and_flops_add_up():
    cfg = ConfigSpace()
    cfg.add_flop(3)
    cfg.add_flop(4)
    cfg.raise_error("too wide")

    assert (cfg.flop, cfg.errors, cfg.valid(), len(cfg)) == (7, ["too wide"], False, 1)


def test_huge_spaces_and_huge_knobs_are_exact_and_take_little_memory():
    tracemalloc.start()
    space = ConfigSpace()
    space.define_reorder("order", [2] * 30, "all")
    space.define_annotate("mark", [2] * 100, "try_unroll")
    space.define_split("tile", 2**40, num_outputs=12, max_factor=2**40)
    last = space.get(space.length - 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert space.length == math.factorial(30) * 2**100 * math.comb(51, 11)
    assert [last["order"].perm, last["mark"].anns] == [list(range(29, -1, -1)), ["unroll"] * 100]
    assert last["tile"].size == [-1] + [1] * 10 + [2**40]
    assert space
    assert str(space.length) in repr(space)
    assert peak < 10_000_000
    with pytest.raises(OverflowError):
        len(space)


def test_every_configuration_survives_json_and_pickle():
    space = define(ConfigSpace())
    space.define_reorder("same", [2, 3], "identity")

    for index in range(len(space)):
        config = pickle.loads(pickle.dumps(space)).get(index)
        restored = ConfigEntity.from_json_dict(json.loads(json.dumps(config.to_json_dict())))
        assert restored.index == index
        assert [restored[name] for name in restored] == [space.get(index)[name] for name in space]


def test_an_unknown_tag_is_a_runtime_error():
    with pytest.raises(RuntimeError, match="'zz'"):
        ConfigEntity.from_json_dict({"index": 0, "code_hash": None, "entity": [["knob", "zz", 1]]})


def test_entities_compare_by_kind_and_value():
    assert SplitEntity((0, np.int64(1))) == SplitEntity([0, 1]) != SplitEntity([0, 2])
    assert SplitEntity([0, 1]) != ReorderEntity([0, 1]) != OtherOptionEntity([0, 1])
    assert type(SplitEntity(np.arange(2)).size[0]) is int


def test_features_have_one_slot_for_any_value_and_for_each_anchor():
    space = define(ConfigSpace())
    space.define_annotate("cache", [2, 3, 4], "locate_cache", num_anchor=2)
    space.define_knob("flag", [True])
    vec = [0, 1] + [0] * 9

    for index, layout in [(56, zlib.crc32(b'"rows"')), (88, zlib.crc32(b"null"))]:
        features = space.get(index).get_flatten_feature()
        assert features.dtype == np.float32
        assert features.tolist() == [-1, 1, 0, 1, *vec, layout % 2**24, 0, 2, 1]


def test_other_options_are_keyed_by_name():
    assert define(ConfigSpace()).get(16).get_other_option() == {"layout": 2.5}


def test_no_list_is_shared_with_the_caller():
    sizes, shapes = [[2, 4]], [[[1], 2]]
    space = ConfigSpace()
    space.define_split("tile", 8, "candidate", candidate=sizes)
    space.define_knob("shape", shapes)
    config = space.get(0)
    data = config.to_json_dict()
    restored = ConfigEntity.from_json_dict(data)

    for shared in (sizes[0], shapes[0][0], space["tile"].size, space.get(0)["tile"].size, data["entity"][0][2]):
        shared.clear()

    for each in (space.get(0), config, restored):
        assert (each["tile"].size, each["shape"].val) == ([2, 4], [[1], 2])
