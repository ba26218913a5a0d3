"""Counts the FLOPs that a model needs for a training step, which is what MFU is measured in.

Only matmuls, attention, convolutions and the like count, each once. So nothing is recomputed, a
causal mask halves attention, and a token pays only for its own experts. Backward has one more
product for each operand that gets a gradient, and so none for a frozen weight.
"""

from planner.graph.dag import Graph, Op
from planner.graph.kinds import ATTENTIONS, EXPERTS
from planner.plan.program import ModelFlops
from planner.rules import factors_of
from planner.rules.kernels.attention_masked import MaskedAttention
from planner.rules.rule import positions
from planner.sharding.kernels import runs_in_cudnn


def model_flops(graph: Graph) -> ModelFlops:
    """For the graph as it was captured, before loops are rolled and losses are chunked."""
    total = in_cudnn = in_attention = 0.0
    for op in graph.ops:
        if flops := _forward_flops(op):
            flops *= 1 + graph.runs_backward(op) * _backward_ratio(graph, op)
            total += flops
            in_cudnn += flops * runs_in_cudnn(op)
            in_attention += flops * (op.kind in ATTENTIONS)
    return ModelFlops(total, in_cudnn, in_attention)


def _forward_flops(op: Op) -> float:
    factors = factors_of(op)
    flops = 0.0 if factors.rule.looks_up else factors.flops or 0.0
    if isinstance(op.target, MaskedAttention):  # its price counts whole tiles
        return flops * (1 - op.target.density.hidden)
    return flops


def _backward_ratio(graph: Graph, op: Op) -> float:
    """Backward's FLOPs over forward's."""
    rule = factors_of(op).rule
    wanted = op.autograd.differentiable - {*rule.added}
    if op.kind in ATTENTIONS:  # two products forward; those for dQ, dK, dV and dP backward
        query, key, value = (positions(op, name)[0] in wanted for name in ("query", "key", "value"))
        return (query + key + value + (query or key)) / 2
    if rule.is_matmul:
        return min(len(wanted), 2)
    if op.kind == EXPERTS:  # the router's weights only scale the results
        wanted -= {*positions(op, "weights")}
    return len({op.inputs[at] in graph.weights for at in wanted})
