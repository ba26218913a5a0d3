"""Checksums of tensors that are cheap enough for every step."""

import zlib
from collections.abc import Iterable, Mapping

import torch

from executor.collectives import as_bytes
from planner.torch_internals import version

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


class Checksums:
    """Of tensors that seldom change, such as buffers: each is read again only after a write."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[torch.Tensor, int, int]] = {}

    def of(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
        for name, tensor in tensors.items():
            known = self._known.get(name)
            if not known or known[0] is not tensor or known[1] != version(tensor):
                self._known[name] = tensor, version(tensor), quick_checksum([tensor])
        return {name: self._known[name][2] for name in tensors}

    def trust(self, name: str, tensor: torch.Tensor) -> None:
        """All ranks have just given it the same values."""
        self._known[name] = tensor, version(tensor), 0
