"""Megatron-LM: the plans that it can run, and the arguments of pretrain_gpt.py for one."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from planner.graph.kinds import PARAMETER
from planner.options import FP8, FULL, NONE, SELECTIVE, Conventions, Degrees, Options
from planner.plan.parallelism import ParallelDegrees, parallel_form
from planner.plan.program import Event
from shardwright.frameworks.megatron_models import model_flags
from shardwright.frameworks.target import (
    DecoderJob,
    FrameworkLayout,
    TargetFramework,
    flags,
)
from shardwright.plans import Plan

_ZERO_1 = "Its distributed optimizer is ZeRO-1, whose ranks the summary counts as FSDP or CP."
_AS_ZERO_2 = (
    " With one micro-batch, that has the traffic of ZeRO-2 and goes by that name. The memory "
    "counts unsharded gradients."
)


class Megatron(TargetFramework):
    name, release = "megatron", "Megatron-LM's pretrain_gpt.py, with megatron-core 0.21"

    def __init__(self, job: DecoderJob, options: Options) -> None:
        self._model_flags = model_flags(job.config)
        if options.recompute == SELECTIVE:
            raise self.refusal(
                "its selective recomputation is not the one that Shardwright prices. Use "
                "--recompute none or full, or leave it out."
            )
        if options.degrees.keys().isdisjoint(("dp", "fsdp")):  # ZeRO-1 costs no more than DDP
            options = replace(options, parallelism=options.degrees | {"dp": 1})
        super().__init__(job, options)

    def searches(self) -> Iterator[list[Options]]:
        """One micro-batch is searched apart, as only then `as_run` adds memory.

        Any other count is a multiple of one of the batch's primes, so each starts a search.
        """
        if fixed := self.options.micro_batches:
            yield self._by_checkpointing(1, micro_batches=fixed)
            return
        yield self._by_checkpointing(1, micro_batches=1)
        yield from map(self._by_checkpointing, _primes(self.job.samples))

    def _by_checkpointing(self, least_count: int, **fixed: Any) -> list[Options]:
        options, given = self.options, (self.obstacles, self.runs, least_count)
        own = Conventions(self.name, self.job.layer_paths, (NONE, FULL), 1, True, False, *given)
        uniform = [options.recompute] if options.recompute else [NONE, FULL]
        every = [self.searched(replace(own, levels=(level,))) for level in uniform]
        if not options.recompute:
            # Stages may disagree on how many layers recompute, and then a single one is tried too.
            is_fixed = options.stages or "pp" in options.degrees
            every[:0] = [self.searched(own), *([] if is_fixed else [self.searched(own, stages=1)])]
        return [replace(each, **fixed) for each in every]

    def obstacles(self, degrees: Degrees) -> list[str]:
        found, own = super().obstacles(degrees), self._model_flags
        if degrees["cp"] > 1 and own.keys() & {"softmax-type", "multi-latent-attention"}:
            found.append("this model's attention has no context parallel form with gathered keys.")
        has_biases = self.sizes.experts and "disable-bias-linear" not in own
        if has_biases and degrees["ep"] % degrees["tp"]:
            found.append("experts with biases can't be tensor parallel, so tp must divide ep.")
        return found

    def spans_replicas(self, degrees: Degrees) -> bool:
        """Without the distributed optimizer."""
        return degrees["fsdp"] * degrees["cp"] == 1 and (
            degrees["ep"] % degrees["tp"] == 0 or degrees["dp"] % degrees["ep"] == 0
        )

    def has_flags(self, layout: FrameworkLayout) -> bool:
        """It recomputes the first n layers of every virtual stage."""
        most = max(map(sum, layout.parts))
        return all(x == (at < most) for part in layout.parts for at, x in enumerate(part))

    def as_run(self, plan: Plan) -> Plan:
        """It always holds its 16-bit weights and a float32 buffer for their gradients.

        Our executor does so only while it accumulates gradients.
        """
        program, degrees = plan.program, parallel_form(plan).degrees
        if program.micro_batches > 1:
            return plan
        shapes = [op.outputs[0].shape for op in program.ops if op.kind == PARAMETER]
        by_expert = degrees.ep * _expert_tp(degrees)
        parts = {2: degrees.tp, 3: by_expert}
        elements = sum(math.prod(shape) // parts.get(len(shape), 1) for shape in shapes)

        def with_buffers(event: Event) -> Event:
            memory = replace(
                event.memory,
                gradient_bytes=max(event.memory.gradient_bytes, 4 * elements),
                gathered_bytes=max(event.memory.gathered_bytes, 2 * elements),
            )
            return event._replace(memory=memory)

        (stage,) = program.stages
        stage = replace(stage, events=tuple(map(with_buffers, stage.events)))
        return replace(plan, program=replace(program, stages=(stage,)))

    def arguments(self, layout: FrameworkLayout, options: Options) -> list[str]:
        dp, fsdp, tp, cp, pp, ep = degrees = layout.degrees
        is_sharded, recomputed = fsdp * cp > 1, max(map(sum, layout.parts))
        found: dict[str, Any] = {
            "tensor-model-parallel-size": tp,
            "sequence-parallel": tp > 1,
            "tp-comm-overlap": layout.overlaps_tp,
            "context-parallel-size": cp,
            "cp-comm-type": "all_gather" if cp > 1 else None,
            "pipeline-model-parallel-size": pp,
            "pipeline-model-parallel-layout": _layout_text(layout) if pp > 1 else None,
        }
        if self.sizes.experts:
            found |= {
                "expert-model-parallel-size": ep,
                "expert-tensor-parallel-size": _expert_tp(degrees),
                "moe-token-dispatcher-type": "alltoall",
                "moe-grouped-gemm": True,
            }
        found |= {
            "use-distributed-optimizer": is_sharded,
            "num-distributed-optimizer-instances": dp if is_sharded and dp > 1 else None,
            "overlap-grad-reduce": dp * fsdp * cp > 1,
            "overlap-param-gather": is_sharded,
            "global-batch-size": self.job.samples,
            "micro-batch-size": layout.micro_batch_size,
            "seq-length": self.job.length,
            "bf16": True,
            "cross-entropy-loss-fusion": True,
        }
        if options.precision == FP8:
            found |= {"fp8-format": "hybrid", "fp8-recipe": "tensorwise"}
        if recomputed:
            found |= {
                "recompute-granularity": "full",
                "recompute-method": "block",
                "recompute-num-layers": recomputed,
            }
        return flags(found | self._model_flags | {"padded-vocab-size": self._vocab(tp)})

    def assumptions(self, layout: FrameworkLayout) -> list[str]:
        degrees, sizes = layout.degrees, self.sizes
        found = ["Add your own data, tokenizer, learning rate and steps. The optimizer is Adam."]
        if degrees.fsdp * degrees.cp > 1:
            found.append(_ZERO_1 + _AS_ZERO_2 * (layout.micro_batches == 1))
        if degrees.tp * degrees.cp > 1:
            found.append("Before Blackwell GPUs, set CUDA_DEVICE_MAX_CONNECTIONS=1.")
        if (vocab := self._vocab(degrees.tp)) != sizes.vocab:
            found.append(f"The vocabulary is padded from {sizes.vocab} to {vocab}, for tp.")
        if self._model_flags.get("moe-aux-loss-coeff"):
            found.append("Its load-balancing loss is each micro-batch's, not the global batch's.")
        elif sizes.experts:
            found.append("As in the config, there is no load-balancing loss.")
        return found

    def _vocab(self, tp: int) -> int:
        return math.ceil(self.sizes.vocab / tp) * tp


def _primes(number: int) -> list[int]:
    divisors = [x for x in range(2, number + 1) if number % x == 0]
    return [x for x in divisors if all(x % y for y in divisors if y < x)]


def _expert_tp(degrees: ParallelDegrees) -> int:
    return degrees.tp if degrees.ep % degrees.tp else 1


def _layout_text(layout: FrameworkLayout) -> str:
    """As in `Et*3|(t*4|)*6t*5L`: the embedding, each virtual stage's layers, and the loss."""
    *first, last = (f"t*{len(x)}" if len(x) > 1 else "t" * len(x) for x in layout.parts)
    runs = ((text, len(list(alike))) for text, alike in itertools.groupby(first))
    return f"E{''.join(f'({x}|)*{n}' if n > 2 else f'{x}|' * n for x, n in runs)}{last}L"
