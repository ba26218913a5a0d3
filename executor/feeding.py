"""Which rows of a batch each rank passes, and the checks that ranks passed what they should."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from costmodel.errors import ShardwrightError
from costmodel.layout import Axes, Shape
from executor import ranks
from executor.grid import Grid
from planner.adapt import batch_axes
from planner.capture.batch import Batch, checksum
from planner.plan import Program

_CHECKED_STEPS = 3


@dataclass(frozen=True)
class Fed:
    """A batch as this rank has it. The tensors at `split` hold only its own rows."""

    batch: Batch
    shapes: tuple[Shape, ...]  # global
    split: frozenset[int]


class Feeder:
    def __init__(self, example: Batch, program: Program, grid: Grid, local_batches: bool) -> None:
        self._example, self._local = example, local_batches
        self._checks_left = _CHECKED_STEPS
        self._example_rows = _with_rows(example)
        rows = example.shapes[min(self._example_rows)][0] if self._example_rows else 1
        self.axes: Axes = ()
        for axis in batch_axes(program):
            if rows % grid.size((*self.axes, axis)) == 0:
                self.axes += (axis,)
        self.rank, self.size = grid.index(self.axes), grid.size(self.axes)

    @property
    def example_split(self) -> frozenset[int]:
        return self._example_rows if self._local and self.size > 1 else frozenset()

    def feed(self, batch: Batch) -> Fed:
        split: frozenset[int] = frozenset()
        if self._local and self.size > 1:
            split = self._example_rows if batch.form == self._example.form else _with_rows(batch)
        if self._checks_left or self._local:
            self._compare(batch, split)
        shapes = tuple(
            (shape[0] * self.size, *shape[1:]) if index in split else shape
            for index, shape in enumerate(batch.shapes)
        )
        return Fed(batch, shapes, split)

    def global_contents(self, fed: Fed, needed: Iterable[int]) -> list[torch.Tensor | None]:
        """The global batch's tensors, where they are known without a gather."""
        tensors: list[torch.Tensor | None] = list(fed.batch.tensors)
        if split := [index for index in needed if index in fed.split]:
            messages = ranks.tell_all(checksum(fed.batch.tensors[index] for index in split))
            same = ranks.first_disagreement(messages) is None  # as masks without padding are
            for index in split:
                tensors[index] = torch.cat([fed.batch.tensors[index]] * self.size) if same else None
        return tensors

    def _compare(self, batch: Batch, split: frozenset[int]) -> None:
        form = repr((batch.form.names, batch.form.leaves, batch.form.dtypes, batch.shapes))
        sums = [None, None]
        if self._checks_left:
            sums = [
                checksum(x for index, x in enumerate(batch.tensors) if (index in split) == own)  # type: ignore[misc]
                for own in (False, True)
            ]
        everyone = ranks.tell_all([form, *sums, self.rank])
        peers: dict[int, int] = {}
        for other, (its_form, shared, own, data_rank) in enumerate(everyone):
            peer = peers.setdefault(data_rank, other)
            if its_form != everyone[0][0]:
                raise self._difference(0, other, "shapes or kinds")
            if shared != everyone[0][1] or own != everyone[peer][2]:
                raise self._difference(0 if shared != everyone[0][1] else peer, other, "contents")
        self._checks_left = max(self._checks_left - 1, 0)

    def _difference(self, first: int, second: int, what: str) -> ShardwrightError:
        if not self._local:
            advice = (
                "Pass every rank the same global batch, seeding any shuffle alike. If each rank "
                "loads its own rows, as with DistributedSampler, pass local_batches=True."
            )
        elif what == "contents":
            advice = (
                "With local_batches, ranks with one data_rank take the same rows: give the sampler "
                "num_replicas=parallel.data_size and rank=parallel.data_rank."
            )
        else:
            advice = "With local_batches, pad all ranks' batches of a step to the same shape."
        return ShardwrightError(
            f"ranks {first} and {second} passed batches whose {what} differ.\n{advice}"
        )


def _with_rows(batch: Batch) -> frozenset[int]:
    """The tensors whose first dimension is as long as the first tensor's."""
    rows = next((shape[:1] for shape in batch.shapes if shape), None)
    return frozenset(index for index, shape in enumerate(batch.shapes) if shape[:1] == rows)
