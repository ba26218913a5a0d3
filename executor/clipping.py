"""Clips gradients by the norm that they would have on one device."""

import itertools
import math
from collections.abc import Collection

import torch
import torch.distributed as dist

from costmodel.layout import REPLICATE, axes_with
from executor.grid import Grid
from executor.parameters import Stored


def clip_by_norm(
    parameters: Collection[Stored], grid: Grid, max_norm: float, norm_type: float
) -> torch.Tensor:
    gradients = []
    powers = [torch.zeros((), dtype=torch.float64, device=grid.device)]
    for stored in parameters:
        if stored.parameter.grad is not None:
            gradient = stored.parameter.grad
            # Scaling an alias of a sparse tensor would leave the tensor as it is.
            gradient = gradient if gradient.is_sparse else stored.local(gradient)
            gradients.append(gradient)
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            is_first_copy = grid.index(axes_with(stored.layout, REPLICATE, grid.shape)) == 0
            if is_first_copy and grid.stage == stored.stages[0] and values.numel():
                norm = torch.linalg.vector_norm(values, norm_type).to(grid.device, torch.float64)
                powers.append(norm if norm_type == math.inf else norm**norm_type)

    total = torch.stack(powers).max() if norm_type == math.inf else torch.stack(powers).sum()
    dist.all_reduce(total, dist.ReduceOp.MAX if norm_type == math.inf else dist.ReduceOp.SUM)
    total = total if norm_type == math.inf else total ** (1 / norm_type)
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)  # as torch.nn.utils.clip_grad_norm_ does
    for gradient in gradients:
        gradient.mul_(scale.to(gradient.device, gradient.dtype))
    # A frozen stage has no gradient to take the dtype from.
    trained = (x.parameter for x in parameters if x.parameter.requires_grad and not x.is_here)
    like = next(itertools.chain(gradients, trained), None)
    return total.to(torch.float32 if like is None else like.dtype.to_real())
