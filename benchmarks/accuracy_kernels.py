"""The cost model's time for each row of matmul or attention kernels, and its fit to such rows.

The rows time forward kernels alone and back to back, so they take no launch, and no share for what
a long run sustains.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.measured import Inexpressible, Row, cluster_of
from costmodel.cluster import Device
from costmodel.compute import attention_flops, copy_s_per_byte, kernel_time_s, matmul_flops
from costmodel.fitted import FIGURES
from costmodel.presets import PRESETS, presets
from costmodel.regression import Figures, fit

_GENERATIONS = ("A100", "H100", "B200")
# Round figures, where a fit starts. One that no row bears on stays there.
START = {
    "gpu.kernel_s": 3e-6,
    "gpu.kernel_overlap": 0.5,
    "gpu.memory_efficiency": 0.85,  # the presets take the one that is fitted to steps
    "gpu.matmul_tail": 1e6,
    "gpu.attention_tail": 1e6,
    "gpu.softmax_share": 0.25,
    "gpu.attention_setup": 256.0,
    "gpu.fp8_speed_up": 2.0,
    **{f"{generation}.matmul_efficiency": 0.8 for generation in _GENERATIONS},
    **{f"{generation}.attention_efficiency": 0.8 for generation in _GENERATIONS},
}
_ALONE = {name: 1.0 for name in FIGURES if name.endswith((".sustained", ".flash_2_share"))}
_FOLDS = 5


class Kernel(NamedTuple):
    gpu: str
    dtype: str
    layer: tuple[int, ...]  # the sizes that don't depend on the batch
    flops: float
    elements: int  # of its largest tensor
    traffic_bytes: int
    measured_s: float
    head_width: int = 0  # of attention
    cast_elements: int = 0  # to fp8, in a kernel before it

    @staticmethod
    def of(row: Row) -> "Kernel":
        gpu, dtype, time_s = row.text("gpu"), row.text("dtype").lower(), row.number("time_us") / 1e6
        is_attention = "head_dim" in row.cells
        if dtype not in ("bf16", "fp16") and (is_attention or dtype != "fp8"):
            raise Inexpressible(f"no plan runs it in {dtype}")
        if row.text("direction", "forward") != "forward" or row.text("window", ""):
            raise Inexpressible("this benchmark prices only forward, without a window")
        cluster_of(PRESETS, gpu, 1, 1, 0.0)  # an unknown GPU shows now
        if is_attention:
            heads, width, length = map(row.count, ("heads", "head_dim", "seq_len"))
            layer = heads, row.count("kv_heads", heads), width
            queries, keys = (row.count("batch") * length * width * count for count in layer[:2])
            flops = (4 if row.text("causal", "0") == "0" else 2) * queries * length
            return Kernel(gpu, dtype, layer, flops, queries, 4 * (queries + keys), time_s, width)
        m, n, k = map(row.count, "mnk")
        traffic = (m + n) * k * (1 if dtype == "fp8" else 2) + 2 * m * n
        sizes = 2 * m * n * k, max(m * n, m * k, n * k), traffic
        return Kernel(gpu, dtype, (n, k), *sizes, time_s, cast_elements=m * k * (dtype == "fp8"))

    def time_s(self, device: Device, fp8_speed_up: float) -> float:
        if self.head_width:
            flops = attention_flops(device, self.flops, self.elements, self.head_width, False)
            share = device.attention_efficiency
        else:
            flops = matmul_flops(device, self.flops, self.elements)
            share = device.matmul_efficiency * (fp8_speed_up if self.cast_elements else 1)
        work_s = flops / (device.rate("bfloat16") * share)
        time_s = kernel_time_s(device, work_s, self.traffic_bytes, launches=0)
        if self.cast_elements:  # it reads two bytes and writes one
            time_s += device.kernel_s + 1.5 * self.cast_elements * copy_s_per_byte(device)
        return time_s


def predicted_s(kernels: Sequence[Kernel], figures: Mapping[str, float] = FIGURES) -> list[float]:
    figures = {**FIGURES, **figures, **_ALONE}
    known = presets(figures)
    device = functools.cache(lambda gpu: cluster_of(known, gpu, 1, 1, 0.0).device)
    return [each.time_s(device(each.gpu), figures["gpu.fp8_speed_up"]) for each in kernels]


def fit_kernels(kernels: Sequence[Kernel]) -> Figures:
    if not kernels:
        return START
    return fit(functools.partial(predicted_s, kernels), [x.measured_s for x in kernels], START)


def left_out_s(kernels: Sequence[Kernel]) -> list[float]:
    """Each kernel's time under a fit that saw no row of its layer's sizes, on any GPU."""
    folds = {layer: at % _FOLDS for at, layer in enumerate(sorted({x.layer for x in kernels}))}
    times_s = {
        fold: predicted_s(kernels, fit_kernels([x for x in kernels if folds[x.layer] != fold]))
        for fold in set(folds.values())
    }
    return [times_s[folds[each.layer]][at] for at, each in enumerate(kernels)]
