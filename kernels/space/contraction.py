"""Reductions: a register tile, with cache blocks and packing above it. Matrix products and convolutions come here."""

from math import prod

from tilewright.kernels.codegen.strided import SHORT_STRIDE
from tilewright.kernels.expr.nodes import Index
from tilewright.kernels.expr.normal import index_variables
from tilewright.kernels.expr.walk import reads
from tilewright.kernels.schedule.state import Stage
from tilewright.kernels.space.derivation import Derivation
from tilewright.kernels.space.dot_product import tile_dot_products
from tilewright.kernels.space.operands import operands_of
from tilewright.kernels.space.outer_product import tile_outer_products
from tilewright.kernels.space.register_tile import DotForm, Form
from tilewright.kernels.space.site import Site

_LARGEST_WINDOW = 64
_WORTH_TRYING = 2.5  # how much slower than the best a form may be estimated, and still be offered


def is_contraction(derivation: Derivation, stage: Stage) -> bool:
    """Whether the stage reduces two operands, each of which is read again along an axis that the other follows."""
    if stage.reducer is None:
        return False
    spatial = {axis for axis in stage.tensor.axes if derivation.points([axis]) > 1}
    used = []
    for read in reads(derivation.graph.body(stage)):
        variables = index_variables(read.indices)
        linear = {
            v for v in variables if all(isinstance(i, Index) and i.value.stride(v) is not None for i in read.indices)
        }
        if variables.intersection(stage.reduce_axes):
            used.append(linear & spatial)
    return any(first - second and second - first for first in used for second in used)


def tile_reduction(site: Site) -> None:
    """Leaves small windows, as of pooling and depthwise convolution, to `tile_elementwise`."""
    if not site.stage.reducer:
        return
    contracts = is_contraction(site.derivation, site.stage)
    site.straighten()
    if not site.reducing:
        return
    steps, last = prod(axis.extent for axis in site.reducing), site.spatial[-1:]
    small = steps <= _LARGEST_WINDOW and all(axis.exact for axis in site.reducing)
    if small and last and not contracts and all(abs(a.stride(last[0].var) or 0) <= SHORT_STRIDE for a in site.inputs):
        return
    operands = operands_of(site)
    forms: dict[str, Form | DotForm] = {}
    for place, axis in enumerate(site.axes):
        name = f"{'dot' if axis.reduces else 'outer'}{len(site.axes) - place}"
        forms[name] = DotForm(site, operands, axis) if axis.reduces else Form(site, operands, axis)
    cycles = {name: form.cycles() for name, form in forms.items()}
    best = min(cycles, key=cycles.__getitem__)
    name = site.choose("form", [name for name in forms if cycles[name] <= _WORTH_TRYING * cycles[best]], best)
    site.label = site.label and f"{site.label}.{name}"  # sizes that suit one form say nothing about another
    form = forms[name]
    if isinstance(form, Form):
        tile_outer_products(form, cycles[name])
    else:
        tile_dot_products(form, cycles[name])
