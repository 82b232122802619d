"""Bad files, dynamic shapes and unsupported operators."""

import re

import numpy as np
import onnx.parser
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.kernels.frontends.onnx.graphs import GraphWriter, bert, loaded, planned, resnet
from tilewright.kernels.platform.cores import available_memory


def test_a_file_cut_anywhere_gets_a_clear_error(tmp_path):
    g = GraphWriter()
    whole = g.model(g.Add(g.input("x", [4]), g.weights(4)))
    del whole.opset_import[1:]
    data, path = whole.SerializeToString(), tmp_path / "model.onnx"
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(tw.InputError, match="truncated, or is not an ONNX model"):
            planned(path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(tw.InputError, match=r"cannot read .*nothing\.onnx: No such file"):
        tw.load_model(tmp_path / "nothing.onnx")


def test_external_data_is_read_and_its_loss_is_explained(tmp_path):
    g = GraphWriter()
    weights = g.weights(4, 300)
    path = g.save(
        tmp_path / "m.onnx", g.MatMul(g.input("x", [1, 4]), weights), save_as_external_data=True, location="w"
    )
    np.testing.assert_array_equal(planned(path).layers[0].constants[0], weights)

    (tmp_path / "w").write_bytes(b"\0" * 100)
    with pytest.raises(tw.InputError, match=r"external data|truncated"):
        planned(path)
    (tmp_path / "w").unlink()
    with pytest.raises(tw.InputError, match="keeps its weights in w, which is missing"):
        planned(path)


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
    g = GraphWriter()
    g.input("x", [1, 2, 3, 4])
    with pytest.raises(tw.InputError, match=message):
        planned(g.model(write(g)))


@pytest.mark.parametrize("shapes", [{"batch": 2, "sequence": 5}, {"ids": (2, 5)}, {"mask": [2, 5], "batch": 2}])
def test_dynamic_shapes_are_fixed_by_dimension_or_by_input(shapes):
    assert [x.shape for x, _ in planned(bert(layers=0), shapes).inputs] == [(2, 5), (2, 5)]


@pytest.mark.parametrize(
    ("model", "shapes", "message"),
    [
        (bert(0), {}, "the shape of ids, mask is dynamic: fix it with --shape batch=N,sequence=N"),
        (bert(0), {"batch": 1}, "--shape sequence=N,"),
        (resnet(batch=None), {}, "--shape image=Nx3x18x22"),
        (bert(0), {"seq": 4}, "seq=4 fixes nothing: the dynamic dimensions are batch, sequence, and the inputs are"),
        (bert(0), {"batch": -1}, "batch must be a whole number"),
        (bert(0), {"batch": 1, "ids": (2, 5)}, "ids has the shape 1x5, so it cannot be 2x5"),
        (resnet(), {"image": (1, 3, 18)}, "image has the shape 1x3x18x22, so it cannot be 1x3x18"),
    ],
    ids=range(7),
)
def test_a_wrong_or_missing_shape_says_what_to_write(model, shapes, message):
    with pytest.raises(tw.InputError, match=re.escape(message)):
        planned(model, shapes)


def test_all_unsupported_operators_are_listed_and_the_layers_between_them_remain(tmp_path):
    g = GraphWriter()
    x = g.Det(g.Conv(g.input("x", [1, 2, 4, 4]), g.weights(3, 2, 1, 1)))
    x = g.Mystery(g.Relu(x), domain="com.example")
    complex_ = g.Identity(g.input("z", [2], "complex64"))
    varying = g.Reshape("x", g.Squeeze(g.input("table", [1, 2], "int64")))
    path = g.save(tmp_path / "m.onnx", g.Det(g.Tanh(x)), complex_, varying)

    with pytest.raises(tw.InputError) as error:
        tw.load_model(path)

    assert (
        "unsupported operators: Det (2 nodes), Identity with complex64 tensors, Reshape with a shape or a setting that "
        "depends on data, com.example.Mystery, the complex64 input z, which hide the shapes of 1 more node."
    ) in str(error.value)
    assert {"Conv", "Relu"} <= {layer.workload.name.partition("(")[0] for layer in planned(path).layers}


@pytest.mark.parametrize(
    ("opset", "message"),
    [(6, r"opset 6: raise it to 7 or later with onnx\.version_converter"), (99, "opset 99, and"), (2**40, "damaged")],
)
def test_an_ancient_or_absurd_opset_is_refused(tmp_path, opset, message):
    g = GraphWriter(opset)
    onnx.save_model(g.model(g.Add(g.input("x", [1]), "x")), tmp_path / "m.onnx")
    with pytest.raises(tw.InputError, match=message):
        planned(tmp_path / "m.onnx")


@pytest.mark.parametrize("name", [b"Relu", b"image", b"batch"])
def test_a_name_that_is_not_text_is_damage(tmp_path, name):
    g = GraphWriter()
    path = g.save(tmp_path / "m.onnx", g.Relu(g.input("image", ["batch"])))
    path.write_bytes(path.read_bytes().replace(name, b"\xff" + name[1:]))
    with pytest.raises(tw.InputError, match="a name in it is not UTF-8"):
        planned(path)


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (path := tmp_path / "m.onnx").open("wb") as file:
        file.truncate(3 << 30)  # a hole, which takes no room
    with pytest.raises(tw.InputError, match=r"has 3\.0 GiB, and an ONNX file can have 2"):
        planned(path)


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
    g = GraphWriter()
    g.input("x", [1])
    with pytest.raises(tw.InputError, match=r"of shape \[16777216, 16777216\], needs .* GiB"):
        planned(g.model(write(g)))


def test_a_model_with_a_string_input_does_not_run_even_if_it_never_reads_it(tmp_path):
    g = GraphWriter()
    g.input("text", [2], "object")
    with pytest.raises(tw.InputError, match="the string input text"):
        tw.load_model(g.save(tmp_path / "m.onnx", g.Relu(g.input("x", [2]))))


def cached_as_hugging_face_does(tmp_path):
    g = GraphWriter()
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshot").mkdir()
    g.save(blobs / "1a", g.Add(g.input("x", [300]), np.float32(range(300))), save_as_external_data=True, location="w")
    (blobs / "w").rename(blobs / "2b")
    (snapshot / "m.onnx").symlink_to("../blobs/1a")
    (snapshot / "w").symlink_to("../blobs/2b")
    return snapshot / "m.onnx"


def test_external_data_may_be_a_link_to_where_the_model_itself_lies(tmp_path):
    assert loaded(cached_as_hugging_face_does(tmp_path))(np.ones(300, "float32"))[-1] == 300


@pytest.mark.parametrize("location", ["../private", "link", "{}/private"])
def test_a_model_reads_no_file_outside_of_its_folder(tmp_path, location):
    model = onnx.load(cached_as_hugging_face_does(tmp_path), load_external_data=False)
    (tmp_path / "private").write_bytes(bytes(1200))
    (tmp_path / "snapshot/link").symlink_to("../private")
    model.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    (tmp_path / "snapshot/other.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(tw.InputError, match="outside of"):
        loaded(tmp_path / "snapshot/other.onnx")


def test_bytes_cannot_bring_external_data(tmp_path):
    with pytest.raises(tw.InputError, match="load it by its path"):
        loaded(cached_as_hugging_face_does(tmp_path).read_bytes())


def test_a_model_over_2_gib_may_have_functions(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "own": 1]>
        g (float[4] x) => (float[4] y) <int64 row = {7}> { picked = Gather(table, row)  y = own.Plus(x, picked) }
        <domain: "own", opset_import: ["": 17]> Plus (a, b) => (c) { c = Add(a, b) }""")
    table = model.graph.initializer.add(name="table", data_type=1, dims=[2**27 + 1, 4], data_location=1)
    table.external_data.add(key="location", value="w")
    with (tmp_path / "w").open("wb") as file:
        file.write(np.arange(32, dtype="float32").tobytes())
        file.truncate(2**31 + 16)  # a hole, which takes no room
    (tmp_path / "m.onnx").write_bytes(model.SerializeToString())
    if available_memory() < 2**32:
        pytest.skip("a tensor larger than the memory is refused")

    assert loaded(tmp_path / "m.onnx")(np.ones(4, "float32")).tolist() == [29, 30, 31, 32]


def test_a_function_keeps_its_own_opset_and_takes_attributes():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "own": 1]>
        g (float[1, 2, 2] x) => (float[1, 2, 2] y) { y = own.Spread<from = 1>(x) }
        <domain: "own", opset_import: ["": 11]> Spread <from> (a) => (b) { b = Softmax<axis: int = @from>(a) }""")
    assert loaded(model)(np.zeros((1, 2, 2), "float32")).ravel().tolist() == [0.25] * 4


def test_a_function_that_calls_itself_is_refused():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 17, "own": 1]>
        g (float[2] x) => (float[2] y) { y = own.Again(x) }
        <domain: "own", opset_import: ["own": 1]> Again (a) => (b) { b = own.Again(a) }""")
    with pytest.raises(tw.InputError, match="call themselves"):
        loaded(model)


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_initializer_is_a_constant(indices):
    g = GraphWriter()
    model = g.model(g.Add(g.input("x", [2, 3]), "w"))
    values, places = numpy_helper.from_array(np.float32([7, 9]), "w"), numpy_helper.from_array(np.int64(indices))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, places, [2, 3]))
    assert loaded(model)(np.ones((2, 3), "float32")).tolist() == [[1, 8, 1], [1, 1, 10]]


def test_the_name_of_an_input_means_nothing():
    g = GraphWriter()
    model = loaded(g.model(g.MatMul(g.input("mul", [1, 2]), g.input("out", [2, 1]))))
    assert model(mul=np.float32([[1, 2]]), out=np.float32([[3], [4]])).tolist() == [[11]]
