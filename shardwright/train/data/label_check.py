"""Refuses a model whose loss takes a label for its own token, and not for the one before it.

transformers' shared loss shifts the labels. Some models have a loss of their own, and of those the
decoders taken from encoder-decoder models don't shift. They would learn to copy their input.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor.parallel import Parallel
from shardwright.train.batches import IGNORED_LABEL


def has_own_loss(model: Any) -> bool:
    """Only then is the check worth the trace of an evaluation."""
    return "loss_function" not in inspect.unwrap(type(model).forward).__code__.co_names


def check_shift(parallel: Parallel, batch: Mapping[str, torch.Tensor]) -> None:
    """A first label has no token before it, so the loss must ignore it. Needs all ranks."""

    def loss(first: int) -> torch.Tensor:
        labels = torch.full_like(batch["labels"], IGNORED_LABEL)
        labels[:, 0] = first
        return torch.tensor(float(parallel.evaluate({**batch, "labels": labels})))

    # A mean over no token is NaN, or just an auxiliary loss.
    if not loss(0).isclose(loss(IGNORED_LABEL), rtol=0.1, equal_nan=True):
        raise ShardwrightError(
            "this model's loss doesn't shift its labels, so it would learn to copy --data. Write a "
            "shardwright.Job whose batches have each token's successor as its label."
        )
