"""The hardware that a plan is priced for: identical devices, grouped in nodes, joined by links.

Plan files store these as they are, so every field is plain data.
"""

from dataclasses import dataclass

# Assumptions, not measurements: the CUDA context, library workspaces and NCCL's buffers take a
# fixed amount, and the allocator loses a share to fragmentation.
RUNTIME_BYTES = 2**30
FRAGMENTATION_SHARE = 0.05


@dataclass(frozen=True)
class Link:
    """What one device can send, in one direction, and the delay of one message."""

    bandwidth_bytes_per_s: float
    latency_s: float


@dataclass(frozen=True)
class Device:
    """One GPU, or one CPU rank."""

    name: str
    kind: str  # "cuda" or "cpu"
    memory_bytes: int
    flops_per_s: tuple[tuple[str, float], ...]  # dense peak rate by dtype name, such as "float32"
    memory_bandwidth_bytes_per_s: float
    launch_s: float  # no op takes less
    overlap: float = 0.0  # the share of a background collective's time that compute can hide

    def rate(self, dtype: str) -> float:
        """Peak FLOP/s in `dtype`. One that isn't listed, such as an integer, runs like float32."""
        rates = dict(self.flops_per_s)
        return rates.get(dtype, rates.get("float32", min(rates.values())))

    @property
    def usable_bytes(self) -> int:
        """The memory left for tensors: all but 5% and, on a GPU, up to 1 GiB for the runtime."""
        # The cap keeps most of a very small device usable.
        runtime_bytes = min(RUNTIME_BYTES, self.memory_bytes // 8) if self.kind == "cuda" else 0
        return self.memory_bytes - int(self.memory_bytes * FRAGMENTATION_SHARE) - runtime_bytes


@dataclass(frozen=True)
class Cluster:
    """Equal nodes of equal devices. `inter_node` may be None only when there is one node."""

    name: str
    nodes: int
    devices_per_node: int
    device: Device
    intra_node: Link
    inter_node: Link | None

    @property
    def devices(self) -> int:
        """The number of devices in all."""
        return self.nodes * self.devices_per_node
