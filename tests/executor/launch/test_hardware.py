import os
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from costmodel.errors import ShardwrightError
from costmodel.presets import GIB, PRESETS
from executor.launch import hardware
from executor.launch.hardware import local_cluster

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def plain_machine(monkeypatch, tmp_path):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "SLURM_STEP_NUM_NODES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(hardware, "CONTAINER_MEMORY_LIMIT", tmp_path / "memory.max")


@pytest.fixture
def install_gpus(monkeypatch):
    def install(name, sizes_gib, capability=(9, 0)):
        major, minor = capability
        gpus = [
            SimpleNamespace(name=name, total_memory=size * GIB, major=major, minor=minor)
            for size in sizes_gib
        ]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)

    return install


@pytest.fixture
def join_group(monkeypatch):
    def join(backend, ranks):
        monkeypatch.setattr(dist, "is_initialized", lambda: True)
        monkeypatch.setattr(dist, "get_backend_config", lambda: f"cuda:{backend}")
        monkeypatch.setattr(dist, "get_world_size", lambda: ranks)

    return join


def test_a_machine_without_gpus_is_one_cpu_rank_with_all_its_memory():
    cluster = local_cluster()
    assert cluster.name == "1xcpu"
    assert cluster.device.memory_bytes == os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def test_cpu_ranks_share_the_memory_that_their_container_allows():
    unlimited = local_cluster(4)
    hardware.CONTAINER_MEMORY_LIMIT.write_text("max\n")
    assert local_cluster(4) == unlimited
    hardware.CONTAINER_MEMORY_LIMIT.write_text("4000000\n")
    assert local_cluster(4).device.memory_bytes == 1_000_000


@pytest.mark.parametrize(
    ("line", "file"),
    [
        ("0::/job/task", "job/memory.max"),
        ("4:memory:/job/task", "memory/job/memory.limit_in_bytes"),
    ],
)
def test_the_limit_of_a_slurm_job_counts_too(monkeypatch, tmp_path, line, file):
    monkeypatch.setattr(hardware, "OWN_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setenv("WORLD_SIZE", "4")
    hardware.OWN_CGROUPS.write_text(f"5:cpu:/other\n{line}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("4000000\n")
    assert hardware.host_bytes_per_rank() == 1_000_000


def test_a_launcher_decides_the_nodes_and_ranks(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "6")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    cluster = local_cluster(devices=4)
    assert (cluster.nodes, cluster.devices_per_node) == (3, 2)
    assert cluster.inter_node == PRESETS["cpu"].inter_node


@pytest.mark.parametrize(
    ("ranks", "local", "message"),
    [("6", "4", "same number of ranks"), ("two", "1", "WORLD_SIZE is 'two'"), ("2", "0", "is '0'")],
)
def test_a_launchers_impossible_counts_are_refused(monkeypatch, ranks, local, message):
    monkeypatch.setenv("WORLD_SIZE", ranks)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", local)
    with pytest.raises(ShardwrightError, match=message):
        local_cluster()


def test_a_group_larger_than_this_machine_spans_nodes(install_gpus, join_group):
    install_gpus("NVIDIA H200", [140] * 8)
    join_group("nccl", 16)
    assert local_cluster().name == "2x8xH200"


def test_slurm_gives_the_node_count_when_each_rank_sees_one_gpu(
    install_gpus, join_group, monkeypatch
):
    install_gpus("NVIDIA H200", [140])
    join_group("nccl", 8)
    monkeypatch.setenv("SLURM_STEP_NUM_NODES", "2")
    assert local_cluster().name == "2x4xH200"


def test_a_gloo_group_is_cpu_ranks_even_beside_gpus(install_gpus, join_group):
    install_gpus("NVIDIA H200", [140])
    join_group("gloo", 4)
    assert local_cluster().name == "4xcpu"


@pytest.mark.parametrize(
    ("name", "size_gib", "preset"),
    [
        ("NVIDIA A100-SXM4-40GB", 39, "A100-40GB"),
        ("NVIDIA A100-SXM4-80GB", 79, "A100-80GB"),
        ("NVIDIA H100 80GB HBM3", 79, "H100"),
        ("NVIDIA B200", 178, "B200"),
        ("NVIDIA L40S", 44, "L40S"),
        ("NVIDIA A100-PCIE-40GB", 39, "A100-40GB-PCIe"),
        ("NVIDIA A100 80GB PCIe", 79, "A100-80GB-PCIe"),
        ("NVIDIA H100 PCIe", 79, "H100-PCIe"),
        ("NVIDIA GB200", 184, "GB200"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 95, "RTXPRO6000"),
        ("NVIDIA GeForce RTX 5090", 31, "RTX5090"),
        ("NVIDIA A10G", 22, "A10G"),
        ("NVIDIA L4", 22, "L4"),
        ("NVIDIA GeForce RTX 4090", 23, "RTX4090"),
    ],
)
def test_a_known_gpu_takes_its_preset_with_its_real_memory(install_gpus, name, size_gib, preset):
    install_gpus(name, [size_gib] * 4)
    cluster = local_cluster()
    assert cluster.name == f"4x{preset}"
    assert cluster.device.memory_bytes == size_gib * GIB
    assert cluster.device.flops_per_s == PRESETS[preset].device.flops_per_s


@pytest.mark.parametrize(
    ("name", "capability", "preset"),
    [
        ("NVIDIA H200 NVL", (9, 0), "H100-PCIe"),
        ("NVIDIA A800-PCIE-40GB", (8, 0), "A100-40GB-PCIe"),
        ("NVIDIA H800", (9, 0), "H100"),
        ("NVIDIA GB300", (10, 3), "B200"),
        ("NVIDIA A30", (8, 0), "A100-40GB-PCIe"),
        ("NVIDIA RTX A1000", (8, 6), "L40S"),
        ("NVIDIA GeForce RTX 5080", (12, 0), "RTX5090"),
        ("Tesla T4", (7, 5), "L40S"),
    ],
)
def test_another_gpu_takes_the_nearest_preset_with_a_warning(
    install_gpus, name, capability, preset
):
    install_gpus(name, [24], capability)
    with pytest.warns(UserWarning, match=f"{name}.*{preset}.*cluster file"):
        device = local_cluster().device
    assert (device.name, device.memory_bytes) == (name, 24 * GIB)
    assert divmod(device.capability, 10) == capability
    assert device.flops_per_s == PRESETS[preset].device.flops_per_s


def test_only_a_gpu_with_a_preset_has_a_known_peak(install_gpus):
    assert hardware.known_gpu() is None
    install_gpus("Tesla T4", [16], (7, 5))
    assert hardware.known_gpu() is None
    install_gpus("NVIDIA H100", [79])
    assert hardware.known_gpu().rate("bfloat16") == 989.4e12


def test_the_smallest_gpu_in_use_sets_the_memory(install_gpus):
    install_gpus("NVIDIA H100", [94, 79, 40])
    assert local_cluster(2).device.memory_bytes == 79 * GIB


@pytest.mark.parametrize(("devices", "message"), [(0, "1 or more"), (3, "CUDA_VISIBLE_DEVICES")])
def test_a_device_count_that_is_not_there_is_refused(install_gpus, devices, message):
    install_gpus("NVIDIA H200", [140] * 2)
    with pytest.raises(ShardwrightError, match=message):
        local_cluster(devices)
