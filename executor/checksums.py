"""A checksum of tensors that is cheap enough for every step."""

import zlib
from collections.abc import Iterable

import torch

from executor.collectives import as_bytes

_ROW_WORDS = 1024


def quick_checksum(tensors: Iterable[torch.Tensor]) -> int:
    """Each tensor's bytes are folded on its own device into the sums of a matrix's rows and
    columns, so that a change of order shows too."""
    checksum = 0
    for tensor in tensors:
        if tensor.is_meta:
            continue
        raw = as_bytes(tensor.detach().to_dense())
        if folded := len(raw) - len(raw) % (8 * _ROW_WORDS):
            aligned = raw.clone() if raw.storage_offset() % 8 else raw
            words = aligned[:folded].view(torch.int64).view(-1, _ROW_WORDS)
            sums = torch.cat([words.sum(0), words.sum(1)])
            raw = torch.cat([sums.view(torch.uint8), raw[folded:]])
        checksum = zlib.crc32(raw.cpu().numpy().data, checksum)
    return checksum
