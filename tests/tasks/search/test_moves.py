import pytest

from tests.tasks.search.spaces import bowl, branching, proposals, started
from tilewright.search import AutoSearch, Postproc, RunnerResult, following, instantiate
from tilewright.tasks.search.points import REJECTED, ChoiceTree, follow, keeping, resetting


def dependent(sch):
    """The default of `rows` follows from `columns`; `depth` stands alone."""
    i, j, k = sch.get_loops(sch.get_block("matmul"))
    columns = sch.choose("columns", (2, 4, 8), default=4, ordered=True)
    sch.split(j, [None, columns])
    sch.split(i, [None, sch.choose("rows", range(1, 17), default=16 // columns, ordered=True)])
    sch.split(k, [None, sch.choose("depth", (2, 4, 8), ordered=True)])


@pytest.mark.parametrize(("move", "rows"), [(resetting, 8), (keeping, 5)])
def test_a_change_may_reset_just_the_decisions_that_it_invalidates(move, rows):
    context = started(AutoSearch(), dependent)
    parent = follow(context, {"rows": 5, "depth": 8})
    assert instantiate(context, move(parent, {"columns": 2})).decisions == {"columns": 2, "rows": rows, "depth": 8}


def test_the_tree_of_choices_knows_where_decisions_lead_without_running_the_space():
    class NoSplitK(Postproc):
        def apply(self, sch):
            runs.append(sch)
            return not sch.decisions["split_k"]

    runs = []
    tree = ChoiceTree(started(AutoSearch(), branching, postprocs=[NoSplitK()]))
    made, rejected = tree.make(following({"rows": 13})), tree.make(following({"split_k": True}))
    points = [{"rows": 99, "depth": 2}, {"split_k": True}, {"rows": 12}, {"split_k": True, "depth": 2}]

    assert [tree.find(following(point)) for point in points] == [made.fingerprint, REJECTED, None, None]
    assert rejected is None and len(runs) == 2


def test_auto_makes_few_more_schedules_than_it_proposes():
    runs = []
    assert len(proposals(started(AutoSearch(8, 96), lambda sch: runs.append(branching(sch))), bowl)) == 96
    assert len(runs) < 2 * 96


def test_auto_finds_a_structure_that_wins_only_once_it_is_tuned():
    def two_forms(sch):
        form = sch.choose("form", "ab")
        loops = sch.get_loops(sch.get_block("matmul"))
        for loop, name in zip(loops, "ijk", strict=True):
            sch.split(
                loop, [None, sch.choose(f"{form}.{name}", range(2, 10), default=4, ordered=True) + 8 * (form == "b")]
            )

    def seconds(candidate):
        form, *sizes = candidate.decisions.values()
        if form == "a":
            return RunnerResult([1 + sum(abs(size - 4) for size in sizes) / 100], None)
        return RunnerResult([0.85 + sum(abs(size - 7) for size in sizes) / 30], None)

    made = proposals(started(AutoSearch(8, 64), two_forms), seconds)
    assert made[1].decisions == {"form": "b", "b.i": 4, "b.j": 4, "b.k": 4}
    assert min(seconds(candidate).seconds for candidate in made) < 0.9
