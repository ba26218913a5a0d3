"""Migrates a run's folder from release 0.1 as `train` opens it. No other module knows that format.

Its checkpoints have no --set values and no fingerprints, it cut text into other batches, and it
kept no manifest of its files. A run of today's format passes through these functions unchanged.
"""

import collections
import contextlib
import copy
import dataclasses
import hashlib
import itertools
import math
import re
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from executor.comm.boxes import whole_box
from executor.init.weight_files import read_entries, shard_files
from executor.launch.failures import user_code
from planner.capture.batch import checksum, read_batch
from planner.plan.plan_file import is_plan_file
from shardwright.commands.messages import say
from shardwright.commands.model_spec import HubSpec, ModelSpec
from shardwright.commands.request import PreparedJob
from shardwright.hf import jobs
from shardwright.job import Job
from shardwright.plans import Plan
from shardwright.train import export, own_files, resuming, run_folder
from shardwright.train.data import records, sources, text_files
from shardwright.train.data.samples import SampleBatches
from shardwright.train.data.text_data import POOL_PIECES, Epoch, TextBatches
from shardwright.train.data.text_tokens import segments, tokenize
from shardwright.train.loop import Training
from shardwright.train.own_files import OwnFiles
from shardwright.train.resuming import SavedRun
from shardwright.train.run_folder import (
    HF_FOLDER,
    METRICS_FILE,
    MODEL_FOLDER,
    PLAN_FILE,
    REPORT_FILE,
)

EARLIER_FOLDER = "earlier"  # backups of files that release 0.1 may or may not have written
_PIECE_CHARACTERS = 2**15
_NO_BATCHES, _OTHER_BATCHES = ("", ()), ("other", ())  # fingerprints, as `Batches` saves them


def migrate_settings(run: SavedRun, spec: ModelSpec) -> SavedRun:
    """Adds the --set values, which are needed to build the model for `migrate`.

    They are where the saved config differs from the model's. That release also trained a causal
    model without layer-drop, whatever the config said.
    """
    if "weights" in run:
        return run
    recipe, prefix = run["recipe"], "the config's "
    config = {k.removeprefix(prefix): x for k, x in recipe["fixed"].items() if k.startswith(prefix)}
    forced: dict[str, Any] = dict.fromkeys(jobs.layer_drops(config), 0.0)
    trained = recipe["modules"][""].partition("(")[0]
    if trained not in (config.get("architectures") or [trained]):
        forced["architectures"] = [trained]
    changed = {prefix + key.partition(".")[0] for key in forced}
    fixed = {key: value for key, value in recipe["fixed"].items() if key not in changed}
    settings = {}
    if isinstance(spec, HubSpec):
        plain = resuming.config_settings(dataclasses.replace(spec, settings={}).config())
        if plain[prefix + "model_type"] == config.get("model_type"):
            settings = {k: x for k, x in config.items() if plain.get(prefix + k, x) != x}
    settings = copy.deepcopy(settings) | forced  # a dotted --set writes into a sub-config
    fixed |= {"--lora": None, "--pack": None}
    recipe = {**recipe, "fixed": fixed, "settings": settings}
    return {**run, "recipe": recipe, "fixed as saved": run["recipe"]["fixed"]}


def migrate(run: SavedRun, training: Training, workload: PreparedJob) -> tuple[SavedRun, Training]:
    """Returns the run as today's `train` would have saved it, and a Training that carries that."""
    if "weights" in run:
        return run, training
    before, now, out = run["recipe"], training.run_config, training.options.out
    _compare_inputs(before, training)
    # Its key to the search had --seed and --optimizer in it only if they were given.
    fixed = run["fixed as saved"]
    seed, kind = {"seed": fixed["--seed"]}, {"optimizer": fixed["the kind of optimizer"]}
    keys = [resuming.search_key(workload, fixed, **more) for more in ({}, seed, kind, seed | kind)]
    search = now.search if before["search"] in keys else ""
    # Its optimizer's settings include --lr, so only an edit of the Job tells that they've changed.
    is_edited = any(x != now.free.get(k) for k, x in before["free"].items() if k.endswith(".py"))
    run = {
        **run,
        "recipe": {**before, "fixed": now.fixed, "search": search},
        "weights": {},
        "torch": "",
        "optimizer": run["optimizer"] if is_edited else [],
        "data": _data_position(run["data"], training, workload.job),
    }
    newest = run_folder.complete_checkpoints(out)[-1]
    return run, dataclasses.replace(training, migrated={newest.name: run})


def _compare_inputs(before: Mapping[str, Any], training: Training) -> None:
    """Compares the settings, with the model's name and the texts' checksums as 0.1 stored them."""
    spec, fixed = training.spec, dict(training.run_config.fixed)
    if isinstance(spec, HubSpec):
        fixed["MODEL"] = f"hf:{Path(spec.name).absolute().name}"
        fixed["the checksum of --data"] = _checksum(training.data.train)
    resuming.refuse_changes(before["fixed"], fixed, training.options.out)
    free = {"the checksum of --eval-data": _checksum(training.data.evaluation)}
    for change in resuming.changes(before["free"], free):
        resuming.warn_of(change)


def _data_position(saved: Mapping[str, Any], training: Training, job: Job) -> Mapping[str, Any]:
    """A position for `Batches.go_to`. 0.1 kept only the last batch's checksum."""
    if isinstance(text := training.data.train, TextBatches):
        return {**saved, "all": _NO_BATCHES, "epoch": _text_state(text, saved["epoch"])}
    if "epoch" in saved:
        return {**saved, "all": _NO_BATCHES}
    with user_code("reading the Job's data"):
        (last,) = collections.deque(itertools.islice(training.batches(job), saved["count"]), 1)
    is_same = checksum(read_batch(last).tensors) == saved["last"]
    return saved if is_same else {**saved, "all": _OTHER_BATCHES}


def _text_state(text: TextBatches, saved: dict[str, Any]) -> dict[str, Any]:
    """The state of today's `Epoch` at the same fraction of the epoch as the `saved` one."""
    source, batch_tokens = text.corpus.pieces[0].file.source, text.samples * text.length
    (epoch := Epoch(text, 0)).load_state_dict(saved)
    count, before = sum(1 for _ in _pieces(source)), saved["pool"] * POOL_PIECES
    pool = set(epoch.order(count, 0)[before : before + POOL_PIECES].tolist())
    documents = (x for number, texts in enumerate(_pieces(source)) if number in pool for x in texts)
    tokens = tokenize(text.tokenizer, itertools.chain.from_iterable(map(segments, documents)), [])
    taken = min(saved["taken"] * batch_tokens / (len(saved["carried"]) + len(tokens)), 1)
    share = (before + taken * len(pool)) / count
    say(
        "An earlier release began this run, and left out blank lines, start tokens and each "
        f"epoch's tail. With those, it goes on from the same share of the epoch: {share:.0%}"
    )
    pools, done, number = epoch.pools(), round(share * len(text.corpus.pieces), 9), 0
    while done > len(pieces := pools[number]):
        done, number = done - len(pieces), number + 1
    batches = (len(saved["carried"]) + len(text.tokens(pieces))) / batch_tokens
    return {
        **saved,
        "pool": number,
        "taken": min(round(done / len(pieces) * batches), int(batches)),
    }


def _checksum(text: TextBatches | SampleBatches | None) -> str | None:
    if not isinstance(text, TextBatches):
        return text.text_digest[:8] if text else None
    digest = hashlib.sha256()
    files = dict.fromkeys(piece.file.source for piece in text.corpus.pieces)
    for texts in itertools.chain.from_iterable(map(_pieces, files)):
        digest.update("\0".join([*texts, ""]).encode())
    return digest.hexdigest()[:8]


def _pieces(source: sources.DataSource) -> Iterator[list[str]]:
    """The file's pieces as 0.1 cut them: without blank lines, and with a final newline."""
    is_json = source.suffix in sources.JSON_SUFFIXES
    texts: list[str] = []
    size, starts_line, limit = 0, True, -1 if is_json else _PIECE_CHARACTERS
    with text_files.opened(source.path, newline=None) as file:
        following = file.readline(limit)
        while line := following:
            if not (following := file.readline(limit)) and not line.endswith("\n"):
                line += "\n"
            line = line.removeprefix("\ufeff") if starts_line else line
            text = str(records.parse_record(line)) if is_json else line
            if text.strip() or not (starts_line and line.endswith("\n")):
                texts.append(text)
                size += len(text)
            starts_line = line.endswith("\n")
            if texts and (size >= _PIECE_CHARACTERS or not following):
                yield texts if is_json else ["".join(texts)]
                texts, size = [], 0


def adopt_files(own: OwnFiles, training: Training, hf_contents: Mapping[Path, bytes]) -> list[Path]:
    """Fills in the manifest of a run that has none. `hf_contents` has the config and tokenizer.

    A file is ours if its content proves that. An unproven one that predates the run's last write,
    such as an export of a deleted checkpoint, is adopted too, and returned for `keep_copies`.
    """
    out = training.options.out
    if own.is_saved:
        return []
    if not _is_a_run(out):
        if folders := run_folder.step_folders(out):
            raise ShardwrightError(f"train didn't write {folders[-1]}. Choose another --out.")
        return []
    weights = run_folder.weight_files(out, is_hf=bool(hf_contents))
    proven = [*_plan_file(out), *_hf_files(out, hf_contents), *_exported(training, weights)]
    last_ns = max((x.stat().st_mtime_ns for x in _present(out / METRICS_FILE, *proven)), default=0)
    exported = [*weights, *(out / MODEL_FOLDER / name for name in hf_contents)]
    unproven = [
        path
        for path in _present(out / PLAN_FILE, *exported)
        if path not in proven and path.stat().st_mtime_ns <= last_ns
    ]
    unproven += _present(out / REPORT_FILE)  # today's code can't make 0.1's page to compare with
    own.adopt([*proven, *unproven])
    return unproven


def keep_copies(paths: list[Path], out: Path) -> None:
    """Backs up files of the run's folder `out` into its subfolder EARLIER_FOLDER."""
    if not paths:
        return
    folder, names = out / EARLIER_FOLDER, [path.relative_to(out) for path in paths]
    with own_files.writing(folder, "Make room."), own_files.drafting(folder) as draft:
        for name in names:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(out / name, draft / name)
        own_files.add(draft, folder)
    say(f"The run may replace {', '.join(map(str, names))}, so {folder} now holds a copy")


def _is_a_run(out: Path) -> bool:
    path = out / METRICS_FILE  # `setup` has refused one that another tool wrote
    has_started = path.is_file() and (path.stat().st_size > 0 or is_plan_file(out / PLAN_FILE))
    return has_started or any(map(run_folder.is_by_train, run_folder.complete_checkpoints(out)))


def _present(*paths: Path) -> list[Path]:
    return [path for path in paths if path.is_file()]


def _plan_file(out: Path) -> list[Path]:
    """The plan's file, if the metrics have a step with its predicted time."""
    with contextlib.suppress(ShardwrightError, OSError):
        metrics = (out / METRICS_FILE).read_bytes()
        logged = re.findall(rb'"predicted_step_time_s": ([\d.e+-]+)[,}]', metrics)
        time_s = Plan.load(out / PLAN_FILE).step_time_s  # summed in another order than then
        if any(math.isclose(time_s, float(each)) for each in logged):
            return [out / PLAN_FILE]
    return []


def _hf_files(out: Path, contents: Mapping[Path, bytes]) -> Iterator[Path]:
    """Config and tokenizer files that equal `contents` or another copy, or are of a failed save."""
    steps, complete = run_folder.step_folders(out), run_folder.complete_checkpoints(out)
    for name, today in contents.items():
        copies = _present(out / MODEL_FOLDER / name, *(x / HF_FOLDER / name for x in steps))
        found = [path.read_bytes() for path in copies]
        for path, content in zip(copies, found, strict=True):
            if content == today or found.count(content) > 1:
                yield path
        yield from _present(*(x / HF_FOLDER / name for x in steps if x not in complete))


def _exported(training: Training, paths: list[Path]) -> set[Path]:
    """Those of the weight files `paths` that exporting one of the checkpoints reproduces."""
    found: set[Path] = set()

    def compare(draft: Path, _: Path) -> None:
        found.update(path for path in paths if _are_same_weights(path, draft / path.name))

    out, trusts = training.options.out, getattr(training.spec, "trust_remote_code", False)
    for checkpoint in reversed(run_folder.complete_checkpoints(out)):
        if len(found) < len(paths):
            with contextlib.suppress(ShardwrightError), warnings.catch_warnings(action="ignore"):
                export.export(checkpoint, out, trusts, compare)
    return found


def _are_same_weights(first: Path, second: Path) -> bool:
    """Compares by tensor, since versions of safetensors lay a file out differently."""

    def digests(path: Path) -> Iterator[tuple[Any, ...]]:
        for name, entry in sorted(read_entries(path).items()):
            tensor = entry.read(whole_box(entry.shape), entry.dtype, torch.device("cpu"))
            content = tensor.flatten().view(torch.uint8).numpy().data
            yield name, entry.shape, entry.dtype, hashlib.sha256(content).digest()

    try:
        read = shard_files if first.suffix == ".json" else lambda path: list(digests(path))
        return read(first) == read(second)
    except ShardwrightError:
        return False
