"""What the frameworks share: a language model's sizes, a plan in their terms, and their limits."""

import abc
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import nn

from costmodel.errors import ShardwrightError
from planner.options import INTERLEAVED, ONE_F_ONE_B, Conventions, Degrees, Options
from planner.plan.parallelism import ParallelDegrees, parallel_form
from shardwright.plans import Plan


class DecoderSizes(NamedTuple):
    """A transformers config's sizes, under one name each. `ffn` is an expert's, if it has any."""

    kind: str
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn: int
    vocab: int
    experts: int = 0
    top_k: int = 0
    is_tied: bool = False

    @staticmethod
    def of(config: Any) -> "DecoderSizes":
        def first(*names: str) -> int:
            return next(filter(None, (getattr(config, name, None) for name in names)), 0)

        hidden, heads = config.hidden_size, config.num_attention_heads
        return DecoderSizes(
            config.model_type,
            config.num_hidden_layers,
            hidden,
            heads,
            first("num_key_value_heads") or heads,
            first("v_head_dim", "head_dim") or hidden // heads,
            first("moe_intermediate_size", "intermediate_size", "n_inner") or 4 * hidden,
            config.vocab_size,
            first("num_local_experts", "num_experts", "n_routed_experts"),
            first("num_experts_per_tok"),
            bool(config.tie_word_embeddings),
        )


@dataclass(frozen=True)
class DecoderJob:
    """A causal language model from transformers, on the meta device, and its global batch."""

    config: Any
    model: nn.Module
    samples: int
    length: int

    @property
    def sizes(self) -> DecoderSizes:
        return DecoderSizes.of(self.config)

    @property
    def parameters(self) -> int:
        return sum(each.numel() for each in self.model.parameters())

    @property
    def layer_paths(self) -> tuple[str, ...]:
        lists = (x for x in self.model.named_modules() if isinstance(x[1], nn.ModuleList))
        path, layers = next(lists)
        return tuple(f"{path}.{index}" for index in range(len(layers)))


class FrameworkLayout(NamedTuple):
    """A plan as a framework's flags would say it."""

    degrees: ParallelDegrees
    micro_batches: int
    micro_batch_size: int  # on one rank
    parts: tuple[tuple[bool, ...], ...]  # for each virtual stage, whether each layer recomputes
    overlaps_tp: bool

    @staticmethod
    def of(plan: Plan, job: DecoderJob) -> "FrameworkLayout":
        program, degrees, paths = plan.program, parallel_form(plan).degrees, job.layer_paths
        majors = defaultdict(list)
        for op in program.ops:
            if op.is_major:
                majors[".".join(op.module.split(".")[: paths[0].count(".") + 1])].append(op)
        parts: list[list[bool]] = [[] for _ in range(plan.pipeline.depth)]
        for path in paths:
            (position,) = {x for op in majors[path] for x in op.positions or op.stages or [0]}
            parts[position].append(any(op.recomputed for op in majors[path]))
        return FrameworkLayout(
            degrees,
            program.micro_batches,
            job.samples // (degrees.dp * degrees.fsdp * program.micro_batches),
            tuple(map(tuple, parts)),
            any(reshard.chunks > 1 for op in program.ops for reshard in op.reshards),
        )


class TargetFramework(abc.ABC):
    """One framework, for one job. Making it refuses a model or an option that it can't express."""

    name: str
    release: str  # whose flags these are

    def __init__(self, job: DecoderJob, options: Options) -> None:
        self.job, self.sizes, self.options = job, job.sizes, options

    @abc.abstractmethod
    def searches(self) -> Iterator[list[Options]]:
        """Lists of searches that together cover its plans.

        A list's first search covers the later ones, which run only if its answer has no flags.
        """

    @abc.abstractmethod
    def has_flags(self, layout: FrameworkLayout) -> bool: ...

    @abc.abstractmethod
    def arguments(self, layout: FrameworkLayout, options: Options) -> list[str]:
        """For the answer of the search with these options."""

    @abc.abstractmethod
    def assumptions(self, layout: FrameworkLayout) -> list[str]: ...

    def as_run(self, plan: Plan) -> Plan:
        """The plan, with any memory that the framework holds beyond what our executor would."""
        return plan

    def obstacles(self, degrees: Degrees) -> list[str]:
        """Why it can't run these degrees, with a sentence for each cause."""
        sizes, tp, cp, pp, ep = self.sizes, *(degrees[x] for x in ("tp", "cp", "pp", "ep"))
        pieces, parts = tp * (2 * cp if cp > 1 else 1), pp * (1 + self._must_interleave(pp))
        shards = degrees["fsdp"] * cp * (1 if ep % tp else tp)
        checks = {
            f"tp={tp} must divide the {sizes.kv_heads} KV heads.": sizes.kv_heads % tp,
            f"tp={tp} must divide the MLP's {sizes.ffn} units.": sizes.ffn % tp,
            f"tp={tp},cp={cp} needs a length that {pieces} divides.": self.job.length % pieces,
            f"{sizes.layers} layers are too few for {parts} pipeline parts.": sizes.layers < parts,
            f"ep={ep} must divide the {shards} ranks of one replica that it lies across.": (
                shards % ep and not self.spans_replicas(degrees)
            ),
        }
        return [text for text, fails in checks.items() if fails]

    def spans_replicas(self, degrees: Degrees) -> bool:
        """Whether expert parallelism may lie across dp."""
        return False

    def runs(self, degrees: Degrees, count: int) -> bool:
        """An interleaved schedule takes micro-batches in whole rounds."""
        stages = degrees["pp"]
        return count >= stages if self.options.schedule == ONE_F_ONE_B else count % stages == 0

    def searched(self, conventions: Conventions, **changes: Any) -> Options:
        return replace(self.options, conventions=conventions, **changes)

    def refusal(self, text: str) -> ShardwrightError:
        return ShardwrightError(f"--for {self.name}: {text}")

    def _must_interleave(self, stages: int) -> bool:
        return stages > 1 and self.options.schedule == INTERLEAVED


def flags(values: dict[str, Any]) -> list[str]:
    """True gives a flag with no value. None and False give nothing."""
    found = []
    for name, value in values.items():
        if value is not None and value is not False:
            words = [] if value is True else value if isinstance(value, list) else [value]
            found += [f"--{name}", *map(str, words)]
    return found
