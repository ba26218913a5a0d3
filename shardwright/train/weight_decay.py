"""Parameter groups for --weight-decay, which spares norms and biases."""

from typing import Any

from torch import nn

DEFAULT_FOR_ADAMW = 0.01  # torch's


def decay_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """The weights that train: first the matrices, and then those that don't decay."""
    decayed: list[nn.Parameter] = []
    spared: list[nn.Parameter] = []
    for name, weight in model.named_parameters():
        path, _, key = name.rpartition(".")
        # Experts' biases and norms for each head have two dimensions.
        is_norm = "Norm" in type(model.get_submodule(path)).__name__
        is_spared = weight.dim() < 2 or "bias" in key or is_norm
        (spared if is_spared else decayed).extend([weight] * weight.requires_grad)
    return [
        {"params": decayed, "weight_decay": weight_decay},
        {"params": spared, "weight_decay": 0.0},
    ]
