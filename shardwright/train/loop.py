"""The training loop that every rank runs: its steps, its checkpoints, and stopping on a signal."""

import contextlib
import copy
import functools
import math
import os
import resource
import signal
import time
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

from costmodel.errors import ShardwrightError, first_line
from executor.calibration.plan_traffic import time_collectives
from executor.checkpoint import fingerprints
from executor.checkpoint.file_format import INDEX_FILE, plain_part
from executor.comm import control, ranks
from executor.init.checkpoint_keys import listed
from executor.launch import process_group, signals
from executor.launch.failures import RunFailed
from executor.launch.hardware import known_gpu
from executor.launch.node_check import check_hardware
from executor.launch.watchdog import Watchdog
from executor.parallel import (
    Parallel,
    check_savable,
    finite_parameters,
    prepare_save,
    runner_of,
    weights_fingerprint,
)
from planner.capture.example import Captured
from planner.graph.kinds import BOUNDARY
from planner.plan import plan_file
from planner.plan.time_range import step_time_range_s
from shardwright.api import parallelize
from shardwright.commands import seeding
from shardwright.commands.messages import say
from shardwright.commands.model_spec import HubSpec, ModelSpec
from shardwright.commands.optimizers import build_optimizer
from shardwright.hf import lora, model_files
from shardwright.job import Job
from shardwright.plans import Plan
from shardwright.train import correction, export, own_files, resuming, run_folder
from shardwright.train.batches import (
    Batches,
    TokenBatch,
    are_same_batches,
    one_pass,
    samples_and_tokens,
)
from shardwright.train.data.label_check import check_shift, has_own_loss
from shardwright.train.data.loading import TokenData
from shardwright.train.data.packing_check import check_isolation
from shardwright.train.learning_rate import lr_factor, scaled_lr
from shardwright.train.metrics import MetricsWriter, recording
from shardwright.train.options import TrainOptions
from shardwright.train.own_files import OwnFiles
from shardwright.train.resuming import RunConfig
from shardwright.train.starting import starting_point
from shardwright.train.step_times import StepTimeMonitor
from shardwright.train.throughput import ThroughputMeter
from shardwright.train.weight_decay import decay_groups

CHECKPOINT_INTERVAL_S = 1800  # without --checkpoint-every
_EXPORT_PATIENCE = timedelta(days=1)  # one rank copies the whole model


@dataclass(frozen=True)
class Training:
    """Everything that a rank needs besides the plan."""

    spec: ModelSpec
    options: TrainOptions
    optimizer: str
    run_config: RunConfig
    data: TokenData = field(default_factory=TokenData)
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)  # that the weights came in
    scratch: Path | None = None  # where the data may be
    search_options: Mapping[str, Any] | None = None  # None under --plan
    # By a checkpoint's name: what to use in the place of its `extra`, after a migration.
    migrated: Mapping[str, resuming.SavedRun] = field(default_factory=dict)

    @property
    def compiles(self) -> bool:
        return bool(self.run_config.free.get("--compile"))

    @property
    def has_adapters(self) -> bool:
        return isinstance(self.spec, HubSpec) and bool(self.spec.lora)

    def base_of(self, model: Any) -> Any:
        return model.get_base_model() if self.has_adapters else model

    def save_files(self, model: Any, config: Any, folder: Path) -> None:
        """Saves all of an hf: model but its weights."""
        model_files.save_files(self.base_of(model), config, self.data.tokenizer, folder)
        if isinstance(self.spec, HubSpec) and self.spec.lora:
            lora.save_config(model, self.spec.name, folder)

    def batches(self, job: Job) -> Batches:
        return Batches(self.data.train or job.data or (lambda: [job.batch]), self.spec.seed)

    @property
    def weights_path(self) -> Path:
        is_hf = isinstance(self.spec, HubSpec)
        return self.options.out / (run_folder.MODEL_FOLDER if is_hf else run_folder.WEIGHTS_FILE)

    def write_weights(self) -> None:
        """Exports the last step's checkpoint, which also proves that it loads."""
        out = self.options.out
        target = self.weights_path if isinstance(self.spec, HubSpec) else out
        source = run_folder.checkpoint_path(out, self.options.steps)
        with run_folder.offering_way_back(out):
            trusts = getattr(self.spec, "trust_remote_code", False)
            export.export(source, target, trusts, OwnFiles(out).replace)


@dataclass
class RunProgress:
    """How far the run has come, counted over all resumes."""

    step: int = 0
    first_loss: float = math.nan
    loss: float = math.nan
    stop_signal: int = 0


def train(training: Training, plan: Plan) -> RunProgress:
    """Start or resume, and train until the last step or a signal. Call it on every rank."""
    options, is_first = training.options, ranks.rank() == 0
    check_hardware(plan)
    run_folder.check_shared(options.out)
    with contextlib.ExitStack() as stack:
        metrics = ranks.on_first(
            lambda: stack.enter_context(run_folder.locked_metrics(options.out))
        )
        ranks.on_first(lambda: run_folder.remove_stale_scratch(options.out, training.scratch))
        run = _TrainingLoop(training, plan)
        if saved := ranks.from_first(lambda: run_folder.complete_checkpoints(options.out)):
            run.resume(saved[-1])
        else:
            run.check_labels_and_packing()
        run.check_savable()
        if run.progress.step < options.steps:
            ranks.on_first(lambda: _write_plan(plan, options.out))

        def start_recording() -> MetricsWriter:
            assert metrics is not None
            done = run.progress.step
            return stack.enter_context(recording(metrics, done, options.steps, options.tensorboard))

        recorder = ranks.on_first(start_recording)
        stops = stack.enter_context(signals.caught(on_first=lambda: _on_stop_signal(is_first)))
        while run.progress.step < options.steps and not run.progress.stop_signal:
            with Watchdog(options.timeout_s) as watchdog:
                try:
                    measured = run.take_steps(recorder, stops, watchdog)
                except Exception:
                    run.finish_save_or_warn()
                    raise
            if measured:  # a search may take longer than the watchdog allows
                ranks.on_first(functools.partial(run.correct_cluster, measured))
        if run.progress.step == options.steps:
            with _as_failed_run():
                ranks.on_first(training.write_weights, _EXPORT_PATIENCE)
    return run.progress


def _write_plan(plan: Plan, out: Path) -> None:
    from shardwright.report.output import write_report  # no other rank needs its imports

    names = [path.name for path in run_folder.plan_files_to_write(out, plan)]
    with own_files.drafting(out) as draft:
        if run_folder.PLAN_FILE in names:
            plan.save(draft / run_folder.PLAN_FILE)
        if run_folder.REPORT_FILE in names:
            write_report([(run_folder.PLAN_FILE, plan)], draft / run_folder.REPORT_FILE)
        OwnFiles(out).replace(draft, out)


def _on_stop_signal(is_first: bool) -> None:
    # The signal may have ended a DataLoader's workers, whose handler would now raise anywhere.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with contextlib.suppress(OSError):
        os.write(2, b"Stopping after this step, with a checkpoint\n" if is_first else b"")


@contextlib.contextmanager
def _as_failed_run() -> Iterator[None]:
    """Gives an error such as a full disk the exit status of a failed run, not of bad input."""
    try:
        yield
    except ShardwrightError as error:
        raise RunFailed(str(error)) from None


class _TrainingLoop:
    """One rank's model, optimizer and data, and the steps, evaluations and saves made of them."""

    def __init__(self, training: Training, plan: Plan) -> None:
        self._training, self._options, self._plan = training, training.options, plan
        self._device, spec = process_group.start(), training.spec
        job = ranks.together(lambda: training.data.job_with_example(spec.load(weights=False)))
        self._example = job.batch
        self._config = spec.config() if isinstance(spec, HubSpec) else None
        self._eval_data = training.data.evaluation or job.eval_data
        self._parallel = self._start(spec, job)
        self._model = self._parallel.module
        self._weights = weights_fingerprint(self._parallel)
        decay = self._options.weight_decay
        groups = [] if decay is None else decay_groups(self._model, decay)
        self._optimizer = build_optimizer(job, self._model.parameters(), training.optimizer, groups)
        self._has_own_optimizer = job.optimizer is not None
        names = {id(parameter): name for name, parameter in self._model.named_parameters()}
        self._settings = [
            copy.deepcopy(plain_part({**group, "params": [names[id(p)] for p in group["params"]]}))
            for group in self._optimizer.param_groups
        ]
        for group in self._optimizer.param_groups if self._options.lr is not None else ():
            group["lr"] = self._options.lr
        self._were_finite = finite_parameters(self._parallel)  # a mask may hold -inf by design
        self._batches = self._training.batches(job)
        self._planned_size = samples_and_tokens(job.batch)
        self._step_times = StepTimeMonitor(
            plan.step_time_s,
            step_time_range_s(plan.program, plan.cluster),
            plan.cluster,
            self._device.type,
            self._training.compiles != plan.compiled,
        )
        self._throughput = ThroughputMeter(plan, job.batch, known_gpu())
        is_eager = any(op.kind == BOUNDARY for op in plan.program.ops)
        is_new = ranks.from_first(
            lambda: not os.path.lexists(self._options.out / run_folder.CLUSTER_FILE)
        )
        self._corrects = is_new and self._step_times.runs_as_planned and not is_eager
        self._eval_random = seeding.RandomStream()
        self._saving: Future[None] | None = None  # until it has been waited for
        self._written: set[Path] = set()
        self.progress = RunProgress()

    def _start(self, spec: ModelSpec, job: Job) -> Parallel:
        model, weights, init, _ = ranks.together(lambda: starting_point(spec, job))
        return parallelize(
            model,
            self._example,
            plan=self._plan,
            loss_fn=job.loss_fn,
            weights=weights,
            init=init,
            compile=self._training.compiles,
            seed=spec.seed,
        ).shardwright

    def check_labels_and_packing(self) -> None:
        if self._training.data.train and has_own_loss(self._training.base_of(self._model)):
            check_shift(self._parallel, self._example)
        if self._options.pack:
            check_isolation(self._parallel, self._example["input_ids"])

    def check_savable(self) -> None:
        try:
            check_savable(self._parallel, self._optimizer)
        except ShardwrightError as error:
            raise ShardwrightError(f"this run couldn't be saved: {error}") from None

    def resume(self, checkpoint: Path) -> None:
        options = self._options
        with run_folder.offering_way_back(options.out):
            extra = self._parallel.load_checkpoint(checkpoint, self._optimizer)
        saved = self._training.migrated.get(checkpoint.name, extra)
        self.progress = RunProgress(**saved["progress"])
        self._check_weights(saved["weights"], saved["torch"])
        self._go_to(saved["data"])
        if ranks.rank() == 0:
            say(f"Resuming after step {self.progress.step}")
        before = saved["optimizer"] if self._has_own_optimizer else []
        if options.weight_decay is not None:  # `setup` has warned of a change
            self._optimizer.param_groups[0]["weight_decay"] = options.weight_decay
        kept = resuming.keep_new_settings(self._optimizer, before, self._settings, options.lr)
        if kept and ranks.rank() == 0:
            say(f"Keeping the run's {', '.join(kept)}")
        seeding.restore(saved["random"])

    def _check_weights(self, before: fingerprints.Fingerprint, torch_version: str) -> None:
        """Refuses other initial weights than the run's, unless they differ at every start."""
        if not (changed := fingerprints.differing(before, self._weights)):
            return
        spec = self._training.spec
        # Another torch may draw other numbers from a seed. A new seed excuses all random weights.
        spec = replace(spec, seed=spec.seed + (torch_version != torch.__version__))
        job = ranks.together(lambda: spec.load(weights=False))
        again = weights_fingerprint(self._start(spec, job))
        if changed := changed - fingerprints.differing(self._weights, again):
            what = f"other starting weights: it had other values in {listed(sorted(changed))}"
            raise resuming.refusal(self._options.out, what)

    def _go_to(self, position: Mapping[str, Any]) -> None:
        """Fast-forwards the data. Refuses other batches, unless they differ at every start."""
        found = ranks.together(lambda: self._batches.go_to(position))
        if all(ranks.all_gather_json(are_same_batches(found, position))):
            return
        job = ranks.together(lambda: self._training.spec.load(weights=False))
        again = ranks.together(lambda: self._training.batches(job).go_to(position))
        if all(ranks.all_gather_json(are_same_batches(found, again))):
            what = f"other data: its first {position['count']} batches were not these"
            raise resuming.refusal(self._options.out, what)
        warnings.warn(
            "the Job's batches don't follow from --seed, so they can't be compared with the run's.",
            stacklevel=1,
        )

    def take_steps(
        self, recorder: MetricsWriter | None, stops: list[int], watchdog: Watchdog
    ) -> correction.Measured | None:
        """Trains to the end, or until there is something to correct the cluster by."""
        options, progress, saved_s = self._options, self.progress, time.monotonic()
        first = progress.step + 1
        while progress.step < options.steps and not progress.stop_signal:
            step = progress.step + 1
            is_last = step == options.steps
            watchdog.reach(f"reading the batch of step {step}")
            batch = next(self._batches)
            watchdog.reach(f"in step {step}")
            line = self._step(step, batch)
            if step == first:  # most optimizers make their state in their first step
                self.check_savable()
            progress.step, progress.loss = step, line["loss"]
            progress.first_loss = line["loss"] if step == 1 else progress.first_loss

            watchdog.reach(f"after step {step}")
            is_overdue = time.monotonic() - saved_s > CHECKPOINT_INTERVAL_S
            saving = self._saving
            has_failed = bool(saving and saving.done() and saving.exception())
            has_failed |= bool(recorder and recorder.failure)
            own = [self._peak_bytes(), stops[0] if stops else 0, is_overdue, has_failed]
            line["peak_memory_bytes"], stop, is_overdue_anywhere, failed_anywhere = (
                control.all_reduce_max("the end of a step", own)
            )
            progress.stop_signal = 0 if is_last else stop
            is_eval_step = options.eval_every and step % options.eval_every == 0 and not stop
            if self._eval_data and (is_last or is_eval_step):
                line["eval_loss"] = self._evaluate(watchdog)
            if recorder:
                recorder.record(line)

            every = options.checkpoint_every
            is_due = step % every == 0 if every else is_overdue_anywhere
            if is_due or is_last or stop or failed_anywhere:
                watchdog.reach(f"saving step {step}")
                with _as_failed_run():
                    self._finish_save()
                    # No checkpoint may be ahead of the metrics.
                    ranks.together(recorder.flush if recorder else lambda: None)
                    self._save(goes_on=not (is_last or stop))
                saved_s = time.monotonic()
            if self._corrects and (step_s := self._step_times.median_s) and not stop:
                watchdog.reach(f"timing the plan's collectives after step {step}")
                self._corrects, mesh = False, runner_of(self._parallel).mesh
                return correction.Measured(step_s, time_collectives(self._plan, mesh))
        return None

    def correct_cluster(self, measured: correction.Measured) -> None:
        plan, path = self._plan, self._options.out / run_folder.CLUSTER_FILE
        given = self._training.search_options
        given = {"memory": plan.memory_limit_bytes} if given is None else given
        own = {
            key: getattr(plan, key) for key in ("mode", "optimizer", "precision", "reduce_dtype")
        }
        options = {**given, **own, "compile": plan.compiled, "outputs": False}
        try:
            captured = Captured.of(runner_of(self._parallel).variants, self._example)
            correction.correct(plan, captured, measured, options, path)
        except Exception as error:  # no advice is worth the steps since the last checkpoint
            say(f"The run goes on without advice on its plan: {first_line(error)}")

    def _finish_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def finish_save_or_warn(self) -> None:
        try:
            self._finish_save()
        except ShardwrightError as error:
            warnings.warn(f"the last save failed too: {error}", stacklevel=1)

    def _step(self, step: int, batch: Any) -> dict[str, Any]:
        """Takes one optimizer step, and returns its line of metrics."""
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
        factor = lr_factor(step, options.steps, options.warmup or 0, options.decay or "none")
        with scaled_lr(optimizer, factor):
            if (lr := optimizer.param_groups[0].get("lr")) is not None:
                more["lr"] = float(lr)
            optimizer.step()
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        time_s = time.perf_counter() - start_s
        is_planned = samples_and_tokens(batch) == self._planned_size
        if is_planned and (text := self._step_times.warning(time_s, step == options.steps)):
            warnings.warn(text, stacklevel=1)
        return {
            "step": step,
            "loss": loss,
            "step_time_s": time_s,
            "predicted_step_time_s": self._plan.step_time_s,
            **more,
            **({"epoch": epoch} if (epoch := self._batches.epoch_number) else {}),
            **self._throughput.metrics(batch, time_s, options.steps - step),
        }

    def _peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024

    def _evaluate(self, watchdog: Watchdog) -> float:
        """The mean loss per sample, or per token for --eval-data, on the same batches each time."""
        assert self._eval_data is not None
        total, count = 0.0, 0
        for batch in one_pass(self._eval_data, copy.copy(self._eval_random)):
            watchdog.reach(f"in the evaluation after step {self.progress.step}")
            size = batch.targets if isinstance(batch, TokenBatch) else samples_and_tokens(batch)[0]
            total, count = total + float(self._parallel.evaluate(batch)) * size, count + size
        if not count:
            warnings.warn("eval_data gave no batches. Return a fresh iterable.", stacklevel=1)
        return total / count if count else math.nan

    def _save(self, goes_on: bool) -> None:
        """Saves a checkpoint: asynchronously if training `goes_on` and the host has the memory."""
        training, step, out = self._training, self.progress.step, self._options.out
        spoilt = sorted(self._were_finite - finite_parameters(self._parallel))
        if name := next(filter(None, ranks.all_gather_json(spoilt[0] if spoilt else None)), None):
            raise self._diverged(f"the weight '{name}' isn't finite after step {step}")
        folder = run_folder.checkpoint_path(out, step)
        ranks.on_first(lambda: self._begin_checkpoint(folder))
        extra = {
            "progress": asdict(replace(self.progress, stop_signal=0)),
            "recipe": asdict(training.run_config),
            "plan": plan_file.digest(self._plan),
            "optimizer": self._settings,
            "weights": self._weights,
            "dtypes": dict(training.dtypes),
            "torch": str(torch.__version__),
            "data": ranks.together(self._batches.position),
            "random": seeding.state(),
        }
        save = prepare_save(
            self._parallel, folder, self._optimizer, extra, not training.has_adapters
        )

        def write() -> None:
            save.write()
            self._written.add(folder)
            ranks.on_first(lambda: run_folder.remove_old_checkpoints(out, self._written))

        if goes_on and save.stage():
            self._saving = control.in_background(write)
        else:
            write()

    def _begin_checkpoint(self, folder: Path) -> None:
        own_files.check_free([Path(INDEX_FILE)], folder)
        if self._config is None:
            return
        files = folder / run_folder.HF_FOLDER
        advice = "Earlier checkpoints are as they were."
        with own_files.writing(files, advice), own_files.drafting(files) as draft:
            self._training.save_files(self._model, self._config, draft)
            OwnFiles(self._options.out).replace(draft, files)

    def _diverged(self, cause: str) -> RunFailed:
        out = self._options.out
        self.finish_save_or_warn()
        saved = run_folder.complete_checkpoints(out)
        kept = f"\n{saved[-1]} is kept. {run_folder.way_back(out)}" if saved else ""
        return RunFailed(
            f"{cause}. Lower the learning rate (--lr), or check the data.{kept}".strip()
        )
