"""Refuses --pack for a model in which a sample would see the one before it.

Only `position_ids` tell a model where a sample starts. Recurrent layers ignore them, which the
model's structure shows. So do some attention masks, which nothing declares, so that is measured.
"""

import inspect
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor.parallel import Parallel
from planner.options import BF16, FP8
from shardwright.train.batches import IGNORED_LABEL

_TRIALS = 3
# Of the loss. Without a leak only the sizes of experts' matmuls differ, and so their rounding.
_TOLERANCE, _HALF_TOLERANCE = 2e-6, 2e-3


def check_layers(model: Any) -> None:
    """Fresh random weights may leak too little to measure, and more as they train."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        raise _refusal("takes no position_ids")
    kinds = getattr(model.config.get_text_config(), "layer_types", None) or ()
    if "linear_attention" in kinds or any(isinstance(x, torch.nn.Conv1d) for x in model.modules()):
        raise _refusal("has state-space, convolution or linear-attention layers")
    for name, module in model.named_modules():
        is_embedding = isinstance(module, torch.nn.Embedding)
        if is_embedding and "position" in name and module.padding_idx is not None:
            raise _refusal("numbers its positions from after its padding index")


def check_isolation(parallel: Parallel, ids: torch.Tensor) -> None:
    """Evaluates one sample behind different others, in batches like `ids`. Needs all ranks."""
    if (length := ids.shape[1]) < 4:  # no two samples fit
        return
    places, start, words = torch.arange(length), min(8, length - 2), ids.unique()
    positions = places.where(places < start, places - start).repeat(len(ids), 1)

    def loss(trial: int, target: torch.Tensor) -> float:
        row, labels = ids[0].roll(start), torch.full_like(ids, IGNORED_LABEL)
        row[:start] = words[(places[:start] + trial * len(words) // _TRIALS) % len(words)]
        labels[:, start + 1] = target
        batch = {"input_ids": row.repeat(len(ids), 1), "labels": labels, "position_ids": positions}
        return float(parallel.evaluate(batch))

    # The gap between two targets' losses is free of an MoE's load-balancing loss over all tokens.
    losses = [(loss(trial, words[0]), loss(trial, words[-1])) for trial in range(_TRIALS)]
    gaps = [first - second for first, second in losses]
    tolerance = _HALF_TOLERANCE if parallel.plan.precision in (BF16, FP8) else _TOLERANCE
    if max(gaps) - min(gaps) > tolerance * max(1, *losses[0]):
        raise _refusal("lets a packed sample see the one before it")


def _refusal(cause: str) -> ShardwrightError:
    return ShardwrightError(
        f"this model {cause}, so samples can't share a sequence. Leave out --pack."
    )
