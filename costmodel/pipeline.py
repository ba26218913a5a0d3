"""A cluster cut into stages of consecutive ranks, and the links between them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from costmodel.cluster import Cluster
from costmodel.collectives import SEND, Rate, call_rate


@dataclass(frozen=True)
class Pipeline:
    """With several `virtual_stages` each, the stages take turns: the model is cut into `depth`
    parts, and the part at a *position* runs in stage `position % stages`.
    """

    cluster: Cluster
    stages: int = 1
    virtual_stages: int = 1

    @property
    def depth(self) -> int:
        return self.stages * self.virtual_stages

    @functools.cached_property
    def stage_cluster(self) -> Cluster:
        """One stage's devices as a cluster. If any stage straddles nodes, all are priced so."""
        if self.stages == 1:
            return self.cluster
        devices = self.cluster.devices // self.stages
        per_node = devices
        if self.cluster.nodes > 1:
            per_node = math.gcd(devices, self.cluster.devices_per_node)
        return replace(self.cluster, nodes=devices // per_node, devices_per_node=per_node)

    def in_flight(self, position: int, micro_batches: int) -> float:
        """The most micro-batches whose activations a stage of even parts holds at once."""
        forwards = warm_up(position % self.stages, self.stages, self.virtual_stages, micro_batches)
        return forwards / self.virtual_stages if self.virtual_stages > 1 else forwards

    def mean_in_flight(self, stages: range, micro_batches: int) -> float:
        """The harmonic mean over these stages, for any count of virtual stages up to its own."""
        ends = self, replace(self, virtual_stages=min(self.virtual_stages, 2))
        least = [min(each.in_flight(stage, micro_batches) for each in ends) for stage in stages]
        return len(least) / sum(1 / each for each in least)

    def bubble(self, micro_batches: int) -> float:
        """The time for which even stages wait, as a share of the time for which they work."""
        turns = max(self.stages - 1, self.depth - 1 - (self.virtual_stages - 1) * micro_batches)
        return turns / (self.virtual_stages * micro_batches)

    def send_rate(self, position: int) -> Rate:
        """The Rate of a send from a rank at this position to its peer at the next."""
        return self.rate(SEND, sorted((position % self.stages, (position + 1) % self.stages)))

    def rate(self, kind: str, stages: Sequence[int]) -> Rate:
        """The Rate of a collective among one rank of each of these stages."""
        size, per_node = self.stage_cluster.devices, self.cluster.devices_per_node
        is_apart = stages[0] * size // per_node != ((stages[-1] + 1) * size - 1) // per_node
        return call_rate(self.cluster, kind, len(stages), len(stages) if is_apart else 1)


def rounds(stages: int, micro_batches: int) -> list[int]:
    """How many micro-batches each round of an interleaved schedule takes, the largest first.

    A round with fewer than `stages` would end before its first one is back from the last stage.
    """
    count = max(micro_batches // stages, 1)
    return [micro_batches // count + (at < micro_batches % count) for at in range(count)]


def warm_up(stage: int, stages: int, virtual_stages: int, micro_batches: int) -> int:
    """The forwards that a stage runs before its first backward."""
    if virtual_stages == 1:
        return min(stages - stage, micro_batches)
    # Two for each later stage, so that every message has a whole pass in which to travel.
    forwards = (virtual_stages - 1) * rounds(stages, micro_batches)[0] + 2 * (stages - stage) - 1
    return min(forwards, virtual_stages * micro_batches)
