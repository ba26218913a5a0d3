"""Turns a checkpoint into weights that load without Shardwright."""

import contextlib
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from costmodel.errors import ShardwrightError, first_line
from executor import checkpoint_files
from executor.checkpoint_loading import whole_state_dict
from shardwright import hf, hf_files, own_files, run_folder
from shardwright.run_folder import HF_FOLDER, MODEL_FOLDER, WEIGHTS_FILE


def run_export(folder: Path, target: Path, trust_remote_code: bool) -> str:
    """`folder` is a run's, whose newest checkpoint is meant, or a checkpoint's own."""
    if target.exists() and not target.is_dir():
        raise ShardwrightError(f"-o {target} is a file. Name a folder.")
    for name in ("*.safetensors", "config.json"):
        if taken := next(target.glob(name), None):
            raise ShardwrightError(f"-o {target} already holds {taken.name}. Name a new folder.")
    saved = run_folder.whole_checkpoints(folder)
    is_only_weights = not saved and not (folder / checkpoint_files.INDEX_FILE).exists()
    for name in (WEIGHTS_FILE, MODEL_FOLDER):
        if is_only_weights and (folder / name).exists():
            raise ShardwrightError(
                f"{folder} holds no checkpoint. Its weights, {folder / name}, load as they are."
            )
    source = saved[-1] if saved else folder
    own_files.check_free(own_files.files_in(source / HF_FOLDER), target)
    with run_folder.offering_way_back(folder) if saved else contextlib.nullcontext():
        export(source, target, trust_remote_code, own_files.add)
    is_hf = (source / HF_FOLDER).is_dir()
    return f"The weights of {source} are in {target if is_hf else target / WEIGHTS_FILE}"


def export(
    source: Path, target: Path, trust_remote_code: bool, place: Callable[[Path, Path], None]
) -> None:
    """Write a checkpoint's weights to a draft, which `place` moves into the folder `target`."""
    state, files = whole_state_dict(checkpoint_files.read(source)), source / HF_FOLDER
    safe = f"The weights are safe in {source}."
    try:
        with own_files.drafting(target) as draft:
            if files.is_dir():
                _write_transformers(state, files, draft, trust_remote_code)
            else:
                _write_plain(state, draft / WEIGHTS_FILE)
            for path in draft.iterdir():
                if path.is_file():  # safetensors ignores the umask, and locks out the user's group
                    path.chmod(draft.stat().st_mode & 0o666)
            place(draft, target)
    except ShardwrightError as error:
        raise ShardwrightError(f"{error}\n{safe}") from None
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ShardwrightError(
            f"can't write the weights to {target}: {cause}. Make room, or choose another folder."
            f"\n{safe}"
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
    for name in own_files.files_in(files):
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(files / name, draft / name)
