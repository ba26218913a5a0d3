"""Hands each rank's pieces of tensors to torch.distributed.checkpoint.

Its planner knows DTensors, but not a sparse table's plain part, so all go as boxes.
"""

import errno
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType

from costmodel.errors import first_line
from executor import control
from executor.checkpoint_files import Chunk, Piece


class _Planner(dcp.DefaultSavePlanner):
    """Of the ranks that hold one box, its base class picks the one with least to write."""

    def __init__(self, pieces: Mapping[str, Piece]) -> None:
        super().__init__(flatten_state_dict=False)
        self._pieces = pieces

    def create_local_plan(self) -> dcp.SavePlan:
        items = []
        for key, (local, shape, box) in self._pieces.items():
            if local.numel():
                starts = torch.Size([side.start for side in box])
                chunk = dcp.ChunkStorageMetadata(starts, local.shape)
                data = TensorWriteData(chunk, TensorProperties(local.dtype), torch.Size(shape))
                index = MetadataIndex(key, starts)
                items.append(dcp.WriteItem(index, WriteItemType.SHARD, tensor_data=data))
        self.plan = dcp.SavePlan(items)
        return self.plan

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        return self._pieces[index.fqn].local.to_dense()


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.chunks: dict[str, list[Chunk]] = defaultdict(list)

    def finish(self, metadata: dcp.Metadata, results: list[list[Any]]) -> None:
        """Only rank 0 is called."""
        super().finish(metadata, results)
        places = {result.index: result.storage_data for own in results for result in own}
        for key, tensor in metadata.state_dict_metadata.items():
            assert isinstance(tensor, dcp.TensorStorageMetadata)
            for chunk in tensor.chunks:
                at = places[MetadataIndex(key, chunk.offsets)]
                box = tuple(chunk.offsets), tuple(chunk.sizes)
                self.chunks[key].append(Chunk(*box, at.relative_path, at.offset, at.length))

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            # torch.save buries a full disk under an error of its own, and only one is passed on.
            cause: BaseException | None = error
            while cause and not isinstance(cause, OSError):
                cause = cause.__context__
            raise cause or error from None


def write_chunks(folder: Path, pieces: Mapping[str, Piece]) -> dict[str, list[Chunk]]:
    """Rank 0 learns where all pieces went. If one rank can't write, all raise an OSError."""
    writer = _Writer(folder)
    try:
        dcp.save({}, storage_writer=writer, planner=_Planner(pieces), process_group=control.group())
    except dcp.CheckpointException as failed:
        rank, (error, _) = min(failed.failures.items())
        cause = getattr(error, "strerror", None) or first_line(error)
        raise OSError(errno.EIO, f"{cause} (on rank {rank})") from None
    return writer.chunks
