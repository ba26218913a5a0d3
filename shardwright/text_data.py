"""Streams a text file as batches for a causal language model.

Only a pool of the file's pieces is in memory at a time. The pieces of each pool come from all over
the file, and its rows are shuffled, so a sorted file still gives mixed batches.
"""

import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from costmodel.errors import ShardwrightError
from shardwright.text_files import PIECE_CHARACTERS, TextFile

POOL_PIECES = 64

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class TextBatches:
    """A Job's `data`: each call gives an epoch of full batches, in a new order.

    For evaluation, the order is the file's, and the last batch may be short.
    """

    file: TextFile
    tokenizer: Any
    rows: int
    length: int
    vocabulary: int
    is_for_evaluation: bool = False

    def __call__(self) -> "Epoch":
        return Epoch(self, int(torch.randint(2**31, ())))

    def tokens(self, pieces: list[int]) -> torch.Tensor:
        """Those of the pieces, with an end token after each document."""
        tokenizer, file = self.tokenizer, self.file
        end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        found = []
        for number, texts in zip(pieces, file.read(pieces), strict=True):
            is_ended = file.is_json or number == len(file.pieces) - 1
            parts = [_parts(text) for text in texts]
            flat = [part for own in parts for part in own]
            encoded = iter(tokenizer(flat, add_special_tokens=False)["input_ids"])
            ids: list[int] = []
            for own in parts:
                for _ in own:
                    ids += next(encoded)
                ids += end if is_ended else []
            found.append(np.array(ids, dtype=np.int32))
        tokens = torch.from_numpy(np.concatenate(found))
        if len(tokens) and (largest := int(tokens.max())) >= self.vocabulary:
            raise ShardwrightError(
                f"the tokenizer turns {file.path} into ids up to {largest}, but the model's "
                f"vocab_size is {self.vocabulary}. Use the model's own tokenizer, or --set "
                f"vocab_size={len(tokenizer)}."
            )
        return tokens


def _parts(text: str) -> list[str]:
    """A tokenizer needs many times the memory of a text, so a long one is cut between lines."""
    lines = io.StringIO(text)
    return list(iter(lambda: "".join(lines.readlines(2 * PIECE_CHARACTERS)), ""))


class Epoch:
    """One pass over the file, whose place in it can be saved."""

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

    def _order(self, count: int, *key: int) -> torch.Tensor:
        if self._source.is_for_evaluation:
            return torch.arange(count)
        # numpy promises that this generator's numbers never change, so old runs resume.
        return torch.from_numpy(np.random.RandomState([self._seed, *key]).permutation(count))

    def __iter__(self) -> Iterator[Batch]:
        source, rows, length = self._source, self._source.rows, self._source.length
        pieces = self._order(len(source.file.pieces), 0).split(POOL_PIECES)
        pools = [sorted(pool.tolist()) for pool in pieces]
        has_given = self._taken > 0
        with ThreadPoolExecutor(1) as ahead:  # tokenizes the next pool while this one trains
            coming = ahead.submit(source.tokens, pools[self._pool])
            for pool in range(self._pool, len(pools)):
                self._pool, tokens = pool, torch.cat([self._carried, coming.result()])
                if not (is_last := pool == len(pools) - 1):
                    coming = ahead.submit(source.tokens, pools[pool + 1])
                count = len(tokens) // length
                sequences = tokens[: count * length].view(count, length)
                order = self._order(count, 1, pool)
                used = count if is_last and source.is_for_evaluation else count // rows * rows
                for start in range(self._taken * rows, used, rows):
                    self._taken, has_given = self._taken + 1, True
                    ids = sequences[order[start : start + rows]].long()
                    yield {"input_ids": ids, "labels": ids.clone()}
                left = [sequences[order[used:]].flatten(), tokens[count * length :]]
                self._carried, self._taken = torch.cat(left), 0
        if not has_given:
            rows = 1 if source.is_for_evaluation else rows
            raise ShardwrightError(
                f"{source.file.path} holds {len(self._carried)} tokens, and one batch of {rows} × "
                f"{length} takes {rows * length}. Add text, or lower --batch or --seq."
            )
