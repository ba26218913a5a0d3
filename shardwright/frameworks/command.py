"""Runs `plan --for`: a few searches under a framework's conventions, of which the fastest wins."""

import contextlib
import shlex
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from costmodel.cluster import AMPERE, Cluster
from costmodel.errors import ShardwrightError
from costmodel.units import format_bytes
from planner.capture.example import Captured
from planner.options import BF16, FP32, Options, read_options
from planner.plan.words import counted
from planner.search.advice import NothingFits
from planner.search.planning import CUT_SHORT
from shardwright import api
from shardwright.commands import messages
from shardwright.commands.model_spec import HubSpec
from shardwright.commands.request import Request
from shardwright.frameworks.megatron import Megatron
from shardwright.frameworks.target import DecoderJob, FrameworkLayout, TargetFramework
from shardwright.frameworks.torchtitan import Torchtitan
from shardwright.hf import jobs
from shardwright.plans import Plan

FRAMEWORKS: dict[str, Callable[[DecoderJob, Options], TargetFramework]] = {
    Torchtitan.name: Torchtitan,
    Megatron.name: Megatron,
}
# The only value of each of these options that the frameworks' plans may have.
_FIXED = {
    "mode": ("--mode", "auto"),
    "mesh": ("--mesh", None),
    "pins": ("--pin", None),
    "input_splits": ("--input-splits", None),
    "alltoall": ("--no-alltoall", True),
    "offload": ("--offload", False),
    "optimizer": ("--optimizer", "adamw"),
    "reduce_dtype": ("--reduce-dtype", FP32),
    "outputs": ("--outputs", None),
    "lora": ("--lora", None),
}
_ONLY = "The search covered only what {} can run. Its own kernels may be faster or slower."
_PRICES = (
    "The figures are for this layout under Shardwright's prices, with {} kernels. The framework's "
    "own kernels and overlap differ, and nothing was run."
)
_CASTS = (
    "With no sharded weights, they count a 16-bit copy of the weights for each micro-batch in "
    "flight. The framework keeps one, so it needs less."
)
_LEAST_TIME_S = 1e-3


@dataclass(frozen=True)
class FrameworkPlan:
    plan: Plan
    release: str
    arguments: list[str]
    assumptions: list[str]

    def summary(self) -> dict[str, Any]:
        return self.plan.summary() | {"arguments": self.arguments, "assumptions": self.assumptions}

    def __str__(self) -> str:
        lines: list[str] = []
        for word in self.arguments:
            is_apart = word.startswith("--") or ":" in word
            lines += [f"{'' if is_apart else lines.pop()} {shlex.quote(word)}"]
        return "\n".join(
            [
                f"{self.plan}\n",
                *(f"Assumed: {text}" for text in self.assumptions),
                f"\nArguments for {self.release}, on {counted(self.plan.cluster.devices, 'GPU')}:",
                " \\\n".join(f" {line}" for line in lines),
            ]
        )


class _Answer(NamedTuple):
    plan: Plan
    layout: FrameworkLayout
    options: Options


def plan_for(name: str, request: Request, outputs: Sequence[str] | None = None) -> FrameworkPlan:
    """The fastest plan that the framework can run, or an error that says why there is none."""
    _check_options(name, {**request.options, **request.hub_flags, "outputs": outputs})
    cluster = request.cluster()
    config = _config(name, request, cluster)
    # A framework balances its routers in each micro-batch, which needs no routing pass.
    is_balanced = getattr(config, "output_router_logits", False)
    settings = dict(request.hub_flags.get("settings", {}))
    settings |= {"output_router_logits": False} if is_balanced else {}
    request = replace(
        request,
        options={"precision": BF16, **request.options},
        hub_flags={**request.hub_flags, "settings": settings},
    )
    prepared = request.load(cluster)
    options = read_options(prepared.search_options() | {"offload": False, "outputs": False})
    options = replace(options, compile=options.compiles(cluster))
    batch = prepared.job.batch
    job = DecoderJob(config, prepared.model, *batch["input_ids"].shape)
    framework = FRAMEWORKS[name](job, options)
    messages.say(f"Planning for {name} on {cluster.name}")
    captured = api.captured_for(prepared.model, batch, None, options, cluster)
    if captured.eager:
        raise framework.refusal("part of this model runs eagerly here, so it has no price.")
    plan, layout, options = _fastest(framework, captured, cluster)
    prices = _PRICES.format("fused" if options.compile else "unfused")
    arguments, degrees = framework.arguments(layout, options), layout.degrees
    casts = [_CASTS] * (degrees.fsdp * degrees.cp == 1 < layout.micro_batches)
    return FrameworkPlan(
        plan, framework.release, arguments, [prices, *casts, *framework.assumptions(layout)]
    )


def _check_options(name: str, given: dict[str, Any]) -> None:
    if name not in FRAMEWORKS:
        raise ShardwrightError(f"--for is {name!r}. Use {' or '.join(FRAMEWORKS)}.")
    for option, (flag, value) in _FIXED.items():
        if given.get(option, value) != value:
            advice = ", and fix degrees with --parallelism" * (option in ("mode", "mesh", "pins"))
            raise ShardwrightError(
                f"--for {name} has no arguments for {flag}. Leave it out{advice}."
            )
    if given.get("precision") == FP32:
        raise ShardwrightError(f"--for {name} plans mixed precision. Use --precision bf16 or fp8.")


def _config(name: str, request: Request, cluster: Cluster) -> Any:
    if cluster.device.kind != "cuda" or cluster.device.capability < AMPERE:
        raise ShardwrightError(
            f"--for {name} needs GPUs with bf16, and {cluster.name} has none. Name them, as in "
            "--cluster 8xH100."
        )
    spec = request.spec(cluster)
    config = spec.config() if isinstance(spec, HubSpec) else None
    if config is None or (
        getattr(config, "auto_map", None) and request.hub_flags.get("trust_remote_code")
    ):
        raise ShardwrightError(
            f"--for {name} has no form for a model with code of its own. Give hf: and one of "
            "transformers' language models, or leave out --for."
        )
    if (task := jobs.task_of(config)) is not jobs.CAUSAL or config.get_text_config() is not config:
        raise ShardwrightError(
            f"--for {name} takes a causal language model of text alone, and this "
            f"{config.model_type!r} model is a {task.name}. Leave out --for."
        )
    return config


def _fastest(framework: TargetFramework, captured: Captured, cluster: Cluster) -> _Answer:
    """The time limit and Ctrl-C end all the searches, once one has an answer."""
    answers, failures, warnings = list[_Answer](), list[ShardwrightError](), [CUT_SHORT]
    limit_s, started = framework.options.time_limit, time.monotonic()

    def attempt(options: Options) -> _Answer | None:
        left_s = limit_s and max(limit_s - (time.monotonic() - started), _LEAST_TIME_S)
        try:
            plan = _fitting_plan(framework, captured, cluster, replace(options, time_limit=left_s))
        except ShardwrightError as error:
            failures.append(error)
            return None
        return _Answer(plan, FrameworkLayout.of(plan, framework.job), options)

    try:
        for widest, *narrower in framework.searches():
            if answers and limit_s and time.monotonic() - started > limit_s:
                break
            if (found := attempt(widest)) and framework.has_flags(found.layout):
                answers.append(found)
            elif found:
                others = filter(None, map(attempt, narrower))
                answers += (each for each in others if framework.has_flags(each.layout))
        else:
            warnings = []
    except KeyboardInterrupt:
        if not answers:
            raise
    if not answers:  # the last searches need the least memory
        raise next((x for x in failures[::-1] if isinstance(x, NothingFits)), failures[0])
    best = min(answers, key=lambda each: each.plan.step_time_s)
    plan = replace(
        best.plan,
        lower_bound_s=min(each.plan.lower_bound_s for each in answers),
        search_s=time.monotonic() - started,
        warnings=tuple(
            dict.fromkeys([_ONLY.format(framework.name), *best.plan.warnings, *warnings])
        ),
        outputs=None,  # a framework returns none, and `parallelize` would choose its own
    )
    return best._replace(plan=plan)


def _fitting_plan(
    framework: TargetFramework, captured: Captured, cluster: Cluster, options: Options
) -> Plan:
    """If what the framework adds doesn't fit, it searches once more with room for that."""

    def fitted(searched: Options) -> tuple[Plan, int]:
        found = api.search_of(captured, cluster, searched)(False, is_brief=True)
        plan = framework.as_run(found)
        limit_bytes = options.memory_bytes or cluster.device.usable_bytes - plan.communicator_bytes
        added_bytes = plan.program.memory.total_bytes - found.program.memory.total_bytes
        return replace(plan, memory_limit_bytes=limit_bytes), added_bytes

    def fits(plan: Plan) -> bool:
        return plan.program.memory.total_bytes <= plan.memory_limit_bytes

    plan, added_bytes = fitted(options)
    if not fits(plan) and (room_bytes := plan.memory_limit_bytes - added_bytes) > 0:
        with contextlib.suppress(NothingFits):
            plan, _ = fitted(replace(options, memory=room_bytes))
    if not fits(plan):
        limit, needed = map(
            format_bytes, (plan.memory_limit_bytes, plan.program.memory.total_bytes)
        )
        raise NothingFits(
            f"no plan fits in {limit} a device on {cluster.name}. With {framework.name}'s gradient "
            f"buffer, one is predicted to need {needed}.\nUse more devices; or a larger batch."
        )
    return plan
