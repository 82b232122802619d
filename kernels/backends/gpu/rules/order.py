"""The GPU's rules, in the order in which they are applied."""

from tilewright.kernels.backends.gpu.lower.build import refuse_forms
from tilewright.kernels.backends.gpu.rules.contraction import tile_contraction
from tilewright.kernels.backends.gpu.rules.elementwise import spread_elements, tile_transpose
from tilewright.kernels.backends.gpu.rules.reductions import reduce_across_threads, split_across_blocks
from tilewright.kernels.backends.gpu.rules.rows import fuse_rows
from tilewright.kernels.expr.forms import unsupported_form
from tilewright.kernels.space.costs import operations
from tilewright.kernels.space.inlining import fuse_epilogue, inline_cheap_stages
from tilewright.kernels.space.site import Site


def inline_rearrangements(site: Site) -> None:
    """Padding and the like cost only a test of indices, which is less than a kernel and a trip through memory."""
    stage = site.stage
    if stage.reducer or stage.is_output or stage.body is None or stage.role or operations(stage.body):
        return
    inputs_only = all(site.derivation.graph.by_tensor[source].body is None for source in stage.sources)
    readers = site.derivation.graph.consumers(stage)
    if (inputs_only or all(reader.reducer for reader in readers)) and site.choose("rearrange", (False, True), True):
        site.sch.compute_inline(site.block)


def refuse_loops(site: Site) -> None:
    if unsupported_form([site.stage.tensor]):
        refuse_forms(site.sch.mod)


GPU_RULES = (
    refuse_loops,
    split_across_blocks,  # first, as it starts the stage afresh
    inline_cheap_stages,
    inline_rearrangements,
    fuse_epilogue,  # after inlining, which makes one stage of a chain of them
    fuse_rows,
    tile_contraction,
    reduce_across_threads,
    tile_transpose,
    spread_elements,  # last, as it takes anything
)
