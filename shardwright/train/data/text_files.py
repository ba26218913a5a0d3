"""Indexes UTF-8 text and JSON Lines files in pieces of 32K characters, for random access."""

import contextlib
import hashlib
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from costmodel.errors import ShardwrightError
from shardwright.train.data import records, sources
from shardwright.train.data.records import Record
from shardwright.train.data.sources import DataSource

PIECE_CHARACTERS = 2**15
_RECORD_START = re.compile(r'[\s\ufeff]*\[?\s*\{\s*"')


class FilePosition(NamedTuple):
    position: int  # as `file.tell()` gives it
    line: int
    starts_line: bool


@dataclass(frozen=True)
class TextFile:
    source: DataSource
    is_json: bool
    stamp: tuple[int, int]  # its size and mtime


class TextPiece(NamedTuple):
    """Some whole records, or a segment of plain text."""

    file: TextFile
    start: FilePosition
    size: int  # in characters


@dataclass(frozen=True)
class Corpus:
    """The scanned files of --data or --eval-data."""

    name: Path
    pieces: tuple[TextPiece, ...]
    digest: str  # of the content, and not of how it was saved
    is_text: bool  # whether it has no conversation and no completion

    def read(self, numbers: Iterable[int]) -> Iterator[dict[int, Record]]:
        """Each piece's records, by line."""
        pieces = map(self.pieces.__getitem__, numbers)
        for file, group in itertools.groupby(pieces, lambda piece: piece.file):
            with opened(file.source.path) as stream:
                if _stamp(file.source.path) != file.stamp:
                    raise ShardwrightError(
                        f"{file.source.name} has changed during the run. Train on a copy that "
                        "stays as it is."
                    )
                for piece in group:
                    yield _piece(stream, file, piece.start)[0]


def scan(name: Path, files: Iterable[DataSource]) -> Corpus:
    """Reads the files once, to index their pieces, hash their content and refuse any bad line."""
    pieces: list[TextPiece] = []
    digest, is_blank, is_text = hashlib.sha256(), True, True
    for source in files:
        with opened(source.path) as stream:
            is_json = source.suffix in (*sources.JSON_SUFFIXES, *sources.PARQUET_SUFFIXES)
            is_json = is_json or _has_records(stream.read(PIECE_CHARACTERS))
            file, start = TextFile(source, is_json, _stamp(source.path)), FilePosition(0, 1, True)
            while True:
                found, following = _piece(stream, file, start)
                if not found:
                    break
                texts = list(map(str, found.values()))
                pieces.append(TextPiece(file, start, sum(map(len, texts))))
                start, is_blank = following, is_blank and all(map(str.isspace, texts))
                is_text = is_text and all(isinstance(x, str) for x in found.values())
                digest.update(("\0".join(texts) + "\0" * is_json).encode())
            digest.update(b"" if is_json else b"\0")
    if is_blank:
        raise ShardwrightError(f"{name} holds no text. Check that it is the right file.")
    if not is_text and (plain := next((x.file for x in pieces if not x.file.is_json), None)):
        raise ShardwrightError(
            f"{plain.source.name} is plain text, among files of conversations or completions. "
            "Name only those, with a glob."
        )
    return Corpus(name, tuple(pieces), digest.hexdigest(), is_text)


@contextlib.contextmanager
def opened(path: Path, newline: str | None = "") -> Iterator[TextIO]:
    try:
        # A bad byte is kept for now, so that its line can be named.
        with open(path, encoding="utf-8-sig", errors="surrogateescape", newline=newline) as file:
            yield file
    except OSError as error:
        raise ShardwrightError(f"can't read {path}: {error.strerror}. Check the path.") from None


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, int(status.st_mtime)


def _has_records(start: str) -> bool:
    """Whether half of the lines are JSON objects. A pipe or a part-00000 has no suffix to tell."""
    if _RECORD_START.match(start) and start.split("\n")[0].strip() in ("[", "{"):
        return True  # indented JSON, which is refused as such
    are_records = [bool(_RECORD_START.match(line)) for line in start.split("\n") if line.strip()]
    return 2 * sum(are_records) >= len(are_records) > 0


def _piece(
    stream: TextIO, file: TextFile, start: FilePosition
) -> tuple[dict[int, Record], FilePosition]:
    """Reads the piece at `start`. Returns its records by line, and where the next piece starts."""
    position, number, starts_line = start
    stream.seek(position)
    limit = -1 if file.is_json else PIECE_CHARACTERS  # a text may be one endless line
    found: dict[int, Record] = {}
    lines, size = [], 0
    while size < PIECE_CHARACTERS and (line := _line(stream, limit)):
        if starts_line:
            line = line.removeprefix("\ufeff")  # where files were joined
        try:
            if not line.isascii() and records.SURROGATE.search(line):
                raise records.BadRecord(
                    "not UTF-8. Save it as UTF-8. A compressed or Parquet file needs its suffix."
                )
            if not file.is_json:
                lines.append(line)
                size += len(line)
            elif record := records.parse_record(line):
                found[number] = record
                size += len(str(record))
        except records.BadRecord as error:
            raise ShardwrightError(f"{file.source.place(number)}: {error}") from None
        starts_line = line.endswith(("\n", "\r"))
        number += starts_line
    if size and not file.is_json:
        found[start.line] = "".join(lines)
    return found, FilePosition(stream.tell(), number, starts_line)


def _line(file: TextIO, limit: int) -> str:
    """CRLF reads as LF, and a lone CR stays."""
    line = file.readline(limit)
    if len(line) == limit and line.endswith("\r"):
        position = file.tell()
        if file.read(1) == "\n":
            line += "\n"
        else:
            file.seek(position)
    return line.replace("\r\n", "\n")
