"""Corrects a cluster by a run's first steps, and finds what planning again with it would gain."""

import dataclasses
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from costmodel.cluster import Cluster
from costmodel.cluster_file import cluster_text, load_cluster
from costmodel.collectives import wire_rate
from costmodel.units import format_seconds
from executor.calibration.links import Timing, fit_links
from planner.capture.example import Captured
from planner.files import write_atomically
from planner.graph.dag import Graph
from planner.options import read_options
from planner.plan.program import PlanData
from planner.step.adapt import as_planned, repriced_s
from shardwright import api
from shardwright.commands.messages import say

WORTHWHILE = 0.05  # of the step time
_SEARCH_S = 60.0
_ROUNDS, _CLOSE = 5, 0.01
_LEAST_SLOWDOWN = 0.1  # if the links alone explain more than the step, no device would do


class Measured(NamedTuple):
    step_s: float
    collectives: Sequence[Timing]


def correct(
    plan: PlanData, captured: Captured, measured: Measured, options: Mapping[str, Any], path: Path
) -> None:
    """Writes the corrected cluster to `path`. `options` are those of the plan's search."""
    cluster, time_s = corrected(plan, as_planned(plan, captured.graph), measured)
    # A plan that gave up prefetching to fit has no overlap in its cluster, but the hardware has.
    overlap = load_cluster(options.get("cluster", plan.cluster)).device.overlap
    device = dataclasses.replace(cluster.device, overlap=overlap)
    cluster = dataclasses.replace(cluster, device=device)
    step, predicted = format_seconds(measured.step_s), format_seconds(plan.step_time_s)
    heading = (
        f"{plan.cluster.name}, corrected by steps of {step} that were predicted at {predicted}.\n"
        "The links are fitted to that plan's collectives, and the device to the rest of its step."
    )
    if os.path.lexists(path):  # it has come since the run began
        return
    write_atomically(cluster_text(cluster, heading), path, "cluster file")
    say(f"Wrote {path}, which has {plan.cluster.name} as these steps measured it")
    limit_s = min(options.get("time_limit", _SEARCH_S), _SEARCH_S)
    again = read_options({**options, "time_limit": limit_s, "cluster": cluster})
    if cluster.devices == 1 or again.parsed_pins:  # a run's traces don't mark the pinned calls
        return
    with warnings.catch_warnings(action="ignore"):
        best_s = api.search_of(captured, cluster, again)(False).step_time_s
    if (gain := 1 - best_s / time_s) >= WORTHWHILE:
        say(
            f"Planning again is predicted to make a step {gain:.0%} shorter, at "
            f"{format_seconds(best_s)}. Run the command with --cluster {path} to go on that way."
        )


def corrected(plan: PlanData, graph: Graph, measured: Measured) -> tuple[Cluster, float]:
    """The cluster on which the plan takes the measured times, and its step time there.

    The links are fitted to the collectives. The secant method then finds one factor on all of the
    device's times, in which the step's is nearly linear.
    """
    linked = fit_links(plan.cluster, measured.collectives, wire_rate)
    factor, cluster = 1.0, linked
    time_s = slope_s = repriced_s(plan, graph, cluster)
    for _ in range(_ROUNDS):
        wanted = max(factor + (measured.step_s - time_s) / slope_s, _LEAST_SLOWDOWN)
        if abs(time_s / measured.step_s - 1) < _CLOSE or wanted == factor:
            break
        cluster, before_s = slowed(linked, wanted), time_s
        time_s = repriced_s(plan, graph, cluster)
        slope_s, factor = max((time_s - before_s) / (wanted - factor), 0.0) or slope_s, wanted
    return cluster, time_s


def slowed(cluster: Cluster, factor: float) -> Cluster:
    """The cluster with devices that take `factor` times as long for everything."""
    device = cluster.device
    device = dataclasses.replace(
        device,
        flops_per_s=tuple((name, rate / factor) for name, rate in device.flops_per_s),
        memory_bandwidth_bytes_per_s=device.memory_bandwidth_bytes_per_s / factor,
        launch_s=device.launch_s * factor,
        kernel_s=device.kernel_s * factor,
        parameter_s=device.parameter_s * factor,
        step_s=device.step_s * factor,
        forward_element_s=tuple((kind, x * factor) for kind, x in device.forward_element_s),
        backward_element_s=tuple((kind, x * factor) for kind, x in device.backward_element_s),
    )
    return dataclasses.replace(cluster, device=device)
