"""How the frameworks that were measured differ from our executor, in terms that a plan can take.

Nothing here is fitted, and no framework has a factor on its step time.

Sources:
  [titan]    https://github.com/pytorch/torchtitan, its Llama model
  [nanotron] https://github.com/huggingface/nanotron: models/llama.py, models/base.py and trainer.py
  [foundry]  https://github.com/mosaicml/llm-foundry: scripts/train/benchmarking, and yamls/pretrain
  [fa2]      Dao, FlashAttention-2, arXiv 2307.08691, section 4.1
"""

import itertools
import math
from typing import NamedTuple

from benchmarks.accuracy_models import COPYING, FUSED, PLAIN, Sizes


class Framework(NamedTuple):
    kernels: str = FUSED  # which ops its model runs
    has_masters: bool = False  # its 16-bit weights have float32 masters and gradients
    overlaps: bool = True  # any collective with compute
    overlaps_zero_1: bool = True
    weighs_head: bool = False  # its stages have equal weights, and not equal numbers of layers
    attention_slowdown: float = 1.0  # of its attention kernel, against FlashAttention-2

    def first_layers(self, sizes: Sizes, stages: int) -> list[int]:
        """Where each stage but the first begins. The output projection follows the last layer."""
        if not self.weighs_head:
            return [stage * sizes.layers // stages for stage in range(1, stages)]
        # [nanotron]: a stage ends with the layer that takes it to its share.
        layer = 4 * sizes.hidden + 3 * sizes.ffn
        total = sizes.layers * layer + sizes.vocab
        past = (math.ceil(stage * total / (stages * layer)) for stage in range(1, stages))
        firsts = itertools.accumulate(past, lambda before, first: max(before + 1, first))
        return [min(first, sizes.layers + 1 - stages + at) for at, first in enumerate(firsts, 1)]


FRAMEWORKS = {
    "torchtitan": Framework(PLAIN),  # [titan]
    # [nanotron]: with ZeRO-1 it uses no DDP, and sums the gradients after backward.
    "nanotron": Framework(COPYING, has_masters=True, overlaps_zero_1=False, weighs_head=True),
    "megatron-deepspeed": Framework(overlaps=False),
    # [foundry]: the sweep runs the models' files, which set `attn_impl: triton`. [fa2] is 1.4 times
    # as fast as that kernel in forward, and twice in backward.
    "llm-foundry": Framework(attention_slowdown=1.8),
}
