"""Finds the files that --data names, and makes a seekable copy of those that aren't plain text."""

import glob
import json
import lzma
import shutil
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.errors import ShardwrightError, first_line
from executor.init.checkpoint_keys import listed
from shardwright.commands.messages import say
from shardwright.hf.model_files import import_extra
from shardwright.train.data import records

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
DATA_SUFFIXES = (".txt", *JSON_SUFFIXES, *PARQUET_SUFFIXES)
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd", ".lz4": "lz4", ".xz": "xz"}
_PARQUET_ROWS = 64  # that are decoded at a time


class DataSource(NamedTuple):
    name: Path  # as the user knows it
    path: Path  # of its UTF-8 text
    suffix: str  # of its name, less a codec's

    def place(self, number: int) -> str:
        return f"{self.name}, {'row' if self.suffix in PARQUET_SUFFIXES else 'line'} {number}"


def find_files(given: Path, out: Path) -> list[Path]:
    """The file, or those of a folder or a glob, sorted. It passes over the run's folder `out`."""
    if given.exists() and not given.is_dir():
        return [given]
    pattern = f"{glob.escape(str(given))}/**" if given.is_dir() else str(given.expanduser())
    found = [x for x in sorted(map(Path, glob.glob(pattern, recursive=True))) if not x.is_dir()]
    if out.resolve() not in given.resolve().parents:
        found = [path for path in found if not path.resolve().is_relative_to(out.resolve())]
    if not found:
        raise ShardwrightError(f"can't read {given}: no such file. Check the path.")
    others = {x for x in found if given.is_dir() and _suffix(x) not in DATA_SUFFIXES}
    if not (files := [path for path in found if path not in others]):
        raise ShardwrightError(
            f"{given} holds no {', '.join(DATA_SUFFIXES)} file. Name its files: '{given}/*'"
        )
    left_out = f", and not {listed(sorted(map(str, others)))}" if others else ""
    say(f"Reading {listed(list(map(str, files)))}{left_out}")
    return files


def is_stream(path: Path) -> bool:
    is_descriptor = path == Path("/dev/stdin") or path.parent == Path("/dev/fd")
    return path.exists() and (is_descriptor or not (path.is_file() or path.is_dir()))


def open_source(name: Path, scratch: Path) -> DataSource:
    """Decodes a pipe, a compressed file or Parquet into `scratch`. Plain text stays where it is."""
    path, suffix, codec = name, _suffix(name), CODECS.get(name.suffix.lower())
    if suffix in (".csv", ".tsv"):
        warnings.warn(
            f"{name} is read as plain text, with its header. For records, save it as JSON Lines.",
            stacklevel=1,
        )
    pyarrow = import_extra("pyarrow") if codec or suffix in PARQUET_SUFFIXES else None
    try:
        if is_stream(name):
            with open(name, "rb") as pipe:
                path = _copied(pipe, scratch)
        if pyarrow and codec:
            with lzma.open(path) if codec == "xz" else pyarrow.input_stream(path, codec) as packed:
                path = _copied(packed, scratch)
        if suffix in PARQUET_SUFFIXES:
            path = _as_json_lines(path, name, scratch)
    except (OSError, EOFError, ValueError, NotImplementedError, lzma.LZMAError) as error:
        raise ShardwrightError(
            f"can't decode {name}: {first_line(error).rstrip('.')}. Check that it is complete and "
            f"what its suffix says, and that {scratch.parent} has room for it."
        ) from None
    return DataSource(name, path, suffix)


def new_file(scratch: Path) -> Any:
    scratch.mkdir(parents=True, exist_ok=True)
    return tempfile.NamedTemporaryFile(dir=scratch, delete=False)


def _suffix(path: Path) -> str:
    return Path(path.stem if path.suffix.lower() in CODECS else path.name).suffix.lower()


def _copied(stream: Any, scratch: Path) -> Path:
    with new_file(scratch) as copy:
        shutil.copyfileobj(stream, copy)
    return Path(copy.name)


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object the keys of all in its column, and a template would print them."""
    if isinstance(value, dict):
        return {key: _without_nulls(x) for key, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_json_lines(path: Path, name: Path, scratch: Path) -> Path:
    parquet = import_extra("pyarrow.parquet")
    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as table:
        names = table.schema_arrow.names
        if not (columns := [key for key in records.KEYS if key in names]):
            raise ShardwrightError(f"the columns of {name} are {listed(names)}. {records.FORMS}")
        with new_file(scratch) as copy:
            for batch in table.iter_batches(_PARQUET_ROWS, columns=columns, use_threads=False):
                for row in batch.to_pylist():  # what JSON can't hold, such as bytes, becomes null
                    fields = {key: _without_nulls(value) for key, value in row.items()}
                    line = json.dumps(fields, ensure_ascii=False, default=lambda _: None)
                    copy.write(f"{line}\n".encode())
    return Path(copy.name)
