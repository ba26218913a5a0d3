"""Iterates over a Job's batches for any number of epochs, and resumes at a saved position."""

import hashlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, TypeGuard

import torch

from costmodel.errors import ShardwrightError
from executor.checkpoint.file_format import encode
from executor.checkpoint.fingerprints import TOLERANCE
from planner.capture.batch import checksum, read_batch
from shardwright.commands.seeding import RandomStream, seed_everything

IGNORED_LABEL = -100
_END = object()
_SAMPLED_ELEMENTS = 2**14  # of each tensor, so that a large batch costs a step no time


class TokenBatch(dict[str, torch.Tensor]):
    """A causal language model's arguments, with the `lengths` of its samples before padding."""

    def __init__(self, lengths: list[int], **tensors: torch.Tensor) -> None:
        super().__init__(tensors)
        self.lengths = lengths

    @property
    def targets(self) -> int:
        """The number of tokens that the loss is a mean over."""
        return int((self["labels"][:, 1:] != IGNORED_LABEL).sum())


class _Fingerprint(NamedTuple):
    """A running fingerprint of a sequence of batches, which tolerates rounding in floats.

    Shapes and integers are hashed. Each float tensor has two sums of its own, over asinh(x), so
    that large values can't mask a change in small ones.
    """

    exact: str = ""
    sums: tuple[tuple[float, float], ...] = ()  # of squares, and weighted by place

    def after(self, batch: Any, number: int) -> "_Fingerprint":
        exact, sums, factor = self.exact, dict(enumerate(self.sums)), 1 + math.sin(number) / 2
        for index, tensor in enumerate(read_batch(batch).tensors):
            sample = tensor.detach().flatten()[:: tensor.numel() // _SAMPLED_ELEMENTS | 1]
            exact += str((tuple(tensor.shape), sample.is_floating_point()))
            squares, weighted = sums.get(index, (0.0, 0.0))
            if sample.is_floating_point():
                values = sample.cpu().double().nan_to_num(0, 0, 0).asinh()
                squares += float(values @ values)
                weighted += factor * float(values @ torch.arange(1, len(values) + 1).double().sin())
            else:
                exact += checksum([sample])
            sums[index] = squares, weighted
        return _Fingerprint(hashlib.sha256(exact.encode()).hexdigest(), tuple(sums.values()))

    def is_like(self, other: "_Fingerprint") -> bool:
        return self.exact == other.exact and all(
            abs(weighted - theirs) <= TOLERANCE * math.sqrt(squares)
            for (squares, weighted), (_, theirs) in zip(self.sums, other.sums, strict=True)
        )


def are_same_batches(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether two positions agree in each fingerprint that both of them have."""
    shared = first.keys() & second.keys() & {"first", "all"}
    return all(_Fingerprint(*first[key]).is_like(_Fingerprint(*second[key])) for key in shared)


class Batches:
    """An endless iterator over `data()`'s epochs. It has its own RNG, so all ranks get the same."""

    def __init__(self, data: Callable[[], Iterable[Any]], seed: int, name: str = "data") -> None:
        seed_everything(seed)
        self._data, self._name, self._random = data, name, RandomStream()
        self._epoch: Any = None
        self._rest: Iterator[Any] = iter(())
        self._epoch_random = self._random.state
        self._count = 0
        self.epoch_number: int | None = 0  # of the last batch, from 1. None if no checkpoint has it
        self._fingerprints: dict[str, _Fingerprint] = {}  # of the first batch, and of all so far

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._random.active():
            batch: Any = next(self._rest, _END)
        if batch is _END:
            self._epoch_random = self._random.state
            if self.epoch_number is not None:
                self.epoch_number += 1
            with self._random.active():
                self._epoch = self._data()
                self._rest = iter(self._epoch)
                batch = next(self._rest, _END)
        if batch is _END:
            raise ShardwrightError(
                f"the Job's {self._name} function gave no batches. "
                "Each call must return a fresh iterable with at least one."
            )
        self._count += 1
        self._fingerprints["all"] = self._fingerprints.get("all", _Fingerprint()).after(
            batch, self._count
        )
        if self._count == 1:
            self._fingerprints["first"] = self._fingerprints["all"]
        return batch

    def position(self) -> dict[str, Any]:
        """What a checkpoint saves: the count, the fingerprints and any state_dict of the data."""
        position: dict[str, Any] = {key: tuple(x) for key, x in self._fingerprints.items()}
        position |= {"count": self._count, "epoch_number": self.epoch_number}
        if hasattr(self._epoch, "state_dict") and hasattr(self._epoch, "load_state_dict"):
            state = self._epoch.state_dict()
            try:
                encode(state, "the data's state_dict")
            except ShardwrightError as error:
                warnings.warn(f"{error} Resuming will read all batches again.", stacklevel=1)
                return position
            position |= {"epoch": state, "random": [self._epoch_random, self._random.state]}
        return position

    def go_to(self, position: Mapping[str, Any]) -> dict[str, Any]:
        """Fast-forwards a new iterator to `position`. Returns the fingerprints of what it read."""
        if "epoch" not in position:
            # From the very start, since the function may carry any state from epoch to epoch.
            for _ in range(position["count"]):
                next(self)
            return dict(self._fingerprints)
        next(self)  # for its fingerprint
        self._epoch_random = self._random.state = position["random"][0]
        with self._random.active():
            self._epoch = self._data()
            if not hasattr(self._epoch, "load_state_dict"):
                raise ShardwrightError(
                    "the checkpoint holds the data's state_dict(), but the Job's data now has no "
                    "load_state_dict. Resume with the same data."
                )
            self._epoch.load_state_dict(position["epoch"])
            self._rest = iter(self._epoch)
        self._count, self._random.state = position["count"], position["random"][1]
        self.epoch_number = position.get("epoch_number")
        self._fingerprints["all"] = _Fingerprint(*position["all"])
        return {"first": self._fingerprints["first"]}


def one_pass(data: Callable[[], Iterable[Any]], random: RandomStream) -> Iterator[Any]:
    """One epoch, whose draws come from `random`."""
    with random.active():
        rest = iter(data())
    while True:
        with random.active():
            batch = next(rest, _END)
        if batch is _END:
            return
        yield batch


def samples_and_tokens(batch: Any) -> tuple[int, int | None]:
    """A batch's sample count, and its token count if `input_ids` or its first tensor is text."""
    first = _first_tensor(batch)
    is_text = first.dim() == 2 and first.dtype in (torch.int32, torch.int64)
    return len(first), first.numel() if is_text else None


def sample_sizes(batch: Any, padded: bool = False) -> list[int]:
    """Each sample's tokens, or else its numbers. Packed samples are told by their positions."""
    if isinstance(batch, TokenBatch) and not padded:
        return batch.lengths
    first, named = _first_tensor(batch), batch if isinstance(batch, Mapping) else {}
    mask, positions = (named.get(key) for key in ("attention_mask", "position_ids"))
    if isinstance(mask, torch.Tensor) and mask.shape == first.shape and not padded:
        return mask.reshape(len(mask), -1).count_nonzero(1).tolist()
    if isinstance(positions, torch.Tensor) and positions.shape == first.shape and first.dim() == 2:
        starts = positions.diff(prepend=positions[:, :1]) != 1
        return starts.flatten().cumsum(0).bincount()[1:].tolist()
    return [math.prod(first.shape[1:])] * len(first)


def _first_tensor(batch: Any) -> torch.Tensor:
    if isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), torch.Tensor):
        return batch["input_ids"]
    return next((tensor for tensor in read_batch(batch).tensors if tensor.dim()), torch.ones(1))


def count_batches(data: Callable[[], Iterable[Any]], seed: int, epochs: int) -> int:
    """How many batches so many epochs have. Unless an epoch has a length, it is read through."""
    seed_everything(seed)
    found = (data() for _ in range(epochs))
    return sum(len(each) if _has_length(each) else sum(1 for _ in each) for each in found)


def _has_length(epoch: Iterable[Any]) -> TypeGuard[Sized]:
    """A DataLoader over a stream has the method, which raises or gives only an estimate."""
    is_stream = isinstance(getattr(epoch, "dataset", None), torch.utils.data.IterableDataset)
    return isinstance(epoch, Sized) and not is_stream
