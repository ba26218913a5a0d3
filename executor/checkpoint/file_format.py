"""The checkpoint format: tensors in chunks, a file of plain values, and a JSON index.

The chunks are as torch.distributed.checkpoint stores them. Its own index is a pickle, which could
run code and changes with torch, so reading goes by a JSON copy. Each save writes a new subfolder,
and commits by renaming that copy into place. Every later release must read what this one writes.
"""

import contextlib
import hashlib
import io
import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from costmodel.errors import ShardwrightError, first_line
from costmodel.layout import Shape
from executor.comm.boxes import Box
from executor.init.weight_files import LazyTensor

FORMAT = 2
INDEX_FILE = "shardwright-checkpoint.json"
VALUES_FILE = "values.pt"
SUBFOLDER = re.compile(r"shards-[0-9a-f]{8}")
# A numpy scalar or a generator's state is plain data too.
_NUMPY_TYPES: list[Any] = [
    np.ndarray,
    np.dtype,
    np.zeros(1).__reduce__()[0],
    np.float64().__reduce__()[0],
    *{type(np.dtype(code)) for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"},
]


class Damaged(ShardwrightError):
    def __init__(self, folder: Path, cause: str) -> None:
        super().__init__(f"the checkpoint {folder} is damaged: {cause}. Copy it again if you can.")


class Chunk(NamedTuple):
    """One shard of a tensor, and the bytes of a file into which `torch.save` wrote it."""

    starts: Shape
    sizes: Shape
    file: str
    offset: int
    length: int


@dataclass(frozen=True)
class Chunked(LazyTensor):
    folder: Path
    chunks: tuple[Chunk, ...]

    def check(self, box: Box) -> None:
        """Verifies the checksums of the chunks that overlap `box`, before any is loaded."""
        for chunk, _ in self._within(box):
            _checked_bytes(self.folder, chunk.file, chunk.offset, chunk.length)

    def fill(self, part: torch.Tensor, box: Box) -> None:
        for chunk, shared in self._within(box):
            block = decode(_checked_bytes(self.folder, chunk.file, chunk.offset, chunk.length))
            corner = [side.start for side in box]
            part[_shifted(shared, corner)].copy_(block[_shifted(shared, chunk.starts)])

    def _within(self, box: Box) -> Iterator[tuple[Chunk, Box]]:
        for chunk in self.chunks if all(side.start < side.stop for side in box) else ():
            shared = tuple(
                slice(max(side.start, start), min(side.stop, start + size))
                for side, start, size in zip(box, chunk.starts, chunk.sizes, strict=True)
            )
            if all(side.start < side.stop for side in shared):
                yield chunk, shared


def _shifted(box: Box, corner: Shape | list[int]) -> Box:
    return tuple(
        slice(side.start - at, side.stop - at) for side, at in zip(box, corner, strict=True)
    )


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    tensors: dict[str, Chunked]
    values: dict[str, Any]


def read(folder: Path) -> Checkpoint:
    """Opens a checkpoint, and checks its index and file sizes. Reads no chunk; needs no ranks."""
    index = _read_index(folder)
    for name, size in index["files"].items():
        with _reading(folder, name):
            found = (folder / name).stat().st_size
        if found != size:
            raise Damaged(folder, f"{name} has {found:,} bytes, and {size:,} were written")
    tensors = {
        key: Chunked(
            key,
            tuple(fields["shape"]),
            getattr(torch, fields["dtype"]),
            folder,
            tuple(Chunk(*chunk) for chunk in fields["chunks"]),
        )
        for key, fields in index["tensors"].items()
    }
    name = index["values"]
    stored = _checked_bytes(folder, name, 0, index["files"][name])
    try:
        return Checkpoint(folder, tensors, _migrated(decode(stored)))
    except Exception as error:
        raise ShardwrightError(
            f"the checkpoint {folder} holds {_refused_type(stored, error)}, and loading that "
            "could run code. If you trust it, pass that class to "
            "torch.serialization.add_safe_globals first."
        ) from None


def _migrated(values: dict[str, Any]) -> dict[str, Any]:
    """Brings any format's values up to today's. Format 1 lacked the state that forward updates."""
    return {"updated": {"buffers": {}, "python": {}}, "left_out": []} | values


def _read_index(folder: Path) -> dict[str, Any]:
    if not os.path.exists(folder / INDEX_FILE):
        raise ShardwrightError(f"there is no whole checkpoint in {folder}. Check the path.")
    with _reading(folder, INDEX_FILE):
        document = json.loads((folder / INDEX_FILE).read_bytes())
        version, is_newer = document["format"], document["format"] > FORMAT
    if is_newer:
        raise ShardwrightError(
            f"the checkpoint {folder} has format {version}, and this release reads up to {FORMAT}. "
            "Upgrade shardwright."
        )
    if document.get("checksum") != _checksum(document.get("index")):
        raise Damaged(folder, f"{INDEX_FILE} doesn't match its checksum")
    return dict(document["index"])


@contextlib.contextmanager
def _reading(folder: Path, name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise Damaged(folder, f"{name} is missing") from None
    except OSError as error:
        raise ShardwrightError(
            f"can't read {folder / name}: {error.strerror}. Every rank must be able to."
        ) from None
    except MemoryError:
        raise
    except Exception:
        raise Damaged(folder, f"{name} is cut short or has changed") from None


def _checked_bytes(folder: Path, name: str, offset: int, length: int) -> bytes:
    with _reading(folder, name), open(folder / name, "rb") as file:
        file.seek(offset)
        stored = file.read(length)
        # torch.save writes an archive with checksums, which torch.load never looks at.
        if zipfile.ZipFile(io.BytesIO(stored)).testzip() is not None:
            raise ValueError(name)
    return stored


def decode(stored: bytes) -> Any:
    with _allowing_numpy():
        return torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)


def encode(value: object, what: str) -> bytes:
    """Serialises `value`, and refuses what a `weights_only` load couldn't read back."""
    buffer = io.BytesIO()
    try:
        save_with_checksums(value, buffer)
        decode(buffer.getvalue())
    except ShardwrightError as error:  # a sharded tensor, in a container that isn't looked into
        raise ShardwrightError(f"{what} holds a sharded tensor outside dicts and lists.") from error
    except Exception as error:
        raise ShardwrightError(
            f"{what} holds {_refused_type(buffer.getvalue(), error)}, which a checkpoint can't. "
            "Keep to tensors, numbers, strings, lists and dicts, as an object's state_dict() does."
        ) from None
    return buffer.getvalue()


def save_with_checksums(value: object, file: BinaryIO) -> None:
    had_checksums = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(True)
    try:
        torch.save(value, file)
    finally:
        torch.serialization.set_crc32_options(had_checksums)


def plain_part(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The `settings` that a checkpoint can hold, leaving out functions and other objects."""
    kept = {}
    for key, value in settings.items():
        with contextlib.suppress(ShardwrightError):
            encode(value, key)
            kept[key] = value
    return kept


def _allowing_numpy() -> contextlib.AbstractContextManager[None]:
    """On exit, torch forgets the types that it was given, even those that the user had allowed."""
    allowed = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([x for x in _NUMPY_TYPES if x not in allowed])


def _refused_type(stored: bytes, error: Exception) -> str:
    """Names what a `weights_only` load refuses in `stored`, for an error's message."""
    with contextlib.suppress(Exception), _allowing_numpy():  # it may not even have been pickled
        return f"a {min(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(stored)))}"
    return f"something that isn't plain data ({first_line(error)})"


def _checksum(index: object) -> str:
    return hashlib.sha256(json.dumps(index, sort_keys=True).encode()).hexdigest()
