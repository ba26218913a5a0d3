"""Activation checkpointing: the regions that are recomputed as one, and what each level drops."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from planner.graph.blocks import repeated_blocks
from planner.graph.dag import Graph, Op
from planner.graph.kinds import FP8_LINEAR
from planner.options import ALTERNATE, FULL, NONE, SELECTIVE
from planner.rules import factors_of
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.pricing import cost_keys
from planner.sharding.saved_tensors import SavedTensors
from planner.step.recompute import Recomputation, can_recompute

# A level recomputes the ops that free a byte for at most so many FLOPs. Three have names.
Level = str | float
_MOST_FLOPS_A_BYTE = {NONE: -1.0, SELECTIVE: 0.0, ALTERNATE: 0.0, FULL: math.inf}
_LINEARS = ("linear", FP8_LINEAR)
_MOST_UNNAMED = 2  # each level costs the search one more solve a round
_WORTHWHILE = (
    0.01  # the share of a step's FLOPs that a level must save over a mix of its neighbours
)


def regions(graph: Graph) -> list[list[Sequence[Op]]]:
    """The checkpointing regions, in groups of alike ones.

    Each repeated block is a region. The n matmuls outside blocks form regions of sqrt(n), which
    balances what is kept between regions against what one of them holds while it is recomputed.
    """
    groups: list[list[Sequence[Op]]] = [list(x.values()) for x in repeated_blocks(graph)]
    in_blocks = {op for group in groups for ops in group for op in ops}
    rest = [op for op in graph.ops if op not in in_blocks and op.target]
    most_matmuls = math.ceil(math.sqrt(sum(bool(factors_of(op).flops) for op in rest)))
    region: list[Op] = []
    matmuls = 0
    for op in (op for op in graph.ops if op.target):
        is_matmul = bool(factors_of(op).flops)
        if region and (op in in_blocks or (is_matmul and matmuls == most_matmuls)):
            groups.append([region])
            region, matmuls = [], 0
        if op not in in_blocks:
            region.append(op)
            matmuls += is_matmul
    # Backward starts with the last region, so dropping its tensors would save nothing.
    return groups or [[region]] * bool(region)


def levels(graph: Graph, copies: Mapping[Op, int]) -> tuple[Level, ...]:
    """The levels worth weighing, from the fastest to the leanest.

    Recomputing ops in rising order of FLOPs a byte traces the convex hull of FLOPs against freed
    bytes. Blocks can take different levels, so only that hull's corners are needed.
    """
    again = Recomputation(graph, frozenset().union(*recomputed_ops(graph, FULL)))
    freed = Counter[float]()
    for op in graph.ops:
        if op in again.repeated and (ratio := _flops_a_byte(op)):
            freed[ratio] += copies[op] * _freed_bytes(op)
    ratios = np.array(sorted(freed))
    sizes = np.array([freed[ratio] for ratio in ratios])
    size, flops = np.cumsum([0, *sizes]), np.cumsum([0, *(ratios * sizes)])
    step_flops = 3 * sum(copies[op] * (factors_of(op).flops or 0) for op in graph.ops)
    corners = [0, len(ratios)]
    for _ in range(_MOST_UNNAMED):
        gains = np.interp(size, size[corners], flops[corners]) - flops
        if gains.max() > _WORTHWHILE * step_flops:
            corners = sorted([*corners, int(gains.argmax())])
    # Halfway to the next ratio, since a graph of micro-batches may round its own differently.
    return NONE, SELECTIVE, *(float(ratios[at - 1 : at + 1].mean()) for at in corners[1:-1]), FULL


def _freed_bytes(op: Op) -> int:
    inside = factors_of(op).rule.saved_bytes
    results = sum(value.elements * value.dtype.itemsize for value in op.outputs)
    return results + (op.autograd.other_saved_bytes if inside is None else inside)


def _flops_a_byte(op: Op) -> float:
    """Of a matmul, attention or the like. Any other op counts as free."""
    flops = factors_of(op).flops
    return flops / max(_freed_bytes(op), 1) if flops else 0.0


def recomputed_ops(graph: Graph, level: Level) -> list[frozenset[Op]]:
    """For each region, the ops that `level` recomputes. Selective checkpointing keeps matmuls."""
    most = _MOST_FLOPS_A_BYTE[level] if isinstance(level, str) else level
    found = []
    for ops in (ops for group in regions(graph) for ops in group) if level != NONE else ():
        inside, kept = set(ops), set()
        for op in reversed(ops):  # a region's results are kept, and whatever they are views of
            users = [use.op for value in op.outputs for use in graph.uses[value]]
            if any(user not in inside or (user.is_view and user in kept) for user in users):
                kept.add(op)
        dropped = (op for op in inside - kept if can_recompute(op) and not op.is_view)
        linears = [op for op in ops if op.kind in _LINEARS][1::2] if level == ALTERNATE else []
        found.append(frozenset(x for x in dropped if _flops_a_byte(x) <= most or x in linears))
    return list(filter(None, found))


class Checkpointing:
    """What a graph saves for backward when every region is checkpointed at one level."""

    def __init__(self, analysis: GraphAnalysis, level: Level) -> None:
        graph = analysis.graph
        self.regions = recomputed_ops(graph, level)
        self.recomputation = Recomputation(graph, frozenset().union(*self.regions))
        self.saved_tensors, self.cost_keys = analysis.saved_tensors, analysis.cost_keys
        if self.regions:
            self.saved_tensors = SavedTensors(graph, self.recomputation.repeated)
            # While it is recomputed, a dropped op holds what it would have saved.
            dropped = {
                op: x for op, x in self.cost_keys.items() if op in self.recomputation.dropped
            }
            self.cost_keys = cost_keys(graph, self.saved_tensors, analysis.launches) | dropped
