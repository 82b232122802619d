"""What the rules' decisions mean, for whoever reads a stored trial."""

from string import digits

# By a decision's own name, less any number at its end: its meaning, and the unit of its value.
_MEANINGS = {
    "winograd": ("the side of Winograd's output tile, or 0 for none", "elements"),
    "instruction": ("the dot-product instruction that sums the narrow products, if any", ""),
    "online": ("whether a softmax takes its maximum and its sums in one pass over blocks", ""),
    "online.size": ("the length of a block of an online softmax", "elements"),
    "across": ("whether the lanes of a chain of reductions run across its rows", ""),
    "rows.vectors": ("the rows that are computed at a time, with the lanes across them", "vectors"),
    "copy": ("whether an operand that all rows share is first copied into one piece", ""),
    "split": ("whether threads take parts of the reduction", ""),
    "fold": ("whether interleaved channels are reduced in shared vectors, which are folded at the end", ""),
    "inline": ("whether the stage is recomputed wherever it is read", ""),
    "parallel": ("whether threads share the stage", ""),
    "blocks.parallel": ("whether threads share the fused blocks", ""),
    "blocks.depth": ("the leading axes that a chain of products is fused over", "axes"),
    "blocks.size": ("the height of a fused block", "rows"),
    "rows.parallel": ("whether threads share the fused rows", ""),
    "rows.depth": ("the leading axes that producers are fused over", "axes"),
    "rows.size": ("the rows that fused stages compute at a time", "rows"),
    "rows.prefetch": ("which stage fetches the next rows: 1 is the busiest, 0 none", ""),
    "rows.claim": ("whether the output's next rows are fetched too", ""),
    "form": ("the axis, counted from the last, that the lanes run along: a spatial (outer) or a reduced one (dot)", ""),
    "vectors": ("the width of the register tile", "vectors"),
    "span": ("the elements that a reducer or a ragged reduction takes at a time", "elements"),
    "rows": ("the height of the register tile", "rows"),
    "pack": ("how the vector operand is copied: not at all, block by block, or whole", ""),
    "pack_rows": ("whether the broadcast operand is copied too", ""),
    "depth": ("the length of a cache block along the reduction", "steps"),
    "width": ("the width of a cache block", "tiles"),
    "height": ("the height of a cache block", "tiles"),
    "unroll": ("how far the innermost reduction loop is unrolled", ""),
    "prefetch": ("how far ahead inputs are fetched, in steps of a product and else in bytes; 0 is off", ""),
    "prefetch_block": ("whether the next block of packed weights is fetched while this one is used", ""),
    "prefetch_rows": ("how far ahead the broadcast operand is fetched; 0 is off", "steps"),
    "prefetch_tiles": ("how far ahead the rows of a tall operand are fetched; 0 is off", "tiles"),
    "prefetch_result": ("whether a tile's results are fetched before they are written", ""),
    "stream": ("whether results are written past the caches", ""),
    "lanes": ("whether a scan's lanes run along it, across it on an axis counted from the last, or nowhere", ""),
    "hoist": ("whether a product is computed for all the steps of a time loop before they begin", ""),
    "batch.parallel": ("whether threads share the blocks of a time loop's state", ""),
    "batch.size": ("the part of a time loop's state that goes through all its steps at a time, or 0 for all", "rows"),
    "copies.parallel": ("whether threads share the scatter", ""),
    "copies": ("the private copies of a scatter's result, which threads fill", "copies"),
    "turns": ("the copies of a scatter's result that one thread updates in turn", "copies"),
    "vectorize": ("whether a scatter's positions are computed in vectors", ""),
    "channels": ("whether interleaved channels share vectors, or each gets vectors of its own", ""),
    "prefetch_squares": ("whether a transpose fetches the squares that it comes to next", ""),
    "side": ("the side of the square that is transposed at a time", "elements"),
    "follow": ("whether a transpose walks in the order of its reads or of its writes", ""),
}


def meaning_of(name: str) -> tuple[str, str]:
    return _MEANINGS.get(name.rstrip(digits), ("", ""))
