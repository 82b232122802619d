"""Proofs that an index is not negative, given facts. A fact is an index known to be at least zero.

Both provers are sound and neither is complete: "no" means "not shown".
"""

from collections.abc import Iterator, Sequence

from tilewright.kernels.index.affine import Affine, Atom, Var, affine

_MAX_STEPS = 2000


def follows(claim: Affine, facts: Sequence[Affine]) -> bool:
    """The quick prover of lowering: `claim >= 0` by intervals, with the help of at most one fact."""
    if claim.lo >= 0:
        return True
    for fact in facts:
        shared = next((atom for atom in fact.terms if fact.terms[atom] * claim.terms.get(atom, 0) > 0), None)
        if shared is not None and _eliminate(claim, shared, fact).lo >= 0:
            return True
    return False


def provable(claim: Affine, facts: Sequence[Affine] = ()) -> bool:
    """The thorough prover: cancels one atom after another against the facts and the atoms' own bounds."""
    steps = 0

    def search(claim: Affine, facts: tuple[Affine, ...]) -> bool:
        nonlocal steps
        steps += 1
        if claim.lo >= 0 or steps > _MAX_STEPS:
            return claim.lo >= 0
        if not claim.terms:
            return False
        # An atom's bounds bring in its axes, and an axis's bounds bring in sizes, never the reverse.
        atom = max(claim.terms, key=lambda a: (any(v.kind != "size" for v in a.variables), isinstance(a, Atom)))
        weight = claim.terms[atom]
        if isinstance(atom, Atom) and atom.op == ("min" if weight > 0 else "max"):
            cases = (claim + (side - affine(atom)) * weight for side in (atom.left, atom.right))
            if all(search(case, facts) for case in cases):
                return True
        return any(
            search(_eliminate(claim, atom, fact), tuple(other for other in facts if other is not fact))
            for fact in (*facts, *_own_bounds(atom))
            if fact.terms.get(atom, 0) * weight > 0
        )

    return search(claim, tuple(facts))


def _eliminate(claim: Affine, atom: Var | Atom, fact: Affine) -> Affine:
    """A claim without `atom` that implies `claim`. Over the integers, `c * x > -c` suffices for `x >= 0`."""
    scale = abs(fact.terms[atom])
    return claim * scale - fact * abs(claim.terms[atom]) + (scale - 1)


def _own_bounds(atom: Var | Atom) -> Iterator[Affine]:
    value = affine(atom)
    if isinstance(atom, Var):
        if atom.extent is not None and atom.extent.terms:
            yield atom.extent - value - 1
    elif atom.op in ("min", "max"):
        for side in (atom.left, atom.right):
            yield side - value if atom.op == "min" else value - side
    elif atom.op == "%" and atom.right.lo > 0:
        yield atom.right - value - 1
        if atom.left.lo >= 0:
            yield atom.left - value
    elif atom.op == "//" and atom.right.constant:
        yield atom.left - value * atom.right
        yield value * atom.right + atom.right - 1 - atom.left
    elif atom.op == "//" and atom.right.lo > 0 and atom.left.lo >= 0:
        yield atom.left - value
        for size in _sizes_in(atom.left):  # i // m < n, when i < n * m
            if provable(affine(size) * atom.right - atom.left - 1):
                yield affine(size) - value - 1
    elif atom.op == "*":
        for factor, other in ((atom.left, atom.right), (atom.right, atom.left)):
            if other.lo >= 0:
                yield from (bound * other for bound in _own_bounds(next(iter(factor.terms))))
    if abs(atom.lo) < 2**63:
        yield value - int(atom.lo)
    if abs(atom.hi) < 2**63:
        yield -value + int(atom.hi)


def _sizes_in(index: Affine) -> set[Var]:
    return {size for var in index.variables if var.extent is not None for size in var.extent.variables}
