"""Converts a sharded checkpoint to safetensors, with one tensor or layer in memory at a time."""

import contextlib
import json
import shutil
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from costmodel.errors import ShardwrightError, first_line
from executor.checkpoint import file_format, fingerprints
from executor.checkpoint.loading import model_entries
from executor.comm.boxes import Box
from executor.init import weight_files
from executor.init.weight_files import LazyTensor
from shardwright.hf import jobs, lora, model_files
from shardwright.hf.pretrained import State, write_by_layers
from shardwright.train import own_files, run_folder
from shardwright.train.run_folder import HF_FOLDER, MODEL_FOLDER, WEIGHTS_FILE

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in DTYPES.values()}
_CONFIG_FILE = "config.json"


def run_export(
    folder: Path,
    target: Path,
    trust_remote_code: bool,
    merge: bool = False,
    dtype: str | None = None,
) -> str:
    """The `export` command. `folder` is a checkpoint, or a run, whose newest one is taken."""
    if dtype is not None and dtype not in DTYPES:
        raise ShardwrightError(f"--dtype is {dtype!r}. Use bf16, fp16 or fp32.")
    if target.exists() and not target.is_dir():
        raise ShardwrightError(f"-o {target} is a file. Name a folder.")
    for name in ("*.safetensors", _CONFIG_FILE, lora.CONFIG_FILE):
        if taken := next(target.glob(name), None):
            raise ShardwrightError(f"-o {target} already holds {taken.name}. Name a new folder.")
    saved = run_folder.complete_checkpoints(folder)
    is_only_weights = not saved and not (folder / file_format.INDEX_FILE).exists()
    for name in (WEIGHTS_FILE, MODEL_FOLDER):
        if is_only_weights and (folder / name).exists():
            raise ShardwrightError(
                f"{folder} holds no checkpoint. Its weights, {folder / name}, load as they are."
            )
    source = saved[-1] if saved else folder
    own_files.check_free(own_files.files_in(source / HF_FOLDER), target)
    with run_folder.offering_way_back(folder) if saved else contextlib.nullcontext():
        export(source, target, trust_remote_code, own_files.add, merge, DTYPES.get(dtype or ""))
    if (target / lora.CONFIG_FILE).exists():
        return f"The adapter of {source} is in {target}"
    is_hf = (source / HF_FOLDER).is_dir()
    return f"The weights of {source} are in {target if is_hf else target / WEIGHTS_FILE}"


def export(
    source: Path,
    target: Path,
    trust_remote_code: bool,
    place: Callable[[Path, Path], None],
    merge: bool = False,
    dtype: torch.dtype | None = None,
) -> None:
    """Write a checkpoint's weights to a draft, which `place` moves into the folder `target`."""
    checkpoint, files = file_format.read(source), source / HF_FOLDER
    state: State = model_entries(checkpoint)
    extra = checkpoint.values.get("extra", {})
    run = extra if "recipe" in extra else {}  # a user's own keys mean nothing here
    came_in, has_adapters = run.get("dtypes", {}), (files / lora.CONFIG_FILE).exists()
    if merge and not has_adapters:
        raise ShardwrightError(f"{source} has no adapter: it isn't of --lora. Leave out --merge.")
    safe = f"The weights are safe in {source}."
    try:
        with own_files.drafting(target) as draft:
            if has_adapters and not merge:
                lora.save_adapters(_cast(state, {}, dtype), draft)
                _copy(files, draft, but={_CONFIG_FILE, "generation_config.json"})
            elif files.is_dir():
                config = model_files.load_config(str(files), {}, trust_remote_code)
                outline = jobs.outline(config, trust_remote_code)
                if merge:
                    state = _merged(outline, state, run, files, trust_remote_code)
                _write_transformers(outline, _cast(state, came_in, dtype), files, draft)
            else:
                weight_files.write_entries(_cast(state, came_in, dtype), draft / WEIGHTS_FILE)
            place(draft, target)
    except file_format.Damaged:
        raise
    except ShardwrightError as error:
        raise ShardwrightError(f"{error}\n{safe}") from None
    except (OSError, SafetensorError) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise ShardwrightError(
            f"can't write the weights to {target}: {cause}. Make room, or choose another folder."
            f"\n{safe}"
        ) from None


def _merged(
    outline: Any, adapters: State, run: Mapping[str, Any], files: Path, trust_remote_code: bool
) -> State:
    """Adds the adapters to the base model's weights, which must be those that the run had."""
    config = lora.load_config(files)
    name = config.base_model_name_or_path
    fix = "Put that model back, or export the adapter and merge it with peft."
    if Path(name).is_absolute() and not (Path(name).is_dir() and model_files.has_weights(name)):
        raise ShardwrightError(f"the base model is no longer in {name}. {fix}")
    base: State
    try:
        base = model_files.sliceable_weights(outline, name)[1]
    except ShardwrightError:  # from_pretrained reads any form, or says why it can't
        model = model_files.load_weights(type(outline), name, outline.config, trust_remote_code)
        base = _cast(model.state_dict(keep_vars=True), run["dtypes"], None)
    before = {lora.base_name(key): sums for key, sums in run["weights"].items()}
    now = {x: fingerprints.of_tensor(weight_files.whole(base[x])) for x in before if x in base}
    if changed := fingerprints.differing(before, now):
        raise ShardwrightError(
            f"hf:{name} isn't the model that the adapter was trained on: it has other values in "
            f"'{min(changed)}'. {fix}"
        )
    buffers = {lora.base_name(key): x for key, x in adapters.items() if ".lora_" not in key}
    found = {**base, **buffers}
    state = {key: found[key] for key in outline.state_dict() if key in found}
    return lora.merged(outline, state, adapters, config)


def _cast(state: State, came_in: Mapping[str, torch.dtype], dtype: torch.dtype | None) -> State:
    """Each float tensor in `dtype`, or else as it came in. Tied ones stay one."""
    cast: dict[int, LazyTensor | torch.Tensor] = {}
    for name, value in state.items():
        wanted = (dtype or came_in.get(name)) if value.dtype.is_floating_point else None
        if wanted not in (None, value.dtype):
            cast.setdefault(id(value), _Cast(name, tuple(value.shape), wanted, value))
    return {name: cast.get(id(value), value) for name, value in state.items()}


@dataclass(frozen=True)
class _Cast(LazyTensor):
    source: LazyTensor | torch.Tensor

    def fill(self, part: torch.Tensor, box: Box) -> None:
        values = weight_files.whole(self.source)[box]
        if (part.copy_(values).isinf() & values.isfinite()).any():
            raise ShardwrightError(
                f"'{self.key}' has values that {self.dtype} can't hold. Export with --dtype fp32."
            )


def _write_transformers(outline: Any, state: State, files: Path, draft: Path) -> None:
    """Writes a folder for `from_pretrained`, with the config and tokenizer in `files`."""
    write_by_layers(outline, state, draft, draft.parent)
    # The config from before training, whose cache isn't switched off, and the tokenizer.
    _copy(files, draft, but={lora.CONFIG_FILE})
    sizes = Counter[str]()
    for value in state.values():
        sizes[str(value.dtype).removeprefix("torch.")] += weight_files.size_bytes(value)
    named = {"dtype": sizes.most_common(1)[0][0]}  # also in the config's parts
    text = (files / _CONFIG_FILE).read_bytes()
    config = json.loads(text, object_hook=lambda part: part | named if part.get("dtype") else part)
    (draft / _CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def _copy(files: Path, draft: Path, but: set[str]) -> None:
    for name in own_files.files_in(files):
        if str(name) not in but:
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(files / name, draft / name)
