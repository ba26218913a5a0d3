"""Known devices, with their usual links and the source of each figure.

Rates are dense peaks. float32 is the rate without TF32, which torch's matmul leaves off by
default. Bandwidths are per device and in one direction. The A100, H100, H200 and B200 are the SXM
boards. A GPU's memory is the total that nvidia-smi reports, which can be less than it is sold with.

Sources:
  [a100]   https://glennklockwood.com/garden/processors/A100
  [h100]   https://glennklockwood.com/garden/processors/h100
  [h200]   https://github.com/allenai/open-instruct/pull/1441
  [b200]   https://glennklockwood.com/garden/processors/B200, the HGX board at 1,000 W
  [vultr]  https://docs.vultr.com/inference-cookbook/cuda/getting-started/hardware-overview
  [l40s]   https://www.itcreations.com/nvidia-gpu/nvidia-l40s-gpu-accelerator
  [mullet] https://www.mullet.se/product.html?product_id=355414
  [4090]   https://waredb.com/processor/nvidia-geforce-rtx-4090
  [smi]    https://github.com/modal-labs/modal-client/pull/2797
  [rlinf]  https://github.com/RLinf/RLinf/issues/255
  [net]    https://github.com/stas00/ml-engineering, network/README.md
"""

import difflib
import re
from dataclasses import dataclass, replace

from costmodel.cluster import Cluster, Device, Link
from costmodel.errors import ShardwrightError

MIB = 2**20
GIB = 2**30
GBIT = 1e9 / 8

# Assumptions, as no data sheet gives them.
GPU_LAUNCH_S = 5e-6
NVLINK_LATENCY_S = 3e-6
PCIE_LATENCY_S = 5e-6
NETWORK_LATENCY_S = 10e-6
GPUS_PER_NODE = 8
GPU_OVERLAP = 0.85  # NCCL's kernels take some of the multiprocessors and of the memory bandwidth


@dataclass(frozen=True)
class Preset:
    """A device, and the links of the machines that usually hold it."""

    device: Device
    intra_node: Link
    inter_node: Link

    def cluster(self, nodes: int, devices_per_node: int) -> Cluster:
        """A cluster of these devices, under the name that `load_cluster` reads back."""
        one_usual_node = nodes == 1 and (
            self.device.kind == "cpu" or devices_per_node <= GPUS_PER_NODE
        )
        counts = f"{devices_per_node}" if one_usual_node else f"{nodes}x{devices_per_node}"
        return Cluster(
            name=f"{counts}x{self.device.name}",
            nodes=nodes,
            devices_per_node=devices_per_node,
            device=self.device,
            intra_node=self.intra_node,
            inter_node=self.inter_node if nodes > 1 else None,
        )

    def with_device(
        self, name: str, memory_bytes: int, memory_bandwidth_bytes_per_s: float | None = None
    ) -> "Preset":
        """The same rates and links, for a device with other memory."""
        bandwidth = memory_bandwidth_bytes_per_s or self.device.memory_bandwidth_bytes_per_s
        device = replace(
            self.device,
            name=name,
            memory_bytes=memory_bytes,
            memory_bandwidth_bytes_per_s=bandwidth,
        )
        return replace(self, device=device)


def _rates(half: float, float32: float, float64: float) -> tuple[tuple[str, float], ...]:
    return (("bfloat16", half), ("float16", half), ("float32", float32), ("float64", float64))


_A100_40GB = Preset(
    Device(
        name="A100-40GB",
        kind="cuda",
        memory_bytes=40960 * MIB,  # [smi]
        flops_per_s=_rates(half=312e12, float32=19.5e12, float64=19.5e12),  # [a100]
        memory_bandwidth_bytes_per_s=1555e9,  # [a100]
        launch_s=GPU_LAUNCH_S,
        overlap=GPU_OVERLAP,
    ),
    intra_node=Link(300e9, NVLINK_LATENCY_S),  # [a100]
    inter_node=Link(200 * GBIT, NETWORK_LATENCY_S),  # assumed: one HDR InfiniBand port per GPU
)
_A100_80GB = _A100_40GB.with_device(
    name="A100-80GB",
    memory_bytes=81920 * MIB,  # [smi]
    memory_bandwidth_bytes_per_s=2039e9,  # [a100]
)
_H100 = Preset(
    Device(
        name="H100",
        kind="cuda",
        memory_bytes=81559 * MIB,  # [smi]
        flops_per_s=_rates(half=989.4e12, float32=66.9e12, float64=66.9e12),  # [h100]
        memory_bandwidth_bytes_per_s=3350e9,  # [h100]
        launch_s=GPU_LAUNCH_S,
        overlap=GPU_OVERLAP,
    ),
    intra_node=Link(450e9, NVLINK_LATENCY_S),  # [h100]: 900 GB/s in both directions together
    inter_node=Link(400 * GBIT, NETWORK_LATENCY_S),  # [net]: 8 x 400 Gb/s a node
)
_H200 = _H100.with_device(  # [h100]: it differs only in its memory
    name="H200",
    memory_bytes=140 * GIB,  # [h200]: sold as 141 GB; assumed to be GiB, and rounded down
    memory_bandwidth_bytes_per_s=4800e9,  # [h200]
)
_B200 = Preset(
    Device(
        name="B200",
        kind="cuda",
        memory_bytes=179 * GIB,  # [vultr]
        flops_per_s=_rates(half=2250e12, float32=80e12, float64=40e12),  # [b200]
        memory_bandwidth_bytes_per_s=8000e9,  # [b200]
        launch_s=GPU_LAUNCH_S,
        overlap=GPU_OVERLAP,
    ),
    intra_node=Link(900e9, NVLINK_LATENCY_S),  # [b200]
    inter_node=_H100.inter_node,  # assumed
)
_L40S = Preset(
    Device(
        name="L40S",
        kind="cuda",
        memory_bytes=46068 * MIB,  # [smi]
        flops_per_s=_rates(half=362.05e12, float32=91.6e12, float64=1.43e12),  # [mullet], [l40s]
        memory_bandwidth_bytes_per_s=864e9,  # [l40s]
        launch_s=GPU_LAUNCH_S,
        overlap=GPU_OVERLAP,
    ),
    intra_node=Link(32e9, PCIE_LATENCY_S),  # [l40s]: PCIe 4.0 x16, and no NVLink
    inter_node=Link(50 * GBIT, NETWORK_LATENCY_S),  # assumed: 400 Gb/s shared by eight GPUs
)
_RTX4090 = Preset(
    Device(
        name="RTX4090",
        kind="cuda",
        memory_bytes=24564 * MIB,  # [rlinf]
        flops_per_s=_rates(half=165.15e12, float32=82.58e12, float64=1.29e12),  # [4090]
        memory_bandwidth_bytes_per_s=1008e9,  # [4090]
        launch_s=GPU_LAUNCH_S,
        overlap=GPU_OVERLAP,
    ),
    # Assumed: half the rate of PCIe 4.0 x16, with traffic passing through host memory.
    intra_node=Link(16e9, PCIE_LATENCY_S),
    inter_node=Link(10 * GBIT, 50e-6),  # assumed: Ethernet without RDMA
)
# One single-threaded gloo rank. Rough measurements on one x86-64 core (a 2 GHz AMD EPYC with AVX2,
# in a virtual machine) with torch 2.13, except where assumed.
_CPU = Preset(
    Device(
        name="cpu",
        kind="cpu",
        memory_bytes=8 * GIB,  # assumed
        flops_per_s=_rates(half=2e9, float32=20e9, float64=11e9),  # square matmuls
        memory_bandwidth_bytes_per_s=10e9,  # adding two tensors of 128 MiB
        launch_s=10e-6,  # adding two tiny tensors, with autograd recording
        overlap=0.3,  # gathers or reduce-scatters of 1 MiB beside matmuls, with a core a rank
    ),
    # A two-rank all-reduce over loopback: 16 MiB for the bandwidth, and 4 bytes, which is two
    # messages in a row, for the latency.
    intra_node=Link(0.8e9, 150e-6),
    inter_node=Link(1 * GBIT, 300e-6),  # assumed: gigabit Ethernet
)

PRESETS = {
    preset.device.name: preset
    for preset in (_A100_40GB, _A100_80GB, _H100, _H200, _B200, _L40S, _RTX4090, _CPU)
} | {"A100": _A100_80GB}


def find_preset(name: str) -> Preset:
    """The preset of that name, whatever its case, spaces and hyphens."""
    names = {_plain(known): known for known in PRESETS}
    if _plain(name) in names:
        return PRESETS[names[_plain(name)]]
    nearest = difflib.get_close_matches(_plain(name), names, n=1, cutoff=0.5)
    hint = f" Did you mean {names[nearest[0]]!r}?" if nearest else ""
    raise ShardwrightError(
        f"unknown preset {name!r}.{hint} The presets are {', '.join(sorted(PRESETS))}; "
        "for another device, give its figures in a cluster file."
    )


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
