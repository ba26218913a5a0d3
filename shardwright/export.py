"""Turns a checkpoint into weights that load without Shardwright."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from costmodel.errors import ShardwrightError, first_line
from executor import checkpoint_files
from executor.checkpoint_loading import whole_state_dict
from shardwright import hf, hf_files, run_folder
from shardwright.run_folder import MODEL_FOLDER, WEIGHTS_FILE

HF_FOLDER = "hf"  # in the checkpoint of an hf: model: all of its files but the weights


def run_export(folder: Path, target: Path, trust_remote_code: bool) -> str:
    """`folder` is a run's, whose newest checkpoint is meant, or a checkpoint's own."""
    if target.exists() and not target.is_dir():
        raise ShardwrightError(f"-o {target} is a file. Name a folder.")
    for name in ("*.safetensors", "config.json"):
        if taken := next(target.glob(name), None):
            raise ShardwrightError(f"-o {target} already holds {taken.name}. Name a new folder.")
    saved = run_folder.whole_checkpoints(folder)
    for name in (WEIGHTS_FILE, MODEL_FOLDER):
        is_only_weights = not saved and not (folder / checkpoint_files.INDEX_FILE).exists()
        if is_only_weights and (folder / name).exists():
            raise ShardwrightError(
                f"{folder} holds no checkpoint. Its weights, {folder / name}, load as they are."
            )
    source = saved[-1] if saved else folder
    with run_folder.offering_way_back(folder) if saved else contextlib.nullcontext():
        export(source, target, trust_remote_code)
    is_hf = (source / HF_FOLDER).is_dir()
    return f"The weights of {source} are in {target if is_hf else target / WEIGHTS_FILE}"


def export(source: Path, target: Path, trust_remote_code: bool) -> None:
    state, files = whole_state_dict(checkpoint_files.read(source)), source / HF_FOLDER
    try:
        write_weights(state, target, files if files.is_dir() else None, trust_remote_code)
    except ShardwrightError as error:
        raise ShardwrightError(f"{error}\nThe weights are safe in {source}.") from None


def write_weights(
    state: dict[str, Any], target: Path, files: Path | None = None, trust_remote_code: bool = False
) -> None:
    """Write into the folder `target`. Each file appears whole, and other files there stay."""
    try:
        is_new = not target.exists()
        target.parent.mkdir(parents=True, exist_ok=True)
        within = target.parent if is_new else target
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=within) as name:
            (draft := Path(name, "model")).mkdir()
            if files:
                _write_transformers(state, files, draft, trust_remote_code)
            else:
                _write_plain(state, draft / WEIGHTS_FILE)
            for path in draft.iterdir():
                if path.is_file():  # safetensors ignores the umask, and locks out the user's group
                    path.chmod(draft.stat().st_mode & 0o666)
            if is_new:
                draft.rename(target)
            else:
                _merge(draft, target, os.replace)
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ShardwrightError(
            f"can't write the weights to {target}: {cause}. Make room, or choose another folder."
        ) from None


def _write_plain(state: dict[str, Any], path: Path) -> None:
    # load_state_dict wants a tied weight under each name, and safetensors shares no memory.
    tensors, seen = {}, set()
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            tensors[name] = value.clone() if id(value) in seen else value.contiguous()
            seen.add(id(value))
    save_file(tensors, path)


def _write_transformers(
    state: dict[str, Any], files: Path, draft: Path, trust_remote_code: bool
) -> None:
    config = hf_files.load_config(str(files), {}, trust_remote_code)
    hf_files.save_model(hf.outline(config, trust_remote_code), state, draft)
    # The config from before training, whose cache isn't switched off, and the tokenizer.
    _merge(files, draft, shutil.copyfile)


def _merge(source: Path, target: Path, bring: Callable[[Path, Path], object]) -> None:
    for path in sorted(source.rglob("*")):
        place = target / path.relative_to(source)
        if path.is_dir():
            place.mkdir(exist_ok=True)
        else:
            bring(path, place)
