"""Products of unknowns multiplied out, so that `(a * b) * c` and `a * (b * c)` can be told to be the same."""

from collections import Counter
from typing import TypeAlias

from tilewright.kernels.index.affine import ZERO, Affine, Atom, Var, affine, product

_Monomial: TypeAlias = frozenset[tuple[Var | Atom, int]]  # each factor with its power


def identical(left: Affine, right: Affine) -> bool:
    """Whether the two are equal at every size."""
    return left == right or not _monomials(left - right)


def expanded(value: Affine) -> Affine:
    """With each product's factors in one order, and those that are sizes innermost."""
    if not any(isinstance(atom, Atom) and atom.op == "*" for atom in value.terms):
        return value
    result = ZERO
    for monomial, weight in _monomials(value).items():
        factors = [factor for factor, power in monomial for _ in range(power)]
        factors.sort(key=lambda factor: (any(var.kind != "size" for var in factor.variables), repr(factor)))
        result += product(map(affine, factors)) * weight
    return result


def without_remainders(value: Affine) -> Affine:
    """With `x - (x // d) * d` for each `x % d` where `d` is not known, so that it can cancel a multiple of `x // d`."""

    def rewritten(factor: Var | Atom) -> Affine:
        if isinstance(factor, Atom) and factor.op == "%" and factor.right.terms:
            return without_remainders(factor.left) - factor.left // factor.right * factor.right
        return affine(factor)

    terms = (product(map(rewritten, _factors(atom))) * weight for atom, weight in value.terms.items())
    return expanded(sum(terms, affine(value.offset)))


def exact_quotient(value: Affine, divisor: Affine) -> Affine | None:
    """`value / divisor`, if long division leaves nothing over."""
    if not (terms := _monomials(divisor)):
        return None
    factors = sorted({factor for monomial in (*terms, *_monomials(value)) for factor, _ in monomial}, key=repr)

    def powers(monomial: _Monomial) -> list[int]:
        return [dict(monomial).get(factor, 0) for factor in factors]

    lead, quotient = max(terms, key=powers), ZERO
    while rest := _monomials(value - quotient * divisor):
        top = max(rest, key=powers)
        spare = [a - b for a, b in zip(powers(top), powers(lead), strict=True)]
        if min(spare, default=0) < 0 or rest[top] % terms[lead]:
            return None
        step = product(affine(factor) for factor, power in zip(factors, spare, strict=True) for _ in range(power))
        quotient += step * (rest[top] // terms[lead])
    return quotient


def _monomials(value: Affine) -> dict[_Monomial, int]:
    weights = Counter({_Monomial(): value.offset})
    for atom, weight in value.terms.items():
        weights[frozenset(Counter(_factors(atom)).items())] += weight
    return {monomial: weight for monomial, weight in weights.items() if weight}


def _factors(atom: Var | Atom) -> list[Var | Atom]:
    if isinstance(atom, Atom) and atom.op == "*" and (left := atom.left.as_atom()) and (right := atom.right.as_atom()):
        return _factors(left) + _factors(right)
    return [atom]
