"""The range of step times in which nine measured runs in ten are expected. Needs no torch.

With t the predicted time and e the cluster's `expected_error`, it runs from t (1 - e) to t (1 + e),
and further for what the plan relies on that nobody has measured on this cluster:

- A link that isn't calibrated may be k times as slow, or as fast.
- Where a pipeline spans nodes and the hosts aren't calibrated, each matmul may wait for its host.
- A CPU rank with the preset's rates may be any CPU.

The GPUs' figures are quantiles of errors on data left out of the fit; see docs/accuracy.md.
"""

from collections.abc import Mapping
from typing import NamedTuple

from costmodel.cluster import ASSUMED, CALIBRATED, FITTED, Cluster
from costmodel.fitted import FIGURES
from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from costmodel.presets import PRESETS
from planner.plan.program import BACKWARD, FORWARD, RECOMPUTE, Program

NVLINK, PCIE, NETWORK = "nvlink", "pcie", "network"
_LEAST_SHARE = 0.1  # of the predicted time
_CPU_FACTOR = 4.0  # between the float32 matmuls of two measured cores, with AVX2 and with AVX-512


class Exposure(NamedTuple):
    """What the slowest stage relies on. The bubble grows with it, so all is scaled to the step."""

    time_s: float
    calls: tuple[tuple[str, float, float], ...] = ()  # by uncertain link: exposed and hidden time
    stalls: float = 0.0  # the passes of matmuls that may wait for the host
    factor: float = 1.0  # by which the device itself may be slower or faster

    @staticmethod
    def of(program: Program, cluster: Cluster) -> "Exposure":
        stage = program.stages[program.slowest]
        if cluster.device.flops_per_s == PRESETS["cpu"].device.flops_per_s:
            return Exposure(program.time_s, factor=_CPU_FACTOR)
        if cluster.device.kind == "cpu" or cluster.basis == CALIBRATED or not program.time_s:
            return Exposure(program.time_s)
        mesh = Mesh(Pipeline(cluster, program.stage_count).stage_cluster, program.mesh)
        scale, stalls = program.time_s / (program.time_s - stage.bubble_s), 0.0
        calls: dict[str, tuple[float, float]] = {}
        for event in stage.events:
            if (call := event.collective) and cluster.basis in (FITTED, ASSUMED):
                # A call between stages lies along no axis.
                nodes = mesh.nodes_spanned(call.axes) if call.axes else cluster.nodes
                exposed_s, hidden_s = calls.get(link := link_kind(cluster, nodes), (0.0, 0.0))
                calls[link] = exposed_s + scale * event.time_s, hidden_s + scale * event.hidden_s
            elif event.part in (FORWARD, RECOMPUTE, BACKWARD) and event.op in program.by_name:
                stalls += scale * event.runs * program.by_name[event.op].is_major
        spans_nodes = program.is_pipeline and cluster.nodes > 1
        by_link = tuple((link, *times_s) for link, times_s in calls.items())
        return Exposure(program.time_s, by_link, stalls * spans_nodes)

    def range_s(self, error: float, figures: Mapping[str, float] = FIGURES) -> tuple[float, float]:
        """`error` is the share by which the rest may be off."""
        low_s, high_s = (1 - error) * self.time_s, (1 + error) * self.time_s
        compute_s = self.time_s - sum(exposed_s for _, exposed_s, _ in self.calls)
        for link, exposed_s, hidden_s in self.calls:
            factor = figures[f"error.{link}_factor"]
            low_s -= (1 - 1 / factor) * exposed_s
            high_s += (factor - 1) * exposed_s + max(factor * hidden_s - compute_s, 0.0)
        high_s += self.stalls * figures["error.stall_s"]
        return max(low_s, _LEAST_SHARE * self.time_s) / self.factor, high_s * self.factor


def link_kind(cluster: Cluster, nodes: int) -> str:
    """The slowest kind of link in a group that spans so many nodes."""
    return (
        PCIE
        if not cluster.has_nvlink and cluster.devices_per_node > 1
        else NETWORK
        if nodes > 1
        else NVLINK
    )


def step_time_range_s(program: Program, cluster: Cluster) -> tuple[float, float]:
    return Exposure.of(program, cluster).range_s(cluster.expected_error)
