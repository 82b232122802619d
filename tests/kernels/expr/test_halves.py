import operator
import re

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.against_numpy import assert_computes
from tests.kernels.expr.test_terms import element, mapped
from tests.kernels.expr.test_types import assert_all_equal
from tilewright import ops
from tilewright.kernels.backends.compile import emit_assembly
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.target import host_target, resolve_target

pytestmark = pytest.mark.parametrize("half", ["float16", "bfloat16"])
TARGETS = ["native", "x86-64"] if host_target().architecture == "x86_64" else ["native"]


def every_value(half):
    return np.arange(1 << 16, dtype="uint16").view(half)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("wide", ["float32", "float64"])
@np.errstate(all="ignore")
def test_every_value_converts_and_every_tie_rounds_as_in_numpy(half, wide, target):
    values = every_value(half).astype(wide)
    ties = values + np.diff(values, append=0).astype(wide) / 2
    near = np.concatenate([values, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), values * 1.0004])
    x, y = tw.placeholder(values.shape, half), tw.placeholder(near.shape, wide)

    up, down = tw.build(tw.Workload([x, y], [x.astype(wide), y.astype(half)]), target=target)(every_value(half), near)

    for result, wanted in ((up, values), (down.astype(wide), near.astype(half).astype(wide))):
        np.testing.assert_array_equal(result, wanted)
        np.testing.assert_array_equal(np.signbit(result) & (result == 0), np.signbit(wanted) & (wanted == 0))


def test_each_operation_rounds_as_in_numpy(half):
    a, b = np.random.default_rng(0).choice(every_value(half), (2, 1001))
    functions = [lambda a, b: a * b + a, lambda a, b: abs(-a) / b - b, lambda a, b: a * a.dtype.type(0.1)]
    ours = [*functions[:2], lambda a, b: a * 0.1, tw.maximum, lambda a, b: tw.sqrt(tw.floor(a))]
    functions += [np.maximum, lambda a, b: np.sqrt(np.floor(a))]
    as_floats = [[lambda a, b, f=f: f(a, b).astype("float32") for f in each] for each in (functions, ours)]
    assert_all_equal([*as_floats[0], operator.lt], a, b, ours=[*as_floats[1], operator.lt])


def test_the_reference_allows_no_error_beyond_the_last_bit(half):
    workload = mapped(lambda a, b: tw.exp(a) * b + a**3, half, half, n=999)
    reference = Reference(workload)
    result = tw.build(workload)(*reference.inputs)

    assert reference.check(result) is None
    assert reference.check((result.view("uint16") ^ 1).view(half)) is not None


@pytest.mark.parametrize("make", [lambda a, b: a @ b, lambda a, b: ops.einsum("ik,kj->ij", a, b)])
def test_a_product_sums_in_float32_and_rounds_once(half, make):
    a, b = tw.placeholder((5, 3001), half), tw.placeholder((3001, 19), half)
    workload = tw.Workload([a, b], make(a, b))

    assert workload.outputs[0].dtype == half
    assert_computes(workload, lambda a, b: (a.astype(float) @ b.astype(float)).astype(half))


def test_types_promote(half):
    others = {"float16": "float32", "bfloat16": "float32", half: half, "int8": half, "int16": "float32"}
    assert {other: (element(half) + element(other)).dtype for other in others} == others


@pytest.mark.parametrize("target", ["x86-64", "x86-64-v3", "neoverse-n1"])
def test_no_code_calls_a_conversion_routine(half, target):
    workload = mapped(lambda a, b, c: (a * b.astype(half) + c.astype(half)).astype("float64"), half, "float64", "int64")
    target = resolve_target(target)
    assert not re.findall(r"__\w+[hb]f\w*", emit_assembly(default_schedule(workload, target, 1), target))


def test_pytorchs_tensors_go_in_and_out(half):
    torch = pytest.importorskip("torch")
    x = torch.arange(5, dtype=getattr(torch, half))
    out = torch.empty_like(x)
    tw.build(mapped(lambda a: a * 1.5, half, n=5))(x, out=out)
    assert out.tolist() == [0, 1.5, 3, 4.5, 6]
