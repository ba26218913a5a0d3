"""The flags that only `train` has, with the checks that need no torch."""

import importlib.util
import math
from dataclasses import dataclass
from pathlib import Path

from costmodel.errors import ShardwrightError
from shardwright.commands.launch_options import LaunchOptions
from shardwright.train.learning_rate import DECAYS

DEFAULT_TIMEOUT_S = 540.0


@dataclass(frozen=True)
class TrainOptions(LaunchOptions):
    """None means that the flag wasn't given; a resumed run then keeps its earlier value."""

    out: Path
    steps: int = 0  # until `prepare` has counted those of the epochs
    epochs: int | None = None
    data: Path | None = None
    eval_data: Path | None = None
    pack: bool | None = None
    lr: float | None = None
    weight_decay: float | None = None
    warmup: int | None = None
    decay: str | None = None
    clip: float | None = None
    checkpoint_every: int | None = None
    eval_every: int | None = None
    tensorboard: bool = False
    timeout_s: float = DEFAULT_TIMEOUT_S

    def __post_init__(self) -> None:
        if not (self.steps or self.epochs or self.data):
            raise ShardwrightError("train needs to know for how long. Give --steps or --epochs.")
        if self.steps and self.epochs:
            raise ShardwrightError("--steps and --epochs both say how long to train. Give one.")
        if self.pack and not self.data:
            raise ShardwrightError("--pack packs the samples of --data. Give that too.")
        if self.weight_decay is not None and not 0 <= self.weight_decay < math.inf:
            raise ShardwrightError(f"--weight-decay is {self.weight_decay}. Give 0 or more.")
        if self.decay and self.decay not in DECAYS:
            raise ShardwrightError(f"--decay is {self.decay!r}. Use {', '.join(DECAYS)}.")
        if self.lr is not None and not 0 <= self.lr < math.inf:
            raise ShardwrightError(f"--lr is {self.lr}. Give a learning rate such as 1e-4.")
        if self.clip is not None and not self.clip > 0:
            raise ShardwrightError(f"--clip is {self.clip}. Give a norm above 0, such as 1.")
        if not 0 < self.timeout_s < 1e9:
            raise ShardwrightError(f"--timeout is {self.timeout_s}. Give seconds above 0.")
        if self.tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise ShardwrightError("--tensorboard needs its package: pip install tensorboard")
        super().__post_init__()
