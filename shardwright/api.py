"""The Python API: `plan` searches for a parallel plan, and `parallelize` trains under one."""

import dataclasses
import functools
import gc
import hashlib
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from costmodel.cluster import Cluster
from costmodel.cluster_file import load_cluster
from costmodel.errors import ShardwrightError
from executor.call.router import Router
from executor.comm import control, ranks
from executor.comm.communicators import check_free_memory
from executor.comm.mesh import rank_mesh_for
from executor.init.parameters import check_aliases, check_constants, check_weights, shard_model
from executor.init.startup import Init, Model, Startup, outline
from executor.launch import process_group
from executor.launch.hardware import local_cluster
from executor.parallel import Parallel, parallel_of
from executor.step.dropout import DropoutState
from executor.step.feeding import Feeder
from executor.step.programs import connect
from executor.step.runner import Runner
from planner import limits
from planner.capture.batch import LossFunction, as_arguments
from planner.capture.example import Captured, capture
from planner.graph import devices
from planner.options import FP8, FP32, RANDOM, Options, read_options
from planner.plan import plan_file
from planner.plan.outputs import KV_CACHE, CallOutputs
from planner.plan.words import some
from planner.rewrites.fp8 import check_runnable
from planner.rewrites.mixed_precision import widen_buffers
from planner.search.advice import missing_gradients
from planner.search.planning import make_plan
from planner.step.adapt import adapt, as_planned, check_model, model_ops, with_split_inputs
from planner.step.model_flops import model_flops
from shardwright.hf.model_files import translate_checkpoint
from shardwright.hf.pretrained import adapt_methods
from shardwright.plans import Plan

_MANY_OPS = 20_000
_HASH_ADVICE = (
    " If you do, the model may loop over a set of strings, whose order differs between processes: "
    "sort it, or launch with PYTHONHASHSEED=0."
)


def plan(model: Model, batch: Any, *, loss_fn: LossFunction | None = None, **options: Any) -> Plan:
    """Search for the fastest way to train `model` on batches like this one.

    It needs no GPU, and no memory for weights if `model` is a function that builds the model, or
    is on the meta device. The options are `cluster`, `mode`, `pins`, `input_splits`, `alltoall`,
    `optimizer`, `memory`, `mesh`, `time_limit`, `seed`, `precision`, `stages`, `micro_batches`,
    `recompute`, `schedule`, `offload`, `reduce_dtype`, `compile`, `outputs` and `parallelism`.
    Ctrl-C during the search returns the best plan so far.
    """
    return find_plan(model, batch, loss_fn, options, interruptible=True)


def find_plan(
    model: Model,
    batch: Any,
    loss_fn: LossFunction | None,
    given: dict[str, Any],
    interruptible: bool,
) -> Plan:
    """`plan`, with its options as a dict. Unless `interruptible`, Ctrl-C raises as usual."""
    options = read_options(given)
    cluster = _cluster(options)
    captured = captured_for(model, batch, loss_fn, options, cluster)
    search, is_large = search_of(captured, cluster, options), len(captured.graph.ops) > _MANY_OPS
    del captured
    if is_large:  # its trace is full of cycles, and the search can use that memory
        gc.collect()
    return search(interruptible)


def captured_for(
    model: Model, batch: Any, loss_fn: LossFunction | None, options: Options, cluster: Cluster
) -> Captured:
    """The capture to plan with, which warns of what it finds."""
    captured = capture(outline(model), batch, loss_fn, options, devices.gpu_of(cluster.device))
    _warn(captured, stacklevel=5)
    return captured


def parallelize(
    model: Model,
    batch: Any,
    *,
    plan: Plan | str | os.PathLike[str] | None = None,
    loss_fn: LossFunction | None = None,
    local_batches: bool = False,
    weights: str | os.PathLike[str] | None = None,
    init: Init = None,
    **options: Any,
) -> Parallel:
    """Shard `model` in place under `plan`, and return it, to be called as before on every rank.

    Without a plan, rank 0 searches for one with the options of `shardwright.plan`.
    `model` may be a function that builds the model, which no rank then holds in full.
    `weights` names safetensors, of which each rank reads only its own shards.
    `init` initialises meta tensors: a function to apply to each module, or "default" for
    the modules' own initialisers.
    Beside a plan, `compile` overrides whether that runs through torch.compile.
    """
    device = process_group.start()
    control.barrier("parallelize")

    def prepare() -> tuple[Options, Captured, Plan | None, Startup]:
        checked = read_options(options)
        if plan is None and checked.compile is None and device.type == "cpu":
            checked = dataclasses.replace(checked, compile=False)  # whatever `cluster` describes
        if checked.offload is None and checked.mode != RANDOM and device.type == "cpu":
            checked = dataclasses.replace(checked, offload=False)  # it would free no memory
        if plan is not None and (extra := sorted(options.keys() - {"seed", "outputs", "compile"})):
            raise ShardwrightError(
                f"{extra[0]} is an option of the search, and a plan is given too. Leave one out."
            )
        given = Plan.load(plan) if isinstance(plan, str | os.PathLike) else plan
        if given is not None and not isinstance(given, Plan):
            raise ShardwrightError(
                f"plan is a {type(given).__name__}. Pass a Plan, or its file's path."
            )
        cluster = given.cluster if given else _cluster(checked)
        _check_devices(cluster, ranks.size(), "plan" if given else "cluster")
        if isinstance(model, nn.Module):
            check_weights(model)  # before its initialisers run
        startup = Startup(model, weights, translate_checkpoint, init, _seed(checked))
        check_weights(startup.model)
        if given:
            checked = dataclasses.replace(checked, precision=given.precision)
        gpu = devices.own_gpu(device, cluster.device)
        if checked.precision == FP8:
            check_runnable(device)
        captured = capture(startup.model, batch, loss_fn, checked, gpu)
        if given:
            check_model(given, captured.graph)
            given = _with_outputs(given, captured, checked)
        check_constants(captured.graph)
        check_aliases(startup.model, captured.sized.trace.recomputed)
        return checked, captured, given, startup

    checked, captured, chosen, startup = ranks.together(prepare)
    module, seed = startup.model, _agree(captured, chosen, startup, _seed(checked))
    for message in startup.matched.warnings:
        warnings.warn(message, stacklevel=2)
    _warn(captured)
    if chosen is None:
        text = ranks.from_first(
            lambda: plan_file.to_json(search_of(captured, _cluster(checked), checked)(False))
        )
        chosen = Plan.of(plan_file.from_json(text, "rank 0's plan"))

    mesh = rank_mesh_for(chosen.program.mesh, device, chosen.pipeline.stages)
    graph = as_planned(chosen, captured.graph)
    mesh.opened.clear()  # this plan may send larger messages than an earlier one
    if not captured.eager:  # whose graph only stands for those that will run
        connect(chosen, graph, adapt(chosen, graph), mesh)
    check_free_memory(chosen, mesh, module)
    feeder = Feeder(captured.batch, chosen.program, mesh, local_batches)
    if not captured.eager:
        adapted = with_split_inputs(chosen, graph, feeder.axes, feeder.example_split)
        if adapted is not chosen:  # predicted anew, for a batch whose sizes may be others
            chosen = dataclasses.replace(adapted, model_flops=model_flops(captured.graph))
    former = dict(module.named_parameters())
    stored = shard_model(module, graph, chosen.program, mesh, startup, seed)
    if checked.precision == FP32:
        widen_buffers(module)
    shapes = {name: tuple(held.shape) for name, held in stored.items()}
    captured.variants.subject = dataclasses.replace(
        captured.variants.subject, global_shapes=shapes, former_parameters=former
    )
    # A plan for GPUs that is tried on CPU ranks takes their default.
    as_recorded = chosen.compiled and (device.type == "cpu") == (
        chosen.cluster.device.kind == "cpu"
    )
    compiles = as_recorded if checked.compile is None else bool(checked.compile)
    runner = Runner(captured.variants, chosen, mesh, stored, feeder, DropoutState(seed), compiles)
    outputs = chosen.outputs or CallOutputs()
    left_out = {*outputs.left_out, KV_CACHE} - {*outputs.kept}
    eager_modules = captured.eager.modules if captured.eager else ()
    Router(runner, graph, eager_modules, left_out, len(as_arguments(batch))).install()
    adapt_methods(module, mesh.device)
    parallel = parallel_of(module)
    assert parallel is not None
    return parallel


def check_plan(
    plan: Plan, model: Model, batch: Any, loss_fn: LossFunction | None, count: int
) -> None:
    """Refuse a plan for another model or device count, without starting any rank."""
    _check_devices(plan.cluster, count, "plan")
    options, gpu = Options(precision=plan.precision), devices.gpu_of(plan.cluster.device)
    captured = capture(outline(model), batch, loss_fn, options, gpu)
    check_model(plan, captured.graph)


def _with_outputs(plan: Plan, captured: Captured, options: Options) -> Plan:
    """The plan, with its outputs chosen anew if the option says so or an older format has none."""
    if plan.outputs and options.outputs is None:
        return plan
    outputs, before = captured.outputs(plan.cluster, options), plan.outputs or CallOutputs()
    program = plan.program.holding(outputs.held_bytes - before.held_bytes)
    return dataclasses.replace(plan, outputs=outputs, program=program)


def search_of(captured: Captured, cluster: Cluster, options: Options) -> Callable[..., Plan]:
    """The search, as a function of `interruptible` that doesn't keep the capture alive."""
    model, graph = captured.variants.subject.model, captured.graph
    as_captured: Any = {"model_ops": model_ops(graph), "model_flops": model_flops(graph)}
    search = functools.partial(
        make_plan,
        captured.to_plan(cluster, options),
        cluster,
        options,
        [path for path, _ in model.named_modules()],
        captured.time_s,
        type(model).__name__,
        outputs=captured.outputs(cluster, options),
        eager_causes=captured.eager.causes.values() if captured.eager else (),
    )

    def run(interruptible: bool, is_brief: bool = False) -> Plan:
        found = search(interruptible=interruptible, is_brief=is_brief)
        return Plan.of(dataclasses.replace(found, **as_captured))

    return run


def _cluster(options: Options) -> Cluster:
    given = options.cluster
    return limits.check_devices(local_cluster() if given is None else load_cluster(given))


def _warn(captured: Captured, stacklevel: int = 3) -> None:
    if message := missing_gradients(captured.graph):
        warnings.warn(message, stacklevel=stacklevel)
    if captured.eager:
        causes = some(list(captured.eager.causes.values()), 1)
        warnings.warn(f"some code runs eagerly on every rank, for {causes}", stacklevel=stacklevel)


def _seed(options: Options) -> int:
    return torch.initial_seed() if options.seed is None else options.seed


def _check_devices(cluster: Cluster, devices: int, what: str) -> None:
    if cluster.devices != devices:
        raise ShardwrightError(
            f"the {what} is for {cluster.devices} devices ({cluster.name}), and this job has "
            f"{devices}. Run on {cluster.devices}, or plan for {devices}."
        )


def _agree(captured: Captured, plan: Plan | None, startup: Startup, seed: int) -> int:
    """Refuses ranks whose models, plans or weight sources differ. Returns rank 0's seed."""
    tensors = hashlib.sha256(repr(captured.sized.trace.tensors).encode()).hexdigest()
    mine = [
        tensors
        + (repr(captured.batch.shapes) if captured.eager else captured.sized.general.fingerprint),
        plan and plan_file.digest(plan),
        startup.fingerprint,
        int(seed),
    ]
    models, plans, sources, seeds = map(list, zip(*ranks.all_gather_json(mine), strict=True))
    for what, messages in (
        ("model or example batch shape", models),
        ("plan", plans),
        ("weights= or tensors on the meta device", sources),
    ):
        if (other := ranks.first_disagreement(messages)) is not None:
            raise ShardwrightError(
                f"ranks 0 and {other} don't have the same {what}. Pass parallelize the same on all."
                + (_HASH_ADVICE if messages is models else "")
            )
    return int(seeds[0])
