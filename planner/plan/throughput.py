"""What a plan trains and how fast: parameters, batch, precision, tokens a second and MFU."""

import math
from collections import Counter
from dataclasses import dataclass

from costmodel.cluster import Device
from planner.graph.kinds import INPUT, PARAMETER
from planner.plan.program import PlanData, Program

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64"}
_MIXED = ("bf16", "fp8")
_LOOKUPS = ("embedding", "index", "index_select")


@dataclass(frozen=True)
class StepWork:
    """The work of one training step on the whole cluster. None is for what it lacks or can't tell.

    The rates take a step's time, so they serve a predicted one and a measured one alike.
    """

    parameters: int
    trained_parameters: int
    precision: str
    samples: int | None
    tokens: int | None
    flops: float | None  # that the model needs; see `planner.step.model_flops`
    peak_flops_per_s: float  # of all devices, dense

    @staticmethod
    def of(plan: PlanData, device: Device | None = None) -> "StepWork":
        """The peak is that of `device`, or else of the plan's."""
        program, device, flops = plan.program, device or plan.cluster.device, plan.model_flops
        stored = [op for op in program.ops if op.kind == PARAMETER]
        dtype = "bfloat16" if plan.precision in _MIXED else _matmul_dtype(plan)
        # cuDNN runs float32 as TF32, so its share of the work has a higher peak.
        in_cudnn = flops.in_cudnn / flops.total if flops and flops.total else 0.0
        flop_s = (1 - in_cudnn) / device.rate(dtype) + in_cudnn / device.cudnn_rate(dtype)
        return StepWork(
            sum(math.prod(op.outputs[0].shape) for op in stored),
            sum(math.prod(op.outputs[0].shape) for op in stored if op.optimizer_s),
            plan.precision if plan.precision in _MIXED else _PRECISIONS[dtype],
            batch_samples(program),
            _batch_tokens(program),
            flops.total if flops else None,
            plan.cluster.devices / flop_s,
        )

    @property
    def length(self) -> int | None:
        """The tokens of one sample."""
        return self.tokens // self.samples if self.tokens and self.samples else None

    def samples_per_s(self, step_s: float) -> float | None:
        return None if self.samples is None else self.samples / step_s

    def tokens_per_s(self, step_s: float) -> float | None:
        return None if self.tokens is None else self.tokens / step_s

    def mfu(self, step_s: float) -> float | None:
        """Model FLOPs utilisation, as a fraction."""
        return None if self.flops is None else self.flops / step_s / self.peak_flops_per_s


def batch_samples(program: Program) -> int | None:
    """The global batch size: the first dimension of the first input that isn't a scalar."""
    shapes = (op.outputs[0].shape for op in program.ops if op.kind == INPUT)
    return next((shape[0] for shape in shapes if shape), None)


def _batch_tokens(program: Program) -> int | None:
    """The ids that the first embedding looks up, of those that take several for each sample.

    Ids come from integer inputs through integer ops, which a class, a patch or a position doesn't.
    """
    samples, ids = batch_samples(program) or 1, set[str]()
    for op in program.ops:
        taken = [edge for edge in op.inputs if edge.op in ids]
        if taken and op.is_major and op.kind in _LOOKUPS:
            shape = program.by_name[taken[0].op].outputs[taken[0].output].shape
            count = math.prod(shape) * program.micro_batches
            if count > samples and count % samples == 0:
                return count
        if (taken or op.kind == INPUT) and any("int" in each.dtype for each in op.outputs):
            ids.add(op.name)
    return None


def _matmul_dtype(plan: PlanData) -> str:
    """The dtype of most of the arithmetic, judged by time at each dtype's peak."""
    program, flops = plan.program, Counter[str]()
    for op in [op for op in program.ops if op.is_major] or program.ops:
        dtypes = (program.by_name[edge.op].outputs[edge.output].dtype for edge in op.inputs)
        if dtype := next((each for each in dtypes if each in _PRECISIONS), None):
            flops[dtype] += round(op.forward_s * plan.cluster.device.rate(dtype))
    return max(flops, key=flops.__getitem__, default="float32")
