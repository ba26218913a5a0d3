"""LoRA through peft: adds adapters to a frozen model, saves them, and merges them into it."""

import copy
import functools
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from costmodel.errors import ShardwrightError, first_line
from executor.comm.boxes import Box
from executor.init import weight_files
from executor.init.weight_files import LazyTensor
from planner.rewrites.mixed_precision import HALVES
from shardwright.hf.model_files import import_extra
from shardwright.hf.pretrained import State

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
ALPHA_PER_RANK = 2
_NAME = "default"  # peft's, for a model's only adapter


def with_adapters(model: Any, rank: int, dtypes: Mapping[str, torch.dtype]) -> Any:
    """Freezes a transformers model in its stored `dtypes`, and gives its linear layers adapters.

    The output projection gets none, nor does any other layer whose weight is tied.
    """
    peft, kinds = import_extra("peft"), (nn.Linear, import_extra("transformers").Conv1D)
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    head = model.get_output_embeddings()
    targets = [
        path
        for path, module in model.named_modules()
        if isinstance(module, kinds) and module is not head and uses[id(module.weight)] == 1
    ]
    config = peft.LoraConfig(
        r=rank, lora_alpha=ALPHA_PER_RANK * rank, target_modules=targets, task_type="CAUSAL_LM"
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # that it adapts to transposed weights
            adapted = peft.get_peft_model(model, config)
    except ValueError as error:
        raise ShardwrightError(
            f"peft can't adapt all linear layers of this model: {first_line(error)}\n"
            "Leave out --lora, or choose the layers in a shardwright.Job."
        ) from None
    # It shortens the names, and would later take a bare `down_proj` for fused experts too.
    adapted.peft_config[_NAME].target_modules = targets
    adapted._keys_to_ignore_on_load_missing = [r"\.lora_[AB]\."]
    for name, weight in adapted.named_parameters():
        if (dtype := dtypes.get(base_name(name))) in HALVES:
            weight.data = weight.data.to(dtype)
    for module in adapted.modules():
        if any(x.dtype in HALVES for x in module.parameters(recurse=False)):
            module.__class__ = _widening(module.__class__)
    return adapted


def initialise(module: nn.Module) -> None:
    """`parallelize`'s `init` for adapters on the meta device."""
    if isinstance(module, import_extra("peft.tuners.lora").LoraLayer):
        module.reset_lora_parameters(_NAME, True)


class _Widening(nn.Module):
    """Code that reads a 16-bit weight gets it as float32, unless autocast chooses the dtypes."""

    def __getattr__(self, name: str) -> Any:
        value = super().__getattr__(name)
        is_narrow = name in self._parameters and getattr(value, "dtype", None) in HALVES
        return value.float() if is_narrow and not torch.is_autocast_enabled("cpu") else value


@functools.cache
def _widening(kind: Any) -> Any:
    return type(kind.__name__, (kind, _Widening), {"__module__": kind.__module__})


def base_name(name: str) -> str:
    """The name that a tensor of the adapted model has in the model without adapters."""
    return name.removeprefix("base_model.model.").replace("base_layer.", "")


def save_config(adapted: Any, base: str, folder: Path) -> None:
    """`base` is the frozen model's name on the hub, or its folder."""
    config = copy.copy(adapted.peft_config[_NAME])
    config.base_model_name_or_path = str(Path(base).resolve()) if Path(base).is_dir() else base
    config.inference_mode = True
    config.save_pretrained(folder)


def load_config(folder: Path) -> Any:
    return import_extra("peft").LoraConfig.from_pretrained(folder)


def save_adapters(state: State, folder: Path) -> None:
    """peft's file names the tensors without their adapter's name."""
    named = {key.replace(f".{_NAME}.", "."): x for key, x in state.items() if ".lora_" in key}
    weight_files.write_entries(named, folder / WEIGHTS_FILE)


def merged(outline: nn.Module, base: State, adapters: State, config: Any) -> State:
    """The base's state, with W + alpha / r * B @ A for each adapted W. Nothing is read yet."""
    state, scale = dict(base), config.lora_alpha / config.r
    for key, down in adapters.items():
        layer, is_adapter, rest = key.partition(".lora_A.")
        if is_adapter:
            up, path = adapters[f"{layer}.lora_B.{rest}"], base_name(layer)
            weight = base[name := f"{path}.weight"]
            is_transposed = not isinstance(outline.get_submodule(path), nn.Linear)
            terms = (weight, up, down), scale, is_transposed
            state[name] = _Merged(name, tuple(weight.shape), torch.float32, *terms)
    return state


@dataclass(frozen=True)
class _Merged(LazyTensor):
    terms: tuple[LazyTensor | torch.Tensor, ...]  # W, B and A
    scale: float
    is_transposed: bool  # as GPT-2 stores its weights

    def fill(self, part: torch.Tensor, box: Box) -> None:
        weight, up, down = (weight_files.whole(x).float() for x in self.terms)
        change = up @ down * self.scale
        part.copy_((weight + (change.T if self.is_transposed else change))[box])
