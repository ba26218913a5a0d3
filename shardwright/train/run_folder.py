"""The layout of a run's folder (`--out`): its checkpoints, their retention, and its lock."""

import contextlib
import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import BinaryIO

from costmodel.errors import ShardwrightError
from executor.checkpoint import file_format
from executor.checkpoint.file_format import INDEX_FILE, Damaged
from executor.comm import ranks
from planner.plan import plan_file
from shardwright.plans import Plan
from shardwright.train.own_files import OwnFiles, not_ours, remove_if_empty, writing

PLAN_FILE = "plan.json"
REPORT_FILE = "report.html"
CLUSTER_FILE = "cluster.toml"
METRICS_FILE = "metrics.jsonl"
WEIGHTS_FILE = "model.safetensors"
MODEL_FOLDER = "model"
CHECKPOINTS_FOLDER = "checkpoints"
TENSORBOARD_FOLDER = "tensorboard"
HF_FOLDER = "hf"  # in the checkpoint of an hf: model: all of its files but the weights
# The newest may be from just before the loss blew up, or get damaged.
KEPT_CHECKPOINTS = 2
_SAVED_FILE = re.compile(
    rf"shards-[0-9a-f]{{8}}/(__\d+_\d+\.distcp|\.metadata(\.tmp)?|values\.pt|{INDEX_FILE})"
)
_SCRATCH = ".shardwright-data-"
_HF_WEIGHTS = re.compile(r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def checkpoint_path(out: Path, step: int) -> Path:
    return out / CHECKPOINTS_FOLDER / f"step-{step:08}"


def complete_checkpoints(out: Path) -> list[Path]:
    """The checkpoints whose save completed, oldest first."""
    return [path for path in step_folders(out) if os.path.exists(path / INDEX_FILE)]


def step_folders(out: Path) -> list[Path]:
    found = (out / CHECKPOINTS_FOLDER).glob("step-*")
    steps = {path: re.fullmatch(r"step-(\d{8,})", path.name) for path in found}
    return [path for _, path in sorted((int(m[1]), path) for path, m in steps.items() if m)]


def is_by_train(checkpoint: Path) -> bool:
    """Whether `train` wrote this checkpoint, and not a user's call of `save_checkpoint`."""
    try:
        return {"recipe", "progress"} <= file_format.read(checkpoint).values["extra"].keys()
    except ShardwrightError:
        return False


def weight_files(out: Path, *, is_hf: bool) -> list[Path]:
    """The existing files whose names the final export may need."""
    if not is_hf:
        return [out / WEIGHTS_FILE] if os.path.lexists(out / WEIGHTS_FILE) else []
    return [path for path in (out / MODEL_FOLDER).glob("*") if _HF_WEIGHTS.fullmatch(path.name)]


def plan_files_to_write(out: Path, plan: Plan) -> list[Path]:
    """The plan's file and report; only the missing ones if `out` already holds this plan."""
    paths = [out / PLAN_FILE, out / REPORT_FILE]
    with contextlib.suppress(ShardwrightError):
        if paths[0].is_file() and plan_file.digest(Plan.load(paths[0])) == plan_file.digest(plan):
            return [path for path in paths if not os.path.lexists(path)]
    return paths


def remove_old_checkpoints(out: Path, written: Collection[Path]) -> None:
    """Deletes all but the newest checkpoints, and incomplete ones. Call it just after a save.

    A user's files in them stay. Those in `written` are known to be ours, which saves reading their
    indexes: that is slow at scale.
    """
    complete, own = complete_checkpoints(out), OwnFiles(out)
    ours = [folder for folder in complete if folder in written or is_by_train(folder)]
    cut_off = [folder for folder in step_folders(out) if folder not in complete]
    for folder in [*ours[:-KEPT_CHECKPOINTS], *cut_off]:
        if folder.is_symlink():
            continue
        with contextlib.suppress(OSError):
            saved = [
                path
                for path in folder.glob("*/*")
                if _SAVED_FILE.fullmatch(path.relative_to(folder).as_posix())
                and not (path.is_symlink() or path.parent.is_symlink())
            ]
            if folder in ours:
                (folder / INDEX_FILE).unlink()  # first, so that it no longer counts as complete
            for path in saved:
                path.unlink()
            if own.remove(folder) or saved:
                remove_if_empty(folder)
    own.save()


def way_back(out: Path) -> str:
    """How to resume from the checkpoint before the newest, if there is one."""
    *older, newest = complete_checkpoints(out)
    if older:
        with contextlib.suppress(ShardwrightError):
            file_format.read(older[-1])
            return f"To go back to {older[-1].name}, remove {newest}."
    return ""


@contextlib.contextmanager
def offering_way_back(out: Path) -> Iterator[None]:
    """Adds `way_back` to an error about a damaged checkpoint. Going back is the user's choice."""
    try:
        yield
    except Damaged as error:
        raise ShardwrightError(f"{error}\n{way_back(out)}".strip()) from None


def check_out(out: Path) -> None:
    """Refuses an --out that isn't writable, is in use, or holds weights with no checkpoint."""
    if out.exists() and not out.is_dir():
        raise ShardwrightError(f"--out {out} is a file. Name a folder.")
    nearest = next(path for path in (out, *out.absolute().parents) if os.path.exists(path))
    if not nearest.is_dir() or not os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        raise ShardwrightError(f"--out {out} can't be written. Choose another place.")
    if (out / INDEX_FILE).exists():
        raise ShardwrightError(f"--out {out} is a single checkpoint. Name its run's folder.")
    for name in (CHECKPOINTS_FOLDER, TENSORBOARD_FOLDER, MODEL_FOLDER):
        if os.path.lexists(out / name) and not (out / name).is_dir():
            raise not_ours(out / name)
    for name in (WEIGHTS_FILE, MODEL_FOLDER) if not complete_checkpoints(out) else ():
        if (out / name).exists():
            raise ShardwrightError(
                f"{out} already holds trained weights ({name}), and no checkpoint to resume from. "
                "Choose another --out, or move them."
            )
    if (out / METRICS_FILE).exists():
        locked_metrics(out).close()


@contextlib.contextmanager
def scratch(out: Path) -> Iterator[Path]:
    """Names a folder for decoded data, which all nodes see. Whoever first writes makes it."""
    folder, is_new = out / f"{_SCRATCH}{secrets.token_hex(4)}", not os.path.lexists(out)
    try:
        yield folder
    finally:
        if os.path.exists(folder):
            shutil.rmtree(folder, ignore_errors=True)
            if is_new:
                remove_if_empty(out)


def remove_stale_scratch(out: Path, own: Path | None) -> None:
    """Deletes what killed runs left. Call it with the folder's lock held."""
    for folder in out.glob(_SCRATCH + "[0-9a-f]" * 8):
        if folder != own:
            shutil.rmtree(folder, ignore_errors=True)


def locked_metrics(out: Path) -> BinaryIO:
    """Opens metrics.jsonl with a lock that marks the folder as in use while this process lives."""
    with writing(out, "Change --out."):
        file = open(out / METRICS_FILE, "a+b", buffering=0)  # noqa: SIM115
    try:
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # some network file systems have no locks
        if error.errno in (errno.EACCES, errno.EAGAIN):
            file.close()
            raise ShardwrightError(
                f"another run is using {out}. Let it end, or choose another --out."
            ) from None
    return file


def check_shared(out: Path) -> None:
    """Refuses an `out` that isn't one writable folder for all ranks. Call it on every rank."""
    probe = out / f".probe-{ranks.from_first(lambda: secrets.token_hex(4))}"

    def write(path: Path) -> None:
        with writing(out, "Change --out."):
            try:
                path.mkdir()
            except FileNotFoundError:
                raise ShardwrightError(
                    f"--out {out} isn't the same folder on all nodes. Choose one on a shared disk."
                ) from None

    try:
        ranks.on_first(lambda: write(probe))
        ranks.together(lambda: write(probe / str(ranks.rank())))
    finally:
        if ranks.rank() == 0:
            shutil.rmtree(probe, ignore_errors=True)
