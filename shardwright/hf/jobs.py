"""Turns a transformers config into a Job: its task, its model and an example batch."""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from costmodel.errors import ShardwrightError
from shardwright.hf.model_files import TRUST_ADVICE, import_transformers, load_weights
from shardwright.job import Job

Batch = dict[str, Any]

DEFAULT_TOKENS = 128
DEFAULT_TRANSCRIPT_TOKENS = 32
DEFAULT_IMAGE_SIZE = 224
CHOICES = 4
_LAYER_DROP = ("layerdrop", "layer_drop")
# Enough audio for CTC, which needs up to two frames a token after the model's own subsampling.
WAVEFORM_FRAMES_PER_TOKEN = 4
FEATURE_FRAMES_PER_TOKEN = 16
DEFAULT_SAMPLES_PER_FRAME = 320  # 20 ms at 16 kHz


@dataclass(frozen=True)
class ModelTask:
    """A kind of model: transformers' `AutoModelFor{auto}`, and `MODEL_FOR_{mapping}_MAPPING`."""

    name: str
    auto: str
    mapping: str
    example: Callable[[Any, int, int | None], Batch]  # from the model, --batch and --seq

    @property
    def auto_class(self) -> str:
        return f"AutoModelFor{self.auto}"


def job_from_config(
    config: Any,
    *,
    batch: int = 8,
    seq: int | None = None,
    checkpoint: str | None = None,
    device: str = "cpu",
    trust_remote_code: bool = False,
    seed: int = 0,
) -> Job:
    """A Job whose model is float32 and in train mode, with `checkpoint`'s or seeded weights."""
    task = task_of(config, trust_remote_code)
    auto_class = getattr(import_transformers(), task.auto_class)
    config = _for_training(config, task)

    def from_config(device: str) -> Any:
        try:
            with torch.device(device):
                return auto_class.from_config(
                    copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code
                )
        except Exception as error:
            raise ShardwrightError(
                f"transformers can't build the {task.name} from this config: {error}"
            ) from error

    def build() -> torch.nn.Module:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            if checkpoint is None:
                return from_config(device).train()
            own_config = copy.deepcopy(config)
            return load_weights(auto_class, checkpoint, own_config, trust_remote_code).train()

    with torch.random.fork_rng(devices=[]):
        outline = from_config("meta")
        torch.default_generator.manual_seed(seed)
        example = task.example(outline, batch, seq)
    loss_fn = functools.partial(_ctc_loss, config) if task is CTC else None
    return Job(model=build, batch=example, loss_fn=loss_fn)


def outline(config: Any, trust_remote_code: bool) -> Any:
    """The model on the meta device."""
    job = job_from_config(config, batch=1, device="meta", trust_remote_code=trust_remote_code)
    return job.model()


def task_of(config: Any, trust_remote_code: bool = False) -> ModelTask:
    """The task of the class in `config.architectures`, or else the likeliest for its type."""
    transformers = import_transformers()
    remote = getattr(config, "auto_map", None) or {}
    classes: dict[ModelTask, list[str]] = {}
    for task in TASKS:
        mapping = getattr(transformers, f"MODEL_FOR_{task.mapping}_MAPPING")
        if type(config) in mapping:
            found = mapping[type(config)]
            classes[task] = [c.__name__ for c in (found if isinstance(found, tuple) else [found])]
        if trust_remote_code and task.auto_class in remote:  # the Auto class then takes this one
            classes[task] = [remote[task.auto_class].rpartition(".")[2]]
    for task, names in classes.items():
        if set(names) & set(config.architectures or ()):
            return task
    is_decoder = CAUSAL in classes and getattr(config, "is_decoder", False)
    likeliest = CAUSAL if is_decoder else next(iter(classes), None)
    if likeliest and not config.architectures:
        return likeliest
    if likeliest:
        known = [name for names in classes.values() for name in names]
        raise ShardwrightError(
            f"the config names the class {config.architectures[0]}, for which hf: has no batch "
            "and loss. Describe it with a shardwright.Job, or choose one of "
            f"{', '.join(dict.fromkeys(known))}, as in: "
            f"--set 'architectures=[\"{classes[likeliest][0]}\"]'"
        )
    if any(task.auto_class in remote for task in TASKS):
        raise ShardwrightError(f"this model needs Python code of its own. {TRUST_ADVICE}")
    raise ShardwrightError(
        f"hf: knows no task for a {config.model_type!r} model, and so has no batch for it. "
        "Describe it with a shardwright.Job."
    )


def layer_drops(settings: Mapping[str, Any]) -> list[str]:
    """The dotted keys of a config's dict that turn layer-drop on."""
    keys = []
    for key, value in settings.items():
        if isinstance(value, dict):
            keys += [f"{key}.{inner}" for inner in layer_drops(value)]
        elif value and str(key).endswith(_LAYER_DROP):
            keys.append(key)
    return keys


def _for_training(config: Any, task: ModelTask) -> Any:
    """A copy of the config with the KV cache off."""
    config = copy.deepcopy(config)
    config.architectures = config.architectures or []  # Auto classes fail on None for some types
    if task is SEQUENCE_CLASSIFIER and config.problem_type is None:  # or forward would set it
        is_regression = config.num_labels == 1
        config.problem_type = "regression" if is_regression else "single_label_classification"
    if task is SEQUENCE_CLASSIFIER and _lookup(config, "pad_token_id") is None:
        config.pad_token_id = 0  # a decoder needs one to find each sample's last token
    for part in _parts(config):
        if hasattr(part, "use_cache"):
            part.use_cache = False
    return config


def _parts(config: Any) -> Iterator[Any]:
    """The config and its sub-configs, at any depth."""
    yield config
    for value in vars(config).values():
        if isinstance(value, import_transformers().PreTrainedConfig):
            yield from _parts(value)


def _lookup(config: Any, *keys: str) -> Any:
    """The value of the first of `keys` that the config or a sub-config sets."""
    values = (getattr(part, key, None) for key in keys for part in _parts(config))
    return next((value for value in values if value is not None), None)


def position_limit(config: Any) -> int | None:
    config = config.get_text_config(decoder=True)
    limit = _lookup(config, "max_target_positions", "max_position_embeddings", "max_seq_len")
    return None if limit is None or limit <= 0 else limit


def _length(model: Any, seq: int | None, default: int) -> int:
    """The sequence length: `seq` or `default`, within the model's maximum position."""
    if (limit := position_limit(model.config)) is None:
        return seq or default
    for name, embedding in model.named_modules():
        # Such an embedding numbers the positions from after its padding index.
        if "position" in name and getattr(embedding, "num_embeddings", None) == limit:
            limit -= 0 if embedding.padding_idx is None else embedding.padding_idx + 1
            break
    if seq is not None and seq > limit:
        raise ShardwrightError(f"--seq {seq} is beyond the model's {limit} positions. Lower it.")
    return seq or min(default, limit)


def _tokens(config: Any, samples: int, length: int) -> torch.Tensor:
    """Random token ids, without special ones such as padding, CTC's blank or an image's."""
    text_config = config.get_text_config(decoder=True)
    ordinary = torch.ones(_lookup(text_config, "vocab_size"), dtype=torch.bool)
    for part in _parts(config):
        for key, value in vars(part).items():
            if key.endswith(("_token_id", "_token_index")) and isinstance(value, int):
                ordinary[value : value + 1] = False
    choices = ordinary.nonzero().flatten()
    return choices[torch.randint(len(choices), (samples, length))]


def _causal_batch(model: Any, samples: int, seq: int | None) -> Batch:
    if seq == 1:
        raise ShardwrightError("--seq must be at least 2, so that there is a token to predict.")
    tokens = _input_ids(model, samples, seq)
    return {"input_ids": tokens, "labels": tokens.clone()}


def _text_batch(model: Any, samples: int, seq: int | None) -> Batch:
    length = _length(model, seq, DEFAULT_TOKENS)
    return {name: _tokens(model.config, samples, length) for name in ("input_ids", "labels")}


def _pixels(config: Any, samples: int, seq: int | None = None) -> torch.Tensor:
    if seq is not None:
        raise ShardwrightError("an image model takes no --seq. Leave it out.")
    size = _lookup(config, "image_size") or DEFAULT_IMAGE_SIZE
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    return torch.randn(samples, _lookup(config, "num_channels") or 3, height, width)


def _image_batch(model: Any, samples: int, seq: int | None) -> Batch:
    pixels = _pixels(model.config, samples, seq)
    return {"pixel_values": pixels, "labels": _class_labels(model.config, samples)}


def _video_batch(model: Any, samples: int, seq: int | None) -> Batch:
    frames = _pixels(model.config, samples * model.config.num_frames, seq)
    videos = frames.unflatten(0, (samples, -1))
    return {"pixel_values": videos, "labels": _class_labels(model.config, samples)}


def _segment_batch(model: Any, samples: int, seq: int | None) -> Batch:
    pixels = _pixels(model.config, samples, seq)
    labels = torch.randint(model.config.num_labels, (samples, *pixels.shape[2:]))
    return {"pixel_values": pixels, "labels": labels}


def _masked_image_batch(model: Any, samples: int, seq: int | None) -> Batch:
    pixels = _pixels(model.config, samples, seq)
    patches = pixels[0, 0].numel() // model.config.patch_size**2
    return {"pixel_values": pixels, "bool_masked_pos": torch.rand(samples, patches) < 0.5}


def _pair_batch(model: Any, samples: int, seq: int | None) -> Batch:
    pixels = _pixels(model.config, samples)
    return {
        "input_ids": _input_ids(model, samples, seq),
        "pixel_values": pixels,
        "return_loss": True,
    }


def _multimodal_batch(model: Any, samples: int, seq: int | None) -> Batch:
    """A captioner reads images. One that takes them among its tokens gets only text."""
    batch = _causal_batch(model, samples, seq)
    if model.main_input_name != "pixel_values":
        return batch
    if model.config.is_encoder_decoder:
        del batch["input_ids"]
    return {"pixel_values": _pixels(model.config, samples), **batch}


def _class_labels(config: Any, samples: int) -> torch.Tensor:
    classes, problem = config.num_labels, getattr(config, "problem_type", None)
    if classes == 1:
        return torch.randn(samples)
    if problem in ("regression", "multi_label_classification"):
        return torch.randint(2, (samples, classes)).float()
    return torch.randint(classes, (samples,))


def _input_ids(model: Any, samples: int, seq: int | None) -> torch.Tensor:
    return _tokens(model.config, samples, _length(model, seq, DEFAULT_TOKENS))


def _sequence_batch(model: Any, samples: int, seq: int | None) -> Batch:
    return {
        "input_ids": _input_ids(model, samples, seq),
        "labels": _class_labels(model.config, samples),
    }


def _token_batch(model: Any, samples: int, seq: int | None) -> Batch:
    tokens = _input_ids(model, samples, seq)
    return {"input_ids": tokens, "labels": torch.randint_like(tokens, model.config.num_labels)}


def _span_batch(model: Any, samples: int, seq: int | None) -> Batch:
    tokens = _input_ids(model, samples, seq)
    starts, ends = (torch.randint(tokens.shape[1], (samples,)) for _ in range(2))
    return {"input_ids": tokens, "start_positions": starts, "end_positions": ends}


def _choice_batch(model: Any, samples: int, seq: int | None) -> Batch:
    tokens = _input_ids(model, samples * CHOICES, seq).view(samples, CHOICES, -1)
    return {"input_ids": tokens, "labels": torch.randint(CHOICES, (samples,))}


def _audio_batch(model: Any, samples: int, seq: int | None) -> Batch:
    return _sound(model, samples, seq) | {"labels": _class_labels(model.config, samples)}


def _speech_batch(model: Any, samples: int, seq: int | None) -> Batch:
    length = _length(model, seq, DEFAULT_TRANSCRIPT_TOKENS)
    return _sound(model, samples, seq) | {"labels": _tokens(model.config, samples, length)}


def _sound(model: Any, samples: int, seq: int | None) -> Batch:
    config, name = model.config, model.main_input_name
    length = _length(model, seq, DEFAULT_TRANSCRIPT_TOKENS)
    features = _lookup(
        config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim"
    )
    positions = _lookup(config, "max_source_positions")
    shape: tuple[int, ...]
    if name == "input_values":
        strides = _lookup(config, "conv_stride") or [DEFAULT_SAMPLES_PER_FRAME]
        shape = (WAVEFORM_FRAMES_PER_TOKEN * length * math.prod(strides),)
    elif name != "input_features" or features is None:
        raise ShardwrightError(
            f"can't make example audio for a {config.model_type!r} model. "
            "Describe the model and a batch with a shardwright.Job."
        )
    elif positions and hasattr(config, "num_mel_bins"):
        shape = (features, 2 * positions)  # a fixed window, halved by a strided convolution
    else:
        shape = (FEATURE_FRAMES_PER_TOKEN * length, features)
    return {name: torch.randn(samples, *shape)}


def _ctc_loss(config: Any, output: Any, labels: torch.Tensor) -> torch.Tensor:
    """The model's CTC loss for unpadded audio. Its own version would run eagerly."""
    samples, frames, _ = output.logits.shape
    return torch.nn.functional.ctc_loss(
        output.logits.log_softmax(-1).transpose(0, 1),
        labels.clamp(min=0),
        labels.new_full((samples,), frames),
        (labels >= 0).sum(-1),
        blank=getattr(config, "blank_token_id", config.pad_token_id),
        reduction=config.ctc_loss_reduction,
        zero_infinity=config.ctc_zero_infinity,
    )


CTC = ModelTask("CTC speech model", "CTC", "CTC", _speech_batch)
CAUSAL = ModelTask("causal language model", "CausalLM", "CAUSAL_LM", _causal_batch)
SEQUENCE_CLASSIFIER = ModelTask(
    "sequence classifier", "SequenceClassification", "SEQUENCE_CLASSIFICATION", _sequence_batch
)
# Many model types serve several tasks. The one that uses the whole model comes first.
TASKS = (
    CTC,
    ModelTask("seq2seq language model", "Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", _text_batch),
    ModelTask("seq2seq speech model", "SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", _speech_batch),
    ModelTask("masked language model", "MaskedLM", "MASKED_LM", _text_batch),
    ModelTask("image classifier", "ImageClassification", "IMAGE_CLASSIFICATION", _image_batch),
    CAUSAL,
    ModelTask("vision-language model", "ImageTextToText", "IMAGE_TEXT_TO_TEXT", _multimodal_batch),
    SEQUENCE_CLASSIFIER,
    ModelTask("token classifier", "TokenClassification", "TOKEN_CLASSIFICATION", _token_batch),
    ModelTask("question-answering model", "QuestionAnswering", "QUESTION_ANSWERING", _span_batch),
    ModelTask("multiple-choice model", "MultipleChoice", "MULTIPLE_CHOICE", _choice_batch),
    ModelTask("audio classifier", "AudioClassification", "AUDIO_CLASSIFICATION", _audio_batch),
    ModelTask("video classifier", "VideoClassification", "VIDEO_CLASSIFICATION", _video_batch),
    ModelTask(
        "segmentation model", "SemanticSegmentation", "SEMANTIC_SEGMENTATION", _segment_batch
    ),
    ModelTask(
        "masked image model", "MaskedImageModeling", "MASKED_IMAGE_MODELING", _masked_image_batch
    ),
    ModelTask(
        "contrastive model",
        "ZeroShotImageClassification",
        "ZERO_SHOT_IMAGE_CLASSIFICATION",
        _pair_batch,
    ),
)
