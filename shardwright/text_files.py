"""Reads a text or JSON Lines file a piece at a time, however it was saved."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TextIO

from costmodel.errors import ShardwrightError

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PIECE_CHARACTERS = 2**15
RECORD_EXAMPLE = 'Each line must be like {"text": "..."}.'


class Place(NamedTuple):
    position: int  # as `tell` gives it
    line: int
    starts_line: bool


@dataclass(frozen=True)
class TextFile:
    """A piece is a list of whole documents from JSON Lines, or else a stretch of the one text."""

    path: Path
    pieces: tuple[Place, ...]
    digest: str  # of the text, and not of how it was saved
    stamp: tuple[int, int]

    @property
    def is_json(self) -> bool:
        return _is_json(self.path)

    def read(self, numbers: Iterable[int]) -> Iterator[list[str]]:
        with _opened(self.path) as file:
            if _stamp(self.path) != self.stamp:
                raise ShardwrightError(
                    f"{self.path} has changed during the run. Train on a copy that stays as it is."
                )
            for number in numbers:
                yield _piece(file, self.path, self.pieces[number])[0]


def scan(path: Path) -> TextFile:
    """Read the file through once, so that a bad line is found now and not hours into a run."""
    pieces, digest, place = [], hashlib.sha256(), Place(0, 1, True)
    with _opened(path) as file:
        stamp = _stamp(path)
        while True:
            texts, following = _piece(file, path, place)
            if not texts:
                break
            pieces.append(place)
            place = following
            digest.update("\0".join([*texts, ""]).encode())
    if not pieces:
        raise ShardwrightError(f"{path} holds no text. Check that it is the right file.")
    return TextFile(path, tuple(pieces), digest.hexdigest(), stamp)


def read_documents(path: Path) -> list[str]:
    """All of a small file."""
    file = scan(path)
    texts = list(itertools.chain.from_iterable(file.read(range(len(file.pieces)))))
    return texts if file.is_json else ["".join(texts)]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        # A bad byte is kept for now, so that its line can be named.
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            yield file
    except OSError as error:
        raise ShardwrightError(f"can't read {path}: {error.strerror}. Check the path.") from None


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, int(status.st_mtime)


def _is_json(path: Path) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES


def _piece(file: TextIO, path: Path, place: Place) -> tuple[list[str], Place]:
    """The piece that starts at `place`, without its blank lines, and the place of the next."""
    position, number, starts_line = place
    file.seek(position)
    is_json, size = _is_json(path), 0
    limit = -1 if is_json else PIECE_CHARACTERS  # a text may be one endless line
    texts: list[str] = []
    while size < PIECE_CHARACTERS and (line := file.readline(limit)):
        if not _is_unicode(line):
            raise ShardwrightError(f"{path}, line {number}: not UTF-8. Save it as UTF-8.")
        if not line.endswith("\n") and _is_at_end(file):
            line += "\n"
        if starts_line:
            line = line.removeprefix("\ufeff")  # where files were joined
        text = _record_text(line, path, number) if is_json and line.strip() else line
        if text.strip() or not (starts_line and line.endswith("\n")):
            texts.append(text)
            size += len(text)
        starts_line = line.endswith("\n")
        number += starts_line
    texts = texts if is_json or not texts else ["".join(texts)]
    return texts, Place(file.tell(), number, starts_line)


def _is_at_end(file: TextIO) -> bool:
    position = file.tell()
    is_at_end = not file.read(1)
    file.seek(position)
    return is_at_end


def _is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _record_text(line: str, path: Path, number: int) -> str:
    def refusal(problem: str, fix: str = RECORD_EXAMPLE) -> ShardwrightError:
        return ShardwrightError(f"{path}, line {number}{problem}. {fix}")

    try:
        record = json.loads(line.removesuffix("\n"))
    except json.JSONDecodeError as error:
        raise refusal(f", column {error.colno}: not JSON ({error.msg})") from None
    except (ValueError, RecursionError) as error:
        raise refusal(f": can't be read ({error})") from None
    if not isinstance(record, dict) or "text" not in record:
        keys = f", only {', '.join(map(repr, record))}" if isinstance(record, dict) else ""
        raise refusal(f": no 'text' key{keys if record else ''}")
    text = record["text"]
    if not isinstance(text, str):
        raise refusal(": 'text' is not a string")
    if not _is_unicode(text):
        raise refusal(": a \\u escape is half a character", "Remove it.")
    return text
