"""A Job's batches, epoch after epoch, and the way back to a place among them."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor.checkpoint_files import encode
from planner.capture.batch import checksum, read_batch
from shardwright.seeding import RandomStream, seed_everything

_END = object()


class Batches:
    """Every rank draws the same ones, whatever else it draws from the global generators."""

    def __init__(self, data: Callable[[], Iterable[Any]], seed: int, name: str = "data") -> None:
        seed_everything(seed)
        self._data, self._name, self._random = data, name, RandomStream()
        self._epoch: Any = None
        self._rest: Iterator[Any] = iter(())
        self._epoch_random = self._random.state
        self._count, self._last = 0, None

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        with self._random.active():
            batch: Any = next(self._rest, _END)
        if batch is _END:
            self._epoch_random = self._random.state
            with self._random.active():
                self._epoch = self._data()
                self._rest = iter(self._epoch)
                batch = next(self._rest, _END)
        if batch is _END:
            raise ShardwrightError(
                f"the Job's {self._name} function gave no batches. "
                "Each call must return a fresh iterable with at least one."
            )
        self._count, self._last = self._count + 1, batch
        return batch

    def position(self) -> dict[str, Any]:
        position = {"count": self._count, "last": checksum(read_batch(self._last).tensors)}
        if hasattr(self._epoch, "state_dict") and hasattr(self._epoch, "load_state_dict"):
            state = self._epoch.state_dict()
            try:
                encode(state, "the data's state_dict")
            except ShardwrightError as error:
                warnings.warn(f"{error} Resuming will read all batches again.", stacklevel=1)
                return position
            position |= {"epoch": state, "random": [self._epoch_random, self._random.state]}
        return position

    def go_to(self, position: Mapping[str, Any]) -> None:
        """Call it before the first batch."""
        if "epoch" in position:
            self._jump(position)
            return
        # From the very start, since the function may carry any state from epoch to epoch.
        for _ in range(position["count"]):
            next(self)
        if checksum(read_batch(self._last).tensors) != position["last"]:
            warnings.warn(
                f"batch {self._count} isn't what it was in the run so far: the data has changed, "
                "or its order doesn't follow from --seed. The run goes on with the batch after it.",
                stacklevel=1,
            )

    def _jump(self, position: Mapping[str, Any]) -> None:
        self._epoch_random = self._random.state = position["random"][0]
        with self._random.active():
            self._epoch = self._data()
            if not hasattr(self._epoch, "load_state_dict"):
                raise ShardwrightError(
                    "the run so far kept its place in the data by state_dict(), and the Job's data "
                    "now has no load_state_dict. Give it the data that it had."
                )
            self._epoch.load_state_dict(position["epoch"])
            self._rest = iter(self._epoch)
        self._count, self._random.state = position["count"], position["random"][1]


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


def amounts(batch: Any) -> tuple[int, int | None]:
    """A batch's rows and, if it starts with a matrix of integers or has `input_ids`, its tokens."""
    tensors = [tensor for tensor in read_batch(batch).tensors if tensor.dim()]
    if isinstance(batch, Mapping) and isinstance(batch.get("input_ids"), torch.Tensor):
        tensors = [batch["input_ids"]]
    if not tensors:
        return 1, None
    is_text = tensors[0].dim() == 2 and tensors[0].dtype in (torch.int32, torch.int64)
    return len(tensors[0]), tensors[0].numel() if is_text else None
