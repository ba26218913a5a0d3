"""Which kernel torch runs for an op, and what its arithmetic and memory traffic cost."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from costmodel.cluster import Device
from costmodel.compute import attention_flops, matmul_flops
from costmodel.layout import Shape, chunk_size
from costmodel.mesh import Mesh
from planner.graph.dag import Op
from planner.graph.kinds import ATTENTION, ATTENTIONS, MASKED_ATTENTION
from planner.rules import factors_of
from planner.rules.kernels.attention_flex import TILE_BYTES, has_flex_kernel
from planner.rules.kernels.attention_kernels import OPERANDS, SdpaKernel, cpu_kernel, cuda_kernel
from planner.rules.kernels.attention_masked import MaskedAttention
from planner.rules.kernels.attention_masks import tile_side
from planner.rules.rule import positions
from planner.sharding.strategies import Strategy

UNFUSED_ATTENTION = "unfused_attention"
_CPU_KEY_BLOCK = 512  # the CPU's causal kernel skips only whole blocks of so many keys
# The math kernel's reads and writes of the scores in each direction, by counting its ops.
_SCORE_PASSES = 8
_CUDNN_KINDS = ("conv", "lstm", "gru", "rnn_")  # prefixes; a single cell doesn't run there
_GROUPED_KINDS = ("_grouped_mm", "transformers.grouped_mm_fallback")

# Forward and backward traffic, as multiples of reading each operand and writing each result once.
_PASSES = {
    # A log-softmax writes a second tensor of scores. Backward fills a third, and reads both.
    "cross_entropy_loss": (2.0, 4.0),
    "dropout": (1.25, 1.25),  # it also writes a mask of bytes, which backward reads
    # The gradient goes on as it is.
    "clone": (1.0, 0.0),
    "contiguous": (1.0, 0.0),
}


def passes(op: Op) -> tuple[float, float]:
    """The op's memory traffic in forward and backward, as multiples of its tensors' sizes."""
    return (0.0, 0.0) if _is_switched_off(op) else _PASSES.get(op.kind, (1.0, 1.0))


def _is_switched_off(op: Op) -> bool:
    return op.kind == "dropout" and not op.is_random


def attention_kernel(device: Device, op: Op) -> SdpaKernel | None:
    """The SDPA backend that the device picks for this op, or None if it isn't attention."""
    if op.kind != ATTENTION:
        return None
    return cpu_kernel(op.args) if device.kind == "cpu" else cuda_kernel(op.args, device.capability)


def attends_by_formula(op: Op, shapes: Sequence[Shape]) -> bool:
    """Whether a device whose operands have these shapes runs `masked_attention`."""
    if op.kind != ATTENTION:
        return op.kind == MASKED_ATTENTION
    return bool(op.arg("is_causal")) and shapes[0][-2] != op.output.shape[-2]


def _runs_flex(device: Device, op: Op) -> bool:
    widths = [op.arg(name).shape[-1] for name in ("key", "value")]
    return device.kind == "cuda" and has_flex_kernel(op.output.dtype, widths, device.capability)


def block_mask_bytes(device: Device, op: Op, shapes: Sequence[Shape]) -> int:
    """The size of flex attention's lists of tiles, which it saves for backward."""
    if not (attends_by_formula(op, shapes) and _runs_flex(device, op)):
        return 0
    (batch, _, queries, _), keys = shapes[0], shapes[1][2]
    return TILE_BYTES * batch * math.prod(chunk_size(n, tile_side(keys)) for n in (queries, keys))


def imbalance(op: Op, strategy: Strategy, mesh: Mesh) -> float:
    """The busiest device's FLOPs over the mean, where the work grows along a factor that is split.

    Of n devices that take turns in r rounds, the last is (n - 1) / (n r) past the middle, on a
    scale from -1 to 1. A stripe shorter than a tile gains nothing more.
    """
    factors = factors_of(op)
    if not factors.rule.skew:
        return 1.0
    factor, skew = factors.rule.skew
    axes = strategy.axes_splitting([factor])
    past = sum((1 - 1 / mesh.shape[axis]) / strategy.options[axis].outer for axis in axes)
    devices, size = mesh.size(axes), factors.sizes[factor]
    least = (devices - 1) * min(1 / devices, tile_side(size) / size)
    return 1 + skew * max(past, least)


class Extras(NamedTuple):
    """What an op takes on one device, beyond one kernel that reads and writes its tensors."""

    kernels: int = 1  # a factor on its usual count
    traffic_bytes: int = 0  # in each direction
    saved_bytes: int = 0


def extras(device: Device, op: Op, shapes: Sequence[Shape]) -> Extras:
    """The extra kernels, traffic and saved bytes of grouped matmuls and non-flash attention.

    `shapes` are those of the op's inputs on one device.
    """
    if op.kind in _GROUPED_KINDS and device.kind == "cuda" and len(shapes[1]) == 3:
        is_fused = op.kind == "_grouped_mm" and op.output.dtype_name == "bfloat16"
        return Extras(1 if is_fused and device.has_grouped_matmul else max(1, shapes[1][0]))
    if attends_by_formula(op, shapes):
        return _formula_extras(device, op, shapes)
    if (kernel := attention_kernel(device, op)) in (None, SdpaKernel.FLASH):
        return Extras()
    query, key, value = (shapes[at] for at in positions(op, *OPERANDS))
    itemsize = op.output.dtype.itemsize
    if kernel is SdpaKernel.MATH:
        scores = math.prod(query[:-1]) * key[-2] * max(itemsize, 4)
        return Extras(1, _SCORE_PASSES * scores * (device.kind == "cuda"), scores)
    if not op.arg("enable_gqa") or not 1 < key[-3] < query[-3]:
        return Extras()
    group, size = query[-3] // key[-3], (math.prod(key) + math.prod(value)) * itemsize
    return Extras(1, 2 * group * size, (group - 1) * size)


def _formula_extras(device: Device, op: Op, shapes: Sequence[Shape]) -> Extras:
    rows, dtype = math.prod(shapes[0][:3]), op.output.dtype
    # Sinks scale the kernel's output, which is read and written once more.
    traffic = 2 * rows * shapes[2][3] * dtype.itemsize * bool(op.arg("sinks"))
    if device.kind == "cuda" and not _runs_flex(device, op):
        traffic += _SCORE_PASSES * rows * shapes[1][2] * max(dtype.itemsize, 4)
    return Extras(1, traffic, block_mask_bytes(device, op, shapes))


def element_kind(device: Device, op: Op) -> str:
    """The op's key in the device's tables of arithmetic time for each element."""
    if attention_kernel(device, op) is SdpaKernel.MATH:
        return UNFUSED_ATTENTION
    if op.kind == MASKED_ATTENTION:
        return ATTENTION
    return "" if _is_switched_off(op) else op.kind


def arithmetic_s(device: Device, op: Op, flops: float, elements: float, *, backward: bool) -> float:
    """The time of `flops` at the op's share of the peak, plus the time for each element.

    `elements` counts the op's largest tensor on one device. Attention's time is for each score.
    """
    by_kind = device.backward_element_s if backward else device.forward_element_s
    timed = elements
    if op.kind in ATTENTIONS:
        flops, timed = _attention_work(device, op, flops, backward)
    time_s = timed * dict(by_kind).get(element_kind(device, op), 0.0) if by_kind else 0.0
    if not flops:
        return time_s
    dtype = max(op.inputs + op.outputs, key=lambda value: value.dtype.is_floating_point).dtype_name
    efficiency = device.matmul_efficiency
    if device.kind == "cuda" and _is_unfused(device, op):
        dtype = dtype if dtype == "float64" else "float32"
    elif op.kind in ATTENTIONS:
        efficiency = device.attention_efficiency
        flops = attention_flops(device, flops, elements, op.output.shape[-1], backward)
    elif op.kind.startswith("conv"):
        efficiency = device.convolution_efficiency
    else:
        flops = matmul_flops(device, flops, elements)
    rate = device.cudnn_rate if runs_in_cudnn(op) else device.rate
    return time_s + flops / (rate(dtype) * efficiency)


def runs_in_cudnn(op: Op) -> bool:
    return op.kind.startswith(_CUDNN_KINDS) and not op.kind.endswith("_cell")


def _is_unfused(device: Device, op: Op) -> bool:
    if op.kind == MASKED_ATTENTION:
        return not _runs_flex(device, op)
    return attention_kernel(device, op) is SdpaKernel.MATH


def _attention_work(device: Device, op: Op, flops: float, backward: bool) -> tuple[float, float]:
    """The FLOPs that the kernel really does, and the scores that it makes."""
    key, value = op.arg("key"), op.arg("value")
    if isinstance(op.target, MaskedAttention):
        skips_tiles = device.kind == "cpu" or _runs_flex(device, op)
        flops /= 1 if skips_tiles else op.target.density.share
    elif op.arg("is_causal") and attention_kernel(device, op) is SdpaKernel.MATH:
        flops *= 2
    elif op.arg("is_causal") and device.kind == "cpu":
        flops *= min(2, 1 + _CPU_KEY_BLOCK / key.shape[-2])
    return flops, flops / (5 if backward else 2) / max(1, key.shape[-1] + value.shape[-1])
