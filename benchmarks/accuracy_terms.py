"""A planned step's time as a function of the device's figures, in arrays, so that a fit is quick.

Each distinct op of the slowest stage is a term. It takes the longer of its launches and its work,
and its work is linear in the inverses of the efficiencies. The step's time scales with their sum.
That is exact at the figures that were planned with, and close to a new simulation near them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from costmodel.cluster import Cluster, Device
from costmodel.mesh import Mesh
from costmodel.pipeline import Pipeline
from planner.plan.program import BACKWARD, BUBBLE, FORWARD, OPTIMIZER, RECOMPUTE, Program
from planner.sharding.analysis import GraphAnalysis
from planner.sharding.pricing import price
from planner.step.adapt import planned_strategy

_EFFICIENCIES = ("matmul_efficiency", "attention_efficiency", "memory_efficiency")
_FIELDS = {
    FORWARD: "forward_s",
    RECOMPUTE: "forward_s",
    BACKWARD: "backward_s",
    OPTIMIZER: "optimizer_s",
}
_NUDGE = 0.1
_LAUNCH_BOUND = 1.02  # a call that takes less than so many launches is taken to be only its launch


class Terms(NamedTuple):
    device: Device
    time_s: float
    # For each term over a step: its launches, its work, and the parts of that by efficiency.
    rows: np.ndarray
    hideable_s: float  # of the calls that only `overlap` keeps from being hidden in full

    @staticmethod
    def of(analysis: GraphAnalysis, program: Program, cluster: Cluster) -> "Terms":
        device, by_name = cluster.device, {op.name: op for op in analysis.graph.ops}
        idle = replace(device, launch_s=0.0)
        slower = (replace(idle, **{x: getattr(idle, x) / (1 + _NUDGE)}) for x in _EFFICIENCIES)
        stage = Pipeline(cluster, program.stage_count).stage_cluster
        probes = replace(device, launch_s=1e3), idle, *slower
        meshes = [Mesh(replace(stage, device=each), program.mesh) for each in probes]
        counts, alike = Counter[tuple[object, ...]](), {}
        calls, hideable_s = Counter[tuple[float, float]](), 0.0  # by launches and time
        for event in program.stages[program.slowest].events:
            if event.part in _FIELDS and (op := by_name.get(event.op)):
                planned = program.by_name[op.name]
                layouts = tuple(end.layout for end in planned.edges)
                key = analysis.cost_keys[op], layouts, _FIELDS[event.part]
                counts[key] += 1
                alike[key] = op, planned
            elif event.phase != BUBBLE:
                if event.hidden_s > 0.999 * device.overlap * (event.time_s + event.hidden_s) > 0:
                    hideable_s += event.time_s + event.hidden_s
                if event.time_s < _LAUNCH_BOUND * event.runs * device.launch_s:
                    calls[event.time_s / device.launch_s, 0.0] += 1
                else:
                    calls[event.runs, event.time_s] += 1
        rows = [[n * launches, n * time_s, 0, 0, 0] for (launches, time_s), n in calls.items()]
        for key, (op, planned) in alike.items():
            strategy = planned_strategy(op, planned, program.mesh)
            assert strategy is not None
            costs = (price.__wrapped__(key[0], strategy, x, analysis.optimizer) for x in meshes)
            most_s, work_s, *slower_s = (counts[key] * getattr(cost, key[2]) for cost in costs)
            parts_s = ((each - work_s) / _NUDGE for each in slower_s)
            rows.append([(most_s > work_s) * most_s / 1e3, work_s, *parts_s])
        return Terms(device, program.time_s, np.array(rows), hideable_s)


class Steps:
    """Many steps' terms. `times_s` takes, for each step, factors on its device's figures."""

    def __init__(self, steps: Sequence[Terms]) -> None:
        self._rows = np.concatenate([each.rows for each in steps])
        self._step = np.repeat(range(len(steps)), [len(each.rows) for each in steps])
        self._launch_s = np.array([each.device.launch_s for each in steps])[self._step]
        self._hidden_s = np.array([each.device.overlap * each.hideable_s for each in steps])
        busy_s = self._busy_s(np.ones((len(steps), len(_EFFICIENCIES))), 1.0, 1.0)
        self._scales = np.array([each.time_s for each in steps]) / busy_s

    @staticmethod
    def efficiencies(device: Device) -> list[float]:
        """In the order that `times_s` takes their factors in."""
        return [getattr(device, name) for name in _EFFICIENCIES]

    def times_s(self, efficiencies: np.ndarray, launch: float, overlap: float) -> np.ndarray:
        found: np.ndarray = self._scales * self._busy_s(efficiencies, launch, overlap)
        return found

    def _busy_s(self, efficiencies: np.ndarray, launch: float, overlap: float) -> np.ndarray:
        slower = (1 / efficiencies - 1)[self._step]
        work_s = self._rows[:, 1] + (self._rows[:, 2:] * slower).sum(axis=1)
        terms_s = np.maximum(work_s, self._rows[:, 0] * self._launch_s * launch)
        found: np.ndarray = np.bincount(self._step, terms_s) + self._hidden_s * (1 - overlap)
        return found
