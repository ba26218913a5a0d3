import pytest
from harness.round_cluster import round_cluster

from costmodel.compute import copy_s_per_byte, kernel_time_s

GPU, CPU = round_cluster(1, 1).device, round_cluster(1, 1, "cpu").device


@pytest.mark.parametrize(
    ("device", "arithmetic_s", "traffic_bytes", "kernels", "expected_us"),
    [
        (GPU, 1e-6, 8e5, 1, 5),  # the launch hides the work
        (GPU, 1e-6, 8e5, 2, 10),
        (GPU, 1e-3, 8e7, 1, 1100),  # 80% of 1 TB/s, and the work hides the launch
        (CPU, 1e-3, 8e7, 2, 1110),  # nothing hides anything
    ],
)
def test_only_a_gpu_works_while_its_host_launches(
    device, arithmetic_s, traffic_bytes, kernels, expected_us
):
    time_s = kernel_time_s(device, arithmetic_s, traffic_bytes, kernels)
    assert time_s * 1e6 == pytest.approx(expected_us)


def test_a_copy_reads_and_writes_each_byte():
    assert 4e11 * copy_s_per_byte(GPU) == pytest.approx(1.0)
