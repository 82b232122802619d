"""Puts a barrier wherever a thread would read what others may still write, or write what they may still read.

Every thread runs every loop that holds more than one stage, and guards enclose single stores, so all reach each one.
"""

from collections.abc import Set
from dataclasses import replace
from typing import NamedTuple

from tilewright.kernels.expr.nodes import Buffer
from tilewright.kernels.lower.ir import GLOBAL, SHARED, Barrier, Body, BufferStore, For, loaded_buffers, stores


class _Accesses(NamedTuple):
    """To the buffers that threads have in common."""

    read: frozenset[Buffer] = frozenset()
    written: frozenset[Buffer] = frozenset()

    def joined(self, other: "_Accesses") -> "_Accesses":
        return _Accesses(self.read | other.read, self.written | other.written)


def place_barriers(body: Body, ahead: Set[BufferStore]) -> Body:
    """The stores in `ahead` fill the idle half of a double buffer, so they need not wait for its readers."""
    return _place(body, _Accesses(), ahead)[0]


def _place(body: Body, pending: _Accesses, ahead: Set[BufferStore]) -> tuple[Body, _Accesses]:
    """`pending` is what has happened since the last barrier."""
    result: Body = ()
    for statement in body:
        writes = [store for store in stores((statement,)) if store.buffer.scope in (GLOBAL, SHARED)]
        own = _Accesses(frozenset(loaded_buffers((statement,))), frozenset(store.buffer for store in writes))
        if isinstance(statement, For) and own.read & own.written:
            inner, left = _place(statement.body, pending, ahead)
            while pending.joined(left) != pending:  # an iteration follows the one before it
                pending = pending.joined(left)
                inner, left = _place(statement.body, pending, ahead)
            result, pending = (*result, replace(statement, body=inner)), left
            continue
        if own.read & pending.written or any(store.buffer in pending.read for store in writes if store not in ahead):
            result, pending = (*result, Barrier()), _Accesses()
        result, pending = (*result, statement), pending.joined(own)
    return result, pending
