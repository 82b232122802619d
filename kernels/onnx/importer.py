"""From an ONNX graph to values: infers shapes, folds constants, converts the rest and notes what it cannot."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.dtypes import BOOL, DTYPES
from tilewright.kernels.onnx import reading
from tilewright.kernels.onnx.operators import CONVERTERS
from tilewright.kernels.onnx.operators.node import Node, Unsupported
from tilewright.kernels.onnx.shapes import Shapes, declared_dimensions, fixed_inputs, resolved
from tilewright.kernels.onnx.values import Origin, Shape, Value, constant, in_order
from tilewright.kernels.platform.cores import available_memory

# isort: split
import onnx  # after `reading`, which says how to install it
from onnx import helper, numpy_helper

OF_SHAPES = ("Shape", "Size")  # constants, once the shapes are fixed
_RANDOM = ("Random", "Bernoulli", "Multinomial", "Dropout")
# ONNX's evaluator gets these wrong in old opsets, so they are kernels even if they read only constants.
_MISEVALUATED = ("BatchNormalization", "LogSoftmax", "Softmax")
_LARGEST_SETTING = 256  # elements of a constant that shape inference gets to see
_MALFORMED = (ValueError, MemoryError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


@dataclass(frozen=True)
class Graph:
    inputs: dict[str, Value]
    outputs: list[tuple[str, Value]]  # with unsupported operators, also what those read
    unsupported: Counter[str]  # nodes, by operator and reason
    skipped: int  # nodes whose shapes are unknown, as they follow an unsupported one


def import_graph(model: onnx.ModelProto, shapes: Shapes) -> Graph:
    importer = _Importer(model, shapes)
    for node in importer.nodes:
        origin = Origin(node.op_type, node.name or node.output[0])
        try:
            importer.add(node, origin)
        except _MALFORMED as error:
            raise InputError(f"the {origin.operator} node {origin.node}: {reading.first_line(error)}") from None
    found = [(each.name, importer.find(each.name)) for each in model.graph.output]
    outputs = [(name, value) for name, value in (*found, *importer.stranded.items()) if value is not None]
    return Graph(importer.inputs, outputs, importer.unsupported, importer.skipped)


class _Importer:
    def __init__(self, model: onnx.ModelProto, shapes: Shapes) -> None:
        graph = model.graph
        self.opsets, self.nodes = reading.opsets_of(model), _needed_nodes(graph)
        self.opset_imports = [helper.make_opsetid(*each) for each in self.opsets.items()]
        self.declared = {each.name: each.type for each in (*graph.value_info, *graph.output, *graph.input)}
        self.readers = Counter(name for node in self.nodes for name in _names_read(node))
        self.readers.update(each.name for each in graph.output)
        fixed, self.sizes = fixed_inputs(graph, shapes)
        self.inputs = {name: Value("input", name, shape, _dtype(self.declared[name])) for name, shape in fixed.items()}
        self.values: dict[str, Value | None] = {**self.inputs}  # None where the shape is unknown
        self.values |= {t.name: constant(_array(t)) for t in graph.initializer if t.name in self.readers}
        self.unsupported: Counter[str] = Counter()
        self.stranded: dict[str, Value] = {}
        self.skipped = 0
        self.memory = available_memory()
        for name, value in self.inputs.items():
            if not value.dtype:
                raise InputError(f"the input {name} is not a tensor of a known type: export the model with tensors")
            if value.dtype == "object":
                self.unsupported[f"the string input {name}"] += 1
            self._check_size(name, value.shape, value.dtype)

    def find(self, name: str) -> Value | None:
        if name not in self.values:
            raise InputError(f"{name} is read before any node computes it: export the model again")
        return self.values[name]

    def add(self, node: onnx.NodeProto, origin: Origin) -> None:
        domain, schema = reading.domain_of(node), self._schema(node)
        read = {name: self.find(name) for name in _names_read(node)}
        known = {name: value for name, value in read.items() if value is not None}
        complete = len(known) == len(read)
        if schema and complete and (folded := self._folded(schema, node, known)) is not None:
            self.values |= dict(zip(node.output, map(constant, folded), strict=False))
            return
        types = self._inferred(schema, node, known) if schema and complete else {}
        if domain or not schema or node.op_type not in (*CONVERTERS, *OF_SHAPES):
            self.unsupported[f"{domain}.{node.op_type}".lstrip(".")] += 1
        elif not complete:
            self.skipped += 1
        else:
            try:
                return self._convert(node, origin, schema, types)
            except Unsupported as reason:
                self.unsupported[f"{node.op_type} with {reason}"] += 1
        self.stranded |= known
        self.values |= {name: self._stand_in(name, types.get(name)) for name in node.output}

    def _schema(self, node: onnx.NodeProto) -> Any:
        domain = reading.domain_of(node)
        with suppress(onnx.defs.SchemaError, KeyError):
            return onnx.defs.get_schema(node.op_type, self.opsets[domain], domain)
        return None

    def _folded(self, schema: Any, node: onnx.NodeProto, known: dict[str, Value]) -> Sequence[Any] | None:
        """The outputs, if they are the same in every call."""
        given = _attributes(node.attribute)
        if node.op_type == "Constant" and isinstance(given.get("value"), np.ndarray):
            return [given["value"]]
        if node.op_type in OF_SHAPES and len(known) == 1:
            self._inferred(schema, node, known)  # which checks the attributes
            (x,) = known.values()
            part = x.shape[given.get("start") : given.get("end")]
            return [np.array(part if node.op_type == "Shape" else x.size, np.int64)]
        if node.op_type.startswith(_RANDOM + _MISEVALUATED) or any(value.array is None for value in known.values()):
            return None
        with suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            self._inferred(schema, node, known)  # which refuses a result that would fill the memory
        from onnx.reference import ReferenceEvaluator  # slow to import, and many models have nothing to fold

        names = [name for name in node.output if name]
        inputs, outputs = ([helper.make_empty_tensor_value_info(name) for name in each] for each in (known, names))
        try:
            with np.errstate(all="ignore"):
                evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets=self.opsets)
                results = dict(zip(names, evaluator.run(None, {n: v.array for n, v in known.items()}), strict=True))
        except Exception:  # it raises anything; inference and the converter say what is wrong with the node
            return None
        arrays = [results.get(name, np.empty(0)) for name in node.output]
        return arrays if all(map(_is_numeric, arrays)) else None

    def _inferred(self, schema: Any, node: onnx.NodeProto, known: dict[str, Value]) -> dict[str, onnx.TypeProto]:
        types = {
            name: helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), value.shape)
            for name, value in known.items()
        }
        small = {name: value.array for name, value in known.items() if value.size <= _LARGEST_SETTING}
        if node.op_type == "Pad":  # its inference reads the axes as int64 only, though int32 is allowed
            small |= {name: axes.astype(np.int64) for name in node.input[3:] if (axes := small.get(name)) is not None}
        data = {name: numpy_helper.from_array(array, name) for name, array in small.items() if array is not None}
        outputs = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=self.opset_imports)
        for name, kind in outputs.items():
            self._check_size(name, self._shape(kind) or (), _dtype(kind) or "uint8")
        return outputs

    def _check_size(self, name: str, shape: Shape, dtype: str) -> None:
        if (size := prod(shape) * np.dtype(dtype).itemsize) > self.memory:
            raise InputError(
                f"{name}, of shape {list(shape)}, needs {size / 2**30:.3g} GiB and {self.memory / 2**30:.3g} GiB "
                "of memory are available: use smaller shapes"
            )

    def _convert(self, node: onnx.NodeProto, origin: Origin, schema: Any, types: dict[str, onnx.TypeProto]) -> None:
        inputs = [self.values[name] if name else None for name in node.input]
        operands = [value for value in inputs if value is not None]
        dtype = _dtype(types.get(node.output[0])) or operands[0].dtype
        if strange := sorted({dtype, *(value.dtype for value in operands)} - {*DTYPES, BOOL}):
            raise Unsupported(f"{strange[0]} tensors")
        shapes = [self._shape(types.get(name)) for name in node.output]
        empty_data = operands[0].size == 0 and node.op_type != "Concat"
        if empty_data or any(0 in shape for shape in shapes if shape):
            raise Unsupported("empty tensors")
        defaults = [each.default_value for each in schema.attributes.values() if each.default_value.name]
        attributes = _attributes([*defaults, *node.attribute])
        given = Node(origin, self.opsets[""], inputs, attributes, shapes, dtype, self.readers[node.input[0]] == 1)
        converted = CONVERTERS[node.op_type](given)
        results = [converted] if isinstance(converted, Value) else converted
        if any(name in self.readers for name in node.output[len(results) :]):
            raise Unsupported("its optional outputs")
        for value in in_order(results, lambda value: value.origin is None and bool(value.operands)):
            value.origin = given.origin
        self.values |= dict(zip(node.output, results, strict=False))

    def _shape(self, kind: onnx.TypeProto | None) -> Shape | None:
        return None if kind is None else resolved(declared_dimensions(kind), self.sizes)

    def _stand_in(self, name: str, inferred: onnx.TypeProto | None) -> Value | None:
        """What an unsupported node would give, so that the nodes after it can be tuned."""
        for kind in (inferred, self.declared.get(name)):
            if (shape := self._shape(kind)) is not None and _dtype(kind):
                return Value("input", name, shape, _dtype(kind))
        return None


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from the graph around them."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        yield from (name for inner in graph.node for name in _names_read(inner) if name not in own)


def _needed_nodes(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    needed, nodes = {each.name for each in graph.output}, []
    for node in reversed(graph.node):
        if not needed.isdisjoint(node.output):
            needed.update(_names_read(node))
            nodes.append(node)
    return nodes[::-1]


def _dtype(kind: onnx.TypeProto | None) -> str:
    """Empty if it is unknown."""
    with suppress(KeyError):
        return helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type).name if kind else ""
    return ""


def _is_numeric(result: object) -> bool:
    return isinstance(result, np.ndarray | np.generic) and result.dtype.kind not in "OSU"


def _array(tensor: onnx.TensorProto) -> Any:
    try:
        return numpy_helper.to_array(tensor)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(
            f"the data of {tensor.name or 'a constant'} is truncated or damaged ({reading.first_line(error)}): "
            "download or export the model again"
        ) from None


def _attributes(attributes: Sequence[onnx.AttributeProto]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return _array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {each.name: plain(helper.get_attribute_value(each)) for each in attributes}
