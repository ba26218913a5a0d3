"""The fused op for attention whose mask is a formula, with optional sinks and soft-capping."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from planner.rules.kernels.attention_blockwise import blockwise_attention
from planner.rules.kernels.attention_flex import compiled_flex, has_flex_kernel
from planner.rules.kernels.attention_masks import Density, Formula, tile_side, with_positions


def masked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Formula,
    vectors: Sequence[Tensor] = (),
    sinks: Tensor | None = None,
    scale: float | None = None,
    cap: float | None = None,
    query_at: Tensor | None = None,
) -> Tensor:
    """softmax(scores) V over the keys that `mask` shows, or zeros for a query that sees none.

    The scores are scale * Q K^T, or with a `cap`, cap * tanh(scale * Q K^T). A sink is one more
    score in the softmax, with no value. `query_at` has the queries' positions, if they are a shard.
    """
    if query_at is None:
        query_at = torch.arange(query.shape[2], device=query.device)
    operands = query, key, value, with_positions(vectors, query_at, key.shape[2])
    scale = query.shape[3] ** -0.5 if scale is None else scale
    found = None
    if _runs_flex(query, value):
        found = compiled_flex(operands, mask, scale, cap, tile_side(key.shape[2]))
    output, logsumexp = found or blockwise_attention(*operands, repr(mask), scale, cap)
    if sinks is not None:
        output = output * (logsumexp[..., None] - sinks).sigmoid().to(output.dtype)
    return output


def _runs_flex(query: Tensor, value: Tensor) -> bool:
    if not query.is_cuda:
        return False
    major, minor = torch.cuda.get_device_capability(query.device)
    return has_flex_kernel(query.dtype, (query.shape[3], value.shape[3]), 10 * major + minor)


@dataclass(frozen=True)
class MaskedAttention:
    """The op's target. `density` is the example batch's, and serves only its price and MFU."""

    density: Density

    __call__ = staticmethod(masked_attention)
