"""A schedule's state: one light, immutable record for each stage. Primitives return new records."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

from tilewright.kernels.expr.nodes import Expr, Reducer, Tensor, Var
from tilewright.kernels.expr.normal import normal_body
from tilewright.kernels.expr.walk import reads
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.index.affine import Affine

VECTORIZED, UNROLLED, PARALLEL = "vectorized", "unrolled", "parallel"
THREAD_NAMES = (*(f"{kind}.{axis}" for kind in ("blockIdx", "threadIdx") for axis in "xyz"), "vthread")
SCOPES = ("global", "shared", "local")

# `before` and `after` are places in the body of the loop `Stage.at`; an epilogue runs inside its producer's store.
Placement: TypeAlias = Literal["root", "inline", "before", "after", "epilogue"]


class Role(StrEnum):
    """Of a stage that a primitive has laid out for a purpose. Stored fingerprints cover the values."""

    PACKED = "pack"
    PARTIAL = "factor"
    WINOGRAD = "winograd"


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """The identity of a stage, which outlasts changes to its record."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Loop:
    """An iteration variable. Its extent depends on where its stage is computed: see `regions.py`."""

    name: str
    block: Block
    reduces: bool


class Split(NamedTuple):
    """`parent = outer * factor + inner`."""

    parent: Loop
    outer: Loop
    inner: Loop
    factor: Affine

    @property
    def replaced(self) -> tuple[Loop, ...]:
        return (self.parent,)

    @property
    def made(self) -> tuple[Loop, ...]:
        return self.outer, self.inner


class Fuse(NamedTuple):
    """`fused = outer * extent(inner) + inner`."""

    outer: Loop
    inner: Loop
    fused: Loop

    @property
    def replaced(self) -> tuple[Loop, ...]:
        return self.outer, self.inner

    @property
    def made(self) -> tuple[Loop, ...]:
        return (self.fused,)


class PrefetchHint(NamedTuple):
    """Fetch what the stage will read of `tensor`, or write to it, `distance` iterations of `loop` later."""

    tensor: Tensor
    loop: Loop
    distance: int


class Stage(NamedTuple):
    """How one tensor is computed. An input has no `body` and no loops.

    `body` (normal form, over `tensor.axes` and `reduce_axes`) supersedes `tensor.body`, since caching rewrites it.
    """

    block: Block
    tensor: Tensor
    is_output: bool = False
    body: Expr | None = None
    reducer: Reducer | None = None
    reduce_axes: tuple[Var, ...] = ()
    sources: tuple[Tensor, ...] = ()  # what `body` reads, in order of first read
    roots: tuple[Loop, ...] = ()  # one for each spatial axis, then one for each reduction axis
    relations: tuple[Split | Fuse, ...] = ()
    loops: tuple[Loop, ...] = ()  # the final nest, outermost first
    marks: Mapping[Loop, str] = MappingProxyType({})  # VECTORIZED, UNROLLED, PARALLEL or a thread's name
    placement: Placement = "root"
    at: Loop | None = None
    host: Block | None = None  # the stage that an epilogue belongs to
    scope: str = "global"
    init_at: Loop | None = None  # the reduction's start is written by a nest of its own, just before this loop
    prefetches: tuple[PrefetchHint, ...] = ()
    role: Role | None = None
    variant: str = ""  # tells stages of one role apart in a fingerprint, and so ignores names
    hints: Mapping[str, Any] = MappingProxyType({})

    @property
    def name(self) -> str:
        return self.block.name

    @property
    def all_axes(self) -> tuple[Var, ...]:
        """One for each of `roots`."""
        return self.tensor.axes + self.reduce_axes

    @property
    def has_nest(self) -> bool:
        return self.body is not None and self.placement not in ("inline", "epilogue")


Stages: TypeAlias = tuple[Stage, ...]  # producers come before their consumers


def initial_stages(workload: Workload) -> Stages:
    return tuple(new_stage(tensor)._replace(is_output=tensor in workload.outputs) for tensor in workload.tensors)


def new_stage(tensor: Tensor, body: Expr | None = None, block: Block | None = None) -> Stage:
    """An unscheduled stage. `body` is the tensor's, where that is already in normal form."""
    block = block or Block(tensor.name)
    if tensor.body is None or tensor.is_empty:
        return Stage(block, tensor)
    roots = tuple(Loop(axis.name, block, False) for axis in tensor.axes)
    roots += tuple(Loop(axis.name, block, True) for axis in tensor.reduce_axes)
    stage = Stage(block, tensor, reducer=tensor.reducer, reduce_axes=tensor.reduce_axes, roots=roots, loops=roots)
    return with_body(stage, body or normal_body(tensor))


def with_body(stage: Stage, body: Expr) -> Stage:
    return stage._replace(body=body, sources=tuple(dict.fromkeys(read.tensor for read in reads(body))))


def position_of(stages: Stages, block: Block) -> int:
    return [stage.block for stage in stages].index(block)


def stage_of(stages: Stages, block: Block) -> Stage:
    return stages[position_of(stages, block)]


def updated(stages: Stages, stage: Stage, before: tuple[Stage, ...] = (), after: tuple[Stage, ...] = ()) -> Stages:
    """`stages` with a new record for `stage`'s block, and any new stages around it."""
    position = position_of(stages, stage.block)
    return (*stages[:position], *before, stage, *after, *stages[position + 1 :])
