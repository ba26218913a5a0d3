"""What GPUs and their links reach in practice. `python -m benchmarks.fit_presets` writes this."""

FIGURES = {
    "A100.attention_efficiency": 0.316,
    "A100.matmul_efficiency": 0.767,
    "H100.attention_efficiency": 0.18,
    "H100.matmul_efficiency": 0.662,
    "gpu.launch_s": 4.67e-05,
    "gpu.memory_efficiency": 0.841,
    "gpu.overlap": 0.665,
    "link.latency_s": 7.67e-07,
    "link.ramp": 1.28,
    "network.efficiency": 0.813,
    "network.overhead_s": 7.79e-05,
    "network.ramp": 1.81,
    "nvlink.own_block": 0.406,
    "nvlink3.efficiency": 0.828,
    "nvlink3.overhead_s": 9.37e-06,
    "nvlink4.efficiency": 0.888,
    "nvlink4.overhead_s": 4.78e-06,
    "nvlink4.switch_efficiency": 0.723,
    "pcie.efficiency": 0.672,
    "pcie.overhead_s": 4.31e-06,
}
