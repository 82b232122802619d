import pytest

import tilewright as tw
from tilewright import ops
from tilewright.analysis import ComputeDAG

F, V = (1, 64, 112, 112), (64, 1, 1)
# name, shape, flags (Simple, Inlineable, Tiling, Output, Match), common, consumers, producers, and both after inlining
TABLE = [
    ("data", (1, 3, 224, 224), "S", 1, {1}, set(), {3}, set()),
    ("pad", (1, 3, 230, 230), "S", 1, {3}, {0}, {3}, {0}),
    ("kernel", (64, 3, 7, 7), "S", 0, {3}, set(), {3}, set()),
    ("conv", F, "TM", 4, {5}, {1, 2}, {10}, {0, 2}),
    ("bias", V, "S", 0, {5}, set(), {10}, set()),
    ("bias_add", F, "SIM", 4, {7}, {3, 4}, {10}, {3, 4}),
    ("bn_scale", V, "S", 0, {7}, set(), {10}, set()),
    ("bn_mul", F, "SIM", 4, {9}, {5, 6}, {10}, {3, 4, 6}),
    ("bn_offset", V, "S", 0, {9}, set(), {10}, set()),
    ("bn_add", F, "SIM", 4, {10}, {7, 8}, {10}, {3, 4, 6, 8}),
    ("relu", F, "SIOM", 4, set(), {9}, set(), {3, 4, 6, 8}),
]
A = tw.placeholder((8, 8), name="A")
ROW = tw.placeholder(8, name="row")
K = tw.reduce_axis(8)


@pytest.fixture(scope="module")
def dag():
    data, kernel = tw.placeholder((1, 3, 224, 224), name="data"), tw.placeholder((64, 3, 7, 7), name="kernel")
    bias, scale, offset = (tw.placeholder(V, name=name) for name in ("bias", "bn_scale", "bn_offset"))
    conv = ops.conv2d(data, kernel, stride=2, pad=3)
    relu = ops.relu(ops.add(ops.multiply(ops.add(conv, bias, "bias_add"), scale, "bn_mul"), offset, "bn_add"))
    return ComputeDAG([data, kernel, bias, offset, scale, relu])


def analyzer_of(*outputs):
    return ComputeDAG(outputs).access_analyzer


@pytest.mark.parametrize("place", range(len(TABLE)), ids=[row[0] for row in TABLE])
def test_every_query_on_a_convolution_with_batch_norm(dag, place):
    analyzer, op, relu = dag.access_analyzer, dag.ops[place], dag.ops[10]
    before, after = dag.init_state, dag.init_state
    for stage_id in (9, 7, 5, 1):
        after.compute_inline(stage_id)
    answers = {
        "S": analyzer.is_simple_access(op),
        "I": analyzer.is_strictly_inlineable(op),
        "T": analyzer.needs_multi_level_tiling(op),
        "O": analyzer.is_output(op),
        "M": analyzer.element_wise_match(op, relu),
    }
    neighbours = [
        set(map(dag.ops.index, query(state, op)))
        for state in (before, after)
        for query in (analyzer.get_consumers, analyzer.get_producers)
    ]
    flags = "".join(flag for flag, answer in answers.items() if answer)

    assert (op.name, op.shape, flags, analyzer.get_num_common_outer_iterator(op, relu), *neighbours) == TABLE[place]
    assert analyzer.get_direct_producers(op) == analyzer.get_producers(before, op)


def test_queries_between_other_pairs(dag):
    data, pad, _, conv, _, bias_add, *_, relu = dag.ops
    common, match = dag.access_analyzer.get_num_common_outer_iterator, dag.access_analyzer.element_wise_match
    assert (common(conv, bias_add), common(data, pad), common(relu, conv)) == (4, 2, 0)
    assert (match(conv, bias_add), match(data, pad), match(data, data)) == (True, False, True)


def test_the_operation_count_of_the_convolution(dag):
    spec = "conv2d_bn_relu:n=1,c=3,h=224,w=224,f=64,kernel=7,stride=2,pad=3"
    assert dag.flop_ct == tw.workload(spec).flops == 802816 * (147 * 2 + 4)


@pytest.mark.parametrize(
    ("element", "simple", "inlineable"),
    [
        (lambda i, j: tw.maximum(A[i + 1, j], ROW[0]), True, True),
        (lambda i, j: tw.exp(tw.where(i > j, 1.0, 0.0)), True, True),
        (lambda i, j: A[j, i], True, False),
        (lambda i, j: A[i, i], True, False),
        (lambda i, j: tw.exp(A[i, j]), True, False),
        (lambda i, j: tw.where(i > j, A[i, j], 0), True, False),
        (lambda i, j: tw.sum(A[i, j], K), True, False),
        (lambda i, j: tw.sum(1.0, K), True, False),
        (lambda i, j: A[2 * i, j], False, False),
        (lambda i, j: ROW[i + j], False, False),
        (lambda i, j: ROW[A[i, j].astype("int64")], False, False),
        (lambda i, j: tw.sum(A[i, K], K), False, False),
    ],
)
def test_which_reads_are_simple_and_which_stages_inline(element, simple, inlineable):
    op = tw.compute((4, 4), element)
    assert (analyzer_of(op).is_simple_access(op), analyzer_of(op).is_strictly_inlineable(op)) == (simple, inlineable)


@pytest.mark.parametrize(
    ("shape", "element", "needed"),
    [
        ((8, 8), lambda i, j: ROW[i] * A[0, j], True),
        ((8, 8), lambda i, j: ROW[i] * A[i, j], False),
        ((8, 8), lambda i, j: ROW[i] * ROW[j], False),
        ((8, 1), lambda i, j: tw.sum(A[i, K] * ROW[K], K), True),
        ((8, 1), lambda i, j: tw.sum(A[i, K], K), False),
    ],
)
def test_tiling_needs_reuse(shape, element, needed):
    op = tw.compute(shape, element)
    assert analyzer_of(op).needs_multi_level_tiling(op) == needed


def test_the_narrowest_path_decides_the_common_loops_and_a_branch_ends_a_match():
    top = ops.relu(A)
    straight = ops.relu(top)
    flipped = tw.compute((8, 8), lambda i, j: top[i, 7 - j])
    joined = ops.add(straight, flipped)
    analyzer = analyzer_of(joined)
    assert [analyzer.get_num_common_outer_iterator(op, joined) for op in (top, straight)] == [1, 2]
    assert [analyzer.element_wise_match(op, joined) for op in (top, straight)] == [False, True]


def test_a_tensor_of_another_graph_is_refused():
    with pytest.raises(tw.InputError, match="not an op of this graph"):
        analyzer_of(ops.relu(A)).is_output(ROW)


@pytest.mark.parametrize(
    ("element", "operations"),
    [
        (lambda i: ROW[(i * 3 + 1) % 8].astype("float64"), 0),
        (lambda i: tw.where((i > 0) & (i < 7), ROW[i] * 2 + 1, -ROW[i]), 2),
        (lambda i: tw.where(ROW[i] > 0, ROW[i], tw.exp(ROW[i]) - 1), 3),
        (lambda i: (ROW[i] - 1) * (ROW[i] - 1), 2),
        (lambda i: tw.max(A[i, K], K), 8),
        (lambda i: ROW[i] * tw.sqrt(2) + i * 0.5, 3),
    ],
)
def test_only_operations_on_values_are_counted(element, operations):
    assert ComputeDAG([tw.compute(8, element)]).flop_ct == 8 * operations


def test_a_count_beyond_32_bits_is_exact():
    assert tw.workload("matmul:m=8192,n=14336,k=8192").flops == 2 * 8192 * 14336 * 8192
