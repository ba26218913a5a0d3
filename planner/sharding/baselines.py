"""The baselines (DDP, FSDP, tensor and expert parallel), as restrictions of the search space."""

import math
from typing import NamedTuple

from costmodel.layout import Shape
from planner.graph.dag import Graph, Op
from planner.graph.kinds import EMBEDDING, EXPERT, INPUT, PARAMETER
from planner.options import DATA, FSDP, PIPELINE, TENSOR
from planner.rules import factors_of
from planner.sharding.expert_splits import can_split_experts, expert_splits
from planner.sharding.strategies import REPLICATED, Option, routed_options, strategy
from planner.sharding.subdimensions import Subdimensions, batch_rows

_DENSE = ((DATA,), (FSDP,), (TENSOR,), (DATA, FSDP), (DATA, TENSOR), (FSDP, TENSOR))
BASELINES = (*_DENSE, (EXPERT,), (FSDP, EXPERT))  # a model without experts has no mesh for these
# Of these, the first that has a plan. They have ZeRO-1 or more, as the memory needs.
PIPELINED = ((PIPELINE, FSDP, EXPERT), (PIPELINE, FSDP, TENSOR))
# Two more words, which only fixed degrees use.
CONTEXT = "context"
QUERY_TENSOR = "query tensor"  # tensor parallelism beyond the number of KV heads
_NARROWING = 10


class AxisRole(NamedTuple):
    """It does `word`. If it `splits_experts`, then that holds only outside the experts."""

    word: str
    size: int
    splits_experts: bool = False
    is_strict: bool = False  # it has only the forms that `Conventions` describes


def divides_batch(graph: Graph, micro_batches: int, baseline: tuple[str, ...], mesh: Shape) -> bool:
    """Whether a micro-batch's samples divide among the baseline's data-parallel ranks."""
    ranks = math.prod(size for word, size in zip(baseline, mesh, strict=True) if word != TENSOR)
    return (batch_rows(graph) or 1) // micro_batches % ranks == 0


def divides_experts(graph: Graph, baseline: tuple[str, ...], mesh: Shape) -> bool:
    """Whether some layer's experts can be sharded over the baseline's expert-parallel axes."""
    sizes = tuple(size for word, size in zip(baseline, mesh, strict=True) if word == EXPERT)
    return not sizes or can_split_experts(graph, sizes)


def baseline_options(subdims: Subdimensions, op: Op, word: str, size: int) -> tuple[Option, ...]:
    """The options left to an op on a mesh axis of `size` devices that does `word`."""
    if word == EXPERT:  # what has no experts is as under FSDP
        return axis_options(subdims, op, AxisRole(FSDP, size, True))
    return _preferred(subdims, op, word, _possible(subdims, op, size))


def axis_options(subdims: Subdimensions, op: Op, axis: AxisRole) -> tuple[Option, ...]:
    """As `baseline_options`, but only an axis that `splits_experts` ever does."""
    graph, possible = subdims.graph, _possible(subdims, op, axis.size)
    split = [option for option in possible if option in subdims.experts[op]]
    is_weight = bool(op.outputs) and op.output in graph.weights
    if not (split and axis.splits_experts):
        others = [option for option in possible if is_weight or option not in split]
        return _preferred(subdims, op, axis.word, _strict(subdims, op, axis, others))
    tokens = (subdims.batch if axis.word in (DATA, FSDP) else subdims.sequence)[op]
    rows = [option for option in possible if option in tokens and not is_weight]
    if op in expert_splits(graph):
        every = routed_options(factors_of(op), rows)
        routed = tuple(o for o in every if strategy(factors_of(op), (o,), (axis.size,)))
        return routed if routed and axis.is_strict else (*split, *routed)
    return (*split, *rows)


def _strict(subdims: Subdimensions, op: Op, axis: AxisRole, possible: list[Option]) -> list[Option]:
    """Leaves out Ulysses, and tensor parallelism that doesn't split the residual by sequence."""
    if not axis.is_strict or axis.word in (DATA, FSDP):
        return possible
    sequence = [option for option in possible if option in subdims.sequence[op]]
    if axis.word == CONTEXT:
        return sequence if sequence and subdims.heads[op] else possible
    if not subdims.residual[op]:
        return possible
    is_sharded = subdims.heads[op] or not _is_narrow(op)
    if op.kind == EMBEDDING or (factors_of(op).flops and is_sharded):
        by_weight = (option for option in possible if subdims.splits_weight(op, option))
        return [option for option in by_weight if option not in subdims.residual[op]] or possible
    return sequence or possible


def _is_narrow(op: Op) -> bool:
    """Whether it is a router or a low-rank projection, whose weight stays replicated."""
    return op.kind == "linear" and _NARROWING * op.output.shape[-1] < op.inputs[0].shape[-1]


def _possible(subdims: Subdimensions, op: Op, size: int) -> list[Option]:
    plain = [option for option in subdims.options[op] if not option.routed]
    return [option for option in plain if strategy(factors_of(op), (option,), (size,))]


def _preferred(
    subdims: Subdimensions, op: Op, word: str, possible: list[Option]
) -> tuple[Option, ...]:
    """`data` and `fsdp` split the batch, with parameters replicated or sharded. `tensor` splits
    heads, or else a matmul's weight. `context` shards parameters, and splits the sequence, or in
    attention the heads. An op that can do none of that is replicated.
    """
    batch = [option for option in possible if option in subdims.batch[op]]
    unsplit = [option for option in possible if not option.factor]
    graph = subdims.graph
    stays = any(graph.has_sparse_gradient(graph.producer[x]) for x in (*op.inputs, *op.outputs))
    is_heavy = bool(factors_of(op).flops)
    preferences: list[list[Option]]
    if op.on_host:  # its weights can't move, so no baseline says how to use them
        preferences = [possible]
    elif stays and word in (FSDP, CONTEXT):  # a sparse embedding is used where it is stored
        preferences = [[option for option in possible if option.factor and option not in batch]]
    elif op.kind == PARAMETER or (op.outputs and graph.is_narrowed_weight(op.output) and not batch):
        sharded = [option for option in possible if option.factor]
        preferences = [{DATA: unsplit, FSDP: sharded, CONTEXT: sharded}.get(word, possible)]
    elif word == CONTEXT:
        found = [option for option in possible if option in subdims.sequence[op]]
        if graph.weights.isdisjoint(op.inputs + op.outputs):  # Ulysses
            heads = subdims.heads[op] | subdims.query_heads[op]
            found += [option for option in possible if option in heads]
        preferences = [found + unsplit * (not is_heavy), unsplit]
    elif word in (DATA, FSDP):
        preferences = [batch + unsplit if op.kind == INPUT else batch, unsplit]
    else:
        others = [option for option in possible if option not in batch]
        heads = (subdims.heads if word == TENSOR else subdims.query_heads)[op]
        preferences = [
            [option for option in others if option in heads],
            [option for option in others if is_heavy and subdims.splits_weight(op, option)],
            others,
        ]
    return tuple(next(filter(None, preferences), [REPLICATED]))
