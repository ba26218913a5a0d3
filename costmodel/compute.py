"""The time of local work: its arithmetic, its memory traffic, and the host's part."""

from costmodel.cluster import Device


def kernel_time_s(
    device: Device,
    arithmetic_s: float,
    traffic_bytes: float,
    kernels: int = 1,
    launches: float | None = None,
) -> float:
    """A product's traffic grows more slowly than its arithmetic, so small ones reach a smaller
    share of the peak. A GPU works while its host launches; a CPU rank is its own host.

    `launches` are those that a GPU hides behind this work, where they aren't just its own.
    """
    bandwidth = device.memory_bandwidth_bytes_per_s * device.memory_efficiency
    work_s = kernels * device.kernel_s + arithmetic_s + traffic_bytes / bandwidth
    if device.kind == "cpu":
        return work_s + kernels * device.launch_s
    return max(work_s, (kernels if launches is None else launches) * device.launch_s)


def copy_s_per_byte(device: Device) -> float:
    """A copy reads and writes each byte."""
    return 2 / (device.memory_bandwidth_bytes_per_s * device.memory_efficiency)
