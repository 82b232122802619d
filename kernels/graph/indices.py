"""Index arithmetic that several passes need."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from tilewright.kernels.expr.dtypes import INDEX
from tilewright.kernels.expr.nodes import Expr, Form, LoopResult, Read, Tensor, TimeForm
from tilewright.kernels.expr.normal import as_affine, as_expr
from tilewright.kernels.expr.walk import children, postorder, with_children
from tilewright.kernels.graph.structure import Reading
from tilewright.kernels.index.affine import ONE, ZERO, Affine, Var, affine, product, recombine
from tilewright.kernels.index.polynomials import identical


def dense_order(view: Tensor, reading: Reading, order: Iterable[int]) -> tuple[int, ...] | None:
    """If the view is just its source's memory, whose axes lie in `order`: the order in which its own then lie."""
    source, address = reading.source, ZERO
    for dimension in order:
        if (index := reading.places[dimension]) is None:
            return None
        if source.extents[dimension] != ONE:
            address = recombine(address * source.extents[dimension] + index)
    short = {axis: ZERO for axis in view.axes if axis.extent == ONE}
    address, found, stride = address.substitute(short), list[int](), ONE
    pending = [place for place, axis in enumerate(view.axes) if axis not in short]
    while pending:
        steps = ((place, address - affine(view.axes[place]) * stride) for place in reversed(pending))
        step = next((step for step in steps if _is_free_of(step[1], view.axes[step[0]])), None)
        if step is None:
            return None
        place, address = step
        found.insert(0, place)
        pending.remove(place)
        stride = stride * view.extents[place]
    if not identical(address, ZERO) or not identical(stride, product(source.extents)):
        return None
    for place, axis in enumerate(view.axes):
        if axis in short:
            found.insert(place, place)
    return tuple(found)


def _is_free_of(value: Affine, axis: Var) -> bool:
    return identical(value.partition([axis])[0], ZERO)


def with_states(form: Form | None, new: Callable[[Tensor], Tensor]) -> Form | None:
    """The form of a time loop's result names the loop's states and their updates."""
    if isinstance(form, LoopResult):
        return replace(form, updates=tuple((new(state), new(update)) for state, update in form.updates))
    return form


def at_sizes(
    tensor: Tensor,
    change: Callable[[Affine], Affine],
    operands: Mapping[Tensor, Tensor],
    counters: Mapping[Var, Var] | None = None,
) -> Tensor:
    """The tensor on new `operands`, with `change` applied to its extents and to each index that has a size in it.

    `counters` has the new ones of time loops.
    """
    extents = tuple(map(change, tensor.extents))
    if tensor.body is None:
        return replace(tensor, extents=extents)
    axes = {axis: Var(axis.name, change(axis.extent or ONE), axis.kind) for axis in (*tensor.axes, *tensor.reduce_axes)}
    axes |= counters or {}
    renamed = {old: affine(new) for old, new in axes.items()}
    sized: set[Expr] = set()
    for node in postorder(tensor.body):
        if (isinstance(node, Var) and node.kind == "size") or not sized.isdisjoint(children(node)):
            sized.add(node)
    done = dict[Expr, Expr](axes.items())

    def visit(node: Expr) -> Expr:  # from the top, so that a product of sizes is seen whole
        if node not in done:
            if node in sized and node.dtype == INDEX and (index := as_affine(node)) is not None:
                done[node] = as_expr(change(index).substitute(renamed))
            elif isinstance(node, Read):
                done[node] = Read(operands[node.tensor], tuple(map(visit, node.indices)))
            else:
                done[node] = with_children(node, list(map(visit, children(node))))
        return done[node]

    own, reduced = (tuple(axes[axis] for axis in each) for each in (tensor.axes, tensor.reduce_axes))
    form = with_states(tensor.form, operands.__getitem__)
    form = replace(form, step=axes[form.step]) if isinstance(form, TimeForm) else form
    return replace(tensor, extents=extents, axes=own, body=visit(tensor.body), reduce_axes=reduced, form=form)
