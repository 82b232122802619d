"""Exports a whole model: a plan for each kind of size that it must serve, with their kernels and weights shared."""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tilewright.kernels.errors import InputError
from tilewright.kernels.export.files import check_destination
from tilewright.kernels.export.library import Export
from tilewright.kernels.export.manifest import ExportedProgram
from tilewright.kernels.export.programs import Case, ProgramKernel, WeightsFile, write_program
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.graph.executable import Weights, program_of
from tilewright.kernels.graph.guards import CallNeeded
from tilewright.kernels.graph.layers import Layer
from tilewright.kernels.graph.model import MOST_PLANS, check_whole, spec_of
from tilewright.kernels.graph.plan import ExecutionPlan
from tilewright.kernels.graph.source import (
    Dimensions,
    Shapes,
    Source,
    dimensions_of,
    dynamic_dimensions,
    plan_for,
    shape_at,
)
from tilewright.kernels.runtime.ports import TensorSpec
from tilewright.kernels.target import Target

_SIZES_CHECKED = 4096  # of one range


def export_model(
    directory: Path,
    name: str,
    source: Source,
    shapes: Shapes | None,
    target: Target,
    choose: Callable[[str, Workload], Export],
    named: Collection[str] = (),
) -> list[Path]:
    """Returns the files. `choose` gives a workload's kernel under a symbol, and `named` is as for `write_library`."""
    dimensions = dimensions_of(source.inputs, shapes)
    inputs = dimensions.fixed_inputs() if dimensions.is_fixed else dimensions.inputs
    plans, sizes = _plans(source, dimensions), dynamic_dimensions(inputs)
    workloads = {workload.key: workload for plan in plans for workload, _ in plan.workloads()}
    key = hashlib.sha256(repr((inputs, [layer.workload.key for layer in plans[0].layers])).encode()).hexdigest()[:24]
    check_destination(directory, name, target.system, {name: key}, named, weights=True)
    exports = [choose(f"{name}.kernel{number}", workload) for number, workload in enumerate(workloads.values())]
    kernels, weights = dict(zip(workloads, map(ProgramKernel, exports), strict=True)), WeightsFile()

    def call(layer: Layer) -> tuple[str, Weights]:
        kernel = kernels[layer.workload.key]
        pairs = zip(layer.workload.constants, layer.constants, strict=True)
        kept = [None if position in kernel.module.unread else array for position, array in pairs]
        return kernel.record, Weights(kept, kernel.packed(layer.constants))

    cases = []
    for plan in plans:
        positions = {size: sizes.index(size.name) for size in plan.sizes}
        program = program_of(plan, list(map(call, plan.layers)), weights.offset_of, positions)
        fixed = {sizes.index(size): value for size, value in _fixed_sizes(plan, inputs).items()}
        cases.append(Case(program, fixed, plan.guards, [n for port in plan.outputs for n in port.tensor.extents]))
    used = [kernel.module.target for kernel in kernels.values()]
    described = ExportedProgram(
        name=name,
        workload=Path(source.name).name,
        workload_key=key,
        target=replace(
            target,
            features=tuple(sorted({feature for each in used for feature in each.features})),
            extensions=tuple(sorted({extension for each in used for extension in each.extensions})),
        ),
        threads=max((export.threads for export in exports), default=1),
        kernels=len(exports),
        tuned=sum(export.seconds is not None for export in exports),
        inputs=tuple(inputs),
        outputs=tuple(spec_of(port.tensor) for port in plans[0].outputs),
        sizes=tuple(sizes),
        serves=tuple(_conditions(plan, inputs) for plan in plans),
    )
    return write_program(directory, described, cases, kernels.values(), weights)


def _plans(source: Source, dimensions: Dimensions) -> list[ExecutionPlan]:
    """Those that a loaded model would make for typical sizes, for the sizes asked for, and for sizes of 1."""
    if unranked := [spec.name for spec in dimensions.inputs if spec.shape is None]:
        raise InputError(f"{source.name} does not say what shape {unranked[0]} has: give one with --shape")
    plans: list[ExecutionPlan] = []

    def add(plan: ExecutionPlan) -> None:
        check_whole(source, plan)
        if plan.postponed:
            raise InputError(
                f"{source.name} cannot be exported whole, as it has {plan.postponed}: make that a constant"
            )
        if len(plans) == MOST_PLANS:
            raise InputError(f"{source.name} needs other code for nearly every size: list a few sizes with --shape")
        plans.append(plan)

    def cover(sizes: dict[str, int]) -> None:
        given = [shape_at(spec, sizes) for spec in dimensions.inputs]
        if all(plan.sizes_for(given) is None for plan in plans):
            add(plan_for(source, dimensions.inputs, sizes))

    if dimensions.is_fixed:
        add(plan_for(source, dimensions.fixed_inputs(), {}))
        return plans
    typical = dimensions.typical()
    with suppress(CallNeeded):
        if not (plan := plan_for(source, dimensions.inputs, typical, actual=False)).postponed:
            add(plan)
    for sizes in _wanted(dimensions, typical):
        cover(sizes)
    if not plans:
        cover(typical)
    for name in dimensions.open:
        with suppress(InputError):  # nobody asked for it, and an image of one pixel may make no sense
            cover(typical | {name: 1})
    return plans


def _wanted(dimensions: Dimensions, typical: dict[str, int]) -> Iterator[dict[str, int]]:
    for example in dimensions.examples() if dimensions.choices else ():
        yield typical | example
    for name, choices in dimensions.choices.items():
        for size in () if isinstance(choices, int) else choices[:: 1 + len(choices) // _SIZES_CHECKED]:
            yield typical | {name: size}


def _fixed_sizes(plan: ExecutionPlan, inputs: Sequence[TensorSpec]) -> dict[str, int]:
    """The dynamic dimensions that this plan takes at one size only."""
    pairs = (
        pair
        for spec, (x, _) in zip(inputs, plan.inputs, strict=True)
        for pair in zip(spec.shape or (), x.extents, strict=True)
    )
    return {name: extent.offset for name, extent in pairs if isinstance(name, str) and not extent.terms}


def _conditions(plan: ExecutionPlan, inputs: Sequence[TensorSpec]) -> str:
    words = [f"{name} = {size}" for name, size in _fixed_sizes(plan, inputs).items()]
    words += [f"{size.name} >= 1" for size in plan.sizes]
    for guard in plan.guards:
        terms, falling = guard - guard.offset, all(weight < 0 for weight in guard.terms.values())
        words.append(f"{-terms} <= {guard.offset}" if falling else f"{terms} >= {-guard.offset}")
    return ", ".join(dict.fromkeys(words))
