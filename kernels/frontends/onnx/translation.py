"""Walks a model's nodes, functions and branches, has each node converted, and notes what cannot be."""

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.errors import DefinitionError, InputError
from tilewright.kernels.expr.dtypes import DTYPES, computed_in
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.frontends.onnx import reading
from tilewright.kernels.frontends.onnx.halves import Halves
from tilewright.kernels.frontends.onnx.operators import CONVERTERS
from tilewright.kernels.frontends.onnx.operators.decoding import NONSTANDARD
from tilewright.kernels.frontends.onnx.operators.node import Node, Unsupported, Value
from tilewright.kernels.graph.graph import DataDependent, Origin, TensorGraph
from tilewright.kernels.graph.guards import CallNeeded
from tilewright.kernels.graph.structure import is_symbolic
from tilewright.kernels.index.affine import Affine, affine
from tilewright.kernels.platform.cores import available_memory
from tilewright.kernels.runtime.arrays import Array

# isort: split
import onnx  # after `reading`, which says how to install it
from onnx import helper

_DEEPEST = 64  # functions and branches inside each other
_MALFORMED = (ValueError, MemoryError, onnx.checker.ValidationError, onnx.shape_inference.InferenceError)
_ANY_TYPE = ("Constant", "GatherBlockQuantized", "Shape", "Size")
# ONNX's evaluator gets many operators wrong, so it sees constants only where no kernel could give another answer:
# of operators that have no converter, and of types that no kernel has.
_EVALUATED = ("Compress", "Det", "MelWeightMatrix", "NonZero", "Unique")
_EVALUATED_TYPES = ("Cast", "CastLike", "Concat", "DequantizeLinear", "Gather", "Identity", "Reshape", "Transpose")


class _Body(NamedTuple):
    """Where a node stands: in the model's graph, a branch or a function."""

    values: MutableMapping[str, Value | None]  # None for what follows a node that could not be translated
    opsets: Mapping[str, int]
    attributes: Mapping[str, onnx.AttributeProto]  # of the node that calls the function
    omitted: frozenset[str] = frozenset()  # the function's inputs that the node leaves out
    origin: Origin | None = None  # inside a function that ONNX defines: the model's own node
    depth: int = 0


def translate(model: onnx.ModelProto, weights: Mapping[str, Array], graph: TensorGraph) -> None:
    translator = _Translator(model, graph)
    values: dict[str, Value | None] = {name: graph.constant(array) for name, array in weights.items()}
    graph.add(graph.constants)
    names = [each.name for each in model.graph.output]
    body = _Body(values | {tensor.name: tensor for tensor in graph.inputs}, reading.opsets_of(model), {})
    results = translator.run(model.graph.node, names, body)
    translator.unsupported.update(
        f"the sequence {n}" for n, x in zip(names, results, strict=True) if isinstance(x, list)
    )
    # What the nodes that are left out read counts as an output, so that the layers before them can still be tuned.
    for name, value in (*zip(names, results, strict=True), *translator.stranded.items()):
        if isinstance(value, Tensor) and value.dtype in DTYPES:
            graph.outputs.append((name, value))
        elif isinstance(value, Tensor) and name in names and not translator.unsupported:
            translator.unsupported[f"the {value.dtype} output {name}"] += 1
    if translator.unsupported:
        count = translator.skipped
        hidden = f", which hide the shapes of {count} more node{'s' * (count > 1)}" if count else ""
        graph.gaps = f"unsupported operators: {_listed(translator.unsupported)}{hidden}"
    graph.postponed = _listed(translator.postponed)


def _listed(nodes: Counter[str]) -> str:
    return ", ".join(name if count == 1 else f"{name} ({count} nodes)" for name, count in sorted(nodes.items()))


class _Translator:
    def __init__(self, model: onnx.ModelProto, graph: TensorGraph) -> None:
        self.graph, self.memory = graph, available_memory()
        self.functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.declared = {each.name: each.type for each in (*model.graph.value_info, *model.graph.output)}
        self.unsupported, self.postponed = Counter[str](), Counter[str]()  # nodes, by operator and reason
        self.skipped = 0  # nodes whose shapes are unknown, as they follow one of those
        self.halves = Halves(graph)
        self.stranded: dict[str, Value] = {}
        self.extents: dict[str, Affine] = {size.name: affine(size) for size in graph.guards.examples}
        for tensor in graph.inputs:
            self._check_size(tensor.name, tensor)
            if tensor.dtype not in DTYPES:
                self.unsupported[f"the {tensor.dtype.replace('object', 'string')} input {tensor.name}"] += 1

    def run(self, nodes: Sequence[onnx.NodeProto], results: Sequence[str], body: _Body) -> list[Value | None]:
        if body.depth > _DEEPEST:
            raise InputError(f"its functions and branches lie more than {_DEEPEST} deep, or call themselves")
        needed, chosen = set(results), []
        for node in reversed(nodes):
            if not needed.isdisjoint(filter(None, node.output)):
                needed.update(_names_read(node))
                chosen.append(node)
        for node in reversed(chosen):
            node = _as_called(node, body)
            wanted = [name in needed and bool(name) for name in node.output]
            values = self._outputs(node, wanted, body)
            body.values.update(zip(node.output, values, strict=False))
        return [_find(body, name) if name else None for name in results]

    def _outputs(self, node: onnx.NodeProto, wanted: list[bool], body: _Body) -> Sequence[Value | None]:
        inputs = [_find(body, name) if name else None for name in node.input]
        if function := self.functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, wanted, body)
        read = {name: _find(body, name) for name in _names_read(node) if name not in body.omitted}
        known = {name: value for name, value in read.items() if value is not None}
        domain, schema, types = reading.domain_of(node), _schema(node, body.opsets), dict[str, onnx.TypeProto]()
        operator, complete = f"{domain}.{node.op_type}".lstrip("."), len(known) == len(read)
        origin = body.origin or Origin(node.op_type, node.name or node.output[0])
        defined = operator in CONVERTERS or (schema and not domain and _is_function(schema))
        try:
            # PyTorch exports the signal of an STFT without its last dimension, which inference would refuse.
            if complete and schema and operator != "STFT" and not any(each.HasField("g") for each in node.attribute):
                types = self._inferred(schema, node, known, body)
            if complete and (arrays := self._evaluated(node, known, types, body)) is not None:
                return self._added(list(map(self.graph.constant, arrays)), node, origin)
            if not defined or (not domain and not schema and operator not in NONSTANDARD):
                raise Unsupported
            if complete:
                return self._converted(node, inputs, wanted, schema, types, body._replace(origin=origin))
            self.skipped += 1
        except (Unsupported, CallNeeded, *_MALFORMED) as error:
            if body.origin and isinstance(error, Unsupported) and not str(error):
                raise Unsupported(f"{operator} in its definition") from None
            if body.origin or isinstance(error, _Named):
                raise
            if not isinstance(error, Unsupported | CallNeeded):
                raise _Named(f"the {origin.operator} node {origin.node}: {reading.first_line(error)}") from None
            notes = self.unsupported if isinstance(error, Unsupported) else self.postponed
            notes[f"{operator} with {error}" if str(error) else operator] += 1
        self.stranded |= known
        return [self._stand_in(name, types.get(name), body) for name in node.output]

    def _converted(
        self,
        node: onnx.NodeProto,
        inputs: list[Value | None],
        wanted: list[bool],
        schema: Any,
        types: Mapping[str, onnx.TypeProto],
        body: _Body,
    ) -> Sequence[Value | None]:
        assert body.origin is not None
        dtypes = [reading.dtype_of(types.get(name)) for name in node.output]
        used = {*filter(None, dtypes), *(x.dtype for x in inputs if isinstance(x, Tensor))}
        if (strange := sorted(used - DTYPES.keys())) and node.op_type not in _ANY_TYPE:
            raise Unsupported(f"{strange[0].replace('object', 'string')} tensors")
        defaults = [each.default_value for each in (schema.attributes.values() if schema else ())]
        attributes = {each.name: each for each in (*defaults, *node.attribute) if each.name}
        widens, inputs = self.halves.operands(node.op_type, inputs, dtypes[0])
        self.graph.add((x for x in inputs if isinstance(x, Tensor)), body.origin)

        def typed(outputs: Sequence[Value | None]) -> list[Any]:
            pairs = zip(outputs, dtypes, strict=False)
            results = [self.halves.result(x, dtype, widens) if isinstance(x, Tensor) else x for x, dtype in pairs]
            return self._added(results, node, body.origin)

        if (converter := CONVERTERS.get(f"{reading.domain_of(node)}.{node.op_type}".lstrip("."))) is None:
            function = _definition(schema, node, [_type_of(x, self.extents) for x in inputs], body.opsets[""])
            return typed(self._call(function, node, inputs, wanted, body, attributes))

        def attempt(values: Sequence[Value | None]) -> list[Value]:
            plain = {name: _plain(each) for name, each in attributes.items()}
            opset, branch = body.opsets[reading.domain_of(node)], partial(self._branch, outer=body)
            dtype = computed_in(dtypes[0]) if widens and dtypes[0] else dtypes[0]
            results = converter(Node(self.graph, node.op_type, opset, values, plain, dtype, wanted, branch))
            outputs = results if isinstance(results, tuple) else (results,)
            if any(wanted[len(outputs) :]):
                raise Unsupported("its optional outputs")
            return typed(outputs)

        try:
            # What cannot be shown to be right at every size may be at plainer ones, or else at these.
            for view in (self.graph.at_plain_sizes, self.graph.at_fixed_sizes) if self.graph.guards.examples else ():
                with suppress(DefinitionError):
                    return attempt(inputs)
                inputs = [view(x) if isinstance(x, Tensor) else x for x in inputs]
            return attempt(inputs)
        except DataDependent:
            raise Unsupported("a shape or a setting that depends on data") from None

    def _added(self, values: list[Any], node: onnx.NodeProto, origin: Origin | None) -> list[Any]:
        for name, value in zip(node.output, values, strict=False):
            tensors = value if isinstance(value, list) else [value]
            for tensor in self.graph.add(filter(None, tensors), origin):
                self._check_size(name, tensor)
        return values

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        wanted: Sequence[bool],
        outer: _Body,
        attributes: Mapping[str, onnx.AttributeProto] | None = None,
    ) -> list[Value | None]:
        """A function keeps its own opsets, so its nodes mean what they were written to mean."""
        given = {name: value for name, passed, value in zip(function.input, node.input, inputs, strict=False) if passed}
        attributes = attributes or {each.name: each for each in (*function.attribute_proto, *node.attribute)}
        opsets, omitted = {**outer.opsets, **reading.opsets_of(function)}, frozenset(function.input) - given.keys()
        results = [name if want else "" for name, want in zip(function.output, wanted, strict=False)]
        return self.run(
            function.node, results, _Body(given, opsets, attributes, omitted, outer.origin, outer.depth + 1)
        )

    def _branch(self, graph: onnx.GraphProto, arguments: Sequence[Value], outer: _Body) -> list[Value]:
        arrays = {each.name: reading.array_of(each) for each in graph.initializer}
        arrays |= {each.values.name: reading.array_of(each) for each in graph.sparse_initializer}
        own: dict[str, Value | None] = {name: self.graph.constant(array) for name, array in arrays.items()}
        own |= zip((each.name for each in graph.input), arguments, strict=False)
        self.graph.add((x for x in own.values() if isinstance(x, Tensor)), outer.origin)
        body = outer._replace(values=ChainMap(own, outer.values), depth=outer.depth + 1)
        results = self.run(graph.node, [each.name for each in graph.output], body)
        return [value for value in results if value is not None]

    def _inferred(self, schema: Any, node: onnx.NodeProto, known: Mapping[str, Value], body: _Body) -> dict[str, Any]:
        """The types of the outputs. ONNX's inference also checks the node's attributes, types and ranks."""
        types = {name: _type_of(value, self.extents) for name, value in known.items()}
        opsets = [helper.make_opsetid(*each) for each in body.opsets.items()]
        return onnx.shape_inference.infer_node_outputs(schema, node, types, opset_imports=opsets)

    def _evaluated(
        self, node: onnx.NodeProto, known: Mapping[str, Value], types: Mapping[str, onnx.TypeProto], body: _Body
    ) -> list[Array] | None:
        tensors = {name: x for name, x in known.items() if isinstance(x, Tensor)}
        strange = {*(x.dtype for x in tensors.values()), *map(reading.dtype_of, types.values())} - {"", *DTYPES}
        if node.op_type not in (_EVALUATED_TYPES if strange else _EVALUATED) or not types or "object" in strange:
            return None
        arrays = {name: self.graph.value_if_constant(x) for name, x in tensors.items()}
        if len(arrays) < len(known) or any(array is None for array in arrays.values()):
            return None
        from onnx.reference import ReferenceEvaluator  # slow to import, and few models need it

        inputs, outputs = ([helper.make_empty_tensor_value_info(n) for n in each] for each in (known, node.output))
        with suppress(Exception), np.errstate(all="ignore"):  # it raises anything, and then the node is unsupported
            evaluator = ReferenceEvaluator(helper.make_graph([node], "fold", inputs, outputs), opsets=dict(body.opsets))
            return list(map(np.asarray, evaluator.run(None, arrays)))
        return None

    def _check_size(self, name: str, tensor: Tensor) -> None:
        shape = list(map(self.graph.guards.example, tensor.extents))
        size = prod(shape) * (DTYPES[tensor.dtype].bytes if tensor.dtype in DTYPES else 1)
        if size > self.memory and (self.graph.guards.actual or not is_symbolic(tensor)):
            raise InputError(
                f"{name}, of shape {shape}, needs {size / 2**30:.3g} GiB and {self.memory / 2**30:.3g} GiB "
                "of memory are available: use smaller shapes"
            )

    def _stand_in(self, name: str, inferred: onnx.TypeProto | None, body: _Body) -> Tensor | None:
        """What a node that is left out would give, so that the nodes after it can be tuned."""
        for kind in (inferred, None if body.depth else self.declared.get(name)):
            if kind is not None and (dimensions := reading.declared_dimensions(kind)) is not None:
                extents = [affine(d) if isinstance(d, int) else self.extents.get(d or "") for d in dimensions]
                if None not in extents and reading.dtype_of(kind):
                    tensor = Tensor(name, tuple(filter(None, extents)), reading.dtype_of(kind))
                    return self.graph.add([tensor])[0]
        return None


class _Named(InputError):
    """It already says which node is at fault."""


def _find(body: _Body, name: str) -> Value | None:
    if name not in body.values:
        raise _Named(f"{name} is read before any node computes it: export the model again")
    return body.values[name]


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    """Its inputs, and what its subgraphs take from the graph around them."""
    yield from filter(None, node.input)
    for graph in (each.g for each in node.attribute if each.HasField("g")):
        own = {each.name for each in (*graph.input, *graph.initializer, *(x.values for x in graph.sparse_initializer))}
        own.update(name for inner in graph.node for name in inner.output)
        read: Iterable[str] = (name for inner in graph.node for name in _names_read(inner))
        yield from (name for name in (*read, *(each.name for each in graph.output)) if name not in own)


def _as_called(node: onnx.NodeProto, body: _Body) -> onnx.NodeProto:
    """A function's node, with the attributes that it refers to and without the inputs that were left out."""
    if body.omitted.isdisjoint(node.input) and not any(each.ref_attr_name for each in node.attribute):
        return node
    inputs = ["" if name in body.omitted else name for name in node.input]
    called = helper.make_node(node.op_type, inputs, node.output, node.name, domain=node.domain, overload=node.overload)
    for each in node.attribute:
        if (attribute := body.attributes.get(each.ref_attr_name) if each.ref_attr_name else each) is not None:
            called.attribute.append(attribute)
            called.attribute[-1].name = each.name
    return called


def _schema(node: onnx.NodeProto, opsets: Mapping[str, int]) -> Any:
    domain = reading.domain_of(node)
    with suppress(onnx.defs.SchemaError, KeyError):
        return onnx.defs.get_schema(node.op_type, opsets[domain], domain)
    return None


def _is_function(schema: Any) -> bool:
    return bool(schema.function_opset_versions or schema.context_dependent_function_opset_versions)


def _definition(schema: Any, node: onnx.NodeProto, types: Sequence[onnx.TypeProto], opset: int) -> onnx.FunctionProto:
    """The function that ONNX defines the operator as."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= opset), default=min(versions))
    if schema.context_dependent_function_opset_versions:
        serialized = [each.SerializeToString() for each in types]
        data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), serialized)
    else:
        data = schema.get_function_with_opset_version(version)
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not function.node:
        raise Unsupported("these attributes")
    return function


def _type_of(value: Value | None, extents: dict[str, Affine]) -> onnx.TypeProto:
    """A symbolic extent gets a name, which `extents` keeps."""
    if value is None:
        return onnx.TypeProto()
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(value[0].dtype))
        return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element, None))
    extents |= {str(extent): extent for extent in value.extents if extent.terms}
    shape = [str(extent) if extent.terms else extent.offset for extent in value.extents]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(value.dtype)), shape)


def _plain(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
        return reading.array_of(value)
    if attribute.type == attribute.STRINGS:
        return [each.decode(errors="replace") for each in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
