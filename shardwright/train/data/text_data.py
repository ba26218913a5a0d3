"""Streams text as batches for a causal language model.

A pool is a shuffle buffer: some random pieces of the files, tokenized, packed into samples of one
length, and shuffled. So a sorted file still gives mixed batches, and memory stays bounded.
"""

import hashlib
import itertools
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from costmodel.errors import ShardwrightError
from shardwright.train.batches import IGNORED_LABEL, TokenBatch
from shardwright.train.data.text_files import Corpus
from shardwright.train.data.text_tokens import TextSegment, segments, start_tokens, tokenize

POOL_PIECES = 64
POOL_CHARACTERS = 2**23  # ends a pool of long documents early
SAMPLED_PIECES = 8


@dataclass(frozen=True)
class TextBatches:
    """A Job's `data`: each call gives an epoch, in a new order, or for evaluation in the file's.

    An epoch's last batch is padded with tokens that the loss ignores.
    """

    corpus: Corpus
    tokenizer: Any
    samples: int
    length: int
    vocabulary: int
    is_for_evaluation: bool = False

    def __call__(self) -> "Epoch":
        return Epoch(self, int(torch.randint(2**31, ())))

    def batch_count(self) -> int:
        """Of each epoch. It tokenizes the whole text."""
        total = sum(len(self.tokens(pool)) for pool in Epoch(self, 0).pools())
        full, left = divmod(total, self.samples * self.length)
        return full + (left > 1)

    def tokens(self, pieces: list[int]) -> torch.Tensor:
        tokenizer, parts = self.tokenizer, corpus_segments(self.corpus, pieces)
        tokens = tokenize(tokenizer, parts, start_tokens(tokenizer))
        check_vocabulary(tokens, tokenizer, self.vocabulary, self.corpus)
        return torch.from_numpy(tokens)

    @property
    def text_digest(self) -> str:
        return self.corpus.digest

    @property
    def tokens_digest(self) -> str:
        """Of a few segments from all over the text, to detect a changed tokenizer."""
        corpus, count = self.corpus, len(self.corpus.pieces)
        numbers = range(0, count, math.ceil(count / SAMPLED_PIECES))
        parts = (x for n in numbers for x in itertools.islice(corpus_segments(corpus, [n]), 16))
        tokens = tokenize(self.tokenizer, parts, start_tokens(self.tokenizer))
        return hashlib.sha256(tokens.tobytes()).hexdigest()


def corpus_segments(corpus: Corpus, pieces: list[int]) -> Iterator[TextSegment]:
    for number, found in zip(pieces, corpus.read(pieces), strict=True):
        piece, texts = corpus.pieces[number], map(str, found.values())
        if piece.file.is_json:
            for document in texts:
                yield from segments(document)
        else:
            goes_on = any(x.start.position for x in corpus.pieces[number + 1 : number + 2])
            following = corpus.read([number + 1] * goes_on)
            text = "".join(str(x) for each in following for x in each.values())
            yield TextSegment(next(texts), piece.start.position == 0, text)


def check_vocabulary(
    tokens: np.ndarray[Any, Any], tokenizer: Any, vocabulary: int, corpus: Corpus
) -> None:
    if (largest := int(tokens.max(initial=0))) >= vocabulary:
        raise ShardwrightError(
            f"the tokenizer turns {corpus.name} into ids up to {largest}, but the model's "
            f"vocab_size is {vocabulary}. Use the model's own tokenizer, or --set "
            f"vocab_size={len(tokenizer)}."
        )


class Epoch:
    """One pass over the text, with a state_dict for its position."""

    def __init__(self, source: TextBatches, seed: int) -> None:
        self._source, self._seed = source, seed
        self._pool, self._taken = 0, 0  # a pool's number, and the batches that it has given
        self._carried = torch.empty(0, dtype=torch.int32)  # what the pools before it left over

    def state_dict(self) -> dict[str, Any]:
        return {
            "seed": self._seed,
            "pool": self._pool,
            "taken": self._taken,
            "carried": self._carried,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seed, self._carried = state["seed"], state["carried"]
        self._pool, self._taken = state["pool"], state["taken"]

    def order(self, count: int, *key: int) -> torch.Tensor:
        """A permutation of range(count) that follows from the epoch's seed and `key`."""
        if self._source.is_for_evaluation:
            return torch.arange(count)
        # numpy promises that this generator's numbers never change, so old runs resume.
        return torch.from_numpy(np.random.RandomState([self._seed, *key]).permutation(count))

    def pools(self) -> list[list[int]]:
        """The numbers of the pieces in each of this epoch's pools."""
        sizes, size = [piece.size for piece in self._source.corpus.pieces], 0
        pools: list[list[int]] = [[]]
        for piece in self.order(len(sizes), 0).tolist():
            if len(pools[-1]) == POOL_PIECES or size > POOL_CHARACTERS:
                pools.append([])
                size = 0
            pools[-1].append(piece)
            size += sizes[piece]
        return [sorted(pool) for pool in pools]

    def __iter__(self) -> Iterator[TokenBatch]:
        source, samples, length = self._source, self._source.samples, self._source.length
        pools = self.pools()
        has_given = self._taken > 0 or self._pool > 0
        with ThreadPoolExecutor(1) as ahead:  # tokenizes the next pool while this one trains
            coming = ahead.submit(source.tokens, pools[self._pool])
            for pool in range(self._pool, len(pools)):
                self._pool, tokens = pool, torch.cat([self._carried, coming.result()])
                if not (is_last := pool == len(pools) - 1):
                    coming = ahead.submit(source.tokens, pools[pool + 1])
                count = len(tokens) // length
                sequences = tokens[: count * length].view(count, length)
                order, used = self.order(count, 1, pool), count // samples * samples
                for start in range(self._taken * samples, used, samples):
                    self._taken, has_given = self._taken + 1, True
                    yield _batch(
                        sequences[order[start : start + samples]].flatten(), samples, length
                    )
                left = torch.cat([sequences[order[used:]].flatten(), tokens[count * length :]])
                if not is_last:
                    self._carried, self._taken = left, 0
                elif len(left) > 1 and self._taken * samples == used:  # one token predicts nothing
                    self._taken, has_given = self._taken + 1, True
                    yield _batch(left, samples, length)
        if not has_given:
            raise ShardwrightError(
                f"the tokenizer finds no token to predict in {source.corpus.name}. Check that it "
                "is the right file, and the model's own tokenizer."
            )


def _batch(tokens: torch.Tensor, samples: int, length: int) -> TokenBatch:
    """Pads with repeats of the text, since an MoE's load-balancing loss sees the padding too."""
    places = torch.arange(samples * length).view(samples, length)
    ids = tokens[places % len(tokens)].long()
    labels = ids.masked_fill(places >= len(tokens), IGNORED_LABEL)
    return TokenBatch(list(map(len, tokens.split(length))), input_ids=ids, labels=labels)
