"""An attention mask as a formula over vectors, each with one number for each query or each key.

"A key no later than the query, within its window, in its document, and no padding" is one such
formula. It is evaluated on intervals, which tells for a whole tile of scores whether all, some or
none are visible. So the mask is never built, and hidden tiles are skipped.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

# A vector's index, ("number", n), or an operator and its operands, which are formulas:
# le, and, or, not; add, sub, abs.
Formula = Any
Interval = tuple[Any, Any]  # the lowest and highest value. For flags: whether all are true, and any

QUERY_AT, KEY_AT = 0, 1  # the first two vectors are the positions, and the model's own follow
CAUSAL: Formula = ("le", KEY_AT, QUERY_AT)
TILE = 128  # queries and keys along a tile's side: flex attention's default
_MOST_KEY_TILES = 512
_MOST_SAMPLED_TILES = 64


class Density(NamedTuple):
    """The `share` of the scores that a kernel computes, and how it grows along the queries.

    At x in [-1, 1], from the first query to the last, it is about share * (1 + skew * x).
    """

    share: float = 1.0
    skew: float = 0.0
    hidden: float = 0.0  # of the computed scores, taken as half of each tile that is partly visible


def bounds(formula: Formula, vectors: Sequence[Interval]) -> Interval:
    """An interval that holds the formula's value, which is exact where the vectors' are."""
    if isinstance(formula, int):
        return vectors[formula]
    operator = formula[0]
    if operator == "number":
        return formula[1], formula[1]
    low, high = bounds(formula[1], vectors)
    if operator == "not":
        return ~high, ~low
    if operator == "abs":
        return torch.maximum(low, -high).clamp(min=0), torch.maximum(-low, high)
    other_low, other_high = bounds(formula[2], vectors)
    if operator == "le":
        return high <= other_low, low <= other_high
    if operator == "add":
        return low + other_low, high + other_high
    if operator == "sub":
        return low - other_high, high - other_low
    if operator == "and":
        return low & other_low, high & other_high
    return low | other_low, high | other_high


def visible(formula: Formula, vectors: Sequence[torch.Tensor]) -> torch.Tensor:
    found: torch.Tensor = bounds(formula, [(vector, vector) for vector in vectors])[0]
    return found


def with_positions(
    vectors: Sequence[torch.Tensor], query_at: torch.Tensor, keys: int
) -> list[torch.Tensor]:
    """All of a formula's vectors, as (batch, queries, keys) with 1 where they don't vary."""
    every = query_at[:, None], torch.arange(keys, device=query_at.device), *vectors
    return [vector[None, None, None].flatten(0, -3) for vector in every]


def tile_side(keys: int) -> int:
    """Flex attention saves lists of all tiles, so those of a very long sequence are larger."""
    side = TILE
    while keys > _MOST_KEY_TILES * side:
        side *= 2
    return side


def tile_intervals(vector: torch.Tensor, side: int) -> Interval:
    """The vector's lowest and highest number in each tile."""
    dim = 1 if vector.shape[1] > 1 else 2
    length = vector.shape[dim]
    padded = torch.arange((length + side - 1) // side * side, device=vector.device)
    tiled = vector.index_select(dim, padded.clamp(max=length - 1)).unflatten(dim, (-1, side))
    return tiled.amin(dim + 1), tiled.amax(dim + 1)


def tiles(formula: Formula, vectors: Sequence[torch.Tensor], side: int) -> Interval:
    """For (batch or 1, query tiles, key tiles): whether all scores are visible, and any may be."""
    intervals = [tile_intervals(vector, side) for vector in vectors]
    shape = -1, intervals[QUERY_AT][0].shape[1], intervals[KEY_AT][0].shape[2]
    full, some = bounds(formula, intervals)
    return full.expand(shape), some.expand(shape)


def density(formula: Formula, intervals: Sequence[Interval]) -> Density:
    """From the vectors' intervals in each tile. Of many query tiles it takes an even sample."""
    count = intervals[QUERY_AT][0].shape[1]
    sampled = min(count, _MOST_SAMPLED_TILES)
    rows = (2 * torch.arange(sampled) + 1) * count // (2 * sampled)
    picked = [tuple(x[:, rows] if x.shape[1] > 1 else x for x in pair) for pair in intervals]
    full, shares = (x.float().mean((0, 2)).expand(sampled) for x in bounds(formula, picked))
    x = (2 * torch.arange(sampled) + 1) / sampled - 1
    share = max(float(shares.mean()), 1 / intervals[KEY_AT][0].shape[2])
    skew = min(1.0, 3 * abs(float(shares @ x)) / sampled / share)
    return Density(round(share, 6), round(skew, 2), round((1 - float(full.mean()) / share) / 2, 6))
