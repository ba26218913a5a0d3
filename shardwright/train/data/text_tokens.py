"""Tokenizes long documents in segments, with the same result as tokenizing them whole.

A tokenizer needs hundreds of bytes of memory per character, hence the segments. They overlap, since
a cut may fall inside a token and many tokenizers add a space in front: a segment is tokenized up
to a token boundary a little way into the next one, which drops its tokens before that boundary.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from shardwright.train.data.text_files import PIECE_CHARACTERS

CONTEXT_CHARACTERS = 256  # on each side of a boundary
CALL_CHARACTERS = 2**17  # for one call, which tokenizes its texts in parallel


class TextSegment(NamedTuple):
    text: str
    starts_document: bool
    following: str  # the next segment of the document, if there is one


def segments(document: str) -> Iterator[TextSegment]:
    size = PIECE_CHARACTERS
    for at in range(0, len(document), size):
        yield TextSegment(document[at : at + size], at == 0, document[at + size : at + 2 * size])


def start_tokens(tokenizer: Any) -> list[int]:
    """The ids that the tokenizer really puts before a text. Many have a BOS but don't add it."""
    some = list(range(len(tokenizer) // 2, len(tokenizer))[:16])
    text = tokenizer.decode(some, skip_special_tokens=True)  # which it surely has tokens for
    plain, marked = (tokenizer([text], add_special_tokens=x)["input_ids"][0] for x in (False, True))
    starts = range(len(marked) - len(plain) + 1)
    return marked[: next((at for at in starts if marked[at : at + len(plain)] == plain), 0)]


def tokenize(
    tokenizer: Any, parts: Iterable[TextSegment], start: list[int]
) -> np.ndarray[Any, Any]:
    """The segments' token ids, with `start` before each document and EOS after it."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    found = [np.empty(0, dtype=np.int32)]
    for group in _groups(parts):
        texts = [x.text + x.following[: _boundary(tokenizer, x.following)[0]] for x in group]
        ids: list[int] = []
        for part, own in zip(group, _encode(tokenizer, texts), strict=True):
            ids += (
                start + own if part.starts_document else own[_boundary(tokenizer, part.text)[1] :]
            )
            ids += [] if part.following else end
        found.append(np.array(ids, dtype=np.int32))
    return np.concatenate(found)


def _groups(parts: Iterable[TextSegment]) -> Iterator[list[TextSegment]]:
    """Batches the segments into calls of about CALL_CHARACTERS."""
    size = 0

    def call_of(part: TextSegment) -> int:
        nonlocal size
        size += len(part.text)
        return size // CALL_CHARACTERS

    return (list(group) for _, group in itertools.groupby(parts, call_of))


def _boundary(tokenizer: Any, text: str) -> tuple[int, int]:
    """A token boundary near the start that later text can't move, in characters and tokens."""
    if not (window := text[: 2 * CONTEXT_CHARACTERS]):
        return 0, 0
    (whole,) = _encode(tokenizer, [window])
    for cut in range(min(CONTEXT_CHARACTERS, len(window)), 0, -1):
        (before,) = _encode(tokenizer, [window[:cut]])
        if before == whole[: len(before)]:
            return cut, len(before)
    return 0, 0


def _encode(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    return tokenizer(texts, add_special_tokens=False)["input_ids"]
