"""Known devices, with their usual links and the source of each figure.

Rates are dense peaks. float32 is the rate without TF32, which torch's matmul leaves off by
default. Bandwidths are per device and in one direction. Unless named PCIe, the A100, H100, H200 and
B200 are the SXM boards. Cards on PCIe have no NVLink bridges.
A GPU's memory is the total that nvidia-smi reports, which can be less than it is sold with.

No data sheet says how much of a peak is reached. Those figures are in fitted.py. A device that
nothing was measured on takes them from the nearest that something was.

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
  [accel]  https://github.com/stas00/ml-engineering, compute/accelerator/README.md
  [fabric] https://github.com/Lightning-AI/pytorch-lightning, fabric/utilities/throughput.py
  [torch]  https://github.com/pytorch/pytorch, torch/_inductor/analysis/device_info.py
  [a10g]   https://www.baseten.co/blog/nvidia-a10-vs-a10g-for-ml-model-inference/
  [timed]  https://github.com/zzc0721/torch-performance-test-data, issue 126
  [5090]   https://github.com/huggingface/huggingface.js/pull/2006
  [gb202]  https://hardware-corner.net/rtx-5090-vs-rtx-pro-6000-spec-comparison-20250321
  [pro]    https://www.topcpu.net/es/news/nvidia-launches-96gb-rtx-5090-model-with-a-whopping-price-tag-of-10000
  [dgx]    https://www.hardwaretimes.com/nvidias-ampere-based-dgx-a100-servers-leverage-amd-epyc-rome-cpus-instead-of-intel-xeon/
  [mlperf] https://github.com/mlcommons/inference_results_v4.1, closed/NVIDIA/systems
  [logs]   nvidia-smi's output, alike in many public repositories
"""

import difflib
import functools
import re
import statistics
from collections.abc import Mapping
from dataclasses import dataclass, replace

from costmodel.cluster import (
    ASSUMED,
    ASSUMED_ERROR,
    CALIBRATED,
    FITTED,
    LINKS_CALIBRATED,
    ByName,
    Cluster,
    Device,
    Link,
    every_collective,
)
from costmodel.errors import ShardwrightError
from costmodel.fitted import FIGURES

MIB = 2**20
GIB = 2**30
GBIT = 1e9 / 8

GPUS_PER_NODE = 8
NETWORK_LATENCY_S = 5e-6  # assumed: one hop of InfiniBand or RoCE, with NCCL's proxy thread
CONVOLUTION_EFFICIENCY = 0.6  # assumed
# Against the H100's, an SM's matmul rate for each exponential. It doubles with each generation.
_TENSOR_CORES = {90: 1.0, 100: 2.0}

EXPECTED_ERRORS = {
    CALIBRATED: 0.15,  # measured on CPU ranks only, by benchmarks/calibration.py
    LINKS_CALIBRATED: FIGURES["error.step"],
    FITTED: FIGURES["error.step"],
    ASSUMED: ASSUMED_ERROR,
}

# A GPU's share of its host: the memory, that memory's peak bandwidth, and the link to it.
# [dgx]: 1 TB, and two EPYC 7742 with 8 channels of DDR4-3200 each, for 8 GPUs. Two GPUs are assumed
# to share one PCIe 4.0 x16 link.
_DGX_A100 = 128 * GIB, 2 * 8 * 25.6e9 / 8, 16e9
# [mlperf]: 2 TB, and two Xeon 8480C with 8 channels of DDR5-4800 each, for 8 GPUs on PCIe 5.0 x16
_DGX_H100 = 256 * GIB, 2 * 8 * 38.4e9 / 8, 64e9
_GRACE = 240 * GIB, 512e9 / 2, 450e9  # assumed: 480 GB for two GPUs, over NVLink-C2C
# Assumed, since such machines differ most: 256 GB in 8 channels of DDR4-3200, for 4 GPUs.
_WORKSTATION = 64 * GIB, 8 * 25.6e9 / 4, 32e9
_HOSTS = {
    **dict.fromkeys(("A100-40GB", "A100-80GB"), _DGX_A100),
    **dict.fromkeys(("H100", "H200", "B200"), _DGX_H100),
    "GB200": _GRACE,
}


@dataclass(frozen=True)
class Preset:
    """A device, and the links of the machines that usually hold it."""

    device: Device
    intra_node: Link
    inter_node: Link
    basis: str = ASSUMED
    node_sizes: tuple[int, ...] = (GPUS_PER_NODE,)  # the usual ones, the largest first
    contention: float = 0.0  # c: each of g cards on PCIe gets (2 / g) ** c of a pair's bandwidth

    def node_link(self, devices: int) -> Link:
        """The link inside a node of so many devices, which all send at once."""
        share = (2 / min(max(devices, 2), GPUS_PER_NODE)) ** self.contention
        bandwidth = share * self.intra_node.bandwidth_bytes_per_s
        return replace(self.intra_node, bandwidth_bytes_per_s=bandwidth)

    def cluster(self, nodes: int, devices_per_node: int) -> Cluster:
        """A cluster of these devices, under the name that `load_cluster` reads back."""
        one_usual_node = nodes == 1 and (
            self.device.kind == "cpu" or devices_per_node <= self.node_sizes[0]
        )
        counts = f"{devices_per_node}" if one_usual_node else f"{nodes}x{devices_per_node}"
        return Cluster(
            name=f"{counts}x{self.device.name}",
            nodes=nodes,
            devices_per_node=devices_per_node,
            device=self.device,
            intra_node=self.node_link(devices_per_node),
            inter_node=self.inter_node if nodes > 1 else None,
            basis=self.basis,
            expected_error=EXPECTED_ERRORS[self.basis],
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

    def with_host(self, memory_bytes: int, bandwidth: float, link: float) -> "Preset":
        device = replace(
            self.device,
            host_memory_bytes=memory_bytes,
            host_bandwidth_bytes_per_s=bandwidth,
            host_link_bytes_per_s=link,
        )
        return replace(self, device=device)


def _rates(half: float, float32: float, float64: float) -> ByName:
    return (("bfloat16", half), ("float16", half), ("float32", float32), ("float64", float64))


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
    # A two-rank all-reduce over loopback: 16 MiB for the bandwidth, and 4 bytes, which is the
    # overhead and two hops.
    intra_node=Link(0.8e9, 75e-6, overhead_s=every_collective(150e-6)),
    inter_node=Link(1 * GBIT, 300e-6),  # assumed: gigabit Ethernet
)


def presets(fitted: Mapping[str, float]) -> dict[str, Preset]:
    """By name, the published figures of each device, with these fitted ones."""

    def gpu(
        name: str, sm: int, like: str, memory_bytes: int, bandwidth: float, rates: ByName
    ) -> Device:
        # A long run lowers the clock, so all kernels sustain one share of what they reach alone.
        sustained = fitted[f"{like.replace('B200', 'H100')}.sustained"]
        # After the A100, attention was timed alone with newer kernels than training runs use.
        flash_2 = 1.0 if like == "A100" else fitted["H100.flash_2_share"]
        return Device(
            name,
            "cuda",
            memory_bytes,
            rates,
            bandwidth,
            launch_s=fitted["gpu.launch_s"],
            overlap=fitted["gpu.overlap"],
            matmul_efficiency=fitted[f"{like}.matmul_efficiency"] * sustained,
            attention_efficiency=fitted[f"{like}.attention_efficiency"] * sustained * flash_2,
            convolution_efficiency=CONVOLUTION_EFFICIENCY,
            memory_efficiency=fitted["gpu.memory_efficiency"],
            kernel_s=fitted["gpu.kernel_s"],
            capability=sm,
            kernel_overlap=fitted["gpu.kernel_overlap"],
            matmul_tail=fitted["gpu.matmul_tail"],
            attention_tail=fitted["gpu.attention_tail"],
            softmax_share=fitted["gpu.softmax_share"] * _TENSOR_CORES.get(sm, 0.5),
            attention_setup=fitted["gpu.attention_setup"],
        )

    def link(kind: str, bandwidth: float) -> Link:
        def figure(name: str) -> float:
            """Its generation's, or else its family's, or else that of all links."""
            keys = (f"{owner}.{name}" for owner in (kind, kind.rstrip("0123456789"), "link"))
            return next((fitted[key] for key in keys if key in fitted), 0.0)

        return Link(
            bandwidth,
            NETWORK_LATENCY_S if kind == "network" else figure("latency_s"),
            every_collective(figure("efficiency")),
            every_collective(figure("overhead_s")),
            ramp=figure("ramp"),
            own_block=figure("own_block"),
            switch_efficiency=figure("switch_efficiency"),
            rail_ramp=fitted.get(f"{kind}.rail_ramp"),
            stall=figure("stall"),
        )

    shared_port = link("network", 50 * GBIT)  # assumed: 400 Gb/s for eight GPUs
    ethernet = replace(link("network", 10 * GBIT), latency_s=50e-6)  # assumed: without RDMA
    geforce = fitted["RTX4090.pcie_share"]  # its driver allows no traffic from card to card

    def card(
        device: Device, bandwidth: float, network: Link = shared_port, like: str = ""
    ) -> Preset:
        """On PCIe: 32 GB/s for 4.0 x16 and 64 for 5.0, and half where it goes through the host."""
        hosts = {name: x for name, x in fitted.items() if name.endswith(".contention")}
        usual = statistics.median(hosts.values())
        contention = hosts.get(f"{like or device.name}.contention", usual)
        return Preset(device, link("pcie", bandwidth), network, contention=contention)

    a100 = Preset(
        # [smi] for the memory, and [a100] for the rest
        gpu("A100-40GB", 80, "A100", 40960 * MIB, 1555e9, _rates(312e12, 19.5e12, 19.5e12)),
        link("nvlink3", 300e9),
        link("network", 200 * GBIT),  # assumed: one HDR InfiniBand port per GPU
        FITTED,
    )
    a100_80gb = a100.with_device("A100-80GB", 81920 * MIB, 2039e9)  # [smi], [a100]
    h100 = Preset(
        # [smi] for the memory, and [h100] for the rest
        gpu("H100", 90, "H100", 81559 * MIB, 3350e9, _rates(989.4e12, 66.9e12, 66.9e12)),
        link("nvlink4", 450e9),  # 900 GB/s in both directions together
        link("network", 400 * GBIT),  # [net]: 8 x 400 Gb/s a node
        FITTED,
    )
    # [h100]: it differs only in its memory. [h200]: 141 GB, assumed to be GiB, and rounded down.
    h200 = replace(h100.with_device("H200", 140 * GIB, 4800e9), basis=ASSUMED)
    b200 = Preset(
        # [vultr] for the memory, and [b200] for the rest
        gpu("B200", 100, "B200", 179 * GIB, 8000e9, _rates(2250e12, 80e12, 40e12)),
        link("nvlink5", 900e9),
        h100.inter_node,  # assumed
    )
    l40s = card(
        # [smi] for the memory, [mullet] for the 16-bit rate, and [l40s] for the rest
        gpu("L40S", 89, "H100", 46068 * MIB, 864e9, _rates(362.05e12, 91.6e12, 1.43e12)),
        32e9,
    )
    rtx4090 = card(
        # [rlinf] for the memory, and [4090] for the rest
        gpu("RTX4090", 89, "A100", 24564 * MIB, 1008e9, _rates(165.15e12, 82.58e12, 1.29e12)),
        32e9 * geforce,
        ethernet,
    )
    gb200 = Preset(
        # [logs] for the memory, [accel] for the 16-bit rate, and the B200's figures for the rest
        gpu("GB200", 100, "B200", 189471 * MIB, 8000e9, _rates(2500e12, 80e12, 40e12)),
        b200.intra_node,
        b200.inter_node,
        node_sizes=(72, 64),  # a node is a rack's NVLink domain, or the part that a job takes
    )

    def graphics_rates(half: float, float32: float) -> ByName:
        return _rates(half, float32, float32 / 64)  # assumed, as for the L40S and the RTX 4090

    cards = (
        # [fabric]: the SXM boards' rates. 1,935 GB/s is assumed: 95% of that board's.
        card(replace(a100.device, name="A100-40GB-PCIe"), 32e9),
        card(a100.with_device("A100-80GB-PCIe", 81920 * MIB, 1935e9).device, 32e9),
        # The SXM board's memory, [accel] for its bandwidth, and [fabric] for the rates
        card(
            gpu("H100-PCIe", 90, "H100", 81559 * MIB, 2000e9, _rates(756e12, 51.2e12, 51.2e12)),
            64e9,
        ),
        # The workstation edition: [logs], [gb202], and [pro], whose 4,000 TOPS are sparse FP4
        card(
            gpu("RTXPRO6000", 120, "A100", 97887 * MIB, 1792e9, graphics_rates(500e12, 125e12)),
            64e9,
        ),
        # [logs], [gb202], and [5090] for float32. 16 bits run twice as fast, as on the RTX 4090.
        card(
            gpu("RTX5090", 120, "A100", 32607 * MIB, 1792e9, graphics_rates(209.6e12, 104.8e12)),
            64e9 * geforce,
            ethernet,
            like="RTX4090",
        ),
        # [logs], [a10g] for the bandwidth, and [timed] for 16 bits, where an A10 has 125.
        # float32 is assumed to be half.
        card(gpu("A10G", 86, "A100", 23028 * MIB, 600e9, graphics_rates(70e12, 35e12)), 16e9),
        # [smi] for the memory, [torch] for its bandwidth, and [fabric] for the rates
        card(gpu("L4", 89, "H100", 23034 * MIB, 300e9, graphics_rates(121e12, 30.3e12)), 16e9),
    )
    every = a100, a100_80gb, h100, h200, b200, gb200, l40s, rtx4090, *cards
    found = {x.device.name: x.with_host(*_HOSTS.get(x.device.name, _WORKSTATION)) for x in every}
    return found | {"cpu": _CPU, "A100": found["A100-80GB"]}


PRESETS = presets(FIGURES)
# For a file that names no preset, and so gives all the peak figures itself.
UNKNOWN_GPU = replace(PRESETS["A100"].with_device("device", 0), basis=ASSUMED).with_host(
    Device.host_memory_bytes, Device.host_bandwidth_bytes_per_s, Device.host_link_bytes_per_s
)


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


@functools.cache
def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).lower()
