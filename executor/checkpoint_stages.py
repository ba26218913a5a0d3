"""Joins what the stages of a pipeline have to save, so that it reads as any other plan's would."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from executor.checkpoint_files import Piece, decode, encode
from executor.grid import Grid
from executor.parameter_groups import joined
from executor.parameters import Stored


def join(
    pieces: dict[str, Piece],
    optimizer: dict[str, Any] | None,
    stored: Mapping[str, Stored],
    grid: Grid,
) -> dict[str, Any] | None:
    """Add an empty piece of each other stage's tensors, and return all the optimizer's values."""
    kinds = {key: (piece.shape, piece.local.dtype) for key, piece in pieces.items()}
    told: list[Any] = [None] * grid.stages
    # Encoded, so that no tensor arrives on the device that its sender has.
    own = kinds, encode(optimizer, "the optimizer's state")
    dist.all_gather_object(told, own, group=grid.across(grid.all_stages))
    for kinds, _ in told:
        for key, (shape, dtype) in kinds.items():
            pieces.setdefault(key, Piece(torch.empty(0, dtype=dtype), shape, ()))
    if optimizer is None:
        return None
    by_stage = [values for _, encoded in told if (values := decode(encoded))]
    return optimizer | {
        "state": {name: state for values in by_stage for name, state in values["state"].items()},
        "groups": joined([values["groups"] for values in by_stage], list(stored)),
    }
