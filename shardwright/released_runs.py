"""Takes up a run's folder from release 0.1, which listed no files and cut text in another way."""

import contextlib
import dataclasses
import filecmp
import hashlib
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from costmodel.errors import ShardwrightError
from executor.weight_files import read_entries, shard_files
from planner.plan_file import is_plan_file
from shardwright import hf, metrics, run_folder, text_files
from shardwright.messages import say
from shardwright.model_spec import HubSpec
from shardwright.resuming import Recipe
from shardwright.run_folder import HF_FOLDER, METRICS_FILE, MODEL_FOLDER, PLAN_FILE, REPORT_FILE
from shardwright.text_data import POOL_PIECES, Epoch, TextBatches
from shardwright.text_tokens import Stretch, stretches, tokenize
from shardwright.train import Training

Run = Mapping[str, Any]  # a checkpoint's `extra`

_PIECE_CHARACTERS = 2**15
_PAGE_TITLE = " · Shardwright</title>".encode()


def is_released(run: Run) -> bool:
    return "weights" not in run


def is_a_run(out: Path) -> bool:
    path = out / METRICS_FILE
    has_started = path.is_file() and (path.stat().st_size > 0 or is_plan_file(out / PLAN_FILE))
    has_checkpoint = any(map(run_folder.is_by_train, run_folder.whole_checkpoints(out)))
    return has_checkpoint or (has_started and metrics.is_ours(path))


def written_files(out: Path, hf_names: Collection[Path]) -> Iterator[Path]:
    """Those of a run without a list that have the name and the content of a file of `train`."""
    if is_plan_file(out / PLAN_FILE):
        yield out / PLAN_FILE
    if (page := out / REPORT_FILE).is_file() and _PAGE_TITLE in page.read_bytes()[:4096]:
        yield page
    for name in hf_names:
        copies = [x / HF_FOLDER / name for x in run_folder.step_folders(out)]
        copies, exported = [x for x in copies if x.is_file()], out / MODEL_FOLDER / name
        yield from copies
        if exported.is_file() and any(filecmp.cmp(exported, x, shallow=False) for x in copies):
            yield exported
    if run_folder.whole_checkpoints(out):
        for path in run_folder.weight_files(out, is_hf=bool(hf_names)):
            with contextlib.suppress(ShardwrightError):
                (shard_files if path.suffix == ".json" else read_entries)(path)
                yield path


def with_own_config(run: Run) -> Run:
    """It trained a causal model without layer-drop, whatever the config said."""
    recipe, prefix = run["recipe"], "the config's "
    config = {k.removeprefix(prefix): x for k, x in recipe["fixed"].items() if k.startswith(prefix)}
    settings: dict[str, Any] = dict.fromkeys(hf.layer_drops(config), 0.0)
    trained = recipe["modules"][""].partition("(")[0]
    if trained not in (config.get("architectures") or [trained]):
        settings["architectures"] = [trained]
    changed = {prefix + key.partition(".")[0] for key in settings}
    fixed = {key: value for key, value in recipe["fixed"].items() if key not in changed}
    return {**run, "recipe": {**recipe, "fixed": fixed, "settings": settings}}


def comparable(training: Training) -> Recipe:
    """With what that release compared: the model's name, and its own checksums of the texts."""
    now, spec = training.recipe, training.spec
    if not isinstance(spec, HubSpec):
        return now
    fixed = {
        "MODEL": f"hf:{Path(spec.name).absolute().name}",
        "the checksum of --data": _checksum(training.text),
    }
    free = {"the checksum of --eval-data": _checksum(training.eval_text)}
    return dataclasses.replace(now, fixed={**now.fixed, **fixed}, free={**now.free, **free})


def upgrade(run: Run, training: Training) -> Run:
    """The entries that today's `train` would have saved otherwise, or besides."""
    entries: dict[str, Any] = {"weights": {}, "torch": ""}
    # Its optimizer's settings include --lr, so only an edit of the Job tells that they've changed.
    before, now = run["recipe"]["free"], training.recipe.free
    if all(before[key] == now.get(key) for key in before if key.endswith(".py")):
        entries["optimizer"] = []
    if training.text:
        entries["data"], share = _position_in(training.text, run["data"])
        say(
            "An earlier release began this run, and left out blank lines, start tokens and each "
            f"epoch's tail. With those, it goes on from the same share of the epoch: {share:.0%}"
        )
    return entries


def _checksum(text: TextBatches | None) -> str | None:
    if text is None:
        return None
    digest = hashlib.sha256()
    for texts in _pieces(text.file.path):
        digest.update("\0".join([*texts, ""]).encode())
    return digest.hexdigest()[:8]


def _position_in(text: TextBatches, position: Mapping[str, Any]) -> tuple[dict[str, Any], float]:
    """The place in today's tokens at the same share of the epoch, and that share."""
    state, path = position["epoch"], text.file.path
    (epoch := Epoch(text, 0)).load_state_dict(state)
    count, before = sum(1 for _ in _pieces(path)), state["pool"] * POOL_PIECES
    pool = set(epoch.order(count, 0)[before : before + POOL_PIECES].tolist())

    def parts() -> Iterator[Stretch]:
        for number, texts in enumerate(_pieces(path)):
            for document in texts if number in pool else ():
                yield from stretches(document)

    tokens = len(state["carried"]) + len(tokenize(text.tokenizer, parts(), start=[]))
    taken = min(state["taken"] * text.rows * text.length / tokens, 1)
    epoch.go_to_share(share := (before + taken * len(pool)) / count)
    return {**position, "epoch": epoch.state_dict()}, share


def _pieces(path: Path) -> Iterator[list[str]]:
    """Without blank lines, and with a final newline."""
    is_json = path.suffix.lower() in text_files.JSON_SUFFIXES
    texts: list[str] = []
    size, starts_line, limit = 0, True, -1 if is_json else _PIECE_CHARACTERS
    with text_files.opened(path) as file:
        following = file.readline(limit)
        while line := following:
            if not (following := file.readline(limit)) and not line.endswith("\n"):
                line += "\n"
            line = line.removeprefix("\ufeff") if starts_line else line
            text = text_files.record_text(line, path, 0) if is_json else line
            if text.strip() or not (starts_line and line.endswith("\n")):
                texts.append(text)
                size += len(text)
            starts_line = line.endswith("\n")
            if texts and (size >= _PIECE_CHARACTERS or not following):
                yield texts if is_json else ["".join(texts)]
                texts, size = [], 0
