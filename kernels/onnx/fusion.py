"""Decides which values share a kernel. A kernel has one result, and nothing else of it is seen from outside."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from tilewright.kernels.onnx.values import Value

MOST_FUSED = 48  # values in a kernel; keeps expressions shallow

Readers: TypeAlias = dict[Value, list[Value]]


@dataclass(eq=False)
class Group:
    """The values of one kernel. Views belong to none: each reader has its own copy of their index arithmetic."""

    members: set[Value]
    stages: set[Value] = field(default_factory=set)  # members that are tensors; the others are written out in place

    @property
    def result(self) -> Value:
        return max(self.members, key=lambda value: value.number)

    @property
    def anchors(self) -> list[Value]:
        return [value for value in self.members if value.kind == "anchor"]


def readers_of(values: Sequence[Value]) -> Readers:
    readers: Readers = defaultdict(list)
    for value in values:
        for operand in dict.fromkeys(value.operands):
            readers[operand].append(value)
    return readers


def epilogues(values: Sequence[Value], readers: Readers) -> dict[Value, list[Value]]:
    """For each anchor, itself and then the longest run of maps that can work on its tile while that is in registers."""
    runs: dict[Value, list[Value]] = {}
    taken: set[Value] = set()
    for anchor in (value for value in values if value.kind == "anchor"):
        run, waiting, length = [anchor], set(readers[anchor]), 1
        while waiting and len(run) < MOST_FUSED:
            value = min(waiting, key=lambda value: value.number)
            if value.kind != "map" or value.shape != anchor.shape or value in taken:
                break
            run.append(value)
            waiting.remove(value)
            if not waiting:  # nothing outside needs an earlier value, so the kernel may end here
                length = len(run)
            waiting.update(readers[value])
        runs[anchor] = run[:length]
        taken.update(runs[anchor])
    return runs


def fuse(values: Sequence[Value], readers: Readers, runs: dict[Value, list[Value]]) -> list[Group]:
    """The kernels, in an order in which they can run."""
    users = _through_views(values, readers)
    group_of: dict[Value, Group] = {}
    for run in runs.values():
        group_of |= dict.fromkeys(run, Group(set(run)))
    for value in reversed(values):
        if value in group_of or value.kind in ("input", "constant", "view"):
            continue
        groups = {group_of[user] for user in users[value]}
        group = groups.pop() if len(groups) == 1 and _may_join(value, users[value], *groups) else Group(set())
        group.members.add(value)
        group_of[value] = group
    for group in set(group_of.values()):
        group.stages = _stages(group, users)
    _join_attention(runs, users, group_of)
    return sorted(set(group_of.values()), key=lambda group: group.result.number)


def _through_views(values: Sequence[Value], readers: Readers) -> dict[Value, set[Value]]:
    users: dict[Value, set[Value]] = {}
    for value in reversed(values):
        users[value] = {user for each in readers[value] for user in (users[each] if each.kind == "view" else [each])}
    return users


def _may_join(value: Value, users: set[Value], group: Group) -> bool:
    """An anchor reads each element many times, so it takes its operands from memory, and only pads them."""
    kinds = {user.kind for user in users}
    if len(group.members) >= MOST_FUSED or kinds & {"output", "move"}:
        return False
    if "anchor" in kinds:
        return value.name == "pad"
    return not group.anchors or (value.kind == "map" and all(user.size == value.size for user in users))


def _stages(group: Group, users: dict[Value, set[Value]]) -> set[Value]:
    """Reductions, and whatever would be computed several times over unless that takes a single addition."""
    stages, result = set(), group.result
    has_reduction = any(value.kind == "reduce" for value in group.members)
    for value in sorted(group.members, key=lambda value: value.number):
        cheap = value.name in ("add", "sub") and all(x in stages or x not in group.members for x in value.operands)
        shared = has_reduction and len(users[value]) > 1 and not cheap
        repeated = any(user.kind == "anchor" or user.size > value.size for user in users[value])
        if value is result or value.kind in ("anchor", "reduce") or shared or repeated:
            stages.add(value)
    return stages


def _join_attention(
    runs: dict[Value, list[Value]], users: dict[Value, set[Value]], group_of: dict[Value, Group]
) -> None:
    """Joins product, softmax and product, so that the scores need never leave the cache."""

    def is_product(group: Group) -> bool:
        return [anchor.name for anchor in group.anchors] == ["matmul"]

    for anchor in runs:
        if not is_product(scores := group_of[anchor]):
            continue
        parts, ends = [scores], set[Group]()
        for part in parts:  # which grows by all that follows the scores, up to the next anchors
            for group in {group_of[user] for user in users[part.result]}.difference(parts):
                if group.anchors or group.result.kind == "output":
                    ends.add(group)
                else:
                    parts.append(group)
        between = {value for part in parts[1:] for value in part.members}
        if len(ends) != 1 or len(between) > MOST_FUSED or not {"max", "exp", "sum"} <= {x.name for x in between}:
            continue
        if is_product(mixing := ends.pop()) and mixing.anchors[0].operands[0] in between:
            for part in parts:
                mixing.members |= part.members
                mixing.stages |= part.stages
                group_of |= dict.fromkeys(part.members, mixing)
