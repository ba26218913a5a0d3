"""The training loop that every rank runs: its steps, its checkpoints, and its ways to stop."""

import contextlib
import copy
import math
import os
import resource
import signal
import time
import warnings
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor import ranks, signals
from executor.checkpoint_files import plain_part
from executor.node_check import check_hardware
from executor.outcomes import RunFailed
from executor.parallel import check_savable, finite_parameters
from executor.watchdog import Watchdog
from planner import plan_file
from planner.plan import Plan
from shardwright import export, hf_files, resuming, run_folder, seeding
from shardwright.api import parallelize
from shardwright.batches import Batches, amounts, one_pass
from shardwright.job import Job
from shardwright.messages import say
from shardwright.metrics import Recorder, recording
from shardwright.model_spec import HubSpec, ModelSpec, build_model
from shardwright.optimizers import build_optimizer
from shardwright.pace import Pace
from shardwright.resuming import Recipe
from shardwright.schedule import scaled_rates
from shardwright.text_data import TextBatches
from shardwright.train_options import TrainOptions

CHECKPOINT_INTERVAL_S = 1800  # without --checkpoint-every


@dataclass(frozen=True)
class Training:
    """Everything that a rank needs besides the plan."""

    spec: ModelSpec
    options: TrainOptions
    optimizer: str
    recipe: Recipe = field(default_factory=lambda: Recipe({}, {}, {}, ""))
    text: TextBatches | None = None
    eval_text: TextBatches | None = None
    tokenizer: Any = None

    @property
    def weights_path(self) -> Path:
        is_hf = isinstance(self.spec, HubSpec)
        return self.options.out / (run_folder.MODEL_FOLDER if is_hf else run_folder.WEIGHTS_FILE)

    def write_weights(self) -> None:
        """From the last step's checkpoint, which also shows that it loads."""
        out = self.options.out
        target = self.weights_path if isinstance(self.spec, HubSpec) else out
        source = run_folder.checkpoint_path(out, self.options.steps)
        with run_folder.offering_way_back(out):
            export.export(source, target, getattr(self.spec, "trust_remote_code", False))


@dataclass
class Progress:
    """How far the run has come, over all its starts."""

    step: int = 0
    first_loss: float = math.nan
    loss: float = math.nan
    stop_signal: int = 0


def train(training: Training, plan: Plan) -> Progress:
    """Start or resume, and train until the last step or a signal. Call it on every rank."""
    options, is_first = training.options, ranks.rank() == 0
    check_hardware(plan)
    run_folder.check_shared(options.out)
    with contextlib.ExitStack() as stack:
        metrics = ranks.on_first(
            lambda: stack.enter_context(run_folder.locked_metrics(options.out))
        )
        run = _Run(training, plan)
        if saved := ranks.from_first(lambda: run_folder.whole_checkpoints(options.out)):
            run.resume(saved[-1])

        def start_recording() -> Recorder:
            assert metrics is not None
            done = run.progress.step
            return stack.enter_context(recording(metrics, done, options.steps, options.tensorboard))

        recorder = ranks.on_first(start_recording) or Recorder()
        stops = stack.enter_context(signals.caught(on_first=lambda: _on_stop_signal(is_first)))
        with Watchdog(options.timeout_s) as watchdog:
            run.take_steps(recorder, stops, watchdog)
        if run.progress.step == options.steps:
            with _as_failed_run():
                run.write_weights()
    return run.progress


def _on_stop_signal(is_first: bool) -> None:
    # The signal may have ended a DataLoader's workers, whose handler would now raise anywhere.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        os.write(2, b"Stopping after this step, with a checkpoint\n" if is_first else b"")


@contextlib.contextmanager
def _as_failed_run() -> Iterator[None]:
    """A full disk is for the user to fix, but it is no bad input."""
    try:
        yield
    except ShardwrightError as error:
        raise RunFailed(str(error)) from None


class _Run:
    def __init__(self, training: Training, plan: Plan) -> None:
        self._training, self._options, self._plan = training, training.options, plan
        self._device, spec = ranks.start(), training.spec
        job = ranks.together(lambda: spec.load(weights=False))
        self._config = spec.config() if isinstance(spec, HubSpec) else None
        self._eval_data = training.eval_text or job.eval_data
        model, weights = ranks.together(lambda: model_and_weights(spec, job))
        self._parallel = parallelize(
            model if isinstance(spec, HubSpec) else job.model,
            job.batch,
            plan=plan,
            loss_fn=job.loss_fn,
            weights=weights,
            compile=self._options.compiles,
            seed=spec.seed,
        )
        self._model = self._parallel.module
        # With other stages' parameters, which are on the meta device, all build the same groups.
        self._optimizer = build_optimizer(
            job, self._model.parameters(), training.optimizer, self._options.rate
        )
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        self._settings = [
            copy.deepcopy(plain_part({**group, "params": [names[id(p)] for p in group["params"]]}))
            for group in self._optimizer.param_groups
        ]
        self._were_finite = finite_parameters(self._parallel)  # a mask may hold -inf by design
        self._batches = Batches(training.text or job.data or (lambda: [job.batch]), spec.seed)
        self._planned_amounts = amounts(job.batch)
        self._pace = Pace(plan.step_time_s, plan.cluster, self._device.type, self._options.compiles)
        self._eval_random = seeding.RandomStream()
        self._can_save: bool | None = None  # known once the optimizer has its state
        self.progress = Progress()

    def resume(self, checkpoint: Path) -> None:
        with run_folder.offering_way_back(self._options.out):
            saved = self._parallel.load_checkpoint(checkpoint, self._optimizer)
        self.progress = Progress(**saved["progress"])
        if ranks.rank() == 0:
            say(f"Resuming after step {self.progress.step}")
        resuming.keep_new_settings(self._optimizer, saved["optimizer"], self._settings)
        ranks.together(lambda: self._batches.go_to(saved["data"]))
        seeding.restore(saved["random"])

    def take_steps(self, recorder: Recorder, stops: list[int], watchdog: Watchdog) -> None:
        options, progress, saved_s = self._options, self.progress, time.monotonic()
        while progress.step < options.steps and not progress.stop_signal:
            step = progress.step + 1
            is_last = step == options.steps
            watchdog.reach(f"reading the batch of step {step}")
            batch = next(self._batches)
            watchdog.reach(f"in step {step}")
            line = self._step(step, batch)
            progress.step, progress.loss = step, line["loss"]
            progress.first_loss = line["loss"] if step == 1 else progress.first_loss

            watchdog.reach(f"after step {step}")
            is_overdue = time.monotonic() - saved_s > CHECKPOINT_INTERVAL_S
            own = [self._peak_bytes(), stops[0] if stops else 0, is_overdue, bool(recorder.failure)]
            line["peak_memory_bytes"], stop, is_overdue_anywhere, has_failed = ranks.largest(
                own, self._device
            )
            progress.stop_signal = 0 if is_last else stop
            is_eval_step = options.eval_every and step % options.eval_every == 0 and not stop
            if self._eval_data and (is_last or is_eval_step):
                line["eval_loss"] = self._evaluate(watchdog)
            recorder.record(line)
            if self._can_save is None:
                self._can_save = self._try_saving()

            every = options.checkpoint_every
            is_due = step % every == 0 if every else is_overdue_anywhere
            if is_due or is_last or stop or has_failed:
                watchdog.reach(f"saving step {step}")
                with _as_failed_run():
                    ranks.together(recorder.flush)  # no checkpoint is ahead of the metrics
                    self._save()
                saved_s = time.monotonic()

    def _step(self, step: int, batch: Any) -> dict[str, Any]:
        options, optimizer, start_s = self._options, self._optimizer, time.perf_counter()
        optimizer.zero_grad()
        loss = float(self._parallel.forward_backward(batch))
        if not math.isfinite(loss):
            raise self._diverged(f"the loss is {loss} at step {step}")
        more = {}
        if options.clip is not None:
            more["grad_norm"] = float(self._parallel.clip_grad_norm_(options.clip))
            if not math.isfinite(more["grad_norm"]):
                raise self._diverged(f"the gradient's norm is {more['grad_norm']} at step {step}")
        with scaled_rates(optimizer, options.schedule.factor(step, options.steps)):
            if (rate := optimizer.param_groups[0].get("lr")) is not None:
                more["lr"] = float(rate)
            optimizer.step()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        time_s = time.perf_counter() - start_s
        rows, tokens = amounts(batch)
        is_planned = (rows, tokens) == self._planned_amounts
        if is_planned and (text := self._pace.warning(time_s, step == options.steps)):
            warnings.warn(text, stacklevel=1)
        return {
            "step": step,
            "loss": loss,
            "step_time_s": time_s,
            "predicted_step_time_s": self._plan.step_time_s,
            **more,
            "rows_per_s": rows / time_s,
            **({} if tokens is None else {"tokens_per_s": tokens / time_s}),
        }

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def _evaluate(self, watchdog: Watchdog) -> float:
        """The mean over all rows. Each evaluation draws the same batches."""
        assert self._eval_data is not None
        total, count = 0.0, 0
        for batch in one_pass(self._eval_data, copy.copy(self._eval_random)):
            watchdog.reach(f"in the evaluation after step {self.progress.step}")
            rows, _ = amounts(batch)
            total, count = total + float(self._parallel.evaluate(batch)) * rows, count + rows
        if not count:
            warnings.warn("eval_data gave no batches. Return a fresh iterable.", stacklevel=1)
        return total / count if count else math.nan

    def _try_saving(self) -> bool:
        try:
            check_savable(self._parallel, self._optimizer)
        except ShardwrightError as error:
            if self._options.checkpoint_every or self._options.max_restarts:
                raise
            warnings.warn(f"this run can't be resumed: {error}", stacklevel=1)
            return False
        return True

    def write_weights(self) -> None:
        if self._can_save is False:
            state = self._parallel.full_state_dict(rank0_only=True)
            ranks.on_first(lambda: export.write_weights(state, self._options.out))
        else:
            ranks.on_first(self._training.write_weights)

    def _save(self) -> None:
        training, step, out = self._training, self.progress.step, self._options.out
        spoilt = sorted(self._were_finite - finite_parameters(self._parallel))
        if name := next(filter(None, ranks.tell_all(spoilt[0] if spoilt else None)), None):
            raise self._diverged(f"the weight '{name}' isn't finite after step {step}")
        if not self._can_save:
            return
        folder = run_folder.checkpoint_path(out, step)
        if self._config is not None:
            files = folder / export.HF_FOLDER
            ranks.on_first(
                lambda: hf_files.save_files(self._model, self._config, training.tokenizer, files)
            )
        extra = {
            "progress": asdict(replace(self.progress, stop_signal=0)),
            "recipe": asdict(training.recipe),
            "plan": plan_file.digest(self._plan),
            "optimizer": self._settings,
            "data": ranks.together(self._batches.position),
            "random": seeding.state(),
        }
        self._parallel.save_checkpoint(folder, self._optimizer, extra)
        ranks.on_first(lambda: run_folder.remove_old_checkpoints(out))

    def _diverged(self, cause: str) -> RunFailed:
        out = self._options.out
        saved = run_folder.whole_checkpoints(out)
        kept = f"\n{saved[-1]} is kept. {run_folder.way_back(out)}" if saved else ""
        return RunFailed(f"{cause}. Lower --lr, or check the data.{kept}".strip())


def model_and_weights(spec: ModelSpec, job: Job) -> tuple[torch.nn.Module, Path | None]:
    """What to give `parallelize`, from a Job that was loaded without weights."""
    model = build_model(job)
    if not isinstance(spec, HubSpec):
        return model, None
    try:
        return model, hf_files.sliceable_weights(model, spec.name)
    except ShardwrightError as error:
        warnings.warn(f"every rank holds all of hf:{spec.name} at first: {error}", stacklevel=1)
    return build_model(spec.load()), None
