"""Describe the hardware at hand as a cluster, for when the user names none."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

from costmodel.cluster import Cluster, Device
from costmodel.errors import ShardwrightError
from costmodel.presets import PRESETS, Preset
from costmodel.units import format_bytes
from executor.launch.gpu_names import NoPresetWarning, gpu_preset
from executor.launch.process_group import uses_gpus

CONTAINER_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")
OWN_CGROUPS = Path("/proc/self/cgroup")


def local_cluster(devices: int | None = None) -> Cluster:
    """The running job's cluster. Outside a job: `devices`, or all GPUs, or one CPU rank."""
    gpus = torch.cuda.device_count() if uses_gpus() else 0
    nodes, devices_per_node = _job_shape(gpus) or (1, _device_count(devices, gpus))
    if gpus:
        preset = _gpu_preset(min(gpus, devices_per_node))
        own = preset.device.host_bandwidth_bytes_per_s, preset.device.host_link_bytes_per_s
        preset = preset.with_host(host_memory_bytes() // devices_per_node, *own)
    else:
        preset = PRESETS["cpu"].with_device("cpu", host_memory_bytes() // devices_per_node)
    return preset.cluster(nodes, devices_per_node)


def _job_shape(gpus: int) -> tuple[int, int] | None:
    """Nodes and ranks per node, if this process is a rank of a job."""
    ranks = dist.get_world_size() if dist.is_initialized() else _environment_count("WORLD_SIZE")
    if ranks is None:
        return None
    per_node = _environment_count("LOCAL_WORLD_SIZE")
    if per_node is None:
        slurm_nodes = _environment_count("SLURM_STEP_NUM_NODES")
        per_node = -(-ranks // slurm_nodes) if slurm_nodes else min(gpus or ranks, ranks)
    if ranks % per_node:
        raise ShardwrightError(
            f"the job's {ranks} ranks don't fill nodes of {per_node}. Start the same number of "
            "ranks on every node, and set LOCAL_WORLD_SIZE to that number."
        )
    return ranks // per_node, per_node


def _environment_count(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if not text:
        return None
    if not text.isdecimal() or int(text) == 0:
        raise ShardwrightError(
            f"the environment variable {name} is {text!r}. Set it to a whole number of 1 or "
            "more, or unset it."
        )
    return int(text)


def _device_count(devices: int | None, gpus: int) -> int:
    if devices is None:
        return gpus or 1
    if devices < 1:
        raise ShardwrightError(f"devices is {devices}. Give a whole number of 1 or more.")
    if devices > gpus > 0:
        raise ShardwrightError(
            f"{devices} devices were asked for, but the number of GPUs here is {gpus}. Ask for "
            'fewer, or set CUDA_VISIBLE_DEVICES="" to use CPU ranks.'
        )
    return devices


def _gpu_preset(gpus: int) -> Preset:
    # Every rank runs the same program, so the smallest GPU sets the limit.
    gpu = min(map(torch.cuda.get_device_properties, range(gpus)), key=lambda gpu: gpu.total_memory)
    return gpu_preset(gpu.name, gpu.total_memory, (gpu.major, gpu.minor))


def known_gpu() -> Device | None:
    """The preset of this node's GPU, for its peak rates. None for one without, and for a CPU."""
    try:
        with warnings.catch_warnings(action="error", category=NoPresetWarning):
            return _gpu_preset(1).device if uses_gpus() else None
    except NoPresetWarning:
        return None


def prepare_host(needed_bytes: int) -> None:
    """For CPU offload: refuses a plan that the host can't hold, and gives this rank its cores."""
    if needed_bytes > (held_bytes := host_bytes_per_rank()):
        raise ShardwrightError(
            f"the plan keeps {format_bytes(needed_bytes)} a rank on the host, and this node has "
            f"{format_bytes(held_bytes)} for each. Plan again with that as host_memory in the "
            "cluster file, or with no cluster named, or with offload=False."
        )
    if torch.get_num_threads() == 1:  # as torchrun leaves it, for ranks that only launch kernels
        cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        torch.set_num_threads(max(1, cores // _ranks_per_node()))


def _ranks_per_node() -> int:
    return (_job_shape(torch.cuda.device_count() if uses_gpus() else 0) or (1, 1))[1]


def host_bytes_per_rank() -> int:
    """The host memory that this node may use, divided by its number of ranks."""
    return host_memory_bytes() // _ranks_per_node()


def host_memory_bytes() -> int:
    """The physical memory, or the lowest cgroup limit that a container or Slurm has set."""
    root, files = CONTAINER_MEMORY_LIMIT.parent, [CONTAINER_MEMORY_LIMIT]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, own = line.split(":", 2)
        if name := {"": "memory.max", "memory": "memory.limit_in_bytes"}.get(controller):  # v2, v1
            groups = Path(own.lstrip("/"), name).parents
            files += [root / controller / group / name for group in groups]
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in files:
        with contextlib.suppress(OSError, ValueError):  # no such group, or its limit is "max"
            limits.append(int(file.read_text()))
    return min(limits)
