"""A fingerprint of a model's weights that is the same under every plan, and gathers no tensor.

Each tensor gives its norm, and its sum weighted by a fixed random number for each position. Both
add up over shards. Unlike a hash, they can allow for the rounding by which machines differ when
they draw the same random weights.
"""

import math
from collections.abc import Mapping

import numpy as np
import torch

from executor.comm import control, ranks
from executor.comm.boxes import Box, whole_box
from executor.tensors.stored import Stored

Fingerprint = Mapping[str, tuple[float, float]]

TOLERANCE = 1e-5  # of the tensor's norm
_BLOCK_ELEMENTS = 2**22


def fingerprint(model: torch.nn.Module, parameters: Mapping[str, Stored]) -> Fingerprint:
    """The norm and weighted sum of each parameter and persistent buffer. Call it on every rank."""
    parts = {}  # replicas count once
    for name, stored in parameters.items():
        shards = stored.shards(stored.parameter)
        if shards.sharding.is_first_replica:
            parts[name] = shards.local, shards.sharding.box(shards.shape)
    saved = model.state_dict(keep_vars=True)
    for name, buffer in model.named_buffers() if ranks.rank() == 0 else ():
        if name in saved and not buffer.is_meta:
            parts[name] = buffer.detach(), whole_box(buffer.shape)
    own: Fingerprint = ranks.together(lambda: {name: _sums(*part) for name, part in parts.items()})
    totals = control.broadcast(control.reduce(own, _added))
    return {name: (math.sqrt(squares), weighted) for name, (squares, weighted) in totals.items()}


def of_tensor(whole: torch.Tensor) -> tuple[float, float]:
    squares, weighted = _sums(whole, whole_box(whole.shape))
    return math.sqrt(squares), weighted


def _added(first: Fingerprint, second: Fingerprint) -> Fingerprint:
    totals = dict(first)
    for name, (squares, weighted) in second.items():
        before = totals.get(name, (0.0, 0.0))
        totals[name] = before[0] + squares, before[1] + weighted
    return totals


def differing(first: Fingerprint, second: Fingerprint) -> set[str]:
    """The names of the tensors whose fingerprints differ by more than rounding."""
    return {
        name
        for name in first.keys() & second.keys()
        if math.dist(first[name], second[name]) > TOLERANCE * first[name][0]
    }


def _sums(part: torch.Tensor, box: Box) -> tuple[float, float]:
    if not part.numel():
        return 0.0, 0.0
    part, squares, weighted = torch.atleast_1d(part), 0.0, 0.0
    box = box or whole_box((1,))
    # numpy promises that this generator's numbers never change.
    first, *others = (
        torch.from_numpy(np.random.RandomState(dim).uniform(0.5, 1.5, int(side.stop)))[side]
        for dim, side in enumerate(box)
    )
    rows = max(1, _BLOCK_ELEMENTS // part[0].numel())
    for block, factors in zip(part.split(rows), first.split(rows), strict=True):
        block = block.real + block.imag if block.is_complex() else block
        values = block.double().nan_to_num(0, 0, 0)  # a mask may hold -inf
        squares += float(values.flatten() @ values.flatten())
        for vector in reversed([factors, *others]):
            values = values @ vector.to(values.device)
        weighted += float(values)
    return squares, weighted
