"""A step's measured samples and tokens a second without padding, its MFU, and the time left."""

import time
from collections import deque
from typing import Any

from costmodel.cluster import Device
from planner.capture.batch import read_batch
from planner.graph.kinds import INPUT
from planner.plan.program import PlanData
from planner.plan.throughput import StepWork
from shardwright.train.batches import sample_sizes, samples_and_tokens

_RECENT_STEPS = 100


class ThroughputMeter:
    """MFU is of the peak of the `gpu` at hand, since a plan's may be another's, or be corrected."""

    def __init__(self, plan: PlanData, example: Any, gpu: Device | None) -> None:
        planned = {op.outputs[0].shape for op in plan.program.ops if op.kind == INPUT}
        has_its_sizes = planned <= {tuple(each.shape) for each in read_batch(example).tensors}
        self._flops = plan.model_flops if gpu and has_its_sizes else None
        self._work = StepWork.of(plan, gpu)
        self._planned = _moments(sample_sizes(example, padded=True))
        self._ends_s = deque[float](maxlen=_RECENT_STEPS)

    def metrics(self, batch: Any, time_s: float, steps_left: int) -> dict[str, float]:
        sizes, ends_s = sample_sizes(batch), self._ends_s
        line = {"rows_per_s": len(sizes) / time_s}
        if samples_and_tokens(batch)[1] is not None:
            line |= {"tokens": sum(sizes), "tokens_per_s": sum(sizes) / time_s}
        if self._flops and self._flops.total and (mfu := self._work.mfu(time_s)):
            # The plan's FLOPs grow with the tokens, and attention's with the lengths' squares.
            share = self._flops.in_attention / self._flops.total
            linear, square = (x / y for x, y in zip(_moments(sizes), self._planned, strict=True))
            line["mfu"] = mfu * ((1 - share) * linear + share * square)
        # By the clock, so that loading, evaluating and saving count too.
        ends_s.append(time.monotonic())
        pace_s = (ends_s[-1] - ends_s[0]) / (len(ends_s) - 1) if len(ends_s) > 1 else time_s
        return line | {"time_left_s": pace_s * steps_left}


def _moments(sizes: list[int]) -> tuple[int, int]:
    return sum(sizes) or 1, sum(size**2 for size in sizes) or 1
