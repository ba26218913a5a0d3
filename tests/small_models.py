"""Small models, batches and probes that several test files use."""

from collections import Counter

import torch
import torch.nn.functional as F
from one_process import Net
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
_TEXT = {**_SIZES, "num_hidden_layers": 2, "vocab_size": 61, "bos_token_id": 1, "eos_token_id": 2}
_IMAGES = "AutoModelForImageClassification"
TRANSFORMERS = {
    "gpt2": ("AutoModelForCausalLM", _TEXT),
    "llama": ("AutoModelForCausalLM", {**_TEXT, "num_key_value_heads": 2}),
    "bert": ("AutoModelForMaskedLM", _TEXT),
    "resnet": (_IMAGES, {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}),
    "vit": (_IMAGES, {**_SIZES, "num_hidden_layers": 1, "image_size": 16, "patch_size": 8}),
}


_ROUTED = {**_TEXT, "num_key_value_heads": 2, "head_dim": 8, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": {**_ROUTED, "num_local_experts": 4},
    "qwen3_moe": {**_ROUTED, "num_experts": 8, "moe_intermediate_size": 16},
    "gpt_oss": {**_ROUTED, "num_local_experts": 4},
}


def transformer(kind, dropout=0.0, **changes):
    import transformers

    auto_class, sizes = TRANSFORMERS.get(kind) or ("AutoModelForCausalLM", MIXTURES[kind])
    config = transformers.AutoConfig.for_model(kind, **sizes | changes, use_cache=False)
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, dropout)
    torch.manual_seed(0)
    return getattr(transformers, auto_class).from_config(config).train()


def tokens(rows=8, length=8, *, padded=False):
    ids = torch.randint(3, 61, (rows, length))
    lengths = torch.randint(2, length, (rows, 1)) if padded else torch.full((rows, 1), length)
    mask = torch.arange(length) < lengths
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def images(rows=8):
    return {"pixel_values": floats(rows, 3, 16, 16), "labels": torch.randint(2, (rows,))}


def floats(*shape):
    return torch.randn(shape, dtype=torch.float64)


def rows(count=8):
    return floats(count, 16), torch.randint(12, (count,))


def classifier(middle=lambda net, h: h.tanh(), **parts):
    """Two layers with `middle(net, h)` between them, for batches of `rows()`. It seeds torch."""
    torch.manual_seed(0)

    def forward(net, x, y):
        return F.cross_entropy(net.b(middle(net, net.a(x))), y)

    return Net(forward, a=nn.Linear(16, 32), b=nn.Linear(32, 12), **parts).double()


def local(tensor):
    """This rank's part of a parameter or gradient."""
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone()


class Watch(TorchDispatchMode):
    """What this process really runs."""

    def __init__(self):
        super().__init__()
        self.collectives, self.shapes = Counter(), set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func.namespace == "c10d":
            self.collectives[func.__name__.replace("_", "").partition(".")[0]] += 1
        elif isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result

    def count(self, kind):
        return sum(n for name, n in self.collectives.items() if kind.replace("_", "") in name)
