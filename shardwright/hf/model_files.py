"""Reads and writes a transformers model's files: config, weights and tokenizer."""

import contextlib
import difflib
import importlib
import itertools
import re
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from costmodel.errors import ShardwrightError, first_line
from executor.comm.boxes import whole_box
from executor.init.startup import Startup
from executor.init.weight_files import INDEX_FILE, SINGLE_FILE, LazyTensor, join, shard_files
from planner.capture.state.slots import tensor_slots

WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".gguf"}
# Weights in any format, an archive, or a download that hasn't ended.
_WEIGHT_SIGN = re.compile(
    r"\.(safetensors?|bin|pt|pth|ckpt|h5|msgpack|gguf|ggml|onnx|npz|pkl|ot|pb|tflite|keras|nemo"
    r"|distcp|pdparams|zip|tar|tgz|7z|part|partial|incomplete|crdownload|download|aria2)(?![a-z])"
    r"|^\.?(pytorch_model|consolidated|weights|model)(?![a-z])"
    r"(?!.*\.(py|pyc|md|txt|json|jsonl|ya?ml|png|jpg)$)",
    re.IGNORECASE,
)
_SIGN_PLACES = ("*", "*/*", ".cache/huggingface/download/*")
TRUST_ADVICE = "Read that code, then pass --trust-remote-code to run it."
# Settings that a config takes but doesn't list.
UNLISTED_KEYS = ("num_labels", "attn_implementation", "experts_implementation")


def import_transformers() -> Any:
    """The transformers package, with its logging off, since the command reports the same."""
    try:
        import transformers
    except ImportError:
        raise ShardwrightError(
            "hf: models need transformers. Install it with: pip install 'transformers>=5.23,<5.28'"
        ) from None
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    return transformers


def import_extra(name: str) -> Any:
    """A module of the `hf` extra."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError:
        package = name.partition(".")[0]
        raise ShardwrightError(f"this needs {package}. Install it: pip install {package}") from None


def has_weights(name: str) -> bool:
    """False for a local folder with no weight files. A hub model is taken to have some."""
    folder = Path(name)
    return not folder.is_dir() or any(
        path.suffix in WEIGHT_SUFFIXES or path.name.endswith(".index.json")
        for path in folder.iterdir()
    )


def refuse_unreadable_weights(name: str) -> None:
    """Refuses a folder without loadable weights if any of its files looks like weights."""
    for path in (path for place in _SIGN_PLACES for path in sorted(Path(name).glob(place))):
        if _WEIGHT_SIGN.search(path.name) and not path.is_dir():
            raise ShardwrightError(
                f"hf:{name} has no weights that can be read, but {path} looks like some. Finish "
                "the download, or name the folder that holds model.safetensors. To start from "
                "random weights, use a folder with only the config and the tokenizer."
            )


def load_config(name: str, settings: Mapping[str, Any], trust_remote_code: bool) -> Any:
    """The config of a hub model or a folder, with `settings` in place of its values."""
    transformers = import_transformers()
    path = Path(name)
    if path.is_file():
        raise ShardwrightError(f"hf: takes a model's folder, not a file. Try hf:{path.parent}")
    looks_like_path = name.startswith(("/", ".")) or name.endswith("/") or name.count("/") > 1
    if (path.is_dir() or looks_like_path) and not (path / "config.json").is_file():
        raise ShardwrightError(f"there is no {path / 'config.json'}. Check the folder's path.")
    fix = "" if path.is_dir() else "Check the name, the network, and `hf auth login` if gated."
    problem = f"can't load the config of hf:{name}"
    with _explained(problem, fix):
        stored, _ = transformers.PreTrainedConfig.get_config_dict(name)
    is_known = stored.get("model_type") in transformers.CONFIG_MAPPING
    if "AutoConfig" in (stored.get("auto_map") or ()) and not (is_known or trust_remote_code):
        raise ShardwrightError(f"{problem}: it needs Python code of its own. {TRUST_ADVICE}")
    with _explained(problem, fix):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    if not settings:
        return config
    # Build it anew from the stored values, so that what derives from a setting follows it.
    for key, value in settings.items():
        _apply_setting(config, stored, key.split("."), value)
    with _explained(f"--set gives hf:{name} a config that isn't valid"):
        return type(config).from_dict(stored, name_or_path=name)


def _apply_setting(config: Any, stored: dict[str, Any], path: list[str], value: Any) -> None:
    """Store `value` under a key of `config`, or under a dotted key of one of its parts."""
    aliases = getattr(config, "attribute_map", {})
    current = config if isinstance(config, dict) else config.to_dict()
    known = [*current, *aliases, *UNLISTED_KEYS]
    if path[0] not in known:
        nearest = difflib.get_close_matches(path[0], known, n=1, cutoff=0)[0]
        raise ShardwrightError(f"--set: the config has no {path[0]!r}. Did you mean {nearest!r}?")
    key = aliases.get(path[0], path[0])
    old = current.get(key)
    if path[1:]:
        if not isinstance(old, dict) or not old:
            raise ShardwrightError(f"--set: {key!r} has no keys of its own. Set it as a whole.")
        part = old if isinstance(config, dict) else getattr(config, key)
        stored[key] = stored.get(key) or old
        _apply_setting(part, stored[key], path[1:], value)
        return
    if isinstance(old, int | float) and isinstance(value, str):
        raise ShardwrightError(f"--set: {key} takes a value like {old}, not {value!r}.")
    for alias in (alias for alias, target in aliases.items() if target == key):
        stored.pop(alias, None)
    stored[key] = float(value) if isinstance(old, float) and type(value) is int else value
    if key == "num_labels":
        stored.pop("id2label", None)
        stored.pop("label2id", None)
    if key == aliases.get("num_hidden_layers", "num_hidden_layers") and type(value) is int:
        for name, kinds in stored.items():
            if name.endswith("layer_types") and kinds:  # one entry per layer
                stored[name] = (kinds * value)[:value]


def load_weights(auto_class: Any, name: str, config: Any, trust_remote_code: bool) -> Any:
    """The pretrained model, in float32."""
    with _explained(f"can't load the weights of hf:{name}"):
        model, report = auto_class.from_pretrained(
            name,
            config=config,
            dtype=torch.float32,
            trust_remote_code=trust_remote_code,
            ignore_mismatched_sizes=True,  # refused below, by name
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        key, stored, wanted = min(report["mismatched_keys"])
        raise ShardwrightError(
            f"hf:{name} stores {key} as {list(stored)}, but its config asks for {list(wanted)}. "
            "To change sizes, start from random weights: use a folder with only config.json."
        )
    if missing := sorted(report["missing_keys"]):
        lacks = f"has no weights for {len(missing)} of the model's tensors, such as {missing[0]}"
        if _are_misnamed(model, missing, report["unexpected_keys"]):
            raise ShardwrightError(
                f"hf:{name} {lacks}, and those that it has under other names can't be matched. "
                "Save it with save_pretrained, or check that config.json is the weights' own."
            )
        warnings.warn(f"hf:{name} {lacks}. They start from random values.", stacklevel=2)
    return model


def _are_misnamed(model: Any, missing: list[str], unexpected: Iterable[str]) -> bool:
    """Whether the missing weights seem to be in the checkpoint under other names.

    A new head or extra layers are missing by design. The whole base model, or layers while stored
    layers go unused, are not.
    """
    body = set(map(id, model.base_model.parameters()))
    names = {name for name, parameter in model.named_parameters() if id(parameter) in body}
    in_blocks = [
        any(re.search(r"\.\d+\.", key) for key in keys) for keys in (names & {*missing}, unexpected)
    ]
    return names <= {*missing} or all(in_blocks)


def sliceable_weights(outline: Any, name: str) -> tuple[Path | None, dict[str, LazyTensor]]:
    """Downloads the safetensors from which each rank can read its shards of the meta `outline`.

    Returns their path, or None if there are no weights, and their tensors by the model's names.
    Raises a ShardwrightError if reading them wouldn't give what `from_pretrained` gives.
    """
    weights = _fetch_safetensors(name, outline.config) if has_weights(name) else None
    matched = Startup(outline, weights, translate_checkpoint).matched
    for tied, (first, *_) in matched.entries.items():  # from_pretrained unties those that differ
        matched.check_copies(tied, whole_box(first.shape))
    if outline.can_generate():
        with contextlib.suppress(OSError):  # it has no such file
            outline.generation_config = import_transformers().GenerationConfig.from_pretrained(name)
    slots = tensor_slots(outline)
    entries = {x: found[0] for key, found in matched.entries.items() for x in slots[key].names}
    return weights, entries


def config_dtypes(model: torch.nn.Module, config: Any) -> dict[str, torch.dtype]:
    """The dtype that the config names, for each weight. It may name one only in its parts."""
    named = str(config.dtype or config.get_text_config().dtype).removeprefix("torch.")
    dtype = getattr(torch, named, torch.float32)
    return {name: dtype for name, _ in model.named_parameters(remove_duplicate=False)}


def _fetch_safetensors(name: str, config: Any) -> Path:
    from huggingface_hub import errors, hf_hub_download

    def fetch(file: str) -> Path | None:
        if Path(name).is_dir():
            return path if (path := Path(name, file)).is_file() else None
        absent = contextlib.suppress(errors.EntryNotFoundError)
        with _explained(f"can't fetch {file}"), absent:
            return Path(hf_hub_download(name, file))
        return None

    if getattr(config, "quantization_config", None) or fetch("adapter_config.json"):
        raise ShardwrightError("it is quantised, or has an adapter.")
    named = getattr(config, "transformers_weights", None)
    path = fetch(named) if named else fetch(SINGLE_FILE) or fetch(INDEX_FILE)
    if path is None:
        raise ShardwrightError("it has no safetensors.")
    if path.suffix == ".json":
        for file in sorted(set(shard_files(path).values())):
            fetch(file)
    return path


def translate_checkpoint(
    model: torch.nn.Module, entries: Mapping[str, LazyTensor]
) -> Iterable[tuple[str, LazyTensor]]:
    """Renames and joins a checkpoint's tensors as `from_pretrained` would, without reading them.

    They stay as they are unless `model` is a transformers model, or wraps exactly one.
    """
    if "transformers.modeling_utils" not in sys.modules:
        return entries.items()
    kind = sys.modules["transformers.modeling_utils"].PreTrainedModel
    inside = {path: part for path, part in model.named_modules() if isinstance(part, kind)}
    path, part = next(iter(inside.items()), ("", None))
    prefix = f"{path}." if path else ""
    if part is None or any(not f"{other}.".startswith(prefix) for other in inside):
        return entries.items()
    # A checkpoint of the wrapper itself, unlike the hub's, has the wrapper's names.
    if prefix and any(key.startswith(prefix) for key in model.state_dict().keys() & entries.keys()):
        return entries.items()
    return [(prefix + name, entry) for name, entry in _translated(part, entries)]


def _translated(model: Any, entries: Mapping[str, LazyTensor]) -> Iterator[tuple[str, LazyTensor]]:
    from transformers import Concatenate, MergeModulelist, WeightConverter

    # These three have no public form, and are why setup.cfg has a ceiling for transformers.
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    steps = get_model_conversion_mapping(model)
    state = {key.replace("base_layer.", ""): x for key, x in model.state_dict().items()}  # peft's
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    converters = [step for step in steps if isinstance(step, WeightConverter)]
    by_pattern = {pattern: step for step in converters for pattern in step.source_patterns}
    prefix = model.base_model_prefix
    collected: dict[str, dict[str, list[LazyTensor]]] = {}
    # Expert 2 comes before expert 10.
    for key in sorted(entries, key=lambda key: re.sub(r"\d+", lambda n: n[0].zfill(9), key)):
        name, pattern = rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = rename_source_key(key, [], [], prefix, state)
        if name in state and pattern is not None:
            collected.setdefault(name, {}).setdefault(pattern, []).append(entries[key])
        else:
            yield name, entries[key]
    for name, found in collected.items():
        converter = by_pattern[next(iter(found))]
        lists = [found[pattern] for pattern in converter.source_patterns if pattern in found]
        for operation in converter.operations:
            if type(operation) is MergeModulelist:
                lists = [[join(each, operation.dim, is_stack=True)] for each in lists]
            elif type(operation) is Concatenate:
                lists = [[join([*itertools.chain(*lists)], operation.dim, is_stack=False)]]
            else:
                raise ShardwrightError(
                    f"transformers applies {type(operation).__name__} to the checkpoint's "
                    f"'{lists[0][0].key}', which can't be read shard by shard. Convert it once: "
                    "from_pretrained, then save_pretrained(folder, save_original_format=False)."
                )
        yield from ((name, entry) for entry in itertools.chain(*lists))


def load_tokenizer(name: str, trust_remote_code: bool) -> Any:
    """The model's tokenizer, or None if it comes without one."""
    folder = Path(name)
    patterns = ("tokenizer*", "vocab*", "*.model")
    if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in patterns):
        return None
    fix = "" if trust_remote_code else f"It may need Python code of its own. {TRUST_ADVICE}"
    with _explained(f"can't load the tokenizer of hf:{name}", fix):
        auto_class = import_transformers().AutoTokenizer
        tokenizer = auto_class.from_pretrained(name, trust_remote_code=trust_remote_code)
    # Where the files are missing, transformers makes one that knows only its special tokens.
    return tokenizer if len(tokenizer) > len(set(tokenizer.all_special_ids)) else None


def save_files(model: Any, config: Any, tokenizer: Any, folder: Path) -> None:
    """Saves the config, tokenizer and any remote code: a model's folder without its weights."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        config.architectures, config.dtype = [type(model).__name__], torch.float32
        if not type(model).__module__.startswith("transformers."):
            import_transformers().dynamic_module_utils.custom_object_save(model, folder, config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers package raises no OSError for a full disk
        raise ShardwrightError(
            f"can't write {folder}: {first_line(error)}. Earlier checkpoints are as they were."
        ) from error


def save_model(outline: Any, state: dict[str, torch.Tensor], folder: Path) -> None:
    """Saves `state` in from_pretrained's format. Tied weights are stored once."""
    with _no_progress_bars():
        type(outline).save_pretrained(outline, folder, state_dict=state)


@contextlib.contextmanager
def _explained(problem: str, fix: str = "") -> Iterator[None]:
    """Turns any exception of transformers into a ShardwrightError with its first paragraph."""
    try:
        with _no_progress_bars():
            yield
    except Exception as error:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())
        raise ShardwrightError(f"{problem}: {cause}\n{fix}".strip()) from error


@contextlib.contextmanager
def _no_progress_bars() -> Iterator[None]:
    from transformers import logging

    enabled = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            logging.enable_progress_bar()
