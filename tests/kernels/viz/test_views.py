import re
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest

import tilewright as tw
from tilewright.viz import render, viz_dataflow_graph, viz_itervar_relationship_graph, viz_schedule_tree

VIEWS = [viz_dataflow_graph, viz_itervar_relationship_graph, viz_schedule_tree]


def edges(dot):
    return [line.split(" [tailport")[0].strip() for line in dot.splitlines() if " -> " in line]


def node(dot, name):
    (line,) = [line for line in dot.splitlines() if line.strip().startswith(f"{name} [")]
    return line


def in_order(line, *parts):
    return re.search(".*".join(map(re.escape, parts)), line) is not None


def row_sum():
    n, m = tw.var("n"), tw.var("m")
    A, k = tw.placeholder((n, m), name="A"), tw.reduce_axis(m, name="k")
    sch = tw.Schedule(tw.Workload([A], [tw.compute((n,), lambda i: tw.sum(A[i, k], axis=k), name="B")]))
    sch.split(sch.get_loops(sch.get_block("B"))[1], [None, 16])
    return sch


def test_the_dataflow_of_softmax_has_an_edge_for_each_read_and_each_result():
    X, k = tw.placeholder((1024, 4096), name="X"), tw.reduce_axis(4096)
    top = tw.compute((1024,), lambda i: tw.max(X[i, k], axis=k))
    exp = tw.compute(X.shape, lambda i, j: tw.exp(X[i, j] - top[i]))
    total = tw.compute((1024,), lambda i: tw.sum(exp[i, k], axis=k))  # names and the axis are shared on purpose
    Y = tw.compute(X.shape, lambda i, j: exp[i, j] / total[i])

    dot = viz_dataflow_graph(tw.Schedule(tw.Workload([X], [Y])), output_dot_string=True)

    reads = [(0, 1, 0), (0, 2, 0), (1, 2, 1), (2, 3, 0), (2, 4, 0), (3, 4, 1)]
    expected = [f"Stage_{s}:O_0 -> Tensor_{s}_0" for s in range(5)]
    expected += [f"Tensor_{p}_0 -> Stage_{s}:I_{i}" for p, s, i in reads]
    assert sorted(edges(dot)) == sorted(expected)
    assert in_order(dot.replace("\n", ""), 'digraph "Dataflow Graph"', "rankdir=LR")
    assert "X<br/>Scope: global" in node(dot, "Stage_0")
    assert in_order(node(dot, "Tensor_0_0"), "oval", "1024, 4096", "float32")
    assert "legend" not in dot


def test_a_split_relates_a_variable_to_its_halves():
    dot = viz_itervar_relationship_graph(row_sum(), output_dot_string=True)

    assert dot.startswith('digraph "IterVar Relationship Graph"')
    assert re.findall(r"subgraph cluster_(\w+)", dot) == ["Stage_0", "Stage_1", "legend"]
    assert in_order(node(dot, "IterVar_1_0"), ">0<", "i(kDataPar)<br/>range(min=0, ext=n)")
    assert in_order(node(dot, "IterVar_1_1"), ">-1<", "k(kCommReduce)<br/>range(min=0, ext=m)")
    assert in_order(node(dot, "IterVar_1_3"), ">2<", "k.inner(kCommReduce)<br/>range(min=0, ext=16)")
    assert re.search("Split_Relation_1_0 +.+>Split", dot)
    assert edges(dot) == [
        "IterVar_1_1:itervar -> Split_Relation_1_0:Input",
        "Split_Relation_1_0:Outer -> IterVar_1_2:itervar",
        "Split_Relation_1_0:Inner -> IterVar_1_3:itervar",
    ]


def test_a_fuse_relates_two_variables_to_one():
    sch = row_sum()
    sch.fuse(*sch.get_loops(sch.get_block("B"))[1:])

    dot = viz_itervar_relationship_graph(sch, output_dot_string=True)

    assert "k.outer.k.inner.fused<br/>(kCommReduce)<br/>range" in node(dot, "IterVar_1_4")
    assert edges(dot)[3:] == [
        "IterVar_1_2:itervar -> Fuse_Relation_1_1:Outer",
        "IterVar_1_3:itervar -> Fuse_Relation_1_1:Inner",
        "Fuse_Relation_1_1:Fused -> IterVar_1_4:itervar",
    ]


def test_the_legend_gives_each_kind_a_colour_of_its_own():
    legend = node(viz_schedule_tree(row_sum(), output_dot_string=True), "Legend")

    assert len(dict(re.findall(r'bgcolor="(#\w+)">(k\w+)', legend))) == 9


def test_the_tree_hangs_each_stage_from_the_loop_where_it_is_computed():
    n, m, depth = tw.var("n"), tw.var("m"), tw.var("l")
    A, r = tw.placeholder((n, m, depth), name="A"), tw.reduce_axis(depth, name="r")
    B = tw.compute(A.shape, lambda bi, bj, bk: A[bi, bj, bk] + 1, name="B")
    sch = tw.Schedule(tw.Workload([A], [tw.compute((n, m), lambda ci, cj: tw.sum(B[ci, cj, r], axis=r), name="C")]))
    b, c = sch.get_block("B"), sch.get_block("C")
    sch.cache_read(b, A, "shared")
    sch.vectorize(sch.get_loops(b)[2])
    ci, cj, reduction = sch.get_loops(c)
    sch.reorder(reduction, ci)
    factored = sch.rfactor(sch.split(reduction, [None, 16])[1])
    ci, cj, _ = sch.get_loops(c)
    sch.compute_at(factored, cj)
    sch.bind(ci, "blockIdx.x")
    sch.bind(cj, "threadIdx.x")

    dot = viz_schedule_tree(sch, output_dot_string=True)

    assert in_order(dot.replace("\n", ""), 'digraph "Schedule Tree"', "rankdir=BT", "label=ROOT", "cluster_legend")
    axes = [part for position in range(3) for part in (f">{position}", f">ax{position}(kDataPar)")]
    assert in_order(node(dot, "Stage_1"), "A.shared<br/>Scope: shared", *axes, ">[A(ax0, ax1, ax2)]")
    assert "bk(kVectorized)" in node(dot, "Stage_2")
    assert in_order(node(dot, "Stage_3"), "C.rf", "r.inner(kDataPar)", "ci(", "ext=1)", "cj(", "r.outer(kCommReduce)")
    assert in_order(node(dot, "Stage_4"), "ci(kThreadIndex)", "(blockIdx.x)", "(threadIdx.x)")
    placed = edges(dot)[3]
    assert placed.startswith("Stage_3 -> Stage_4:IterVar_4_1 [") and "#000000" not in placed
    assert [edge for edge in edges(dot) if edge != placed] == [
        f'Stage_{s} -> ROOT [color="#000000"]' for s in (0, 1, 2, 4)
    ]


def test_a_long_expression_is_cut_short():
    X = tw.placeholder((200,), name="X")
    Y = tw.compute((100,), lambda i: sum(X[i + tap] for tap in range(100)), name="Y")

    line = node(viz_schedule_tree(tw.Schedule(tw.Workload([X], [Y])), output_dot_string=True), "Stage_1")

    assert line.count("<br/>") < 12 and " ...]" in line


def test_stages_without_loops_of_their_own_say_where_they_went():
    X, k = tw.placeholder((4, 8), name="X"), tw.reduce_axis(8)
    square = tw.compute(X.shape, lambda i, j: X[i, j] * X[i, j], name="square")
    total = tw.compute((4,), lambda i: tw.sum(square[i, k], axis=k), name="total")
    sch = tw.Schedule(tw.Workload([X], [tw.compute((4,), lambda i: tw.sqrt(total[i]), name="norm")]))
    sch.compute_inline(sch.get_block("square"))
    sch.reverse_compute_inline(sch.get_block("norm"))

    dataflow, itervars, tree = (view(sch, output_dot_string=True) for view in VIEWS)

    assert ["dashed" in node(dataflow, f"Tensor_{s}_0") for s in range(4)] == [False, True, True, False]
    assert in_order(node(itervars, "IterVar_1_0"), ">-1<", "range(N/A)")
    assert "inlined" in node(tree, "Stage_1")
    assert "store of total" in node(tree, "Stage_3")
    assert edges(tree)[3].startswith("Stage_3 -> Stage_2:IterVar_2_0 ")


@pytest.mark.parametrize("view", VIEWS)
def test_text_is_written_or_returned_without_graphviz_and_the_schedule_is_left_alone(view, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "IPython.display", None)
    sch = row_sum()
    before = str(sch.trace), str(sch)

    assert view(sch, dot_file_path=tmp_path / "view.dot") is None
    assert (tmp_path / "view.dot").read_text() == view(sch, output_dot_string=True)
    assert (str(sch.trace), str(sch)) == before
    with pytest.raises(OSError):
        view(sch, dot_file_path=str(tmp_path / "missing" / "view.dot"))
    with pytest.raises(tw.InputError, match="IPython"):
        view(sch, show_svg=True)
    with pytest.raises(tw.InputError, match="Graphviz"):
        render("digraph {}")


@pytest.mark.parametrize("view", VIEWS)
def test_any_name_is_drawn_as_text(view, program):
    program("dot")
    name = '<script>"a" & \\N -> é]\n'
    X, k = tw.placeholder((tw.var(name),), name=name), tw.reduce_axis(1, name=name)
    sch = tw.Schedule(tw.Workload([X], [tw.compute((), lambda: tw.sum(X[k] + X[k], axis=k), name=name)]))

    picture = ElementTree.fromstring(render(view(sch, output_dot_string=True)))

    assert name.replace("\n", "\\n") in [text.text for text in picture.findall(".//{*}text")]
    assert not picture.findall(".//{*}script")


def test_a_notebook_is_shown_the_picture(program, monkeypatch):
    program("dot")
    shown = []
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(SVG=bytes.decode, display=shown.append))

    viz_schedule_tree(row_sum(), show_svg=True)

    assert "<svg" in shown[0]
