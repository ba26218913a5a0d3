"""The cost model's time for each row of nccl-tests times, and the fit of links to such rows."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.measured import Inexpressible, Row, cluster_of
from costmodel.collectives import KINDS, SEND, Rate, wire_rate
from costmodel.fitted import FIGURES
from costmodel.presets import presets
from costmodel.regression import Figures, fit

_KINDS = {kind.replace("_", ""): kind for kind in KINDS} | {"sendrecv": SEND}
# Round figures, where a fit starts. One that no row bears on stays there.
START = {
    "link.latency_s": 1e-6,
    "link.ramp": 1.0,
    "nvlink3.efficiency": 0.8,
    "nvlink4.efficiency": 0.8,
    "nvlink.own_block": 0.3,
    "nvlink3.overhead_s": 5e-6,
    "nvlink4.overhead_s": 5e-6,
    "nvlink4.switch_efficiency": 0.6,
    "pcie.efficiency": 0.8,
    "pcie.overhead_s": 5e-6,
    "network.efficiency": 0.8,
    "network.overhead_s": 20e-6,
    "network.ramp": 1.0,
}


class Call(NamedTuple):
    system: str
    gpu: str
    nodes: int
    per_node: int
    network_gbit: float
    kind: str
    size_bytes: float
    measured_s: float

    @staticmethod
    def of(row: Row) -> "Call":
        kind = _KINDS.get(re.sub(r"[\W_]|perf$", "", row.text("collective").lower()))
        if kind is None:
            raise Inexpressible(f"no plan calls {row.text('collective')}")
        gpu, nodes, per_node = row.text("gpu"), row.count("nodes", 1), row.count("gpus_per_node")
        if nodes * per_node == 1:
            raise Inexpressible("one device calls no collective")
        call = Call(
            row.text("system", f"{nodes}x{per_node}x{gpu}"),
            *(gpu, nodes, per_node, row.number("network_gbit_per_gpu", 0.0)),
            *(kind, row.number("bytes"), row.number("time_us") * 1e-6),
        )
        predicted_s([call])  # an unknown GPU shows now
        return call


def predicted_s(calls: Sequence[Call], figures: Mapping[str, float] = FIGURES) -> list[float]:
    known = presets({**FIGURES, **figures})

    @functools.cache
    def rate(gpu: str, nodes: int, per_node: int, network_gbit: float, kind: str) -> Rate:
        cluster = cluster_of(known, gpu, nodes, per_node, network_gbit)
        return wire_rate(cluster, kind, cluster.devices, nodes)

    return [rate(*call[1:6]).time_s(call.size_bytes) for call in calls]


def fit_links(calls: Sequence[Call]) -> Figures:
    if not calls:
        return START
    return fit(
        lambda tried: predicted_s(calls, tried), [x.measured_s for x in calls], START, pull=0.1
    )


def left_out_s(calls: Sequence[Call]) -> list[float]:
    """Each call's time under links that were fitted afresh, to the other systems alone."""
    systems = dict.fromkeys(call.system for call in calls)
    fits = {name: fit_links([call for call in calls if call.system != name]) for name in systems}
    return [predicted_s([call], fits[call.system])[0] for call in calls]
