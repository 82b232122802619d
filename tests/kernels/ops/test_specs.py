from random import Random

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.kernels.against_numpy import assert_computes, erf
from tilewright.kernels.ops.catalog import OPERATORS
from tilewright.kernels.ops.specs import make_spec, parse_spec, spec_of


def windows(x, kernel, stride=1, pad=0, dilation=1, fill=0):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill)
    span = (kernel - 1) * dilation + 1
    return sliding_window_view(padded, (span, span), (2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]


def conv2d(x, w, groups=1, **settings):
    parts = zip(np.split(windows(x, w.shape[-1], **settings), groups, 1), np.split(w, groups), strict=True)
    return np.concatenate([np.einsum("nchwij,fcij->nfhw", *part) for part in parts], 1)


def softmax(x):
    return np.exp(x) / np.exp(x).sum(-1, keepdims=True)


def four_bits(x, packed, scales):
    levels = np.stack([packed % 16, packed // 16], -1).reshape(*scales.shape, -1)
    return x @ ((levels - 8.0) * scales[..., None]).reshape(len(scales), -1).T


def rounded_blocks(x):
    steps = np.abs(x.reshape(-1, 32)).max(1, keepdims=True) / 127
    return (np.round(x.reshape(-1, 32) / steps) * steps).reshape(x.shape)


IMAGE = "n=2,c=6,h=9,w=11"
TABLE = {
    "matmul:m=5,n=17,k=7": np.matmul,
    "matmul:m=5,n=17,k=7,dtype=float64": np.matmul,
    "matmul:m=5,n=17,k=7,dtype=uint8": np.matmul,
    "batch_matmul:b=3,m=5,n=17,k=7": np.matmul,
    "qmatmul:m=5,n=17,k=7": lambda a, b: a.astype("int32") @ b,
    "matmul_4bit:m=2,n=17,k=48,block=16": four_bits,
    "matmul_4bit:m=2,n=17,k=64,activations=int8": lambda x, *weights: four_bits(rounded_blocks(x), *weights),
    "dense:m=5,n=17,k=7": lambda x, w, b: x @ w.T + b,
    "dense:m=5,n=17,k=7,activation=relu": lambda x, w, b: np.maximum(x @ w.T + b, 0),
    "dense:m=5,n=17,k=7,activation=gelu": lambda x, w, b: (y := x @ w.T + b) * (1 + erf(y / np.sqrt(2))) / 2,
    f"conv2d:{IMAGE},f=5,kernel=3": conv2d,
    f"conv2d:{IMAGE},f=5,kernel=3,stride=2,pad=2,dilation=3": lambda x, w: conv2d(x, w, stride=2, pad=2, dilation=3),
    f"conv2d:{IMAGE},f=4,kernel=2,groups=2": lambda x, w: conv2d(x, w, 2),
    f"conv2d:{IMAGE},f=3,kernel=1,groups=3": lambda x, w: conv2d(x, w, 3),
    f"conv2d:{IMAGE},f=6,kernel=3,pad=1,groups=6": lambda x, w: conv2d(x, w, 6, pad=1),
    f"conv2d:{IMAGE},f=12,kernel=3,groups=6": lambda x, w: conv2d(x, w, 6),
    f"conv2d_bn_relu:{IMAGE},f=5,kernel=7,stride=2,pad=3": lambda x, w, bias, scale, offset: np.maximum(
        (conv2d(x, w, stride=2, pad=3) + bias[:, None, None]) * scale[:, None, None] + offset[:, None, None], 0
    ),
    f"max_pool2d:{IMAGE},kernel=3,stride=2,pad=1": lambda x: windows(x, 3, 2, 1, fill=-np.inf).max((4, 5)),
    f"max_pool2d:{IMAGE},kernel=2,pad=1,dtype=int8": lambda x: windows(x, 2, 1, 1, fill=-128).max((4, 5)),
    f"avg_pool2d:{IMAGE},kernel=3,stride=2,pad=1": lambda x: windows(x, 3, 2, 1).mean((4, 5)),
    "softmax:rows=5,cols=37": softmax,
    "row_sum:rows=5,cols=37": lambda x: x.sum(1),
    "transpose:rows=5,cols=37": np.transpose,
    "layer_norm:rows=5,cols=37,eps=0.01": lambda x, gamma, beta: (
        (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 0.01) * gamma + beta
    ),
    "attention:heads=2,seq=9,dim=5": lambda q, k, v: softmax(q @ k.mT / np.sqrt(5)) @ v,
}


@pytest.mark.parametrize("spec", TABLE)
def test_each_spec_computes_what_the_table_says(spec):
    workload = tw.workload(spec)
    assert workload.name == spec
    assert_computes(workload, TABLE[spec])


def test_every_operator_is_tested():
    assert {parse_spec(spec).operator for spec in TABLE} == set(OPERATORS)


def test_a_convolution_has_a_pad_stage_only_if_it_pads():
    def stages(spec):
        return " ".join(tensor.name for tensor in tw.workload(spec).tensors)

    assert stages(f"conv2d:{IMAGE},f=5,kernel=3") == "X W conv"
    assert stages(f"conv2d_bn_relu:{IMAGE},f=5,kernel=3,pad=1") == (
        "X pad W conv bias bias_add scale bn_mul offset bn_add relu"
    )


@pytest.mark.parametrize(
    "typed",
    [
        " MatMul : M = 4 , N = 5 , K = 6 ",
        "matmul:k=6,m=4,n=5,",
        "matmul m=4 n=5 k=6",
        "matmul:m=4;n=5;k=6.0;dtype=Float32",
    ],
)
def test_a_spec_typed_in_any_way_gets_the_canonical_name(typed):
    assert tw.workload(typed).name == "matmul:m=4,n=5,k=6"


def test_a_spec_can_be_made_from_a_row_of_a_table():
    spec = make_spec("Row Sum", [(" Rows", 4), ("COLS", " 5 ")])
    workload = spec.workload("totals", constants=["X"])
    assert (str(spec), workload.name, workload.constants) == ("row_sum:rows=4,cols=5", "totals", (0,))


def test_a_workload_leads_back_to_its_spec_unless_it_only_borrows_the_name():
    dense = tw.Workload.from_json(tw.workload("dense:m=4,n=5,k=6", constants=["W"]).to_json())
    assert spec_of(dense).operator == "dense"
    assert spec_of(dense).parameters == {"m": 4, "n": 5, "k": 6, "activation": "none", "dtype": "float32"}
    assert spec_of(tw.Workload(dense.inputs, dense.outputs, "matmul:m=4,n=5,k=6")) is None
    assert spec_of(tw.Workload(dense.inputs, dense.outputs, "mine")) is None


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("matmull:m=1", "unknown operator 'matmull'; did you mean 'matmul'?"),
        ("", "the operators are matmul, batch_matmul"),
        ("matmul", "matmul needs m, n, k; write matmul:m=N,n=N,k=N[,dtype=float32]"),
        ("matmul:512,512,512", "expected name=value, not '512'"),
        ("softmax:row=3,cols=4", "no parameter 'row'; did you mean 'rows'?"),
        ("matmul:m=1,m=2", "m is given twice"),
        ("matmul:m=0,n=1,k=1", "m must be a whole number, 1 or more, not '0'"),
        ("matmul:m=1.5,n=1,k=1", "m must be a whole number"),
        ("matmul:m=1,n=1,k=1,dtype=half", "dtype must be one of float32"),
        ("dense:m=1,n=1,k=1,activation=swish", "one of none, relu, gelu"),
        ("layer_norm:rows=1,cols=1,eps=nan", "eps must be a number"),
        ("softmax:rows=1,cols=1,dtype=int8", "softmax takes floats"),
        (f"conv2d:{IMAGE},f=4,kernel=3,groups=4", "groups=4 must divide both the 6 channels and the 4 filters"),
        (f"conv2d:{IMAGE},f=4,kernel=10", "a window 10 wide does not fit an image 9 wide"),
        ("matmul:m=99999999999,n=99999999999,k=1", "larger than the limit"),
        pytest.param("matmul:" + "m=1," * 1000, "at most 1000 characters", id="long"),
    ],
)
def test_a_bad_spec_gets_one_line_with_a_way_out(spec, message):
    with pytest.raises(tw.InputError) as refused:
        tw.workload(spec)
    assert message in str(refused.value)
    assert "\n" not in str(refused.value)


def test_a_mangled_spec_gives_a_workload_or_one_clear_line():
    rng, refused = Random(0), 0
    for _ in range(1500):
        text = list(rng.choice(list(TABLE)))
        for _ in range(rng.randint(1, 3)):
            text[rng.randrange(len(text))] = rng.choice(["", "9" * 17, "²", "٣", *"0-=:,. \n\0'e"])
        try:
            tw.workload("".join(text))
        except tw.InputError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 1000
