"""Double buffering: the next tile travels from global memory while the present one is used.

S[0] = fetch(0)
for k:
  staged = fetch(k + 1)
  use S[k % 2]
  S[(k + 1) % 2] = staged
"""

from typing import NamedTuple

from tilewright.kernels.backends.gpu.lower.share import Share, own_loops
from tilewright.kernels.expr.normal import substitute
from tilewright.kernels.index.affine import ONE, ZERO, Affine, Var, affine, minimum
from tilewright.kernels.lower.ir import Body, BufferStore
from tilewright.kernels.lower.levels import looped
from tilewright.kernels.lower.statements import assign, guarded, tile_buffer


class Pipeline(NamedTuple):
    first: Body  # before the loop
    fetch: Body  # at the start of its body
    commit: Body  # at the end
    ahead: BufferStore  # the statement in `commit`, which writes the half that nobody reads


def pipeline(share: Share, turn: Var) -> Pipeline:
    levels, store = own_loops(share.levels), share.store(share.term)
    staged = tile_buffer(f"{store.buffer.name}.staged", store.buffer.dtype, levels)

    def at(step: Affine, body: Body) -> Body:
        return looped(levels, guarded([guard.substitute({turn: step}) for guard in share.store_guards], body))

    opening = BufferStore(store.buffer, store.index.substitute({turn: ZERO}), substitute(store.value, {turn: ZERO}))
    # The last step fetches its own tile again, which is cheaper than a test in every step.
    following = minimum(affine(turn) + 1, (turn.extent or ONE) - 1)
    half = store.buffer.size // 2
    index = (store.index - affine(turn) % 2 * half).substitute({turn: following}) + (affine(turn) + 1) % 2 * half
    ahead = BufferStore(store.buffer, index, staged)
    fetch = at(following, assign(staged, substitute(store.value, {turn: following})))
    return Pipeline(at(ZERO, (opening,)), fetch, at(following, (ahead,)), ahead)
