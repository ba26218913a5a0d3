"""How torch's kernels for each kind of op use a device."""

from costmodel.cluster import Device
from planner.graph import Op

_ATTENTION = "scaled_dot_product_attention"

# Forward and backward traffic, as multiples of reading each operand and writing each result once.
_PASSES = {
    # A log-softmax writes a second tensor of scores. Backward fills a third, and reads both.
    "cross_entropy_loss": (2.0, 4.0),
    # The gradient goes on as it is.
    "clone": (1.0, 0.0),
    "contiguous": (1.0, 0.0),
}


def passes(op: Op) -> tuple[float, float]:
    return _PASSES.get(op.kind, (1.0, 1.0))


def arithmetic_s(device: Device, op: Op, flops: float, elements: int, *, backward: bool) -> float:
    """`elements` are those of the op's largest tensor, on one device."""
    by_kind = device.backward_element_s if backward else device.forward_element_s
    time_s = elements * dict(by_kind).get(op.kind, 0.0) if by_kind else 0.0
    if not flops:
        return time_s
    efficiency = device.matmul_efficiency
    if op.kind == _ATTENTION:
        efficiency = device.attention_efficiency
    elif op.kind.startswith("conv"):
        efficiency = device.convolution_efficiency
    dtype = max(op.inputs + op.outputs, key=lambda value: value.dtype.is_floating_point).dtype_name
    return time_s + flops / (device.rate(dtype) * efficiency)
