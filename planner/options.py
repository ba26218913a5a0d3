"""The options of `plan` and `parallelize`: their validation and their parsed forms."""

import difflib
import fnmatch
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

from costmodel.cluster import Cluster
from costmodel.errors import ShardwrightError
from costmodel.layout import Shape
from costmodel.memory import ACCUMULATION, OPTIMIZERS
from costmodel.units import parse_bytes
from planner.graph.kinds import EXPERT

AUTO, RANDOM = "auto", "random"
DATA, FSDP, TENSOR = "data", "fsdp", "tensor"
PIPELINE = "pipeline"  # in a mode, it asks for two stages or more, and names no mesh axis
NONE, SELECTIVE, FULL = "none", "selective", "full"  # levels of activation checkpointing
ALTERNATE = "alternate"  # a level of other frameworks: selective, and every second linear too
FP32, BF16, FP8 = "fp32", "bf16", "fp8"
ONE_F_ONE_B, INTERLEAVED = "1f1b", "interleaved"
MOST_AXES = 3
DEGREES = ("dp", "fsdp", "tp", "cp", "pp", "ep")  # the first five multiply to the device count
# The options that take one of a few values, or None.
_CHOICES: dict[str, tuple[object, ...]] = {
    "precision": (BF16, FP32, FP8),
    "reduce_dtype": (FP32, BF16),
    "recompute": (NONE, SELECTIVE, FULL),
    "schedule": (ONE_F_ONE_B, INTERLEAVED),
    "compile": (True, False),
    "offload": (True, False),
}

Splits = tuple[Shape, ...]  # for each tensor, the number of slices along each dimension
Degrees = dict[str, int]  # by the names in DEGREES


@dataclass(frozen=True)
class Pin:
    """A user's fixed sharding for the modules or ops that match `key`. None leaves a side free."""

    key: str
    inputs: Splits | None
    outputs: Splits | None
    on_host: bool = False


@dataclass(frozen=True)
class Conventions:
    """What another framework fixes or forbids, for a search of only the plans that it can run.

    Its tensor parallelism is Megatron's, with sequence parallelism. Context parallelism gathers
    keys and values, and expert parallelism sends tokens by all-to-all.
    """

    name: str
    layers: tuple[str, ...]  # the modules that a pipeline keeps whole
    levels: tuple[str, ...]  # of activation checkpointing, the fastest first
    zero_stage: int  # without a pipeline. With one, it is 1
    regathers: bool  # activations in backward, instead of keeping them
    chunks_loss: bool
    obstacles: Callable[[Degrees], list[str]]  # why it can't run these, in sentences
    runs: Callable[[Degrees, int], bool]  # whether it can with so many micro-batches
    least_micro_batches: int = 1
    most_virtual_stages: int | None = None


@dataclass(frozen=True)
class Options:
    """The user's options, as docs/python.md lists them. Bad values are refused on construction."""

    cluster: str | os.PathLike[str] | Cluster | None = None
    mode: str = AUTO
    pins: Mapping[str, Any] | None = None
    input_splits: Any = None
    alltoall: bool = True
    optimizer: str = "adamw"
    memory: str | float | None = None
    mesh: Sequence[int] | str | int | None = None
    time_limit: float | None = None
    seed: int | None = None
    precision: str | None = None
    micro_batches: int | None = None
    recompute: str | None = None
    stages: int | None = None
    outputs: Sequence[str] | bool | None = None
    compile: bool | None = None
    reduce_dtype: str | None = None
    schedule: str | None = None
    offload: bool | None = None
    parallelism: Mapping[str, int] | str | None = None
    conventions: Conventions | None = None  # no user's option: `plan --for` sets it

    def __post_init__(self) -> None:
        words = self.mode.split("+") if isinstance(self.mode, str) else [""]
        if PIPELINE in words and len(words) > 1:
            words.remove(PIPELINE)
        is_style = set(words) <= {DATA, FSDP, TENSOR, EXPERT} and len(words) <= MOST_AXES
        if self.mode not in (AUTO, RANDOM) and not is_style:
            raise ShardwrightError(
                f"unknown mode {self.mode!r}. Use auto, random, or up to three of data, fsdp, "
                "tensor and expert joined by +, such as fsdp+tensor or pipeline+data+tensor."
            )
        if not isinstance(self.optimizer, str) or self.optimizer not in OPTIMIZERS:
            raise ShardwrightError(
                f"unknown optimizer {self.optimizer!r}. Name the one whose state is most like "
                f"yours: {', '.join(x for x in OPTIMIZERS if ACCUMULATION not in x)}."
            )
        names = () if self.outputs is None or isinstance(self.outputs, bool) else self.outputs
        if not isinstance(names, tuple | list | set) or not all(isinstance(x, str) for x in names):
            raise ShardwrightError(
                f"outputs is {self.outputs!r}. Pass their names, such as ('logits',), or True for "
                "all, or False for none."
            )
        if not isinstance(self.alltoall, bool):
            raise ShardwrightError(f"alltoall is {self.alltoall!r}. Pass True or False.")
        if self.seed is not None and not _is_integer(self.seed):
            raise ShardwrightError(f"seed is {self.seed!r}. Pass a whole number.")
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                *most, last = choices
                raise ShardwrightError(
                    f"{name} is {value!r}. Use {', '.join(map(str, most))} or {last}, or leave it "
                    "out."
                )
        for name, count in ("micro_batches", self.micro_batches), ("stages", self.stages):
            if count is not None and not (_is_integer(count) and count > 0):
                raise ShardwrightError(f"{name} is {count!r}. Pass a whole number above 0.")
        if self.stages == 1 and PIPELINE in self.mode:
            raise ShardwrightError(f"mode {self.mode} needs two stages or more, and stages is 1.")
        limit = self.time_limit
        if limit is not None and not (isinstance(limit, int | float) and limit > 0):
            raise ShardwrightError(f"time_limit is {limit!r}. Pass a number of seconds above 0.")
        shape = self.mesh_shape
        if shape and self.style and len(shape) != len(self.style):
            raise ShardwrightError(
                f"mode {self.mode} names {len(self.style)} mesh axes, and mesh {shape} has "
                f"{len(shape)}. Give one word for each axis, joined by +."
            )
        if self.degrees and self.mode != AUTO:
            raise ShardwrightError(
                f"{self.fixed_text} and mode {self.mode} both choose the kinds of parallelism. "
                "Leave one out."
            )
        if self.stages not in (None, self.degrees.get("pp", self.stages)):
            raise ShardwrightError(
                f"{self.fixed_text} and stages {self.stages} differ on the number of pipeline "
                "stages. Leave one out."
            )
        _ = self.memory_bytes, self.parsed_pins, self.parsed_input_splits

    @property
    def degrees(self) -> Degrees:
        """Those that `parallelism` fixes."""
        return {} if self.parallelism is None else _degrees(self.parallelism)

    @property
    def by_degrees(self) -> bool:
        """Whether each mesh axis does one of the kinds of parallelism in DEGREES."""
        return bool(self.degrees or self.conventions)

    @property
    def is_auto(self) -> bool:
        """Whether every op may take any strategy."""
        return self.mode == AUTO and not self.by_degrees

    @property
    def fixed_text(self) -> str:
        parts = [f"parallelism {degrees_text(self.degrees)}"] * bool(self.degrees)
        return " in ".join([*parts, self.conventions.name] if self.conventions else parts)

    @property
    def style(self) -> tuple[str, ...]:
        """The baseline that `mode` names, as one word per mesh axis. Empty for auto and random."""
        return tuple(x for x in self.mode.split("+") if x not in (AUTO, RANDOM, PIPELINE))

    def compiles(self, cluster: Cluster) -> bool:
        """Whether the plan runs through torch.compile. By default, only on GPUs."""
        return cluster.device.kind != "cpu" if self.compile is None else bool(self.compile)

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_bytes(self.memory, "memory")

    @property
    def mesh_shape(self) -> Shape | None:
        sizes: Any = self.mesh
        if sizes is None:
            return None
        if isinstance(sizes, str):
            sizes = [
                int(size) if size.strip().isdecimal() else 0 for size in sizes.lower().split("x")
            ]
        sizes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
        if not 0 < len(sizes) <= MOST_AXES or not all(_is_integer(n) and n > 0 for n in sizes):
            example = "8x4" if isinstance(self.mesh, str) else "(8, 4)"
            raise ShardwrightError(
                f"mesh is {self.mesh!r}. Give one to three axis sizes, such as {example}."
            )
        return tuple(map(int, sizes))

    @property
    def parsed_pins(self) -> tuple[Pin, ...]:
        pins = {} if self.pins is None else self.pins
        if not isinstance(pins, Mapping) or not all(isinstance(key, str) for key in pins):
            raise ShardwrightError(
                "pins must map module paths or op names to strategies, such as "
                "{'layers.*.up_proj': ((2, 1, 1), (4, 1))}."
            )
        return tuple(parse_pin(key, value) for key, value in pins.items())

    @property
    def parsed_input_splits(self) -> Splits | None:
        return None if self.input_splits is None else _splits(self.input_splits, "input_splits")

    def stage_counts(self, cluster: Cluster) -> list[int]:
        """The pipeline stage counts that the search may try. Pins assume one stage by default."""
        devices, shape, needs_stages = cluster.devices, self.mesh_shape, PIPELINE in self.mode
        counts = [count for count in range(1, devices + 1) if devices % count == 0]
        if self.stages and self.stages not in counts:
            raise ShardwrightError(
                f"the {devices} devices of {cluster.name} don't divide into {self.stages} stages. "
                f"They divide into {', '.join(map(str, counts))}."
            )
        if self.by_degrees:
            return self._stages_by_degrees(cluster, counts)
        if self.stages:
            counts = [int(self.stages)]
        elif needs_stages:
            counts = counts[1:]
        elif self.style or shape or self.pins or self.input_splits is not None:
            counts = [1]
        if not counts:
            raise ShardwrightError(f"mode {self.mode} needs two devices or more. Use mode auto.")
        size = math.prod(shape or ())
        if shape and devices / size not in counts:
            stages = f"each of {self.stages} stages" if (self.stages or 1) > 1 else cluster.name
            hint = f" or ask for {devices // size} stages," * (
                devices % size == 0 and devices > size
            )
            raise ShardwrightError(
                f"mesh {shape} has {size} devices, and {stages} has {devices // counts[0]}. "
                f"Change one of them,{hint} or leave the mesh to the search."
            )
        return [devices // size] if shape else counts

    def _stages_by_degrees(self, cluster: Cluster, counts: list[int]) -> list[int]:
        fixed = self.degrees | ({"pp": int(self.stages)} if self.stages else {})
        ep, devices = fixed.pop("ep", 1), cluster.devices
        product, is_complete = math.prod(fixed.values()), len(fixed) == len(DEGREES) - 1
        if devices % product or (is_complete and product != devices):
            raise ShardwrightError(
                f"parallelism {degrees_text(fixed)} multiplies to {product}, which "
                f"{'is not' if is_complete else 'does not divide'} the {devices} devices of "
                f"{cluster.name}. Change a degree, so that dp × fsdp × tp × cp × pp is {devices}."
            )
        if "pp" in fixed or len(fixed) == len(DEGREES) - 2:
            counts = [fixed.get("pp", devices // product)]
        elif self.mesh_shape or self.pins or self.input_splits is not None:
            counts = [1]
        else:
            counts = [count for count in counts if devices // product % count == 0]
        if found := [count for count in counts if devices // count % ep == 0]:
            return found
        raise ShardwrightError(
            f"ep={ep} doesn't divide the {devices // counts[0]} devices of a stage. Expert "
            "parallelism lies across dp, fsdp, tp and cp, so it must divide their product."
        )


def read_options(given: Mapping[str, Any]) -> Options:
    known = [field.name for field in fields(Options) if field.name != "conventions"]
    for name in given.keys() - known:
        nearest = difflib.get_close_matches(name, known, 1)
        advice = f"Did you mean {nearest[0]}?" if nearest else f"There are: {', '.join(known)}."
        raise ShardwrightError(f"unknown option '{name}'. {advice}")
    return Options(**given)


def degrees_text(degrees: Degrees) -> str:
    return ",".join(f"{name}={degrees[name]}" for name in DEGREES if name in degrees)


def _degrees(given: Any) -> Degrees:
    pairs: list[tuple[Any, Any]] = list(given.items()) if isinstance(given, Mapping) else [("", 0)]
    if isinstance(given, str):
        parts = (each.partition("=") for each in given.split(","))
        pairs = [(name.strip(), int(n) if n.strip().isdecimal() else 0) for name, _, n in parts]
    is_valid = all(name in DEGREES and _is_integer(n) and n > 0 for name, n in pairs)
    if not is_valid or len(dict(pairs)) < len(pairs):
        example = "fsdp=4,tp=2" if isinstance(given, str) else "{'fsdp': 4, 'tp': 2}"
        raise ShardwrightError(
            f"parallelism is {given!r}. Give any of {', '.join(DEGREES)} once, each with a whole "
            f"number above 0, such as {example}."
        )
    return {name: int(n) for name, n in pairs}


def parse_pin(key: str, value: Any) -> Pin:
    what = f"pin '{key}'"
    if not isinstance(value, Mapping):
        return Pin(key, _splits(value, what), None)
    if not value or not value.keys() <= {"inputs", "outputs", "device"}:
        raise ShardwrightError(
            f"{what} has the keys {list(value)}. Use 'inputs', 'outputs' or 'device'."
        )
    if str(value.get("device", "cpu")) != "cpu":
        raise ShardwrightError(
            f"{what} names the device {value['device']!r}. Use 'cpu', or leave the key out."
        )
    inputs, outputs = (
        _splits(value[side], what) if side in value else None for side in ("inputs", "outputs")
    )
    return Pin(key, inputs, outputs, "device" in value)


def _splits(value: Any, what: str) -> Splits:
    if isinstance(value, tuple | list) and all(
        isinstance(tensor, tuple | list) and all(_is_integer(n) and n > 0 for n in tensor)
        for tensor in value
    ):
        return tuple(tuple(map(int, tensor)) for tensor in value)
    raise ShardwrightError(
        f"{what} is {value!r}. Give one tuple of slice counts for each tensor, such as "
        "((8, 1), (1, 1)); a single tensor is ((8, 1),)."
    )


def _is_integer(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool)


def matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatch.fnmatchcase(name, pattern)
