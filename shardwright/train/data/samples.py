"""Batches of whole samples, such as conversations: one in each sequence, or packed.

They are tokenized once into a file of sequences, from which each epoch reads in a new order. A
token is stored as `id << 2 | FIRST | TRAINED`. Nothing stays in memory, not even an index.
"""

import bisect
import hashlib
import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from costmodel.errors import ShardwrightError
from planner.plan.words import counted
from shardwright.commands.messages import say
from shardwright.train.batches import IGNORED_LABEL, TokenBatch
from shardwright.train.data.chats import ChatEncoder, Tokens
from shardwright.train.data.records import BadRecord
from shardwright.train.data.sources import new_file
from shardwright.train.data.text_data import TextBatches, check_vocabulary
from shardwright.train.data.text_tokens import segments, start_tokens, tokenize
from shardwright.train.own_files import writing

FIRST, TRAINED = 2, 1  # a sample's first token, and one that the loss counts
PACKED_TOKENS = 2**20  # that are packed together, or 64 sequences' if that is more
SIXTEENTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # of --seq: the lengths that batches are padded to

Marked = np.ndarray[Any, Any]


@dataclass(frozen=True)
class SampleBatches:
    """A Job's `data`: each call gives an epoch, in a new order, or for evaluation in the file's."""

    samples: int  # --batch
    length: int
    is_for_evaluation: bool
    is_packed: bool
    tokens_path: Path
    offsets_path: Path  # where each sequence starts, and the last one ends
    count: int  # of sequences
    text_digest: str
    tokens_digest: str

    def __call__(self) -> "SampleEpoch":
        return SampleEpoch(self, int(torch.randint(2**31, ())))

    def batch_count(self) -> int:
        return math.ceil(self.count / self.samples)

    def batch(self, numbers: Iterable[int]) -> TokenBatch:
        """Pads on the right, which a causal model doesn't see, and so needs no attention mask.

        The padding repeats the sequences, since an MoE's load-balancing loss sees it too.
        """
        rows, size, length = list(map(self._sequence, numbers)), self.samples, self.length
        if not self.is_packed:
            lengths = (math.ceil(length * part / 16 / 8) * 8 for part in SIXTEENTHS)
            length = min(length, next(x for x in lengths if x >= max(map(len, rows))))
        padded = np.stack([np.resize(rows[at % len(rows)], length) for at in range(size)])
        stored, places = torch.from_numpy(padded).long(), torch.arange(length)
        real = torch.tensor([*map(len, rows)] + [0] * (size - len(rows)))
        ids, is_first, is_real = stored >> 2, stored & FIRST > 0, places < real[:, None]
        labels = ids.where(is_real & (stored & TRAINED > 0), IGNORED_LABEL)
        tensors = {"input_ids": ids, "labels": labels}
        if self.is_packed:  # transformers masks attention by where the positions start again
            tensors["position_ids"] = places - (places * is_first).cummax(1).values
        return TokenBatch(is_first[is_real].cumsum(0).bincount()[1:].tolist(), **tensors)

    def _sequence(self, number: int) -> Marked:
        start, stop = np.fromfile(self.offsets_path, np.int64, 2, offset=8 * number)
        return np.fromfile(self.tokens_path, np.int32, stop - start, offset=4 * start)


class SampleEpoch:
    """One pass over the sequences, with a state_dict for its position."""

    def __init__(self, source: SampleBatches, seed: int) -> None:
        self._source, self._seed, self._taken = source, seed, 0

    def state_dict(self) -> dict[str, int]:
        return {"seed": self._seed, "taken": self._taken}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._seed, self._taken = state["seed"], state["taken"]

    def __iter__(self) -> Iterator[TokenBatch]:
        source = self._source
        while places := range(source.count)[self._taken : self._taken + source.samples]:
            self._taken += len(places)
            shuffled = (permuted(place, source.count, self._seed) for place in places)
            yield source.batch(places if source.is_for_evaluation else shuffled)


def permuted(place: int, count: int, seed: int) -> int:
    """An item of a random permutation of range(count): a Feistel network, with cycle walking."""
    base = math.isqrt(count - 1) + 1
    while True:
        left, right = divmod(place, base)
        for turn in range(4):
            noise = int.from_bytes(hashlib.sha256(f"{seed} {turn} {right}".encode()).digest())
            left, right = right, (left + noise) % base
        if (place := left * base + right) < count:
            return place


def store_samples(
    text: TextBatches, encoder: ChatEncoder, is_packed: bool, scratch: Path
) -> SampleBatches:
    """Tokenizes and checks every record, and writes the sequences into the folder `scratch`."""
    say(f"Tokenizing {text.corpus.name}")
    sequences, digest, count, offset = _samples(text, encoder), hashlib.sha256(), 0, 0
    with writing(scratch, "Make room."), new_file(scratch) as tokens, new_file(scratch) as offsets:
        offsets.write(np.int64(0).tobytes())
        for sequence in _packed(sequences, text.length) if is_packed else sequences:
            count, offset = count + 1, offset + len(sequence)
            tokens.write(sequence.tobytes())
            offsets.write(np.int64(offset).tobytes())
            digest.update(sequence.tobytes())
    if is_packed:
        say(f"They fill {offset / count / text.length:.0%} of {counted(count, 'packed sequence')}")
    paths = Path(tokens.name), Path(offsets.name)
    sizes = text.samples, text.length, text.is_for_evaluation
    return SampleBatches(*sizes, is_packed, *paths, count, text.text_digest, digest.hexdigest())


def _samples(text: TextBatches, encoder: ChatEncoder) -> Iterator[Marked]:
    """Each record, cut to --seq. At the end it reports those that were cut or left out."""
    length, total, kept, targets, longest = text.length, 0, 0, 0, 0
    cut, empty = _Flagged(), _Flagged()
    for place, (ids, trained) in _encoded(text, encoder):
        check_vocabulary(ids, text.tokenizer, text.vocabulary, text.corpus)
        total, longest = total + 1, max(longest, len(ids))
        if len(ids) > length:
            cut.add(place)
        if not trained[1:length].any():
            empty.add(place)
            continue
        stored = ids[:length] << 2 | trained[:length] * np.int32(TRAINED)
        stored[0] = ids[0] << 2 | FIRST  # nothing of its own sample predicts it
        kept, targets = kept + len(stored), targets + int(trained[1:length].sum())
        yield stored
    fix = f" The longest has {longest:,} tokens: raise --seq to keep all." if cut.count else ""
    if empty.count == total:
        raise ShardwrightError(
            f"no sample of {text.corpus.name} has a token to learn from within --seq {length}.{fix}"
        )
    if cut.count:
        warnings.warn(f"{cut.of(total)} longer than --seq {length}, and cut.{fix}", stacklevel=1)
    if empty.count:
        warnings.warn(
            f"{empty.of(total)} left out, with nothing to learn from within --seq {length}.",
            stacklevel=1,
        )
    say(f"{counted(total - empty.count, 'sample')}: {kept:,} tokens, {targets:,} in the loss")


@dataclass
class _Flagged:
    count: int = 0
    first: str = ""

    def add(self, place: str) -> None:
        self.count, self.first = self.count + 1, self.first or place

    def of(self, total: int) -> str:
        verb = "is" if self.count == 1 else "are"
        return f"{self.count:,} of {counted(total, 'sample')} (first: {self.first}) {verb}"


def _encoded(text: TextBatches, encoder: ChatEncoder) -> Iterator[tuple[str, Tokens]]:
    """Each sample and its place. A long text makes several, so that none of it is lost."""
    corpus, start = text.corpus, start_tokens(text.tokenizer)
    for number, found in enumerate(corpus.read(range(len(corpus.pieces)))):
        file = corpus.pieces[number].file
        for line, record in found.items():
            place = file.source.place(line)
            if not isinstance(record, str):
                try:
                    yield place, encoder.encode(record)
                except BadRecord as error:
                    raise ShardwrightError(f"{place}: {error}") from None
                continue
            if file.is_json:
                ids = tokenize(text.tokenizer, segments(record), start)
            else:
                ids = text.tokens([number]).numpy()
            for at in range(0, len(ids) - 1, text.length):
                part = ids[at : at + text.length]
                yield place, (part, np.ones(len(part), dtype=bool))


def _packed(samples: Iterator[Marked], length: int) -> Iterator[Marked]:
    """Packs by best fit decreasing, a window of samples at a time. No sample is split."""
    window, size = [], 0
    for sample in samples:
        window.append(sample)
        if (size := size + len(sample)) >= max(PACKED_TOKENS, 64 * length):
            yield from _best_fit(window, length)
            window, size = [], 0
    yield from _best_fit(window, length)


def _best_fit(samples: list[Marked], length: int) -> Iterator[Marked]:
    bins: list[list[Marked]] = []
    rooms: list[tuple[int, int]] = []  # each bin's free tokens and its number, sorted
    for sample in sorted(samples, key=len, reverse=True):
        if (at := bisect.bisect_left(rooms, (len(sample), 0))) == len(rooms):
            rooms.append((length, len(bins)))
            bins.append([])
        room, number = rooms.pop(at)
        bins[number].append(sample)
        bisect.insort(rooms, (room - len(sample), number))
    return map(np.concatenate, bins)
