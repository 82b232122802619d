"""State that one call hands to the next. A cache lies with its growing axis outermost, so it grows at its end."""

from tilewright.kernels.expr.define import elementwise
from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.nodes import Binary, Const, Read, Tensor
from tilewright.kernels.expr.walk import inputs_of
from tilewright.kernels.graph.graph import CALLER, TensorGraph, redirected
from tilewright.kernels.graph.layouts import Arrangement, Layout
from tilewright.kernels.graph.narrow import widening
from tilewright.kernels.graph.structure import Alias, Appended, Kind, concatenated_along, kind_of
from tilewright.kernels.ops.elementwise import scale


def defer_cache_scales(graph: TensorGraph) -> None:
    """Exporters scale all the keys at each step, which would copy the cache. The scores are scaled instead."""

    def unscaled(x: Tensor) -> tuple[Tensor, float] | None:
        match x.body:
            case Binary("*", Read(source), Const(factor)) if source.extents == x.extents and kind_of(x) is Kind.MAP:
                cache = source
                while (kind_of(cache) in (Kind.VIEW, Kind.ALIAS) or widening(cache)) and inputs_of(cache):
                    cache = inputs_of(cache)[0]
                is_cache = CALLER in graph.readers[cache] and concatenated_along(cache) is not None
                return (source, factor) if is_cache and is_float(x.dtype) and 2**-10 < factor < 1 else None
            case Read(source) if kind_of(x) is Kind.VIEW and (found := unscaled(source)):
                return redirected(x, {source: found[0]}), found[1]
        return None

    def rule(tensor: Tensor) -> Tensor | None:
        match tensor.reducer == "sum" and tensor.body:
            case Binary("*", Read(rows), Read(keys)) if keys is not rows and (found := unscaled(keys)):
                return scale(redirected(tensor, {keys: found[0]}), factor=found[1])
        return None

    graph.rewrite(rule)


def find_appends(graph: TensorGraph) -> None:
    """An output that is its state followed by something new needs only that written, by a kernel of its own."""
    outputs = dict(graph.outputs)
    # A rewrite gives each tensor new operands, but keeps its axes.
    wanted = {
        (s.input, s.axis, _unaliased(outputs[s.output]).axes) for s in graph.state if s.appends and s.output in outputs
    }

    def rule(tensor: Tensor) -> Tensor | None:
        if (axis := concatenated_along(tensor)) is None:
            return None
        past, added = inputs_of(tensor)
        past = _unaliased(past)
        if past not in graph.inputs or past.name in graph.appended or (past.name, axis, tensor.axes) not in wanted:
            return None
        body = redirected(tensor, {added: elementwise(lambda value: value, added, name="added")}).body
        graph.appended[past.name] = Appended(tensor.name, tensor.extents, tensor.dtype, tensor.axes, body)
        return graph.appended[past.name]

    if wanted:
        graph.rewrite(rule)


def lay_out_state(work: Arrangement) -> None:
    graph = work.graph
    inputs, outputs = {x.name: x for x in graph.inputs}, dict(graph.outputs)
    for state in (state for state in graph.state if state.axis is not None and state.output in outputs):
        tensors = [inputs[state.input], outputs[state.output]]
        if appended := graph.appended.get(state.input):
            tensors += [appended, added := inputs_of(appended)[-1]]
            work.kinds[added] = Kind.MAP
        order = tuple(sorted(range(tensors[0].ndim), key=lambda axis: axis != state.axis))
        work.layouts |= dict.fromkeys(tensors, Layout(order))


def _unaliased(x: Tensor) -> Tensor:
    while isinstance(x, Alias):
        (x,) = inputs_of(x)
    return x
