"""How torch's kernels for each kind of op use a device."""

from costmodel.cluster import Device
from planner.graph import Op
from planner.kinds import ATTENTION

UNFUSED_ATTENTION = "unfused_attention"
_CPU_KEY_BLOCK = 512  # the CPU's causal kernel skips only whole blocks of so many keys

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
    return (0.0, 0.0) if _is_switched_off(op) else _PASSES.get(op.kind, (1.0, 1.0))


def _is_switched_off(op: Op) -> bool:
    return op.kind == "dropout" and not op.is_random


def element_kind(device: Device, op: Op) -> str:
    """Under what name the device's tables list the op's arithmetic on each element."""
    if op.kind == ATTENTION and device.kind == "cpu":
        mask = op.arg("attn_mask")
        if op.arg("dropout_p") or (mask and mask.requires_grad):
            return UNFUSED_ATTENTION
    return "" if _is_switched_off(op) else op.kind


def arithmetic_s(device: Device, op: Op, flops: float, elements: float, *, backward: bool) -> float:
    """`elements` are those of the op's largest tensor on one device, or attention's scores."""
    by_kind = device.backward_element_s if backward else device.forward_element_s
    if op.kind == ATTENTION:
        flops, elements = _attention_work(device, op, flops, backward)
    time_s = elements * dict(by_kind).get(element_kind(device, op), 0.0) if by_kind else 0.0
    if not flops:
        return time_s
    efficiency = device.matmul_efficiency
    if op.kind == ATTENTION:
        efficiency = device.attention_efficiency
    elif op.kind.startswith("conv"):
        efficiency = device.convolution_efficiency
    dtype = max(op.inputs + op.outputs, key=lambda value: value.dtype.is_floating_point).dtype_name
    return time_s + flops / (device.rate(dtype) * efficiency)


def _attention_work(device: Device, op: Op, flops: float, backward: bool) -> tuple[float, float]:
    """The FLOPs that the kernel really does, and the scores that it makes."""
    key, value = op.arg("key"), op.arg("value")
    if device.kind == "cpu" and op.arg("is_causal"):
        skips = element_kind(device, op) != UNFUSED_ATTENTION and key.shape[-2] > _CPU_KEY_BLOCK
        flops *= 1 + _CPU_KEY_BLOCK / key.shape[-2] if skips else 2
    return flops, flops / (5 if backward else 2) / max(1, key.shape[-1] + value.shape[-1])
