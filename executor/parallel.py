"""The object that `shardwright.parallelize` returns: the sharded model, with a few members more."""

import contextlib
import copy
import functools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from costmodel.errors import ShardwrightError
from executor.call.router import Router, router_of
from executor.checkpoint import fingerprints, loading, saving
from executor.checkpoint.writer import Save
from executor.comm import control, ranks
from executor.facade import facade_class
from executor.step.runner import Runner
from executor.tensors.clipping import clip_by_norm
from executor.tensors.sharded import ShardedTensor
from planner import torch_internals
from planner.capture.batch import as_arguments, call_model, split_target
from planner.capture.export import Purpose
from planner.plan.outputs import KV_CACHE
from planner.plan.program import PlanData

_CLIP_DIFFERENTLY = "passed clip_grad_norm_ different numbers. Pass the same on all."


class Parallel(nn.Module):
    """A model that runs on all ranks under a plan. Call it, and each method, on every rank.

    `parallelize` returns a facade: an instance of this class and of the model's, which shares
    all the model's attributes.
    """

    __slots__ = ("_model", "_router", "_runner")
    _model: nn.Module
    _router: Router
    _runner: Runner

    @staticmethod
    def _of(router: Router, kind: type) -> "Parallel":
        made: Parallel = object.__new__(kind)
        model = router.runner.variants.subject.model
        own = {"_model": model, "_router": router, "_runner": router.runner}
        for name, value in {**own, "__dict__": vars(model)}.items():
            object.__setattr__(made, name, value)
        return made

    @property
    def shardwright(self) -> "Parallel":
        """These members alone, for where the model has one of its own by the same name."""
        return Parallel._of(self._router, Parallel)

    def compile(self, *_: Any, **__: Any) -> None:
        raise ShardwrightError("compile() would undo the plan. Pass parallelize compile=True.")

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return copy.deepcopy(self._model, memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._model.__reduce_ex__(protocol)

    @property
    def module(self) -> nn.Module:
        """The model that was passed in, or that its function built."""
        return self._model

    @property
    def plan(self) -> PlanData:
        return self._runner.plan

    @property
    def data_rank(self) -> int:
        """This rank's data-parallel index: DistributedSampler's `rank`."""
        return self._runner.feeder.rank

    @property
    def data_size(self) -> int:
        """The data-parallel size of the batch: DistributedSampler's `num_replicas`."""
        return self._runner.feeder.size

    def forward_backward(self, batch: Any) -> torch.Tensor:
        """Add the batch's gradients to `.grad`, and return its detached loss."""
        return self._router.step("forward_backward", batch, Purpose.TRAIN)

    def evaluate(self, batch: Any) -> torch.Tensor:
        """The batch's loss in eval mode."""
        with _eval_mode(self._model):
            return self._router.step("evaluate", batch, Purpose.EVALUATE)

    def predict(self, batch: Any) -> Any:
        """The model's output in eval mode: tensors are gathered, and other leaves are None."""
        batch = as_arguments(batch)
        has_target = (
            "labels" in batch
            if isinstance(batch, dict)
            else len(batch) >= self._router.example_length
        )
        if self._runner.variants.subject.loss_fn and has_target:
            batch, _ = split_target(batch)
        with _eval_mode(self._model), torch.no_grad(), all_outputs(self):
            leaves, structure = torch_internals.flatten(call_model(self._model, batch))
        return torch_internals.unflatten(
            [x if torch.is_tensor(x) else None for x in leaves], structure
        )

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> torch.Tensor:
        """Scale the gradients as `torch.nn.utils.clip_grad_norm_` does, and return their norm."""
        if not float(norm_type) > 0:
            raise ShardwrightError(f"norm_type is {norm_type}. Pass a number above 0, or inf.")
        control.barrier("clip_grad_norm_", {_CLIP_DIFFERENTLY: (float(max_norm), float(norm_type))})
        return clip_by_norm(self._runner.stored.values(), float(max_norm), float(norm_type))

    def full_state_dict(self, rank0_only: bool = False) -> dict[str, Any]:
        """The gathered state dict, as CPU copies. With `rank0_only`, other ranks get {}."""
        keeps, call = not rank0_only or ranks.rank() == 0, "full_state_dict"
        self._runner.agree(call, {})
        state = self._model.state_dict(keep_vars=True)
        held = {id(stored.parameter): stored for stored in self._runner.stored.values()}
        copies: dict[int, Any] = {}  # a tied weight's names share one
        for identity, value in {id(value): value for value in state.values()}.items():
            if identity in held or isinstance(value, ShardedTensor):
                shards = held[identity].shards(value) if identity in held else value.shards
                value = shards.whole(call)
            copies[identity] = _cpu_copy(value) if keeps else None
        return {key: copies[id(value)] for key, value in state.items()} if keeps else {}

    def save_checkpoint(
        self,
        folder: str | os.PathLike[str],
        optimizer: torch.optim.Optimizer | None,
        extra: Mapping[str, Any] | None = None,
    ) -> None:
        """Save the model, the optimizer, dropout's random state and rank 0's `extra`.

        A checkpoint that is already in `folder` stays until the new one is complete.
        """
        prepare_save(self, folder, optimizer, {} if extra is None else extra).write()

    def load_checkpoint(
        self, folder: str | os.PathLike[str], optimizer: torch.optim.Optimizer | None
    ) -> dict[str, Any]:
        """Load what `save_checkpoint` wrote, under any plan, and return its `extra`."""
        with control.failing_together("load_checkpoint"):
            path = _path(folder)
        control.barrier("load_checkpoint")
        return loading.load(path, saving.TrainingState(self._runner, optimizer))


def parallel_of(model: nn.Module) -> Parallel | None:
    """What `parallelize` returns for the model, if that has been sharded."""
    if (router := router_of(model)) is None:
        return None
    model = router.runner.variants.subject.model
    plain = type(model).forward

    @functools.wraps(plain)
    def forward(_: Parallel, /, *args: Any, **kwargs: Any) -> Any:
        """A planned call, unless that would also run hooks, or a wrapper of this very method."""
        is_bare = "forward" not in vars(model) and not torch_internals.has_forward_hooks(model)
        call = vars(model)[torch_internals.CALL_HOOK] if is_bare else plain.__get__(model)
        return call(*args, **kwargs)

    return Parallel._of(router, facade_class(Parallel, model, {"forward": forward}))


def call_under_autocast(parallel: Parallel, dtype: torch.dtype) -> None:
    """From now on the model's calls run under autocast and return float32, as accelerate's do."""
    parallel._router.half = dtype


@contextlib.contextmanager
def all_outputs(parallel: Parallel) -> Iterator[None]:
    """In the block, calls leave out no output but a KV cache."""
    router = parallel._router
    left_out, router.left_out = router.left_out, (KV_CACHE,)
    try:
        yield
    finally:
        router.left_out = left_out


def full_gradients(parallel: Parallel) -> dict[str, torch.Tensor | None]:
    """Each parameter's gathered gradient, as a dense CPU copy. Call it on every rank."""
    return {
        name: None
        if stored.parameter.grad is None
        else _cpu_copy(stored.shards(stored.parameter.grad).whole("full_gradients"))
        for name, stored in parallel._runner.stored.items()
    }


def prepare_save(
    parallel: Parallel,
    folder: object,
    optimizer: torch.optim.Optimizer | None,
    extra: object,
    saves_frozen: bool = True,
) -> Save:
    """Collects a checkpoint's state, for `Save.write` to write. Call it on every rank."""
    with control.failing_together("save_checkpoint"):
        path = _path(folder)
    parallel._runner.agree("save_checkpoint", {})
    training = saving.TrainingState(parallel._runner, optimizer, saves_frozen)
    return saving.prepare(path, training, extra)


def check_savable(parallel: Parallel, optimizer: torch.optim.Optimizer) -> None:
    """Raises if a checkpoint couldn't hold the model's or optimizer's state. Needs all ranks."""
    saving.collect(saving.TrainingState(parallel._runner, optimizer), {})


def runner_of(parallel: Parallel) -> Runner:
    return parallel._runner


def weights_fingerprint(parallel: Parallel) -> fingerprints.Fingerprint:
    return fingerprints.fingerprint(parallel.module, parallel._runner.stored)


def finite_parameters(parallel: Parallel) -> set[str]:
    """The names of the parameters whose local shard holds no NaN or infinity."""
    return {
        name
        for name, stored in parallel._runner.stored.items()
        if stored.shards(stored.parameter).local.isfinite().all()
    }


def random_ops(parallel: Parallel) -> list[str]:
    """The names of the last step's ops that drew random numbers, such as dropout."""
    graph = parallel._runner.last_graph
    return [str(op) for op in graph.ops if op.is_random] if graph else []


def _path(folder: object) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise ShardwrightError(f"folder is a {type(folder).__name__}. Pass a path first.")
    return Path(folder).expanduser()


def _cpu_copy(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value  # a module's extra state
    return value.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)


@contextlib.contextmanager
def _eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training
