"""Rules for attention and recurrent layers."""

import functools
import math
from typing import Any

import torch

from planner.graph.dag import Op, Value
from planner.graph.kinds import ATTENTION, MASKED_ATTENTION
from planner.rules.factors import UNEVEN
from planner.rules.kernels.attention_masked import MaskedAttention, masked_attention
from planner.rules.kernels.attention_masks import CAUSAL
from planner.rules.rule import Rule, Site, rule, spec, words

QUERY_HEADS = "g"  # the factor of the heads that share one head of keys and values
QUERIES = "s"


def has_fused_shapes(query: Value, key: Value, value: Value) -> bool:
    """Whether `masked_attention` takes these: 4-D, of one dtype, and with no batch broadcast."""
    if not (query.rank == key.rank == value.rank == 4 and query.dtype == key.dtype == value.dtype):
        return False
    is_alike = query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3]
    return is_alike and query.elements * key.elements > 0 and query.shape[1] % key.shape[1] == 0


def _dense_flops(op: Op) -> float:
    key, value = op.arg("key"), op.arg("value")
    return 2.0 * math.prod(op.output.shape[:-1]) * key.shape[-2] * (key.shape[-1] + value.shape[-1])


@rule(ATTENTION)
def attention(op: Op) -> Rule:
    query, key, value, mask = (op.arg(name) for name in ("query", "key", "value", "attn_mask"))
    grouped = op.arg("enable_gqa") and query.shape[-3] != key.shape[-3]
    queries, keys = (f"... (h {QUERY_HEADS})", "... h") if grouped else ("...", "...")
    mask_rank = mask.rank if mask else 0
    text = spec(
        op,
        f"{queries} s _",
        query=f"{queries} s _",
        key=f"{keys} _ _",
        value=f"{keys} _ _",
        attn_mask=f"{queries} s _" if mask_rank > 2 else ("", "_", "s _")[mask_rank],
    )
    causal = op.arg("is_causal")
    flops = _dense_flops(op) * (0.5 if causal else 1)
    # A fused kernel keeps one logsumexp for each row, and its own additive form of a boolean mask.
    additive = mask.elements * query.dtype.itemsize if mask and mask.dtype == torch.bool else 0
    # A group of 2^n heads splits evenly.
    group = query.shape[-3] // key.shape[-3] if grouped else 1
    is_uneven = causal and not mask and group.bit_count() > 1
    # SDPA's triangle starts at local row 0, so a shard of the queries needs the other kernel.
    by_formula = (
        causal and not (mask or op.arg("dropout_p")) and has_fused_shapes(query, key, value)
    )
    local = functools.partial(_causal, group, query.shape[-2])
    return Rule(
        text,
        whole=QUERIES if causal and not by_formula else "",
        sizes={"h": key.shape[-3]} if grouped else {},
        uneven=QUERY_HEADS if is_uneven else "",
        skew=(QUERIES, 1.0) if by_formula else None,
        local=local if is_uneven or by_formula else None,
        flops=flops,
        backward_flops=2.5 * flops,
        saved_bytes=4 * math.prod(op.output.shape[:-1]) + additive,
    )


@rule(MASKED_ATTENTION)
def attention_by_formula(op: Op) -> Rule:
    assert isinstance(op.target, MaskedAttention)
    (share, skew, _), rows = op.target.density, f"b (h {QUERY_HEADS}) s _"
    vectors = [  # all but one of their leading dimensions have size 1
        words(
            ["b" if size != 1 else "_" for size in x.shape[:-2]] + ["s", "_"][max(2 - x.rank, 0) :]
        )
        for x in op.arg("vectors")
    ]
    operands = [rows, "b h _ _", "b h _ _", *vectors, *[rows] * bool(op.arg("sinks"))]
    flops = _dense_flops(op) * share
    return Rule(
        f"{', '.join(operands)} -> {rows}",
        sizes={"h": op.arg("key").shape[1]},
        skew=(QUERIES, skew) if skew else None,
        local=functools.partial(_by_formula, op.output.shape[2]),
        flops=flops,
        backward_flops=2.5 * flops,
        saved_bytes=4 * math.prod(op.output.shape[:-1]),
    )


def _query_at(queries: int, site: Site, args: dict[str, Any]) -> torch.Tensor:
    return site.share(torch.arange(queries, device=args["query"].device), QUERIES)


def _by_formula(queries: int, site: Site, args: dict[str, Any]) -> Any:
    if not site.is_split(QUERIES):
        return site.call(args)
    return site.call(args, query_at=_query_at(queries, site, args))


def _causal(group: int, queries: int, site: Site, args: dict[str, Any]) -> Any:
    """Attends with this rank's queries, and its share of each GQA group's query heads.

    If the ranks don't divide a group, such as 7 heads on 2 ranks, the other heads get zeros.
    """

    def attend(query: torch.Tensor) -> Any:
        if not site.is_split(QUERIES):
            return site.call(args, query=query)
        operands, query_at = (query, args["key"], args["value"]), _query_at(queries, site, args)
        return masked_attention(*operands, CAUSAL, scale=args.get("scale"), query_at=query_at)

    if not site.is_split(UNEVEN):
        return attend(args["query"])
    query = args["query"].unflatten(-3, (-1, group))
    mine = site.share(torch.arange(group, device=query.device), UNEVEN)
    found = attend(query.index_select(-3, mine).flatten(-4, -3))
    whole = found.new_zeros((*query.shape[:-1], found.shape[-1]))
    return whole.index_copy_(-3, mine, found.unflatten(-3, (-1, len(mine)))).flatten(-4, -3)


@rule("lstm gru rnn_tanh rnn_relu")
def recurrent(op: Op) -> Rule | None:
    if "batch_first" not in op.args:  # a packed sequence
        return None
    sequence = "b _ _" if op.arg("batch_first") else "_ b _"
    steps = math.prod(op.inputs[0].shape[:2])
    matrices = [weight for weight in op.arg("params") if weight.rank == 2]
    flops = 2.0 * steps * sum(matrix.elements for matrix in matrices)
    states = ["_ b _"] * (len(op.outputs) - 1)
    weights = ["_ " * weight.rank for weight in op.arg("params")]
    return Rule(
        f"{', '.join([sequence, *states, *weights])} -> {', '.join([sequence, *states])}",
        flops=flops,
        backward_flops=2 * flops,
        saved_bytes=steps * sum(matrix.shape[0] for matrix in matrices) * op.output.dtype.itemsize,
    )


@rule("lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def recurrent_cell(op: Op) -> Rule:
    states = ", ".join(["b _"] * len(op.outputs))
    text = spec(op, states, input="b _", hx="b _", w_ih="_ _", w_hh="_ _", b_ih="_", b_hh="_")
    flops = 2.0 * op.output.shape[0] * (op.arg("w_ih").elements + op.arg("w_hh").elements)
    return Rule(text, flops=flops, backward_flops=2 * flops)
