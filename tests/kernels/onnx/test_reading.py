"""Bad files, dynamic shapes and unsupported operators."""

import re

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.kernels.onnx.graphs import Graph, bert, resnet
from tilewright.kernels.onnx.network import network_of, read_network


def test_a_file_cut_anywhere_gets_a_clear_error(tmp_path):
    g = Graph()
    whole = g.model(g.Add(g.input("x", [4]), g.weights(4)))
    del whole.opset_import[1:]
    data, path = whole.SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(tw.InputError, match="truncated, or is not an ONNX model"):
            read_network(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tw.InputError, match=r"cannot read .*nothing\.onnx: No such file"):
        tw.load_model(tmp_path / "nothing.onnx")


def test_external_data_is_read_and_its_loss_is_explained(tmp_path):
    g = Graph()
    weights = g.weights(4, 300)
    path = g.save(
        tmp_path / "m.onnx", g.MatMul(g.input("x", [1, 4]), weights), save_as_external_data=True, location="w"
    )
    np.testing.assert_array_equal(read_network(path).layers[0].constants[0], weights)

    (tmp_path / "w").write_bytes(b"\0" * 100)
    with pytest.raises(tw.InputError, match=r"external data|truncated"):
        read_network(path)
    (tmp_path / "w").unlink()
    with pytest.raises(tw.InputError, match="keeps its weights in w, which is missing"):
        read_network(path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda g: g.Add("x", g.weights(5)), "the Add node Add0_0: .*Incompatible"),
        (lambda g: g.Reshape("x", [7]), "the Reshape node"),
        (lambda g: g.Relu("nowhere"), "nowhere is read before any node computes it"),
        (lambda g: g.Gather("x", [9]), "an index lies outside the 1 entries"),
        (lambda g: g.GatherElements("x", [0]), r"indices of shape \[1\] do not fit"),
        (lambda g: g.GatherElements("x", np.zeros((2, 1, 1, 1), "int64"), axis=1), "do not fit"),
        (lambda g: g.Slice("x", [[0]], [[1]]), "the Slice node.*starts"),
        (lambda g: g.Conv("x", g.weights(2, 5, 1, 1)), "the Conv node"),
        (lambda g: g.Conv("x", g.weights(2, 2, 1, 1), group=0), "the Conv node"),
        (lambda g: g.Add("x", g.Constant(value=["a"])), "the Constant node.*value"),
        (lambda g: g.Shape("x", start=1.5), "the Shape node.*start"),
        (lambda g: g.Softmax("x", axis=4), "the Softmax node"),
        (lambda g: g.Relu("x", slope=2.0), "the Relu node.*slope"),
    ],
)
def test_a_malformed_node_is_named(write, message):
    g = Graph()
    g.input("x", [1, 2, 3, 4])
    with pytest.raises(tw.InputError, match=message):
        network_of(g.model(write(g)), {})


@pytest.mark.parametrize("shapes", [{"batch": 2, "sequence": 5}, {"ids": (2, 5)}, {"mask": [2, 5], "batch": 2}])
def test_dynamic_shapes_are_fixed_by_dimension_or_by_input(shapes):
    assert [x.shape for x in network_of(bert(layers=0), shapes).inputs.values()] == [(2, 5), (2, 5)]


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        (bert(0), {}, "the shape of ids, mask is dynamic: fix it with --shape batch=N,sequence=N"),
        (bert(0), {"batch": 1}, "--shape sequence=N "),
        (resnet(batch=None), {}, "--shape image=Nx3x18x22"),
        (bert(0), {"seq": 4}, "seq=4 fixes nothing: the dynamic dimensions are batch, sequence, and the inputs are"),
        (bert(0), {"batch": 0}, "batch must be a whole number of at least 1"),
        (bert(0), {"batch": 1, "ids": (2, 5)}, "ids has the shape 1x5, so it cannot be 2x5"),
        (resnet(), {"image": (1, 3, 18)}, "image has the shape 1x3x18x22, so it cannot be 1x3x18"),
    ],
    ids=range(7),
)
def test_a_wrong_or_missing_shape_says_what_to_write(model, shapes, message):
    with pytest.raises(tw.InputError, match=re.escape(message)):
        network_of(model, shapes)


def test_all_unsupported_operators_are_listed_and_the_layers_between_them_remain(tmp_path):
    g = Graph()
    x = g.LRN(g.Conv(g.input("x", [1, 2, 4, 4]), g.weights(3, 2, 1, 1)), size=3)
    x = g.Mystery(g.Relu(g.LRN(x, size=3)), domain="com.example")
    half = g.Neg(g.input("half", [2], "float16"))
    varying = g.Reshape("x", g.input("shape", [2], "int64"))
    path = g.save(tmp_path / "m.onnx", g.Hardmax(g.Tanh(x)), half, varying)

    with pytest.raises(tw.InputError) as error:
        tw.load_model(path)

    assert (
        "unsupported operators: Hardmax, LRN (2 nodes), Neg with float16 tensors, Reshape with a shape that depends on "
        "the model's inputs, com.example.Mystery, which hide the shapes of 1 more node."
    ) in str(error.value)
    assert {"Conv", "Relu"} <= {layer.workload.name.partition("(")[0] for layer in read_network(path).layers}


@pytest.mark.parametrize(
    ("opset", "message"), [(6, r"opset 6: raise it to 7 or later with onnx\.version_converter"), (2**40, "damaged")]
)
def test_an_ancient_or_absurd_opset_is_refused(tmp_path, opset, message):
    g = Graph(opset)
    onnx.save_model(g.model(g.Relu(g.input("x", [1]))), tmp_path / "m.onnx")
    with pytest.raises(tw.InputError, match=message):
        read_network(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", [b"Relu", b"image", b"batch"])
def test_a_name_that_is_not_text_is_damage(tmp_path, name):
    g = Graph()
    path = g.save(tmp_path / "m.onnx", g.Relu(g.input("image", ["batch"])))
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(tw.InputError, match="a name in it is not UTF-8"):
        read_network(path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "m.onnx").open("wb") as file:
        file.truncate(3 << 30)  # a hole, which takes no room
    with pytest.raises(tw.InputError, match=r"has 3\.0 GiB, and an ONNX file can have 2"):
        read_network(path)


@pytest.mark.parametrize(
    "write",
    [
        lambda g: g.Relu(g.input("huge", [2**24, 2**24])),
        lambda g: g.Expand("x", [2**24, 2**24]),
        lambda g: g.Add("x", g.ConstantOfShape([2**24, 2**24])),
    ],
    ids=["input", "computed", "folded"],
)
def test_a_tensor_larger_than_the_memory_is_refused(write):
    g = Graph()
    g.input("x", [1])
    with pytest.raises(tw.InputError, match=r"of shape \[16777216, 16777216\], needs .* GiB"):
        network_of(g.model(write(g)), {})


def test_a_model_with_a_string_input_does_not_run_even_if_it_never_reads_it(tmp_path):
    g = Graph()
    g.input("text", [2], "object")
    with pytest.raises(tw.InputError, match="the string input text"):
        tw.load_model(g.save(tmp_path / "m.onnx", g.Relu(g.input("x", [2]))))
