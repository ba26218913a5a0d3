"""torchtitan: the plans that it can run, and the arguments of torchtitan.train for one.

Its flags can't change a model's sizes, so a model must be one of its recipes.
"""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from planner.options import (
    ALTERNATE,
    BF16,
    FP8,
    FULL,
    NONE,
    SELECTIVE,
    Conventions,
    Degrees,
    Options,
)
from shardwright.frameworks.target import (
    DecoderJob,
    DecoderSizes,
    FrameworkLayout,
    TargetFramework,
    flags,
)

_MOST_VIRTUAL_STAGES = 3  # torch's schedules keep only so many stages' weights gathered


class TitanRecipe(NamedTuple):
    sizes: DecoderSizes
    parameters: int
    positions: int
    precision: str = BF16


def _recipe(kind: str, parameters: int, positions: int, *sizes: Any) -> TitanRecipe:
    return TitanRecipe(DecoderSizes(kind, *sizes), parameters, positions)


# From torchtitan 0.3.0, models/*/config_registry.py. `make test-frameworks` holds them to it.
RECIPES = {
    "llama3_debugmodel": _recipe("llama", 6_163_712, 131072, 6, 256, 16, 16, 16, 768, 2048),
    "llama3_8b": _recipe("llama", 8_030_261_248, 131072, 32, 4096, 32, 8, 128, 14336, 128256),
    "llama3_70b": _recipe("llama", 70_553_706_496, 131072, 80, 8192, 64, 8, 128, 28672, 128256),
    "llama3_405b": _recipe(
        "llama", 405_853_388_800, 131072, 126, 16384, 128, 8, 128, 53248, 128256
    )._replace(precision=FP8),
    "qwen3_0_6b": _recipe(
        "qwen3", 596_049_920, 40960, 28, 1024, 16, 8, 128, 3072, 151936, 0, 0, True
    ),
    "qwen3_1_7b": _recipe(
        "qwen3", 1_720_574_976, 40960, 28, 2048, 16, 8, 128, 6144, 151936, 0, 0, True
    ),
    "qwen3_14b": _recipe("qwen3", 14_768_307_200, 40960, 40, 5120, 40, 8, 128, 17408, 151936),
    "qwen3_32b": _recipe("qwen3", 32_762_123_264, 40960, 64, 5120, 64, 8, 128, 25600, 151936),
    "qwen3_moe_debug": _recipe(
        "qwen3_moe", 315_758_848, 4096, 8, 256, 16, 8, 128, 768, 2048, 64, 8
    ),
    "qwen3_30b_a3b": _recipe(
        "qwen3_moe", 30_532_122_624, 40960, 48, 2048, 32, 4, 128, 768, 151936, 128, 8
    ),
    "gpt_oss_20b": _recipe(
        "gpt_oss", 20_914_757_184, 131072, 24, 2880, 64, 8, 64, 2880, 201088, 32, 4
    ),
    "gpt_oss_120b": _recipe(
        "gpt_oss", 116_829_156_672, 131072, 36, 2880, 64, 8, 64, 2880, 201088, 128, 4
    ),
    "deepseek_v3_671b": _recipe(
        "deepseek_v3", 671_026_404_352, 16384, 61, 7168, 128, 128, 128, 2048, 129280, 256, 8
    ),
}
MODULES = {"llama": "llama3", "qwen3_moe": "qwen3"}  # where the name isn't transformers'


class Torchtitan(TargetFramework):
    name, release = "torchtitan", "torchtitan.train, of torchtitan 0.3"

    def __init__(self, job: DecoderJob, options: Options) -> None:
        super().__init__(job, options)
        key = job.sizes, job.parameters
        self._recipe = next((name for name, x in RECIPES.items() if x[:2] == key), "")
        if not self._recipe:
            raise self.refusal(
                f"no recipe has this {self.sizes.kind!r} model's sizes, and its flags can't change "
                f"them. It has {', '.join(RECIPES)}. Try --for megatron, or leave out --for."
            )
        _, _, positions, precision = RECIPES[self._recipe]
        if options.precision != precision:
            raise self.refusal(
                f"its recipe {self._recipe} is in {precision}, and no flag changes that. Use "
                f"--precision {precision}."
            )
        if job.length > positions:
            raise self.refusal(f"its recipe {self._recipe} has {positions} positions. Lower --seq.")
        if options.recompute == SELECTIVE and self.sizes.experts:
            raise self.refusal(
                "its selective checkpointing of experts has no price here. Use --recompute none "
                "or full, or leave it out."
            )

    def searches(self) -> Iterator[list[Options]]:
        """Without a pipeline, its FSDP can keep weights gathered only for one micro-batch."""
        wanted = ALTERNATE if self.options.recompute == SELECTIVE else self.options.recompute
        every = [NONE, FULL] if self.sizes.experts else [NONE, ALTERNATE, FULL]
        given = self.obstacles, self.runs, 1, _MOST_VIRTUAL_STAGES
        for level in [wanted] if wanted else every:
            own = Conventions(self.name, self.job.layer_paths, (level,), 3, False, True, *given)
            yield [self.searched(own)]
            if self.options.micro_batches in (None, 1):
                yield [self.searched(replace(own, zero_stage=2), micro_batches=1)]

    def obstacles(self, degrees: Degrees) -> list[str]:
        tp, ep, sizes = degrees["tp"], degrees["ep"], self.sizes
        checks = {
            "its pipelines can't tie the embedding to the head.": sizes.is_tied
            and degrees["pp"] > 1,
            f"tp={tp} must divide ep={ep}.": ep > 1 and ep % tp,
            "this recipe's attention has no context parallel form.": (
                degrees["cp"] > 1 and sizes.kind == "gpt_oss"
            ),
        }
        return super().obstacles(degrees) + [text for text, fails in checks.items() if fails]

    def runs(self, degrees: Degrees, count: int) -> bool:
        """Outside a pipeline, its replicas would all-reduce in every micro-batch."""
        repeats_sums = degrees["pp"] == 1 and degrees["dp"] > 1 and count > 1
        return super().runs(degrees, count) and not repeats_sums

    def has_flags(self, layout: FrameworkLayout) -> bool:
        return True

    def arguments(self, layout: FrameworkLayout, options: Options) -> list[str]:
        assert options.conventions
        dp, fsdp, tp, cp, pp, ep = layout.degrees
        reshards = pp == 1 and options.conventions.zero_stage == 3
        parallelism: dict[str, Any] = {
            "data_parallel_replicate_degree": dp,
            "data_parallel_shard_degree": fsdp,
            "fsdp_reshard_after_forward": "always" if reshards else "never",
            "tensor_parallel_degree": tp,
            "context_parallel_degree": cp,
            "expert_parallel_degree": ep,
            "pipeline_parallel_degree": pp,
        }
        if pp > 1:
            parallelism |= {
                "pipeline_parallel_schedule": "Interleaved" * (len(layout.parts) > pp) + "1F1B",
                "pipeline_parallel_microbatch_size": layout.micro_batch_size,
                "module_fqns_per_model_part": _modules(layout),
            }
        compiles, (level,) = bool(options.compile), options.conventions.levels
        is_async = compiles and layout.overlaps_tp
        at_once = layout.micro_batches if pp > 1 else 1
        found = {
            "module": MODULES.get(self.sizes.kind, self.sizes.kind),
            "config": self._recipe,
            **{f"parallelism.{name}": value for name, value in parallelism.items()},
            "training.global_batch_size": self.job.samples,
            "training.local_batch_size": at_once * layout.micro_batch_size,
            "training.seq_len": self.job.length,
            "training.disable_cuda_graphs": True,
            "compile.enable" if compiles else "compile.no-enable": True,
            "compile.components": "model,loss" if compiles else None,
            f"compile.{'' if is_async else 'no-'}enable_async_tensor_parallel": True,
        }
        return [
            *flags(found),
            f"activation-checkpoint:{SELECTIVE if level == ALTERNATE else level}",
        ]

    def assumptions(self, layout: FrameworkLayout) -> list[str]:
        found = [
            f"The recipe {self._recipe} has this model's sizes. All else is the recipe's and not "
            "the config's: RoPE, norms' epsilon, routing, data, tokenizer, learning rate and steps."
        ]
        if layout.overlaps_tp and not self.options.compile:
            found.append(
                "Tensor-parallel traffic is priced as partly overlapped. It needs --compile."
            )
        return found


def _modules(layout: FrameworkLayout) -> list[str]:
    """For each virtual stage, the names of its modules."""
    numbers = itertools.count()
    parts = [[f"layers.{next(numbers)}" for _ in part] for part in layout.parts]
    parts[0].insert(0, "tok_embeddings")
    parts[-1] += ["norm", "lm_head"]
    return list(map(",".join, parts))
