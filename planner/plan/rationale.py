"""Why a plan is as it is: runner-up strategies, sizes that blocked a split, and who holds the peak.

Only `explain` and the report read this. Ops are given by their positions in `Program.ops`.
"""

from dataclasses import dataclass

from costmodel.layout import Layout
from costmodel.memory import Memory


@dataclass(frozen=True)
class Candidate:
    """One strategy of an op, priced for a whole step with every other op left as planned."""

    splits: tuple[str, ...]
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    own_s: float  # the op, with any recompute; for a parameter, its gradient reduction and update
    redistribution_s: float  # from its producers and to its consumers, forward and backward
    collectives: tuple[str, ...]  # the kinds of those reshards in forward, without local copies
    memory_bytes: int  # stored or saved; only differences between one op's candidates count

    @property
    def time_s(self) -> float:
        return self.own_s + self.redistribution_s


@dataclass(frozen=True)
class Choice:
    """The strategy chosen for a group of identical ops, and the fastest alternatives to it."""

    ops: tuple[int, ...]
    chosen: Candidate
    runner_ups: tuple[Candidate, ...]
    inputs_decide: bool  # the slices of the inputs settle those of the outputs
    is_inserted: bool = False  # by a rewrite, such as mixed precision, so no pin can name it


@dataclass(frozen=True)
class Obstacle:
    """A split that doesn't divide: these ops have `size` heads, say, for `parts` devices."""

    split: str
    size: int
    parts: int
    ops: tuple[int, ...]


@dataclass(frozen=True)
class Rationale:
    choices: tuple[Choice, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()
    code: tuple[tuple[str, str], ...] = ()  # an op's `source`, and the text of that line
    holders: tuple[tuple[int, Memory], ...] = ()  # each op's tensors at the fullest device's peak
