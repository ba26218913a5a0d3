"""A plan as data: every op's strategy, the reshards between them, and the predicted timeline."""

import functools
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from costmodel.cluster import Cluster
from costmodel.collectives import SEND, Collective
from costmodel.communicators import Communicator, communicator_bytes
from costmodel.layout import Layout, Shape
from costmodel.memory import Memory
from costmodel.pipeline import Pipeline
from costmodel.redistribution import Reshard
from planner.plan.outputs import CallOutputs
from planner.plan.rationale import Rationale

# An edge's policy: what becomes of its resharded tensor. For a sharded weight, these are ZeRO-3,
# ZeRO-2 and ZeRO-1.
RESHARD_AFTER_FORWARD = "again"  # it is freed after use, and made again for backward
KEPT = "kept"  # until backward, if that needs it; a weight, through all micro-batches
ACCUMULATED = "accumulated"  # as KEPT, and its gradient goes back once, after the last micro-batch

FORWARD, BACKWARD, GRADIENTS, OPTIMIZER = "forward", "backward", "gradients", "optimizer"
RECOMPUTE = "recompute"
ROUTING = "routing"  # a first forward, which finds sums over the global batch that others need
COPIES = "copies"  # the reshards that need no other device
HOST_COPIES = "host_copies"
BUBBLE = "bubble"


def whole_name(name: str) -> str:
    """An op's name without the suffix that its counterpart for a micro-batch may have."""
    return re.sub(r"(#\d+)\.\d+$", r"\1", name)


@dataclass(frozen=True)
class PlannedInput:
    """An output of the op named `op`, which `reshards` bring from its shared layout to `layout`."""

    op: str
    output: int
    layout: Layout
    reshards: tuple[Reshard, ...]
    policy: str = KEPT
    overlapped: int | None = None  # which reshard, with its transpose, runs beside compute
    coalesced: bool = False  # it shares one call each way with other small weights


@dataclass(frozen=True)
class PlannedOutput:
    """A tensor as its op makes it. `reshards` bring it to the layout that its consumers share."""

    shape: Shape
    dtype: str
    layout: Layout
    reshards: tuple[Reshard, ...]
    policy: str = KEPT
    overlapped: int | None = None
    coalesced: bool = False

    @property
    def shared_layout(self) -> Layout:
        return self.reshards[-1].layout if self.reshards else self.layout


PlannedEdge = PlannedInput | PlannedOutput
SameEdge = TypeVar("SameEdge", PlannedInput, PlannedOutput)


@dataclass(frozen=True)
class PlannedOp:
    """Its times and exchanges are those of a whole step, with all its micro-batches."""

    name: str
    kind: str
    source: str
    is_major: bool  # a matmul, an embedding or the like, which the summary shows
    splits: tuple[str, ...]  # a word for what each axis splits
    inputs: tuple[PlannedInput, ...]
    outputs: tuple[PlannedOutput, ...]
    exchanges: tuple[Collective, ...]  # inside the op
    forward_s: float
    backward_s: float
    optimizer_s: float
    memory: Memory  # what it stores, or keeps for backward
    recomputed: bool = False  # its results are dropped after forward
    recompute_s: float = 0.0  # 0 if backward needs none of them
    on_host: bool = False
    transfer_s: float = 0.0  # for copies to the host and back
    host_bytes: int = 0
    stages: tuple[int, ...] = ()  # of a pipeline, those that run it
    positions: tuple[int, ...] = ()  # of an interleaved one, the virtual stages that do

    @property
    def module(self) -> str:
        return self.name.rpartition(":")[0]

    @property
    def is_offloaded(self) -> bool:
        """Whether it is a parameter that the host keeps and updates, and the device uses."""
        return bool(self.host_bytes) and not self.on_host

    @property
    def edges(self) -> tuple[PlannedEdge, ...]:
        return self.inputs + self.outputs

    @property
    def reshards(self) -> list[Reshard]:
        return [reshard for edge in self.edges for reshard in edge.reshards]

    def collectives(self) -> list[Collective]:
        return [*self.exchanges, *(call for each in self.reshards for call in each.collectives())]

    @property
    def time_s(self) -> float:
        """With all of its communication, overlapped or not."""
        own_s = self.forward_s + self.recompute_s + self.backward_s + self.optimizer_s
        exchanges_s = sum(call.time_s for call in self.exchanges)
        return own_s + self.transfer_s + exchanges_s + sum(each.time_s for each in self.reshards)


@dataclass(frozen=True)
class PlannedBucket:
    """Parameters, by op name, whose gradients are summed in one all-reduce."""

    parameters: tuple[str, ...]
    all_reduce: Collective
    overlapped: bool = False  # it starts when it is full, and not after backward


class Event(NamedTuple):
    """One piece of a stage's work, summed over the micro-batches. Events lie end to end."""

    phase: str
    part: str  # the phase or RECOMPUTE for an op's own work, either of the copies, or a collective
    op: str  # empty for a collective that serves many ops
    collective: Collective | None  # one of its runs
    start_s: float
    time_s: float  # of all its runs, less `hidden_s`
    memory: Memory  # the most that is held during it, or the ops before it that take no time
    runs: int
    is_repeat: bool = False  # forward's work, done again for backward
    launched_s: float | None = None  # if it is overlapped. The event itself is the wait for it
    hidden_s: float = 0.0  # behind compute

    @property
    def overlapped_s(self) -> float:
        """`hidden_s`, and what is hidden inside an op that runs in chunks."""
        return self.hidden_s + (self.runs * self.collective.hidden_s if self.collective else 0.0)


class PassTimes(NamedTuple):
    """Of one stage, with its sends. Work that is done once a step makes two passes longer."""

    first_forward_s: float
    forward_s: float
    backward_s: float
    last_backward_s: float
    final_s: float  # after the last pass: sums of gradients, and the optimizer


_NO_TIMES = PassTimes(0.0, 0.0, 0.0, 0.0, 0.0)


class VirtualStage(NamedTuple):
    """The passes over one run of consecutive ops. Under plain 1F1B, a stage has just one."""

    times: PassTimes
    before: PassTimes = _NO_TIMES  # the part of each that needn't wait for its message
    after: PassTimes = _NO_TIMES  # and the part that follows the launch of its send
    send_s: float = 0.0  # a message's time on the link to the next
    return_s: float = 0.0  # and its gradients', to the one before


@dataclass(frozen=True)
class Sent:
    """An op's output on its way to the next stage, with one rank's bytes for one micro-batch."""

    op: str
    output: int
    bytes: int
    returns_gradient: bool


@dataclass(frozen=True)
class Stage:
    """What the simulator found for one rank of a stage."""

    events: tuple[Event, ...]  # with the pipeline bubble as the first, so that they fill the step
    times: PassTimes
    buckets: tuple[PlannedBucket, ...]
    sent: tuple[Sent, ...]
    virtual: tuple[VirtualStage, ...] = ()  # `times` has their sums. Older plans have none

    @functools.cached_property
    def peak(self) -> Event:
        return max(self.events, key=lambda event: event.memory.total_bytes)

    @property
    def memory(self) -> Memory:
        return self.peak.memory

    @property
    def bubble_s(self) -> float:
        return self.events[0].time_s if self.events[0].part == BUBBLE else 0.0

    @property
    def hidden_s(self) -> float:
        return sum(event.overlapped_s for event in self.events)

    def send_s(self, backward: bool) -> float:
        """Of one micro-batch's message to the next stage, or of its gradients to the one before."""
        calls = (event.collective for event in self.events if event.part == SEND)
        return sum(call.time_s for call in calls if call and call.backward == backward)

    def collectives(self) -> list[Collective]:
        """The calls that a rank makes in a step."""
        return [x.collective for x in self.events if x.collective for _ in range(x.runs)]

    def call_counts(self) -> Counter[str]:
        return Counter(call.kind for call in self.collectives())


@dataclass(frozen=True)
class Program:
    """What the ranks run for one graph, whose fingerprint is `graph`, on the mesh of one stage."""

    graph: str
    mesh: Shape
    ops: tuple[PlannedOp, ...]
    micro_batches: int
    stages: tuple[Stage, ...]  # one, without a pipeline
    time_s: float
    communicators: tuple[Communicator, ...] = ()
    rationale: Rationale = field(default_factory=Rationale, compare=False)

    @functools.cached_property
    def by_name(self) -> dict[str, PlannedOp]:
        return {op.name: op for op in self.ops}

    @property
    def stage_count(self) -> int:
        return len(self.stages)

    @property
    def virtual_stages(self) -> int:
        """Of each stage. With several, the schedule is interleaved 1F1B."""
        return len(self.stages[0].virtual) or 1

    @property
    def is_pipeline(self) -> bool:
        return len(self.stages) > 1

    @property
    def slowest(self) -> int:
        """The stage that waits least for the others."""
        return min(range(self.stage_count), key=lambda stage: self.stages[stage].bubble_s)

    @property
    def fullest(self) -> int:
        return max(range(self.stage_count), key=lambda stage: self.stages[stage].memory.total_bytes)

    @property
    def memory(self) -> Memory:
        """At its peak, on the fullest device."""
        return self.stages[self.fullest].memory

    @property
    def host_bytes(self) -> int:
        """What one rank keeps on its host."""
        sizes = Counter[int]()
        for op in self.ops:
            sizes.update(dict.fromkeys(op.stages or (0,), op.host_bytes))
        return max(sizes.values())

    def holding(self, size_bytes: int) -> "Program":
        """With this much more on every device throughout, as a call's outputs take."""
        more = Memory(activation_bytes=size_bytes)
        stages = (
            replace(stage, events=tuple(x._replace(memory=x.memory + more) for x in stage.events))
            for stage in self.stages
        )
        return replace(self, stages=tuple(stages)) if size_bytes else self

    def repeats(self, edge: PlannedEdge) -> int:
        """How many of the runs of its reshards bring the tensor back for backward."""
        if edge.reshards and edge.policy == RESHARD_AFTER_FORWARD:
            return edge.reshards[0].forward_runs - self.micro_batches
        return 0


@dataclass(frozen=True)
class Baseline:
    """A hand-written parallelism at its best: its fastest form that fits, or else its smallest."""

    style: str
    mesh: Shape
    step_time_s: float
    peak_memory_bytes: int
    fits: bool
    stages: int = 1


class ModelFlops(NamedTuple):
    """What the model needs for one step of the global batch."""

    total: float
    in_cudnn: float  # of that, in convolutions and recurrent layers
    in_attention: float = 0.0


@dataclass(frozen=True, repr=False)
class PlanData:
    """The contents of a plan file. `shardwright.Plan` adds what users call."""

    cluster: Cluster
    mode: str
    optimizer: str
    alltoall: bool
    memory_limit_bytes: int
    model_ops: tuple[str, ...]  # the ops that tell this model from another, at any batch size
    program: Program
    blocks: tuple[tuple[str, ...], ...]  # for each kind of repeated block, its modules
    baselines: tuple[Baseline, ...]
    lower_bound_s: float
    ops_without_rule: tuple[str, ...]
    warnings: tuple[str, ...]
    capture_s: float
    search_s: float
    precision: str | None = None
    model: str = ""  # the name of its class
    digest: str = ""  # of a plan from an older format, by which its checkpoints know it
    outputs: CallOutputs | None = None  # None in a plan from an older format
    compiled: bool = False  # it is priced so, and by default runs so
    reduce_dtype: str | None = None
    model_flops: ModelFlops | None = None  # None in a plan from an older format

    @property
    def ops_by_block(self) -> dict[str, list[PlannedOp]]:
        """The ops of each repeated block, by its module's path. Those of no block are under ""."""
        paths, found = {path for kind in self.blocks for path in kind}, defaultdict(list)

        @functools.cache
        def block(module: str) -> str:
            return module if module in paths or not module else block(module.rpartition(".")[0])

        for op in self.program.ops:
            found[block(op.module)].append(op)
        return dict(found)

    @property
    def step_time_s(self) -> float:
        return self.program.time_s

    @property
    def communicator_bytes(self) -> int:
        """What NCCL takes on a device, beside the tensors."""
        return communicator_bytes(self.program.communicators, self.cluster, self.program.mesh)

    @property
    def pipeline(self) -> Pipeline:
        return Pipeline(self.cluster, self.program.stage_count, self.program.virtual_stages)
